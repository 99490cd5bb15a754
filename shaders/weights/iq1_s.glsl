// IQ1_S: an f16 factor; a codebook index for each 8 values; for each unit, 16 bits with the indices' top three, a 3-bit
// scale and the sign of a shift by 1/8. Codes count eighths, and are centred on 9.

const Format IQ1_S_FORMAT = Format(8, 50, 0, 1, 1, 0, 2);

#ifdef REPACKING
void IQ1_S_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block);
    packed.words.x = source_word(block + 2 + unit * 4);
    packed.header[0] = source_piece(block + 34);
}
#else
vec4 IQ1_S_scales(const Packed packed, uint unit) {
    return factor_of(packed.factor) * float(1 + 2 * (half_of(packed.header[0], unit) >> 12 & 7u)) *
           vec4(1, 1, -9, -9) / 8.0;
}

Codes IQ1_S_codes(const Packed packed, uint unit) {
    const uint fields = half_of(packed.header[0], unit);
    Codes codes;
    UNROLLED(octet, 4) {
        const uint index = byte_of(packed.words.xx, octet) | (fields >> octet * 3 & 7u) << 8;
        put_octet(codes, octet, EIGHT_OF(IQ1_S, index) + (fields < 0x8000u ? 2 * LOW_BITS : 0));
    }
    return codes;
}
#endif
