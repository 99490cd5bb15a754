// Types whose nibbles each pick one of 16 levels. A table would cost a load for every weight. So word k of the piece
// holds bit k of all 32 nibbles, and each bit of the levels is a logical function of those four words.
// Bit 8 * byte + quad of such a word belongs to that byte of that quad's code word.

#ifdef REPACKING
void put_level_quad(inout Packed packed, const uint quad, uint nibbles) {
    packed.piece[0] |= (uvec4(in_code_order(nibbles)) >> uvec4(0, 1, 2, 3) & LOW_BITS) << quad;
}

// From sixteen bytes in Q4_0's order.
void put_level_numbers(inout Packed packed, uint at) {
    UNROLLED(quad, 8) put_level_quad(packed, quad, source_nibbles(at, quad));
}
#else
#define Levels int[16]
#define WHERE_SET(mask, then, otherwise) ((otherwise) ^ ((then) ^ (otherwise)) & (mask))

// The levels are constants, so few of a bit's fifteen selections remain.
uint level_bits(const uvec4 number, const Levels levels, const int bit) {
#define FOUR_FROM(i) uvec4(bitfieldExtract(ivec4(levels[i], levels[i + 1], levels[i + 2], levels[i + 3]), bit, 1))
    const uvec4 of_four = WHERE_SET(number.w, WHERE_SET(number.z, FOUR_FROM(12), FOUR_FROM(8)),
                                    WHERE_SET(number.z, FOUR_FROM(4), FOUR_FROM(0)));
    const uvec2 of_two = WHERE_SET(number.y, of_four.zw, of_four.xy);
    return WHERE_SET(number.x, of_two.y, of_two.x);
}

Codes levels_of(const Packed packed, const Levels levels) {
    Codes words;
    UNROLLED(bit, 8) words[bit] = level_bits(packed.piece[0], levels, int(bit));
    // Each byte of the eight words is a square of 8 x 8 bits. Transposing those gives the code words.
    UNROLLED(stage, 3) UNROLLED(pair, 4) {
        const uint apart = 1u << stage, first = pair + (pair & -apart), low = words[first], high = words[first + apart];
        const uint kept = uvec3(0x55, 0x33, 0x0F)[stage] * LOW_BITS + HIDDEN_ZERO;
        words[first] = WHERE_SET(kept, low, high << apart);
        words[first + apart] = WHERE_SET(kept, low >> apart, high);
    }
    return words;
}
#endif
