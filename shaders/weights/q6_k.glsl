// Q6_K: for each 128 values, 64 bytes of nibbles; for each 128, 32 bytes of bit pairs; a signed byte scale for each
// 16 values; an f16 factor. Codes are centred on 32.

const Format Q6_K_FORMAT = Format(1, 2, 8, 210, 192, 208);

vec4 Q6_K_scales(const Packed packed, uint unit) {
    const uvec2 words = unit % 8 < 4 ? packed.header.xy : packed.header.zw;
    const int pair = int((unit % 4 < 2 ? words.x : words.y) >> unit % 2 * 16);
    const vec2 scales = unpackHalf2x16(packed.factor).x * vec2(bitfieldExtract(pair, 0, 8), bitfieldExtract(pair, 8, 8));
    return vec4(scales, -32.0 * scales);
}

#ifdef REPACKING
uint Q6_K_source(uint block, uint i) {
    const uint low = source_word(block + i / 128 * 64 + i % 64) >> i / 64 % 2 * 4 & 0x0F0F0F0Fu;
    const uint high = source_word(block + 128 + i / 128 * 32 + i % 32) >> i / 32 % 4 * 2 & 0x03030303u;
    return low | high << 4;
}
#endif
