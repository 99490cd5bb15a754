#version 450
// The batched product with weights decoded straight into matrices. See direct.glsl. x is f16, with whole tiles of
// tokens; y is f32, or f16 with GATED.
//
// Shared memory's bandwidth bounds matmul_coop, and here only the tokens pass through it. A subgroup owns all the
// tile's tokens for BLOCKS matrices of rows. A matrix's lower half is the next 8 rows, or with GATED the same 8 of the
// second matrix.
// Tiers: coopmat2

#include "../include/common.glsl"
#include "../include/coopmat.glsl"
#include "linear.glsl"
#include "tile.glsl"
#include "../include/direct.glsl"

layout(constant_id = 16) const bool HAS_SLOTS = false;  // in the routing table

INPUT(5, x);
OUTPUT(6, y);

const uint BLOCKS = TILE_ROWS / (THREADS / SUBGROUP) / 16, LINES = 2 * BLOCKS, TOKEN_BLOCKS = TILE_TOKENS / 8;
const uint PAGE = 16 * TILE_TOKENS, X_ROUNDS = CEIL_DIV(PAGE, THREADS);

// [page][token][octet][unit], with neighbouring octets swapped in odd tokens against bank conflicts.
shared uvec4 tile[2 * PAGE];

Packed loaded[LINES];
uvec4 carried_x[X_ROUNDS];
uint gathered_rows[X_ROUNDS];

#define X_TOKEN(round) (((round) * THREADS + THREAD) / 16 % TILE_TOKENS)
#define OWN_TYPE(line) (GATED && (line) % 2 == 1 ? TYPE1 : type)

uint own_row(const uint line) {
    return first_row + 8 * (GATED ? gl_SubgroupID * BLOCKS + line / 2 : gl_SubgroupID * LINES + line) + OWN_LINE;
}

uint y_index(uint token, uint row) {
    return (GROUP.z * p.tokens + first_token + token) * p.y_stride + p.columns[tile_matrix] + row;
}

uint own_token(const uint block, uint which) { return 8 * block + LANE * 2 + which; }

void load_weights(const uint matrix, const uint type, uint unit) {
    UNROLLED(line, LINES) {
        const uint own = GATED ? line % 2 : matrix, row = min(own_row(line), p.rows[matrix] - 1);
        loaded[line] = load_unit(own, OWN_TYPE(line), STORED_ROW(own, row), OWN_UNIT(unit), 0);
    }
}

void load_x(uint unit, const uint blocks) {
    UNROLLED(round, X_ROUNDS) if (round * THREADS < 128 * blocks) {
        const uint row = ROUTED && GATED ? gathered_rows[round] : first_token + X_TOKEN(round);
        carried_x[round] = UVEC4(x, (row * UNITS + unit + THREAD % 4) * 4 + THREAD / 4 % 4);
    }
}

void stage_x(uint page, const uint blocks) {
    UNROLLED(round, X_ROUNDS) if (round * THREADS < 128 * blocks) {
        const uint item = round * THREADS + THREAD;
        if (PAGE % THREADS == 0 || item < PAGE) tile[page + (item ^ (THREAD / 16 % 2 * 4))] = carried_x[round];
    }
}

void store_gated(vec4 sums, const uint i, const uint j) {
    const uint own = min(own_row(2 * i), p.rows[0] - 1), odd = OWN_LINE % 2, row = own_row(2 * i) - odd;
    const uint word = rows_in_a_word(vec2(GATED_ROW(sums.x, sums.z, own), GATED_ROW(sums.y, sums.w, own)));
    if (row < p.rows[0]) UINT(y, y_index(own_token(j, odd), row) / 2) = word;
}

#define EACH_BLOCK(j) UNROLLED(j, TOKEN_BLOCKS) if (j < blocks)
#define EACH_RESULT UNROLLED(i, BLOCKS) EACH_BLOCK(j) UNROLLED(e, 4)
#define IN_RANGE (own_row(2 * i + e / 2) < p.rows[matrix])
#define OWN_RESULT FLOAT(y, y_index(own_token(j, e % 2), own_row(2 * i + e / 2)))

// For the tile's first blocks of 8 tokens.
void multiply(const uint matrix, const uint type, const uint blocks) {
    Results sums[BLOCKS][TOKEN_BLOCKS];
    EACH_RESULT sums[i][j][e] = ADD && IN_RANGE ? OWN_RESULT : 0.0;
    load_weights(matrix, type, first_unit);
    load_x(first_unit, blocks);
    stage_x(0, blocks);
    uint page = 0;
    [[dont_unroll]] for (uint unit = first_unit; unit < end_unit; unit += 4, page ^= PAGE) {
        // Past the end, the last slice is loaded again: cheaper than a branch in the loop.
        const uint next = min(unit + 4, end_unit - 4);
        barrier();
        Packed present[LINES];
        Decoded decoded[LINES];
        UNROLLED(line, LINES) {
            present[line] = loaded[line];
            decoded[line] = decode_unit(OWN_TYPE(line), present[line], own_row(line), OWN_UNIT(unit));
        }
        load_x(next, blocks);
        UNROLLED(octet, 4) {
            uvec4 halves[LINES];
            UNROLLED(line, LINES) halves[line] = unit_halves(OWN_TYPE(line), present[line], decoded[line], octet);
            if (octet == 0) load_weights(matrix, type, next);
            const uint at = page + 16 * OWN_LINE + OWN_UNIT(4 * (octet ^ OWN_LINE % 2));
            EACH_BLOCK(j) {
                const uvec4 tokens = tile[at + 128 * j];
                UNROLLED(quad, 2) UNROLLED(i, BLOCKS) {
                    const Weights weights = weights_of(halves[2 * i], halves[2 * i + 1], quad);
                    sums[i][j] = coopMatMulAdd(weights, tokens_of(tokens, quad), sums[i][j]);
                }
            }
        }
        stage_x(page ^ PAGE, blocks);
    }
    if (GATED) {
        EACH_BLOCK(j) UNROLLED(i, BLOCKS) store_gated(ELEMENTS(sums[i][j]), i, j);
    } else {
        EACH_RESULT if (IN_RANGE) OWN_RESULT = sums[i][j][e];
    }
}

void multiply(const uint matrix, const uint type) { multiply(matrix, type, TOKEN_BLOCKS); }

// An expert's tokens seldom fill its tile. A loop can't skip blocks cheaply, so there is one for each of a few counts.
#define IF_FITS(blocks) \
    if ((blocks) > 0 && (blocks) < TOKEN_BLOCKS && SLOT(first_token + 8 * (blocks)) == SPARE_SLOT) { \
        multiply(0, TYPE0, blocks); \
        return; \
    }

void main() {
    if (ROUTED) { RETURN_UNLESS_BOUND(ROUTING(GROUP.x)); }
    find_tile();
    if (ROUTED && GATED) UNROLLED(round, X_ROUNDS) gathered_rows[round] = x_row_of(X_TOKEN(round));
    if (HAS_SLOTS) {
        IF_FITS(TOKEN_BLOCKS / 4)
        IF_FITS(TOKEN_BLOCKS / 2)
        IF_FITS(TOKEN_BLOCKS - TOKEN_BLOCKS / 4)
    }
    if (GATED) {
        multiply(0, TYPE0);
    } else {
        WITH_MATRIX(tile_matrix, multiply)
    }
}
