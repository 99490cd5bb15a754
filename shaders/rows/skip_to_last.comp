#version 450
// Moves a lone span's header on to its last token, so that later dispatches see a step of one. The span ends where it did.
// Tiers: baseline

#include "../include/common.glsl"

layout(push_constant) uniform Parameters { COMMON_PARAMETERS; } p;

OUTPUT(0, step_state);

void main() {
    if (THREAD > 0) return;
    STEP(position) += STEP(count) - 1;
    STEP(count) = 1;
}
