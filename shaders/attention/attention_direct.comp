#version 450
// Flash attention for a batch, with f16 keys and values, on matrices whose elements threads set themselves.
// See attention.glsl for the layout, and direct.glsl for which elements a thread holds.
//
// A subgroup owns STRIPS strips of 16 rows. A thread has two rows of each, and four neighbouring keys in every 16.
// So it needs only one reference and one sum for a row, and scores become weights where they lie.
// TILE_KEYS * OCTETS is a multiple of THREADS.
// With FINISHES, the range has all of one span's keys, and its result goes to y as attention_merge.comp would write it.
// Tiers: coopmat2

#include "../include/common.glsl"
#include "../include/coopmat.glsl"
// The workgroup's place in the grid is its own choice. See `choose_group`.
uvec3 own_group;
#undef GROUP
#define GROUP own_group
#include "attention.glsl"
#include "attention_direct.glsl"

layout(constant_id = 12) const uint HELD = 1;  // chunks of 32 dimensions of the queries that stay in registers
layout(constant_id = 13) const bool FINISHES = false;
layout(constant_id = 18) const uint CORES = 0;  // for a brief prompt, which has one span and one split

OUTPUT(6, y);  // f16

const uint STRIPS = TILE_ROWS / (THREADS / SUBGROUP) / 16, CHUNKS = HEAD_SIZE / 32, STEPS = TILE_KEYS / 16;
const uint ITEMS = TILE_KEYS * OCTETS, KEY_ROUNDS = ITEMS / THREADS, VALUE_ROUNDS = CEIL_DIV(ITEMS / 4, THREADS);
const uint PARKED_AT = 2 * ITEMS;

// Keys are [key][octet]. Values are [step][pair of an octet's dimensions][four keys][octet], so that one word is
// those keys' two dimensions. Octets are swapped against bank conflicts. Then come each thread's other queries.
shared uvec4 room[PARKED_AT + (CHUNKS - HELD) * STRIPS * 2 * THREADS];

uvec4 carried_keys[KEY_ROUNDS], carried_values[VALUE_ROUNDS][4];
Weights held[STRIPS][GREATER(HELD, 1)][2];
Results scores[STRIPS][STEPS][2], outputs[STRIPS][OCTETS];
vec2 row_sums[STRIPS][2];  // the reference, and this thread's share of the sum

#define LINE(round) (THREAD / OCTETS + (round) * (THREADS / OCTETS))
#define FOUR_KEYS(round) (4 * THREADS > ITEMS ? LINE(0) % (TILE_KEYS / 4) : LINE(round))
#define OWN_ROW(strip, lower) ((gl_SubgroupID * STRIPS + (strip)) * 16 + 8 * (lower) + OWN_LINE)
#define EACH_ROW(strip, lower) UNROLLED(strip, STRIPS) UNROLLED(lower, 2)
#define OWN_OCTET(chunk) ((chunk) / 2 * 8 + 2 * LANE + (chunk) % 2)
#define PARKED(strip, chunk, quad) room[PARKED_AT + ((((chunk) - HELD) * STRIPS + (strip)) * 2 + (quad)) * THREADS + THREAD]
#define SCORE(strip, lower, step, key) scores[strip][step][(key) / 2][2 * (lower) + (key) % 2]
// A thread has 16 neighbouring dimensions in every 64 of a row's output, as four quads.
#define OUTPUT_OF(strip, lower, quad, i) outputs[strip][(quad) / 4 * 8 + (quad) % 2 * 4 + (i)][2 * (lower) + (quad) / 2 % 2]
#define OWN_QUAD(quad) ((quad) / 4 * 16 + 4 * LANE + (quad) % 4)
#define PARTIAL(strip, lower, quad) \
    VEC4(partial_values, (first_partial + OWN_ROW(strip, lower)) * 2 * OCTETS + OWN_QUAD(quad))

// Keys past the end repeat the last one, so that unused places are never read. Their weights are 0.
void load(const bool side, uint tile_start) {
    const uint first = (first_token_of(side, tile_start) * KV_HEADS + kv_head) * OCTETS + THREAD % OCTETS;
    const uint last = end_key - 1 - min(tile_start, end_key - 1);
    if (side == KEY) {
        UNROLLED(round, KEY_ROUNDS) carried_keys[round] = UVEC4(keys, first + min(LINE(round), last) * KV_HEADS * OCTETS);
    } else {
        UNROLLED(round, VALUE_ROUNDS) UNROLLED(i, 4) {
            carried_values[round][i] = UVEC4(values, first + min(4 * FOUR_KEYS(round) + i, last) * KV_HEADS * OCTETS);
        }
    }
}

