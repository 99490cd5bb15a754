// What the attention kernels share whose threads set the elements of their matrices.
//
// They fade their outputs at every tile. The compiler would keep a second copy of any sums that pass through a branch.

#include "../include/direct.glsl"

// Without a new name, the compiler keeps the words in the order of their load, and moves them for every product.
#define RENAMED(words) ((words) ^ HIDDEN_ZERO)

// One pair of dimensions of four keys' octets: all the keys' first, and then their second.
uvec4 transposed(const uvec4 octets[4], const uint pair) {
    uvec4 words;
    UNROLLED(i, 4) {
        const f16vec2 one = unpackFloat2x16(octets[i % 2 * 2][pair]), other = unpackFloat2x16(octets[i % 2 * 2 + 1][pair]);
        words[i] = packFloat2x16(f16vec2(one[i / 2], other[i / 2]));
    }
    return words;
}
