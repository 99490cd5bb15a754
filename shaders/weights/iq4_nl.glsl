// IQ4_NL: laid out as Q4_0, but a nibble picks one of 16 uneven levels.

const Format IQ4_NL_FORMAT = Format(1, 18, 1, 0, 0, 0, 2);

#ifdef REPACKING
void IQ4_NL_pack(inout Packed packed, uint block, uint unit) { Q4_0_pack(packed, block, unit); }
#else
vec4 IQ4_NL_scales(const Packed packed, uint unit) { return vec4(vec2(factor_of(packed.factor)), 0, 0); }

uint IQ4_NL_codes(const Packed packed, uint unit, const uint quad) {
    return looked_up(CODEBOOK_IQ4_NL, plain_codes(packed, quad, 4));
}
#endif
