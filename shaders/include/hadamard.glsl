// The normalised Hadamard transform, its own inverse, on runs of neighbouring threads' octets.

shared Octet exchanged[THREADS];

// The octet of the thread whose number differs in that bit.
Octet partners(Octet value, const uint bit) {
#if TIER >= TIER_SUBGROUP
    if (bit < SUBGROUP) return Octet(subgroupShuffleXor(value[0], bit), subgroupShuffleXor(value[1], bit));
#endif
    barrier();
    exchanged[THREAD] = value;
    barrier();
    return exchanged[THREAD ^ bit];
}

// Every thread must call this with the same `widest`. `size` is the thread's own: 0 for none, or a power of two from 8.
Octet hadamard(Octet value, uint size, const uint widest) {
    if (size > 0) {
        UNROLLED(i, 2) {
            value[i] = value[i].xxzz + value[i].yyww * vec4(1, -1, 1, -1);
            value[i] = value[i].xyxy + value[i].zwzw * vec4(1, 1, -1, -1);
        }
        value = Octet(value[0] + value[1], value[0] - value[1]) * inversesqrt(float(size));
    }
    [[unroll]] for (uint apart = 1; apart < widest / 8; apart *= 2) {
        const Octet other = partners(value, apart);
        if (apart < size / 8) value = other + value * ((THREAD & apart) == 0 ? 1.0 : -1.0);
    }
    return value;
}
