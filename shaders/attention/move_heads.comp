#version 450
// Moves a piece of each head of each token from one layout to another, for products with a matrix for each head.
// Tokens that only pad the target become zeros. A workgroup owns one head of one token; a thread, strided octets.
// Tiers: baseline

#include "../include/common.glsl"

layout(push_constant) uniform Parameters {
    COMMON_PARAMETERS;
    uint octets;
    uvec3 source;  // the first octet, and the strides of a token and of a head
    uint tokens;   // in the source
    uvec3 target;
    uint padded_tokens;
} p;

layout(constant_id = 5) const bool HALF_INPUT = false;
layout(constant_id = 6) const bool HALF_OUTPUT = false;
// With a TILE, it also tells a routed product which head each tile of rows belongs to.
layout(constant_id = 9) const uint TILE = 0;

INPUT(0, x);
OUTPUT(1, y);
OUTPUT(2, routing);

Octet source_octet(uint octet) {
    const uint at = p.source.x + GROUP.y * p.source.y + GROUP.x * p.source.z + octet;
    return GROUP.y >= p.tokens ? ZERO_OCTET : HALF_INPUT ? from_halves(UVEC4(x, at)) : OCTET(x, at);
}

void main() {
    const uint head = GROUP.x, token = GROUP.y, row = head * p.padded_tokens + token;
    if (TILE > 0 && THREAD == 0 && token % max(TILE, 1) == 0) UINT(routing, row / max(TILE, 1)) = head;
    for (uint octet = THREAD; octet < p.octets; octet += THREADS) {
        const Octet value = source_octet(octet);
        STORE_OCTET(y, p.target.x + token * p.target.y + head * p.target.z + octet, HALF_OUTPUT, value)
    }
}
