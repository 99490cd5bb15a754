#version 450
// The product for up to 16 tokens on matrix cores: bound by reading the weights once. x is f16; so is y with GATED.
//
// A workgroup owns ROWS rows, and its subgroups share out their width. A thread owns one row, and RUN units at a time.
// A subgroup passes its decoded weights through shared memory of its own, so the loop has no workgroup barrier.
// Tiers: coopmat

#include "common.glsl"
#include "coopmat.glsl"
#include "product.glsl"

layout(push_constant) uniform Parameters { PRODUCT_PARAMETERS; uint tokens; } p;

#include "weights/read.glsl"

layout(constant_id = 13) const uint TOKENS = 8;  // at least p.tokens
layout(constant_id = 14) const uint ROWS = 32;   // a multiple of MATRIX_N that divides SUBGROUP
layout(constant_id = 15) const uint RUN = 1;     // divides 8; RUN * SIDES divides UNITS

INPUT(5, x);
OUTPUT(6, y);

const uint FACTORS = GATED ? 2 : 1, SUBGROUPS = THREADS / SUBGROUP;
const uint SIDES = SUBGROUP / ROWS;  // runs that a subgroup takes side by side
const uint SWEEP = SUBGROUPS * SIDES * RUN, DOWN = CEIL_DIV(TOKENS, MATRIX_M), ACROSS = ROWS / MATRIX_N;
const uint X_ITEMS = SIDES * TOKENS * 4, X_ROUNDS = CEIL_DIV(X_ITEMS, SUBGROUP);

// In 16-byte words, padded against bank conflicts: a unit of each token, then half a unit of each thread's row.
// A matrix of tokens may reach into what follows them. That only fills sums that nobody reads.
const uint X_STRIDE = 5, WEIGHT_STRIDE = 3, WEIGHTS_AT = SIDES * TOKENS * X_STRIDE;
const uint STAGED = WEIGHTS_AT + GREATER(SUBGROUP * WEIGHT_STRIDE, MATRIX_M * X_STRIDE);
const uint ROOM = GREATER(STAGED, DOWN * MATRIX_M * ROWS / 4);  // the sums take its place at the end

shared uvec4 rooms[SUBGROUPS * ROOM];

#define OWN_ROOM (gl_SubgroupID * ROOM)
#define OWN_SIDE (gl_SubgroupInvocationID / ROWS)

Packed loaded[RUN][FACTORS];
uvec4 loaded_x[RUN][X_ROUNDS];
Sums sums[FACTORS][DOWN][ACROSS];

void load(const uint matrix, const uint type, uint row, uint first, const uint i) {
    loaded[i][0] = load_unit(matrix, type, row, first + OWN_SIDE * RUN, i);
    if (GATED) loaded[i][FACTORS - 1] = load_unit(1, TYPE1, row, first + OWN_SIDE * RUN, i);
    UNROLLED(round, X_ROUNDS) {
        const uint item = (round * SUBGROUP + gl_SubgroupInvocationID) % X_ITEMS;
        const uint token = min(item / 4 % TOKENS, p.tokens - 1), unit = first + item / (4 * TOKENS) * RUN + i;
        loaded_x[i][round] = UVEC4(x, (token * UNITS + unit) * 4 + item % 4);
    }
}

void add_half_unit(const uint factor, const uint first_octet) {
    UNROLLED(k, 16 / MATRIX_K) UNROLLED(side, SIDES) {
        const uint at = OWN_ROOM + k * MATRIX_K / 8;
        Left tokens[DOWN];
        UNROLLED(i, DOWN) {
            coopMatLoad(tokens[i], rooms, at + (side * TOKENS + i * MATRIX_M) * X_STRIDE + first_octet, X_STRIDE, BY_ROW);
        }
        UNROLLED(j, ACROSS) {
            Right weights;
            coopMatLoad(weights, rooms, at + WEIGHTS_AT + (side * ROWS + j * MATRIX_N) * WEIGHT_STRIDE, WEIGHT_STRIDE, BY_COLUMN);
            UNROLLED(i, DOWN) sums[factor][i][j] = coopMatMulAdd(tokens[i], weights, sums[factor][i][j]);
        }
    }
}

