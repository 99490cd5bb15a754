// TQ1_0: runs of 32, 16 and 4 bytes, each giving its first digits, then its second, and so on; an f16 scale.
// Codes are centred on 1. Units share bytes, so the whole block is its header.

const Format TQ1_0_FORMAT = Format(8, 54, 0, 0, 3, 1, 2);

#ifdef REPACKING
void TQ1_0_pack(inout Packed packed, uint block, uint unit) {
    UNROLLED(i, 3) packed.header[i] = in_code_order(source_piece(block + 16 * i));
    packed.tail.x = in_code_order(source_word(block + 48));
    packed.factor = source_half(block + 52);
}
#else
vec4 TQ1_0_scales(const Packed packed, uint unit) { return factor_of(packed.factor) * vec4(1, 1, -1, -1); }

uint TQ1_0_codes(const Packed packed, uint unit, const uint quad) {
    const bool last_run = unit == 7 && quad >= 4;
    const uint bytes = unit < 5   ? packed.header[quad / 4][quad % 4]
                       : last_run ? packed.tail.x
                                  : packed.header[2][quad % 4];
    return trits(bytes, unit < 5 ? unit : last_run ? quad - 4 : 2 * (unit - 5) + quad / 4);
}
#endif
