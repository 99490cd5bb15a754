// IQ4_NL: laid out as Q4_0, but a nibble picks one of 16 uneven levels:
// -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89 and 113.

const Format IQ4_NL_FORMAT = Format(1, 18, 1, 0, 0, 0, 2);

#ifdef REPACKING
const Labels IQ4_LABELS = Labels(4, 14, 12, 7, 9, 11, 5, 6, 0, 8, 15, 13, 3, 1, 10, 2);

void IQ4_NL_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block);
    put_level_numbers(packed, block + 2, IQ4_LABELS);
}
#else
vec4 IQ4_NL_scales(const Packed packed, uint unit) { return vec4(vec2(factor_of(packed.factor)), 0, 0); }

Codes IQ4_NL_codes(const Packed packed, uint unit) {
    const uint a = packed.piece[0].x, b = packed.piece[0].y, c = packed.piece[0].z, d = packed.piece[0].w;
    return levels_of(Codes(~(c & (a ^ b)), ((a | b) ^ (b & d)) & (c | d), ((b ^ d) & (c | d)) | (a & ~c),
                           (d ^ (a & c)) | (b & d), b, d ^ (((a | d) & (c ^ d)) | b), ((a ^ b) | (a & d)) & ~(c & d),
                           c ^ (a & d)));
}
#endif
