// How the attention kernels on matrix cores bring a tile of keys or values into shared memory, as f16.
// Threads carry it in registers meanwhile, so that the loads overlap other work. The includer declares `tiles`.

const uint ITEMS = TILE_KEYS * OCTETS, ROUNDS = CEIL_DIV(ITEMS, THREADS);
// A thread meets the same channels in every round, or in every few.
const uint CHANNEL_ROUNDS = CEIL_DIV(OCTETS, THREADS);

uvec4 carried[2][ROUNDS];
Channels carried_channels[2][CHANNEL_ROUNDS];

// Keys past the end repeat the last one, so that unused places are never read. Their weights are 0.
void load(const bool side, uint tile_start) {
    const uint first = min(tile_start, end_key - 1), first_token = first_token_of(side, tile_start);
    UNROLLED(round, ROUNDS) {
        const uint item = round * THREADS + THREAD, token = first_token + min(item / OCTETS, end_key - 1 - first);
        carried[uint(side)][round] = load_packed(side, token, kv_head, item % OCTETS);
    }
    UNROLLED(round, CHANNEL_ROUNDS) {
        const uint octet = (round * THREADS + THREAD) % OCTETS;
        carried_channels[uint(side)][round] = load_channels(side, first_token, kv_head, octet);
    }
}

void stage(const bool side, const uint first_line) {
    UNROLLED(round, ROUNDS) {
        const uint item = round * THREADS + THREAD;
        const uint at = (first_line + item / OCTETS) * STRIDE + item % OCTETS;
        if (ITEMS % THREADS != 0 && item >= ITEMS) continue;
        const Channels channels = carried_channels[uint(side)][round % CHANNEL_ROUNDS];
        tiles[at] = packed_to_halves(side, carried[uint(side)][round], channels, item % OCTETS);
    }
}
