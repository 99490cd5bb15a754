#version 450
// Sorts rows of a GGUF tensor into the planes of weights/layout.glsl. Rows past the source's end become zeros.
// A thread owns one unit of one row; a workgroup, consecutive units of one band.
// Tiers: baseline

#include "../include/common.glsl"

layout(push_constant) uniform Parameters {
    COMMON_PARAMETERS;
    uint units, rows, first_band;
    uint matrix_row, rows_per_scale;  // of the source's first row; and 0 if the tensor has no scales
} p;
layout(constant_id = 5) const uint TYPE = 0;

INPUT(0, source);
OUTPUT(1, target);
INPUT(2, scales);

// Blocks may start at any byte.
uint source_word(uint at) {
    const uint low = UINT(source, at / 4), shift = at % 4 * 8;
    return shift == 0 ? low : low >> shift | UINT(source, at / 4 + 1) << 32 - shift;
}
uint source_half(uint at) { return (at % 4 == 3 ? source_word(at) : UINT(source, at / 4) >> at % 4 * 8) & 0xFFFFu; }
uvec2 source_pair(uint at) { return uvec2(source_word(at), source_word(at + 4)); }
uvec4 source_piece(uint at) { return uvec4(source_pair(at), source_pair(at + 8)); }

#define REPACKING
#include "../include/codes.glsl"
#include "layout.glsl"

shared uint factors[THREADS];

// All zeros is a zero scale in every type but MXFP4, where each value is then 2^-128.
Packed pack(const Format format, uint row, uint unit) {
    Packed packed;
    UNROLLED(i, 8) packed.piece[i] = uvec4(0);
    UNROLLED(i, 3) packed.header[i] = uvec4(0);
    packed.words = packed.tail = uvec3(0);
    packed.factor = 0;
    if (row >= p.rows || unit >= p.units) return packed;

    const uint block = (row * p.units + unit) / format.block_units * format.block_bytes;
    if (!is_quantized(TYPE)) UNROLLED(i, 8) if (i < format.pieces) packed.piece[i] = UVEC4(source, block / 16 + i);
#define PACK_ENTRY(NAME) if (TYPE == TYPE_##NAME) NAME##_pack(packed, block, unit % format.block_units);
    QUANTIZED_TYPES(PACK_ENTRY)
    return packed;
}

void main() {
    const Format format = format_of(TYPE);
    const Planes planes = planes_of(format, p.units);
    const uint unit_at = GROUP.x * THREADS + THREAD, unit = unit_at / BAND, row = GROUP.y * BAND + unit_at % BAND;
    const uint band = (p.first_band + GROUP.y) * (planes.size + uint(has_tensor_scale(TYPE)));
    const uint block_at = unit / format.block_units * BAND + row % BAND;
    const uint unit_plane = p.units * BAND, block_plane = unit_plane / format.block_units;
    const Packed packed = pack(format, row, unit);
    factors[THREAD] = packed.factor;
    barrier();
    if (unit >= p.units) return;
    if (has_tensor_scale(TYPE) && unit_at == 0) {
        const bool scaled = p.rows_per_scale > 0 && row < p.rows;
        VEC4(target, band + planes.size) = vec4(scaled ? FLOAT(scales, (p.matrix_row + row) / p.rows_per_scale) : 1.0);
    }

    UNROLLED(i, 8) if (i < format.pieces) UVEC4(target, band + i * unit_plane + unit_at) = packed.piece[i];
    UNROLLED(i, 3) {
        const uint at = format.words == 2 ? 2 * unit_at + i : i * unit_plane + unit_at;
        if (i < format.words) UINT(target, (band + planes.words) * 4 + at) = packed.words[i];
    }
    if (unit % format.block_units != 0) return;
    UNROLLED(i, 3) {
        if (i < format.headers) UVEC4(target, band + planes.headers + i * block_plane + block_at) = packed.header[i];
        if (i < format.tails) UINT(target, (band + planes.tails) * 4 + i * block_plane + block_at) = packed.tail[i];
    }
    if (format.factor_bytes == 0 || row * format.factor_bytes % 4 != 0) return;
    uint word = 0;
    for (uint i = 0; i * format.factor_bytes < 4; ++i) word |= factors[THREAD + i] << i * format.factor_bytes * 8;
    UINT(target, (band + planes.factors) * 4 + block_at * format.factor_bytes / 4) = word;
}
