// NVFP4: four 8-bit float scales, then for each 8 bytes whose low nibbles come first. The nibbles are MXFP4's.
// On the device each unit is a block of its own, and the tensor's scale is in `tail`.

const Format NVFP4_FORMAT = Format(1, 18, 1, 0, 0, 0, 2);

#ifdef REPACKING
void NVFP4_pack(inout Packed packed, uint half_block, uint unit) {
    const uint second = half_block / 18 % 2, block = half_block - 18 * second;
    packed.factor = source_half(block + 2 * second);
    UNROLLED(quad, 8) {
        const uint bytes = source_word(block + 4 + 16 * second + quad / 4 * 8 + quad % 2 * 4);
        put_level_quad(packed, quad, bytes >> quad / 2 % 2 * 4 & 15 * LOW_BITS, FP4_LABELS);
    }
}
#else
vec4 NVFP4_scales(const Packed packed, uint unit) {
    const uvec2 bytes = uvec2(packed.factor, packed.factor >> 8) & 0x7Fu;
    const vec2 scales = mix(uintBitsToFloat((bytes << 20) + (120u << 23)), vec2(bytes) / 512.0, lessThan(bytes, uvec2(8)));
    return vec4(mix(scales, vec2(0), equal(bytes, uvec2(0x7F))) * (0.5 * uintBitsToFloat(packed.tail.x)), 0, 0);
}

Codes NVFP4_codes(const Packed packed, uint unit) { return MXFP4_codes(packed, unit); }
#endif
