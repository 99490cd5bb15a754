#version 450
// The batched product on matrix cores. x is f16, with its tokens padded to 16; y is f32, or f16 with GATED.
// Threads carry the next slice of x and W in registers while the subgroups multiply the present one from shared
// memory, where weights lie decoded. A subgroup owns a rectangle of the tile's sums.
// Tiers: coopmat

#include "../include/common.glsl"
#include "../include/coopmat.glsl"
#include "linear.glsl"
#include "tile_weights.glsl"

layout(constant_id = 16) const uint TOKEN_SUBGROUPS = 2;
layout(constant_id = 17) const uint PAGES = 1;  // a second page saves one barrier of two
layout(constant_id = 18) const bool WHOLE_TILES = false;  // of tokens

INPUT(5, x);
OUTPUT(6, y);

const uint ROW_SUBGROUPS = THREADS / SUBGROUP / TOKEN_SUBGROUPS;
const uint DOWN = TILE_TOKENS / TOKEN_SUBGROUPS / MATRIX_M, ACROSS = TILE_ROWS / ROW_SUBGROUPS / MATRIX_N;
const uint OUTPUTS = GATED ? ACROSS / 2 : ACROSS;
const uint OCTETS = 4 * TILE_UNITS, STRIDE = OCTETS + 1, PAGE = (TILE_TOKENS + TILE_ROWS) * STRIDE;
const uint X_ITEMS = TILE_TOKENS * OCTETS, X_ROUNDS = CEIL_DIV(X_ITEMS, THREADS);
const uint TABLE = MATRIX_M * MATRIX_N / 4;

// The tokens, then the rows. At the end, each subgroup has a table here for one matrix of sums.
shared uvec4 tile[GREATER(PAGES * PAGE, THREADS / SUBGROUP * TABLE)];

// The rarer types take too many registers to decode beside the products. A round stages those at its start instead.
#ifdef ALL_TYPES
const bool RARE = true;
#else
const bool RARE = false;
#endif
const bool DECODES_EARLY = !FRUGAL && !RARE;

uvec4 carried_x[X_ROUNDS], halves[WEIGHT_ROUNDS][4];
uint gathered_rows[X_ROUNDS];

// Eight neighbouring threads write one octet of eight tokens, or eight octets of one: both free of bank conflicts.
// The rounds differ by constants, which cost no register and no arithmetic.
uvec2 x_item(const uint round) {
    const uvec2 first = OCTETS == 4 && THREADS % 32 == 0
                            ? uvec2(THREAD / 32 * 8 + THREAD / 8 % 4 + THREAD / 4 % 2 * 4, THREAD % 4)
                            : uvec2(THREAD / OCTETS, THREAD % OCTETS);
    return uvec2(first.x + round * (THREADS / OCTETS), first.y);
}

void load(uint unit) {
    load_weights(unit);
    UNROLLED(round, X_ROUNDS) {
        const uvec2 item = x_item(round);
        const uint row = ROUTED && GATED ? gathered_rows[round] : WHOLE_TILES ? first_token + item.x : x_row_of(item.x);
        carried_x[round] = UVEC4(x, (row * UNITS + unit) * 4 + item.y);
    }
}

void stage_octet(const Item item, uint page, const uint octet, uvec4 value) {
    tile[page + (TILE_TOKENS + item.tile_row) * STRIDE + item.tile_unit * 4 + octet] = value;
}

void stage_unit(const uint type, const Packed packed, const Decoded decoded, const Item item, uint page) {
    UNROLLED(octet, 4) {
        halves[item.round][octet] = unit_halves(type, packed, decoded, octet);
        if (!DECODES_EARLY) stage_octet(item, page, octet, halves[item.round][octet]);
    }
}

// Where there are registers for it, weights are decoded before the barrier, in the shadow of the last products.
void stage(uint unit, uint page) {
    if (DECODES_EARLY) stage_weights(unit, page);
    if (PAGES == 1) barrier();
    if (!DECODES_EARLY) stage_weights(unit, page);
    else EACH_ROUND(UNROLLED(octet, 4) stage_octet(item, page, octet, halves[round][octet]))
    UNROLLED(round, X_ROUNDS) {
        const uvec2 item = x_item(round);
        if (X_ITEMS % THREADS == 0 || item.x < TILE_TOKENS) tile[page + item.x * STRIDE + item.y] = carried_x[round];
    }
}

