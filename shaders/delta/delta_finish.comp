#version 450
// The gated norm of a DeltaNet batch, and the convolution's history for the next step.
// A thread owns one octet; a workgroup, whole heads of one token. Rows that only pad the batch become zeros.
// Tiers: baseline

#include "../include/common.glsl"
#include "delta.glsl"

layout(constant_id = 10) const uint CHUNK = 0;  // tokens, where the results lie in chunks

INPUT(1, projected);
INPUT(2, results);
INPUT(3, norm);
OUTPUT(4, history);
OUTPUT(5, y);

const uint OCTETS = SIZE / 8, ROW_OCTETS = VALUE_HEADS * OCTETS;

shared float squares[THREADS];

void main() {
    const uint octet = GROUP.x * THREADS + THREAD, row = GROUP.y, token = enter_row(row), count = STEP(count);
    if (token == OTHER_GROUP) return;
    first_projected = row - token;
    const bool live = token < count && octet < ROW_OCTETS;
    const uint result_row = CHUNK > 0 ? first_chunk(max(CHUNK, 1)) * CHUNK + token : row;
    Octet value = live ? OCTET(results, result_row * ROW_OCTETS + octet) : ZERO_OCTET;
    squares[THREAD] = squares_of(value);
    barrier();
    if (live) {
        float total = 0.0;
        UNROLLED(i, OCTETS) total += squares[THREAD / OCTETS * OCTETS + i];
        const Octet gate = OCTET(projected, (row * p.stride + gate_column(8 * octet)) / 8);
        const Octet weight = OCTET(norm, octet % OCTETS);
        UNROLLED(i, 2) value[i] *= inversesqrt(total / float(SIZE) + p.epsilon) * weight[i] * silu(gate[i]);
        for (uint channel = octet; token + 3 >= count && channel < CHANNELS; channel += ROW_OCTETS) {
            HISTORY(STEP(position) + token, channel) = PROJECTED(token, input_column(channel));
        }
    }
    if (octet < ROW_OCTETS) { STORE_OCTET(y, row * ROW_OCTETS + octet, HALF_OUTPUT, value) }
}
