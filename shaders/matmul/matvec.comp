#version 450
// The product for a few tokens, with the RMS norm of x folded in: bound by reading the weights once.
//
// A team of 8 x LANES threads owns a band of rows: each thread one row, and RUN units in every LANES * RUN.
// A workgroup stages x in shared memory once, then strides over the bands. A row too long for that is staged in chunks.
// With INTEGER, x is staged in fixed point: in 16 bits, or with BYTES in 8. See matvec_input.glsl.
//
// With ROUTED, each choice of an expert is one step along the grid's second axis, and one row of y.
// With PIECES too, a token chooses every expert in turn, and has a piece of x for each.
// Tiers: baseline subgroup

#include "../include/common.glsl"
#if TIER >= TIER_SUBGROUP
#extension GL_EXT_integer_dot_product : require
#endif
#include "linear.glsl"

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
layout(constant_id = 25) const bool HALF_OUTPUT = false;  // needs subgroups
layout(constant_id = 27) const bool BYTES = false;        // needs INTEGER
layout(constant_id = 28) const bool LOADS_AHEAD = false;  // of the next run, before this one is used

INPUT(5, x);
INPUT(6, norm);
OUTPUT(7, y);

const uint TEAM = BAND * LANES, TEAMS = THREADS / TEAM, SWEEP = LANES * RUN;
const uint FACTORS = GATED ? 2 : 1;
#define TYPE_OF(f) ((f) == 0 ? type : TYPE1)
#if TIER >= TIER_SUBGROUP
const uint SHUFFLED = SUBGROUP < BAND ? 1 : LESSER(SUBGROUP, TEAM) / BAND;  // lanes that add up without shared memory
#else
const uint SHUFFLED = 1;
#endif
const uint OWN_TOKENS = CEIL_DIV(TOKENS, LANES);  // that a thread writes
#define BAND_ROW (THREAD % BAND)
#define LANE (THREAD % TEAM / BAND)

#include "matvec_input.glsl"

shared float lane_sums[TOKENS * FACTORS * THREADS / SHUFFLED];

Packed loaded[RUN][FACTORS], present[RUN][FACTORS];
uint y_start = 0;

#if TIER >= TIER_SUBGROUP
// Adds a unit's product with x, in fixed point, to `sum`.
float plus_unit(float sum, const uint type, const Decoded decoded, ivec4 words[4], vec4 totals) {
    ivec2 high = ivec2(0), low = ivec2(0);  // for each half that has a scale of its own
    UNROLLED(quad, 8) {
        const int codes = int(decoded.codes[quad]);
        const uint part = scales_each_half(type) ? quad / 4 : 0;
        if (!BYTES) high[part] += dotPacked4x8EXT(codes, words[quad / 2][quad % 2]);
        low[part] += dotPacked4x8EXT(codes, BYTES ? words[quad / 4][quad % 4] : words[quad / 2][2 + quad % 2]);
    }
    const vec2 dots = vec2(high * 256 + low);
    const vec4 scales = decoded.scales;
    sum = fma(totals.x, scales_each_half(type) ? dot(scales.xy, dots) : scales.x * dots.x, sum);
    if (!has_offsets(type)) return sum;
    return scales_each_half(type) ? fma(scales.z, totals.z, fma(scales.w, totals.w, sum)) : fma(scales.z, totals.y, sum);
}
#endif

// Each word of x is read once, and each weight decoded once, so that neither stays in registers for long.
void add_unit(inout float sums[TOKENS][FACTORS], const uint type, uint row, uint first, uint at, const uint next) {
    Packed packed[FACTORS];
    Decoded decoded[FACTORS];
    UNROLLED(f, FACTORS) {
        packed[f] = in_run(TYPE_OF(f), present[0][f], present[next][f]);
        decoded[f] = decode_unit(TYPE_OF(f), packed[f], row, first / RUN * RUN | next);
    }
#if TIER >= TIER_SUBGROUP
    if (INTEGER) {
        UNROLLED(token, TOKENS) UNROLLED(f, FACTORS) {
            ivec4 words[4];
            UNROLLED(i, PLANES) words[i] = ivec4(staged[(token * PLANES + i) * PLANE + at + next]);
            const vec4 totals = staged_totals[token * CHUNK + at + next];
            sums[token][f] = plus_unit(sums[token][f], TYPE_OF(f), decoded[f], words, totals);
        }
        return;
    }
#endif
    UNROLLED(quad, 8) UNROLLED(token, TOKENS) UNROLLED(f, FACTORS) {
        const vec4 values = uintBitsToFloat(staged[(token * PLANES + quad) * PLANE + at + next]);
        sums[token][f] += dot(unit_floats(TYPE_OF(f), packed[f], decoded[f], quad), values);
    }
}

// Every thread calls it, since a shuffle within a branch is slow.
void store(bool wanted, uint at, float value) {
#if TIER >= TIER_SUBGROUP
    if (HALF_OUTPUT) {
        const uint pair = to_halves(vec4(value, subgroupShuffleXor(value, 1), 0, 0)).x;
        if (wanted && at % 2 == 0) UINT(y, at / 2) = pair;
        return;
    }
#endif
    if (wanted) FLOAT(y, at) = value;
}

