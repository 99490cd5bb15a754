#version 450
// The product for up to 16 tokens, with weights decoded straight into a matrix's registers. See direct.glsl.
// Tiers: coopmat2

#include "../include/common.glsl"
#include "matmul_small.glsl"
#include "../include/direct.glsl"

layout(constant_id = 15) const bool FEW_TOKENS = false;  // at most 4

// A matrix's lower half is the next 8 rows, or with GATED the same 8 of the second matrix.
const uint STRIP_ROWS = GATED ? 8 : 16, STRIPS = ROWS / STRIP_ROWS, LINES = 2 * STRIPS;
const uint BLOCKS = TOKENS / 8, SWEEP = 4 * SUBGROUPS;

shared vec4 rooms[SUBGROUPS * STRIPS * TOKENS * 4];

Packed loaded[LINES];
uvec4 loaded_x[BLOCKS][4];
Results sums[STRIPS][BLOCKS];

#define OWN_ROW(line) min(first_row + 8 * (GATED ? (line) / 2 : (line)) + OWN_LINE, p.rows[matrix] - 1)
#define OWN_TYPE(line) (GATED && (line) % 2 == 1 ? TYPE1 : type)

void load_weights(const uint matrix, const uint type, uint first) {
    UNROLLED(line, LINES) {
        loaded[line] = load_unit(GATED ? line % 2 : matrix, OWN_TYPE(line), OWN_ROW(line), OWN_UNIT(first), 0);
    }
}

// Threads past the last token repeat it, or with FEW_TOKENS load nothing. Their sums are never read.
void load_x(uint first) {
    UNROLLED(block, BLOCKS) {
        const uint at = (min(block * 8 + OWN_LINE, p.tokens - 1) * UNITS + OWN_UNIT(first)) * 4;
        if (!FEW_TOKENS || OWN_LINE < p.tokens) UNROLLED(octet, 4) loaded_x[block][octet] = UVEC4(x, at + octet);
    }
}

void multiply(const uint matrix, const uint type) {
    load_weights(matrix, type, min(4 * gl_SubgroupID, UNITS - 4));
    UNROLLED(octet, 4) loaded_x[0][octet] = uvec4(0);
    UNROLLED(strip, STRIPS) UNROLLED(block, BLOCKS) sums[strip][block] = Results(0.0);
    [[dont_unroll]] for (uint first = 4 * gl_SubgroupID; first < UNITS; first += SWEEP) {
        load_x(first);
        Packed present[LINES];
        UNROLLED(line, LINES) present[line] = loaded[line];
        UNROLLED(strip, STRIPS) {
            Decoded decoded[2];
#define EACH_LINE(line) UNROLLED(lower, 2) if (line = 2 * strip + lower, true)
            uint line;
            EACH_LINE(line) decoded[lower] = decode_unit(OWN_TYPE(line), present[line], OWN_ROW(line), OWN_UNIT(first));
            UNROLLED(octet, 4) {
                uvec4 halves[2];
                EACH_LINE(line) halves[lower] = unit_halves(OWN_TYPE(line), present[line], decoded[lower], octet);
                UNROLLED(quad, 2) UNROLLED(block, BLOCKS) {
                    sums[strip][block] = coopMatMulAdd(weights_of(halves[0], halves[1], quad),
                                                       tokens_of(loaded_x[block][octet], quad), sums[strip][block]);
                }
            }
        }
        if (first + SWEEP < UNITS) load_weights(matrix, type, first + SWEEP);
    }
}

void store_sums(const uint factor) {
    if (factor > 0) return;
    UNROLLED(strip, STRIPS) UNROLLED(block, BLOCKS) {
        coopMatStore(sums[strip][block], rooms, ((gl_SubgroupID * TOKENS + block * 8) * STRIPS + strip) * 4, 4 * STRIPS,
                     BY_COLUMN);
    }
}

vec4 stored_sums(const uint factor, uint subgroup, uint quad) {
    const uint own = GATED ? quad % QUADS / 2 * 4 + 2 * factor + quad % 2 : quad % QUADS;
    return rooms[(subgroup * TOKENS + quad / QUADS) * 4 * STRIPS + own];
}
