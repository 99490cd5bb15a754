#version 450
// Flash attention on any matrix cores, in few registers. See attention.glsl for the layout; queries are f16.
//
// The scores pass through shared memory, so each stage of a tile can share out its work in its own way:
//   scores    a subgroup owns some blocks of keys in one strip of MATRIX_M rows
//   softmax   ROW_THREADS neighbouring threads own a row, and write its weights over its scores
//   outputs   a subgroup owns some blocks of columns in up to four strips
// Tiers: coopmat

#include "../include/common.glsl"
#include "../include/coopmat.glsl"
#include "attention.glsl"

layout(constant_id = 12) const uint HELD = 0;  // matrices of a strip's queries that stay in registers
// Each subgroup has a whole strip's scores and softmax, and the values lie beside the keys. That saves two barriers.
layout(constant_id = 13) const bool WHOLE_STRIPS = false;

const uint SUBGROUPS = THREADS / SUBGROUP, STRIPS = TILE_ROWS / MATRIX_M, DEPTH = HEAD_SIZE / MATRIX_K;
const uint KEY_TEAMS = SUBGROUPS / STRIPS, BLOCKS = CEIL_DIV(TILE_KEYS / MATRIX_N, KEY_TEAMS);
const uint DOWN = LESSER(STRIPS, 4), COLUMN_TEAMS = SUBGROUPS * DOWN / STRIPS;
const uint ACROSS = CEIL_DIV(HEAD_SIZE / MATRIX_N, COLUMN_TEAMS), FIRST_VALUE = WHOLE_STRIPS ? TILE_KEYS : 0;
const uint ROW_THREADS = LESSER(LESSER(TILE_KEYS / 8, SUBGROUP), THREADS / TILE_ROWS);
const uint QUADS = TILE_KEYS / 4 / ROW_THREADS;
// In 16-byte words. After the softmax, a row of the table holds its weights, and then MATRIX_N copies of its fade.
const uint STRIDE = OCTETS + 1, FADES_AT = TILE_KEYS / 8;
const uint TABLE_STRIDE = GREATER(TILE_KEYS / 4, FADES_AT + MATRIX_N / 4) | 1;

shared uvec4 tiles[(FIRST_VALUE + TILE_KEYS) * STRIDE];  // the keys, and the values beside them or in their place
shared uvec4 table[TILE_ROWS * TABLE_STRIDE];
shared uint raised_at;  // the last tile that moved a reference

#include "attention_tiles.glsl"

Left held[16];
Sums scores[4], outputs[4][4];
vec2 row_sums;  // the reference of this thread's row, and its share of the sum

#define OWN_STRIP (gl_SubgroupID % STRIPS)
#define OWN_KEY(j) ((gl_SubgroupID / STRIPS + (j) * KEY_TEAMS) * MATRIX_N)
#define OWN_COLUMN(j) ((gl_SubgroupID % COLUMN_TEAMS + (j) * COLUMN_TEAMS) * MATRIX_N)
#define OUTPUT_ROW(i) (((DOWN < STRIPS ? gl_SubgroupID / COLUMN_TEAMS * DOWN : 0) + (i)) * MATRIX_M)
#define OWN_ROW (THREAD / ROW_THREADS)
#define HAS_KEYS (KEY_TEAMS * MATRIX_N <= TILE_KEYS || OWN_KEY(0) < TILE_KEYS)
#define HAS_COLUMN(j) (((j) + 1) * COLUMN_TEAMS * MATRIX_N <= HEAD_SIZE || OWN_COLUMN(j) < HEAD_SIZE)
#define HAS_ROW (TILE_ROWS * ROW_THREADS == THREADS || OWN_ROW < TILE_ROWS)
#define EACH_OUTPUT(BODY) \
    REPEAT_4(i, DOWN, REPEAT_4(j, ACROSS, if (HAS_COLUMN(j) && first_row + OUTPUT_ROW(i) < rows_in_use) { BODY }))
#define OUTPUT_AT(i, j) ((first_partial + OUTPUT_ROW(i)) * HEAD_SIZE + OWN_COLUMN(j))

