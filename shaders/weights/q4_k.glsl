// Q4_K: f16 factors for scales and for minima, 12 bytes with a 6-bit scale and minimum for each of 8 units, then
// 4 runs of 32 bytes, each with one unit in its low nibbles and the next in its high ones.

const Format Q4_K_FORMAT = Format(8, 144, 1, 0, 1, 0, 0);

#ifdef REPACKING
void Q4_K_pack(inout Packed packed, uint block, uint unit) {
    packed.header[0] = source_piece(block);
    UNROLLED(quad, 8) put_codes(packed, quad, 4, source_word(block + 16 + unit / 2 * 32 + quad * 4) >> unit % 2 * 4);
}
#else
// The low bytes have the scale and the minimum of the first of two units, and the next bytes those of the second.
uvec2 Q4_K_pair(const Packed packed, uint unit) {
    const uvec4 header = packed.header[0];
    // The last four units keep their low bits in the third word, and their top two above the first four's.
    const uvec2 later = (uvec2(header.w, header.w >> 4) & 0x0F0F0F0Fu) | (header.yz >> 2 & 0x30303030u);
    return ((unit & 4) == 0 ? header.yz : later) >> (unit & 2) * 8;
}

// The unit's scale in the low half of a word, and its minimum in the high half.
uint Q4_K_fields(const Packed packed, uint unit) {
    const uvec2 pair = Q4_K_pair(packed, unit);
    return bitfieldInsert(pair.x, pair.y, 16, 16) >> unit % 2 * 8 & 0x003F003Fu;
}

vec4 Q4_K_scales(const Packed packed, uint unit) {
    const vec2 scale_and_minimum = unpack_scales(packed.header[0].x) * vec2(Q4_K_pair(packed, unit) >> unit % 2 * 8 & 63u);
    return vec4(scale_and_minimum.xx, -scale_and_minimum.yy);
}

Codes Q4_K_codes(const Packed packed, uint unit) { return plain_codes(packed, 4); }
#endif
