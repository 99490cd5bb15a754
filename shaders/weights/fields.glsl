// What the weight types share: bit planes of codes, fields of headers, signs and codebooks.

const uint LOW_BITS = 0x01010101u;

// Codes of 2 to 6 bits, or of 8. The low nibbles of wider codes fill a piece; all other bits go to words.
uint plain_codes(const Packed packed, const uint quad, const uint bits) {
    if (bits == 8) return packed.piece[quad / 4][quad % 4];
    const uint pairs = packed.words[quad / 4] >> quad % 4 * 2 & 3 * LOW_BITS;
    if (bits < 4) {
        return bits == 2 ? pairs
                         : pairs | (quad < 2 ? packed.words.z << 2 - quad : packed.words.z >> quad - 2) & 4 * LOW_BITS;
    }
    const uint low = packed.piece[0][quad / 2] >> quad % 2 * 4 & 15 * LOW_BITS;
    if (bits == 4) return low;
    const uint high = bits == 5 ? packed.words.x : packed.words[quad / 4], at = quad * (bits - 4) % 8;
    return low | (at < 4 ? high << 4 - at : high >> at - 4) & (bits == 5 ? 16 : 48) * LOW_BITS;
}

// Selections, since an index that isn't constant would move the vector out of registers.
uint byte_of(uvec2 words, uint i) { return (i < 4 ? words.x : words.y) >> i % 4 * 8 & 0xFFu; }
uint half_of(uvec2 words, uint i) { return (i < 2 ? words.x : words.y) >> i % 2 * 16 & 0xFFFFu; }
uint half_of(uvec4 words, uint i) { return half_of(i < 4 ? words.xy : words.zw, i % 4); }
float factor_of(uint word) { return unpackHalf2x16(word).x; }
vec2 nibbles_of(uint byte) { return vec2(byte & 15u, byte >> 4 & 15u); }

// From four bits, one for each value, to the lowest bit of each value's byte in a code word.
uint spread(uint bits) { return (bits & 15u) * 0x00208041u & LOW_BITS; }
// No magnitude is zero, so adding one never carries into the next byte.
uint negated_where(uint magnitudes, uint flags) { return (magnitudes ^ flags * 255u) + flags; }
// Eight values have seven stored signs, and an even number of them are negative.
uint with_even_signs(uint magnitudes, uint seven_signs, const uint quad) {
    seven_signs &= 127u;
    return negated_where(magnitudes, spread((seven_signs | bitCount(seven_signs) << 7) >> quad % 2 * 4));
}

// Digit n of each byte, which holds five base-3 digits as a fraction of 256.
uint trits(uint bytes, uint n) {
    const uint power = n == 4 ? 81 : 0x1B090301u >> n * 8 & 0xFFu;
    const uvec2 tripled = ((uvec2(bytes, bytes >> 8) & 0x00FF00FFu) * power & 0x00FF00FFu) * 3;
    return tripled.x >> 8 & 0x00030003u | tripled.y & 0x03000300u;
}

#ifdef REPACKING
uint in_code_order(uint bytes) { return bytes & 0xFF0000FFu | bytes >> 8 & 0xFF00u | bytes << 8 & 0xFF0000u; }
uvec4 in_code_order(uvec4 w) {
    return uvec4(in_code_order(w.x), in_code_order(w.y), in_code_order(w.z), in_code_order(w.w));
}

// The inverse of plain_codes, from the codes of four values in their own order.
void put_codes(inout Packed packed, const uint quad, const uint bits, uint bytes) {
    const uint codes = in_code_order(bytes);
    if (bits == 8) packed.piece[quad / 4][quad % 4] = codes;
    else if (bits >= 4) packed.piece[0][quad / 2] |= (codes & 15 * LOW_BITS) << quad % 2 * 4;
    if (bits < 4 || bits == 6) packed.words[quad / 4] |= (codes >> (bits == 6 ? 4 : 0) & 3 * LOW_BITS) << quad % 4 * 2;
    if (bits == 3 || bits == 5) packed.words[bits == 3 ? 2 : 0] |= (codes >> bits - 1 & LOW_BITS) << quad;
}

// Sixteen bytes whose low nibbles are the first half of a unit.
uint source_nibbles(uint at, const uint quad) { return source_word(at + quad % 4 * 4) >> quad / 4 * 4 & 15 * LOW_BITS; }
// Runs of 32 bytes, each with two bits of four units.
uint source_pairs(uint at, uint unit, const uint quad) {
    return source_word(at + unit / 4 * 32 + quad * 4) >> unit % 4 * 2 & 3 * LOW_BITS;
}
// Thirty-two bytes, each with one bit of eight units.
uint source_bits(uint at, uint unit, const uint quad) { return source_word(at + quad * 4) >> unit & LOW_BITS; }
// A word with one bit for each value.
uint source_flags(uint at, const uint quad) { return in_code_order(spread(source_word(at) >> quad * 4)); }
#else
// Codebooks hold code words. They are small enough to stay in the first-level cache.
#define FOUR_OF(NAME, index) UINT(codebook, CODEBOOK_##NAME + (index))
#define EIGHT_OF(NAME, index, quad) UVEC2(codebook, CODEBOOK_##NAME / 2 + (index))[(quad) % 2]

// A codebook of 16 bytes, stored once for each place in a code word.
uint looked_up(const uint start, uint nibbles) {
    uint codes = 0;
    UNROLLED(i, 4) codes |= UINT(codebook, start + 16 * i + bitfieldExtract(nibbles, int(8 * i), 4));
    return codes;
}
#endif