Left load_queries(uint k) {
    const uint row = QUERY_MATRIX(OWN_STRIP * MATRIX_M);
    Left query;
    coopMatLoad(query, queries_uvec4, row * OCTETS + k * MATRIX_K / 8, OCTETS, BY_ROW);
    return query;
}

Sums add_scores(Sums sums, Left query, const uint block, uint k) {
    Right key;
    coopMatLoad(key, tiles, OWN_KEY(block) * STRIDE + k * MATRIX_K / 8, STRIDE, BY_COLUMN);
    return coopMatMulAdd(query, key, sums);
}

void score() {
    REPEAT_4(j, BLOCKS, scores[j] = ZERO_SUMS;)
    REPEAT_16(k, HELD, REPEAT_4(j, BLOCKS, scores[j] = add_scores(scores[j], held[k], j, k);))
    [[dont_unroll]] for (uint k = HELD; k < DEPTH; ++k) {
        const Left query = load_queries(k);
        REPEAT_4(j, BLOCKS, scores[j] = add_scores(scores[j], query, j, k);)
    }
}

void store_scores() {
    const uint at = OWN_STRIP * MATRIX_M * TABLE_STRIDE;
    REPEAT_4(j, BLOCKS, coopMatStore(scores[j], table, at + OWN_KEY(j) / 4, TABLE_STRIDE, BY_ROW);)
}

void set_fade(float fade) {
    UNROLLED(i, CEIL_DIV(MATRIX_N / 4, ROW_THREADS)) {
        const uint quad = i * ROW_THREADS + THREAD % ROW_THREADS;
        if (quad < MATRIX_N / 4) table[OWN_ROW * TABLE_STRIDE + FADES_AT + quad] = uvec4(floatBitsToUint(fade));
    }
}

void softmax(uint tile_start) {
    const uint at = OWN_ROW * TABLE_STRIDE, first_quad = THREAD % ROW_THREADS * QUADS;
    vec4 quads[QUADS];
    float peak = MASKED;
    UNROLLED(i, QUADS) {
        const ivec4 keys = ivec4(0, 1, 2, 3) + int(4 * (first_quad + i));
        quads[i] = masked(uintBitsToFloat(table[at + first_quad + i]), OWN_ROW, tile_start, keys);
        peak = max(peak, max_of(quads[i]));
    }
    [[unroll]] for (uint apart = 1; apart < ROW_THREADS; apart *= 2) peak = max(peak, subgroupShuffleXor(peak, apart));

    float fade = 1.0;
    if (peak - row_sums.x > HEADROOM) {
        fade = exp2(row_sums.x - peak);
        row_sums = vec2(peak, row_sums.y * fade);
        if (first_quad == 0) atomicExchange(raised_at, tile_start);
    }
    UNROLLED(i, QUADS) {
        quads[i] = exp2(quads[i] - row_sums.x);
        row_sums.y += sum_of(quads[i]);
    }
    sync_subgroup();
    UNROLLED(i, QUADS / 2) {
        table[at + first_quad / 2 + i] = uvec4(small_to_halves(quads[2 * i]), small_to_halves(quads[2 * i + 1]));
    }
    set_fade(fade);
}

Sums fades_of(const uint i) {
    Sums fades;
    coopMatLoad(fades, table, OUTPUT_ROW(i) * TABLE_STRIDE + FADES_AT, TABLE_STRIDE, BY_ROW);
    return fades;
}

// NVIDIA's compiler would keep a second copy of matrices whose elements are set in a branch, so these are multiplied
// whole. Waiting after each strip keeps it from loading all the fades at once.
void fade_outputs() {
    Sums fades;
    REPEAT_4(i, DOWN,
        fades = fades_of(i);
        REPEAT_4(j, ACROSS, outputs[i][j] = outputs[i][j] * fades;)
        sync_subgroup();)
}

