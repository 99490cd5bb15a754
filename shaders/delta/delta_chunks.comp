#version 450
// The part of a DeltaNet batch that doesn't depend on the state, for delta_chunk_scan.comp. See chunks.glsl.
// A workgroup owns one chunk's key head and as many value heads as use it; a thread, one channel of each.
// Tiers: coopmat

#include "../include/common.glsl"
#include "../include/coopmat.glsl"
#include "delta.glsl"
#include "chunks.glsl"

INPUT(4, history);
OUTPUT(5, records);
OUTPUT(6, results);

#include "delta_inputs.glsl"

const uint VECTORS = 2 * CHUNK, SHARERS = SIZE / VECTORS, OCTETS = SIZE / 8, QUADS = CHUNK / 4;
const uint RAW_STRIDE = SIZE / 4 + 1, STRIDE = OCTETS + 1;
const float LARGEST_VALUE = LARGEST_HALF / 4.0;  // leaves room in f16 for the changes and the state

shared vec4 raw[VECTORS * RAW_STRIDE];  // each token's q, then each one's k
shared uvec4 units[VECTORS * STRIDE];   // the same in f16, of length 1
shared float inverse_lengths[VECTORS];
shared vec4 overlaps[VECTORS * QUADS];  // the dot products of those with each k
shared vec4 gates[RATIO][CHUNK];        // decay, beta, G and R[last]
shared vec4 couplings[RATIO][CHUNK][QUADS];

uint first_token, count;
float q[CHUNK], k[CHUNK], v[CHUNK];
vec2 solved[CHUNK];  // U and W
Octet planes[3];

#define EACH_GATE(item) for (uint item = THREAD; item < RATIO * CHUNK; item += THREADS)

// Tokens past the span's end take its last input.
void convolve(uint channel, out float values[CHUNK]) {
    float inputs[CHUNK + 3];
    UNROLLED(i, CHUNK) inputs[3 + i] = PROJECTED(min(first_token + i, count - 1), input_column(channel));
    UNROLLED(i, 3) inputs[i] = input_before(first_token, 3 - i, channel);
    const vec4 weights = VEC4(taps, channel);
    UNROLLED(t, CHUNK) values[t] = silu(dot(vec4(inputs[t], inputs[t + 1], inputs[t + 2], inputs[t + 3]), weights));
}

void normalise() {
    const uint vector = THREAD / SHARERS;
    Octet own[OCTETS / SHARERS];
    float squares = 0.0;
    UNROLLED(i, own.length()) {
        const uint at = vector * RAW_STRIDE + 2 * (i * SHARERS + THREAD % SHARERS);
        squares += squares_of(own[i] = Octet(raw[at], raw[at + 1]));
    }
    [[unroll]] for (uint apart = 1; apart < SHARERS; apart *= 2) squares += subgroupShuffleXor(squares, apart);
    const float factor = 1.0 / max(sqrt(squares), p.epsilon);
    UNROLLED(i, own.length()) units[vector * STRIDE + i * SHARERS + THREAD % SHARERS] = to_halves(own[i] * factor);
    if (THREAD % SHARERS == 0) inverse_lengths[vector] = factor;
}

void find_overlaps(uint first_vector) {
    Sums sums = ZERO_SUMS;
    UNROLLED(i, SIZE / MATRIX_K) {
        Left vectors;
        Right keys;
        coopMatLoad(vectors, units, first_vector * STRIDE + i * MATRIX_K / 8, STRIDE, BY_ROW);
        coopMatLoad(keys, units, CHUNK * STRIDE + i * MATRIX_K / 8, STRIDE, BY_COLUMN);
        sums = coopMatMulAdd(vectors, keys, sums);
    }
    coopMatStore(sums, overlaps, first_vector * QUADS, QUADS, BY_ROW);
}

