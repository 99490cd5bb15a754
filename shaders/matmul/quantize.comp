#version 450
// Rounds activations to 8 bits for matmul_integer.comp. A unit becomes three 16-byte words: two of code words, and one
// with its scale and the sum of each half. A thread owns one octet.
// Tiers: subgroup

#include "../include/common.glsl"
#include "fixed_point.glsl"

layout(push_constant) uniform Parameters { COMMON_PARAMETERS; uint octets; } p;

INPUT(0, x);
OUTPUT(1, y);

void main() {
    const uint octet = GROUP.x * THREADS + THREAD, unit = octet / 4;
    if (octet >= p.octets) return;
    vec4 totals;
    UVEC2(y, 6 * unit + octet % 4) = to_bytes(OCTET(x, octet), totals);
    if (octet % 4 == 0) VEC4(y, 3 * unit + 2) = totals;
}
