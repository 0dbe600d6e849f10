// What the attention kernels share. The lines above give the op's options, the types, BLOCK and the sizes as macros.
//
// A block keeps BLOCK tokens of one head *resident*, and the tokens that they meet are *streamed* past. Forward and the
// gradient of q keep queries resident; the gradients of k and v keep keys resident. So each result has one writer.

enum Slot { Q, K, V, OFFSETS, Y, LSE, DY, DQ, DK, DV, DELTA };

constexpr int THREADS = 128, WARPS = THREADS / WARP;
constexpr int WIDTH = HEADS * HEAD_SIZE, KV_WIDTH = KV_HEADS * HEAD_SIZE, SHARING = HEADS / KV_HEADS;

struct Tokens {
    Index start;      // of the sequence, among all rows
    int first, count; // the resident tokens, within the sequence
    int begin, end;   // the streamed tokens that any of them meets
    int ahead, behind;
    int head;

    DEVICE bool meet(int resident, int streamed) const {
        return streamed < end && streamed - resident <= ahead && resident - streamed <= behind;
    }
};

// Each warp checks them all for itself, so that no block touches memory on the word of bad offsets.
DEVICE bool offsets_fit(Frame f, const int *offsets, Index count, Index rows) {
    bool fit = count > 0 || rows == 0;
    if (!fit)
        raise_fault(f.args.control, FAULT_OFFSETS, LINE, 0, rows);
    for (Index i = lane_index(); i < count; i += WARP)
        if (!(i ? offsets[i] >= offsets[i - 1] : offsets[0] == 0) || (i == count - 1 && offsets[i] != rows)) {
            raise_fault(f.args.control, FAULT_OFFSETS, LINE, i, rows);
            fit = false;
        }
    return fold_lanes<Sum>(fit ? 0 : 1) == 0;
}

// Finds this block's tokens; false if it has none. Sequence s owns the places from start / BLOCK + s on.
template <bool KEYS_RESIDENT> DEVICE bool locate(Frame f, Tokens &t) {
    const int *offsets = (const int *)f[OFFSETS];
    const Index rows = ROWS, length = LENGTH, sequences = PACKED ? OFFSET_COUNT - 1 : rows / max(length, 1LL);
    if ((PACKED && !offsets_fit(f, offsets, sequences + 1, rows)) || rows == 0)
        return false;
    auto start = [&](Index sequence) { return PACKED ? (Index)offsets[sequence] : sequence * length; };
    constexpr int heads = KEYS_RESIDENT ? KV_HEADS : HEADS;
    // Under a causal mask, this order starts the longest blocks first.
    Index place = (KEYS_RESIDENT ? blockIdx.x : gridDim.x - 1 - blockIdx.x) / heads, low = 0;
    for (Index high = sequences; high - low > 1;) {
        Index middle = (low + high) / 2;
        if (start(middle) / BLOCK + middle <= place)
            low = middle;
        else
            high = middle;
    }
    Index own = start(low + 1) - start(low), first = (place - start(low) / BLOCK - low) * BLOCK;
    if (first >= own)
        return false;
    int past = (int)(WINDOW ? min(own, (Index)WINDOW) : own) - 1, future = CAUSAL ? 0 : past;
    t = {start(low), (int)first, (int)min(own - first, (Index)BLOCK)};
    t.ahead = KEYS_RESIDENT ? past : future;
    t.behind = KEYS_RESIDENT ? future : past;
    t.begin = max(t.first - t.behind, 0);
    t.end = (int)min(first + t.count + t.ahead, own);
    t.head = blockIdx.x % heads;
    return true;
}

DEVICE float score_of(float product) {
    if constexpr (SOFTCAP != 0)
        return tanhf(product * (SCALE / SOFTCAP)) * SOFTCAP;
    else
        return product * SCALE;
}

// The gradient of q.k, from the score, its weight and dy.v.
DEVICE float slope_of(float score, float weight, float along, float delta) {
    float slope = weight * (along - delta) * SCALE;
    if constexpr (SOFTCAP != 0)
        slope *= 1 - score * score * (1 / (SOFTCAP * SOFTCAP));
    return slope;
}

// Finite, so that a query which has met no key yet subtracts no infinities.
constexpr float LOWEST_SCORE = -3.4e38f;
