#version 450
// Decodes the embedding row of each token of the step, if it lies in this part of the matrix.
// A thread owns one unit of one token. Rows that only pad the batch take token 0.
// Tiers: baseline

#include "common.glsl"

layout(push_constant) uniform Parameters { COMMON_PARAMETERS; uint first_row, rows; } p;

#include "weights/read.glsl"

INPUT(4, step_state);
OUTPUT(5, y);

void main() {
    const uint unit = GROUP.x * THREADS + THREAD, token = GROUP.y;
    const uint row = (token < STEP(count) ? STEP_TOKEN(STEP(position) + token) : 0) - p.first_row;
    if (unit >= UNITS || row >= p.rows) return;
    const Packed packed = load_unit(0, TYPE0, row, unit, 0);
    const vec4 scales = unit_scales(TYPE0, packed, row, unit);
    UNROLLED(quad, 8) VEC4(y, (token * UNITS + unit) * 8 + quad) = unit_floats(TYPE0, packed, scales, quad);
}