// Not every device has f16 sums to convert to, so threads round the values on their way through shared memory.
void store_gated(Sums value, Sums up, uint y_at) {
    EACH_ELEMENT(e, value) value[e] = gated(value[e], up[e]);
    sync_subgroup();
    coopMatStore(value, tile, gl_SubgroupID * TABLE, MATRIX_N / 4, BY_ROW);
    sync_subgroup();
    UNROLLED(round, CEIL_DIV(TABLE / 2, SUBGROUP)) {
        const uint octet = round * SUBGROUP + gl_SubgroupInvocationID, at = gl_SubgroupID * TABLE + 2 * octet;
        if (octet >= TABLE / 2) continue;
        UVEC4(y, (y_at + octet / (MATRIX_N / 8) * p.y_stride) / 8 + octet % (MATRIX_N / 8)) =
            to_halves(Octet(uintBitsToFloat(tile[at]), uintBitsToFloat(tile[at + 1])));
    }
}

void main() {
    if (ROUTED) { RETURN_UNLESS_BOUND(ROUTING(GROUP.x)); }
    find_tile();
    if (ROUTED && GATED) UNROLLED(round, X_ROUNDS) gathered_rows[round] = x_row_of(x_item(round).x);
    const uint own_token = gl_SubgroupID % TOKEN_SUBGROUPS * DOWN * MATRIX_M;
    const uint own_column = gl_SubgroupID / TOKEN_SUBGROUPS * OUTPUTS * MATRIX_N;
    const uint y_at =
        (GROUP.z * p.tokens + first_token + own_token) * p.y_stride + p.columns[tile_matrix] + first_row + own_column;
#define IN_RANGE(i, j) \
    (first_token + own_token + i * MATRIX_M < p.tokens && first_row + own_column + j * MATRIX_N < p.rows[tile_matrix])
#define Y_AT(i, j) (y_at + i * MATRIX_M * p.y_stride + j * MATRIX_N)

    load(first_unit);
    Sums sums[4][4];  // with GATED, each block of the gate is followed by its partner
    REPEAT_4(i, DOWN, REPEAT_4(j, ACROSS,
        sums[i][j] = ZERO_SUMS;
        if (ADD && IN_RANGE(i, j)) coopMatLoad(sums[i][j], y_uvec4, Y_AT(i, j) / 4, p.y_stride / 4, BY_ROW);
        if (CLAMPED && IN_RANGE(i, j / 2)) {
            coopMatLoad(sums[i][j], w2_uvec4, BIAS_AT(j % 2, first_row + own_column + j / 2 * MATRIX_N) / 4, 0, BY_ROW);
        }))
    if (!RARE) stage(first_unit, 0);

    uint page = 0;
    [[dont_unroll]] for (uint unit = first_unit; unit < end_unit; unit += TILE_UNITS) {
        forget_addresses(unit);
        // Past the end, the last slice is loaded again: cheaper than a branch in the loop.
        const uint next = min(unit + TILE_UNITS, end_unit - TILE_UNITS);
        if (RARE) stage(unit, page);
        load(next);
        barrier();

        [[unroll]] for (uint k = 0; k < HIDDEN_IF_FRUGAL(32 * TILE_UNITS / MATRIX_K); ++k) {
            const uint at = page + k * MATRIX_K / 8;
            Left tokens[4];
            Right weights;
            REPEAT_4(i, DOWN, coopMatLoad(tokens[i], tile, at + (own_token + i * MATRIX_M) * STRIDE, STRIDE, BY_ROW);)
            REPEAT_4(j, ACROSS,
                const uint row = own_column + (GATED ? j % 2 * TILE_COLUMNS + j / 2 * MATRIX_N : j * MATRIX_N);
                coopMatLoad(weights, tile, at + (TILE_TOKENS + row) * STRIDE, STRIDE, BY_COLUMN);
                REPEAT_4(i, DOWN, sums[i][j] = coopMatMulAdd(tokens[i], weights, sums[i][j]);))
        }
        page = (PAGES - 1) * PAGE - page;
        if (!RARE) stage(next, page);
    }

    if (GATED) {
        barrier();
        REPEAT_4(i, DOWN, REPEAT_2(j, OUTPUTS,
            if (IN_RANGE(i, j)) store_gated(sums[i][2 * j], sums[i][2 * j + 1], Y_AT(i, j));))
    } else {
        REPEAT_4(i, DOWN, REPEAT_4(j, ACROSS,
            if (IN_RANGE(i, j)) coopMatStore(sums[i][j], y_uvec4, Y_AT(i, j) / 4, p.y_stride / 4, BY_ROW);))
    }
}
