// Flash attention on tensor cores, for 16-bit types and heads of 16 to 128. Each warp owns 16 resident tokens.
//
// In a 16x8 tile of sums, a lane holds two neighbouring columns of row lane / 4, and the same two of the row 8 below.

static_assert(BLOCK == 16 * WARPS && HEAD_SIZE % 16 == 0 && HEAD_SIZE <= 128, "a head must fit the registers");

constexpr int PITCH = 2 * HEAD_SIZE + 16; // bytes. The padding puts the eight rows of an ldmatrix in different banks
constexpr float LOG2_E = 1.44269504f;

template <int TOKENS> struct alignas(16) Tile {
    char bytes[TOKENS * PITCH];

    // Row r starts at the element start_of(r). Rows from `count` on are zeros. FP8 widens exactly.
    template <Type T, class Start> DEVICE void gather(const char *buffer, int count, Start start_of) {
        constexpr int PACKETS = HEAD_SIZE / 8;
        for (int i = threadIdx.x; i < TOKENS * PACKETS; i += THREADS) {
            Packet<16> packet = {};
            if (i / PACKETS < count) {
                const Index element = start_of(i / PACKETS) + i % PACKETS * 8;
                if constexpr (T == Q_TYPE)
                    packet.read(buffer + 2 * element);
                else
                    packet = pack<Q_TYPE>(load<T, 8>(buffer, element));
            }
            packet.write(bytes + i / PACKETS * PITCH + i % PACKETS * 16);
        }
    }

    DEVICE void fill(const char *buffer, Index first_row, int count, int width, int head) {
        gather<Q_TYPE>(buffer, count, [&](int row) { return (first_row + row) * width + head * HEAD_SIZE; });
    }

    DEVICE const char *at(int token, int element) const {
        return bytes + token * PITCH + 2 * element;
    }
};

// 16 rows by COLUMNS, across the warp.
template <int COLUMNS> struct Sums {
    float tiles[COLUMNS / 8][4];

    // visit(value, half, column, tile, i): `half` is 0 for the upper row of the lane and 1 for its lower.
    template <class Visit> DEVICE void for_each(Visit visit) {
#pragma unroll
        for (int tile = 0; tile < COLUMNS / 8; tile++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                visit(tiles[tile][i], i / 2, tile * 8 + lane_index() % 4 * 2 + i % 2, tile, i);
    }
};

DEVICE int resident_row(int half) {
    return warp_index() * 16 + half * 8 + lane_index() / 4;
}

DEVICE void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    if constexpr (Q_TYPE == BF16)
        ptx_mma_bf16(c, a, b0, b1);
    else
        ptx_mma_f16(c, a, b0, b1);
}

// resident . streamed, for every pair of tokens
template <int STREAM> DEVICE Sums<STREAM> pair_up(const Tile<BLOCK> &resident, const Tile<STREAM> &streamed) {
    const int lane = lane_index();
    Sums<STREAM> products = {};
#pragma unroll
    for (int element = 0; element < HEAD_SIZE; element += 16) {
        unsigned a[4], b[4];
        ptx_ldmatrix_x4(a, resident.at(warp_index() * 16 + lane % 16, element + lane / 16 * 8));
#pragma unroll
        for (int token = 0; token < STREAM; token += 16) {
            ptx_ldmatrix_x4(b, streamed.at(token + lane / 16 * 8 + lane % 8, element + lane / 8 % 2 * 8));
            mma(products.tiles[token / 8], a, b[0], b[1]);
            mma(products.tiles[token / 8 + 1], a, b[2], b[3]);
        }
    }
    return products;
}

