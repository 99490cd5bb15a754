#version 450
// All of a layer's latent attention in one dispatch, for one token of each span and a short f16 cache.
// See attention_short.comp, which does the same for other heads, and latents.glsl.
//
// A workgroup owns one head of one token. First each team of 8 threads scores a key at a time. Then a thread owns one
// octet of the result, for every LANES-th key.
// Tiers: subgroup

#include "../include/common.glsl"
#include "../include/workgroup_sum.glsl"
#include "latents.glsl"

layout(constant_id = 9) const uint GROUP_HEADS = 1;
layout(constant_id = 13) const uint MOST_KEYS = 256;
layout(constant_id = 19) const bool HALF_OUTPUT = false;

OUTPUT(6, y);  // of which each head's rotary part is left out
OUTPUT(7, keys);

#include "../cache/pages.glsl"
#include "rope.glsl"

const uint TEAMS = THREADS / 8, ROUNDS = OCTETS / 8, LANES = THREADS / LATENT_OCTETS;
const uint BATCH = 4;  // keys whose values a thread has in flight together
const float NO_REFERENCE = -1e30, MASKED = -1e38;

shared vec4 query[2][OCTETS];
shared uvec4 fresh[OCTETS];
shared uvec2 scored[MOST_KEYS];  // each key's score, and its place
shared vec4 partial_values[2][THREADS];
shared vec2 partial_sums[LANES];

uint position, place;
uvec4 loaded[ROUNDS];

void load(uint key) {
    if (key >= position) return;
    place = place_in_segment(key);
    UNROLLED(i, ROUNDS) loaded[i] = UVEC4(keys, place * OCTETS + 8 * i + THREAD % 8);
}

// The first threads take the query, and as many more the step's key.
void prepare(bool live) {
    const uint octet = THREAD % OCTETS;
    const bool is_query = THREAD < OCTETS, is_key = THREAD / OCTETS == 1, is_normed = is_key && octet >= ROTARY;
    Octet value = is_query ? query_octet(GROUP.x, octet) : is_key ? key_octet(octet) : ZERO_OCTET;
    const Octet weight = is_normed ? OCTET(key_norm, octet - ROTARY) : ZERO_OCTET;
    if (THREAD < 2 * OCTETS && is_turned(octet)) value = turned(value, value, position, octet);
    const float squares = workgroup_sum(is_normed ? squares_of(value) : 0.0);
    if (is_normed) value = matrixCompMult(value, weight) * inversesqrt(squares / float(8 * LATENT_OCTETS) + p.epsilon);
    if (is_query) UNROLLED(i, 2) query[i][octet] = value[i] * query_scale(position);
    if (is_key) fresh[octet] = to_halves(value);
    if (is_key && live && GROUP.x == 0) UVEC4(keys, place_in_segment(position) * OCTETS + octet) = to_halves(value);
}

void score(uint key) {
    vec4 products = vec4(0);
    UNROLLED(i, ROUNDS) {
        const uint octet = 8 * i + THREAD % 8;
        const Octet own = from_halves(key < position ? loaded[i] : fresh[octet]);
        products += own[0] * query[0][octet] + own[1] * query[1][octet];
    }
    float total = sum_of(products);
    UNROLLED(i, 3) total += subgroupShuffleXor(total, 1u << i);
    if (THREAD % 8 == 0 && key <= position) scored[key] = uvec2(floatBitsToUint(total), place);
}

void add_values(uint lane, uint octet) {
    vec2 sums = vec2(NO_REFERENCE, 0);
    Octet weighted = ZERO_OCTET;
    [[dont_unroll]] for (uint first = lane; first <= position; first += BATCH * LANES) {
        vec4 scores;
        uvec4 values[BATCH];
        UNROLLED(i, BATCH) {
            const uint key = first + i * LANES;
            const uvec2 entry = scored[min(key, position)];
            scores[i] = key <= position ? uintBitsToFloat(entry.x) : MASKED;
            values[i] = key < position ? UVEC4(keys, entry.y * OCTETS + octet) : fresh[octet];
        }
        const float peak = max(sums.x, max_of(scores)), fade = exp2(sums.x - peak);
        const vec4 weights = exp2(scores - peak);
        sums = vec2(peak, sums.y * fade + sum_of(weights));
        weighted *= fade;
        UNROLLED(i, BATCH) weighted += from_halves(values[i]) * weights[i];
    }
    UNROLLED(i, 2) partial_values[i][THREAD] = weighted[i];
    if (octet == ROTARY) partial_sums[lane] = sums;
}

Octet merged() {
    float peak = NO_REFERENCE, total = 0.0;
    UNROLLED(lane, LANES) peak = max(peak, partial_sums[lane].x);
    Octet value = ZERO_OCTET;
    ROUNDS_OF(lane, LANES,
        const float fade = exp2(partial_sums[lane].x - peak);
        total += partial_sums[lane].y * fade;
        UNROLLED(i, 2) value[i] += partial_values[i][lane * LATENT_OCTETS + THREAD] * fade)
    return value / total;
}

void main() {
    step_span = GROUP.y;
    const bool live = STEP(count) > 0;
    position = live ? STEP(position) : 0;
    load(THREAD / 8);
    prepare(live);
    barrier();
    [[dont_unroll]] for (uint first = 0; first <= position; first += TEAMS) {
        score(first + THREAD / 8);
        load(first + TEAMS + THREAD / 8);
    }
    barrier();
    if (THREAD < LANES * LATENT_OCTETS) add_values(THREAD / LATENT_OCTETS, ROTARY + THREAD % LATENT_OCTETS);
    barrier();
    if (THREAD >= LATENT_OCTETS) return;
    const Octet value = live ? merged() : ZERO_OCTET;
    STORE_OCTET(y, (GROUP.y * GROUP_HEADS + GROUP.x) * OCTETS + ROTARY + THREAD, HALF_OUTPUT, value)
}
