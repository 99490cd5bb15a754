// What the Gated DeltaNet kernels share. For each value head, with a state M of SIZE x SIZE stored as [key][value]:
//
//   change = beta * (v - decay * M k);
//   o = (decay * M q + change * (k . q)) / sqrt(SIZE);
//   M = decay * M + change k^T
//
// Both products use the old M, so they need one reduction between them and not two.
// A slot has VERSIONS states and a history of the convolution's inputs, both rings by position. So going back over
// rejected drafts takes no work. A step's writes never meet its own reads of the history, and neither ring needs
// clearing: position 0 ignores them.

layout(push_constant) uniform Parameters {
    COMMON_PARAMETERS;
    SPAN_PARAMETERS;
    uint stride;    // of `projected`, in floats like the columns
    uvec4 columns;  // the convolution's input, the gate, beta, alpha
    float epsilon;
} p;

layout(constant_id = 5) const uint SIZE = 128;
layout(constant_id = 6) const uint KEY_HEADS = 1;
layout(constant_id = 7) const uint VALUE_HEADS = 1;
layout(constant_id = 8) const uint VERSIONS = 1;
layout(constant_id = 9) const bool HALF_OUTPUT = false;
layout(constant_id = 12) const bool SLOTS = false;  // whether there is more than one

// Qwen3-Next keeps a key head's value heads together, and their betas before their alphas. Qwen 3.5 deals them out.
layout(constant_id = 15) const bool GROUPED = false;
// Early Qwen3-Next files also project each key head's q, k, v and gates together.
layout(constant_id = 16) const bool INTERLEAVED = false;

const uint RATIO = VALUE_HEADS / KEY_HEADS, GROUP_COLUMNS = 2 * (1 + RATIO) * SIZE;
const uint K_CHANNELS = KEY_HEADS * SIZE, V_CHANNELS = 2 * KEY_HEADS * SIZE, CHANNELS = V_CHANNELS + VALUE_HEADS * SIZE;

INPUT(0, step_state);

#include "../include/spans.glsl"

const uint HISTORY_ROWS = 3 + VERSIONS;
uint first_projected = 0;  // the span's first row

uint key_head_of(uint head) { return GROUPED ? head / RATIO : head % KEY_HEADS; }
uint value_head_of(uint key_head, uint i) { return GROUPED ? key_head * RATIO + i : key_head + i * KEY_HEADS; }

// Where a batch is cut into chunks, each span starts one of its own, and this is its number.
uint first_chunk(const uint tokens) { return STEP(first_row) / tokens + step_span - p.first_span; }

// Columns of `projected`.
uint input_column(uint channel) {
    if (!INTERLEAVED) return p.columns.x + channel;
    const uint part = min(channel / K_CHANNELS, 2), own = channel - part * K_CHANNELS, run = part == 2 ? RATIO * SIZE : SIZE;
    return p.columns.x + own / run * GROUP_COLUMNS + part * SIZE + own % run;
}
uint gate_column(uint value) {
    if (!INTERLEAVED) return p.columns.y + value;
    return p.columns.x + value / (RATIO * SIZE) * GROUP_COLUMNS + (2 + RATIO) * SIZE + value % (RATIO * SIZE);
}
uint beta_column(uint head) { return p.columns.z + (GROUPED ? head + head / RATIO * RATIO : head); }
uint alpha_column(uint head) { return GROUPED ? beta_column(head) + RATIO : p.columns.w + head; }

#define SLOT (SLOTS ? STEP(slot) : 0)
#define PROJECTED(token, column) FLOAT(projected, (first_projected + (token)) * p.stride + (column))
#define HISTORY(position, channel) \
    FLOAT(history, (SLOT * HISTORY_ROWS + (position) % HISTORY_ROWS) * CHANNELS + (channel))
#define STATE_START(position, head) (((SLOT * VERSIONS + (position) % VERSIONS) * VALUE_HEADS + (head)) * SIZE * SIZE)
