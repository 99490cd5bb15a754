// The delta rule for CHUNK tokens at a time, as products on matrix cores. Let G[t] be a chunk's decay up to token t, and
// R[t][j] that from token j to t. With M from before the chunk, the tokens' changes and results, and the next M, are:
//
//   change[t] = U[t] + M W[t]
//   o[t] = M G[t] q[t] + sum over j <= t of R[t][j] (k[j] . q[t]) change[j]
//   M = G[last] M + sum over j of change[j] (R[last][j] k[j])^T
//
// U and W solve x[t] = beta[t] (b[t] - sum over j < t of R[t][j] (k[j] . k[t]) x[j]), for b = v and for b = -G k.
// They don't depend on M, so delta_chunks.comp finds them for all chunks at once. The state itself stays in f32.
//
// A chunk's record for a value head has three planes of f16, each [octet of tokens][key]: W, G q and R[last] k.
// Then come the factors of the changes in o, as [t][j], and G[last]. U waits where the results will go.

const uint CHUNK = MATRIX_M, CHUNK_OCTETS = CHUNK / 8;
const uint W_PLANE = 0, Q_PLANE = 1, K_PLANE = 2, KEY_WORDS = 3 * CHUNK_OCTETS;
const uint FACTORS_AT = KEY_WORDS * SIZE, DECAY_AT = FACTORS_AT + CHUNK * CHUNK_OCTETS, RECORD = DECAY_AT + 8;

#define RECORD_OF(chunk, head) (((chunk) * VALUE_HEADS + (head)) * RECORD)
#define RESULTS_OF(chunk, head) (((chunk) * CHUNK * VALUE_HEADS + (head)) * SIZE)