void stage_keys() { UNROLLED(round, KEY_ROUNDS) room[(THREAD ^ LINE(0) % 2) + round * THREADS] = carried_keys[round]; }

void stage_values() {
    UNROLLED(round, VALUE_ROUNDS) {
        const uint step = FOUR_KEYS(round) / 4, lane = FOUR_KEYS(round) % 4;
        const uint at = ITEMS + (step * 16 + lane) * OCTETS + (THREAD % OCTETS ^ 2 * lane);
        UNROLLED(pair, 4) room[at + 4 * OCTETS * pair] = transposed(carried_values[round], pair);
    }
}

void load_queries() {
    UNROLLED(strip, STRIPS) UNROLLED(chunk, CHUNKS) {
        const uint at = (QUERY_MATRIX(OWN_ROW(strip, 0) - OWN_LINE) + OWN_LINE) * OCTETS + OWN_OCTET(chunk);
        const uvec4 upper = UVEC4(queries, at), lower = UVEC4(queries, at + 8 * OCTETS);
        UNROLLED(quad, 2) {
            if (chunk < HELD) held[strip][chunk][quad] = weights_of(RENAMED(upper), RENAMED(lower), quad);
            else PARKED(strip, chunk, quad) = (quad == 0 ? uvec4(upper.xy, lower.xy) : uvec4(upper.zw, lower.zw)).xzyw;
        }
    }
}

void resume() {
    EACH_ROW(strip, lower) {
        const vec2 sums = FINISHES ? vec2(NO_REFERENCE, 0) : resumed_sums(OWN_ROW(strip, lower));
        row_sums[strip][lower] = vec2(sums.x, LANE == 0 ? sums.y : 0.0);
        UNROLLED(quad, OCTETS / 2) {
            const vec4 values = sums.y > 0.0 ? PARTIAL(strip, lower, quad) : vec4(0);
            UNROLLED(i, 4) OUTPUT_OF(strip, lower, quad, i) = values[i];
        }
    }
}

// The products add to these.
void start_scores(uint tile_start, const bool masks) {
    EACH_ROW(strip, lower) UNROLLED(step, STEPS) {
        const ivec4 keys = ivec4(0, 1, 2, 3) + int(16 * step + 4 * LANE);
        const vec4 four = masks ? masked(vec4(0), OWN_ROW(strip, lower), tile_start, keys) : vec4(0);
        UNROLLED(key, 4) SCORE(strip, lower, step, key) = four[key];
    }
}

void score() {
    UNROLLED(chunk, CHUNKS) {
        Weights query[STRIPS][2];
        UNROLLED(strip, STRIPS) UNROLLED(quad, 2) {
            if (chunk < HELD) {
                query[strip][quad] = held[strip][chunk][quad];
            } else {
                const uvec4 words = PARKED(strip, chunk, quad);
                query[strip][quad] = weights_of(words.xzxz, words.ywyw, 0);
            }
        }
        const uint own = (OWN_LINE / 2 * 4 + OWN_LINE % 2) * OCTETS + (OWN_OCTET(chunk % 2) ^ OWN_LINE % 2);
        UNROLLED(step, STEPS) UNROLLED(block, 2) {
            const uvec4 key = room[own + (16 * step + 2 * block) * OCTETS + chunk / 2 * 8];
            UNROLLED(quad, 2) UNROLLED(strip, STRIPS) {
                scores[strip][step][block] =
                    coopMatMulAdd(query[strip][quad], tokens_of(key, quad), scores[strip][step][block]);
            }
        }
    }
}

vec4 scores_of(const uint strip, const uint lower, const uint step) {
    vec4 four;
    UNROLLED(key, 4) four[key] = SCORE(strip, lower, step, key);
    return four;
}

void follow_peaks() {
    EACH_ROW(strip, lower) {
        vec4 peaks = scores_of(strip, lower, 0);
        UNROLLED(step, STEPS - 1) peaks = max(peaks, scores_of(strip, lower, step + 1));
        const vec2 old = row_sums[strip][lower];
        float reference = max(max_of(peaks), old.x);
        UNROLLED(i, 2) reference = max(reference, subgroupShuffleXor(reference, 1 + i));
        const float fade = exp2(old.x - reference);
        row_sums[strip][lower] = vec2(reference, old.y * fade);
        UNROLLED(j, OCTETS) UNROLLED(e, 2) outputs[strip][j][2 * lower + e] *= fade;
    }
}

