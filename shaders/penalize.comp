#version 450
// Applies the repeat, presence and frequency penalties to the logits in place, and rules out banned tokens.
// A thread owns one place in the window of recent tokens, and acts if that is its token's latest place.
// Tiers: baseline

#include "common.glsl"

layout(push_constant) uniform Parameters { COMMON_PARAMETERS; } p;

OUTPUT(0, logits);
INPUT(1, step_state);

#define SETTING(field) uintBitsToFloat(STEP(field))

void main() {
    const uint end = STEP(position) + STEP(count), window = min(STEP(penalty_window), end), index = GROUP.x * THREADS + THREAD;
    if (index < STEP(banned_count)) FLOAT(logits, UINT(step_state, STEP_banned + index)) = -1e30;
    if (index >= window) return;

    const uint token = STEP_TOKEN(end - 1 - index);
    for (uint i = 0; i < STEP(banned_count); ++i) {
        if (UINT(step_state, STEP_banned + i) == token) return;
    }
    uint occurrences = 0;
    for (uint age = 0; age < window; ++age) {
        if (STEP_TOKEN(end - 1 - age) != token) continue;
        if (age < index) return;
        ++occurrences;
    }
    const float logit = FLOAT(logits, token), repeat = SETTING(repeat_penalty);
    FLOAT(logits, token) = (logit > 0.0 ? logit / repeat : logit * repeat) - float(occurrences) * SETTING(frequency_penalty) - SETTING(presence_penalty);
}
