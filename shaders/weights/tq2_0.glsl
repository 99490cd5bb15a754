// TQ2_0: 64 bytes of bit pairs, then an f16 scale. Codes are centred on 1.

const Format TQ2_0_FORMAT = Format(8, 66, 0, 2, 0, 0, 2);

#ifdef REPACKING
void TQ2_0_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block + 64);
    UNROLLED(quad, 8) put_codes(packed, quad, 2, source_pairs(block, unit, quad));
}
#else
vec4 TQ2_0_scales(const Packed packed, uint unit) { return factor_of(packed.factor) * vec4(1, 1, -1, -1); }

Codes TQ2_0_codes(const Packed packed, uint unit) { return plain_codes(packed, 2); }
#endif
