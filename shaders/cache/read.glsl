// Load and decode octets of a segment: keys in binding 0, values in binding 1.

#include "layout.glsl"
#ifndef INDEX_BY_CALLS
#include "index_macros.glsl"
#endif

#ifdef FROM_PROJECTION
const bool WRITES_CACHE = true;
BUFFER(0, restrict workgroupcoherent, keys);
BUFFER(1, restrict workgroupcoherent, values);
#else
const bool WRITES_CACHE = false;
INPUT(0, keys);
INPUT(1, values);
#endif

const bool KEY = false, VALUE = true;

#define CACHED(ELEMENT, side, i) ((side) == KEY ? ELEMENT(keys, i) : ELEMENT(values, i))

uint type_of(const bool side) { return side == KEY ? K_TYPE : V_TYPE; }

// An octet of any type but f32, undecoded: its halves, or its codes and in `w` the word with its token's scales.
// Fifth bits are in `y`.
uvec4 load_packed(const bool side, uint token, uint head, uint octet) {
    const uint type = type_of(side), at = octet_index(type, token, head, octet);
    if (is_kvarn(type)) {
        const uint record = record_start(type, token, head), own = token % RECORD_TOKENS;
        const uint scales = (octet * 8 / SPAN * RECORD_TOKENS + own) / (side == KEY ? 2 : 1);
        const uint codes = CACHED(UINT, side, record + own * OCTETS + octet);
        return uvec4(codes, 0, own % 2 * 16, CACHED(UINT, side, record + BY_TOKEN + scales));
    }
    if (type == TYPE_F16) return CACHED(UVEC4, side, at);
    uvec2 codes = type == TYPE_Q8_0 ? CACHED(UVEC2, side, at) : uvec2(CACHED(UINT, side, at), 0);
    if (has_fifth_bits(type)) codes.y = CACHED(UINT, side, fifth_bits_index(type, token, head, octet));
    return uvec4(codes, 0, CACHED(UINT, side, scale_index(type, token, head, octet)));
}

// What a kvarn4 record holds for an octet's channels, as halves.
struct Channels {
    uvec4 scales, minima;
};

Channels load_channels(const bool side, uint token, uint head, uint octet) {
    const uint type = type_of(side), at = (record_start(type, token, head) + by_channel(type)) / 4 + octet;
    if (!is_kvarn(type)) return Channels(uvec4(0), uvec4(0));
    return Channels(CACHED(UVEC4, side, at), side == KEY ? UVEC4(keys, at + OCTETS) : uvec4(0));
}

uvec2 code_words(const uint type, uvec4 packed, uint octet) {
    if (type == TYPE_Q8_0) return packed.xy;
    const uvec2 nibbles = uvec2(packed.x, packed.x >> 4) & LOW_NIBBLES;
    if (type == TYPE_IQ4_NL) return uvec2(levels_of(nibbles.x), levels_of(nibbles.y));
    if (!has_fifth_bits(type)) return nibbles;
    return nibbles | (uvec2(packed.y) >> octet % 4 * 2 + uvec2(0, 1) & 0x01010101u) << 4;
}

Octet packed_to_floats(const bool side, uvec4 packed, Channels channels, uint octet) {
    const uint type = type_of(side);
    if (type == TYPE_F16) return from_halves(packed);
    const uvec2 words = code_words(type, packed, octet);
    const Octet codes = Octet(codes_to_floats(words.x), codes_to_floats(words.y));
    if (is_kvarn(type)) {
        const Octet scales = unpack_scales(channels.scales);
        const vec2 own = unpack_scales(side == KEY ? packed.w >> packed.z : packed.w);
        if (side == VALUE) return matrixCompMult(codes * own.x + own.y, scales);
        return (matrixCompMult(codes, scales) + unpack_scales(channels.minima)) * own.x;
    }
    if (has_minima(type)) return codes * unpack_scales(packed.w).x + unpack_scales(packed.w).y;
    const float scale = unpack_scales(packed.w >> octet / 4 % 2 * 16).x;
    return (codes - zero_code(type)) * scale;
}

Octet load_octet(const bool side, uint token, uint head, uint octet) {
    if (type_of(side) == TYPE_F32) return CACHED(OCTET, side, octet_index(TYPE_F32, token, head, octet));
    return packed_to_floats(side, load_packed(side, token, head, octet), load_channels(side, token, head, octet), octet);
}

#if TIER >= TIER_COOPMAT
uvec4 packed_to_halves(const bool side, uvec4 packed, Channels channels, uint octet) {
    const uint type = type_of(side);
    if (type == TYPE_F16) return packed;
    if (!KEEPS_SUBNORMALS) return to_halves(packed_to_floats(side, packed, channels, octet));
    if (is_kvarn(type)) {
        const f16vec2 own = unpackFloat2x16(side == KEY ? packed.w >> packed.z : packed.w);
        UNROLLED(i, 4) {
            // Plants two codes in the mantissas of 1024.
            precise const f16vec2 codes =
                unpackFloat2x16(packed.x >> i % 2 * 8 + i / 2 * 4 & 0x000F000Fu | 0x64006400u) - 1024.0hf;
            const f16vec2 scales = unpackFloat2x16(channels.scales[i]), minima = unpackFloat2x16(channels.minima[i]);
            channels.scales[i] =
                packFloat2x16(side == KEY ? fma(codes, scales, minima) * own.x : fma(codes, own.xx, own.yy) * scales);
        }
        return channels.scales;
    }
    const uvec2 codes = code_words(type, packed, octet);
    const f16vec2 halves = unpackFloat2x16(has_minima(type) ? packed.w : packed.w >> octet / 4 % 2 * 16);
    const float16_t scale = halves.x, zero = float16_t(zero_code(type));
    const float16_t offset = has_minima(type) ? halves.y : zero_code(type) > 0.0 ? -zero * scale : 0.0hf;
    return uvec4(codes_to_halves(codes.x, scale, offset), codes_to_halves(codes.y, scale, offset));
}
#endif
