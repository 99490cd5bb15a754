// What every kernel shares. The build defines TIER, the STEP_* fields and the TYPE_* ids.
//
// Python reads a kernel's interface back from its SPIR-V by name: buffers from INPUT and OUTPUT, push constants from
// the block `p`, specialization constants from their declarations.

#extension GL_EXT_control_flow_attributes : require

#if TIER >= TIER_SUBGROUP
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require
#endif

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;

// Where registers are few, a kernel repeats a little arithmetic so as to keep fewer values alive.
layout(constant_id = 23) const bool FRUGAL = false;
// Call it with a loop's counter. The compiler can't know that the result is 0, so it works out a thread's addresses
// again in each round, instead of keeping them all through the loop.
uint unknown_zero = 0;
void forget_addresses(uint counter) { if (FRUGAL) unknown_zero = counter >> 31; }

#if TIER >= TIER_SUBGROUP
layout(constant_id = 1) const uint SUBGROUP = 32;
// Only this numbering is sure to put neighbouring threads in one subgroup.
#define THREAD (gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID + unknown_zero)
#define COMMON_PARAMETERS uvec3 first_group
#define START(buffer) 0u
#else
#define THREAD (gl_LocalInvocationIndex + unknown_zero)
// The offsets are for runtimes that can only bind whole buffers.
#define COMMON_PARAMETERS uvec3 first_group; uint binding_offsets[8]
#define START(buffer) p.binding_offsets[buffer##_slot]
#endif

// A grid beyond the device's limit is launched in pieces.
#define GROUP (gl_WorkGroupID + p.first_group)

#define VIEW(slot, access, name, type) \
    layout(binding = slot) access buffer name##_as_##type { type name##_##type[]; };
#define BUFFER(slot, access, name) \
    VIEW(slot, access, name, float) VIEW(slot, access, name, vec2) VIEW(slot, access, name, vec4) \
    VIEW(slot, access, name, uint) VIEW(slot, access, name, uvec2) VIEW(slot, access, name, uvec4) \
    const uint name##_slot = slot
#define INPUT(slot, name) BUFFER(slot, readonly, name)
#define OUTPUT(slot, name) BUFFER(slot, restrict, name)

// Element i of a buffer, seen as an array of that type.
#define FLOAT(buffer, i) buffer##_float[START(buffer) / 4 + (i)]
#define VEC2(buffer, i) buffer##_vec2[START(buffer) / 8 + (i)]
#define VEC4(buffer, i) buffer##_vec4[START(buffer) / 16 + (i)]
#define UINT(buffer, i) buffer##_uint[START(buffer) / 4 + (i)]
#define UVEC2(buffer, i) buffer##_uvec2[START(buffer) / 8 + (i)]
#define UVEC4(buffer, i) buffer##_uvec4[START(buffer) / 16 + (i)]

// A step has a header for each span, which is some consecutive tokens of one sequence. See spans.glsl.
uint step_span = 0;
#define STEP_ITEM(field, i) UINT(step_state, step_span * STEP_words + STEP_##field + (i))
#define STEP(field) STEP_ITEM(field, 0)
#define STEP_TOKEN(position) UINT(step_state, STEP(ring_start) + ((position) & STEP(token_mask)))
#define SPAN_PARAMETERS uint first_span, spans, span_rows
#define SEGMENT_PARAMETERS uint segment_start, segment_tokens, pool_tokens, page_shift
#define ROPE_PARAMETERS float query_scale, temperature, rope_magnitude

// Macros, since built-in functions can't size an array by a specialization constant.
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); ++i)
// Zero, which no compiler can know. NVIDIA's takes two operations for a logical function with two known constants.
#define HIDDEN_ZERO (p.first_group.z >> 31)
// A compiler that knew a loop's count would start all the rounds' loads at once, and run out of registers.
#define HIDDEN_IF_FRUGAL(count) ((count) + (FRUGAL ? HIDDEN_ZERO : 0))
// For a loop whose loads must overlap elsewhere. NVIDIA's compiler does that only where the count is plainly constant.
#define ROUNDS_OF(i, count, BODY) \
    if (FRUGAL) { for (uint i = 0; i < HIDDEN_IF_FRUGAL(count); ++i) { BODY; } } \
    else { UNROLLED(i, count) { BODY; } }

const float LARGEST_HALF = 65504.0;
const float RULED_OUT = -1e30;  // the logit of a token that must not be drawn

// Eight consecutive values: the piece that a thread usually owns.
#define Octet mat2x4
#define OCTET(buffer, i) Octet(VEC4(buffer, 2 * (i)), VEC4(buffer, 2 * (i) + 1))
const Octet ZERO_OCTET = Octet(0.0);

float sum_of(vec4 v) { return (v.x + v.y) + (v.z + v.w); }
float max_of(vec4 v) { return max(max(v.x, v.y), max(v.z, v.w)); }
float squares_of(Octet v) { return sum_of(v[0] * v[0] + v[1] * v[1]); }
// Without the bound, a driver may turn the division by infinity into NaN.
#define SIGMOID(x) (1.0 / (1.0 + exp(min(-(x), 80.0))))
float silu(float x) { return x * SIGMOID(x); }
vec4 silu(vec4 x) { return x * SIGMOID(x); }
// The form with tanh, which is a sigmoid too.
#define GELU(x) ((x) * SIGMOID((x) * (1.5957691216 + 0.0713548163 * (x) * (x))))

uvec2 small_to_halves(vec4 v) { return uvec2(packHalf2x16(v.xy), packHalf2x16(v.zw)); }
uvec2 to_halves(vec4 v) { return small_to_halves(clamp(v, -LARGEST_HALF, LARGEST_HALF)); }
uvec4 to_halves(Octet v) { return uvec4(to_halves(v[0]), to_halves(v[1])); }
vec4 from_halves(uvec2 halves) { return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)); }
Octet from_halves(uvec4 halves) { return Octet(from_halves(halves.xy), from_halves(halves.zw)); }

#define STORE_OCTET(buffer, i, as_halves, value) \
    if (as_halves) { UVEC4(buffer, i) = to_halves(value); } \
    else { VEC4(buffer, 2 * (i)) = (value)[0]; VEC4(buffer, 2 * (i) + 1) = (value)[1]; }
