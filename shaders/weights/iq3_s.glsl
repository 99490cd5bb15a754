// IQ3_S: an f16 factor; a codebook index for each 4 values, as 64 bytes and 8 bytes of ninth bits; 32 bytes of signs;
// a nibble for each unit's scale.

const Format IQ3_S_FORMAT = Format(8, 110, 0, 3, 0, 3, 2);

#ifdef REPACKING
void IQ3_S_pack(inout Packed packed, uint block, uint unit) {
    packed.factor = source_half(block);
    packed.words.xy = source_pair(block + 2 + unit * 8);
    packed.tail = uvec3(source_pair(block + 66), source_word(block + 106));
    UNROLLED(quad, 8) packed.words.z |= spread(source_word(block + 74 + unit * 4) >> quad * 4) << quad;
}
#else
vec4 IQ3_S_scales(const Packed packed, uint unit) {
    return vec4(vec2(factor_of(packed.factor) * float(1 + 2 * (packed.tail.z >> unit * 4 & 15u))), 0, 0);
}

Codes IQ3_S_codes(const Packed packed, uint unit) {
    Codes codes;
    UNROLLED(quad, 8) {
        const uint index = byte_of(packed.words.xy, quad) | byte_of(packed.tail.xy, unit) << 8 - quad & 256u;
        codes[quad] = negated_where(FOUR_OF(IQ3_S, index), packed.words.z >> quad & LOW_BITS);
    }
    return codes;
}
#endif
