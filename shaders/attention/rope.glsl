// RoPE on one octet of a head. The includer has ROPE_PARAMETERS in `p`, and declares `turns`, which has each pair's
// angle per position as a 64-bit fraction of a turn. For images, a word for each pair follows, with its axis.

layout(constant_id = 30) const uint ROPE_PAIRS = 32;
layout(constant_id = 31) const bool ROPE_HALVES = false;  // pair (j, j + ROPE_PAIRS) instead of (2j, 2j + 1)
layout(constant_id = 24) const uint TEMPERATURE_SPAN = 0;  // queries grow after each such run of positions
layout(constant_id = 28) const bool SHIFTED = false;       // whether images may have taken fewer positions than tokens
layout(constant_id = 29) const uint CELL = 0;              // for an image's tokens, the side of a cell; see grid.glsl

#include "../include/grid.glsl"

// In an image, a pair turns with the image's start, to which axis 1 adds the token's row and axis 2 its column.
uint turning_position(uint position, uint pair) {
    if (CELL > 0) {
        const uint axis = UINT(turns, 2 * ROPE_PAIRS + pair);
        const uvec2 place = grid_place(position, max(CELL, 1));
        position = STEP(grid_start) + (axis == 1 ? place.x : axis == 2 ? place.y : 0);
    }
    return SHIFTED ? position - STEP(rope_lag) : position;
}

// Integer turns wrap exactly, where an f32 angle would be 0.06 radians off past a million positions.
vec2 cos_and_sin(uint position, uint pair) {
    position = turning_position(position, pair);
    const uvec2 rate = UVEC2(turns, pair);
    uint carry, ignored;
    umulExtended(position, rate.x, carry, ignored);
    const float angle = float(int(position * rate.y + carry)) * (6.283185307179586 / 4294967296.0);
    return vec2(cos(angle), sin(angle)) * p.rope_magnitude;
}

float query_scale(uint position) {
    if (TEMPERATURE_SPAN == 0) return p.query_scale;
    return p.query_scale * (1.0 + p.temperature * log(float(1 + position / max(TEMPERATURE_SPAN, 1))));
}

bool is_turned(uint octet) { return octet < ROPE_PAIRS / 4; }

// The octet with the other half of each pair, for ROPE_HALVES.
uint partner_of(uint octet) { return octet < ROPE_PAIRS / 8 ? octet + ROPE_PAIRS / 8 : octet - ROPE_PAIRS / 8; }

Octet turned(Octet value, Octet partner, uint position, uint octet) {
    if (ROPE_HALVES) {
        if (octet < ROPE_PAIRS / 8) partner = -partner;
        UNROLLED(i, 8) {
            const vec2 turn = cos_and_sin(position, (octet * 8 + i) % ROPE_PAIRS);
            value[i / 4][i % 4] = dot(turn, vec2(value[i / 4][i % 4], partner[i / 4][i % 4]));
        }
    } else {
        UNROLLED(i, 2) {
            const vec4 turn =
                vec4(cos_and_sin(position, octet * 4 + 2 * i), cos_and_sin(position, octet * 4 + 2 * i + 1));
            value[i] = value[i] * turn.xxzz + value[i].yxwz * turn.yyww * vec4(-1, 1, -1, 1);
        }
    }
    return value;
}
