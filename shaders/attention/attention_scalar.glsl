// The steps of attention in plain f32, for a tile of up to 8 rows and of one key for each thread.
// For scores and weights a thread owns a key. For values it owns an octet of every KEY_LANES-th key.

#include "attention.glsl"

const uint KEY_LANES = THREADS / OCTETS;
const uint PARTS = 16;  // of a row, in a reduction over the threads

shared vec4 query_tile[TILE_ROWS * OCTETS * 2];
shared float exchange[8 * THREADS];
shared float row_parts[TILE_ROWS * PARTS];

float row_numbers[TILE_ROWS];  // this thread's key's score, then weight, in each row
Octet outputs[TILE_ROWS];

void stage_queries() {
    for (uint i = THREAD; i < TILE_ROWS * OCTETS * 2; i += THREADS) {
        const bool in_use = first_row + i / (OCTETS * 2) < rows_in_use;
        query_tile[i] = in_use ? VEC4(queries, first_query * OCTETS * 2 + i) : vec4(0);
    }
    barrier();
}

void score(uint key) {
    vec4 sums[TILE_ROWS];
    UNROLLED(row, TILE_ROWS) sums[row] = vec4(0);
    if (key < end_key) {
        const uint token = cached_token(KEY, key);
        for (uint octet = 0; octet < OCTETS; ++octet) {
            const Octet k = load_octet(KEY, token, kv_head, octet);
            UNROLLED(row, TILE_ROWS) {
                UNROLLED(i, 2) sums[row] = fma(k[i], query_tile[(row * OCTETS + octet) * 2 + i], sums[row]);
            }
        }
    }
    UNROLLED(row, TILE_ROWS) {
        const bool seen = key < visible_end(row, key) && (SLIDING == 0 || age_of(key, row) < window_of(row));
        row_numbers[row] = seen ? sum_of(sums[row]) : MASKED;
    }
}

void publish(float numbers[TILE_ROWS]) {
    barrier();
    UNROLLED(row, TILE_ROWS) exchange[row * THREADS + THREAD] = numbers[row];
    barrier();
}

// Replaces each row's number by its maximum or sum over the threads.
void reduce_rows(inout float numbers[TILE_ROWS], const bool maximum) {
#define COMBINE(a, b) (maximum ? max(a, b) : (a) + (b))
    publish(numbers);
    if (THREAD < TILE_ROWS * PARTS) {
        const uint first = THREAD / PARTS * THREADS + THREAD % PARTS;
        float part = exchange[first];
        UNROLLED(i, THREADS / PARTS - 1) part = COMBINE(part, exchange[first + (i + 1) * PARTS]);
        row_parts[THREAD] = part;
    }
    barrier();
    UNROLLED(row, TILE_ROWS) {
        numbers[row] = row_parts[row * PARTS];
        UNROLLED(i, PARTS - 1) numbers[row] = COMBINE(numbers[row], row_parts[row * PARTS + i + 1]);
    }
}

// Takes the weights from `row_numbers`.
void add_values(uint tile_start) {
    publish(row_numbers);
    if (THREAD >= KEY_LANES * OCTETS) return;
    const uint count = min(TILE_KEYS, end_key - tile_start);
    const uint first_page = page_of(VALUE, tile_start);
    for (uint key = THREAD / OCTETS; key < count; key += KEY_LANES) {
        // Only a window of the keys can start a tile in the middle of a page.
        const uint page = EXPANDED == 0 ? first_page : page_of(VALUE, tile_start + key);
        const Octet v = load_octet(VALUE, cached_token(VALUE, page, tile_start + key), kv_head, THREAD % OCTETS);
        UNROLLED(row, TILE_ROWS) outputs[row] += v * exchange[row * THREADS + key];
    }
}

// Adds up the key lanes' outputs, and `kept` times the partial values that were there.
void store_values(float kept[TILE_ROWS]) {
    UNROLLED(row, TILE_ROWS) {
        barrier();
        UNROLLED(i, 8) exchange[THREAD * 8 + i] = outputs[row][i / 4][i % 4];
        barrier();
        for (uint column = THREAD; column < HEAD_SIZE && first_row + row < rows_in_use; column += THREADS) {
            const uint at = (first_partial + row) * HEAD_SIZE + column;
            float sum = kept[row] > 0.0 ? kept[row] * FLOAT(partial_values, at) : 0.0;
            for (uint lane = 0; lane < KEY_LANES; ++lane) sum += exchange[lane * HEAD_SIZE + column];
            FLOAT(partial_values, at) = sum;
        }
    }
}

// Adds up the threads' `totals` and folds in the resumed sums. Returns in `kept` what the resumed values now weigh.
void store_sums(vec2 resumed[TILE_ROWS], float references[TILE_ROWS], float totals[TILE_ROWS],
                out float kept[TILE_ROWS]) {
    reduce_rows(totals, false);
    UNROLLED(row, TILE_ROWS) {
        kept[row] = resumed[row].y > 0.0 ? exp2(resumed[row].x - references[row]) : 0.0;
        if (THREAD == 0 && first_row + row < rows_in_use) {
            VEC2(partial_sums, first_partial + row) = vec2(references[row], totals[row] + kept[row] * resumed[row].y);
        }
    }
}
