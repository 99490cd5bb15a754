// What the attention kernels share. The grid is (tiles of query rows, spans x KV heads, splits).
// A ragged group counts as one span there, and each tile finds its own.
//
// A dispatch covers one range of keys, which the splits share out. Each split keeps a partial result for each row:
// a reference score, the sum of 2^(score - reference), and the sum of values under those weights. Later ranges resume
// from it, so the memory is the same at any depth. A partial result whose sum is 0 is empty, and its values are junk.
//
// A row is one token's head, at [span][KV head][token][head of its group]. Queries come scaled for base 2.
//
// With SLIDING, a row sees only that many keys, and the cache is a ring with room for those and a batch. Ranges then
// count its places. Every row visits all that are filled, and a place's age tells whether it is seen.
//
// With TWO_WAY, every row also sees the keys after its own, up to its span's `two_way_end`.
//
// A kvarn4 cache is read in two parts. The EXACT one counts the first tile and then the tail, as if no key lay between.

layout(push_constant) uniform Parameters {
    COMMON_PARAMETERS;
    SPAN_PARAMETERS;
    SEGMENT_PARAMETERS;
    uint query_rows, split_rows;  // for each KV head, with padding; and of all heads and spans
    uint first_key, keys;         // the range, counted from the segment's start
    uint resumes;                 // whether an earlier range has left partial results
    uint splits, least_keys;      // no split takes fewer
    uint window_start;            // counted like the range
#ifdef FROM_PROJECTION
    ROPE_PARAMETERS;
    uint stride, query_stride;  // of a token and of a query head, in octets like the three columns
    uvec3 columns;
#endif
} p;

#include "../cache/read.glsl"

layout(constant_id = 9) const uint GROUP_HEADS = 1;
layout(constant_id = 10) const uint TILE_ROWS = 16;
layout(constant_id = 11) const uint TILE_KEYS = 32;
layout(constant_id = 14) const uint SLIDING = 0;
layout(constant_id = 15) const uint RING = 1;
const uint WHOLE = 0, EXACT = 1, RECORDS = 2;
layout(constant_id = 16) const uint PART = 0;
// A bit for the keys and one for the values, where they lie in order from `window_start`, with no pages or ring.
layout(constant_id = 17) const uint EXPANDED = 0;
layout(constant_id = 27) const bool TWO_WAY = false;

INPUT(2, queries);
INPUT(3, step_state);
OUTPUT(4, partial_values);  // [split][span][KV head][row][HEAD_SIZE]
OUTPUT(5, partial_sums);    // [split][span][KV head][row] (reference, sum)

#include "../cache/pages.glsl"
#include "../include/spans.glsl"

// Both finite, and far enough apart that a masked score weighs nothing even before any key was seen.
const float NO_REFERENCE = -1e30, MASKED = -1e38;
// Where a reference moves only when a score passes it by this much, weights stay below 2^8, far inside f16.
const float HEADROOM = 8.0;

uint position, kv_head, rows_in_use, first_row, first_query, first_partial, range_start, first_key, end_key, skipped_keys;

const bool PAGED = SLIDING == 0 && PART != EXACT;
uint table_or_slot;

bool is_expanded(const bool side) { return (EXPANDED >> uint(side) & 1) != 0; }

// Apart from `cached_token`, so that a kernel can ask for a page before it needs the page's tokens.
uint page_of(const bool side, uint key) { return PAGED && !is_expanded(side) ? page_in(table_or_slot, key) : 0; }

uint cached_token(const bool side, uint page, uint key) {
    if (is_expanded(side)) return key - (range_start - p.first_key + p.window_start);
    if (PAGED) return place_in_page(page, key);
    if (PART == EXACT) key = exact_place(key < RECORD_TOKENS ? key : key + skipped_keys, RING);
    return place_in_ring(table_or_slot, key);
}

uint cached_token(const bool side, uint key) { return cached_token(side, page_of(side, key), key); }

// A tile lies within one page. Each side's next page is asked for a tile early, so that no load of keys waits for it.
uint next_pages[2];

void look_up_pages() { UNROLLED(side, 2) next_pages[side] = page_of(side == 1, first_key); }

// Call it for each tile in turn. A tile past the end has only the last key.
uint first_token_of(const bool side, uint tile_start) {
    const uint token = cached_token(side, next_pages[uint(side)], min(tile_start, end_key - 1));
    next_pages[uint(side)] = page_of(side, min(tile_start + TILE_KEYS, end_key - 1));
    return token;
}

// The position of the newest key that the step's token sees.
uint newest_key(uint token) { return TWO_WAY ? STEP(two_way_end) - 1 : position + token; }

