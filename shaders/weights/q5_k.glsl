// Q5_K: Q4_K with 32 more bytes before the nibbles. Bit u of byte i is the fifth bit of value i in unit u.

const Format Q5_K_FORMAT = Format(1, 1, 8, 176, 0, ABSENT);

vec4 Q5_K_scales(const Packed packed, uint unit) { return Q4_K_scales(packed, unit); }

#ifdef REPACKING
uint Q5_K_source(uint block, uint i) {
    return Q4_K_source(block + 32, i) | (source_word(block + 16 + i % 32) >> i / 32 & 0x01010101u) << 4;
}
#endif
