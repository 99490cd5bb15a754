#version 450
// The batched product in integer dot products, for devices without matrix cores. x comes from quantize.comp, and weights
// lie in shared memory in the same form: as their codes, with the scales beside them.
// A thread owns THREAD_TOKENS x THREAD_ROWS sums, strided so that neighbours read different banks.
// Tiers: subgroup

#include "../include/common.glsl"
#extension GL_EXT_integer_dot_product : require
#include "linear.glsl"
#include "tile_weights.glsl"
#include "thread_sums.glsl"

#define OF_ANY_TYPE(PROPERTY) \
    (PROPERTY(TYPE0) || MATRICES > 1 && PROPERTY(TYPE1) || MATRICES > 2 && PROPERTY(TYPE2) || MATRICES > 3 && PROPERTY(TYPE3))

const uint WORDS = 3 * TILE_UNITS, STRIDE = WORDS | 1;
const uint X_ITEMS = TILE_TOKENS * WORDS, X_ROUNDS = CEIL_DIV(X_ITEMS, THREADS);
// A sum that starts from these bits is a float with the sum in its mantissa, which saves a conversion.
// The scales have few enough bits that taking the start away again is exact.
const float FLOAT_ZERO = 12582912.0;

shared uvec4 x_tile[TILE_TOKENS * STRIDE], w_tile[TILE_ROWS * STRIDE];

void stage_unit(const uint type, const Packed packed, const Decoded decoded, const Item item, uint page) {
    const uint at = item.tile_row * STRIDE + 3 * item.tile_unit;
    const Codes codes = decoded.codes;
    UNROLLED(i, 2) w_tile[at + i] = uvec4(codes[4 * i], codes[4 * i + 1], codes[4 * i + 2], codes[4 * i + 3]);
    w_tile[at + 2] = floatBitsToUint(decoded.scales);
}

void stage_x(uint unit) {
    UNROLLED(round, X_ROUNDS) {
        const uint item = min(round * THREADS + THREAD, X_ITEMS - 1), token = item / WORDS, word = item % WORDS;
        const uvec4 value = UVEC4(x, (x_row_of(token) * UNITS + unit) * 3 + word);
        if (X_ITEMS % THREADS == 0 || round * THREADS + THREAD < X_ITEMS) x_tile[token * STRIDE + word] = value;
    }
}

int add_dots(int sum, uvec4 codes, uvec4 others) {
    UNROLLED(i, 4) sum += dotPacked4x8EXT(int(codes[i]), int(others[i]));
    return sum;
}

float scaled(int sum, float scale) { return fma(intBitsToFloat(sum), scale, -FLOAT_ZERO * scale); }

void multiply(uint at) {
    uvec4 weights[THREAD_ROWS][3];
    UNROLLED(r, THREAD_ROWS) UNROLLED(i, 3) weights[r][i] = w_tile[OWN_ROW(r) * STRIDE + at + i];
    UNROLLED(t, THREAD_TOKENS) {
        const uint x_at = OWN_TOKEN(t) * STRIDE + at;
        const uvec4 first = x_tile[x_at], second = x_tile[x_at + 1];
        const vec4 x_scales = uintBitsToFloat(x_tile[x_at + 2]);
        UNROLLED(r, THREAD_ROWS) {
            const vec4 scales = uintBitsToFloat(weights[r][2]);
            const int start = floatBitsToInt(FLOAT_ZERO);
            const vec2 own = OF_ANY_TYPE(scales_each_half) ? scales.xy : scales.xx;
            float sum = fma(scaled(add_dots(start, weights[r][0], first), own.x), x_scales.x, sums[t][r]);
            sum = fma(scaled(add_dots(start, weights[r][1], second), own.y), x_scales.y, sum);
            if (OF_ANY_TYPE(has_offsets)) {
                sum = OF_ANY_TYPE(scales_each_half) ? fma(scales.z, x_scales.z, fma(scales.w, x_scales.w, sum))
                                                    : fma(scales.z, x_scales.z + x_scales.w, sum);
            }
            sums[t][r] = sum;
        }
    }
}

void main() {
    if (ROUTED) { RETURN_UNLESS_BOUND(ROUTING(GROUP.x)); }
    find_tile();
    clear_sums();
    load_weights(first_unit);
    [[dont_unroll]] for (uint unit = first_unit; unit < end_unit; unit += TILE_UNITS) {
        stage_x(unit);
        stage_weights(unit, 0);
        barrier();
        load_weights(min(unit + TILE_UNITS, end_unit - TILE_UNITS));
        [[dont_unroll]] for (uint at = 0; at < WORDS; at += 3) multiply(at);
        barrier();
    }
    store_sums();
}
