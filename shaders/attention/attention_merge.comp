#version 450
// Merges the splits' partial results into [token][head][HEAD_SIZE], undoes the values' rotation and applies the gate.
// Eight neighbouring threads own 64 columns of one head, and TEAMS such teams share out its splits.
// Rows that only pad the batch become zeros.
// Tiers: baseline subgroup

#include "../include/common.glsl"
#include "../include/hadamard.glsl"

layout(push_constant) uniform Parameters {
    COMMON_PARAMETERS;
    SPAN_PARAMETERS;
    uint tokens, query_rows, tile_rows, split_rows, splits;
    uint gate_stride, gate_column;  // in octets; a head's gate follows its query
} p;

layout(constant_id = 5) const uint HEAD_SIZE = 64;
layout(constant_id = 6) const uint KV_HEADS = 1;
layout(constant_id = 7) const uint GROUP_HEADS = 1;
layout(constant_id = 8) const uint TEAMS = 1;
layout(constant_id = 9) const uint V_ROTATION = 0;
layout(constant_id = 10) const bool GATE = false;
layout(constant_id = 11) const bool HALF_OUTPUT = false;
layout(constant_id = 12) const bool SINKS = false;  // a score for each head, in base 2, that has no value
layout(constant_id = 13) const uint PADDING = 0;   // octets at the end of each head, which are left out

INPUT(0, partial_values);
INPUT(1, partial_sums);
INPUT(2, projected);
INPUT(3, step_state);
OUTPUT(4, y);
INPUT(5, sinks);

#include "../include/spans.glsl"

const uint OCTETS = HEAD_SIZE / 8, PIECES = CEIL_DIV(OCTETS, 8), HEADS = KV_HEADS * GROUP_HEADS;
const uint BATCH = 4;  // splits whose loads are in flight together

shared vec2 exchanged_sums[THREADS];

vec2 sums = vec2(-1e30, 0);
Octet merged = ZERO_OCTET;

void merge(vec2 other_sums, Octet other) {
    if (other_sums.y == 0.0) return;
    const float reference = max(sums.x, other_sums.x);
    const vec2 fades = exp2(vec2(sums.x, other_sums.x) - reference);
    merged = merged * fades.x + other * fades.y;
    sums = vec2(reference, dot(fades, vec2(sums.y, other_sums.y)));
}

void main() {
    const uint team = THREAD / 8 % TEAMS, item = (GROUP.x * THREADS + THREAD) / (8 * TEAMS);
    const uint octet = item % PIECES * 8 + THREAD % 8, head = item / PIECES % HEADS, token = item / (PIECES * HEADS);
    const uint own_token = enter_row(min(token, p.tokens - 1));
    const bool exists = token < p.tokens && octet < OCTETS && own_token != OTHER_GROUP;
    const bool live = exists && (p.tokens == 1 || own_token < STEP(count));
    const uint row =
        query_row(own_token, head / GROUP_HEADS, KV_HEADS, GROUP_HEADS, p.query_rows, p.tile_rows) + head % GROUP_HEADS;
    const Octet gate =
        GATE && live ? OCTET(projected, token * p.gate_stride + p.gate_column + head * 2 * OCTETS + octet) : ZERO_OCTET;

    for (uint first = team; live && first < p.splits; first += BATCH * TEAMS) {
        vec2 batch_sums[BATCH];
        Octet batch[BATCH];
        UNROLLED(i, BATCH) {
            const uint split = first + i * TEAMS, at = split * p.split_rows + row;
            batch_sums[i] = split < p.splits ? VEC2(partial_sums, at) : vec2(0);
            // For one token it is quicker to load an empty split's values than to wait and see.
            batch[i] = (TEAMS > 1 ? split < p.splits : batch_sums[i].y != 0.0) ? OCTET(partial_values, at * OCTETS + octet)
                                                                               : ZERO_OCTET;
        }
        UNROLLED(i, BATCH) merge(batch_sums[i], batch[i]);
    }
    [[unroll]] for (uint apart = TEAMS / 2; apart > 0; apart /= 2) {
        if (apart >= p.splits) continue;
#if TIER >= TIER_SUBGROUP
        if (8 * apart < SUBGROUP) {
            merge(subgroupShuffleXor(sums, 8 * apart), partners(merged, 8 * apart));
            continue;
        }
#endif
        if (team >= apart && team < 2 * apart) {
            exchanged[THREAD] = merged;
            exchanged_sums[THREAD] = sums;
        }
        barrier();
        if (team < apart) merge(exchanged_sums[THREAD + 8 * apart], exchanged[THREAD + 8 * apart]);
    }

    if (SINKS) merge(vec2(FLOAT(sinks, head), 1), ZERO_OCTET);
    Octet value = hadamard(live ? merged / sums.y : ZERO_OCTET, V_ROTATION, V_ROTATION);
    if (GATE) UNROLLED(i, 2) value[i] *= SIGMOID(gate[i]);
    if (PADDING > 0 && octet >= OCTETS - PADDING) return;
    if (exists && team == 0) { STORE_OCTET(y, (token * HEADS + head) * (OCTETS - PADDING) + octet, HALF_OUTPUT, value) }
}
