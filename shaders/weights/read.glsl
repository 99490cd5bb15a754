// Load and decode units of up to four matrices of one width, each of its own type, in bindings 0 to 3.
// Loading is apart from decoding so that a kernel can ask for the next units before it needs them.

#include "../codes.glsl"
#include "layout.glsl"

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

#define WEIGHT(ELEMENT, matrix, i) \
    ((matrix) == 0 ? ELEMENT(w0, i) : (matrix) == 1 ? ELEMENT(w1, i) : (matrix) == 2 ? ELEMENT(w2, i) : ELEMENT(w3, i))

// Runs CALL(matrix, type) with both as constants, so that only that type's code remains.
#define WITH_MATRIX(matrix, CALL) \
    if (MATRICES > 3 && (matrix) == 3) { CALL(3u, TYPE3); } \
    else if (MATRICES > 2 && (matrix) == 2) { CALL(2u, TYPE2); } \
    else if (MATRICES > 1 && (matrix) == 1) { CALL(1u, TYPE1); } \
    else { CALL(0u, TYPE0); }

// Unit `first + next`. Units that share `first` must share a block, which lets them share its scales' load.
Packed load_unit(const uint matrix, const uint type, uint row, uint first, const uint next) {
    const Format format = format_of(type);
    const Planes planes = planes_of(format, UNITS);
    const uint band = row / BAND * planes.size;
    const uint unit_at = (first + next) * BAND + row % BAND;
    const uint block_at = format.block_units == 1 ? unit_at : first / format.block_units * BAND + row % BAND;

    Packed packed;
    UNROLLED(i, 8) {
        packed.piece[i] = i < format.pieces ? WEIGHT(UVEC4, matrix, band + i * UNITS * BAND + unit_at) : uvec4(0);
    }
    packed.header = format.header_at == ABSENT ? uvec4(0) : WEIGHT(UVEC4, matrix, band + planes.headers + block_at);
    packed.high = format.high_bits == 0 ? uvec2(0)
                : format.high_bits == 1 ? uvec2(WEIGHT(UINT, matrix, (band + planes.high) * 4 + unit_at), 0)
                                        : WEIGHT(UVEC2, matrix, (band + planes.high) * 2 + unit_at);
    packed.factor = format.factor_at == ABSENT ? 0 : WEIGHT(UINT, matrix, (band + planes.factors) * 4 + block_at / 2);
    return packed;
}

vec4 unit_scales(const uint type, Packed packed, uint row, uint unit) {
    packed.factor >>= row % 2 * 16;
#define SCALES_ENTRY(NAME) if (type == TYPE_##NAME) return NAME##_scales(packed, unit);
    QUANTIZED_TYPES(SCALES_ENTRY)
    return vec4(1, 1, 0, 0);
}

// The code word of values 4 * quad to 4 * quad + 3.
uint unit_codes(const uint type, const Packed packed, const uint quad) {
    const Format format = format_of(type);
    if (format.pieces == 2) return packed.piece[quad / 4][quad % 4];
    const uint low = packed.piece[0][quad / 2] >> quad % 2 * 4 & 0x0F0F0F0Fu;
    if (format.high_bits == 0) return low;
    const uint high = format.high_bits == 1 ? packed.high.x : packed.high[quad / 4];
    const uint at = quad * format.high_bits % 8;
    return low | (at < 4 ? high << 4 - at : high >> at - 4) & (format.high_bits == 1 ? 0x10101010u : 0x30303030u);
}

vec4 unit_floats(const uint type, const Packed packed, vec4 scales, const uint quad) {
    if (is_quantized(type)) return codes_to_floats(unit_codes(type, packed, quad)) * scales[quad / 4] + scales[2 + quad / 4];
    if (type == TYPE_F32) return uintBitsToFloat(packed.piece[quad]);
    const uvec2 pairs = quad % 2 == 0 ? packed.piece[quad / 2].xy : packed.piece[quad / 2].zw;
    if (type == TYPE_F16) return from_halves(pairs);
    return uintBitsToFloat(uvec4(pairs << 16, pairs & 0xFFFF0000u).xzyw);
}

#if TIER >= TIER_COOPMAT
// Values 8 * octet to 8 * octet + 7.
uvec4 unit_halves(const uint type, const Packed packed, vec4 scales, const uint octet) {
    if (type == TYPE_F16) return packed.piece[octet];
    if (!is_quantized(type)) {
        return to_halves(Octet(unit_floats(type, packed, scales, 2 * octet), unit_floats(type, packed, scales, 2 * octet + 1)));
    }
    const float16_t scale = float16_t(scales[octet / 2]), offset = float16_t(scales[2 + octet / 2]);
    return uvec4(codes_to_halves(unit_codes(type, packed, 2 * octet), scale, offset),
                 codes_to_halves(unit_codes(type, packed, 2 * octet + 1), scale, offset));
}
#endif
