#version 450
// Flash attention on matrix cores that turn scores into weights within registers.
// See attention.glsl for the layout; queries are f16.
// All threads decode tiles of keys and values into shared memory. SLICES subgroups own a strip of MATRIX_M rows:
// each finds all its scores, and keeps one slice of its output in registers. Any further subgroups just help to load.
//
// Row-wise work needs a trip through shared memory, since a matrix's layout is hidden. So a row's reference score moves
// only when a score passes it by more than HEADROOM, and nearly all tiles take element-wise operations alone.
// Tiers: coopmat2

#include "../include/common.glsl"
#include "../include/coopmat.glsl"
#extension GL_NV_cooperative_matrix2 : require
#include "attention.glsl"

layout(constant_id = 12) const uint SLICES = 1;

const uint WORKERS = TILE_ROWS / MATRIX_M * SLICES;
const uint DEPTH = HEAD_SIZE / MATRIX_K, WIDTH = HEAD_SIZE / MATRIX_N / SLICES, BLOCKS = TILE_KEYS / MATRIX_N;
const uint STRIDE = OCTETS + 1;
const uint TABLE_QUADS = MATRIX_N / 4, TABLE = MATRIX_M * TABLE_QUADS;

shared uvec4 tiles[2 * TILE_KEYS * STRIDE];  // keys, then values
shared vec4 tables[WORKERS * TABLE];         // one matrix of sums for each subgroup
shared vec2 row_sums[WORKERS * MATRIX_M];    // each row's reference, and the sum that it resumed with, faded

#include "attention_tiles.glsl"

Sums outputs[WIDTH], references, totals, scores[BLOCKS];

#define OWN_TABLE (gl_SubgroupID * TABLE)
#define OWN_ROW (gl_SubgroupID / SLICES * MATRIX_M)
#define OWN_COLUMN (gl_SubgroupID % SLICES * WIDTH * MATRIX_N)
#define ROW_SUMS(row) row_sums[gl_SubgroupID * MATRIX_M + (row)]
#define EACH_ROW(row) for (uint row = gl_SubgroupInvocationID; row < MATRIX_M; row += SUBGROUP)

void to_table(Sums matrix) {
    sync_subgroup();
    coopMatStore(matrix, tables, OWN_TABLE, TABLE_QUADS, BY_ROW);
    sync_subgroup();
}

Sums from_table() {
    Sums matrix;
    sync_subgroup();
    coopMatLoad(matrix, tables, OWN_TABLE, TABLE_QUADS, BY_ROW);
    sync_subgroup();
    return matrix;
}

void fill_table_row(uint row, float value) {
    UNROLLED(i, TABLE_QUADS) tables[OWN_TABLE + row * TABLE_QUADS + i] = vec4(value);
}

void resume() {
    references = Sums(NO_REFERENCE);
    totals = Sums(0.0);
    UNROLLED(j, WIDTH) outputs[j] = Sums(0.0);
    EACH_ROW(row) ROW_SUMS(row) = resumed_sums(OWN_ROW + row);
    if (p.resumes == 0 || first_row + OWN_ROW >= rows_in_use) return;

    EACH_ROW(row) fill_table_row(row, ROW_SUMS(row).x);
    references = from_table();
    UNROLLED(j, WIDTH) {
        Sums stored;
        coopMatLoad(stored, partial_values_float, (first_partial + OWN_ROW) * HEAD_SIZE + OWN_COLUMN + j * MATRIX_N,
                    HEAD_SIZE, BY_ROW);
        EACH_ELEMENT(e, stored) outputs[j][e] = references[e] > NO_REFERENCE ? stored[e] : 0.0;
    }
}

void mask(uint tile_start) {
    EACH_ROW(row) {
        const float visible = float(int(visible_end(OWN_ROW + row, tile_start) - tile_start));
        UNROLLED(i, TABLE_QUADS) {
            tables[OWN_TABLE + row * TABLE_QUADS + i] = visible - (vec4(0, 1, 2, 3) + float(4 * i));
        }
    }
    const Sums margin = from_table();
    UNROLLED(block, BLOCKS) EACH_ELEMENT(e, margin) {
        scores[block][e] = margin[e] > float(block * MATRIX_N) ? scores[block][e] : MASKED;
    }
}

void mask_old(uint tile_start) {
    EACH_ROW(row) {
        const float age = float(age_of(tile_start, OWN_ROW + row));
        UNROLLED(i, TABLE_QUADS) tables[OWN_TABLE + row * TABLE_QUADS + i] = age - (vec4(0, 1, 2, 3) + float(4 * i));
    }
    const Sums ages = from_table();
    Sums windows = ages;
    if (TWO_WAY) {
        EACH_ROW(row) fill_table_row(row, float(window_of(OWN_ROW + row)));
        windows = from_table();
    }
    UNROLLED(block, BLOCKS) EACH_ELEMENT(e, ages) {
        const float age = ages[e] - float(block * MATRIX_N), window = TWO_WAY ? windows[e] : float(SLIDING);
        scores[block][e] = (age < 0.0 ? age + float(RING) : age) < window ? scores[block][e] : MASKED;
    }
}

