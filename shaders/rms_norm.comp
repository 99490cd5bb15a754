#version 450
// y = weight * x / sqrt(mean(x^2) + epsilon), as f32 or f16. With ADD, y = (y + that) * factor.
// A workgroup owns a row; a thread, strided octets.
// Tiers: baseline subgroup

#include "common.glsl"
#include "workgroup_sum.glsl"

layout(push_constant) uniform Parameters { COMMON_PARAMETERS; uint octets; float epsilon; } p;
layout(constant_id = 5) const bool HALF_OUTPUT = false;
layout(constant_id = 6) const bool ADD = false;
layout(constant_id = 7) const bool FACTOR = false;

INPUT(0, x);
INPUT(1, weight);
INPUT(2, factor);
OUTPUT(3, y);

void main() {
    const uint row = GROUP.x * p.octets;
    float squares = 0.0;
    for (uint i = THREAD; i < p.octets; i += THREADS) squares += squares_of(OCTET(x, row + i));
    const float scale = inversesqrt(workgroup_sum(squares) / float(8 * p.octets) + p.epsilon);
    for (uint i = THREAD; i < p.octets; i += THREADS) {
        Octet value = matrixCompMult(OCTET(x, row + i) * scale, OCTET(weight, i));
        if (ADD) value = (OCTET(y, row + i) + value) * (FACTOR ? FLOAT(factor, 0) : 1.0);
        STORE_OCTET(y, row + i, HALF_OUTPUT, value)
    }
}
