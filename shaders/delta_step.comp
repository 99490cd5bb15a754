#version 450
// One token through a DeltaNet layer: convolution, gates, the update in place, and the gated norm.
// A workgroup owns a value head. A thread owns four values in every SLICES-th key of its state.
// Tiers: baseline subgroup

#include "common.glsl"
#define SUM_TYPE vec4
#include "workgroup_sum.glsl"
#include "delta.glsl"

INPUT(4, norm);
OUTPUT(5, history);
OUTPUT(6, state);
OUTPUT(7, y);

#include "delta_inputs.glsl"

const uint QUADS = SIZE / 4, SLICES = THREADS / QUADS, OWNED = SIZE / SLICES;

shared float mixed[3 * SIZE];  // q, k and v; then the change takes the place of v
shared vec4 products[2 * THREADS];

void main() {
    const uint head = GROUP.x, key_head = head % KEY_HEADS, position = STEP(position), slice = THREAD / QUADS;
    const bool owns_value = THREAD < SIZE;
    vec4 owned[OWNED];
    UNROLLED(i, OWNED) owned[i] = VEC4(state, head * SIZE * QUADS + i * THREADS + THREAD);
    const vec2 gates = decay_and_beta(0, head);
    const float gain = owns_value ? FLOAT(norm, THREAD) * silu(PROJECTED(0, p.columns.y + head * SIZE + THREAD)) : 0.0;

    UNROLLED(round, CEIL_DIV(3 * SIZE, THREADS)) {
        const uint i = round * THREADS + THREAD, part = i / SIZE;
        if (part < 3) {
            const uint channel = part * K_CHANNELS + (part == 2 ? head : key_head) * SIZE + i % SIZE;
            mixed[i] = convolved(0, channel);
            if (part == 2 || head == key_head) HISTORY(position, channel) = PROJECTED(0, p.columns.x + channel);
        }
    }
    barrier();

    vec4 with_q = vec4(0), with_k = vec4(0);
    UNROLLED(i, OWNED) {
        owned[i] = position == 0 ? vec4(0) : owned[i] * gates.x;
        with_q += owned[i] * mixed[i * SLICES + slice];
        with_k += owned[i] * mixed[SIZE + i * SLICES + slice];
    }
    products[THREAD] = with_q;
    products[THREADS + THREAD] = with_k;
    const vec2 qk = owns_value ? vec2(mixed[THREAD], mixed[SIZE + THREAD]) : vec2(0);
    offer_to_sum(qk.xyxx * qk.xyyy);
    barrier();

    float result = 0.0;
    if (owns_value) {
        const vec3 factors = unit_factors(offered_sum().xyz);
        vec2 sums = vec2(0);
        UNROLLED(i, SLICES) sums += vec2(products[i * QUADS + THREAD / 4][THREAD % 4], products[THREADS + i * QUADS + THREAD / 4][THREAD % 4]);
        sums *= factors.xy;
        const float change = gates.y * (mixed[2 * SIZE + THREAD] - sums.y);
        mixed[2 * SIZE + THREAD] = change * factors.y;
        result = sums.x + change * factors.z;
    }
    const float squares = workgroup_sum(vec4(result * result)).x;
    if (owns_value) FLOAT(y, head * SIZE + THREAD) = result * inversesqrt(squares / float(SIZE) + p.epsilon) * gain;

    const uint first = 2 * SIZE + THREAD % QUADS * 4;
    const vec4 change = vec4(mixed[first], mixed[first + 1], mixed[first + 2], mixed[first + 3]);
    UNROLLED(i, OWNED) VEC4(state, head * SIZE * QUADS + i * THREADS + THREAD) = owned[i] + change * mixed[SIZE + i * SLICES + slice];
}
