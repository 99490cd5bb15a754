#version 450
// The product for a few tokens, with the RMS norm of x folded in: bound by reading the weights once.
//
// A team of 8 x LANES threads owns a band of rows: each thread one row, and RUN units in every LANES * RUN.
// A workgroup stages x in shared memory once, then strides over the bands. A row too long for that is staged in chunks.
//
// With INTEGER, x is staged as 16-bit integers under a scale for each unit, split into high and low bytes. Two integer
// dot products then replace the decoding of four weights, and round 256 times less than 8-bit activations would.
//
// With ROUTED, each choice of an expert is one step along the grid's second axis, and one row of y.
// With PIECES too, a token chooses every expert in turn, and has a piece of x for each.
// Tiers: baseline subgroup

#include "../include/common.glsl"
#if TIER >= TIER_SUBGROUP
#extension GL_EXT_integer_dot_product : require
#endif
#include "linear.glsl"
#include "../include/workgroup_sum.glsl"

layout(push_constant) uniform Parameters {
    PRODUCT_PARAMETERS;
    float epsilon;
    uint choices;            // for each row of x
    uint x_start, x_stride;  // of the pieces, in octets
} p;

#include "../weights/read.glsl"

layout(constant_id = 13) const uint TOKENS = 1;
layout(constant_id = 14) const uint LANES = 8;
layout(constant_id = 15) const uint RUN = 1;    // divides UNITS and 8
layout(constant_id = 16) const uint CHUNK = 8;  // units; a multiple of LANES * RUN
layout(constant_id = 17) const bool NORM = false;
layout(constant_id = 18) const bool INTEGER = false;
layout(constant_id = 24) const bool PIECES = false;

INPUT(5, x);
INPUT(6, norm);
OUTPUT(7, y);

const uint TEAM = BAND * LANES, TEAMS = THREADS / TEAM, SWEEP = LANES * RUN;
const uint FACTORS = GATED ? 2 : 1;
const uint PLANES = INTEGER ? 4 : 8;  // 16-byte words that a unit of x takes
const uint PLANE = CHUNK + 2;         // padded against bank conflicts
#if TIER >= TIER_SUBGROUP
const uint SHUFFLED = SUBGROUP < BAND ? 1 : LESSER(SUBGROUP, TEAM) / BAND;  // lanes that add up without shared memory
#else
const uint SHUFFLED = 1;
#endif

shared uvec4 staged[TOKENS * PLANES * PLANE];
shared vec4 staged_scales[INTEGER ? TOKENS * CHUNK : 1];  // the scale, and the sum of each half
shared float lane_sums[2][TOKENS * FACTORS * THREADS / SHUFFLED];
shared float inverse_rms[TOKENS];

float squares[TOKENS];
uint x_start = 0, y_start = 0;

void stage_octet(uint token, uint unit, uint octet, Octet value) {
#if TIER >= TIER_SUBGROUP
    if (INTEGER) {
        float peak = max_of(max(abs(value[0]), abs(value[1])));
        peak = max(peak, subgroupShuffleXor(peak, 1));
        peak = max(peak, subgroupShuffleXor(peak, 2));
        const float scale = max(peak, 1e-30) / 32512.0, ZERO = 12583040.0;
        uvec4 bytes, sums = uvec4(0);
        UNROLLED(i, 2) {
            // Leaves value + 128 in the low 16 bits: its high byte, and its low byte less 128, are both signed.
            const uvec4 fixed_point = floatBitsToUint(fma(value[i], vec4(1.0 / scale), vec4(ZERO)));
            sums += fixed_point - floatBitsToUint(ZERO);
            const uint first = bitfieldInsert(fixed_point.x, fixed_point.y, 16, 16);
            const uint second = bitfieldInsert(fixed_point.z, fixed_point.w, 16, 16);
            bytes[i] = first >> 8 & 0x00FF00FFu | second & 0xFF00FF00u;
            bytes[2 + i] = (first & 0x00FF00FFu | second << 8 & 0xFF00FF00u) ^ 0x80808080u;
        }
        staged[(token * PLANES + octet) * PLANE + unit] = bytes;
        // Offsets meet the rounded values too. Otherwise rounding errors would grow with the codes, not the weights.
        int sum = int(sums.x + sums.y + sums.z + sums.w);
        sum += subgroupShuffleXor(sum, 1);
        const int other_half = subgroupShuffleXor(sum, 2);
        if (octet == 0) staged_scales[token * CHUNK + unit] = scale * vec4(1, sum, other_half, 0);
        return;
    }
#endif
    UNROLLED(i, 2) staged[(token * PLANES + 2 * octet + i) * PLANE + unit] = floatBitsToUint(value[i]);
}

