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

// Scales are often subnormal f16 values, and flushing one would erase its whole block.
// With this constant, the pipeline forbids the driver to flush. Without it, no f16 operation ever meets a scale.
layout(constant_id = 22) const bool KEEPS_SUBNORMALS = false;
const float SUBNORMAL_STEP = 1.0 / 16777216.0;

vec2 unpack_scales(uint word) {
    if (KEEPS_SUBNORMALS) return unpackHalf2x16(word);
    const uvec2 bits = uvec2(word, word >> 16);
    const uvec2 small = floatBitsToUint(vec2(bits & 0x3FFu) * SUBNORMAL_STEP) | bits << 16 & 0x80000000u;
    return mix(unpackHalf2x16(word), uintBitsToFloat(small), equal(bits & 0x7C00u, uvec2(0)));
}

Octet unpack_scales(uvec4 words) {
    return Octet(unpack_scales(words.x), unpack_scales(words.y), unpack_scales(words.z), unpack_scales(words.w));
}

uint pack_scales(vec2 scales) {
    const uint word = packHalf2x16(scales);
    if (KEEPS_SUBNORMALS) return word;
    const vec2 steps = abs(scales) / SUBNORMAL_STEP;
    const uvec2 small = uvec2(roundEven(min(steps, 1024.0))) | floatBitsToUint(scales) >> 16 & 0x8000u;
    const uvec2 bits = mix(uvec2(word & 0xFFFFu, word >> 16), small, lessThan(steps, vec2(1024)));
    return bits.x | bits.y << 16;
}

#if TIER >= TIER_COOPMAT
// scale * code + offset, as four halves.
uvec2 codes_to_halves(uint word, float16_t scale, float16_t offset) {
    const uvec2 planted = (uvec2(word, word >> 8) & 0x00FF00FFu) ^ 0x64806480u + HIDDEN_ZERO;
    precise const f16vec2 low = unpackFloat2x16(planted.x) - 1152.0hf, high = unpackFloat2x16(planted.y) - 1152.0hf;
    return uvec2(packFloat2x16(fma(low, f16vec2(scale), f16vec2(offset))),
                 packFloat2x16(fma(high, f16vec2(scale), f16vec2(offset))));
}

// The same for two code words that share a word's nibbles. A high nibble counts in ones within the mantissa of 64.
uvec4 nibbles_to_halves(uint word, float16_t scale, float16_t offset) {
    uvec4 halves;
    UNROLLED(i, 4) {
        const uint base = (i < 2 ? 0x64006400u : 0x54005400u) + HIDDEN_ZERO;
        const uint planted = word >> i % 2 * 8 & (i < 2 ? 0x000F000Fu : 0x00F000F0u) | base;
        precise const f16vec2 codes = unpackFloat2x16(planted) - (i < 2 ? 1024.0hf : 64.0hf);
        halves[i] = packFloat2x16(fma(codes, f16vec2(scale), f16vec2(offset)));
    }
    return halves;
}
#endif
