#version 450
// attention_coop.comp for decoding from an f16 cache, which alone is faster without index_macros.glsl, by 7%.

#define INDEX_BY_CALLS
#include "attention_coop.comp"
