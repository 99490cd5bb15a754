#version 450
// Flash attention for a batch in plain f32, as two products of tiles. See attention.glsl for the layout.
// LANES neighbouring threads own THREAD_ROWS rows. Each has four keys of their scores, and every LANES-th quad of their
// outputs. Queries, keys and values pass through shared memory in chunks.
// Tiers: subgroup

#include "../include/common.glsl"
#include "attention.glsl"

layout(constant_id = 12) const uint CHUNK = 4;       // octets of each query and key at a time; divides OCTETS
layout(constant_id = 13) const uint VALUE_KEYS = 16;  // keys whose values are staged at a time; a multiple of 4

const uint LANES = TILE_KEYS / 4, TEAMS = THREADS / LANES, THREAD_ROWS = TILE_ROWS / TEAMS;
const uint QUADS = 2 * OCTETS, THREAD_QUADS = CEIL_DIV(QUADS, LANES);
// The chunks of queries and keys take turns with the weights and the chunk of values.
const uint STRIDE = 2 * CHUNK + 1, KEYS_AT = TILE_ROWS * STRIDE;
const uint WEIGHT_STRIDE = LANES + 1, VALUES_AT = TILE_ROWS * WEIGHT_STRIDE;
// A compiler loads all of a key's values at once, and those of a long head don't fit beside its outputs.
const bool BY_QUAD = FRUGAL && THREAD_QUADS > 8;

shared vec4 room[GREATER(KEYS_AT + TILE_KEYS * STRIDE, VALUES_AT + VALUE_KEYS * QUADS)];

vec4 scores[THREAD_ROWS], outputs[THREAD_ROWS][THREAD_QUADS];
vec2 row_sums[THREAD_ROWS];  // the reference, and this thread's share of the sum

#define LANE (THREAD % LANES)
#define OWN_ROW(r) (THREAD / LANES + (r) * TEAMS)
#define OWN_QUAD(q) (LANE + (q) * LANES)
#define EACH_ITEM(item, count) \
    UNROLLED(round, CEIL_DIV(count, THREADS)) \
        if (item = round * THREADS + THREAD, (count) % THREADS == 0 || item < (count))
#define EACH_OUTPUT(r, q) \
    UNROLLED(r, THREAD_ROWS) UNROLLED(q, THREAD_QUADS) if (QUADS % LANES == 0 || OWN_QUAD(q) < QUADS)
#define OUTPUT_QUAD(r, q) VEC4(partial_values, (first_partial + OWN_ROW(r)) * QUADS + OWN_QUAD(q))

// Keys past the end repeat the last one, so that unused slots are never read. Their weights are 0.
void stage_octet(const bool side, uint first_token, uint key, uint keys, uint octet, uint at) {
    const Octet value = load_octet(side, first_token + min(key, keys - 1), kv_head, octet);
    UNROLLED(i, 2) room[at + i] = value[i];
}

void score(uint tile_start) {
    const uint first_token = first_token_of(KEY, tile_start);
    UNROLLED(r, THREAD_ROWS) scores[r] = vec4(0);
    [[dont_unroll]] for (uint first = 0; first < OCTETS; first += CHUNK) {
        barrier();
        uint item;
        EACH_ITEM(item, TILE_ROWS * 2 * CHUNK) {
            const uint row = item / (2 * CHUNK), quad = item % (2 * CHUNK);
            room[row * STRIDE + quad] = VEC4(queries, (first_query + row) * QUADS + 2 * first + quad);
        }
        EACH_ITEM(item, TILE_KEYS * CHUNK) {
            const uint line = item / CHUNK, octet = item % CHUNK, key = line % LANES * 4 + line / LANES;
            stage_octet(KEY, first_token, key, end_key - tile_start, first + octet, KEYS_AT + line * STRIDE + 2 * octet);
        }
        barrier();
        [[dont_unroll]] for (uint quad = 0; quad < 2 * CHUNK; ++quad) {
            vec4 keys[4];
            UNROLLED(j, 4) keys[j] = room[KEYS_AT + (LANE + j * LANES) * STRIDE + quad];
            UNROLLED(r, THREAD_ROWS) {
                const vec4 query = room[OWN_ROW(r) * STRIDE + quad];
                UNROLLED(i, 4) UNROLLED(j, 4) scores[r][j] = fma(query[i], keys[j][i], scores[r][j]);
            }
        }
    }
}

