// Activations as 16-bit integers under a scale for each unit, split into high and low bytes. Two integer dot products
// then replace the decoding of four weights, and round 256 times less than 8-bit activations would.

// Four neighbouring threads pass the octets of a unit. Each gets two code words of high bytes, then two of low ones.
// The first gets the unit's `totals`: its scale, its sum, and the sum of each half.
uvec4 to_fixed_point(Octet value, out vec4 totals) {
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
    // Offsets meet the rounded values too. Otherwise rounding errors would grow with the codes, not the weights.
    int sum = int(sums.x + sums.y + sums.z + sums.w);
    sum += subgroupShuffleXor(sum, 1);
    const int other_half = subgroupShuffleXor(sum, 2);
    totals = scale * vec4(1, sum + other_half, sum, other_half);
    return bytes;
}

// Which of two pairs of integer sums a half of a unit goes to.
#define PAIR_OF(type, half_index) (scales_each_half(type) ? (half_index) : 0)

// Adds a unit's product to `sum`. Each of the `pairs` has a dot product with the high bytes, and one with the low.
float plus_unit(float sum, const uint type, vec4 scales, ivec2 pairs[2], vec4 totals) {
    const vec2 dots = vec2(pairs[0].x * 256 + pairs[0].y, pairs[1].x * 256 + pairs[1].y);
    sum = fma(totals.x, scales_each_half(type) ? dot(scales.xy, dots) : scales.x * dots.x, sum);
    if (!has_offsets(type)) return sum;
    return scales_each_half(type) ? fma(scales.z, totals.z, fma(scales.w, totals.w, sum)) : fma(scales.z, totals.y, sum);
}
