#version 450
// Flash attention for heads of 512, and for latents of 512 after a rotary key of 64, whose outputs are too many for one
// subgroup. See attention.glsl for the layout, and direct.glsl for which elements a thread holds.
//
// Each of 8 subgroups owns 64 dimensions of the queries, keys, values and outputs, so it loads its share of a tile of
// 32 keys alone. The subgroups' parts of the scores meet in shared memory, where a thread owns four keys of one row.
// A rotary key is no part of the value: it makes a ninth part, of which a subgroup finds 8 keys of one strip.
// Tiers: coopmat2

#define INDEX_BY_CALLS
#include "../include/common.glsl"
#include "../include/coopmat.glsl"
#include "attention.glsl"
#include "attention_direct.glsl"

const uint STRIPS = TILE_ROWS / 16, ROTARY_OCTETS = OCTETS - 64, ROOM = 256;

// A subgroup's room has [key][octet], and then its scores as [row][four keys]. Both are swapped against bank conflicts.
shared uvec4 rooms[8 * ROOM];
shared vec2 rotary_scores[2][TILE_ROWS * 8];
shared uvec4 weights[STRIPS * 2 * 32];  // [strip][step][thread], as a thread's registers hold them
shared float fades[TILE_ROWS];

uvec4 carried[2][8], carried_rotary[2], four_values[2][4];
Weights held[STRIPS][2][2], held_rotary[2][2];
Results outputs[STRIPS][8];
vec2 row_sums;  // the reference, and this thread's share of the sum

#define OWN_ROOM (gl_SubgroupID * ROOM)
#define FIRST_OCTET (ROTARY_OCTETS + 8 * gl_SubgroupID)
#define ROTARY_STEP (gl_SubgroupID / 2 % 2)
#define ROTARY_BLOCK (gl_SubgroupID % 2)
#define ROTARY_STRIP (gl_SubgroupID / 4)
#define KEY_OF(step, block) (16 * (step) + 2 * (block) + OWN_LINE / 2 * 4 + OWN_LINE % 2)
#define OWN_ROW(strip, lower) (16 * (strip) + 8 * (lower) + OWN_LINE)
#define EACH_ROW(strip, lower) UNROLLED(strip, STRIPS) UNROLLED(lower, 2)
#define SUMMED_ROW (THREAD / 8)
#define QUAD_AT(row, quad) ((row) * 8 + ((quad) ^ (row) % 2 * 4))
// A thread has 16 neighbouring dimensions of a row's output, as four quads.
#define OUTPUT_OF(strip, lower, quad, i) outputs[strip][(quad) % 2 * 4 + (i)][2 * (lower) + (quad) / 2]
#define PARTIAL(row, quad) VEC4(partial_values, (first_partial + (row)) * 2 * OCTETS + (quad))

// Keys past the end repeat the last one, so that unused places are never read. Their weights are 0.
void load(const bool side, uint tile_start) {
    const uint first = first_token_of(side, tile_start), last = end_key - 1 - min(tile_start, end_key - 1);
    UNROLLED(i, 8) {
        const uint token = first + min(4 * i + gl_SubgroupInvocationID / 8, last);
        carried[uint(side)][i] = load_packed(side, token, kv_head, FIRST_OCTET + gl_SubgroupInvocationID % 8);
    }
    if (ROTARY_OCTETS == 0) return;
    const uint token = first + min(KEY_OF(ROTARY_STEP, ROTARY_BLOCK), last);
    UNROLLED(chunk, 2) carried_rotary[chunk] = load_packed(KEY, token, kv_head, 2 * LANE + chunk);
}

uvec4 decoded(const bool side, uvec4 packed, uint octet) {
    return packed_to_halves(side, packed, Channels(uvec4(0), uvec4(0)), octet);
}

void stage(const bool side) {
    const uint own = gl_SubgroupInvocationID ^ gl_SubgroupInvocationID / 8 % 2;
    sync_subgroup();
    UNROLLED(i, 8) {
        rooms[OWN_ROOM + (own ^ i % 4 * 2) + 32 * i] = decoded(side, carried[uint(side)][i], gl_SubgroupInvocationID % 8);
    }
    sync_subgroup();
}

void load_queries(out Weights chunks[2][2], uint strip, uint first_octet) {
    UNROLLED(chunk, 2) {
        const uint at = (QUERY_MATRIX(16 * strip) + OWN_LINE) * OCTETS + first_octet + 2 * LANE + chunk;
        const uvec4 upper = RENAMED(UVEC4(queries, at)), lower = RENAMED(UVEC4(queries, at + 8 * OCTETS));
        UNROLLED(quad, 2) chunks[chunk][quad] = weights_of(upper, lower, quad);
    }
}

void resume() {
    row_sums = resumed_sums(SUMMED_ROW % TILE_ROWS) * vec2(1, THREAD % 8 == 0);
    EACH_ROW(strip, lower) {
        const bool is_empty = resumed_sums(OWN_ROW(strip, lower)).y == 0.0;
        UNROLLED(quad, 4) {
            const vec4 four = is_empty ? vec4(0) : PARTIAL(OWN_ROW(strip, lower), 2 * FIRST_OCTET + 4 * LANE + quad);
            UNROLLED(i, 4) OUTPUT_OF(strip, lower, quad, i) = four[i];
        }
    }
}

void score_rotary_keys() {
    Results part = Results(0.0);
    UNROLLED(chunk, 2) {
        const uvec4 key = decoded(KEY, carried_rotary[chunk], 2 * LANE + chunk);
        UNROLLED(quad, 2) part = coopMatMulAdd(held_rotary[chunk][quad], tokens_of(key, quad), part);
    }
    if (STRIPS == 2 || ROTARY_STRIP == 0) UNROLLED(lower, 2) {
        rotary_scores[ROTARY_BLOCK][QUAD_AT(OWN_ROW(ROTARY_STRIP, lower), 4 * ROTARY_STEP + LANE)] =
            vec2(part[2 * lower], part[2 * lower + 1]);
    }
}