// Threads past the end repeat the last unit, so that no load waits behind a branch.
void stage_round(uint token, uint first_unit, uint round) {
    const uint octets = 4 * min(CHUNK, UNITS - first_unit);
    const uint wanted = round * THREADS + THREAD, i = min(wanted, octets - 4 + THREAD % 4);
    Octet value = OCTET(x, x_start + (token * UNITS + first_unit) * 4 + i);
    if (NORM) {
        if (wanted < octets) squares[token] += squares_of(value);
        value = matrixCompMult(value, OCTET(norm, first_unit * 4 + i));
    }
    stage_octet(token, i / 4, i % 4, value);
}

void stage(uint first_unit, bool first_time) {
    UNROLLED(token, TOKENS) { ROUNDS_OF(round, CEIL_DIV(4 * CHUNK, THREADS), stage_round(token, first_unit, round)) }
    if (NORM && first_time && first_unit + CHUNK >= UNITS) {
        UNROLLED(token, TOKENS) {
            if (token > 0) barrier();
            offer_to_sum(squares[token]);
            if (TOKENS > 1) {
                barrier();
                if (THREAD == 0) inverse_rms[token] = inversesqrt(offered_sum() / float(32 * UNITS) + p.epsilon);
            }
        }
    }
}

// Each word of x is read once, and each weight decoded once, so that neither stays in registers for long.
void add_unit(inout float sums[TOKENS][FACTORS], const uint type, const Packed packed[FACTORS], uint row, uint first,
              const uint next) {
#define TYPE_OF(f) ((f) == 0 ? type : TYPE1)
    const uint at = (CHUNK < UNITS ? first % CHUNK : first) + next;
    Decoded decoded[FACTORS];
    UNROLLED(f, FACTORS) decoded[f] = decode_unit(TYPE_OF(f), packed[f], row, first + next);
#if TIER >= TIER_SUBGROUP
    if (INTEGER) {
        UNROLLED(token, TOKENS) UNROLLED(f, FACTORS) {
            ivec2 high = ivec2(0), low = ivec2(0);
            UNROLLED(octet, 4) {
                const ivec4 bytes = ivec4(staged[(token * PLANES + octet) * PLANE + at]);
                UNROLLED(i, 2) {
                    const int codes = int(decoded[f].codes[2 * octet + i]);
                    high[octet / 2] += dotPacked4x8EXT(codes, bytes[i]);
                    low[octet / 2] += dotPacked4x8EXT(codes, bytes[2 + i]);
                }
            }
            const vec3 x_scales = staged_scales[token * CHUNK + at].xyz;
            const vec4 scales = decoded[f].scales;
            sums[token][f] += x_scales.x * dot(scales.xy, vec2(high * 256 + low)) + dot(scales.zw, x_scales.yz);
        }
        return;
    }
#endif
    UNROLLED(quad, 8) UNROLLED(token, TOKENS) UNROLLED(f, FACTORS) {
        const vec4 values = uintBitsToFloat(staged[(token * PLANES + quad) * PLANE + at]);
        sums[token][f] += dot(unit_floats(TYPE_OF(f), packed[f], decoded[f], quad), values);
    }
}

