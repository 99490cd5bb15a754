// The KV cache. A segment of keys, or of values, is an array of tokens. See pages.glsl for whose they are.
// Except in kvarn4, a token holds its heads one after another:
//
//   f32, f16             the values
//   q8_0, q4_0, iq4_nl   the codes of all heads, then each head's f16 scales, one for a block of 32 values
//   q4_1                 as q4_0, with an f16 minimum after each scale
//   q5_0, q5_1           as q4_0 and q4_1, then a word of fifth bits for each block
//
// A token is padded to 16 bytes. An octet is 32, 16, 8 or 4 bytes. Where it is one word, the low nibbles are one code
// word and the high ones the next. Bit 8 * byte + i of the fifth bits belongs to that byte of the block's code word i.

#include "../include/codes.glsl"

layout(constant_id = 5) const uint HEAD_SIZE = 64;
layout(constant_id = 6) const uint KV_HEADS = 1;
layout(constant_id = 7) const uint K_TYPE = 1;
layout(constant_id = 8) const uint V_TYPE = 1;
layout(constant_id = 25) const bool LATENT = false;  // the keys are the values too, in one buffer

const uint OCTETS = HEAD_SIZE / 8;
const uint LOW_NIBBLES = 0x0F0F0F0Fu;

#include "kvarn.glsl"

bool has_minima(const uint type) { return type == TYPE_Q4_1 || type == TYPE_Q5_1; }
bool has_fifth_bits(const uint type) { return type == TYPE_Q5_0 || type == TYPE_Q5_1; }
bool has_scales(const uint type) { return type != TYPE_F32 && type != TYPE_F16 && !is_kvarn(type); }

float zero_code(const uint type) { return type == TYPE_Q4_0 ? 8.0 : type == TYPE_Q5_0 ? 16.0 : 0.0; }
int largest_code(const uint type) { return has_fifth_bits(type) ? 31 : 15; }

// What a code of iq4_nl stands for. The 16 levels are signed bytes, from -127 to 113.
int level_of(uint code) {
    const uint four = code < 8 ? (code < 4 ? 0xBFAD9881u : 0xF6EADDCFu) : (code < 12 ? 0x26190D01u : 0x71594535u);
    return bitfieldExtract(int(four), int(code % 4 * 8), 8);
}

uint levels_of(uint code_word) {
    uint word = 0;
    UNROLLED(i, 4) word |= (uint(level_of(code_word >> 8 * i & 15)) & 0xFFu) << 8 * i;
    return word;
}

// The octets that share a word of scales, and how many such words a head has.
uint scale_octets(const uint type) { return has_minima(type) ? 4 : 8; }
uint scale_words(const uint type) { return has_scales(type) ? CEIL_DIV(OCTETS, scale_octets(type)) : 0; }
uint octet_words(const uint type) { return type == TYPE_F32 ? 8 : type == TYPE_F16 ? 4 : type == TYPE_Q8_0 ? 2 : 1; }

uint token_words(const uint type) {
    const uint head_words = OCTETS * octet_words(type) + scale_words(type) + (has_fifth_bits(type) ? OCTETS / 4 : 0);
    return CEIL_DIV(KV_HEADS * head_words, 4) * 4;
}

// In units of the octet's own size.
uint octet_index(const uint type, uint token, uint head, uint octet) {
    return token * (token_words(type) / octet_words(type)) + head * OCTETS + octet;
}

uint scale_index(const uint type, uint token, uint head, uint octet) {
    const uint code_words = KV_HEADS * OCTETS * octet_words(type);
    return token * token_words(type) + code_words + head * scale_words(type) + octet / scale_octets(type);
}

uint fifth_bits_index(const uint type, uint token, uint head, uint octet) {
    return scale_index(type, token, KV_HEADS, 0) + head * (OCTETS / 4) + octet / 4;
}
