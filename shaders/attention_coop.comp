#version 450
// Flash attention on matrix cores. See attention.glsl for the layout; queries are f16.
// All threads decode tiles of keys and values into shared memory. A subgroup owns STRIPS strips of MATRIX_M rows, with
// their queries and outputs in registers. In decode only the first has rows, and the others just help to load.
//
// Row-wise work needs a trip through shared memory, since a matrix's layout is hidden. So a row's reference score moves
// only when a score passes it by more than HEADROOM, and nearly all tiles take element-wise operations alone.
// Tiers: coopmat coopmat2

#include "common.glsl"
#include "coopmat.glsl"
#ifdef COOPMAT2
#extension GL_NV_cooperative_matrix2 : require
#endif
#include "attention.glsl"

layout(constant_id = 12) const uint STRIPS = 1;
// A CPU's subgroup is one vector, and needs no barrier. Lavapipe would take it for one on the whole workgroup.
layout(constant_id = 13) const bool LOCKSTEP = false;

const float HEADROOM = 8.0;  // weights stay below 2^8, far inside f16
const uint WORKERS = TILE_ROWS / (STRIPS * MATRIX_M);
const uint DEPTH = HEAD_SIZE / MATRIX_K, WIDTH = HEAD_SIZE / MATRIX_N, BLOCKS = TILE_KEYS / MATRIX_N;
const uint STRIDE = OCTETS + 1, ITEMS = TILE_KEYS * OCTETS, ROUNDS = CEIL_DIV(ITEMS, THREADS);
const uint TABLE_QUADS = MATRIX_N / 4, TABLE = MATRIX_M * TABLE_QUADS;

shared uvec4 tiles[2 * TILE_KEYS * STRIDE];  // keys, then values
shared vec4 tables[WORKERS * TABLE];         // one matrix of sums for each subgroup
shared vec2 row_sums[TILE_ROWS];             // each row's reference, and the sum that it resumed with, faded
#ifndef COOPMAT2
const uint WEIGHT_STRIDE = MATRIX_K / 8 + 1;
shared uvec4 weight_tables[WORKERS * MATRIX_M * WEIGHT_STRIDE];
#endif

uvec4 carried[2][ROUNDS];
Sums outputs[STRIPS][WIDTH], references[STRIPS], totals[STRIPS], scores[STRIPS][BLOCKS];

#define OWN_TABLE (gl_SubgroupID * TABLE)
#define STRIP_ROW(strip) ((gl_SubgroupID * STRIPS + (strip)) * MATRIX_M)
#define EACH_ROW(row) for (uint row = gl_SubgroupInvocationID; row < MATRIX_M; row += SUBGROUP)

