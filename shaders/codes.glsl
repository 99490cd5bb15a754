// A code word holds four consecutive quantized values as signed bytes, in the order 0, 2, 1, 3.
// That order lets two masks turn it into pairs of halves.

uint pack_codes(ivec4 codes) {
    const uvec4 bytes = uvec4(codes) & 0xFFu;
    return bytes.x | bytes.z << 8 | bytes.y << 16 | bytes.w << 24;
}

// Planting a byte in a float's mantissa is several times faster than an integer conversion.
vec4 codes_to_floats(uint word) {
    const uvec4 bytes = uvec4(word, word >> 16, word >> 8, word >> 24) & 0xFFu;
    return uintBitsToFloat(bytes ^ 0x4B000080u) - 8388736.0;
}

#if TIER >= TIER_COOPMAT
// scale * code + offset, as four halves.
uvec2 codes_to_halves(uint word, float16_t scale, float16_t offset) {
    const uvec2 planted = (uvec2(word, word >> 8) & 0x00FF00FFu) ^ 0x64806480u;
    precise const f16vec2 low = unpackFloat2x16(planted.x) - 1152.0hf, high = unpackFloat2x16(planted.y) - 1152.0hf;
    return uvec2(packFloat2x16(fma(low, f16vec2(scale), f16vec2(offset))),
                 packFloat2x16(fma(high, f16vec2(scale), f16vec2(offset))));
}
#endif
