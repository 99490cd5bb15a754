#version 450
// Copies up to three matrices of each listed expert that lies in these parts of the host's. See expert_cache.glsl.
// A miss goes to its slot in the cache, if it has one. With GATHERS, every expert also goes to its own place in `gathered`.
// With AHEAD, the routing isn't known yet: `fetches` is the table, and the list is a range of all the experts.
// The grid is (shares of an expert, shares of the list, matrices).
// Tiers: baseline

#include "../include/common.glsl"

layout(push_constant) uniform Parameters {
    COMMON_PARAMETERS;
    uint word_stride;
    uvec3 first_experts;  // of each matrix's part
    uint entry_stride;
    uvec3 experts;
    uint first_entry;  // for AHEAD, like `entries`
    uvec3 words;       // of 16 bytes, in an expert
    uint entries;
} p;
layout(constant_id = 5) const bool GATHERS = false;  // with only one matrix
layout(constant_id = 6) const bool AHEAD = false;

INPUT(0, fetches);
INPUT(1, host0);
INPUT(2, host1);
INPUT(3, host2);
OUTPUT(4, cache0);
OUTPUT(5, cache1);
OUTPUT(6, cache2);
OUTPUT(7, gathered);

#include "expert_cache.glsl"

const uint IN_FLIGHT = 4;

void fetch(const uint matrix, uvec2 entry) {
    const uint words = p.words[matrix], expert = entry.x - p.first_experts[matrix];
    if (expert >= p.experts[matrix]) return;
    const bool is_missed = entry.y >= MISSED;
    const uint own = expert * words, cached = (entry.y & ~MISSED) * words;
    for (uint first = GROUP.x * THREADS + THREAD; first < words; first += IN_FLIGHT * p.word_stride) {
        uvec4 values[IN_FLIGHT];
        UNROLLED(j, IN_FLIGHT) {
            const uint word = min(first + j * p.word_stride, words - 1);
            values[j] = GATHERS && !is_missed ? UVEC4(cache0, cached + word)
                        : matrix == 0         ? UVEC4(host0, own + word)
                        : matrix == 1         ? UVEC4(host1, own + word)
                                              : UVEC4(host2, own + word);
        }
        UNROLLED(j, IN_FLIGHT) {
            const uint word = first + j * p.word_stride;
            if (word >= words) continue;
            if (GATHERS) UVEC4(gathered, own + word) = values[j];
            if (!is_missed || entry.y == NOWHERE) continue;
            if (matrix == 0) UVEC4(cache0, cached + word) = values[j];
            if (matrix == 1) UVEC4(cache1, cached + word) = values[j];
            if (matrix == 2) UVEC4(cache2, cached + word) = values[j];
        }
    }
}

void main() {
    const uint count = AHEAD ? p.entries : UINT(fetches, 0);
    for (uint i = GROUP.y; i < count; i += p.entry_stride) {
        const uvec2 entry =
            AHEAD ? uvec2(p.first_entry + i, UINT(fetches, FIRST_PLACE + p.first_entry + i)) : UVEC2(fetches, 1 + i);
        UNROLLED(matrix, GATHERS ? 1 : 3) if (matrix == GROUP.z) fetch(matrix, entry);
    }
}
