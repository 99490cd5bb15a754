// IQ2_XXS: an f16 factor; for each unit, 4 codebook indices, then a word of 4 x 7 signs and a 4-bit scale.

const Format IQ2_XXS_FORMAT = Format(8, 66, 0, 2, 0, 0, 2);

#ifdef REPACKING
void IQ2_XXS_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block);
    packed.words.xy = source_pair(block + 2 + unit * 8);
}
#else
vec4 IQ2_XXS_scales(const Packed packed, uint unit) {
    return vec4(vec2(factor_of(packed.factor) * (0.125 + 0.25 * float(packed.words.y >> 28))), 0, 0);
}

Codes IQ2_XXS_codes(const Packed packed, uint unit) {
    Codes codes;
    UNROLLED(octet, 4) {
        const uvec2 magnitudes = EIGHT_OF(IQ2_XXS, byte_of(packed.words.xx, octet));
        put_octet(codes, octet, with_even_signs(magnitudes, packed.words.y >> octet * 7));
    }
    return codes;
}
#endif
