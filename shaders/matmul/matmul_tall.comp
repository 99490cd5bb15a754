#version 450
// The product for tiles of 128 tokens and up to 128 rows. See large_tile.glsl. y is f32, or f16 with GATED.
//
// A page of weights has two units. With GATED, a matrix of weights has 8 rows of each of the pair.
// Of every four units of a row, a thread on side 0 stages the first two in turn, and one on side 1 the others.
// Tiers: coopmat2

#include "../include/common.glsl"
#include "../include/coopmat.glsl"
#include "linear.glsl"
#include "tile.glsl"
#include "../include/direct.glsl"
#include "large_tile.glsl"

const uint TOKEN_BLOCKS = 4;
const uint MOST_ROWS = 128, STRIDE = 9, PAGE = MOST_ROWS * STRIDE;

// [page][row][side][pair]
shared uvec4 tile[2 * PAGE];

Packed carried[2][2];
Decoded second[2];
uvec4 tokens[2][TOKEN_BLOCKS];

// The rows are staged in two shares: the upper or the lower 64, or with GATED those of one matrix.
#define SIDE (THREAD / BAND % 2)
#define SHARE_BAND (THREAD / (2 * BAND))
#define STAGED_ROW(share) ((GATED ? 2 * SHARE_BAND + (share) : 8 * (share) + SHARE_BAND) * BAND + THREAD % BAND)
#define SHARE_ROW(share) \
    min(first_row + min(GATED ? SHARE_BAND * BAND + THREAD % BAND : STAGED_ROW(share), TILE_COLUMNS - 1), p.rows[matrix] - 1)
#define SHARE_TYPE(share) (GATED && (share) == 1 ? TYPE1 : type)
#define HAS_SHARE(share) (GATED || 64 * (share) < TILE_ROWS)

void load_weights(const uint matrix, const uint type, const uint share, uint unit) {
    UNROLLED(i, 2) {
        carried[share][i] = load_unit(GATED ? share : matrix, SHARE_TYPE(share), SHARE_ROW(share), unit + 2 * SIDE, i);
    }
}

// Once the second page has them, the weights' registers are free for the four units from `next`.
void stage(const uint matrix, const uint type, const uint share, const uint page, uint unit, uint next) {
#define PACKED(i) in_run(SHARE_TYPE(share), carried[share][0], carried[share][i])
#define DECODED(i) decode_unit(SHARE_TYPE(share), PACKED(i), SHARE_ROW(share), unit & ~3u | 2 * SIDE | (i))
    const Packed packed = PACKED(page);
    Decoded decoded = DECODED(page);
    // Two units share most of the work on their scales, but only within one round of the loop.
    if (page == 0) second[share] = DECODED(1);
    else decoded = Decoded(second[share].scales, decoded.codes, second[share].fields);
    STAGE_UNIT(page * PAGE + STAGED_ROW(share) * STRIDE + SIDE * 4, SHARE_TYPE(share), packed, decoded)
    if (page == 1) load_weights(matrix, type, share, next);
}

void load_tokens(const uint page, const uint side, uint unit) {
    const uint at = (OWN_TOKEN + OWN_LINE) * UNITS * 4 + LANE + HIDDEN_ZERO + 4 * unit;
    UNROLLED(j, TOKEN_BLOCKS) tokens[side][j] = UVEC4(x, at + (8 * j * UNITS + 2 * side + page) * 4);
}

void store_gated(vec4 sums, uint y_at, bool in_range) {
    const uint word = rows_in_a_word(vec2(gated(sums.x, sums.z), gated(sums.y, sums.w)));
    if (in_range) UINT(y, y_at / 2) = word;
}

void multiply(const uint matrix, const uint type) {
    UNROLLED(side, 2) load_tokens(0, side, first_unit);
    UNROLLED(share, 2) if (HAS_SHARE(share)) {
        load_weights(matrix, type, share, first_unit);
        stage(matrix, type, share, 0, first_unit, first_unit);
    }
    Results sums[8][TOKEN_BLOCKS];
    UNROLLED(i, BLOCKS) UNROLLED(j, TOKEN_BLOCKS) sums[i][j] = Results(0.0);

    [[dont_unroll]] for (uint unit = first_unit; unit < end_unit; unit += 4) {
        // Past the end, the last slice is loaded again: cheaper than a branch in the loop.
        const uint next = min(unit + 4, end_unit - 4);
#define STAGE(share, page) if (HAS_SHARE(share)) stage(matrix, type, share, 1 - page, page == 0 ? unit : next, next);
#define MULTIPLY(page, side, AFTER_A_QUAD) \
        UNROLLED(quad, 2) { \
            UNROLLED(i, BLOCKS) { \
                Weights weights; \
                coopMatLoad(weights, tile, page * PAGE + 16 * i * STRIDE + side * 4 + quad * 2, STRIDE, BY_ROW); \
                UNROLLED(j, TOKEN_BLOCKS) sums[i][j] = coopMatMulAdd(weights, tokens_of(tokens[side][j], quad), sums[i][j]); \
            } \
            AFTER_A_QUAD \
        } \
        load_tokens(1 - page, side, page == 0 ? unit : next);
        // Of a dozen places for the two shares, these are the fastest.
#define MULTIPLY_PAGE(page) barrier(); MULTIPLY(page, 0, if (quad == 0) { STAGE(0, page) }) MULTIPLY(page, 1, ) STAGE(1, page)
        MULTIPLY_PAGE(0)
        MULTIPLY_PAGE(1)
    }

    const uint y_at = RESULT_AT(matrix, GATED ? OWN_LINE % 2 : 0);
    if (GATED) {
        REPEAT_8(i, BLOCKS, UNROLLED(j, TOKEN_BLOCKS) {
            store_gated(ELEMENTS(sums[i][j]), y_at + 8 * j * p.y_stride + 8 * i, first_row + 8 * i < p.rows[0]);
        })
    } else {
        STORE_SUMS(REPEAT_8)
    }
}

void main() {
    find_tile();
    if (GATED) {
        multiply(0, TYPE0);
    } else {
        WITH_MATRIX(tile_matrix, multiply)
    }
}