// sums += weights * streamed. Two tiles of sums, rounded to 16 bits, are laid out just as an mma's first operand.
template <int STREAM>
DEVICE void add_weighted(Sums<HEAD_SIZE> &sums, const Sums<STREAM> &weights, const Tile<STREAM> &streamed) {
    const int lane = lane_index();
#pragma unroll
    for (int token = 0; token < STREAM; token += 16) {
        unsigned a[4], b[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            a[i] = encode_pair<Q_TYPE>(weights.tiles[token / 8 + i / 2][i % 2 * 2],
                                       weights.tiles[token / 8 + i / 2][i % 2 * 2 + 1]);
#pragma unroll
        for (int element = 0; element < HEAD_SIZE; element += 16) {
            ptx_ldmatrix_x4_trans(b, streamed.at(token + lane % 16, element + lane / 16 * 8));
            mma(sums.tiles[element / 8], a, b[0], b[1]);
            mma(sums.tiles[element / 8 + 1], a, b[2], b[3]);
        }
    }
}

template <Type T> DEVICE void store_sums(char *buffer, const Tokens &t, int width, Sums<HEAD_SIZE> &sums) {
    sums.for_each([&](float value, int half, int column, int tile, int i) {
        if (buffer && i % 2 == 0 && resident_row(half) < t.count)
            store<T>(buffer, (t.start + t.first + resident_row(half)) * width + t.head * HEAD_SIZE + column,
                     Values<2>{{value, sums.tiles[tile][i | 1]}});
    });
}

DEVICE Index statistic_index(const Tokens &t, int half) {
    return (t.start + t.first + resident_row(half)) * HEADS + t.head;
}

DEVICE float exponential_of(float x) {
    return exp2f(x * LOG2_E);
}

template <class Located> DEVICE void attend(Frame f, const Located &t) {
    constexpr int STREAM = HEAD_SIZE <= 96 ? 64 : 48; // all three tiles fit 48 KiB
    __shared__ Tile<BLOCK> q;
    __shared__ Tile<STREAM> k, v;
    q.gather<Q_TYPE>(f[Q], t.count, [&](int row) { return t.query_at(row); });
    Sums<HEAD_SIZE> sums = {};
    float top[2] = {LOWEST_SCORE, LOWEST_SCORE}, total[2] = {};
    for (int first = t.begin; first < t.end; first += STREAM) {
        k.gather<K_TYPE>(f[K], t.end - first, [&](int row) { return t.key_at(first + row); });
        v.gather<V_TYPE>(f[V], t.end - first, [&](int row) { return t.value_at(first + row); });
        __syncthreads();
        Sums<STREAM> scores = pair_up(q, k);
        float new_top[2] = {top[0], top[1]}, correction[2];
        scores.for_each([&](float &score, int half, int column, int, int) {
            score = t.sees(resident_row(half), first + column) ? score_of(score) : Max::start();
            new_top[half] = fmaxf(new_top[half], score);
        });
#pragma unroll
        for (int half = 0; half < 2; half++) {
            new_top[half] = fold_lanes<Max, 4>(new_top[half]);
            correction[half] = exponential_of(top[half] - new_top[half]);
            total[half] *= correction[half];
            top[half] = new_top[half];
        }
        scores.for_each(
            [&](float &score, int half, int, int, int) { total[half] += score = exponential_of(score - top[half]); });
        sums.for_each([&](float &sum, int half, int, int, int) { sum *= correction[half]; });
        add_weighted(sums, scores, v);
        __syncthreads();
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        total[half] = fold_lanes<Sum, 4>(total[half]);
        if (lane_index() % 4 == 0 && resident_row(half) < t.count)
            t.put_lse(f, resident_row(half), top[half] + logf(total[half]));
        total[half] = 1 / total[half];
    }
    sums.for_each([&](float sum, int half, int column, int tile, int i) {
        if (i % 2 == 0 && resident_row(half) < t.count)
            t.put(f, resident_row(half), column, Values<2>{{sum * total[half], sums.tiles[tile][i | 1] * total[half]}});
    });
}

constexpr int GRAD_STREAM = HEAD_SIZE <= 96 ? 32 : 16; // all four tiles fit 48 KiB

// From q.k in `weights` and dy.v in `slopes`, to the weights and the gradients of q.k. statistics(half, column) gives
// the query's log-sum-exp and delta.
template <class Statistics>
DEVICE void softmax_backward(const Tokens &t, int first, Sums<GRAD_STREAM> &weights, Sums<GRAD_STREAM> &slopes,
                             Statistics statistics) {
    weights.for_each([&](float &weight, int half, int column, int tile, int i) {
        bool meet = t.meet(t.first + resident_row(half), first + column);
        Values<2> query = statistics(half, column);
        float score = score_of(weight);
        weight = meet ? exponential_of(score - query.at[0]) : 0;
        slopes.tiles[tile][i] = meet ? slope_of(score, weight, slopes.tiles[tile][i], query.at[1]) : 0;
    });
}

DEVICE void attend_grad_queries(Frame f, const Tokens &t) {
    __shared__ Tile<BLOCK> q, dy;
    __shared__ Tile<GRAD_STREAM> k, v;
    q.fill(f[Q], t.start + t.first, t.count, WIDTH, t.head);
    dy.fill(f[DY], t.start + t.first, t.count, WIDTH, t.head);
    Values<2> statistics[2] = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        bool exists = resident_row(half) < t.count;
        float delta = 0;
        for (int element = lane_index() % 4 * 8; exists && element < HEAD_SIZE; element += 32) {
            Index index = statistic_index(t, half) * HEAD_SIZE + element;
            fold_all_into<Sum>(delta, mul(load<DY_TYPE, 8>(f[DY], index), load<Y_TYPE, 8>(f[Y], index)));
        }
        statistics[half] = {
            {exists ? load<F32, 1>(f[LSE], statistic_index(t, half)).at[0] : 0, fold_lanes<Sum, 4>(delta)}};
        if (exists && lane_index() % 4 == 0)
            store<F32>(f[DELTA], statistic_index(t, half), number(statistics[half].at[1]));
    }
    Sums<HEAD_SIZE> dq = {};
    for (int first = t.begin; first < t.end; first += GRAD_STREAM) {
        k.fill(f[K], t.start + first, t.end - first, KV_WIDTH, t.head / SHARING);
        v.fill(f[V], t.start + first, t.end - first, KV_WIDTH, t.head / SHARING);
        __syncthreads();
        Sums<GRAD_STREAM> weights = pair_up(q, k), slopes = pair_up(dy, v);
        softmax_backward(t, first, weights, slopes, [&](int half, int) { return statistics[half]; });
        add_weighted(dq, slopes, k);
        __syncthreads();
    }
    store_sums<DQ_TYPE>(f[DQ], t, WIDTH, dq);
}

