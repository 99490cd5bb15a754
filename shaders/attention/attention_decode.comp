#version 450
// attention_decode.glsl, after attention_inputs.comp has written the cache and the f16 queries.
// Tiers: coopmat2

#include "attention_decode.glsl"

void find_inputs() {
    for (uint chunk = gl_SubgroupID; chunk < CHUNKS; chunk += SUBGROUPS) {
        query[chunk * SUBGROUP + gl_SubgroupInvocationID] = UVEC4(queries, (first_query + OWN_LINE) * OCTETS + KEY_OCTET(chunk));
    }
}
