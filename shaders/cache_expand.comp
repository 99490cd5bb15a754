#version 450
// Expands a window of quantized keys and values to the f16 layout, as far as the step has filled it.
// A thread owns one octet of the keys and the same one of the values.
// Tiers: baseline

#include "common.glsl"

layout(push_constant) uniform Parameters { COMMON_PARAMETERS; uint first_key, end_key, segment_start; } p;

#include "cache/read.glsl"

INPUT(2, step_state);
OUTPUT(3, expanded_keys);
OUTPUT(4, expanded_values);

void main() {
    const uint index = GROUP.x * THREADS + THREAD, key = p.first_key + index / (KV_HEADS * OCTETS);
    if (key >= min(p.end_key, STEP(position) + STEP(count))) return;
    const uint slot = key - p.segment_start, head = index / OCTETS % KV_HEADS, octet = index % OCTETS;
    if (has_scales(K_TYPE)) UVEC4(expanded_keys, index) = to_halves(load_octet(KEY, slot, head, octet));
    if (has_scales(V_TYPE)) UVEC4(expanded_values, index) = to_halves(load_octet(VALUE, slot, head, octet));
}
