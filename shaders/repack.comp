#version 450
// Sorts rows of a GGUF tensor into the planes of weights/layout.glsl. Rows past the source's end become zeros.
// A thread owns one unit of one row; a workgroup, consecutive units of one band.
// Tiers: baseline

#include "common.glsl"

layout(push_constant) uniform Parameters { COMMON_PARAMETERS; uint units, rows, first_band; } p;
layout(constant_id = 5) const uint TYPE = 0;

INPUT(0, source);
OUTPUT(1, target);

// Blocks are only aligned to two bytes.
uint source_half(uint address) { return UINT(source, address / 4) >> address % 4 * 8 & 0xFFFFu; }
uint source_word(uint address) {
    return address % 4 == 0 ? UINT(source, address / 4) : source_half(address) | source_half(address + 2) << 16;
}
uvec4 source_piece(uint at) { return uvec4(source_word(at), source_word(at + 4), source_word(at + 8), source_word(at + 12)); }

#define REPACKING
#include "weights/layout.glsl"

uint source_codes(uint block, uint i) {
    uint bytes = 0;
#define SOURCE_ENTRY(NAME) if (TYPE == TYPE_##NAME) bytes = NAME##_source(block, i);
    QUANTIZED_TYPES(SOURCE_ENTRY)
    return bytes & 0xFF0000FFu | bytes >> 8 & 0xFF00u | bytes << 8 & 0xFF0000u;
}

void main() {
    const Format format = format_of(TYPE);
    const Planes planes = planes_of(format, p.units);
    const uint unit_at = GROUP.x * THREADS + THREAD, unit = unit_at / BAND, row = GROUP.y * BAND + unit_at % BAND;
    if (unit >= p.units) return;
    const uint band = (p.first_band + GROUP.y) * planes.size, block_at = unit / format.block_units * BAND + row % BAND;
    const uint row_bytes = p.units / format.block_units * format.block_bytes;
    const uint block = min(row, p.rows - 1) * row_bytes + unit / format.block_units * format.block_bytes;
    const uint kept = row < p.rows ? ~0u : 0u;

    if (!is_quantized(TYPE)) {
        for (uint i = 0; i < format.pieces; ++i) {
            UVEC4(target, band + i * p.units * BAND + unit_at) = UVEC4(source, block / 16 + i) & kept;
        }
        return;
    }

    uvec4 pieces[2] = {uvec4(0), uvec4(0)};
    uvec2 high = uvec2(0);
    UNROLLED(quad, 8) {
        const uint codes = source_codes(block, unit % format.block_units * 32 + quad * 4) & kept;
        if (format.pieces == 2) {
            pieces[quad / 4][quad % 4] = codes;
        } else {
            pieces[0][quad / 2] |= (codes & 0x0F0F0F0Fu) << quad % 2 * 4;
            high[quad * format.high_bits / 8] |= (codes >> 4 & 0x03030303u) << quad * format.high_bits % 8;
        }
    }
    UVEC4(target, band + unit_at) = pieces[0];
    if (format.pieces == 2) UVEC4(target, band + p.units * BAND + unit_at) = pieces[1];
    if (format.high_bits == 1) UINT(target, (band + planes.high) * 4 + unit_at) = high.x;
    if (format.high_bits == 2) UVEC2(target, (band + planes.high) * 2 + unit_at) = high;

    if (unit % format.block_units != 0) return;
    if (format.header_at != ABSENT) UVEC4(target, band + planes.headers + block_at) = source_piece(block + format.header_at) & kept;
    if (format.factor_at != ABSENT && row % 2 == 0) {
        const uint next_row = row + 1 < p.rows ? source_half(block + row_bytes + format.factor_at) : 0;
        UINT(target, (band + planes.factors) * 4 + block_at / 2) = source_half(block + format.factor_at) & kept | next_row << 16;
    }
}
