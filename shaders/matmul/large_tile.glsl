// What the direct products for a large batch share. x is f16, with whole tiles of tokens.
//
// A workgroup has 128 threads, and a core holds two, so that one multiplies while the other waits at a barrier.
// Only the weights pass through shared memory, a page at a time. A subgroup owns a quarter of the tokens, which it loads
// straight into matrices, for all the tile's rows. The includer declares `tile`, `sums` and TOKEN_BLOCKS.
//
// Code that touches matrices is in macros, since NVIDIA's compiler takes minutes over those that pass through many calls.

INPUT(5, x);
OUTPUT(6, y);

const uint BLOCKS = TILE_ROWS / 16;

#define OWN_TOKEN (first_token + 8 * TOKEN_BLOCKS * gl_SubgroupID)

// Fills four words of `tile`. Each has the same pair of values from each of the unit's four octets.
#define STAGE_UNIT(at, type, packed, decoded) \
    uvec4 halves[4]; \
    UNROLLED(octet, 4) halves[octet] = unit_halves(type, packed, decoded, octet); \
    UNROLLED(pair, 4) tile[(at) + pair] = uvec4(halves[0][pair], halves[1][pair], halves[2][pair], halves[3][pair]);

// The place in y of a thread's first row, for one of its first two tokens.
#define RESULT_AT(matrix, token) \
    ((GROUP.z * p.tokens + OWN_TOKEN + 2 * LANE + (token)) * p.y_stride + p.columns[matrix] + first_row + OWN_LINE)

// Writes f32 from `y_at` on. REPEAT covers the blocks of rows.
#define OWN_RESULT FLOAT(y, y_at + (8 * j + e % 2) * p.y_stride + 16 * i + e / 2 * 8)
#define EACH_RESULT(REPEAT, BODY) \
    REPEAT(i, BLOCKS, if (first_row + 16 * i < p.rows[matrix]) UNROLLED(j, TOKEN_BLOCKS) UNROLLED(e, 4) BODY;)
#define STORE_SUMS(REPEAT) \
    if (ADD) { EACH_RESULT(REPEAT, sums[i][j][e] += OWN_RESULT) } \
    EACH_RESULT(REPEAT, OWN_RESULT = sums[i][j][e])
