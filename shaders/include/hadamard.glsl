// The normalised Hadamard transform, its own inverse, on runs of neighbouring threads' octets.

#include "butterflies.glsl"

shared Octet exchanged[THREADS];

// The octet of the thread whose number differs in that bit.
Octet partners(Octet value, const uint bit) {
#if TIER >= TIER_SUBGROUP
    if (bit < SUBGROUP) return shuffled_octet(value, bit);
#endif
    barrier();
    exchanged[THREAD] = value;
    barrier();
    return exchanged[THREAD ^ bit];
}

// Every thread must call this with the same `widest`. `size` is the thread's own: 0 for none, or a power of two from 8.
Octet hadamard(Octet value, uint size, const uint widest) {
    if (size > 0) value = own_butterflies(value, size);
    [[unroll]] for (uint apart = 1; apart < widest / 8; apart *= 2) {
        const Octet other = partners(value, apart);
        if (apart < size / 8) value = butterfly(value, other, apart);
    }
    return value;
}