void add_values(uint key) {
    Right values[4];
    // A block past the head's end repeats the last, and is never stored.
    REPEAT_4(j, ACROSS,
        const uint column = HAS_COLUMN(j) ? OWN_COLUMN(j) : HEAD_SIZE - MATRIX_N;
        coopMatLoad(values[j], tiles, (FIRST_VALUE + key) * STRIDE + column / 8, STRIDE, BY_ROW);)
    Left weights;
    REPEAT_4(i, DOWN,
        coopMatLoad(weights, table, OUTPUT_ROW(i) * TABLE_STRIDE + key / 8, TABLE_STRIDE, BY_ROW);
        REPEAT_4(j, ACROSS, outputs[i][j] = coopMatMulAdd(weights, values[j], outputs[i][j]);))
}

Sums resumed_outputs(const uint i, const uint j) {
    const Sums kept = fades_of(i);
    Sums values;
    coopMatLoad(values, partial_values_float, OUTPUT_AT(i, j), HEAD_SIZE, BY_ROW);
    EACH_ELEMENT(e, values) values[e] = kept[e] > 0.0 ? values[e] : 0.0;
    return values;
}

// An empty partial result's values are junk, which its sum of 0 clears.
void resume() {
    REPEAT_4(i, DOWN, REPEAT_4(j, ACROSS, outputs[i][j] = ZERO_SUMS;))
    if (HAS_ROW) {
        row_sums = resumed_sums(OWN_ROW);
        set_fade(row_sums.y);
        if (THREAD % ROW_THREADS > 0) row_sums.y = 0.0;
    }
    barrier();
    if (p.resumes != 0) { EACH_OUTPUT(outputs[i][j] = resumed_outputs(i, j);) }
}

void attend_in_turn() {
    [[dont_unroll]] for (uint tile_start = first_key; tile_start < end_key; tile_start += TILE_KEYS) {
        forget_addresses(tile_start);
        stage(KEY, 0);
        if (!LATENT) load(VALUE, tile_start);
        barrier();
        if (HAS_KEYS) {
            score();
            store_scores();
        }
        barrier();
        if (!LATENT) stage(VALUE, 0);
        load(KEY, tile_start + TILE_KEYS);
        if (HAS_ROW) softmax(tile_start);
        barrier();
        if (HAS_COLUMN(0)) {
            if (raised_at == tile_start) fade_outputs();
            [[dont_unroll]] for (uint key = 0; key < TILE_KEYS; key += MATRIX_K) add_values(key);
        }
        barrier();
    }
}

// The next tile's scores are a chain of products that wait for each other, and this tile's outputs fill the gaps.
void attend_overlapped() {
    stage(KEY, 0);
    barrier();
    load(VALUE, first_key);
    load(KEY, first_key + TILE_KEYS);
    score();
    barrier();
    stage(VALUE, FIRST_VALUE);
    stage(KEY, 0);
    [[dont_unroll]] for (uint tile_start = first_key; tile_start < end_key; tile_start += TILE_KEYS) {
        store_scores();
        sync_subgroup();
        softmax(tile_start);
        barrier();
        if (raised_at == tile_start) fade_outputs();
        load(VALUE, tile_start + TILE_KEYS);
        load(KEY, tile_start + 2 * TILE_KEYS);
        UNROLLED(step, TILE_KEYS / MATRIX_K) add_values(step * MATRIX_K);
        score();
        barrier();
        stage(VALUE, FIRST_VALUE);
        stage(KEY, 0);
    }
}

void main() {
    if (!find_work()) {
        leave_empty();
        return;
    }
    if (p.splits == 0) tiles[0] = queries_uvec4[0];  // never true: validation misreads a buffer that only matrices load
    if (THREAD == 0) raised_at = ~0u;
    look_up_pages();
    load(KEY, first_key);
    REPEAT_16(k, HELD, held[k] = load_queries(k);)
    resume();
    if (WHOLE_STRIPS) attend_overlapped(); else attend_in_turn();

    EACH_OUTPUT(coopMatStore(outputs[i][j], partial_values_float, OUTPUT_AT(i, j), HEAD_SIZE, BY_ROW);)
    if (!HAS_ROW) return;
    [[unroll]] for (uint apart = 1; apart < ROW_THREADS; apart *= 2) row_sums.y += subgroupShuffleXor(row_sums.y, apart);
    if (THREAD % ROW_THREADS == 0 && first_row + OWN_ROW < rows_in_use) {
        VEC2(partial_sums, first_partial + OWN_ROW) = row_sums;
    }
}
