// Q5_0: an f16 scale, a word of fifth bits, then nibbles as in Q4_0. Codes are centred on 16.

const Format Q5_0_FORMAT = Format(1, 22, 1, 1, 0, 0, 2);

#ifdef REPACKING
void Q5_0_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block);
    UNROLLED(quad, 8) put_codes(packed, quad, 5, source_nibbles(block + 6, quad) | source_flags(block + 2, quad) << 4);
}
#else
vec4 Q5_0_scales(const Packed packed, uint unit) { return factor_of(packed.factor) * vec4(1, 1, -16, -16); }

Codes Q5_0_codes(const Packed packed, uint unit) { return plain_codes(packed, 5); }
#endif
