// The kvarn4 cache. Tokens form tiles of 128. The first tile, and the newest 128 to 255 tokens, are exact: they lie in
// an f16 segment of their own, the first tile and then a ring by position. Every other tile has a record for each head:
//
//   codes      [token][octet]   one word, as in q4_0
//   by token   [span][token]    keys: an f16 factor               values: an f16 step and minimum
//   by channel [channel]        keys: f16 steps, then f16 minima  values: f16 factors
//
// A span is 128 channels, or a whole smaller head. A value is (code * step + minimum) * factor.

const uint KVARN_KEYS = 256, KVARN_VALUES = 257;
const uint RECORD_TOKENS = 128, SPAN = LESSER(HEAD_SIZE, 128), SPANS = HEAD_SIZE / SPAN;
const uint BY_TOKEN = RECORD_TOKENS * OCTETS;

bool is_kvarn(const uint type) { return type >= KVARN_KEYS; }

// The token at `position` reads the keys below this from records. It doesn't depend on how tokens are batched.
uint records_end(uint position) { return max((position + 1) / RECORD_TOKENS, 2) * RECORD_TOKENS - RECORD_TOKENS; }

uint exact_place(uint key, const uint ring) { return key < RECORD_TOKENS ? key : RECORD_TOKENS + key % max(ring, 1); }

// All in words.
uint by_channel(const uint type) { return BY_TOKEN + SPANS * RECORD_TOKENS / (type == KVARN_KEYS ? 2 : 1); }
uint record_words(const uint type) { return by_channel(type) + HEAD_SIZE / (type == KVARN_KEYS ? 1 : 2); }
uint record_start(const uint type, uint token, uint head) {
    return (token / RECORD_TOKENS * KV_HEADS + head) * record_words(type);
}
