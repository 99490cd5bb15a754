#version 450
// The delta rule over each span of a batch, a token after another, with the state in registers throughout.
// Each value of a head evolves alone, so LANES threads own COLUMNS of them and share out their keys.
// Tokens pass through shared memory in tiles, and the next tile is loaded while this one is scanned.
// Tiers: baseline subgroup

#include "../include/common.glsl"
#include "delta.glsl"

layout(constant_id = 10) const uint LANES = 1;
layout(constant_id = 11) const uint TILE = 8;
layout(constant_id = 13) const uint COLUMNS = 1;
layout(constant_id = 14) const uint AT_ONCE = 1;  // tokens that are unrolled, so that their loads overlap; divides TILE
layout(constant_id = 17) const uint APART = 1;    // neighbours that read the same keys, which costs less than different ones

INPUT(1, mixed);
INPUT(2, gates);
OUTPUT(3, state);
OUTPUT(4, results);  // [token][value head][SIZE]

const uint QUADS = SIZE / 4, OWNED = QUADS / LANES, VALUES = THREADS / LANES * COLUMNS;
const uint RECORD = 2 * QUADS + VALUES / 4 + 1;  // a token's q, k, this workgroup's v, and the gates
const uint ROUNDS = CEIL_DIV(TILE * RECORD, THREADS);

shared vec4 tile[ROUNDS * THREADS];

vec4 carried[ROUNDS], owned[COLUMNS][OWNED];

#define LANE (THREAD / APART % LANES)
#define FIRST_COLUMN ((THREAD / (APART * LANES) * APART + THREAD % APART) * COLUMNS)

void load(uint first_token, uint count) {
    const uint head = GROUP.y;
    UNROLLED(round, ROUNDS) {
        const uint item = round * THREADS + THREAD, token = first_projected + min(first_token + item / RECORD, count - 1);
        const uint i = item % RECORD;
        const uint channel = i < 2 * QUADS ? i / QUADS * K_CHANNELS + key_head_of(head) * SIZE + i % QUADS * 4
                                           : V_CHANNELS + head * SIZE + GROUP.x * VALUES + (i - 2 * QUADS) * 4;
        carried[round] =
            i == RECORD - 1 ? VEC4(gates, token * VALUE_HEADS + head) : VEC4(mixed, (token * CHANNELS + channel) / 4);
    }
}

// A token past the span's end leaves the state as it is.
void scan(uint t, uint token, uint count) {
    const vec4 gate = token < count ? tile[t * RECORD + RECORD - 1] : vec4(1, 0, 0, 0);
    vec4 q[OWNED], k[OWNED];
    UNROLLED(i, OWNED) {
        q[i] = tile[t * RECORD + i * LANES + LANE];
        k[i] = tile[t * RECORD + QUADS + i * LANES + LANE];
    }
    UNROLLED(c, COLUMNS) {
        const uint own = FIRST_COLUMN + c;
        vec2 with_q = vec2(0), with_k = vec2(0);
        UNROLLED(i, OWNED) {
            with_k = fma(owned[c][i].xy, k[i].xy, fma(owned[c][i].zw, k[i].zw, with_k));
            with_q = fma(owned[c][i].xy, q[i].xy, fma(owned[c][i].zw, q[i].zw, with_q));
        }
        vec2 sums = vec2(with_q.x + with_q.y, with_k.x + with_k.y);
#if TIER >= TIER_SUBGROUP
        [[unroll]] for (uint apart = 1; apart < LANES; apart *= 2) sums += subgroupShuffleXor(sums, apart * APART);
#endif
        const float change = gate.y * (tile[t * RECORD + 2 * QUADS + own / 4][own % 4] - gate.x * sums.y);
        UNROLLED(i, OWNED) owned[c][i] = fma(k[i], vec4(change), owned[c][i] * gate.x);
        if (LANE == 0 && token < count) {
            FLOAT(results, ((first_projected + token) * VALUE_HEADS + GROUP.y) * SIZE + GROUP.x * VALUES + own) =
                gate.x * sums.x + change * gate.z;
        }
    }
}

void main() {
    step_span = p.first_span + GROUP.z;
    first_projected = STEP(first_row);
    const uint count = STEP(count);
    if (count == 0) return;
    const uint before = STATE_START(STEP(position), GROUP.y), after = STATE_START(STEP(position) + count, GROUP.y);
#define EACH_OWNED UNROLLED(c, COLUMNS) UNROLLED(i, OWNED) UNROLLED(j, 4)
#define STATE(start) FLOAT(state, start + ((i * LANES + LANE) * 4 + j) * SIZE + GROUP.x * VALUES + FIRST_COLUMN + c)
    load(0, count);
    EACH_OWNED owned[c][i][j] = STEP(position) == 0 ? 0.0 : STATE(before);

    for (uint first_token = 0; first_token < count; first_token += TILE) {
        barrier();
        UNROLLED(round, ROUNDS) tile[round * THREADS + THREAD] = carried[round];
        barrier();
        load(first_token + TILE, count);
        for (uint t = 0; t < min(TILE, count - first_token); t += AT_ONCE) {
            UNROLLED(i, AT_ONCE) scan(t + i, first_token + t + i, count);
        }
    }
    EACH_OWNED STATE(after) = owned[c][i][j];
}
