#version 450
// Latent attention's inputs. See inputs.glsl and latents.glsl.
// Tiers: baseline

#include "../include/common.glsl"
#include "latents.glsl"

OUTPUT(6, queries);
OUTPUT(7, keys);

#include "inputs.glsl"

Octet projected_octet(uint role, uint head, uint octet) {
    return role == QUERY ? query_octet(head, octet) : key_octet(octet);
}

Octet normalised(Octet value, uint role, uint octet) {
    if (role == QUERY || octet < ROTARY) return value;
    return matrixCompMult(value, OCTET(key_norm, octet - ROTARY)) * inverse_rms(octet, ROTARY, 8 * LATENT_OCTETS);
}

void store_cached(uint role, uint place, uint head, uint octet, Octet value) {
    STORE_CACHED(keys, K_TYPE, place, head, octet, value)
}
