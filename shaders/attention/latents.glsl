// Where latent attention's queries and its one key come from. Each is a rotary part of 64, and then a latent.

#include "../cache/layout.glsl"

// Places count octets. Those of heads are the first one, and the strides of a token and of a head.
layout(push_constant) uniform Parameters {
    COMMON_PARAMETERS;
    uint query_rows;  // a dispatch for a later segment has none
    uvec3 rotary_place;
    uint tile_rows;
    uvec2 absorbed_strides, key_place;
    SPAN_PARAMETERS;
    SEGMENT_PARAMETERS;
    ROPE_PARAMETERS;
    float epsilon;
} p;

INPUT(0, projected);  // the queries' rotary parts
INPUT(1, absorbed);   // their latents
INPUT(2, new_keys);   // a latent, and then its rotary part
INPUT(3, key_norm);
INPUT(4, turns);
INPUT(5, step_state);

const uint ROTARY = 8, LATENT_OCTETS = OCTETS - ROTARY;

Octet query_octet(uint head, uint octet) {
    if (octet < ROTARY) {
        return OCTET(projected, p.rotary_place.x + GROUP.y * p.rotary_place.y + head * p.rotary_place.z + octet);
    }
    return OCTET(absorbed, GROUP.y * p.absorbed_strides.x + head * p.absorbed_strides.y + octet - ROTARY);
}

Octet key_octet(uint octet) {
    return OCTET(new_keys, p.key_place.x + GROUP.y * p.key_place.y + (octet + LATENT_OCTETS) % OCTETS);
}
