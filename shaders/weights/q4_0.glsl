// Q4_0: an f16 scale, then 16 bytes whose low nibbles are the first half. Codes are centred on 8.

const Format Q4_0_FORMAT = Format(1, 0, 1, 18, ABSENT, 0);

vec4 Q4_0_scales(const Packed packed, uint unit) { return unpackHalf2x16(packed.factor).x * vec4(1, 1, -8, -8); }

#ifdef REPACKING
uint Q4_0_source(uint block, uint i) { return source_word(block + 2 + i % 16) >> i / 16 * 4 & 0x0F0F0F0Fu; }
#endif
