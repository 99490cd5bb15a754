// IQ4_NL: laid out as Q4_0, but a nibble picks one of 16 uneven levels.

const Format IQ4_NL_FORMAT = Format(1, 18, 1, 0, 0, 0, 2);

#ifdef REPACKING
void IQ4_NL_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block);
    put_level_numbers(packed, block + 2);
}
#else
vec4 IQ4_NL_scales(const Packed packed, uint unit) { return vec4(vec2(factor_of(packed.factor)), 0, 0); }

Codes IQ4_NL_codes(const Packed packed, uint unit) {
    return levels_of(packed, Levels(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113));
}
#endif
