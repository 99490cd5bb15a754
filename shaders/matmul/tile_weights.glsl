// The way of a tile's weights into shared memory. Threads carry the next slice in registers meanwhile.

#include "tile.glsl"

const uint WEIGHT_ITEMS = TILE_ROWS * TILE_UNITS, WEIGHT_ROUNDS = CEIL_DIV(WEIGHT_ITEMS, THREADS);

// The unit that a thread carries in one round.
struct Item {
    bool exists;
    uint round, tile_row, tile_unit, matrix, row;
};

Item item_of(const uint round) {
    const uint index = round * THREADS + THREAD;
    Item item;
    item.exists = WEIGHT_ITEMS % THREADS == 0 || index < WEIGHT_ITEMS;
    // Where they can, the rounds differ by constants.
    const uint own = THREADS % (BAND * TILE_UNITS) == 0 ? THREAD : index;
    item.round = round;
    item.tile_row = own / (BAND * TILE_UNITS) * BAND + own % BAND + (index - own) / TILE_UNITS;
    item.tile_unit = own / BAND % TILE_UNITS;
    item.matrix = !GATED                              ? tile_matrix
                  : WEIGHT_ITEMS % (2 * THREADS) == 0 ? 2 * round / WEIGHT_ROUNDS
                                                      : item.tile_row / TILE_COLUMNS;
    item.row = min(first_row + item.tile_row % TILE_COLUMNS, p.rows[tile_matrix] - 1);
    return item;
}

Packed carried[WEIGHT_ROUNDS];

#define EACH_ROUND(BODY) UNROLLED(round, WEIGHT_ROUNDS) { const Item item = item_of(round); if (item.exists) { BODY; } }

// Unless the product is gated, all rounds share one branch on the matrix.
void load_weights(uint unit) {
#define LOAD_ITEM(matrix, type) \
    carried[round] = load_unit(matrix, type, STORED_ROW(matrix, item.row), unit + item.tile_unit, 0)
#define LOAD_ALL(matrix, type) EACH_ROUND(LOAD_ITEM(matrix, type))
    if (GATED) { EACH_ROUND(if (item.matrix == 0) LOAD_ITEM(0u, TYPE0); else LOAD_ITEM(1u, TYPE1)) }
    else { WITH_MATRIX(tile_matrix, LOAD_ALL) }
}

// Each kernel decodes into its own layout of shared memory.
void stage_unit(const uint type, const Packed packed, const Decoded decoded, const Item item, uint page);

const bool ONE_TYPE =
    ((MATRICES > 1 ? TYPE1 ^ TYPE0 : 0) | (MATRICES > 2 ? TYPE2 ^ TYPE0 : 0) | (MATRICES > 3 ? TYPE3 ^ TYPE0 : 0)) == 0;

void stage_weights(uint unit, uint page) {
    UNROLLED(round, WEIGHT_ROUNDS) {
        const Item item = item_of(round);
#define STAGE_ITEM(matrix, type) \
        stage_unit(type, carried[round], decode_unit(type, carried[round], item.row, unit + item.tile_unit), item, page)
        if (item.exists) { WITH_MATRIX(ONE_TYPE ? 0 : item.matrix, STAGE_ITEM) }
    }
}
