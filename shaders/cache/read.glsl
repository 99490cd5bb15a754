// Load and decode octets of a segment: keys in binding 0, values in binding 1.

#include "layout.glsl"

INPUT(0, keys);
INPUT(1, values);

const bool KEY = false, VALUE = true;

#define CACHED(ELEMENT, side, i) ((side) == KEY ? ELEMENT(keys, i) : ELEMENT(values, i))

uint type_of(const bool side) { return side == KEY ? K_TYPE : V_TYPE; }

// An octet of any type but f32, undecoded: its halves, or its codes and in `w` the word with its scale.
uvec4 load_packed(const bool side, uint token, uint head, uint octet) {
    const uint type = type_of(side), at = octet_index(type, token, head, octet);
    if (type == TYPE_F16) return CACHED(UVEC4, side, at);
    const uvec2 codes = type == TYPE_Q8_0 ? CACHED(UVEC2, side, at) : uvec2(CACHED(UINT, side, at), 0);
    return uvec4(codes, 0, CACHED(UINT, side, scale_index(type, token, head, octet)));
}

uvec2 code_words(const uint type, uvec4 packed) {
    return type == TYPE_Q8_0 ? packed.xy : uvec2(packed.x, packed.x >> 4) & 0x0F0F0F0Fu;
}

Octet load_octet(const bool side, uint token, uint head, uint octet) {
    const uint type = type_of(side);
    if (type == TYPE_F32) return CACHED(OCTET, side, octet_index(type, token, head, octet));
    const uvec4 packed = load_packed(side, token, head, octet);
    if (type == TYPE_F16) return Octet(from_halves(packed.xy), from_halves(packed.zw));
    const uvec2 codes = code_words(type, packed);
    const float scale = unpackHalf2x16(packed.w >> octet / 4 % 2 * 16).x;
    return (Octet(codes_to_floats(codes.x), codes_to_floats(codes.y)) - (type == TYPE_Q4_0 ? 8.0 : 0.0)) * scale;
}

#if TIER >= TIER_COOPMAT
uvec4 packed_to_halves(const bool side, uvec4 packed, uint octet) {
    const uint type = type_of(side);
    if (type == TYPE_F16) return packed;
    const uvec2 codes = code_words(type, packed);
    const float16_t scale = unpackFloat2x16(packed.w >> octet / 4 % 2 * 16).x;
    const float16_t offset = type == TYPE_Q4_0 ? -8.0hf * scale : 0.0hf;
    return uvec4(codes_to_halves(codes.x, scale, offset), codes_to_halves(codes.y, scale, offset));
}
#endif
