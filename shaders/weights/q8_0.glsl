// Q8_0: an f16 scale, then 32 signed bytes.

const Format Q8_0_FORMAT = Format(2, 0, 1, 34, ABSENT, 0);

vec4 Q8_0_scales(const Packed packed, uint unit) { return vec4(unpackHalf2x16(packed.factor).xx, 0, 0); }

#ifdef REPACKING
uint Q8_0_source(uint block, uint i) { return source_word(block + 2 + i); }
#endif
