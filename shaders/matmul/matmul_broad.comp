#version 450
// The product for tiles of 256 tokens and 48 rows, which is never GATED. See large_tile.glsl.
//
// It decodes each weight half as often as matmul_tall.comp, and loads each token more often. With 64 rows it would spill.
// A page of weights has four units. A thread stages two neighbouring ones of a row.
// Tiers: coopmat2

#include "../include/common.glsl"
#include "../include/coopmat.glsl"
#include "linear.glsl"
#include "tile.glsl"
#include "../include/direct.glsl"
#include "large_tile.glsl"

const uint TOKEN_BLOCKS = 8;
const uint STAGED_ROWS = 64, STRIDE = 17, PAGE = STAGED_ROWS * STRIDE;

// [page][row][unit][pair]
shared uvec4 tile[2 * PAGE];

Packed carried[2];
uvec4 tokens[TOKEN_BLOCKS];

#define FIRST_UNIT (THREAD / BAND % 2 * 2)
#define STAGED_ROW (THREAD / BAND / 2 * BAND + THREAD % BAND)
#define OWN_ROW min(first_row + min(STAGED_ROW, TILE_COLUMNS - 1), p.rows[matrix] - 1)

void load_weights(const uint matrix, const uint type, uint unit) {
    UNROLLED(i, 2) carried[i] = load_unit(matrix, type, OWN_ROW, unit + FIRST_UNIT, i);
}

void stage(const uint matrix, const uint type, const uint i, uint page, uint unit) {
    const Packed packed = in_run(type, carried[0], carried[i]);
    const uint own = FIRST_UNIT | i;
    const Decoded decoded = decode_unit(type, packed, OWN_ROW, unit & ~3u | own);
    STAGE_UNIT(page + STAGED_ROW * STRIDE + own * 4, type, packed, decoded)
}

uvec4 tokens_at(const uint block, uint unit, const uint later) {
    const uint at = (OWN_TOKEN + OWN_LINE) * UNITS * 4 + LANE + HIDDEN_ZERO + 4 * unit;
    return UVEC4(x, at + (8 * block * UNITS + later) * 4);
}

void multiply(const uint matrix, const uint type) {
    UNROLLED(j, TOKEN_BLOCKS) tokens[j] = tokens_at(j, first_unit, 0);
    load_weights(matrix, type, first_unit);
    UNROLLED(i, 2) stage(matrix, type, i, 0, first_unit);
    load_weights(matrix, type, min(first_unit + 4, end_unit - 4));
    Results sums[4][TOKEN_BLOCKS];
    UNROLLED(i, BLOCKS) UNROLLED(j, TOKEN_BLOCKS) sums[i][j] = Results(0.0);

    uint page = 0;
    [[dont_unroll]] for (uint unit = first_unit; unit < end_unit; unit += 4) {
        // Past the end, the last page is loaded again: cheaper than a branch in the loop.
        const uint next = min(unit + 4, end_unit - 4);
        // A block of tokens meets all of a unit's weights in one go, and its registers then take the next unit.
#define MULTIPLY(u) { \
            Weights weights[4][2]; \
            UNROLLED(quad, 2) UNROLLED(i, BLOCKS) { \
                coopMatLoad(weights[i][quad], tile, page + 16 * i * STRIDE + u * 4 + quad * 2, STRIDE, BY_ROW); \
            } \
            UNROLLED(j, TOKEN_BLOCKS) { \
                UNROLLED(quad, 2) UNROLLED(i, BLOCKS) { \
                    sums[i][j] = coopMatMulAdd(weights[i][quad], tokens_of(tokens[j], quad), sums[i][j]); \
                } \
                tokens[j] = tokens_at(j, u < 3 ? unit : next, (u + 1) % 4); \
            } \
        }
        barrier();
        MULTIPLY(0)
        MULTIPLY(1)
        stage(matrix, type, 0, PAGE - page, next);
        MULTIPLY(2)
        stage(matrix, type, 1, PAGE - page, next);
        load_weights(matrix, type, min(unit + 8, end_unit - 4));
        MULTIPLY(3)
        page = PAGE - page;
    }

    const uint y_at = RESULT_AT(matrix, 0);
    STORE_SUMS(REPEAT_4)
}

void main() {
    find_tile();
    WITH_MATRIX(tile_matrix, multiply)
}
