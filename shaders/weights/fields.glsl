// What the weight types share: bit planes of codes, fields of headers, signs and codebooks.

const uint LOW_BITS = 0x01010101u;

// The code words of a unit: one for each quad of values.
#define Codes uint[8]

// Codes of 2 to 6 bits, or of 8. The low nibbles of wider codes fill a piece; all other bits go to words.
uint plain_quad(const Packed packed, const uint quad, const uint bits) {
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

Codes plain_codes(const Packed packed, const uint bits) {
    Codes codes;
    UNROLLED(quad, 8) codes[quad] = plain_quad(packed, quad, bits);
    return codes;
}

// Selections, since an index that isn't constant would move the vector out of registers.
uint byte_of(uvec2 words, uint i) { return (i < 4 ? words.x : words.y) >> i % 4 * 8 & 0xFFu; }
uint half_of(uvec2 words, uint i) { return (i < 2 ? words.x : words.y) >> i % 2 * 16 & 0xFFFFu; }
uint half_of(uvec4 words, uint i) { return half_of(i < 4 ? words.xy : words.zw, i % 4); }
float factor_of(uint word) { return unpack_scales(word).x; }
vec2 nibbles_of(uint byte) { return vec2(byte & 15u, byte >> 4 & 15u); }

// From four bits, one for each value, to the lowest bit of each value's byte in a code word.
uint spread(uint bits) { return (bits & 15u) * 0x00208041u & LOW_BITS; }
// No magnitude is zero, so adding one never carries into the next byte.
uint negated_where(uint magnitudes, uint flags) { return (magnitudes ^ flags * 255u) + flags; }
uvec2 with_signs(uvec2 magnitudes, uint signs) {
    return uvec2(negated_where(magnitudes.x, spread(signs)), negated_where(magnitudes.y, spread(signs >> 4)));
}
// Eight values have seven stored signs, and an even number of them are negative.
uvec2 with_even_signs(uvec2 magnitudes, uint seven_signs) {
    seven_signs &= 127u;
    return with_signs(magnitudes, seven_signs | bitCount(seven_signs) << 7);
}

#ifdef REPACKING
uint in_code_order(uint bytes) { return bytes & 0xFF0000FFu | bytes >> 8 & 0xFF00u | bytes << 8 & 0xFF0000u; }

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
#define EIGHT_OF(NAME, index) UVEC2(codebook, CODEBOOK_##NAME / 2 + (index))

void put_octet(inout Codes codes, const uint octet, uvec2 words) {
    codes[2 * octet] = words.x;
    codes[2 * octet + 1] = words.y;
}
#endif
