// IQ4_XS: an f16 factor; 2 bytes of bit pairs and 4 of nibbles, for 8 scales centred on 32; then units as in IQ4_NL.

const Format IQ4_XS_FORMAT = Format(8, 136, 1, 0, 0, 2, 0);

#ifdef REPACKING
void IQ4_XS_pack(inout Packed packed, uint block, uint unit) {
    packed.tail.xy = source_pair(block);
    put_level_numbers(packed, block + 8 + unit * 16, IQ4_LABELS);
}
#else
vec4 IQ4_XS_scales(const Packed packed, uint unit) {
    const uint field = packed.tail.y >> unit * 4 & 15u | (packed.tail.x >> 16 + unit * 2 & 3u) << 4;
    return vec4(vec2(factor_of(packed.tail.x) * (float(field) - 32.0)), 0, 0);
}

Codes IQ4_XS_codes(const Packed packed, uint unit) { return IQ4_NL_codes(packed, unit); }
#endif