// Each R is a product of decays. A quotient of two G's would be lost where the gates close.
void couple(uint i, uint t, uint record) {
    vec4 decays[QUADS];
    vec2 running = vec2(1);
    UNROLLED(back, CHUNK) {
        const uint j = CHUNK - 1 - back;
        decays[j / 4][j % 4] = j <= t ? running.x : 0.0;
        running *= j <= t ? vec2(gates[i][j].x, 1) : vec2(1, gates[i][j].x);
    }
    gates[i][t].z = running.x;
    gates[i][t].w = running.y;
    if (t == CHUNK - 1) VEC4(records, record + DECAY_AT) = vec4(running.x);
    UNROLLED(quad, QUADS) {
        couplings[i][t][quad] = gates[i][t].y * decays[quad] * overlaps[(CHUNK + t) * QUADS + quad];
        UVEC2(records, 2 * (record + FACTORS_AT) + t * QUADS + quad) = to_halves(decays[quad] * overlaps[t * QUADS + quad]);
    }
}

// For token t of the key head's value head i. The tokens must come in order.
void solve(uint i, uint chunk, const uint t) {
    const uint head = value_head_of(GROUP.x, i);
    const vec4 gate = gates[i][t];
    solved[t] = gate.y * vec2(clamp(v[t], -LARGEST_VALUE, LARGEST_VALUE), -gate.z * k[t]);
    UNROLLED(j, CHUNK) if (j < t) solved[t] -= couplings[i][t][j / 4][j % 4] * solved[j];
    FLOAT(results, RESULTS_OF(chunk, head) + t * VALUE_HEADS * SIZE + THREAD) = solved[t].x;
    planes[W_PLANE][t / 4 % 2][t % 4] = solved[t].y;
    planes[Q_PLANE][t / 4 % 2][t % 4] = gate.z * q[t];
    planes[K_PLANE][t / 4 % 2][t % 4] = gate.w * k[t];
    if (t % 8 == 7) UNROLLED(plane, 3) {
        UVEC4(records, RECORD_OF(chunk, head) + (plane * CHUNK_OCTETS + t / 8) * SIZE + THREAD) = to_halves(planes[plane]);
    }
}

void main() {
    step_span = p.first_span + GROUP.z;
    first_projected = STEP(first_row);
    first_token = GROUP.y * CHUNK;
    count = STEP(count);
    if (first_token >= count) return;
    const uint key_head = GROUP.x, chunk = first_chunk(CHUNK) + GROUP.y;

    convolve(key_head * SIZE + THREAD, q);
    convolve(K_CHANNELS + key_head * SIZE + THREAD, k);
    UNROLLED(t, CHUNK) {
        raw[t * RAW_STRIDE + THREAD / 4][THREAD % 4] = q[t];
        raw[(CHUNK + t) * RAW_STRIDE + THREAD / 4][THREAD % 4] = k[t];
    }
    // A token past the span's end leaves the state as it is.
    EACH_GATE(item) {
        const uint token = first_token + item % CHUNK, head = value_head_of(key_head, item / CHUNK);
        gates[item / CHUNK][item % CHUNK] = vec4(token < count ? decay_and_beta(token, head) : vec2(1, 0), 0, 0);
    }
    barrier();
    normalise();
    barrier();
    for (uint side = gl_SubgroupID; side < 2; side += THREADS / SUBGROUP) find_overlaps(side * CHUNK);
    barrier();
    EACH_GATE(item) couple(item / CHUNK, item % CHUNK, RECORD_OF(chunk, value_head_of(key_head, item / CHUNK)));
    UNROLLED(t, CHUNK) {
        q[t] *= inverse_lengths[t];
        k[t] *= inverse_lengths[CHUNK + t];
    }
    barrier();
    [[dont_unroll]] for (uint i = 0; i < RATIO; ++i) {
        convolve(V_CHANNELS + value_head_of(key_head, i) * SIZE + THREAD, v);
        REPEAT_16(t, CHUNK, solve(i, chunk, t);)
    }
}
