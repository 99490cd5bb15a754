// Q8_0: an f16 scale, then 32 signed bytes.

const Format Q8_0_FORMAT = Format(1, 34, 2, 0, 0, 0, 2);

#ifdef REPACKING
void Q8_0_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block);
    UNROLLED(quad, 8) put_codes(packed, quad, 8, source_word(block + 2 + quad * 4));
}
#else
vec4 Q8_0_scales(const Packed packed, uint unit) { return vec4(vec2(factor_of(packed.factor)), 0, 0); }

Codes Q8_0_codes(const Packed packed, uint unit) { return plain_codes(packed, 8); }
#endif
