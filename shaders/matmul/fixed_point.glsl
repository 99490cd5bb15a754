// Activations as integers under a scale for each unit, so that integer dot products replace the decoding of weights.
//
// Four neighbouring threads pass the octets of a unit, and each gets its own octet's code words. The first also gets the
// unit's `totals`: its scale, its sum, and the sum of each half.

// Adding this leaves a rounded value in the low bits of a float.
const float ROUNDER = 12582912.0;

// Returns each value plus `bias` in 16 bits.
uvec4 to_fixed_point(Octet value, const float largest, const float bias, out vec4 totals) {
    float peak = max_of(max(abs(value[0]), abs(value[1])));
    UNROLLED(i, 2) peak = max(peak, subgroupShuffleXor(peak, 1 + i));
    const float scale = max(peak, 1e-30) / largest;
    uvec4 shorts, sums = uvec4(0);
    UNROLLED(i, 2) {
        const uvec4 rounded = floatBitsToUint(fma(value[i], vec4(1.0 / scale), vec4(ROUNDER + bias)));
        sums += rounded - floatBitsToUint(ROUNDER + bias);
        UNROLLED(j, 2) shorts[2 * i + j] = bitfieldInsert(rounded[2 * j], rounded[2 * j + 1], 16, 16);
    }
    // Offsets meet the rounded values too. Otherwise rounding errors would grow with the codes, not the weights.
    int sum = int(sums.x + sums.y + sums.z + sums.w);
    sum += subgroupShuffleXor(sum, 1);
    const int other_half = subgroupShuffleXor(sum, 2);
    totals = scale * vec4(1, sum + other_half, sum, other_half);
    return shorts;
}

uvec2 high_bytes(uvec4 shorts) { return shorts.xz >> 8 & 0x00FF00FFu | shorts.yw & 0xFF00FF00u; }
uvec2 low_bytes(uvec4 shorts) { return shorts.xz & 0x00FF00FFu | shorts.yw << 8 & 0xFF00FF00u; }

uvec2 to_bytes(Octet value, out vec4 totals) { return low_bytes(to_fixed_point(value, 127.0, 0.0, totals)); }

// Two code words of high bytes, then two of low ones. Of a value plus 128, the high byte and the low less 128 are signed.
uvec4 to_shorts(Octet value, out vec4 totals) {
    const uvec4 shorts = to_fixed_point(value, 32512.0, 128.0, totals);
    return uvec4(high_bytes(shorts), low_bytes(shorts) ^ 0x80808080u);
}
