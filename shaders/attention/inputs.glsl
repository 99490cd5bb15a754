// Turns projected heads into what attention reads: their RMS norm, RoPE, the rotation that a quantized cache needs, and
// the write. Queries go to [span][KV head][token][head of its group]; keys and values to this segment.
// A thread owns one octet of one head; a workgroup, some whole heads of one token.
// The includer declares the cache's layout, the buffers and `p`, and says where the heads come from.

#include "../include/hadamard.glsl"

layout(constant_id = 9) const uint GROUP_HEADS = 1;
layout(constant_id = 12) const bool HEAD_NORM = false;
layout(constant_id = 13) const bool HALF_QUERIES = false;
layout(constant_id = 14) const uint K_ROTATION = 0;
layout(constant_id = 15) const uint V_ROTATION = 0;
layout(constant_id = 16) const uint RING = 0;             // places in a sliding layer's cache, or in an exact tail
layout(constant_id = 17) const bool VALUE_NORM = false;   // with no weight
layout(constant_id = 18) const bool ONLY_QUERIES = false;  // another layer has written the cache
layout(constant_id = 19) const bool EXACT = false;         // the segment is a kvarn4 cache's exact part
layout(constant_id = 20) const uint PADDING = 0;           // zeros at the end of each head

#include "../cache/pages.glsl"
#include "../include/spans.glsl"
#include "rope.glsl"

const uint HEADS = KV_HEADS * GROUP_HEADS, HEADS_AT_ONCE = THREADS / OCTETS;
const uint QUERY = 0, KEY = 1, VALUE = 2;

shared float summaries[THREADS];

#include "../cache/write.glsl"

Octet projected_octet(uint role, uint head, uint octet);
// With HEAD_NORM, the head's `summaries` have the squares of its octets.
Octet normalised(Octet value, uint role, uint octet);
void store_cached(uint role, uint place, uint head, uint octet, Octet value);

float inverse_rms(uint octet, const uint first, const uint values) {
    float squares = 0.0;
    for (uint i = first; i < OCTETS; ++i) squares += summaries[THREAD - octet + i];
    return inversesqrt(squares / float(values) + p.epsilon);
}

Octet rope(Octet value, uint position, uint octet, bool wanted) {
    if (ROPE_HALVES) {
        exchanged[THREAD] = value;
        barrier();
    }
    if (!wanted || !is_turned(octet)) return value;
    return turned(value, ROPE_HALVES ? exchanged[THREAD - octet + partner_of(octet)] : value, position, octet);
}

void main() {
    const uint token = enter_row(GROUP.y);
    const uint octet = THREAD % OCTETS, index = GROUP.x * HEADS_AT_ONCE + THREAD / OCTETS;
    const bool live = THREAD < HEADS_AT_ONCE * OCTETS && index < HEADS + (ONLY_QUERIES ? 0 : LATENT ? 1 : 2) * KV_HEADS;
    const uint role = index < HEADS ? QUERY : index < HEADS + KV_HEADS ? KEY : VALUE;
    const uint head = role == QUERY ? index : (index - HEADS) % KV_HEADS;
    Octet value = projected_octet(role, head, octet);
    const uint position = STEP(position) + token;
    const uint in_cache = EXACT ? exact_place(position, RING) : RING > 0 ? position % max(RING, 1) : position;
    const bool in_segment = !ONLY_QUERIES && in_cache - segment_position() < p.segment_tokens;
    if (token >= STEP(count) || !in_segment && p.query_rows == 0) return;
    const uint place = in_segment ? place_in_segment(in_cache) : 0;

    if (HEAD_NORM) {
        summaries[THREAD] = squares_of(value);
        barrier();
        if (live) value = normalised(value, role, octet);
    }
    value = rope(value, position, octet, live && role != VALUE);
    value = hadamard(value, !live ? 0 : role == VALUE ? V_ROTATION : K_ROTATION,
                     K_ROTATION > V_ROTATION ? K_ROTATION : V_ROTATION);

    share_blocks(value);

    if (!live) return;
    if (role == QUERY && p.query_rows > 0) {
        const uint row = query_row(token, head / GROUP_HEADS, KV_HEADS, GROUP_HEADS, p.query_rows, p.tile_rows);
        value *= query_scale(position);
        STORE_OCTET(queries, (row + head % GROUP_HEADS) * OCTETS + octet, HALF_QUERIES, value)
    } else if (role != QUERY && in_segment) {
        store_cached(role, place, head, octet, value);
    }
}