DEVICE void attend_grad_keys(Frame f, const Tokens &t) {
    __shared__ Tile<BLOCK> k, v;
    __shared__ Tile<GRAD_STREAM> q, dy;
    __shared__ Values<2> statistics[GRAD_STREAM];
    k.fill(f[K], t.start + t.first, t.count, KV_WIDTH, t.head);
    v.fill(f[V], t.start + t.first, t.count, KV_WIDTH, t.head);
    Sums<HEAD_SIZE> dk = {}, dv = {};
    for (int head = t.head * SHARING; head < (t.head + 1) * SHARING; head++)
        for (int first = t.begin; first < t.end; first += GRAD_STREAM) {
            q.fill(f[Q], t.start + first, t.end - first, WIDTH, head);
            dy.fill(f[DY], t.start + first, t.end - first, WIDTH, head);
            if (threadIdx.x < GRAD_STREAM) {
                Index index = (t.start + min(first + (int)threadIdx.x, t.end - 1)) * HEADS + head;
                statistics[threadIdx.x] = {{load<F32, 1>(f[LSE], index).at[0], load<F32, 1>(f[DELTA], index).at[0]}};
            }
            __syncthreads();
            Sums<GRAD_STREAM> weights = pair_up(k, q), slopes = pair_up(v, dy);
            softmax_backward(t, first, weights, slopes, [&](int, int column) { return statistics[column]; });
            add_weighted(dk, slopes, q);
            add_weighted(dv, weights, dy);
            __syncthreads();
        }
    store_sums<DK_TYPE>(f[DK], t, KV_WIDTH, dk);
    store_sums<DV_TYPE>(f[DV], t, KV_WIDTH, dv);
}
