// IQ2_XS: an f16 factor; for each 8 values, a 9-bit codebook index and 7 signs; scales as in IQ2_S.

const Format IQ2_XS_FORMAT = Format(8, 74, 0, 2, 0, 2, 2);

#ifdef REPACKING
void IQ2_XS_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block);
    packed.words.xy = source_pair(block + 2 + unit * 8);
    packed.tail.xy = source_pair(block + 66);
}
#else
vec4 IQ2_XS_scales(const Packed packed, uint unit) {
    return vec4(factor_of(packed.factor) * (0.125 + 0.25 * nibbles_of(byte_of(packed.tail.xy, unit))), 0, 0);
}

Codes IQ2_XS_codes(const Packed packed, uint unit) {
    Codes codes;
    UNROLLED(octet, 4) {
        const uint entry = half_of(packed.words.xy, octet);
        put_octet(codes, octet, with_even_signs(EIGHT_OF(IQ2_XS, entry & 511u), entry >> 9));
    }
    return codes;
}
#endif