void add_values() {
    const uint own = ITEMS + LANE * OCTETS + (OWN_LINE ^ 2 * LANE);
    UNROLLED(step, STEPS) {
        Weights weights[STRIPS];
        UNROLLED(strip, STRIPS) {
            uvec2 halves[2];
            UNROLLED(lower, 2) {
                const vec4 four = exp2(scores_of(strip, lower, step) - row_sums[strip][lower].x);
                row_sums[strip][lower].y += sum_of(four);
                halves[lower] = small_to_halves(four);
            }
            weights[strip] = weights_of(halves[0].xyxy, halves[1].xyxy, 0);
        }
        UNROLLED(j, OCTETS / 2) {
            const uvec4 value = room[own + (step * 4 + j % 4) * 4 * OCTETS + j / 4 * 8];
            UNROLLED(i, 2) UNROLLED(strip, STRIPS) {
                outputs[strip][2 * j + i] = coopMatMulAdd(weights[strip], tokens_of(value, i), outputs[strip][2 * j + i]);
            }
        }
    }
}

// Where a row of the tile starts.
uint y_octet(uint row) {
    row += first_row;
    return ((row / GROUP_HEADS * KV_HEADS + kv_head) * GROUP_HEADS + row % GROUP_HEADS) * OCTETS;
}

// Rows that only pad the batch become zeros.
void clear_padding() {
    const uint end = min(first_row + TILE_ROWS, p.span_rows * GROUP_HEADS);
    for (uint i = max(first_row, rows_in_use) * OCTETS + THREAD; i < end * OCTETS; i += THREADS) {
        UVEC4(y, y_octet(i / OCTETS - first_row) + i % OCTETS) = uvec4(0);
    }
}

void store() {
    EACH_ROW(strip, lower) {
        vec2 sums = row_sums[strip][lower];
        UNROLLED(i, 2) sums.y += subgroupShuffleXor(sums.y, 1 + i);
        if (first_row + OWN_ROW(strip, lower) >= rows_in_use) continue;
        if (!FINISHES && LANE == 0) VEC2(partial_sums, first_partial + OWN_ROW(strip, lower)) = sums;
        UNROLLED(quad, OCTETS / 2) {
            vec4 values;
            UNROLLED(i, 4) values[i] = OUTPUT_OF(strip, lower, quad, i);
            if (!FINISHES) PARTIAL(strip, lower, quad) = values;
            else UVEC2(y, 2 * y_octet(OWN_ROW(strip, lower)) + OWN_QUAD(quad)) = to_halves(values * (1.0 / sums.y));
        }
    }
}

// A brief prompt's tiles differ widely in their keys, and two share a core. So the longest of all heads start first,
// and each core's second tile is the shorter, the longer its first.
uvec3 choose_group() {
    const uvec3 group = gl_WorkGroupID + p.first_group;
    if (CORES == 0) return group;
    const uint tiles = CEIL_DIV(p.query_rows, TILE_ROWS), pairs_end = min(2 * CORES, tiles * KV_HEADS);
    uint rank = group.y * tiles + group.x;
    if (rank >= CORES && rank < pairs_end) rank = CORES + pairs_end - 1 - rank;
    return uvec3(rank / KV_HEADS, rank % KV_HEADS, 0);
}

void main() {
    own_group = choose_group();
    const bool works = find_work();
    if (FINISHES) clear_padding();
    if (!works) {
        if (!FINISHES) leave_empty();
        return;
    }
    look_up_pages();
    load(KEY, first_key);
    load_queries();
    resume();
    stage_keys();
    const uint seen_by_all = SLIDING > 0 || PART == EXACT ? 0 : visible_end(0, 0);
    uint tile_start = first_key;
    [[dont_unroll]] do {
        if (tile_start + TILE_KEYS > seen_by_all) start_scores(tile_start, true); else start_scores(tile_start, false);
        barrier();
        load(VALUE, tile_start);
        score();
        stage_values();
        load(KEY, tile_start + TILE_KEYS);
        follow_peaks();
        barrier();
        add_values();
        stage_keys();
    } while ((tile_start += TILE_KEYS) < end_key);
    store();
}
