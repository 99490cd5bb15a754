// Q3_K: 32 bytes of third bits; 64 of bit pairs; 8 bytes of nibbles and 4 of bit pairs, for 16 scales centred on 32;
// an f16 factor. Codes are centred on 4.

const Format Q3_K_FORMAT = Format(8, 110, 0, 3, 0, 3, 2);

#ifdef REPACKING
void Q3_K_pack(inout Packed packed, uint block, uint unit) {
    packed.tail = uvec3(source_pair(block + 96), source_word(block + 104));
    packed.factor = source_half(block + 108);
    UNROLLED(quad, 8) {
        put_codes(packed, quad, 3, source_pairs(block + 32, unit, quad) | source_bits(block, unit, quad) << 2);
    }
}
#else
vec4 Q3_K_scales(const Packed packed, uint unit) {
    const uint low = half_of(packed.tail.xy, unit % 4) >> unit / 4 * 4 & 0x0F0Fu;
    const uint pair = low | (packed.tail.z >> unit % 2 * 16 + unit / 2 * 2 & 0x0303u) << 4;
    const vec2 scales = factor_of(packed.factor) * (vec2(pair & 0xFFu, pair >> 8) - 32.0);
    return vec4(scales, -4.0 * scales);
}

Codes Q3_K_codes(const Packed packed, uint unit) { return plain_codes(packed, 3); }
#endif
