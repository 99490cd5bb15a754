// Q6_K: for each 128 values, 64 bytes of nibbles; for each 128, 32 bytes of bit pairs; a signed byte scale for each
// 16 values; an f16 factor. Codes are centred on 32.

const Format Q6_K_FORMAT = Format(8, 210, 1, 2, 1, 0, 2);

#ifdef REPACKING
void Q6_K_pack(inout Packed packed, uint block, uint unit) {
    packed.header[0] = source_piece(block + 192);
    packed.factor = source_half(block + 208);
    UNROLLED(quad, 8) {
        const uint low =
            source_word(block + unit / 4 * 64 + unit % 2 * 32 + quad * 4) >> unit / 2 % 2 * 4 & 15 * LOW_BITS;
        put_codes(packed, quad, 6, low | source_pairs(block + 128, unit, quad) << 4);
    }
}
#else
vec4 Q6_K_scales(const Packed packed, uint unit) {
    const int pair = int(half_of(packed.header[0], unit));
    const vec2 scales = factor_of(packed.factor) * vec2(bitfieldExtract(pair, 0, 8), bitfieldExtract(pair, 8, 8));
    return vec4(scales, -32.0 * scales);
}

Codes Q6_K_codes(const Packed packed, uint unit) { return plain_codes(packed, 6); }
#endif
