// IQ2_S: an f16 factor; a codebook index for each 8 values; 32 bytes of signs; 8 with the indices' top bit pairs;
// a nibble for the scale of each 16 values.

const Format IQ2_S_FORMAT = Format(8, 82, 0, 2, 1, 0, 2);

#ifdef REPACKING
void IQ2_S_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block);
    packed.words.xy = uvec2(source_word(block + 2 + unit * 4), source_word(block + 34 + unit * 4));
    packed.header[0] = source_piece(block + 66);
}
#else
vec4 IQ2_S_scales(const Packed packed, uint unit) {
    return vec4(factor_of(packed.factor) * (0.125 + 0.25 * nibbles_of(byte_of(packed.header[0].zw, unit))), 0, 0);
}

Codes IQ2_S_codes(const Packed packed, uint unit) {
    Codes codes;
    UNROLLED(octet, 4) {
        const uint top = byte_of(packed.header[0].xy, unit) >> octet * 2 & 3u;
        const uvec2 magnitudes = EIGHT_OF(IQ2_S, byte_of(packed.words.xx, octet) | top << 8);
        put_octet(codes, octet, with_signs(magnitudes, packed.words.y >> octet * 8));
    }
    return codes;
}
#endif
