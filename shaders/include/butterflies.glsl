// The stages of the Hadamard transform that need no shared memory.

// Those within an octet, with the factor that normalises a transform of that size.
Octet own_butterflies(Octet value, uint size) {
    UNROLLED(i, 2) {
        value[i] = value[i].xxzz + value[i].yyww * vec4(1, -1, 1, -1);
        value[i] = value[i].xyxy + value[i].zwzw * vec4(1, 1, -1, -1);
    }
    return Octet(value[0] + value[1], value[0] - value[1]) * inversesqrt(float(size));
}

// With the octet of the thread whose number differs in that bit.
Octet butterfly(Octet value, Octet other, const uint bit) { return other + value * ((THREAD & bit) == 0 ? 1.0 : -1.0); }

#if TIER >= TIER_SUBGROUP
Octet shuffled_octet(Octet value, const uint bit) {
    return Octet(subgroupShuffleXor(value[0], bit), subgroupShuffleXor(value[1], bit));
}
#endif