void read_values() {
    const uint own = OWN_ROOM + 32 * LANE;
    UNROLLED(step, 2) UNROLLED(i, 4) {
        four_values[step][i] = rooms[own + (OWN_LINE ^ 2 * LANE ^ i % 2) + (16 * step + i) * 8];
    }
}

void score() {
    Results parts[STRIPS][2][2];
    UNROLLED(chunk, 2) {
        const uint own = OWN_ROOM + KEY_OF(0, 0) * 8 + (2 * LANE + chunk ^ OWN_LINE);
        UNROLLED(step, 2) UNROLLED(block, 2) {
            const uvec4 key = rooms[own + (16 * step + 2 * block) * 8];
            UNROLLED(quad, 2) UNROLLED(strip, STRIPS) {
                if (chunk + quad == 0) parts[strip][step][block] = Results(0.0);
                parts[strip][step][block] =
                    coopMatMulAdd(held[strip][chunk][quad], tokens_of(key, quad), parts[strip][step][block]);
            }
        }
    }
    if (LATENT) read_values();
    sync_subgroup();
    UNROLLED(step, 2) EACH_ROW(strip, lower) {
        vec4 four;
        UNROLLED(key, 4) four[key] = parts[strip][step][key / 2][2 * lower + key % 2];
        rooms[OWN_ROOM + QUAD_AT(OWN_LINE, 4 * step + LANE) + 8 * (16 * strip + 8 * lower)] = floatBitsToUint(four);
    }
}

void softmax(uint tile_start) {
    const uint row = SUMMED_ROW, quad = THREAD % 8, at = QUAD_AT(row, quad);
    vec4 scores = ROTARY_OCTETS > 0 ? vec4(rotary_scores[0][at], rotary_scores[1][at]) : vec4(0);
    UNROLLED(part, 8) scores += uintBitsToFloat(rooms[at + part * ROOM]);
    scores = masked(scores, row, tile_start, ivec4(0, 1, 2, 3) + int(4 * quad));
    float reference = max(max_of(scores), row_sums.x);
    UNROLLED(i, 3) reference = max(reference, subgroupShuffleXor(reference, 1u << i));
    const float fade = exp2(row_sums.x - reference);
    if (quad == 0) fades[row] = fade;
    const vec4 four = exp2(scores - reference);
    row_sums = vec2(reference, row_sums.y * fade + sum_of(four));
    UNROLLED(pair, 2) {
        weights[(row / 16 * 2 + quad / 4) * 32 + row % 8 * 4 + quad % 4][2 * pair + row / 8 % 2] =
            small_to_halves(four)[pair];
    }
}

void add_values() {
    EACH_ROW(strip, lower) {
        const float fade = fades[OWN_ROW(strip, lower)];
        UNROLLED(j, 8) UNROLLED(e, 2) outputs[strip][j][2 * lower + e] *= fade;
    }
    if (!LATENT) {
        stage(VALUE);
        read_values();
    }
    UNROLLED(step, 2) {
        Weights own[STRIPS];
        UNROLLED(strip, STRIPS) {
            const uvec4 words = weights[gl_SubgroupInvocationID + (2 * strip + step) * 32];
            own[strip] = weights_of(words.xzxz, words.ywyw, 0);
        }
        UNROLLED(pair, 4) {
            const uvec4 value = transposed(four_values[step], pair);
            UNROLLED(i, 2) UNROLLED(strip, STRIPS) {
                outputs[strip][2 * pair + i] = coopMatMulAdd(own[strip], tokens_of(value, i), outputs[strip][2 * pair + i]);
            }
        }
    }
}

void store() {
    EACH_ROW(strip, lower) if (first_row + OWN_ROW(strip, lower) < rows_in_use) UNROLLED(quad, 4) {
        vec4 four;
        UNROLLED(i, 4) four[i] = OUTPUT_OF(strip, lower, quad, i);
        PARTIAL(OWN_ROW(strip, lower), 2 * FIRST_OCTET + 4 * LANE + quad) = four;
    }
    UNROLLED(i, 3) row_sums.y += subgroupShuffleXor(row_sums.y, 1u << i);
    if (SUMMED_ROW >= TILE_ROWS || first_row + SUMMED_ROW >= rows_in_use) return;
    if (THREAD % 8 == 0) VEC2(partial_sums, first_partial + SUMMED_ROW) = row_sums;
    UNROLLED(i, ROTARY_OCTETS / 4) PARTIAL(SUMMED_ROW, 8 * i + THREAD % 8) = vec4(0);
}

void main() {
    if (!find_work()) {
        leave_empty();
        return;
    }
    look_up_pages();
    load(KEY, first_key);
    UNROLLED(strip, STRIPS) load_queries(held[strip], strip, FIRST_OCTET);
    if (ROTARY_OCTETS > 0) load_queries(held_rotary, ROTARY_STRIP % STRIPS, 0);
    resume();
    stage(KEY);
    uint tile_start = first_key;
    [[dont_unroll]] do {
        if (!LATENT) load(VALUE, tile_start);
        if (ROTARY_OCTETS > 0) score_rotary_keys();
        score();
        barrier();
        load(KEY, tile_start + TILE_KEYS);
        if (STRIPS == 2 || SUMMED_ROW < TILE_ROWS) softmax(tile_start);
        barrier();
        add_values();
        stage(KEY);
    } while ((tile_start += TILE_KEYS) < end_key);
    store();
}
