// Load and decode units of up to four matrices of one width, each of its own type, in bindings 0 to 3.
// Loading is apart from decoding so that a kernel can ask for the next units before it needs them.

#include "../include/codes.glsl"

layout(constant_id = 5) const uint UNITS = 8;  // in a row
layout(constant_id = 6) const uint MATRICES = 1;
layout(constant_id = 7) const uint TYPE0 = 0;
layout(constant_id = 8) const uint TYPE1 = 0;
layout(constant_id = 9) const uint TYPE2 = 0;
layout(constant_id = 10) const uint TYPE3 = 0;

INPUT(0, w0);
INPUT(1, w1);
INPUT(2, w2);
INPUT(3, w3);
INPUT(4, codebook);

#include "layout.glsl"

#define WEIGHT(ELEMENT, matrix, i) \
    ((matrix) == 0 ? ELEMENT(w0, i) : (matrix) == 1 ? ELEMENT(w1, i) : (matrix) == 2 ? ELEMENT(w2, i) : ELEMENT(w3, i))

// Runs CALL(matrix, type) with both as constants, so that only that type's code remains.
#define WITH_MATRIX(matrix, CALL) \
    if (MATRICES > 3 && (matrix) == 3) { CALL(3u, TYPE3); } \
    else if (MATRICES > 2 && (matrix) == 2) { CALL(2u, TYPE2); } \
    else if (MATRICES > 1 && (matrix) == 1) { CALL(1u, TYPE1); } \
    else { CALL(0u, TYPE0); }

// Unit `first + next`. Units that share `first` must share a block, which lets them share its header's load.
Packed load_unit(const uint matrix, const uint type, uint row, uint first, const uint next) {
    const Format format = format_of(type);
    const Planes planes = planes_of(format, UNITS);
    const uint band = row / BAND * (planes.size + uint(has_tensor_scale(type))), unit_plane = UNITS * BAND;
    const uint block_plane = unit_plane / format.block_units;
    const uint unit_at = (first + next) * BAND + row % BAND;
    const uint block_at = format.block_units == 1 ? unit_at : first / format.block_units * BAND + row % BAND;

    Packed packed;
    UNROLLED(i, 8) {
        packed.piece[i] = i < format.pieces ? WEIGHT(UVEC4, matrix, band + i * unit_plane + unit_at) : uvec4(0);
    }
    UNROLLED(i, 3) {
        packed.header[i] =
            i < format.headers ? WEIGHT(UVEC4, matrix, band + planes.headers + i * block_plane + block_at) : uvec4(0);
        packed.tail[i] =
            i < format.tails ? WEIGHT(UINT, matrix, (band + planes.tails) * 4 + i * block_plane + block_at) : 0;
        packed.words[i] = i < format.words && format.words != 2
                              ? WEIGHT(UINT, matrix, (band + planes.words) * 4 + i * unit_plane + unit_at)
                              : 0;
    }
    if (has_tensor_scale(type)) packed.tail.x = WEIGHT(UINT, matrix, (band + planes.size) * 4);
    if (format.words == 2) packed.words.xy = WEIGHT(UVEC2, matrix, (band + planes.words) * 2 + unit_at);
    packed.factor = format.factor_bytes == 0
                        ? 0
                        : WEIGHT(UINT, matrix, (band + planes.factors) * 4 + block_at * format.factor_bytes / 4);
    return packed;
}

// A later unit of a run, with the first one's copy of what their block shares. A loop would keep and decode both copies.
Packed in_run(const uint type, const Packed first, Packed later) {
    if (format_of(type).block_units == 1) return later;
    return Packed(later.piece, first.header, later.words, first.tail, first.factor);
}

// A unit's numbers, ready for use. Floats stay in `packed`.
struct Decoded {
    vec4 scales;
    Codes codes;
    uint fields;  // of Q4_K and Q5_K
};

Decoded decode_unit(const uint type, Packed packed, uint row, uint unit) {
    const Format format = format_of(type);
    packed.factor >>= row * format.factor_bytes % 4 * 8;
    unit %= format.block_units;
    Decoded decoded = Decoded(vec4(1, 1, 0, 0), Codes(0, 0, 0, 0, 0, 0, 0, 0), 0);
#if TIER >= TIER_COOPMAT
    decoded.fields = Q4_K_fields(packed, unit);
#endif
#define DECODE_ENTRY(NAME) \
    if (type == TYPE_##NAME) { \
        decoded.scales = NAME##_scales(packed, unit); \
        decoded.codes = NAME##_codes(packed, unit); \
    }
    QUANTIZED_TYPES(DECODE_ENTRY)
    return decoded;
}

vec4 unit_floats(const uint type, const Packed packed, const Decoded decoded, const uint quad) {
    if (is_quantized(type)) {
        return codes_to_floats(decoded.codes[quad]) * decoded.scales[quad / 4] + decoded.scales[2 + quad / 4];
    }
    if (type == TYPE_F32) return uintBitsToFloat(packed.piece[quad]);
    const uvec2 pairs = quad % 2 == 0 ? packed.piece[quad / 2].xy : packed.piece[quad / 2].zw;
    if (type == TYPE_F16) return from_halves(pairs);
    return uintBitsToFloat(uvec4(pairs << 16, pairs & 0xFFFF0000u).xzyw);
}

#if TIER >= TIER_COOPMAT
// Values 8 * octet to 8 * octet + 7.
uvec4 unit_halves(const uint type, const Packed packed, const Decoded decoded, const uint octet) {
    if (type == TYPE_F16) return packed.piece[octet];
    if (!is_quantized(type) || !KEEPS_SUBNORMALS) {
        return to_halves(
            Octet(unit_floats(type, packed, decoded, 2 * octet), unit_floats(type, packed, decoded, 2 * octet + 1)));
    }
    float16_t scale = float16_t(decoded.scales[octet / 2]), offset = float16_t(decoded.scales[2 + octet / 2]);
    if (type == TYPE_Q4_K || type == TYPE_Q5_K) {  // the same two numbers, with no trip through f32
        precise const f16vec2 fields = unpackFloat2x16(decoded.fields | 0xE4006400u + HIDDEN_ZERO) + f16vec2(-1024, 1024);
        precise const f16vec2 both = fields * unpackFloat2x16(packed.header[0].x);
        scale = both.x;
        offset = both.y;
    }
    if (type == TYPE_Q4_K || type == TYPE_Q4_0 || type == TYPE_Q4_1) {
        return nibbles_to_halves(packed.piece[0][octet], scale, offset);
    }
    return uvec4(codes_to_halves(decoded.codes[2 * octet], scale, offset),
                 codes_to_halves(decoded.codes[2 * octet + 1], scale, offset));
}
#endif