void multiply(const uint matrix, const uint type) {
    const uint row = min((GROUP.x - FIRST_GROUP_OF(matrix)) * ROWS + gl_SubgroupInvocationID % ROWS, p.rows[matrix] - 1);
    const uint start = gl_SubgroupID * SIDES * RUN;
    UNROLLED(i, RUN) load(matrix, type, row, min(start, UNITS - SIDES * RUN), i);
    [[dont_unroll]] for (uint first = start; first < UNITS; first += SWEEP) {
        Packed present[RUN][FACTORS];
        uvec4 present_x[RUN][X_ROUNDS];
        UNROLLED(i, RUN) UNROLLED(f, FACTORS) present[i][f] = loaded[i][f];
        UNROLLED(i, RUN) UNROLLED(round, X_ROUNDS) present_x[i][round] = loaded_x[i][round];
        if (first + SWEEP < UNITS) UNROLLED(i, RUN) load(matrix, type, row, first + SWEEP, i);
        UNROLLED(i, RUN) UNROLLED(f, FACTORS) {
            const uint own_type = f == 0 ? type : TYPE1;
            const Decoded decoded = decode_unit(own_type, present[i][f], row, first + OWN_SIDE * RUN + i);
            UNROLLED(part, 2) {
                sync_subgroup();
                if (f == 0 && part == 0) UNROLLED(round, X_ROUNDS) {
                    const uint item = round * SUBGROUP + gl_SubgroupInvocationID;
                    if (item < X_ITEMS) rooms[OWN_ROOM + item / 4 * X_STRIDE + item % 4] = present_x[i][round];
                }
                const uint at = OWN_ROOM + WEIGHTS_AT + gl_SubgroupInvocationID * WEIGHT_STRIDE;
                UNROLLED(octet, 2) rooms[at + octet] = unit_halves(own_type, present[i][f], decoded, 2 * part + octet);
                sync_subgroup();
                add_half_unit(f, 2 * part);
            }
        }
    }
}

void main() {
    const uint matrix = MATRICES == 1 ? 0 : MATRIX_OF(GROUP.x), first_row = (GROUP.x - FIRST_GROUP_OF(matrix)) * ROWS;
    UNROLLED(f, FACTORS) UNROLLED(i, DOWN) UNROLLED(j, ACROSS) sums[f][i][j] = Sums(0.0);
    if (GATED) {
        multiply(0, TYPE0);
    } else {
        WITH_MATRIX(matrix, multiply)
    }

    // Now a thread owns four rows of one token, and adds up the subgroups' sums.
    const uint QUADS = ROWS / 4, ROUNDS = CEIL_DIV(TOKENS * QUADS, THREADS);
    vec4 totals[FACTORS][ROUNDS];
    UNROLLED(f, FACTORS) {
        barrier();
        UNROLLED(i, DOWN) UNROLLED(j, ACROSS) {
            coopMatStore(sums[f][i][j], rooms, OWN_ROOM + i * MATRIX_M * QUADS + j * MATRIX_N / 4, QUADS, BY_ROW);
        }
        barrier();
        UNROLLED(round, ROUNDS) {
            const uint item = round * THREADS + THREAD;
            totals[f][round] = vec4(0);
            if (item < TOKENS * QUADS) UNROLLED(i, SUBGROUPS) totals[f][round] += uintBitsToFloat(rooms[i * ROOM + item]);
        }
    }
    UNROLLED(round, ROUNDS) {
        const uint item = round * THREADS + THREAD, token = item / QUADS, row = first_row + item % QUADS * 4;
        if (token >= p.tokens || row >= p.rows[matrix]) continue;
        const uint at = (token * p.y_stride + p.columns[matrix] + row) / 4;
        vec4 value = totals[0][round];
        if (GATED) {
            UNROLLED(i, 4) value[i] = gated(value[i], totals[FACTORS - 1][round][i]);
            UVEC2(y, at) = to_halves(value);
        } else {
            VEC4(y, at) = ADD ? VEC4(y, at) + value : value;
        }
    }
}
