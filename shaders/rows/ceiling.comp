#version 450
// Measures what a device can do at best: reading memory, or arithmetic from registers in the tier's fastest form.
// A thread reads ROUNDS 16-byte words, or runs ROUNDS products on each of CHAINS independent sums.
// Tiers: baseline subgroup coopmat

#include "../include/common.glsl"
#if TIER >= TIER_COOPMAT
#include "../include/coopmat.glsl"
#elif TIER >= TIER_SUBGROUP
#extension GL_EXT_integer_dot_product : require
#endif

layout(push_constant) uniform Parameters { COMMON_PARAMETERS; float factor; } p;
layout(constant_id = 5) const bool READ = false;
layout(constant_id = 6) const uint ROUNDS = 8;
layout(constant_id = 7) const uint CHAINS = 8;
layout(constant_id = 8) const bool INTEGER = false;  // dot products of four bytes, in the subgroup tier

INPUT(0, source);
OUTPUT(1, sink);

void main() {
    float total = 0.0;
    if (READ) {
        UNROLLED(round, ROUNDS) total += sum_of(VEC4(source, (GROUP.x * ROUNDS + round) * THREADS + THREAD));
#if TIER == TIER_SUBGROUP
    } else if (INTEGER) {
        int sums[4 * CHAINS];
        UNROLLED(i, 4 * CHAINS) sums[i] = int(i + THREAD);
        [[dont_unroll]] for (uint round = 0; round < ROUNDS; ++round) {
            UNROLLED(i, 4 * CHAINS) sums[i] += dotPacked4x8EXT(sums[i], floatBitsToInt(p.factor));
        }
        UNROLLED(i, 4 * CHAINS) total += float(sums[i]) * p.factor;
#endif
    } else {
#if TIER >= TIER_COOPMAT
        Sums sums[8];
        REPEAT_8(i, CHAINS, sums[i] = (Sums(float(i)));)
        const Left left = Left(float16_t(p.factor));
        const Right right = Right(float16_t(p.factor));
        [[dont_unroll]] for (uint round = 0; round < ROUNDS; ++round) {
            REPEAT_8(i, CHAINS, sums[i] = coopMatMulAdd(left, right, sums[i]);)
        }
        Sums own;
        REPEAT_8(i, CHAINS, own = sums[i]; EACH_ELEMENT(e, own) total += own[e];)
#else
        vec4 sums[CHAINS];
        UNROLLED(i, CHAINS) sums[i] = vec4(0, 1, 2, 3) + float(4 * i + THREAD);
        [[dont_unroll]] for (uint round = 0; round < ROUNDS; ++round) {
            UNROLLED(i, CHAINS) sums[i] = fma(sums[i], vec4(p.factor), vec4(1));
        }
        UNROLLED(i, CHAINS) total += sum_of(sums[i]);
#endif
    }
    if (total == 1e30) FLOAT(sink, 0) = total;  // never, but the compiler can't know
}
