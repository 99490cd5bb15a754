// IQ3_XXS: an f16 factor; a codebook index for each 4 values; for each unit, a word of 4 x 7 signs and a 4-bit scale.

const Format IQ3_XXS_FORMAT = Format(8, 98, 0, 3, 0, 0, 2);

#ifdef REPACKING
void IQ3_XXS_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block);
    packed.words = uvec3(source_pair(block + 2 + unit * 8), source_word(block + 66 + unit * 4));
}
#else
vec4 IQ3_XXS_scales(const Packed packed, uint unit) {
    return vec4(vec2(factor_of(packed.factor) * (0.25 + 0.5 * float(packed.words.z >> 28))), 0, 0);
}

Codes IQ3_XXS_codes(const Packed packed, uint unit) {
    Codes codes;
    UNROLLED(octet, 4) {
        const uvec2 magnitudes = uvec2(FOUR_OF(IQ3_XXS, byte_of(packed.words.xy, 2 * octet)),
                                       FOUR_OF(IQ3_XXS, byte_of(packed.words.xy, 2 * octet + 1)));
        put_octet(codes, octet, with_even_signs(magnitudes, packed.words.z >> octet * 7));
    }
    return codes;
}
#endif
