// IQ1_M: for each 8 values, a byte of IQ1_S's index, and then a nibble with its top bits and the shift's sign;
// 4 x 16 bits, each with four 3-bit scales and a nibble of the f16 factor.

const Format IQ1_M_FORMAT = Format(8, 56, 0, 1, 1, 2, 0);

#ifdef REPACKING
void IQ1_M_pack(inout Packed packed, uint block, uint unit) {
    packed.words.x = source_word(block + unit * 4);
    packed.header[0] = source_piece(block + 32);
    packed.tail.xy = source_pair(block + 48);
}
#else
vec4 IQ1_M_scales(const Packed packed, uint unit) {
    const uvec2 words = packed.tail.xy;
    const float factor =
        factor_of(words.x >> 12 & 0xFu | words.x >> 24 & 0xF0u | words.y >> 4 & 0xF00u | words.y >> 16 & 0xF000u);
    const uint fields = half_of(words, unit / 2) >> unit % 2 * 6;
    const vec2 scales = factor * vec2(1 + 2 * (uvec2(fields, fields >> 3) & 7u)) / 8.0;
    return vec4(scales, -9.0 * scales);
}

Codes IQ1_M_codes(const Packed packed, uint unit) {
    Codes codes;
    UNROLLED(octet, 4) {
        const uint nibble = half_of(packed.header[0], unit) >> octet * 4;
        const uint index = byte_of(packed.words.xx, octet) | (nibble & 7u) << 8;
        put_octet(codes, octet, EIGHT_OF(IQ1_S, index) + ((nibble & 8u) == 0 ? 2 * LOW_BITS : 0));
    }
    return codes;
}
#endif