#define EACH_OWN_TOKEN(i) UNROLLED(i, OWN_TOKENS) if (i * LANES + LANE < TOKENS)
#define OWN_TOKEN(i) (TOKENS == 1 ? 0 : (i) * LANES + LANE)

// Adds up a team's lanes, each of which then writes a token.
void finish(float sums[TOKENS][FACTORS], bool live, uint row, uint y_at, float before[OWN_TOKENS]) {
    const uint slot = THREAD / BAND / SHUFFLED * BAND + BAND_ROW, team_slot = THREAD / TEAM * TEAM / SHUFFLED;
    UNROLLED(token, TOKENS) UNROLLED(f, FACTORS) {
        float sum = sums[token][f];
#if TIER >= TIER_SUBGROUP
        [[unroll]] for (uint apart = 1; apart < SHUFFLED; apart *= 2) sum += subgroupShuffleXor(sum, apart * BAND);
#endif
        if (LANE % SHUFFLED == 0) lane_sums[(token * FACTORS + f) * THREADS / SHUFFLED + slot] = sum;
    }
    barrier();
    UNROLLED(i, OWN_TOKENS) {
        const uint token = OWN_TOKEN(i);
        const bool wanted = live && i * LANES + LANE < TOKENS;
        vec2 totals = vec2(0);
        if (wanted) {
            UNROLLED(f, FACTORS) UNROLLED(part, LANES / SHUFFLED) {
                const uint at = (token * FACTORS + f) * THREADS / SHUFFLED + team_slot + part * BAND + BAND_ROW;
                totals[f] += lane_sums[at];
            }
            if (NORM) totals *= inverse_rms(token);
            totals.x = before[i] + (GATED ? GATED_ROW(totals.x, totals.y, row) : totals.x);
        }
        store(wanted, token * p.y_stride + y_at, totals.x);
    }
}

void load(const uint matrix, const uint type, uint row, uint first) {
    UNROLLED(i, RUN) UNROLLED(f, FACTORS) {
        const uint own = GATED ? f : matrix;
        loaded[i][f] = load_unit(own, TYPE_OF(f), STORED_ROW(own, row), first, i);
    }
}

void multiply(const uint matrix, const uint type) {
    const uint rows = p.rows[matrix], stride = (p.group_ends[matrix] - FIRST_GROUP_OF(matrix)) * TEAMS * BAND;
    const uint own_row = THREAD / TEAM * BAND + BAND_ROW, own_unit = LANE * RUN;
    const uint start = (GROUP.x - FIRST_GROUP_OF(matrix)) * TEAMS * BAND;
    // The first weights are on their way while x is staged.
    load(matrix, type, min(start + own_row, rows - 1), min(own_unit, UNITS - RUN));
    if (CHUNK >= UNITS) {
        stage(0, true);
        barrier();
    }

    for (uint first_row = start; first_row < rows; first_row += stride) {
        const uint row = first_row + own_row, y_at = y_start + p.columns[matrix] + row;
        float sums[TOKENS][FACTORS], before[OWN_TOKENS];
        UNROLLED(i, OWN_TOKENS) before[i] = 0.0;
        if (ADD && row < rows) EACH_OWN_TOKEN(i) before[i] = FLOAT(y, OWN_TOKEN(i) * p.y_stride + y_at);
        UNROLLED(token, TOKENS) UNROLLED(f, FACTORS) sums[token][f] = 0.0;
        [[dont_unroll]] for (uint sweep = 0; sweep < UNITS; sweep += SWEEP) {
            forget_addresses(sweep);
            if (CHUNK < UNITS && sweep % CHUNK == 0) {
                barrier();
                stage(sweep, first_row == start);
                barrier();
            }
            const uint first = sweep + own_unit, at = (CHUNK < UNITS ? sweep % CHUNK : sweep) + own_unit;
            UNROLLED(i, RUN) UNROLLED(f, FACTORS) present[i][f] = loaded[i][f];
            if (!LOADS_AHEAD && (UNITS % SWEEP == 0 || first < UNITS)) UNROLLED(i, RUN) add_unit(sums, type, row, first, at, i);
            // At the very end, all threads load one run again: cheaper than a branch in the loop.
            const uvec2 next = sweep + SWEEP < UNITS        ? uvec2(row, first + SWEEP)
                               : first_row + stride < rows ? uvec2(row + stride, own_unit)
                                                           : uvec2(first_row, sweep);
            load(matrix, type, min(next.x, rows - 1), min(next.y, UNITS - RUN));
            // Only a branch keeps the compiler from putting the loads off.
            if (LOADS_AHEAD && first < UNITS + HIDDEN_ZERO) UNROLLED(i, RUN) add_unit(sums, type, row, first, at, i);
        }
        if (first_row > start) barrier();
        finish(sums, row < rows, row, y_at, before);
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
