#version 450
// A few tokens of each span through a DeltaNet layer: convolution, gates, the update, and the gated norm.
// The state after each token is stored, so that any of them can be the last.
// A workgroup owns one span's value head. A thread owns four values in every SLICES-th key of its state.
// Tiers: baseline subgroup

#include "../include/common.glsl"
#define SUM_TYPE vec4
#include "../include/workgroup_sum.glsl"
#include "delta.glsl"

layout(constant_id = 10) const uint TOKENS = 1;      // at most 8
layout(constant_id = 11) const bool PADDED = false;  // a span may have fewer tokens
layout(constant_id = 13) const uint STAGED = 1;      // tokens in shared memory at a time: all, or half

INPUT(4, norm);
OUTPUT(5, history);
OUTPUT(6, state);
OUTPUT(7, y);

#include "delta_inputs.glsl"

const uint QUADS = SIZE / 4, SLICES = THREADS / QUADS, OWNED = SIZE / SLICES;

shared float mixed[STAGED * 3 * SIZE];  // q, k and v; then the change takes the place of v. At the end, the results
shared vec4 products[2 * THREADS];
shared vec4 token_factors[STAGED];  // see unit_factors

vec4 owned[OWNED];

// A team sums over one token's q and k.
#if TIER >= TIER_SUBGROUP
#define TEAM gl_SubgroupID
#define TEAM_SIZE SUBGROUP
#define MEMBER gl_SubgroupInvocationID
#define TEAM_SUM subgroupAdd
#else
#define TEAM THREAD
#define TEAM_SIZE 1
#define MEMBER 0
#define TEAM_SUM
#endif
#define MIXED(token, i) mixed[(token) % STAGED * 3 * SIZE + (i)]

// The convolution's inputs are loaded with no branch between them, since each branch would wait for memory.
void stage(const uint first_token, uint count) {
    const uint head = GROUP.x, key_head = key_head_of(head), position = STEP(position);
    UNROLLED(round, CEIL_DIV(3 * SIZE, THREADS)) {
        const uint i = min(round * THREADS + THREAD, 3 * SIZE - 1), part = i / SIZE;
        const uint channel = part * K_CHANNELS + (part == 2 ? head : key_head) * SIZE + i % SIZE;
        const vec4 weights = VEC4(taps, channel);
        float inputs[3 + STAGED];
        UNROLLED(j, 3 + STAGED) {
            const uint age = 3 - first_token - j;
            if (first_token + j >= 3) inputs[j] = PROJECTED(-age, input_column(channel));
            else inputs[j] = mix(0.0, HISTORY(position - age, channel), age <= position);
        }
        if (round * THREADS + THREAD >= 3 * SIZE) continue;
        UNROLLED(each, STAGED) {
            MIXED(each, i) = silu(dot(vec4(inputs[each], inputs[each + 1], inputs[each + 2], inputs[each + 3]), weights));
            const uint token = first_token + each;
            if (token < count && (part == 2 || head == value_head_of(key_head, 0))) {
                HISTORY(position + token, channel) = inputs[each + 3];
            }
        }
    }
    barrier();
    for (uint token = TEAM; token < STAGED; token += THREADS / TEAM_SIZE) {
        vec3 sums = vec3(0);
        for (uint first = 0; first < SIZE; first += TEAM_SIZE) {
            const vec2 qk = vec2(MIXED(token, first + MEMBER), MIXED(token, SIZE + first + MEMBER));
            sums += qk.xyx * qk.xyy;
        }
        sums = unit_factors(TEAM_SUM(sums));
        if (MEMBER == 0) token_factors[token].xyz = sums;
    }
}

// Returns the result before its norm, to the threads that own a value.
float update(const uint token, vec2 gates, bool fresh) {
    const uint slice = THREAD / QUADS;
    vec4 with_q = vec4(0), with_k = vec4(0);
    UNROLLED(i, OWNED) {
        owned[i] = fresh ? vec4(0) : owned[i] * gates.x;
        with_q += owned[i] * MIXED(token, i * SLICES + slice);
        with_k += owned[i] * MIXED(token, SIZE + i * SLICES + slice);
    }
    products[THREAD] = with_q;
    products[THREADS + THREAD] = with_k;
    barrier();

    float result = 0.0;
    if (THREAD < SIZE) {
        const vec3 factors = token_factors[token % STAGED].xyz;
        vec2 sums = vec2(0);
        UNROLLED(i, SLICES) {
            const uint at = i * QUADS + THREAD / 4;
            sums += vec2(products[at][THREAD % 4], products[THREADS + at][THREAD % 4]);
        }
        sums *= factors.xy;
        const float change = gates.y * (MIXED(token, 2 * SIZE + THREAD) - sums.y);
        MIXED(token, 2 * SIZE + THREAD) = change * factors.y;
        result = sums.x + change * factors.z;
    }
    barrier();

    vec4 change;
    UNROLLED(i, 4) change[i] = MIXED(token, 2 * SIZE + THREAD % QUADS * 4 + i);
    UNROLLED(i, OWNED) owned[i] += change * MIXED(token, SIZE + i * SLICES + slice);
    return result;
}

void main() {
    step_span = GROUP.y;
    first_projected = step_span * TOKENS;
    const uint head = GROUP.x, position = STEP(position);
    const uint count = PADDED ? STEP(count) : TOKENS;
#define STATE(position, i) VEC4(state, STATE_START(position, head) / 4 + (i) * THREADS + THREAD)
    UNROLLED(i, OWNED) owned[i] = vec4(0);
    if (count > 0) UNROLLED(i, OWNED) owned[i] = STATE(position, i);
    vec2 gates[TOKENS];
    float results[TOKENS];  // at first, what the normalised result will be multiplied by
    UNROLLED(token, TOKENS) {
        gates[token] = decay_and_beta(token, head);
        results[token] = FLOAT(norm, THREAD % SIZE) * silu(PROJECTED(token, gate_column(head * SIZE + THREAD % SIZE)));
    }
    stage(0, count);

    vec4 squares[CEIL_DIV(TOKENS, 4)];
    UNROLLED(i, squares.length()) squares[i] = vec4(0);
    // NVIDIA's compiler would leave a loop rolled, with the arrays in memory.
#define TAKE(token) \
    if (token < TOKENS && token == STAGED) { \
        barrier(); \
        stage(STAGED, count); \
    } \
    if (token < TOKENS && token < count) { \
        const float result = update(token, gates[token % TOKENS], position + token == 0); \
        UNROLLED(i, OWNED) STATE(position + token + 1, i) = owned[i]; \
        squares[token % TOKENS / 4][token % 4] = result * result; \
        results[token % TOKENS] *= result; \
    }
    TAKE(0) TAKE(1) TAKE(2) TAKE(3) TAKE(4) TAKE(5) TAKE(6) TAKE(7)
    UNROLLED(i, squares.length()) squares[i] = workgroup_sum(squares[i]);
    if (THREAD < SIZE) UNROLLED(token, TOKENS) {
        const float scale = inversesqrt(squares[token / 4][token % 4] / float(SIZE) + p.epsilon);
        mixed[token * SIZE + THREAD] = token < count ? results[token] * scale : 0.0;
    }
    barrier();
    for (uint i = THREAD; i < TOKENS * SIZE / 8; i += THREADS) {
        const uint token = i / (SIZE / 8), octet = i % (SIZE / 8);
        Octet value;
        UNROLLED(j, 8) value[j / 4][j % 4] = mixed[i * 8 + j];
        STORE_OCTET(y, ((first_projected + token) * VALUE_HEADS + head) * SIZE / 8 + octet, HALF_OUTPUT, value)
    }
}
