#version 450
// Rounds activations to 8 bits for matmul_integer.comp. A unit becomes three 16-byte words: two of code words, and one
// with each half's scale and then its sum. An outlier so costs only 15 neighbours their precision. A thread owns one octet.
// Tiers: subgroup

#include "../include/common.glsl"
#include "../include/codes.glsl"

layout(push_constant) uniform Parameters { COMMON_PARAMETERS; uint octets; } p;

INPUT(0, x);
OUTPUT(1, y);

void main() {
    const uint octet = GROUP.x * THREADS + THREAD, unit = octet / 4;
    if (octet >= p.octets) return;
    const Octet value = OCTET(x, octet);
    float peak = max_of(max(abs(value[0]), abs(value[1])));
    peak = max(peak, subgroupShuffleXor(peak, 1));
    const float scale = max(peak, 1e-30) / 127.0;
    const vec4 first = roundEven(value[0] / scale), second = roundEven(value[1] / scale);
    UVEC2(y, 6 * unit + octet % 4) = uvec2(pack_codes(ivec4(first)), pack_codes(ivec4(second)));

    // Offsets meet the rounded values too. Otherwise rounding errors would grow with the codes, not the weights.
    float sum = sum_of(first + second);
    sum += subgroupShuffleXor(sum, 1);
    const vec2 own = scale * vec2(1, sum), other_half = subgroupShuffleXor(own, 2);
    if (octet % 4 == 0) VEC4(y, 3 * unit + 2) = vec4(own, other_half).xzyw;
}
