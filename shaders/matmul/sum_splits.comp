#version 450
// Adds up the copies of y that a product split along its width wrote. With NORM, it also writes y's RMS norm.
// A thread owns ROUNDS strided quads of a row, and with NORM a workgroup has the whole row.
// Tiers: baseline subgroup

#include "../include/common.glsl"
#include "../include/workgroup_sum.glsl"

layout(push_constant) uniform Parameters { COMMON_PARAMETERS; uint quads, rows, splits; float epsilon; } p;
layout(constant_id = 5) const bool ADD = false;
layout(constant_id = 6) const uint ROUNDS = 1;
layout(constant_id = 7) const bool NORM = false;
layout(constant_id = 8) const bool HALF_OUTPUT = false;

INPUT(0, parts);
OUTPUT(1, y);
INPUT(2, weight);
OUTPUT(3, normalised);

#define WANTED(round) ((GROUP.x * ROUNDS + (round)) * THREADS + THREAD)
#define QUAD(round) min(WANTED(round), p.quads - 1)

void main() {
    const uint row = GROUP.y * p.quads;
    vec4 sums[ROUNDS];
    UNROLLED(i, ROUNDS) sums[i] = ADD && WANTED(i) < p.quads ? VEC4(y, row + WANTED(i)) : vec4(0);
    // A product is split at least in two.
    UNROLLED(split, 2) UNROLLED(i, ROUNDS) sums[i] += VEC4(parts, split * p.rows * p.quads + row + QUAD(i));
    for (uint split = 2; split < p.splits; ++split) {
        UNROLLED(i, ROUNDS) sums[i] += VEC4(parts, split * p.rows * p.quads + row + QUAD(i));
    }
    float squares = 0.0;
    UNROLLED(i, ROUNDS) if (WANTED(i) < p.quads) {
        VEC4(y, row + WANTED(i)) = sums[i];
        squares += dot(sums[i], sums[i]);
    }
    if (!NORM) return;

    UNROLLED(i, ROUNDS) sums[i] *= VEC4(weight, QUAD(i));
    const float scale = inversesqrt(workgroup_sum(squares) / float(4 * p.quads) + p.epsilon);
    UNROLLED(i, ROUNDS) if (WANTED(i) < p.quads) {
        if (HALF_OUTPUT) UVEC2(normalised, row + WANTED(i)) = to_halves(sums[i] * scale);
        else VEC4(normalised, row + WANTED(i)) = sums[i] * scale;
    }
}
