// Q5_0: an f16 scale, a word of fifth bits, then nibbles as in Q4_0. Codes are centred on 16.

const Format Q5_0_FORMAT = Format(1, 1, 1, 22, ABSENT, 0);

vec4 Q5_0_scales(const Packed packed, uint unit) { return unpackHalf2x16(packed.factor).x * vec4(1, 1, -16, -16); }

#ifdef REPACKING
uint Q5_0_source(uint block, uint i) {
    const uint fifth_bits = source_word(block + 2) >> i & 0xFu;
    const uint one_in_each_byte = fifth_bits * 0x00204081u & 0x01010101u;
    return Q4_0_source(block + 4, i) | one_in_each_byte << 4;
}
#endif