// One past the last key of this part that the step's token sees.
uint causal_end(uint token) {
    return PART == RECORDS ? records_end(position + token) : newest_key(token) + 1 - skipped_keys;
}

// Turns to the span that owns a tile of queries, and returns the tile's place among that span's.
uint enter_tile(uint tile) {
    step_span = p.first_span + GROUP.y / KV_HEADS;
    for (uint span = p.span_rows > 0 ? 0 : p.spans; span-- > 0;) {
        step_span = p.first_span + span;
        const uint first_tile = first_query_tile(GROUP_HEADS, TILE_ROWS);
        if (STEP(count) > 0 && tile >= first_tile) return tile - first_tile;
    }
    return p.span_rows > 0 ? tile : CEIL_DIV(p.query_rows, TILE_ROWS);
}

// False if the workgroup has nothing to do. The keys in use come from the step, so one recording serves many depths.
bool find_work() {
    const uint tile = CEIL_DIV(p.query_rows, TILE_ROWS) - 1 - GROUP.x;  // the longest rows start first
    first_row = enter_tile(tile) * TILE_ROWS;
    first_query = GROUP.y * p.query_rows + tile * TILE_ROWS;
    first_partial = GROUP.z * p.split_rows + first_query;
    kv_head = GROUP.y % KV_HEADS;
    position = STEP(position);
    table_or_slot = PAGED ? STEP(table_start) : STEP(slot);
    skipped_keys = PART == EXACT ? records_end(position) - RECORD_TOKENS : 0;
    rows_in_use = STEP(count) * GROUP_HEADS;
    range_start = segment_position() + p.first_key;
    if (first_row >= rows_in_use) return false;

    const uint last_token = ((SLIDING > 0 ? rows_in_use : min(first_row + TILE_ROWS, rows_in_use)) - 1) / GROUP_HEADS;
    const uint start = PART == RECORDS ? max(range_start, RECORD_TOKENS) : range_start;
    const uint end = max(start, min(causal_end(last_token), range_start + p.keys));
    const uint share = CEIL_DIV(max(CEIL_DIV(end - start, p.splits), p.least_keys), TILE_KEYS) * TILE_KEYS;
    first_key = start + GROUP.z * share;
    end_key = min(first_key + share, end);
    return first_key < end_key;
}

// The row where a matrix of queries starts. One that would pass its KV head's end repeats the last.
#define QUERY_MATRIX(row) min(first_query + (row), (GROUP.y + 1) * p.query_rows - MATRIX_M)

// For the kernel that writes the sums, when it finds no work: a first range must still mark its splits as empty.
void leave_empty() {
    if (p.resumes != 0) return;
    for (uint row = THREAD; row < TILE_ROWS && first_row + row < rows_in_use; row += THREADS) {
        VEC2(partial_sums, first_partial + row) = vec2(NO_REFERENCE, 0);
    }
}

vec2 resumed_sums(uint row) {
    return p.resumes != 0 && first_row + row < rows_in_use ? VEC2(partial_sums, first_partial + row)
                                                           : vec2(NO_REFERENCE, 0);
}

// One past the last key that a row of the tile sees here, or 0 if it sees none around `key`.
uint visible_end(uint row, uint key) {
    const uint token = (first_row + row) / GROUP_HEADS;
    if (first_row + row >= rows_in_use) return 0;
    if (PART == EXACT && key >= RECORD_TOKENS && key + skipped_keys < records_end(position + token)) return 0;
    return SLIDING > 0 ? end_key : min(causal_end(token), end_key);
}

// A place that a later token of the batch has taken comes out older than any that is seen.
uint age_of(uint place, uint row) {
    return (newest_key((first_row + row) / GROUP_HEADS) % RING + RING - place) % RING;
}

// The age from which a row sees no key. Its window reaches back from its own token.
uint window_of(uint row) {
    const uint token = (first_row + row) / GROUP_HEADS;
    return TWO_WAY ? SLIDING + newest_key(token) - position - token : SLIDING;
}

// A row's scores for four keys, counted from the tile's start, with MASKED for those that it doesn't see.
vec4 masked(vec4 scores, uint row, uint tile_start, ivec4 keys) {
    scores = mix(vec4(MASKED), scores, lessThan(keys, ivec4(visible_end(row, tile_start) - tile_start)));
    if (SLIDING == 0) return scores;
    const ivec4 ages = int(age_of(tile_start, row)) - keys;
    return mix(vec4(MASKED), scores, lessThan(ages + (ages >> 31 & int(RING)), ivec4(window_of(row))));
}
