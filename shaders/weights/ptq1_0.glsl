// PTQ1_0: like TQ1_0, for 128 values: runs of 16, 8 and 2 bytes, then an f16 scale.
// On the device, the header has the long fractions.
// The short fractions' top bits lie beside the scale: a nibble for each byte, with a bit for each unit.

const Format PTQ1_0_FORMAT = Format(4, 28, 0, 0, 1, 3, 0);

#ifdef REPACKING
Codes PTQ1_0_digits(uint block, uint unit) {
    Codes digits;
    UNROLLED(quad, 8) {
        const uint at = 8 * unit + quad, word = source_word(block + 4 * (at < 20 ? at % 4 : at < 30 ? 4 + at % 2 : 6));
        // The last two bytes each give two digits to a quad. Tripling a byte drops its first.
        const uint bytes = at < 30 ? word : word & 0xFFFFu | (word * 3 & 0xFFu) << 16 | (word >> 8) * 3 << 24;
        digits[quad] = source_digits(bytes, at < 20 ? at / 4 : at < 30 ? (at - 20) / 2 : (at - 30) * 2);
    }
    return digits;
}

void PTQ1_0_pack(inout Packed packed, uint block, uint unit) {
    packed.tail.z = source_half(block + 26) << 16;
    for (uint each = 0; unit == 0 && each < 4; ++each) {
        const Codes digits = PTQ1_0_digits(block, each);
        const uint fractions = short_fractions(digits);
        packed.header[0][each] = long_fractions(digits);
        packed.tail[each / 2] |= (fractions & 15 * LOW_BITS) << each % 2 * 4;
        packed.tail.z |= (fractions & 0x1010u | fractions >> 20 & 0x0101u) << each;
    }
}
#else
vec4 PTQ1_0_scales(const Packed packed, uint unit) { return unpack_scales(packed.tail.z).y * vec4(1, 1, -1, -1); }

Codes PTQ1_0_codes(const Packed packed, uint unit) {
    const uint top_bits = packed.tail.z & 0xF0F0u | packed.tail.z << 20;
    const uvec2 pair = unit < 2 ? packed.header[0].xy : packed.header[0].zw;
    return ternary_codes(unit % 2 == 0 ? pair.x : pair.y, unit, unit < 2 ? packed.tail.x : packed.tail.y, top_bits >> unit);
}
#endif
