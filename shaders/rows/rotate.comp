#version 450
// The input of a matrix whose weights were rotated: the RMS norm, signs, and a Hadamard transform on each block.
// With INVERSE it restores an embedding row, and the signs come last. A thread owns one octet of one row.
// Tiers: baseline subgroup

#include "../include/common.glsl"
#include "../include/hadamard.glsl"
#include "../include/rotation.glsl"
#include "../include/workgroup_sum.glsl"

layout(push_constant) uniform Parameters { COMMON_PARAMETERS; float epsilon; } p;
layout(constant_id = 5) const uint OCTETS = 128;  // of a row
layout(constant_id = 6) const bool NORM = false;
layout(constant_id = 7) const bool INVERSE = false;
layout(constant_id = 8) const bool HALF_INPUT = false;
layout(constant_id = 9) const bool HALF_OUTPUT = false;

INPUT(0, x);
INPUT(1, norm);
INPUT(2, signs);
OUTPUT(3, y);

void main() {
    const uint row = GROUP.y * OCTETS, wanted = GROUP.x * THREADS + THREAD, octet = min(wanted, OCTETS - 1);
    const uint source = row + source_octet(octet, OCTETS);
    Octet value =
        HALF_INPUT ? Octet(from_halves(UVEC4(x, source).xy), from_halves(UVEC4(x, source).zw)) : OCTET(x, source);
    // All loads come before the first barrier. The transform is linear, so the norm's factor can wait for its end.
    const Octet sign = OCTET(signs, octet);
    if (NORM) {
        value = matrixCompMult(value, OCTET(norm, octet));
        float squares = 0.0;
        ROUNDS_OF(round, CEIL_DIV(OCTETS, THREADS), const uint i = round * THREADS + THREAD;
                  squares += squares_of(OCTET(x, row + min(i, OCTETS - 1))) * float(i < OCTETS))
        offer_to_sum(squares);
    }
    value = hadamard(INVERSE ? value : matrixCompMult(value, sign), BLOCK, BLOCK);
    if (NORM) {
        barrier();
        value *= inversesqrt(offered_sum() / float(8 * OCTETS) + p.epsilon);
    }
    if (INVERSE) value = matrixCompMult(value, sign);
    if (wanted < OCTETS) { STORE_OCTET(y, row + octet, HALF_OUTPUT, value) }
}
