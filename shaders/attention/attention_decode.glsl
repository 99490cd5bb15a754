// Flash attention for tiles of 8 query rows, with keys and values decoded straight into matrices.
// See attention.glsl for the layout, and direct.glsl for which elements a thread holds.
//
// The subgroups take the split's tiles in turn, and meet only at the end. Keys, and then the values' dimensions, are the
// rows of the matrices, and query rows are the columns. So a thread has two query rows, and two of every 16 keys.

#include "../include/common.glsl"
#include "../include/coopmat.glsl"
#include "attention.glsl"
#include "attention_direct.glsl"

const uint ROWS = 8, SUBGROUPS = THREADS / SUBGROUP, SWEEP = SUBGROUPS * TILE_KEYS;
const uint STEPS = TILE_KEYS / 16, CHUNKS = HEAD_SIZE / 32, PIECES = HEAD_SIZE / 64;
const int ALL_STORAGE = gl_StorageSemanticsShared | gl_StorageSemanticsBuffer;
const Channels NO_CHANNELS = Channels(uvec4(0), uvec4(0));

shared uvec4 query[CHUNKS * SUBGROUP];
shared vec2 subgroup_sums[ROWS][SUBGROUPS];
shared vec4 subgroup_values[SUBGROUPS][ROWS][17];  // a piece of 64 dimensions, padded against bank conflicts

uvec4 carried_keys[STEPS][CHUNKS][2], carried_values[STEPS][PIECES][4];
Results scores[STEPS], outputs[PIECES][4];
vec2 references = vec2(NO_REFERENCE), totals = vec2(0);  // of the two rows; the totals are this thread's share

#define KEY_OCTET(chunk) (4 * (chunk) + LANE)
#define VALUE_OCTET(piece) (8 * (piece) + OWN_LINE)
#define FROM_LINE(value, line, lane) subgroupShuffle(value, 4 * (line) + (lane))
#define ACROSS_LINES(apart) [[unroll]] for (uint apart = 1; apart < 8; apart *= 2)

// Keys past the end repeat the last one, so that unused places are never read. Their weights are 0.
void load(const bool side, uint tile_start) {
    const uint first = min(tile_start, end_key - 1), last = end_key - 1 - first;
    const uint token = cached_token(side, next_pages[uint(side)], first);
    next_pages[uint(side)] = page_of(side, min(tile_start + SWEEP, end_key - 1));
    if (side == KEY) UNROLLED(step, STEPS) UNROLLED(i, 2) UNROLLED(chunk, CHUNKS) {
        carried_keys[step][chunk][i] =
            load_packed(KEY, token + min(16 * step + 2 * OWN_LINE + i, last), kv_head, KEY_OCTET(chunk));
    }
    if (side == VALUE) UNROLLED(step, STEPS) UNROLLED(i, 4) UNROLLED(piece, PIECES) {
        carried_values[step][piece][i] =
            load_packed(VALUE, token + min(16 * step + 4 * LANE + i, last), kv_head, VALUE_OCTET(piece));
    }
}

// The compiler can't know that `zero` is, so it keeps no queries in registers.
void score(uint zero) {
    UNROLLED(step, STEPS) scores[step] = Results(0.0);
    UNROLLED(chunk, CHUNKS) {
        const uvec4 own_query = query[chunk * SUBGROUP + gl_SubgroupInvocationID + zero];
        UNROLLED(step, STEPS) {
            uvec4 halves[2];
            UNROLLED(i, 2) halves[i] = packed_to_halves(KEY, carried_keys[step][chunk][i], NO_CHANNELS, KEY_OCTET(chunk));
            UNROLLED(quad, 2) {
                scores[step] = coopMatMulAdd(weights_of(halves[0], halves[1], quad), tokens_of(own_query, quad), scores[step]);
            }
        }
    }
}

// Returns the weights of each row as halves: two keys in a word, and a word for each step.
void softmax(uint tile_start, out uvec2 weights[2]) {
    const ivec4 keys = ivec4(0, 1, 16, 17) + int(2 * OWN_LINE);
    UNROLLED(row, 2) {
        vec4 four = vec4(MASKED);
        UNROLLED(step, STEPS) UNROLLED(i, 2) four[2 * step + i] = scores[step][2 * i + row];
        four = masked(four, 2 * LANE + row, tile_start, keys);
        float reference = max(max_of(four), references[row]);
        ACROSS_LINES(apart) reference = max(reference, FROM_LINE(reference, OWN_LINE ^ apart, LANE));
        const float fade = exp2(references[row] - reference);
        references[row] = reference;
        four = exp2(four - reference);
        totals[row] = totals[row] * fade + sum_of(four);
        weights[row] = small_to_halves(four);
        UNROLLED(piece, PIECES) UNROLLED(pair, 4) UNROLLED(i, 2) outputs[piece][pair][2 * i + row] *= fade;
    }
}