// Each row decides for itself, so that its result never depends on its neighbours.
void raise_references(Sums peaks) {
    to_table(peaks);
    EACH_ROW(row) {
        vec4 quad = vec4(MASKED);
        UNROLLED(i, TABLE_QUADS) quad = max(quad, tables[OWN_TABLE + row * TABLE_QUADS + i]);
        const vec2 old = ROW_SUMS(row);
        const float reference = max_of(quad) - old.x > HEADROOM ? max_of(quad) : old.x;
        ROW_SUMS(row) = vec2(reference, old.y * exp2(old.x - reference));
        fill_table_row(row, reference);
    }
    const Sums raised = from_table();
    EACH_ELEMENT(e, raised) {
        const float fade = exp2(references[e] - raised[e]);
        totals[e] *= fade;
        UNROLLED(j, WIDTH) outputs[j][e] *= fade;
    }
    references = raised;
}

// Turns the scores into weights, in place.
void softmax(uint tile_start) {
    if (PART == EXACT || tile_start + TILE_KEYS > visible_end(OWN_ROW, tile_start)) mask(tile_start);
    if (SLIDING > 0) mask_old(tile_start);
    Sums peaks = scores[0];
    uint passed = 0;  // not a maximum: a padding row may hold NaN, which could hide the others
    EACH_ELEMENT(e, peaks) {
        UNROLLED(block, BLOCKS) peaks[e] = max(peaks[e], scores[block][e]);
        passed |= uint(peaks[e] - references[e] > HEADROOM);
    }
    if (subgroupAny(passed != 0)) raise_references(peaks);
    UNROLLED(block, BLOCKS) EACH_ELEMENT(e, peaks) {
        scores[block][e] = exp2(scores[block][e] - references[e]);
        totals[e] += scores[block][e];
    }
}

void store() {
    if (first_row + OWN_ROW >= rows_in_use) return;
    UNROLLED(j, WIDTH) {
        coopMatStore(outputs[j], partial_values_float,
                     (first_partial + OWN_ROW) * HEAD_SIZE + OWN_COLUMN + j * MATRIX_N, HEAD_SIZE, BY_ROW);
    }
    if (OWN_COLUMN != 0) return;
    to_table(totals);
    EACH_ROW(row) {
        vec2 sums = ROW_SUMS(row);
        UNROLLED(i, TABLE_QUADS) sums.y += sum_of(tables[OWN_TABLE + row * TABLE_QUADS + i]);
        VEC2(partial_sums, first_partial + OWN_ROW + row) = sums;
    }
}

void main() {
    if (!find_work()) {
        leave_empty();
        return;
    }
    if (p.splits == 0) tiles[0] = queries_uvec4[0];  // never true: validation misreads a buffer that only matrices load
    look_up_pages();
    load(KEY, first_key);
    load(VALUE, first_key);
    const bool working = WORKERS * SUBGROUP == THREADS || gl_SubgroupID < WORKERS;
    Left query[DEPTH];
    if (working) {
        const uint row = QUERY_MATRIX(OWN_ROW);
        UNROLLED(k, DEPTH) coopMatLoad(query[k], queries_uvec4, row * OCTETS + k * MATRIX_K / 8, OCTETS, BY_ROW);
        resume();
    }

    [[dont_unroll]] for (uint tile_start = first_key; tile_start < end_key; tile_start += TILE_KEYS) {
        stage(KEY, 0);
        load(KEY, tile_start + TILE_KEYS);
        barrier();
        if (working) {
            UNROLLED(block, BLOCKS) scores[block] = Sums(0.0);
            UNROLLED(k, DEPTH) UNROLLED(block, BLOCKS) {
                Right key;
                coopMatLoad(key, tiles, block * MATRIX_N * STRIDE + k * MATRIX_K / 8, STRIDE, BY_COLUMN);
                scores[block] = coopMatMulAdd(query[k], key, scores[block]);
            }
        }
        stage(VALUE, TILE_KEYS);
        load(VALUE, tile_start + TILE_KEYS);
        if (working) softmax(tile_start);
        barrier();
        if (working) {
            UNROLLED(k, TILE_KEYS / MATRIX_K) {
                const Left weights = Left(scores[k]);
                UNROLLED(j, WIDTH) {
                    Right value;
                    coopMatLoad(value, tiles, (TILE_KEYS + k * MATRIX_K) * STRIDE + (OWN_COLUMN + j * MATRIX_N) / 8,
                                STRIDE, BY_ROW);
                    outputs[j] = coopMatMulAdd(weights, value, outputs[j]);
                }
            }
        }
    }
    if (working) store();
}
