// Checks a step's offsets, positions and pages, and finds each token's row in a paged cache. One block does it all, a
// warp for each sequence. If anything is wrong, the first slot is -1. The lines above give the constants and sizes.

enum Slot { POSITIONS, PAGES, OFFSETS, SLOTS };

constexpr int THREADS = 256, WARPS = THREADS / WARP;

DEVICE bool holds(Frame f, bool condition, Fault fault, Index value, Index limit) {
    if (!condition)
        raise_fault(f.args.control, fault, LINE, value, limit);
    return condition;
}

DEVICE bool in_all_lanes(bool condition) {
    return fold_lanes<Sum>(condition ? 0 : 1) == 0;
}

DEVICE bool place_sequence(Frame f, const int *pages, Index first, Index end) {
    const int *positions = (const int *)f[POSITIONS];
    const Index start = positions[first], last = start + end - first - 1, capacity = (TABLE_WIDTH)*PAGE_SIZE;
    bool fit = true;
    for (Index row = first + lane_index(); row < end && fit; row += WARP)
        fit = holds(f, start >= 0 && positions[row] == start + row - first, FAULT_POSITION, positions[row], row);
    if (!in_all_lanes(fit) || !holds(f, last < capacity, FAULT_CACHE_FULL, last, capacity))
        return false;
    const Index first_page = WINDOW ? max(start - WINDOW + 1, 0LL) / PAGE_SIZE : 0;
    for (Index page = first_page + lane_index(); page <= last / PAGE_SIZE && fit; page += WARP)
        fit = holds(f, pages[page] >= 0 && pages[page] < PAGE_COUNT, FAULT_PAGE, pages[page], PAGE_COUNT);
    if (!in_all_lanes(fit))
        return false;
    for (Index row = first + lane_index(); row < end; row += WARP)
        ((int *)f[SLOTS])[row] = pages[positions[row] / PAGE_SIZE] * PAGE_SIZE + positions[row] % PAGE_SIZE;
    return true;
}

DEVICE void cache_slots(Frame f) {
    __shared__ int warp_fits[WARPS];
    const int *offsets = (const int *)f[OFFSETS];
    const Index rows = ROWS, count = OFFSET_COUNT;
    bool fit = offsets_fit(f.args.control, LINE, offsets, count, rows);
    for (Index sequence = warp_index(); sequence + 1 < count && fit; sequence += WARPS)
        if (offsets[sequence] < offsets[sequence + 1])
            fit = place_sequence(f, (const int *)f[PAGES] + sequence * (TABLE_WIDTH), offsets[sequence],
                                 offsets[sequence + 1]);
    if (lane_index() == 0)
        warp_fits[warp_index()] = fit;
    __syncthreads();
    for (int warp = 0; warp < WARPS && threadIdx.x == 0 && rows; warp++)
        if (!warp_fits[warp])
            *(int *)f[SLOTS] = -1;
}
