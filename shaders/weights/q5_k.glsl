// Q5_K: Q4_K with 32 more bytes before the nibbles. Bit u of byte i is the fifth bit of value i in unit u.

const Format Q5_K_FORMAT = Format(8, 176, 1, 1, 1, 0, 0);

#ifdef REPACKING
void Q5_K_pack(inout Packed packed, uint block, uint unit) {
    Q4_K_pack(packed, block + 32, unit);
    packed.header[0] = source_piece(block);
    UNROLLED(quad, 8) put_codes(packed, quad, 5, source_bits(block + 16, unit, quad) << 4);
}
#else
vec4 Q5_K_scales(const Packed packed, uint unit) { return Q4_K_scales(packed, unit); }

Codes Q5_K_codes(const Packed packed, uint unit) { return plain_codes(packed, 5); }
#endif
