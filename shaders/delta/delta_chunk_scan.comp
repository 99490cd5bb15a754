#version 450
// The delta rule over each span of a batch, a chunk after another, with the state in matrices throughout.
// See chunks.glsl. A subgroup owns MATRIX_M values of a head. A thread carries one key's words of the next record.
// Tiers: coopmat2

#include "../include/common.glsl"
#include "../include/coopmat.glsl"
#extension GL_NV_cooperative_matrix2 : require
#include "delta.glsl"
#include "chunks.glsl"

INPUT(1, records);
OUTPUT(2, state);
OUTPUT(3, results);

const uint BLOCKS = SIZE / MATRIX_N, STRIDE = KEY_WORDS + 1, OTHERS = DECAY_AT + 1 - FACTORS_AT;
const uint STAGED_FACTORS = SIZE * STRIDE, PAGE = STAGED_FACTORS + OTHERS;

shared uvec4 staged[2 * PAGE];  // [key][plane][octet of tokens], and then the rest of the record

uvec4 carried[KEY_WORDS + 1];
Sums owned[16], changes;

#define FIRST_VALUE ((GROUP.x * (THREADS / SUBGROUP) + gl_SubgroupID) * MATRIX_M)
#define OWN_RESULTS(chunk) results_float, RESULTS_OF(chunk, GROUP.y) + FIRST_VALUE, VALUE_HEADS * SIZE, BY_COLUMN
#define OWN_STATE(start, i) state_float, (start) + (i) * MATRIX_N * SIZE + FIRST_VALUE, SIZE, BY_COLUMN

void load(uint chunk) {
    const uint record = RECORD_OF(chunk, GROUP.y);
    UNROLLED(i, KEY_WORDS) carried[i] = UVEC4(records, record + i * SIZE + THREAD);
    carried[KEY_WORDS] = UVEC4(records, record + FACTORS_AT + min(THREAD, OTHERS - 1));
}

void stage(uint page) {
    UNROLLED(i, KEY_WORDS) staged[page + THREAD * STRIDE + i] = carried[i];
    if (THREAD < OTHERS) staged[page + STAGED_FACTORS + THREAD] = carried[KEY_WORDS];
}

Right staged_block(uint page, const uint plane, const uint i) {
    Right block;
    const uint at = page + i * MATRIX_N * STRIDE + plane * CHUNK_OCTETS;
    if (plane == K_PLANE) coopMatLoad(block, staged, at, STRIDE, BY_COLUMN);
    else coopMatLoad(block, staged, at, STRIDE, BY_ROW);
    return block;
}

// Leaves the next chunk's U in `changes`. It can't be loaded sooner: lavapipe takes a copy of a matrix for the original.
Sums scan(uint page, uint next) {
    Sums outputs = ZERO_SUMS;
    Left rounded;
    REPEAT_16(i, BLOCKS,
        rounded = (Left(owned[i]));
        changes = coopMatMulAdd(rounded, staged_block(page, W_PLANE, i), changes);
        outputs = coopMatMulAdd(rounded, staged_block(page, Q_PLANE, i), outputs);)
    rounded = Left(changes);
    coopMatLoad(changes, OWN_RESULTS(next));
    const float decay = uintBitsToFloat(staged[page + PAGE - 1].x);
    REPEAT_16(i, BLOCKS, owned[i] = coopMatMulAdd(rounded, staged_block(page, K_PLANE, i), owned[i] * decay);)
    Right factors;
    coopMatLoad(factors, staged, page + STAGED_FACTORS, CHUNK_OCTETS, BY_COLUMN);
    return coopMatMulAdd(rounded, factors, outputs) * inversesqrt(float(SIZE));
}

void main() {
    step_span = p.first_span + GROUP.z;
    const uint count = STEP(count), first = first_chunk(CHUNK), end = first + CEIL_DIV(count, CHUNK);
    if (count == 0) return;
    const uint before = STATE_START(STEP(position), GROUP.y), after = STATE_START(STEP(position) + count, GROUP.y);
    // Never true: validation misreads a buffer that only matrices touch.
    if (p.spans == 0) FLOAT(state, 0) = FLOAT(results, 0) += FLOAT(state, 0);
    load(first);
    coopMatLoad(changes, OWN_RESULTS(first));
    REPEAT_16(i, BLOCKS, owned[i] = ZERO_SUMS;)
    if (STEP(position) > 0) { REPEAT_16(i, BLOCKS, coopMatLoad(owned[i], OWN_STATE(before, i));) }

    uint page = 0;
    [[dont_unroll]] for (uint chunk = first; chunk < end; ++chunk, page = PAGE - page) {
        stage(page);
        // Past the end, the last chunk is loaded again: cheaper than a branch in the loop.
        const uint next = min(chunk + 1, end - 1);
        load(next);
        barrier();
        const Sums outputs = scan(page, next);
        coopMatStore(outputs, OWN_RESULTS(chunk));
    }
    REPEAT_16(i, BLOCKS, coopMatStore(owned[i], OWN_STATE(after, i));)
}
