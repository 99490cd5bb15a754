// Q4_0: an f16 scale, then 16 bytes whose low nibbles are the first half. Codes are centred on 8.

const Format Q4_0_FORMAT = Format(1, 18, 1, 0, 0, 0, 2);

#ifdef REPACKING
void Q4_0_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block);
    UNROLLED(quad, 8) put_codes(packed, quad, 4, source_nibbles(block + 2, quad));
}
#else
vec4 Q4_0_scales(const Packed packed, uint unit) { return factor_of(packed.factor) * vec4(1, 1, -8, -8); }

Codes Q4_0_codes(const Packed packed, uint unit) { return plain_codes(packed, 4); }
#endif
