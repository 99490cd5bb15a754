// MXFP4: a byte with a power of two, then nibbles as in Q4_0. Each picks twice the value of a 4-bit float:
// 0, 1, 2, 3, 4, 6, 8 and 12, and then their negatives.

const Format MXFP4_FORMAT = Format(1, 17, 1, 0, 0, 0, 1);

#ifdef REPACKING
const Labels FP4_LABELS = Labels(2, 0, 1, 4, 6, 3, 15, 13, 5, 12, 9, 8, 10, 11, 14, 7);

void MXFP4_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block) & 0xFFu;
    put_level_numbers(packed, block + 1, FP4_LABELS);
}
#else
vec4 MXFP4_scales(const Packed packed, uint unit) {
    const uint exponent = packed.factor & 0xFFu;
    return vec4(vec2(uintBitsToFloat(exponent < 2 ? 0x00200000u << exponent : exponent - 1 << 23)), 0, 0);
}

Codes MXFP4_codes(const Packed packed, uint unit) {
    const uint a = packed.piece[0].x, b = packed.piece[0].y, c = packed.piece[0].z, d = packed.piece[0].w;
    const uint sign = ((a & c) ^ d) & (b | d);
    return levels_of(Codes(~(a | b), c ^ (a | (b & c)), (b & (a | c)) ^ d, d, sign, sign, sign, sign));
}
#endif
