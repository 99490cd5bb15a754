#version 450
// The product for a handful of tokens, with weights decoded straight into a matrix's registers. See handful.glsl.
//
// Vulkan hides which elements a thread holds. This relies on NVIDIA's layout for 16 x 8 x 16, and the self-check catches
// a driver that has another: thread 4g + t holds the same four steps of the sum, t's share, in rows g and g + 8 of the
// weights and in token g. The order of a sum is free, so t's share is simply a unit of its own.
// Tiers: coopmat2

#include "common.glsl"
#include "handful.glsl"

#define Weights coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA>
#define Tokens coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB>
#define Results coopmat<float, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator>

const uint TILES = ROWS / 16, BLOCKS = TOKENS / 8, SWEEP = 4 * SUBGROUPS;

shared vec4 rooms[SUBGROUPS * TOKENS * QUADS];

Packed loaded[FACTORS][TILES][2];
uvec4 loaded_x[BLOCKS][4];
Results sums[FACTORS][TILES][BLOCKS];

#define OWN_LINE (gl_SubgroupInvocationID / 4)
#define OWN_UNIT(first) ((first) + gl_SubgroupInvocationID % 4)
#define OWN_ROW(tile, lower) min(first_row + (tile) * 16 + (lower) * 8 + OWN_LINE, p.rows[matrix] - 1)
#define SET_PAIR(matrix, pair, word) { const f16vec2 both = unpackFloat2x16(word); matrix[2 * pair] = both.x; matrix[2 * pair + 1] = both.y; }

void load_tile(const uint matrix, const uint type, const uint factor, const uint tile, uint first) {
    UNROLLED(lower, 2) {
        loaded[factor][tile][lower] = load_unit(matrix + factor, factor == 0 ? type : TYPE1, OWN_ROW(tile, lower), OWN_UNIT(first), 0);
    }
}

void load_x(uint first) {
    UNROLLED(block, BLOCKS) {
        const uint token = block * 8 + OWN_LINE;
        if (token < p.tokens) UNROLLED(octet, 4) loaded_x[block][octet] = UVEC4(x, (token * UNITS + OWN_UNIT(first)) * 4 + octet);
    }
}

void add_tile(const uint matrix, const uint type, const uint factor, const uint tile, uint first) {
    Decoded decoded[2];
    UNROLLED(lower, 2) decoded[lower] = decode_unit(type, loaded[factor][tile][lower], OWN_ROW(tile, lower), OWN_UNIT(first));
    UNROLLED(octet, 4) {
        uvec4 halves[2];
        UNROLLED(lower, 2) halves[lower] = unit_halves(type, loaded[factor][tile][lower], decoded[lower], octet);
        UNROLLED(quad, 2) {
            Weights weights;
            UNROLLED(pair, 4) SET_PAIR(weights, pair, halves[pair % 2][2 * quad + pair / 2])
            UNROLLED(block, BLOCKS) {
                Tokens tokens;
                UNROLLED(pair, 2) SET_PAIR(tokens, pair, loaded_x[block][octet][2 * quad + pair])
                sums[factor][tile][block] = coopMatMulAdd(weights, tokens, sums[factor][tile][block]);
            }
        }
    }
}

void multiply(const uint matrix, const uint type) {
    const uint start = 4 * gl_SubgroupID;
    UNROLLED(f, FACTORS) UNROLLED(tile, TILES) {
        load_tile(matrix, type, f, tile, min(start, UNITS - 4));
        UNROLLED(block, BLOCKS) sums[f][tile][block] = Results(0.0);
    }
    UNROLLED(block, BLOCKS) UNROLLED(octet, 4) loaded_x[block][octet] = uvec4(0);
    [[dont_unroll]] for (uint first = start; first < UNITS; first += SWEEP) {
        load_x(first);
        UNROLLED(f, FACTORS) UNROLLED(tile, TILES) {
            add_tile(matrix, f == 0 ? type : TYPE1, f, tile, first);
            if (first + SWEEP < UNITS) load_tile(matrix, type, f, tile, first + SWEEP);
        }
    }
}

void store_sums(const uint factor) {
    UNROLLED(tile, TILES) UNROLLED(block, BLOCKS) {
        coopMatStore(sums[factor][tile][block], rooms, (gl_SubgroupID * TOKENS + block * 8) * QUADS + tile * 4, QUADS, BY_COLUMN);
    }
}

vec4 stored_sums(uint subgroup, uint quad) { return rooms[subgroup * TOKENS * QUADS + quad]; }
