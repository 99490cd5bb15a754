// Types whose nibbles each pick one of 16 levels. A table would cost a load for every weight. So word k of the piece
// holds bit k of all 32 nibbles, and each bit of the levels is a logical function of those four words.
// Bit 8 * byte + quad of such a word belongs to that byte of that quad's code word.
//
// Repacking gives each level a new number, its label. A search chose the labels that make those functions shortest.

#define Labels uint[16]

#ifdef REPACKING
void put_level_quad(inout Packed packed, const uint quad, uint nibbles, const Labels labels) {
    uvec2 table = uvec2(0);
    UNROLLED(i, 16) table[i / 8] |= labels[i] << i % 8 * 4;
    const uvec4 numbers = uvec4(nibbles) >> uvec4(0, 8, 16, 24) & 15u;
    const uvec4 labelled = mix(table.xxxx, table.yyyy, greaterThan(numbers, uvec4(7))) >> numbers % 8 * 4 & 15u;
    packed.piece[0] |= (uvec4(pack_codes(ivec4(labelled))) >> uvec4(0, 1, 2, 3) & LOW_BITS) << quad;
}

// From sixteen bytes in Q4_0's order.
void put_level_numbers(inout Packed packed, uint at, const Labels labels) {
    UNROLLED(quad, 8) put_level_quad(packed, quad, source_nibbles(at, quad), labels);
}
#else
#define WHERE_SET(mask, then, otherwise) ((otherwise) ^ ((then) ^ (otherwise)) & (mask))

// Word k has bit k of the levels.
Codes levels_of(Codes words) {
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
