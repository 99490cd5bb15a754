// How weights lie on the device, and the table of their types.
//
// A unit is 32 consecutive values of a row. In a quantized unit, value = scale * code + offset, with one scale and
// offset for each half. Repacking loses nothing and adds nothing: it only sorts the bits of a band of 8 rows into
// planes. In each plane the 8 rows are adjacent, so 8 neighbouring threads always read one whole cache line.
//
//   pieces   [piece][unit][row]  16 bytes  floats, 8-bit codes, or the low nibbles of codes
//   headers  [block][row]        16 bytes  the block's packed scales, as in the file
//   high     [unit][row]         4 or 8    the fifth and sixth bits of codes
//   factors  [block][row]        2 bytes   the block's f16 scale

const uint BAND = 8;
const uint ABSENT = ~0u;

struct Format {
    uint pieces, high_bits;
    uint block_units, block_bytes;
    uint header_at, factor_at;  // offsets in the file's block
};

// A unit as it was loaded. A type leaves the fields that it lacks unused, and the compiler drops them.
struct Packed {
    uvec4 piece[8];
    uvec4 header;
    uvec2 high;
    uint factor;
};

// Where a band's planes start, and its size, in 16-byte words.
struct Planes {
    uint headers, high, factors, size;
};

Planes planes_of(const Format format, uint units) {
    const uint blocks = units / format.block_units;
    Planes planes;
    planes.headers = format.pieces * units * BAND;
    planes.high = planes.headers + (format.header_at == ABSENT ? 0 : blocks * BAND);
    planes.factors = planes.high + format.high_bits * units * BAND / 4;
    planes.size = planes.factors + (format.factor_at == ABSENT ? 0 : blocks);
    return planes;
}

// Each include gives NAME_FORMAT; NAME_scales(packed, unit), the two scales and then the two offsets; and for
// repacking, NAME_source(block, i), the codes of values i to i + 3 of the file's block at that byte address.
#include "q4_0.glsl"
#include "q5_0.glsl"
#include "q8_0.glsl"
#include "q4_k.glsl"
#include "q5_k.glsl"
#include "q6_k.glsl"
#define QUANTIZED_TYPES(ENTRY) ENTRY(Q4_0) ENTRY(Q5_0) ENTRY(Q8_0) ENTRY(Q4_K) ENTRY(Q5_K) ENTRY(Q6_K)

bool is_quantized(const uint type) { return type != TYPE_F32 && type != TYPE_F16 && type != TYPE_BF16; }

Format format_of(const uint type) {
#define FORMAT_ENTRY(NAME) if (type == TYPE_##NAME) return NAME##_FORMAT;
    QUANTIZED_TYPES(FORMAT_ENTRY)
    return type == TYPE_F32 ? Format(8, 0, 1, 128, ABSENT, ABSENT) : Format(4, 0, 1, 64, ABSENT, ABSENT);
}
