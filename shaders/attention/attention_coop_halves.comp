#version 450
// attention_coop.comp for decoding from an f16 cache, which is 7% faster without index_macros.glsl.

#define INDEX_BY_CALLS
#include "attention_coop.comp"
