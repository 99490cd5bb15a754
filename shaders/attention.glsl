// What the attention kernels share. The grid is (tiles of query rows, KV heads, splits).
//
// A dispatch covers one range of keys, which the splits share out. Each split keeps a partial result for each row:
// a reference score, the sum of 2^(score - reference), and the sum of values under those weights. Later ranges resume
// from it, so the memory is the same at any depth. A partial result whose sum is 0 is empty, and its values are junk.
//
// A row is one token's head, at [KV head][token][head of its group]. Queries come scaled for base 2.
//
// With SLIDING, a row sees only that many keys, and the cache is a ring with room for those and a batch. Ranges then
// count its slots. Every row visits all that are filled, and a slot's age tells whether it is seen.

layout(push_constant) uniform Parameters {
    COMMON_PARAMETERS;
    uint query_rows;          // for each KV head, with padding
    uint first_key, end_key;  // positions; the range that starts at 0 is the first
    uint segment_start;       // the position of the bound keys' first
    uint splits;
} p;

#include "cache/read.glsl"

layout(constant_id = 9) const uint GROUP_HEADS = 1;
layout(constant_id = 10) const uint TILE_ROWS = 16;
layout(constant_id = 11) const uint TILE_KEYS = 32;
layout(constant_id = 14) const uint SLIDING = 0;
layout(constant_id = 15) const uint RING = 1;

INPUT(2, queries);
INPUT(3, step_state);
OUTPUT(4, partial_values);  // [split][KV head][row][HEAD_SIZE]
OUTPUT(5, partial_sums);    // [split][KV head][row] (reference, sum)

// Both finite, and far enough apart that a masked score weighs nothing even before any key was seen.
const float NO_REFERENCE = -1e30, MASKED = -1e38;

uint position, rows_in_use, first_row, first_partial, first_key, end_key;

// False if the workgroup has nothing to do. The keys in use come from the step, so one recording serves many depths.
bool find_work() {
    position = STEP(position);
    rows_in_use = STEP(count) * GROUP_HEADS;
    first_row = (CEIL_DIV(p.query_rows, TILE_ROWS) - 1 - GROUP.x) * TILE_ROWS;  // the longest rows start first
    first_partial = (GROUP.z * KV_HEADS + GROUP.y) * p.query_rows + first_row;
    if (first_row >= rows_in_use) return false;

    const uint last_token = ((SLIDING > 0 ? rows_in_use : min(first_row + TILE_ROWS, rows_in_use)) - 1) / GROUP_HEADS;
    const uint end = clamp(position + last_token + 1, p.first_key, p.end_key);
    const uint share = CEIL_DIV(CEIL_DIV(end - p.first_key, TILE_KEYS), p.splits) * TILE_KEYS;
    first_key = p.first_key + GROUP.z * share;
    end_key = min(first_key + share, end);
    return first_key < end_key;
}

// For the kernel that writes the sums, when it finds no work: a first range must still mark its splits as empty.
void leave_empty() {
    if (p.first_key != 0) return;
    for (uint row = THREAD; row < TILE_ROWS && first_row + row < rows_in_use; row += THREADS) {
        VEC2(partial_sums, first_partial + row) = vec2(NO_REFERENCE, 0);
    }
}

vec2 resumed_sums(uint row) {
    return p.first_key != 0 && first_row + row < rows_in_use ? VEC2(partial_sums, first_partial + row) : vec2(NO_REFERENCE, 0);
}

// One past the last key that a row of the tile sees here.
uint visible_end(uint row) {
    if (first_row + row >= rows_in_use) return 0;
    return SLIDING > 0 ? end_key : min(position + (first_row + row) / GROUP_HEADS + 1, end_key);
}

// A slot that a later token of the batch has taken comes out older than any that is seen.
uint age_of(uint slot, uint row) { return ((position + (first_row + row) / GROUP_HEADS) % RING + RING - slot) % RING; }
