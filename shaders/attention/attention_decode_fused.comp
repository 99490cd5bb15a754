#version 450
// attention_decode.glsl with RoPE and the cache's write, for one tile of rows, a paged f16 cache and heads with no norm.
// `queries` is the projection itself. Each workgroup turns its own queries, and writes the new keys that fall in its split.
// Tiers: coopmat2

#define FROM_PROJECTION
#include "attention_decode.glsl"

layout(constant_id = 12) const uint TOKENS = 1;  // the most of one span

INPUT(6, turns);

#include "rope.glsl"

const uint QUERIES = TOKENS * GROUP_HEADS;

// A thread owns one octet of one head: the queries come first, and then each token's key and value.
void find_inputs() {
    const uint octet = THREAD % OCTETS;
    UNROLLED(round, CEIL_DIV((QUERIES + 2 * TOKENS) * OCTETS, THREADS)) {
        const uint head = (round * THREADS + THREAD) / OCTETS;
        const bool is_query = head < QUERIES, is_value = !is_query && (head - QUERIES) % 2 == 1;
        const uint token = is_query ? head / GROUP_HEADS : (head - QUERIES) / 2, key = position + token;
        const uint column = is_query ? p.columns.x + (kv_head * GROUP_HEADS + head % GROUP_HEADS) * p.query_stride
                                     : (is_value ? p.columns.z : p.columns.y) + kv_head * OCTETS;
        const uint at = (GROUP.y / KV_HEADS * TOKENS + min(token, TOKENS - 1)) * p.stride + column;
        const uint turning = is_turned(octet) ? octet : 0;
        const Octet plain = OCTET(queries, at + octet);
        const Octet rotated = turned(plain, ROPE_HALVES ? OCTET(queries, at + partner_of(turning)) : plain, key, turning);
        const Octet value = !is_value && is_turned(octet) ? rotated : plain;
        if (is_query) {
            query[octet / 4 * SUBGROUP + 4 * head + octet % 4] = to_halves(value * query_scale(key));
        } else if (key >= first_key && key < end_key) {
            const uint place = octet_index(TYPE_F16, cached_token(KEY, key), kv_head, octet);
            if (is_value) UVEC4(values, place) = to_halves(value); else UVEC4(keys, place) = to_halves(value);
        }
    }
}