// As a column of the product, a thread needs another row's weights, for four neighbouring keys.
void add_values(uvec2 weights[2]) {
    UNROLLED(step, STEPS) {
        uvec2 column;
        UNROLLED(i, 2) {
            const uint even = FROM_LINE(weights[0][step], 2 * LANE + i, OWN_LINE / 2);
            const uint odd = FROM_LINE(weights[1][step], 2 * LANE + i, OWN_LINE / 2);
            column[i] = OWN_LINE % 2 == 0 ? even : odd;
        }
        UNROLLED(piece, PIECES) {
            uvec4 halves[4];
            UNROLLED(i, 4) halves[i] = packed_to_halves(VALUE, carried_values[step][piece][i], NO_CHANNELS, OWN_LINE);
            UNROLLED(pair, 4) {
                const uvec4 words = transposed(halves, pair);
                outputs[piece][pair] =
                    coopMatMulAdd(weights_of(words.xyxy, words.zwzw, 0), tokens_of(column.xyxy, 0), outputs[piece][pair]);
            }
        }
    }
}

float fades[SUBGROUPS + 1];  // of each subgroup's values, and of those resumed

// Returns a row's reference and sum over all subgroups, and sets `fades`.
vec2 merged_sums(uint row, vec2 resumed) {
    vec2 sums = vec2(resumed.x, 0);
    UNROLLED(i, SUBGROUPS) sums.x = max(sums.x, subgroup_sums[row][i].x);
    UNROLLED(i, SUBGROUPS) sums.y += subgroup_sums[row][i].y * (fades[i] = exp2(subgroup_sums[row][i].x - sums.x));
    sums.y += resumed.y * (fades[SUBGROUPS] = exp2(resumed.x - sums.x));
    return sums;
}

// Each of the first 128 threads owns a quad of one row in every piece.
void store() {
    const uint own_row = THREAD / 16 % ROWS, own_quad = THREAD % 16;
    const bool stores = THREAD < 16 * ROWS && first_row + own_row < rows_in_use;
    const vec2 resumed = resumed_sums(own_row);
    UNROLLED(row, 2) {
        ACROSS_LINES(apart) totals[row] += FROM_LINE(totals[row], OWN_LINE ^ apart, LANE);
        if (OWN_LINE == 0) subgroup_sums[2 * LANE + row][gl_SubgroupID] = vec2(references[row], totals[row]);
    }
    barrier();
    const vec2 sums = merged_sums(own_row, resumed);
    UNROLLED(piece, PIECES) {
        if (piece > 0) barrier();
        UNROLLED(row, 2) UNROLLED(quad, 2) {
            vec4 values;
            UNROLLED(i, 4) values[i] = outputs[piece][2 * quad + i / 2][i % 2 * 2 + row];
            subgroup_values[gl_SubgroupID][2 * LANE + row][2 * OWN_LINE + quad] = values;
        }
        barrier();
        const uint at = (first_partial + own_row) * 2 * OCTETS + 16 * piece + own_quad;
        vec4 values = stores && resumed.y > 0.0 ? VEC4(partial_values, at) * fades[SUBGROUPS] : vec4(0);
        UNROLLED(i, SUBGROUPS) values += subgroup_values[i][own_row][own_quad] * fades[i];
        if (stores) VEC4(partial_values, at) = values;
    }
    if (stores && own_quad == 0) VEC2(partial_sums, first_partial + own_row) = sums;
}

// Sets `query`. A subgroup's thread 4 * row + LANE reads that row's KEY_OCTET of each chunk.
void find_inputs();

void main() {
    if (!find_work()) {
        leave_empty();
        return;
    }
    const uint own_start = gl_SubgroupID * TILE_KEYS;
    UNROLLED(side, 2) next_pages[side] = page_of(side == 1, min(first_key + own_start, end_key - 1));
    find_inputs();
    if (WRITES_CACHE) controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, ALL_STORAGE, gl_SemanticsAcquireRelease);
    load(KEY, first_key + own_start);
    UNROLLED(piece, PIECES) UNROLLED(pair, 4) outputs[piece][pair] = Results(0.0);
    if (!WRITES_CACHE) barrier();

    uint sweep = first_key;
    [[dont_unroll]] do {
        const uint tile_start = sweep + own_start;
        uvec2 weights[2];
        load(VALUE, tile_start);
        score(sweep >> 31);
        load(KEY, tile_start + SWEEP);
        softmax(tile_start, weights);
        add_values(weights);
    } while ((sweep += SWEEP) < end_key);
    store();
}
