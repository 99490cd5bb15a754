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

INPUT(5, x);
OUTPUT(6, y);

const uint BLOCKS = TILE_ROWS / (THREADS / SUBGROUP) / 16, LINES = 2 * BLOCKS, TOKEN_BLOCKS = TILE_TOKENS / 8;
const uint PAGE = 16 * TILE_TOKENS, X_ROUNDS = CEIL_DIV(PAGE, THREADS);

// [page][token][octet][unit], with neighbouring octets swapped in odd tokens against bank conflicts.
shared uvec4 tile[2 * PAGE];

Packed loaded[LINES];
uvec4 carried_x[X_ROUNDS];
uint gathered_rows[X_ROUNDS];
Results sums[BLOCKS][TOKEN_BLOCKS];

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

void load_x(uint unit) {
    UNROLLED(round, X_ROUNDS) {
        const uint row = ROUTED && GATED ? gathered_rows[round] : first_token + X_TOKEN(round);
        carried_x[round] = UVEC4(x, (row * UNITS + unit + THREAD % 4) * 4 + THREAD / 4 % 4);
    }
}

void stage_x(uint page) {
    UNROLLED(round, X_ROUNDS) {
        const uint item = round * THREADS + THREAD;
        if (PAGE % THREADS == 0 || item < PAGE) tile[page + (item ^ (THREAD / 16 % 2 * 4))] = carried_x[round];
    }
}

void multiply(const uint matrix, const uint type) {
    load_weights(matrix, type, first_unit);
    load_x(first_unit);
    stage_x(0);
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
        load_x(next);
        UNROLLED(octet, 4) {
            uvec4 halves[LINES];
            UNROLLED(line, LINES) halves[line] = unit_halves(OWN_TYPE(line), present[line], decoded[line], octet);
            if (octet == 0) load_weights(matrix, type, next);
            const uint at = page + 16 * OWN_LINE + OWN_UNIT(4 * (octet ^ OWN_LINE % 2));
            UNROLLED(j, TOKEN_BLOCKS) {
                const uvec4 tokens = tile[at + 128 * j];
                UNROLLED(quad, 2) UNROLLED(i, BLOCKS) {
                    const Weights weights = weights_of(halves[2 * i], halves[2 * i + 1], quad);
                    sums[i][j] = coopMatMulAdd(weights, tokens_of(tokens, quad), sums[i][j]);
                }
            }
        }
        stage_x(page ^ PAGE);
    }
}

// Two threads swap a value, so that each has neighbouring rows of one token, which fill a word.
void store_gated(const uint i, const uint j) {
    const uint own = min(own_row(2 * i), p.rows[0] - 1);
    const vec2 values = vec2(GATED_ROW(sums[i][j][0], sums[i][j][2], own), GATED_ROW(sums[i][j][1], sums[i][j][3], own));
    const uint odd = OWN_LINE % 2, row = own_row(2 * i) - odd;
    const float other = subgroupShuffleXor(odd == 1 ? values.x : values.y, 4);
    const vec2 pair = clamp(odd == 1 ? vec2(other, values.y) : vec2(values.x, other), -LARGEST_HALF, LARGEST_HALF);
    if (row < p.rows[0]) UINT(y, y_index(own_token(j, odd), row) / 2) = packHalf2x16(pair);
}

#define EACH_RESULT UNROLLED(i, BLOCKS) UNROLLED(j, TOKEN_BLOCKS) UNROLLED(e, 4)
#define IN_RANGE (own_row(2 * i + e / 2) < p.rows[tile_matrix])
#define OWN_RESULT FLOAT(y, y_index(own_token(j, e % 2), own_row(2 * i + e / 2)))

void main() {
    if (ROUTED) { RETURN_UNLESS_BOUND(ROUTING(GROUP.x)); }
    find_tile();
    if (ROUTED && GATED) UNROLLED(round, X_ROUNDS) gathered_rows[round] = x_row_of(X_TOKEN(round));
    EACH_RESULT sums[i][j][e] = ADD && IN_RANGE ? OWN_RESULT : 0.0;
    if (GATED) {
        multiply(0, TYPE0);
        UNROLLED(j, TOKEN_BLOCKS) UNROLLED(i, BLOCKS) store_gated(i, j);
    } else {
        WITH_MATRIX(tile_matrix, multiply)
        EACH_RESULT if (IN_RANGE) OWN_RESULT = sums[i][j][e];
    }
}
