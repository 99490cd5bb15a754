// PTQ1_0: like TQ1_0, for 128 values: runs of 16, 8 and 2 bytes, then an f16 scale.

const Format PTQ1_0_FORMAT = Format(4, 28, 0, 0, 1, 3, 0);

#ifdef REPACKING
void PTQ1_0_pack(inout Packed packed, uint block, uint unit) {
    packed.header[0] = in_code_order(source_piece(block));
    UNROLLED(i, 2) packed.tail[i] = in_code_order(source_word(block + 16 + 4 * i));
    packed.tail.z = source_word(block + 24);
}
#else
vec4 PTQ1_0_scales(const Packed packed, uint unit) { return unpackHalf2x16(packed.tail.z).y * vec4(1, 1, -1, -1); }

uint PTQ1_0_codes(const Packed packed, uint unit, const uint quad) {
    const uint at = 8 * unit + quad;
    // The last two bytes each give two digits to a quad. Tripling a byte drops its first.
    const uint pair = packed.tail.z & 0xFFu | packed.tail.z << 8 & 0xFF0000u;
    const uint bytes = at < 20   ? packed.header[0][quad % 4]
                       : at < 30 ? packed.tail[quad % 2]
                                 : pair | (pair * 3 & 0x00FF00FFu) << 8;
    return trits(bytes, at < 20 ? at / 4 : at < 30 ? (at - 20) / 2 : (at - 30) * 2);
}
#endif
