#version 450
// Attention's inputs from one projection that has all the heads. See inputs.glsl.
// Tiers: baseline subgroup

#include "../include/common.glsl"
#include "../cache/layout.glsl"

layout(push_constant) uniform Parameters {
    COMMON_PARAMETERS;
    uint stride;  // of `projected`, in octets like the three columns
    uvec3 columns;
    SPAN_PARAMETERS;
    SEGMENT_PARAMETERS;
    uint query_stride, query_rows, tile_rows;  // a dispatch for a later segment has no query rows
    ROPE_PARAMETERS;
    float epsilon;
} p;

INPUT(0, projected);
INPUT(1, query_norm);
INPUT(2, key_norm);
INPUT(3, turns);
INPUT(4, step_state);
OUTPUT(5, queries);
OUTPUT(6, keys);
OUTPUT(7, values);

#include "inputs.glsl"

Octet projected_octet(uint role, uint head, uint octet) {
    const uint column =
        role == QUERY ? p.columns.x + head * p.query_stride : (role == KEY ? p.columns.y : p.columns.z) + head * OCTETS;
    return OCTET(projected, GROUP.y * p.stride + column + octet);
}

Octet normalised(Octet value, uint role, uint octet) {
    if (role == VALUE && !VALUE_NORM) return value;
    value *= inverse_rms(octet, 0, HEAD_SIZE - PADDING);
    return role == VALUE ? value : matrixCompMult(value, role == QUERY ? OCTET(query_norm, octet) : OCTET(key_norm, octet));
}

void store_cached(uint role, uint place, uint head, uint octet, Octet value) {
    if (role == KEY) { STORE_CACHED(keys, K_TYPE, place, head, octet, value) }
    else { STORE_CACHED(values, V_TYPE, place, head, octet, value) }
}
