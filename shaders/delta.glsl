// What the Gated DeltaNet kernels share. For each value head, with a state M of SIZE x SIZE stored as [key][value]:
//
//   change = beta * (v - decay * M k);   o = (decay * M q + change * (k . q)) / sqrt(SIZE);   M = decay * M + change k^T
//
// Both products use the old M, so they need one reduction between them and not two.
// The convolution's history is a ring of four inputs, indexed by position. A step's write never meets its own reads,
// and neither ring nor state needs clearing: position 0 ignores them.

layout(push_constant) uniform Parameters {
    COMMON_PARAMETERS;
    uint stride;    // of `projected`, in floats like the columns
    uvec4 columns;  // the convolution's input, the gate, beta, alpha
    float epsilon;
} p;

layout(constant_id = 5) const uint SIZE = 128;
layout(constant_id = 6) const uint KEY_HEADS = 1;
layout(constant_id = 7) const uint VALUE_HEADS = 1;

const uint K_CHANNELS = KEY_HEADS * SIZE, V_CHANNELS = 2 * KEY_HEADS * SIZE, CHANNELS = V_CHANNELS + VALUE_HEADS * SIZE;

INPUT(0, step_state);

#define PROJECTED(token, column) FLOAT(projected, (token) * p.stride + (column))
#define HISTORY(position, channel) FLOAT(history, (position) % 4 * CHANNELS + (channel))
