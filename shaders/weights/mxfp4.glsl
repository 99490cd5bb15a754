// MXFP4: a byte with a power of two, then nibbles as in Q4_0. Each picks twice the value of a 4-bit float.

const Format MXFP4_FORMAT = Format(1, 17, 1, 0, 0, 0, 1);

#ifdef REPACKING
void MXFP4_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block) & 0xFFu;
    put_level_numbers(packed, block + 1);
}
#else
vec4 MXFP4_scales(const Packed packed, uint unit) {
    const uint exponent = packed.factor & 0xFFu;
    return vec4(vec2(uintBitsToFloat(exponent < 2 ? 0x00200000u << exponent : exponent - 1 << 23)), 0, 0);
}

Codes MXFP4_codes(const Packed packed, uint unit) {
    return levels_of(packed, Levels(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
}
#endif
