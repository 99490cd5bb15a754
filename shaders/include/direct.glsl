// Matrices whose elements threads set themselves, so that operands go straight into registers.
//
// Vulkan hides which elements a thread holds. This relies on NVIDIA's layout for 16 x 8 x 16, and the self-check
// catches a driver that has another: thread 4g + t holds four steps of the sum, t's share, of row g of the weights,
// then of row g + 8, and the same four of token g. The order of a sum is free, so t's share is a unit of its own.
// Of the results, it holds row g for tokens 2t and 2t + 1, and then row g + 8 for the same.

#define Weights coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA>
#define Tokens coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB>
#define Results coopmat<float, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator>

#define OWN_LINE (gl_SubgroupInvocationID / 4)
#define LANE (gl_SubgroupInvocationID % 4)
#define OWN_UNIT(first) ((first) + LANE)
#define ELEMENTS(results) vec4(results[0], results[1], results[2], results[3])
#define SET_PAIR(target, pair, word) UNROLLED(i, 2) target[2 * (pair) + i] = unpackFloat2x16(word)[i]

// Each takes one quad of the thread's octets.
Weights weights_of(uvec4 upper, uvec4 lower, const uint quad) {
    Weights weights;
    UNROLLED(pair, 4) SET_PAIR(weights, pair, (pair < 2 ? upper : lower)[2 * quad + pair % 2]);
    return weights;
}

Tokens tokens_of(uvec4 octet, const uint quad) {
    Tokens tokens;
    UNROLLED(pair, 2) SET_PAIR(tokens, pair, octet[2 * quad + pair]);
    return tokens;
}

// From a thread's results for one row and two tokens, a word with two neighbouring rows of one token, as halves.
// A thread on an even line gets the first token, and starts at its own row. The next line's gets the second.
uint rows_in_a_word(vec2 values) {
    const bool odd = OWN_LINE % 2 == 1;
    const float other = subgroupShuffleXor(odd ? values.x : values.y, 4);
    return packHalf2x16(clamp(odd ? vec2(other, values.y) : vec2(values.x, other), -LARGEST_HALF, LARGEST_HALF));
}
