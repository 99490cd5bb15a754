#version 450
// The batched product on matrix cores. x is f16, with its tokens padded to 16; y is f32, or f16 with GATED.
// Threads carry the next slice of x and W in registers while the subgroups multiply the present one from shared
// memory, where weights lie decoded. A subgroup owns a rectangle of the tile's sums.
// Tiers: coopmat

#include "common.glsl"
#include "coopmat.glsl"
#include "product.glsl"
#include "product_tile.glsl"

layout(constant_id = 16) const uint TOKEN_SUBGROUPS = 2;
layout(constant_id = 17) const uint PAGES = 1;  // a second page saves one barrier of two

INPUT(5, x);
OUTPUT(6, y);
VIEW(6, restrict, y, float16_t)

const uint ROW_SUBGROUPS = THREADS / SUBGROUP / TOKEN_SUBGROUPS;
const uint DOWN = TILE_TOKENS / TOKEN_SUBGROUPS / MATRIX_M, ACROSS = TILE_ROWS / ROW_SUBGROUPS / MATRIX_N;
const uint OUTPUTS = GATED ? ACROSS / 2 : ACROSS;
const uint OCTETS = 4 * TILE_UNITS, STRIDE = OCTETS + 1, PAGE = (TILE_TOKENS + TILE_ROWS) * STRIDE;
const uint X_ITEMS = TILE_TOKENS * OCTETS, X_ROUNDS = CEIL_DIV(X_ITEMS, THREADS);

shared uvec4 tile[PAGES * PAGE];  // the tokens, then the rows

uvec4 carried_x[X_ROUNDS];
uint gathered_rows[X_ROUNDS];

// Eight neighbouring threads write one octet of eight tokens, or eight octets of one: both free of bank conflicts.
uvec2 x_item(const uint round) {
    const uint index = round * THREADS + THREAD;
    return OCTETS == 4 ? uvec2(index / 32 * 8 + index / 8 % 4 + index / 4 % 2 * 4, index % 4)
                       : uvec2(index / OCTETS, index % OCTETS);
}

void load(uint unit) {
    load_weights(unit);
    UNROLLED(round, X_ROUNDS) {
        const uvec2 item = x_item(round);
        carried_x[round] = UVEC4(x, ((ROUTED ? gathered_rows[round] : x_row_of(item.x)) * UNITS + unit) * 4 + item.y);
    }
}

void stage_unit(const uint type, const Packed packed, const Decoded decoded, const Item item, uint page) {
    const uint at = page + (TILE_TOKENS + item.tile_row) * STRIDE + item.tile_unit * 4;
    UNROLLED(octet, 4) tile[at + octet] = unit_halves(type, packed, decoded, octet);
}

void stage(uint unit, uint page) {
    stage_weights(unit, page);
    UNROLLED(round, X_ROUNDS) {
        const uvec2 item = x_item(round);
        if (X_ITEMS % THREADS == 0 || item.x < TILE_TOKENS) tile[page + item.x * STRIDE + item.y] = carried_x[round];
    }
}

void main() {
    if (ROUTED) { RETURN_UNLESS_BOUND(ROUTING(GROUP.x)); }
    find_tile();
    if (ROUTED) UNROLLED(round, X_ROUNDS) gathered_rows[round] = x_row_of(x_item(round).x);
    const uint own_token = gl_SubgroupID % TOKEN_SUBGROUPS * DOWN * MATRIX_M;
    const uint own_column = gl_SubgroupID / TOKEN_SUBGROUPS * OUTPUTS * MATRIX_N;
    const uint y_at =
        (GROUP.z * p.tokens + first_token + own_token) * p.y_stride + p.columns[tile_matrix] + first_row + own_column;
#define IN_RANGE(i, j) \
    (first_token + own_token + i * MATRIX_M < p.tokens && first_row + own_column + j * MATRIX_N < p.rows[tile_matrix])
#define Y_AT(i, j) (y_at + i * MATRIX_M * p.y_stride + j * MATRIX_N)

    load(first_unit);
    Sums sums[DOWN][ACROSS];
    UNROLLED(i, DOWN) UNROLLED(j, ACROSS) {
        sums[i][j] = Sums(0.0);
        if (ADD && IN_RANGE(i, j)) coopMatLoad(sums[i][j], y_float, Y_AT(i, j), p.y_stride, BY_ROW);
    }
    if (PAGES == 2) {
        stage(first_unit, 0);
        load(min(first_unit + TILE_UNITS, end_unit - TILE_UNITS));
    }

    uint page = 0;
    [[dont_unroll]] for (uint unit = first_unit; unit < end_unit; unit += TILE_UNITS) {
        // Past the end, the last slice is staged again: cheaper than a branch in the loop.
        barrier();
        stage(min(unit + (PAGES - 1) * TILE_UNITS, end_unit - TILE_UNITS), (PAGES - 1) * PAGE - page);
        load(min(unit + PAGES * TILE_UNITS, end_unit - TILE_UNITS));
        if (PAGES == 1) barrier();

        UNROLLED(k, 32 * TILE_UNITS / MATRIX_K) {
            const uint at = page + k * MATRIX_K / 8;
            Left tokens[DOWN];
            UNROLLED(i, DOWN) coopMatLoad(tokens[i], tile, at + (own_token + i * MATRIX_M) * STRIDE, STRIDE, BY_ROW);
            UNROLLED(j, ACROSS) {
                const uint row = j / OUTPUTS * TILE_COLUMNS + own_column + j % OUTPUTS * MATRIX_N;
                Right weights;
                coopMatLoad(weights, tile, at + (TILE_TOKENS + row) * STRIDE, STRIDE, BY_COLUMN);
                UNROLLED(i, DOWN) sums[i][j] = coopMatMulAdd(tokens[i], weights, sums[i][j]);
            }
        }
        page = (PAGES - 1) * PAGE - page;
    }

    UNROLLED(i, DOWN) UNROLLED(j, OUTPUTS) {
        if (!IN_RANGE(i, j)) continue;
        if (GATED) {
            Sums value = sums[i][j], up = sums[i][j + ACROSS - OUTPUTS];
            EACH_ELEMENT(e, value) value[e] = clamp(gated(value[e], up[e]), -LARGEST_HALF, LARGEST_HALF);
            coopMatStore(HalfSums(value), y_float16_t, Y_AT(i, j), p.y_stride, BY_ROW);
        } else {
            coopMatStore(sums[i][j], y_float, Y_AT(i, j), p.y_stride, BY_ROW);
        }
    }
}
