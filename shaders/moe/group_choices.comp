#version 450
// Sorts a batch's choices by expert, in one workgroup. Each expert gets whole tiles of slots, as many as it needs, so
// any spread of tokens fits. A choice's slot may vary from run to run, but no result depends on it.
// Tiers: baseline

#include "../include/common.glsl"
#include "choices.glsl"

layout(push_constant) uniform Parameters { COMMON_PARAMETERS; uint count, tiles; } p;
layout(constant_id = 5) const uint EXPERTS = 8;
layout(constant_id = 6) const uint USED = 2;
layout(constant_id = 7) const uint TILE = 16;

INPUT(0, choices);
OUTPUT(1, routing);  // each tile's choice, or ~0; then each slot's token, or SPARE_SLOT
OUTPUT(2, slots);    // of each choice

shared uint counts[EXPERTS], next_slots[EXPERTS], names[EXPERTS], used_tiles;

void main() {
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
    barrier();
    for (uint i = THREAD; i < p.count; i += THREADS) {
        const uint choice = UVEC2(choices, i).x;
        if (atomicAdd(counts[place_of(choice)], 1) == 0) names[place_of(choice)] = choice;
    }
    barrier();
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) {
        uint first = 0;
        for (uint others = 0; others < expert; others += 8) UNROLLED(i, 8) {
            first += CEIL_DIV(counts[min(others + i, expert)], TILE) * uint(others + i < expert);
        }
        const uint end = first + CEIL_DIV(counts[expert], TILE);
        next_slots[expert] = first * TILE;
        for (uint tile = first; tile < end; ++tile) UINT(routing, tile) = names[expert];
        if (expert == EXPERTS - 1) used_tiles = end;
        for (uint slot = first * TILE + counts[expert]; slot < end * TILE; ++slot) UINT(routing, p.tiles + slot) = SPARE_SLOT;
    }
    barrier();
    for (uint tile = used_tiles + THREAD; tile < p.tiles; tile += THREADS) UINT(routing, tile) = ~0u;
    for (uint i = THREAD; i < p.count; i += THREADS) {
        const uint slot = atomicAdd(next_slots[place_of(UVEC2(choices, i).x)], 1);
        UINT(routing, p.tiles + slot) = i / USED;
        UINT(slots, i) = slot;
    }
}
