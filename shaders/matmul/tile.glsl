// A workgroup's tile of a batched product.
// The grid is (tiles of tokens, tiles of rows, splits of the width). Each split writes a copy of y of its own.
// With ROUTED, the tokens are the slots of group_choices.comp. A gated product gathers its x by them.

layout(push_constant) uniform Parameters { PRODUCT_PARAMETERS; uint tokens, split_units; } p;

#include "../weights/read.glsl"

layout(constant_id = 13) const uint TILE_TOKENS = 64;
layout(constant_id = 14) const uint TILE_ROWS = 64;  // with GATED, half from each matrix
layout(constant_id = 15) const uint TILE_UNITS = 1;  // divides UNITS

const uint TILE_COLUMNS = GATED ? TILE_ROWS / 2 : TILE_ROWS;

uint tile_matrix, first_row, first_token, first_unit, end_unit;

void find_tile() {
    tile_matrix = MATRICES == 1 ? 0 : MATRIX_OF(GROUP.y);
    first_row = (GROUP.y - FIRST_GROUP_OF(tile_matrix)) * TILE_COLUMNS;
    first_token = GROUP.x * TILE_TOKENS;
    first_unit = GROUP.z * p.split_units;
    end_unit = min(first_unit + p.split_units, UNITS);
}

#define SLOT(token) ROUTING(p.tokens / TILE_TOKENS + (token))

uint x_row_of(uint tile_token) {
    const uint token = min(first_token + tile_token, p.tokens - 1);
    return ROUTED && GATED ? SLOT(token) & ~SPARE_SLOT : token;
}
