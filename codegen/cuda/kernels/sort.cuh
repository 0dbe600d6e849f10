// Sorts the choices of experts, stably and with no atomics. A block owns one expert, and each warp a share of the ids.
// First the warps count the ids below the expert's and equal to it, which tells each where its own places start.

enum Slot { IDS, PLACES, SOURCES, COUNTS };

constexpr int THREADS = 256, WARPS = THREADS / WARP;

// The sum over this lane and those below it.
DEVICE int running_total(int x) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int below = __shfl_sync(ALL_LANES, x, max(lane_index() - distance, 0));
        x += lane_index() >= distance ? below : 0;
    }
    return x;
}

// A bad id counts as 0, so that the order is still a permutation and later kernels stay within their buffers.
// Where the sort SKIPS other ranks' ids, they count as one past the last, which no block owns.
DEVICE int expert_at(Frame f, Index i) {
    const int id = ((const int *)f[IDS])[i];
    if (id >= FIRST && id < FIRST + GROUPS)
        return id - (int)FIRST;
    if (SKIPS)
        return GROUPS;
    raise_fault(f.args.control, FAULT_EXPERT, LINE, id, GROUPS);
    return 0;
}

DEVICE void sort(Frame f) {
    __shared__ int lower[WARPS], equal[WARPS];
    const Index count = COUNT, share = (count + WARPS - 1) / WARPS, begin = warp_index() * share,
                end = min(begin + share, count);
    const int expert = blockIdx.x;
    int below = 0, own = 0;
    for (Index i = begin + lane_index(); i < end; i += WARP) {
        const int id = expert_at(f, i);
        below += id < expert;
        own += id == expert;
        if (SKIPS && id == GROUPS && expert == 0)
            ((int *)f[PLACES])[i] = NO_ROW;
    }
    below = running_total(below);
    own = running_total(own);
    if (lane_index() == WARP - 1) {
        lower[warp_index()] = below;
        equal[warp_index()] = own;
    }
    __syncthreads();

    int next = 0, total = 0;
    for (int warp = 0; warp < WARPS; warp++) {
        next += lower[warp] + (warp < warp_index() ? equal[warp] : 0);
        total += equal[warp];
    }
    if (threadIdx.x == 0 && f[COUNTS])
        ((int *)f[COUNTS])[expert] = total;
    for (Index first = begin; first < end && equal[warp_index()]; first += WARP) {
        const Index i = first + lane_index();
        const bool is_own = i < end && expert_at(f, i) == expert;
        const int rank = running_total(is_own);
        if (is_own) {
            ((int *)f[PLACES])[i] = next + rank - 1;
            if (f[SOURCES] && next + rank <= ROOM)
                ((int *)f[SOURCES])[next + rank - 1] = (int)i;
        }
        next += __shfl_sync(ALL_LANES, rank, WARP - 1);
    }
}