void sync_subgroup() {
    if (LOCKSTEP) memoryBarrier(gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
    else controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
}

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

void fill_table_row(uint row, float value) { UNROLLED(i, TABLE_QUADS) tables[OWN_TABLE + row * TABLE_QUADS + i] = vec4(value); }

// Keys past the end repeat the last one, so that unused slots are never read. Their weights are 0.
void load(const bool side, uint tile_start) {
    UNROLLED(round, ROUNDS) {
        const uint item = round * THREADS + THREAD;
        carried[uint(side)][round] = load_packed(side, min(tile_start + item / OCTETS, end_key - 1) - p.segment_start, GROUP.y, item % OCTETS);
    }
}

void stage(const bool side) {
    UNROLLED(round, ROUNDS) {
        const uint item = round * THREADS + THREAD, at = (uint(side) * TILE_KEYS + item / OCTETS) * STRIDE + item % OCTETS;
        if (ITEMS % THREADS == 0 || item < ITEMS) tiles[at] = packed_to_halves(side, carried[uint(side)][round], item % OCTETS);
    }
}

void resume(const uint strip) {
    references[strip] = Sums(NO_REFERENCE);
    totals[strip] = Sums(0.0);
    UNROLLED(j, WIDTH) outputs[strip][j] = Sums(0.0);
    EACH_ROW(row) row_sums[STRIP_ROW(strip) + row] = resumed_sums(STRIP_ROW(strip) + row);
    if (p.first_key == 0 || first_row + STRIP_ROW(strip) >= rows_in_use) return;

    EACH_ROW(row) fill_table_row(row, row_sums[STRIP_ROW(strip) + row].x);
    references[strip] = from_table();
    UNROLLED(j, WIDTH) {
        Sums stored;
        coopMatLoad(stored, partial_values_float, (first_partial + STRIP_ROW(strip)) * HEAD_SIZE + j * MATRIX_N, HEAD_SIZE, BY_ROW);
        EACH_ELEMENT(e, stored) outputs[strip][j][e] = references[strip][e] > NO_REFERENCE ? stored[e] : 0.0;
    }
}

void mask(const uint strip, uint tile_start) {
    EACH_ROW(row) {
        const float visible = float(int(visible_end(STRIP_ROW(strip) + row) - tile_start));
        UNROLLED(i, TABLE_QUADS) tables[OWN_TABLE + row * TABLE_QUADS + i] = visible - (vec4(0, 1, 2, 3) + float(4 * i));
    }
    const Sums margin = from_table();
    UNROLLED(block, BLOCKS) EACH_ELEMENT(e, margin) {
        scores[strip][block][e] = margin[e] > float(block * MATRIX_N) ? scores[strip][block][e] : MASKED;
    }
}

// Each row decides for itself, so that its result never depends on its neighbours.
void raise_references(const uint strip, Sums peaks) {
    to_table(peaks);
    EACH_ROW(row) {
        vec4 quad = vec4(MASKED);
        UNROLLED(i, TABLE_QUADS) quad = max(quad, tables[OWN_TABLE + row * TABLE_QUADS + i]);
        const vec2 old = row_sums[STRIP_ROW(strip) + row];
        const float reference = max_of(quad) - old.x > HEADROOM ? max_of(quad) : old.x;
        row_sums[STRIP_ROW(strip) + row] = vec2(reference, old.y * exp2(old.x - reference));
        fill_table_row(row, reference);
    }
    const Sums raised = from_table();
    EACH_ELEMENT(e, raised) {
        const float fade = exp2(references[strip][e] - raised[e]);
        totals[strip][e] *= fade;
        UNROLLED(j, WIDTH) outputs[strip][j][e] *= fade;
    }
    references[strip] = raised;
}

// Turns the scores into weights, in place.
void softmax(const uint strip, uint tile_start) {
    if (tile_start + TILE_KEYS > visible_end(STRIP_ROW(strip))) mask(strip, tile_start);
    Sums peaks = scores[strip][0];
    float excess = 0.0;
    EACH_ELEMENT(e, peaks) {
        UNROLLED(block, BLOCKS) peaks[e] = max(peaks[e], scores[strip][block][e]);
        excess = max(excess, peaks[e] - references[strip][e]);
    }
    if (subgroupAny(excess > HEADROOM)) raise_references(strip, peaks);
    UNROLLED(block, BLOCKS) EACH_ELEMENT(e, peaks) {
        scores[strip][block][e] = exp2(scores[strip][block][e] - references[strip][e]);
        totals[strip][e] += scores[strip][block][e];
    }
}

Left weights_of(const uint strip, const uint k) {
#ifdef COOPMAT2
    return Left(scores[strip][k]);
#else
    const uint own = gl_SubgroupID * MATRIX_M * WEIGHT_STRIDE;
    Left weights;
    sync_subgroup();
    UNROLLED(i, MATRIX_K / MATRIX_N) {
        coopMatStore(HalfSums(scores[strip][k * MATRIX_K / MATRIX_N + i]), weight_tables, own + i * MATRIX_N / 8, WEIGHT_STRIDE, BY_ROW);
    }
    sync_subgroup();
    coopMatLoad(weights, weight_tables, own, WEIGHT_STRIDE, BY_ROW);
    return weights;
#endif
}

void store(const uint strip) {
    if (first_row + STRIP_ROW(strip) >= rows_in_use) return;
    UNROLLED(j, WIDTH) {
        coopMatStore(outputs[strip][j], partial_values_float, (first_partial + STRIP_ROW(strip)) * HEAD_SIZE + j * MATRIX_N, HEAD_SIZE, BY_ROW);
    }
    to_table(totals[strip]);
    EACH_ROW(row) {
        vec2 sums = row_sums[STRIP_ROW(strip) + row];
        UNROLLED(i, TABLE_QUADS) sums.y += sum_of(tables[OWN_TABLE + row * TABLE_QUADS + i]);
        VEC2(partial_sums, first_partial + STRIP_ROW(strip) + row) = sums;
    }
}

void main() {
    if (!find_work()) {
        leave_empty();
        return;
    }
    load(KEY, first_key);
    load(VALUE, first_key);
    const bool working = WORKERS * SUBGROUP == THREADS || gl_SubgroupID < WORKERS;
    Left query[STRIPS][DEPTH];
    if (working) {
        UNROLLED(strip, STRIPS) {
            const uint row = GROUP.y * p.query_rows + min(first_row + STRIP_ROW(strip), p.query_rows - MATRIX_M);
            UNROLLED(k, DEPTH) coopMatLoad(query[strip][k], queries_uvec4, row * OCTETS + k * MATRIX_K / 8, OCTETS, BY_ROW);
            resume(strip);
        }
    }

    [[dont_unroll]] for (uint tile_start = first_key; tile_start < end_key; tile_start += TILE_KEYS) {
        stage(KEY);
        load(KEY, tile_start + TILE_KEYS);
        barrier();
        if (working) {
            UNROLLED(strip, STRIPS) UNROLLED(block, BLOCKS) scores[strip][block] = Sums(0.0);
            UNROLLED(k, DEPTH) UNROLLED(block, BLOCKS) {
                Right key;
                coopMatLoad(key, tiles, block * MATRIX_N * STRIDE + k * MATRIX_K / 8, STRIDE, BY_COLUMN);
                UNROLLED(strip, STRIPS) scores[strip][block] = coopMatMulAdd(query[strip][k], key, scores[strip][block]);
            }
        }
        stage(VALUE);
        load(VALUE, tile_start + TILE_KEYS);
        if (working) UNROLLED(strip, STRIPS) softmax(strip, tile_start);
        barrier();
        if (working) {
            UNROLLED(k, TILE_KEYS / MATRIX_K) {
                Left weights[STRIPS];
                UNROLLED(strip, STRIPS) weights[strip] = weights_of(strip, k);
                UNROLLED(j, WIDTH) {
                    Right value;
                    coopMatLoad(value, tiles, (TILE_KEYS + k * MATRIX_K) * STRIDE + j * MATRIX_N / 8, STRIDE, BY_ROW);
                    UNROLLED(strip, STRIPS) outputs[strip][j] = coopMatMulAdd(weights[strip], value, outputs[strip][j]);
                }
            }
        }
    }
    if (working) UNROLLED(strip, STRIPS) store(strip);
}
