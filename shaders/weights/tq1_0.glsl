// TQ1_0: runs of 32, 16 and 4 bytes, each giving its first digits, then its second, and so on; an f16 scale.
// Codes are centred on 1.

const Format TQ1_0_FORMAT = Format(8, 54, 0, 1, 1, 1, 2);

#ifdef REPACKING
Codes TQ1_0_digits(uint block, uint unit) {
    Codes digits;
    UNROLLED(quad, 8) {
        const bool last_run = unit == 7 && quad >= 4;
        const uint bytes = source_word(block + 4 * (unit < 5 ? quad : last_run ? 12 : 8 + quad % 4));
        digits[quad] = source_digits(bytes, unit < 5 ? unit : last_run ? quad - 4 : 2 * (unit - 5) + quad / 4);
    }
    return digits;
}

void TQ1_0_pack(inout Packed packed, uint block, uint unit) {
    packed.words.x = long_fractions(TQ1_0_digits(block, unit));
    packed.factor = source_half(block + 52);
    for (uint each = 0; unit == 0 && each < 8; ++each) {
        const uint fractions = short_fractions(TQ1_0_digits(block, each));
        packed.header[0][each / 2] |= (fractions & 15 * LOW_BITS) << each % 2 * 4;
        packed.tail.x |= (fractions >> 4 & LOW_BITS) << each;
    }
}
#else
vec4 TQ1_0_scales(const Packed packed, uint unit) { return factor_of(packed.factor) * vec4(1, 1, -1, -1); }

Codes TQ1_0_codes(const Packed packed, uint unit) {
    const uvec2 nibbles = unit < 4 ? packed.header[0].xy : packed.header[0].zw;
    return ternary_codes(packed.words.x, unit, unit % 4 < 2 ? nibbles.x : nibbles.y, packed.tail.x >> unit << 4);
}
#endif
