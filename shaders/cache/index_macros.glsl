// layout.glsl's sizes and indices again, as macros. Past some number of calls, NVIDIA's compiler optimises a kernel
// another way, and attention without matrix cores is then six times slower. Time a kernel before moving it across.

#define has_minima(type) (type == TYPE_Q4_1 || type == TYPE_Q5_1)
#define has_fifth_bits(type) (type == TYPE_Q5_0 || type == TYPE_Q5_1)
#define has_scales(type) (type != TYPE_F32 && type != TYPE_F16 && !is_kvarn(type))
#define scale_octets(type) (has_minima(type) ? 4 : 8)
#define scale_words(type) (has_scales(type) ? CEIL_DIV(OCTETS, scale_octets(type)) : 0)
#define octet_words(type) (type == TYPE_F32 ? 8 : type == TYPE_F16 ? 4 : type == TYPE_Q8_0 ? 2 : 1)

#define code_words_of(type) (KV_HEADS * OCTETS * octet_words(type))
#define fifth_bits_start(type) (code_words_of(type) + KV_HEADS * scale_words(type))
#define token_words(type) (CEIL_DIV(fifth_bits_start(type) + (has_fifth_bits(type) ? KV_HEADS * OCTETS / 4 : 0), 4) * 4)

#define octet_index(type, token, head, octet) ((token) * (token_words(type) / octet_words(type)) + (head) * OCTETS + (octet))
#define scale_index(type, token, head, octet) \
    ((token) * token_words(type) + code_words_of(type) + (head) * scale_words(type) + (octet) / scale_octets(type))
#define fifth_bits_index(type, token, head, octet) \
    ((token) * token_words(type) + fifth_bits_start(type) + (head) * (OCTETS / 4) + (octet) / 4)
