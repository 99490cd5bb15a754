// How matvec.comp stages a chunk of x in shared memory. A thread takes an octet of each token in each round.
//
// With NORM, x is multiplied by the norm's weights, and the products by `inverse_rms` afterwards.
// With a BLOCK, one token's whole row is rotated on the way. Its signs are in the fourth matrix's binding.

#include "../include/rotation.glsl"
#if TIER >= TIER_SUBGROUP
#include "../include/butterflies.glsl"
#include "fixed_point.glsl"
const uint SQUARE_PARTS = THREADS / SUBGROUP;
#else
const uint SQUARE_PARTS = THREADS;
#endif

const uint PLANES = BYTES ? 2 : INTEGER ? 4 : 8;  // 16-byte words that a unit of x takes
const uint PLANE = CHUNK + 2;                     // padded against bank conflicts
const uint STAGING_ROUNDS = CEIL_DIV(4 * CHUNK, THREADS);

shared uvec4 staged[TOKENS * PLANES * PLANE];
shared vec4 staged_totals[INTEGER ? TOKENS * CHUNK : 1];
shared float square_sums[TOKENS * SQUARE_PARTS];

float squares[TOKENS];
uint x_start = 0;

void stage_octet(const uint token, uint unit, uint octet, Octet value) {
#if TIER >= TIER_SUBGROUP
    if (INTEGER) {
        vec4 totals;
        uvec4 words;
        if (BYTES) {
            words.xy = to_bytes(value, totals);
            words.zw = subgroupShuffleXor(words.xy, 1);
        } else {
            words = to_shorts(value, totals);
        }
        if (!BYTES || octet % 2 == 0) staged[(token * PLANES + octet * PLANES / 4) * PLANE + unit] = words;
        if (octet == 0) staged_totals[token * CHUNK + unit] = totals;
        return;
    }
#endif
    UNROLLED(i, 2) staged[(token * PLANES + 2 * octet + i) * PLANE + unit] = floatBitsToUint(value[i]);
}

Octet load_octet(const uint token, uint octet, bool counts) {
    const Octet value = OCTET(x, x_start + token * UNITS * 4 + octet);
    if (!NORM) return value;
    if (counts) squares[token] += squares_of(value);
    return matrixCompMult(value, OCTET(norm, octet));
}

// Threads past the end repeat the last unit, so that no load waits behind a branch.
void stage_round(uint first_unit, uint round) {
    const uint octets = 4 * min(CHUNK, UNITS - first_unit);
    const uint wanted = round * THREADS + THREAD, i = min(wanted, octets - 4 + THREAD % 4);
#if TIER >= TIER_SUBGROUP
    // With several tokens, a whole subgroup past the end saves more by leaving.
    if (TOKENS > 1 && (round + 1) * THREADS > 4 * CHUNK && round * THREADS + gl_SubgroupID * SUBGROUP >= octets) return;
#endif
    UNROLLED(token, TOKENS) stage_octet(token, i / 4, i % 4, load_octet(token, 4 * first_unit + i, wanted < octets));
}

#if TIER >= TIER_SUBGROUP
// A subgroup transforms its own octets, and a block has several such parts. The last stages read all of those at once.
const uint PARTS = BLOCK / 8 / SUBGROUP, ROTATED_OCTETS = BLOCK > 0 ? 4 * UNITS : 1;
shared vec4 parts[2 * ROTATED_OCTETS];

#define ROTATED_OCTET(round) min((round) * THREADS + THREAD, 4 * UNITS - SUBGROUP + gl_SubgroupInvocationID)
#define HAS_OCTETS(round) ((round) * THREADS + gl_SubgroupID * SUBGROUP < 4 * UNITS)

void rotate_part(uint round) {
    const uint octet = ROTATED_OCTET(round);
    Octet value = matrixCompMult(load_octet(0, source_octet(octet, 4 * UNITS), HAS_OCTETS(round)), OCTET(w3, octet));
    value = own_butterflies(value, BLOCK);
    [[unroll]] for (uint bit = 1; bit < SUBGROUP; bit *= 2) value = butterfly(value, shuffled_octet(value, bit), bit);
    if (HAS_OCTETS(round)) UNROLLED(i, 2) parts[i * ROTATED_OCTETS + octet] = value[i];
}

void stage_rotated(uint round) {
    if (!HAS_OCTETS(round)) return;
    const uint octet = ROTATED_OCTET(round), first = octet & ~((PARTS - 1) * SUBGROUP);
    Octet value = ZERO_OCTET;
    UNROLLED(part, PARTS) {
        const float sign = bitCount(octet & part * SUBGROUP) % 2 == 0 ? 1.0 : -1.0;
        UNROLLED(i, 2) value[i] += sign * parts[i * ROTATED_OCTETS + first + part * SUBGROUP];
    }
    stage_octet(0, octet / 4, octet % 4, value);
}
#endif

void stage(uint first_unit, bool first_time) {
    if (BLOCK == 0) { ROUNDS_OF(round, STAGING_ROUNDS, stage_round(first_unit, round)) }
#if TIER >= TIER_SUBGROUP
    if (BLOCK > 0) {
        ROUNDS_OF(round, STAGING_ROUNDS, rotate_part(round))
        barrier();
        ROUNDS_OF(round, STAGING_ROUNDS, stage_rotated(round))
    }
#endif
    if (NORM && first_time && first_unit + CHUNK >= UNITS) UNROLLED(token, TOKENS) {
#if TIER >= TIER_SUBGROUP
        const float sum = subgroupAdd(squares[token]);
        if (subgroupElect()) square_sums[token * SQUARE_PARTS + gl_SubgroupID] = sum;
#else
        square_sums[token * SQUARE_PARTS + THREAD] = squares[token];
#endif
    }
}

float inverse_rms(uint token) {
    float sum = 0.0;
    for (uint part = 0; part < SQUARE_PARTS; ++part) sum += square_sums[token * SQUARE_PARTS + part];
    return inversesqrt(sum / float(32 * UNITS) + p.epsilon);
}
