// Types that hold base-3 digits as binary fractions, five to a byte. In the file, a block's units share their bytes.
// On the device each unit has 52 bits of its own, so that all decode alike. For each byte of the code words, an 8-bit
// fraction in the unit's word has the digits of quads 0 to 4, and a 5-bit fraction has those of quads 5 to 7.
// The short fractions lie in the header and tail: a nibble in a word for two units, and a top bit elsewhere.

#ifdef REPACKING
// Digit n of each byte.
uint source_digits(uint bytes, uint n) {
    const uint power = n == 4 ? 81 : 0x1B090301u >> n * 8 & 0xFFu;
    const uvec2 tripled = ((uvec2(bytes, bytes >> 8) & 0x00FF00FFu) * power & 0x00FF00FFu) * 3;
    return tripled.x >> 8 & 0x00030003u | tripled.y & 0x03000300u;
}

// That many quads' digits as fractions of that many bits. Rounding up keeps the digits.
uint fractions_of(const Codes digits, const uint first, const uint count, const uint bits) {
    uint numbers = 0, whole = 1;
    UNROLLED(i, count) {
        numbers = 3 * numbers + digits[first + i];
        whole *= 3;
    }
    return pack_codes(ivec4(CEIL_DIV((uvec4(numbers) >> uvec4(0, 8, 16, 24) & 0xFFu) << bits, whole)));
}
uint long_fractions(const Codes digits) { return fractions_of(digits, 0, 5, 8); }
uint short_fractions(const Codes digits) { return fractions_of(digits, 5, 3, 5); }
#else
// `word` has the long fractions, and `nibbles` is the word that this unit shares.
// Bit 4 of each byte of `top_bits` is the unit's.
Codes ternary_codes(uint word, uint unit, uint nibbles, uint top_bits) {
    const uvec2 apart = uvec2(word, word >> 8) & 0x00FF00FFu;
    uint power = 1, before = 0, fractions = WHERE_SET(15 * LOW_BITS + HIDDEN_ZERO, nibbles >> unit % 2 * 4, top_bits);
    Codes codes;
    // The whole part of a fraction times 3^n is its first n digits, as one number.
    UNROLLED(quad, 5) {
        power *= 3;
        const uint leading = WHERE_SET(0x00FF00FFu + HIDDEN_ZERO, apart.x * power >> 8, apart.y * power);
        codes[quad] = leading - 3 * before;
        before = leading;
    }
    UNROLLED(quad, 3) {
        fractions = (fractions & 31 * LOW_BITS) * 3;
        codes[5 + quad] = fractions >> 5 & 3 * LOW_BITS;
    }
    return codes;
}
#endif