// Adds up a team's lanes and writes its band. `parity` alternates, so that one barrier a band is enough.
void finish(float sums[TOKENS][FACTORS], uint parity, bool live, uint row, uint y_at, float before[TOKENS]) {
    const uint lane = THREAD % TEAM / BAND, slot = THREAD / BAND / SHUFFLED * BAND + THREAD % BAND;
    UNROLLED(token, TOKENS) UNROLLED(f, FACTORS) {
        float sum = sums[token][f];
#if TIER >= TIER_SUBGROUP
        [[unroll]] for (uint apart = 1; apart < SHUFFLED; apart *= 2) sum += subgroupShuffleXor(sum, apart * BAND);
#endif
        if (lane % SHUFFLED == 0) lane_sums[parity][(token * FACTORS + f) * THREADS / SHUFFLED + slot] = sum;
    }
    barrier();
    if (lane != 0 || !live) return;
    UNROLLED(token, TOKENS) {
        const float scale = !NORM        ? 1.0
                            : TOKENS > 1 ? inverse_rms[token]
                                         : inversesqrt(offered_sum() / float(32 * UNITS) + p.epsilon);
        vec2 totals = vec2(0);
        UNROLLED(f, FACTORS) UNROLLED(i, LANES / SHUFFLED) {
            totals[f] += lane_sums[parity][(token * FACTORS + f) * THREADS / SHUFFLED + slot + i * BAND];
        }
        totals *= scale;
        FLOAT(y, token * p.y_stride + y_at) =
            before[token] + (GATED ? GATED_ROW(totals.x, totals.y, row) : totals.x);
    }
}

Packed loaded[RUN][FACTORS];

void load(const uint matrix, const uint type, uint row, uint first) {
    UNROLLED(i, RUN) {
        loaded[i][0] = load_unit(matrix, type, STORED_ROW(0, row), first, i);
        if (GATED) loaded[i][FACTORS - 1] = load_unit(1, TYPE1, STORED_ROW(1, row), first, i);
    }
}

void multiply(const uint matrix, const uint type) {
    const uint rows = p.rows[matrix], stride = (p.group_ends[matrix] - FIRST_GROUP_OF(matrix)) * TEAMS * BAND;
    const uint own_row = THREAD / TEAM * BAND + THREAD % BAND, own_unit = THREAD % TEAM / BAND * RUN;
    const uint start = (GROUP.x - FIRST_GROUP_OF(matrix)) * TEAMS * BAND;
    // The first weights are on their way while x is staged.
    load(matrix, type, min(start + own_row, rows - 1), min(own_unit, UNITS - RUN));
    if (CHUNK >= UNITS) {
        stage(0, true);
        barrier();
    }

    uint parity = 0;
    for (uint first_row = start; first_row < rows; first_row += stride, parity ^= 1) {
        const uint row = first_row + own_row, y_at = y_start + p.columns[matrix] + row;
        float sums[TOKENS][FACTORS], before[TOKENS];
        UNROLLED(token, TOKENS) {
            before[token] = ADD && own_unit == 0 && row < rows ? FLOAT(y, token * p.y_stride + y_at) : 0.0;
            UNROLLED(f, FACTORS) sums[token][f] = 0.0;
        }
        [[dont_unroll]] for (uint sweep = 0; sweep < UNITS; sweep += SWEEP) {
            forget_addresses(sweep);
            if (CHUNK < UNITS && sweep % CHUNK == 0) {
                barrier();
                stage(sweep, first_row == start);
                barrier();
            }
            const uint first = sweep + own_unit;
            if (UNITS % SWEEP == 0 || first < UNITS) UNROLLED(i, RUN) add_unit(sums, type, loaded[i], row, first, i);
            const bool more = sweep + SWEEP < UNITS;
            if (more || first_row + stride < rows) {
                load(matrix, type, min(more ? row : row + stride, rows - 1),
                     min(more ? first + SWEEP : own_unit, UNITS - RUN));
            }
        }
        finish(sums, parity, row < rows, row, y_at, before);
    }
}

void main() {
    if (ROUTED) {
        RETURN_UNLESS_BOUND(PIECES ? GROUP.y % p.choices : ROUTING(2 * GROUP.y));
        x_start = PIECES ? p.x_start + GROUP.y * p.x_stride : GROUP.y / p.choices * UNITS * 4;
        y_start = GROUP.y * p.y_stride;
    }
    UNROLLED(token, TOKENS) squares[token] = 0.0;
    if (GATED) {
        multiply(0, TYPE0);
    } else {
        const uint matrix = MATRIX_OF(GROUP.x);
        WITH_MATRIX(matrix, multiply)
    }
}
