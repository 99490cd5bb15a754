// Where a sequence's tokens lie in the bound segment. The includer declares `step_state`, and SEGMENT_PARAMETERS in `p`.
//
// The pool's segments are equal, and a sequence fills them in turn from any one. So each holds one range of its
// positions, in pages that its table names. A ring has no pool: each slot has a share of every segment.

// The first of the sequence's positions that belong to this segment.
uint segment_position() {
    if (p.pool_tokens == 0) return p.segment_start;
    const uint offset = STEP(pool_offset);
    return p.segment_start + (p.segment_start < offset ? p.pool_tokens : 0) - offset;
}

uint page_in(uint table_start, uint position) { return UINT(step_state, table_start + (position >> p.page_shift)); }

uint place_in_page(uint page, uint position) {
    return (page << p.page_shift) + (position & (1u << p.page_shift) - 1) - p.segment_start;
}

uint place_in_ring(uint slot, uint position) { return slot * p.segment_tokens + position - p.segment_start; }

uint place_in_segment(uint position) {
    if (p.pool_tokens == 0) return place_in_ring(STEP(slot), position);
    return place_in_page(page_in(STEP(table_start), position), position);
}