void softmax(uint tile_start) {
    const ivec4 keys = ivec4(0, 1, 2, 3) + int(4 * LANE);
    bool passed = false;
    UNROLLED(r, THREAD_ROWS) {
        scores[r] = masked(scores[r], OWN_ROW(r), tile_start, keys);
        passed = passed || max_of(scores[r]) - row_sums[r].x > HEADROOM;
    }
    if (subgroupAny(passed)) UNROLLED(r, THREAD_ROWS) {
        float peak = max_of(scores[r]);
        [[unroll]] for (uint apart = 1; apart < LANES; apart *= 2) peak = max(peak, subgroupShuffleXor(peak, apart));
        const float reference = peak - row_sums[r].x > HEADROOM ? peak : row_sums[r].x;
        const float fade = exp2(row_sums[r].x - reference);
        row_sums[r] = vec2(reference, row_sums[r].y * fade);
        UNROLLED(q, THREAD_QUADS) outputs[r][q] *= fade;
    }
    barrier();
    UNROLLED(r, THREAD_ROWS) {
        const vec4 weights = exp2(scores[r] - row_sums[r].x);
        row_sums[r].y += sum_of(weights);
        room[OWN_ROW(r) * WEIGHT_STRIDE + LANE] = weights;
    }
}

void add_values(uint tile_start) {
    const uint first_token = first_token_of(VALUE, tile_start), keys = end_key - tile_start;
    [[dont_unroll]] for (uint first = 0; first < TILE_KEYS; first += VALUE_KEYS) {
        if (first > 0) barrier();
        uint item;
        EACH_ITEM(item, VALUE_KEYS * OCTETS) {
            stage_octet(VALUE, first_token, first + item / OCTETS, keys, item % OCTETS, VALUES_AT + 2 * item);
        }
        barrier();
        [[dont_unroll]] for (uint key = 0; key < VALUE_KEYS; key += 4) {
            vec4 weights[THREAD_ROWS];
            UNROLLED(r, THREAD_ROWS) weights[r] = room[OWN_ROW(r) * WEIGHT_STRIDE + (first + key) / 4];
            UNROLLED(each, 4 * THREAD_QUADS) {
                const uint j = BY_QUAD ? each % 4 : each / THREAD_QUADS, q = BY_QUAD ? each / 4 : each % THREAD_QUADS;
                const vec4 value = room[VALUES_AT + (key + j) * QUADS + min(OWN_QUAD(q), QUADS - 1)];
                UNROLLED(r, THREAD_ROWS) outputs[r][q] = fma(vec4(weights[r][j]), value, outputs[r][q]);
            }
        }
    }
}

void main() {
    if (!find_work()) {
        leave_empty();
        return;
    }
    look_up_pages();
    UNROLLED(r, THREAD_ROWS) {
        row_sums[r] = resumed_sums(OWN_ROW(r));
        UNROLLED(q, THREAD_QUADS) outputs[r][q] = vec4(0);
    }
    EACH_OUTPUT(r, q) if (row_sums[r].y > 0.0) outputs[r][q] = OUTPUT_QUAD(r, q);
    if (LANE != 0) UNROLLED(r, THREAD_ROWS) row_sums[r].y = 0.0;

    [[dont_unroll]] for (uint tile_start = first_key; tile_start < end_key; tile_start += TILE_KEYS) {
        forget_addresses(tile_start);
        score(tile_start);
        softmax(tile_start);
        add_values(tile_start);
    }

    EACH_OUTPUT(r, q) OUTPUT_QUAD(r, q) = outputs[r][q];
    UNROLLED(r, THREAD_ROWS) {
        [[unroll]] for (uint apart = 1; apart < LANES; apart *= 2) row_sums[r].y += subgroupShuffleXor(row_sums[r].y, apart);
        if (LANE == 0) VEC2(partial_sums, first_partial + OWN_ROW(r)) = row_sums[r];
    }
}
