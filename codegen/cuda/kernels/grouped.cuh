// A GEMM for each group, all in one launch, with their sizes read on the device. A block makes one tile of the result,
// which lies within a group. While it multiplies one slab of k from shared memory, the next is on its way to registers.

constexpr int TILE_ROWS = 64, TILE_COLUMNS = 128, WARP_SIDE = 32; // two warps down, four across
constexpr int SLAB = A_FACTOR == F32 ? STEP : 2 * STEP, FACTOR_SIZE = SIZE_OF<A_FACTOR>;

// In bytes. The gap puts the lines that one access reads in different banks.
constexpr int LINE_PITCH = SLAB * FACTOR_SIZE + (A_FACTOR == F32 ? 16 : STEP * FACTOR_SIZE);

// Some lines of one group's part of an operand. In memory that is a matrix whose rows the groups divide, and whose rows
// the GEMM either SUMS or not. Where that does not give it its layout, it is a padded, transposed copy of one.
template <Type T, Type FACTOR, bool K_INNER, bool SUMS, int LINES, class Table> struct Operand {
    static constexpr int RUN = 16 / SIZE_OF<T>, PACKETS = LINES * SLAB / RUN / THREADS;
    static constexpr int SCALE_STEPS = Table::DEPTH == STEP ? SLAB / STEP : 1;
    static constexpr bool IS_COPY = K_INNER == SUMS;

    const char *data;
    Index pitch, lines, depth;
    Table table;
    Index first_scale_line, first_scale_step;
    Packet<16> packets[PACKETS];
    float scales[SCALE_STEPS];

    DEVICE Operand(const char *buffer, Table scale_table, Groups groups, Index group, Index columns, Index first_line)
        : table(scale_table) {
        const Index start = groups.start(group), size = groups.size(group);
        pitch = IS_COPY ? padded_start(groups.count, groups.rows) : columns;
        data = buffer + ((IS_COPY ? padded_start(group, start) : start * pitch) + first_line * (K_INNER ? pitch : 1)) *
                            SIZE_OF<T>;
        lines = (SUMS ? columns : size) - first_line;
        depth = !SUMS ? columns : IS_COPY ? (size + RUN - 1) / RUN * RUN : size;
        first_scale_line = (SUMS ? 0 : start) + first_line;
        first_scale_step = SUMS && Table::DEPTH ? first_run(group, start, max(Table::DEPTH, 1)) : 0;
    }

    // Neighbouring threads take neighbouring k.
    static DEVICE int line_of(int i) {
        const int packet = i * THREADS + threadIdx.x;
        return K_INNER ? packet / (SLAB / RUN) : packet / SLAB * RUN;
    }
    static DEVICE int k_of(int i) {
        const int packet = i * THREADS + threadIdx.x;
        return K_INNER ? packet % (SLAB / RUN) * RUN : packet % SLAB;
    }

    DEVICE void fetch(Index first) {
#pragma unroll
        for (int i = 0; i < PACKETS; i++) {
            const Index line = line_of(i), k = first + k_of(i);
            packets[i] = K_INNER ? read_run<T, RUN>(data, line * pitch + k, line < lines ? depth - k : 0)
                                 : read_run<T, RUN>(data, k * pitch + line, k < depth ? lines - line : 0);
        }
        if constexpr (Table::DEPTH != 0) {
#pragma unroll
            for (int step = 0; step < SCALE_STEPS; step++) {
                const Index k = first + step * STEP;
                const bool exists = threadIdx.x < min(lines, (Index)LINES) && k < depth;
                scales[step] =
                    exists ? table.at(first_scale_line + threadIdx.x, first_scale_step + k / Table::DEPTH) : 0;
            }
        }
    }

    DEVICE void deliver(char *slab, float (&slab_scales)[2][LINES]) const {
#pragma unroll
        for (int i = 0; i < PACKETS; i++) {
            char *to = slab + line_of(i) * LINE_PITCH + k_of(i) * FACTOR_SIZE;
            if constexpr (K_INNER) {
                convert<FACTOR, T, RUN>(packets[i]).write(to);
            } else {
                const Values<RUN> x = unpack<T, RUN>(packets[i]);
#pragma unroll
                for (int line = 0; line < RUN; line++)
                    store<FACTOR>(to + line * LINE_PITCH, 0, number(x.at[line]));
            }
        }
#pragma unroll
        for (int step = 0; step < SCALE_STEPS; step++)
            if (Table::DEPTH != 0 && threadIdx.x < LINES)
                slab_scales[step][threadIdx.x] = scales[step];
    }
};

struct alignas(16) Slab {
    char a[TILE_ROWS * LINE_PITCH], b[TILE_COLUMNS * LINE_PITCH];
    float a_scales[2][TILE_ROWS], b_scales[2][TILE_COLUMNS];
};

// A warp's sums, as two by four tiles of an mma.
using Sums = float[2][4][4];

DEVICE int row_of(int down, int i) {
    return warp_index() / 4 * WARP_SIDE + down * 16 + i / 2 * 8 + lane_index() / 4;
}

DEVICE int column_of(int across, int i) {
    return warp_index() % 4 * WARP_SIDE + across * 8 + lane_index() % 4 * 2 + i % 2;
}

DEVICE Fragment fragment_at(const char *slab, int line, int step) {
    Fragment fragment;
    fragment.read(slab + line * LINE_PITCH + (step * STEP + lane_index() % 4 * 8) * FACTOR_SIZE);
    return fragment;
}

// The tensor cores' own sums of FP8 are kept short, and are added up in FP32.
template <int DEPTH, Type A = A_FACTOR> DEVICE void multiply_slab(Sums &sums, const Slab &slab) {
    constexpr int SPAN = DEPTH == STEP ? 1 : SLAB / STEP;
#pragma unroll
    for (int tile = 0; tile < 8; tile++) {
        const int down = tile / 4, across = tile % 4,
                  line = warp_index() % 4 * WARP_SIDE + across * 8 + lane_index() / 4;
        float(&own)[4] = sums[down][across];
        if constexpr (A == F32) {
#pragma unroll
            for (int i = 0; i < 4; i++)
#pragma unroll 2
                for (int k = 0; k < SLAB; k += 4) {
                    const Values<4> a = load<F32, 4>(slab.a + row_of(down, i) * LINE_PITCH, k),
                                    b = load<F32, 4>(slab.b + column_of(across, i) * LINE_PITCH, k);
#pragma unroll
                    for (int j = 0; j < 4; j++)
                        own[i] = fmaf(a.at[j], b.at[j], own[i]);
                }
        } else {
#pragma unroll
            for (int step = 0; step < SLAB / STEP; step += SPAN) {
                float partial[4] = {};
#pragma unroll
                for (int s = step; s < step + SPAN; s++)
                    multiply_step<A, B_FACTOR>(IS_FP8 ? partial : own, fragment_at(slab.a, row_of(down, 0), s),
                                               fragment_at(slab.a, row_of(down, 2), s), fragment_at(slab.b, line, s));
#pragma unroll
                for (int i = 0; i < 4 && IS_FP8; i++)
                    own[i] += DEPTH ? partial[i] * slab.b_scales[step][column_of(across, i)] *
                                          slab.a_scales[step][row_of(down, i)]
                                    : partial[i];
            }
        }
    }
}

// Fprop and Dgrad take some tokens by an expert's weight; Wgrad sums over those tokens, to a stack of gradients.
template <class Gemm> DEVICE void multiply_groups(Frame f) {
    constexpr bool IS_WGRAD = Gemm::IS_WGRAD, IS_DGRAD = Gemm::IS_DGRAD;
    using Table = decltype(Gemm::a_scales(f));
    __shared__ Slab slab;
    const Index m = Gemm::m(f), n = Gemm::n(f), k = Gemm::k(f),
                first_column = (Index)(blockIdx.x % Gemm::TILES) * TILE_COLUMNS;
    const Groups tokens = {Gemm::offsets(f), Gemm::GROUPS, IS_WGRAD ? k : m};
    const Groups weights = {nullptr, Gemm::GROUPS, Gemm::GROUPS * (IS_WGRAD ? m : IS_DGRAD ? k : n)};
    const Run run = (IS_WGRAD ? weights : tokens).find_run(blockIdx.x / Gemm::TILES, TILE_ROWS);
    if (!run.rows || first_column >= n)
        return;
    Operand<A_TYPE, A_FACTOR, Gemm::A_K_INNER, IS_WGRAD, TILE_ROWS, Table> a(
        Gemm::a(f), Gemm::a_scales(f), tokens, run.group, IS_WGRAD ? m : k, run.first_row - run.group_row);
    Operand<B_TYPE, B_FACTOR, Gemm::B_K_INNER, IS_WGRAD || IS_DGRAD, TILE_COLUMNS, decltype(Gemm::b_scales(f))> b(
        Gemm::b(f), Gemm::b_scales(f), IS_WGRAD ? tokens : weights, run.group, IS_WGRAD || IS_DGRAD ? n : k,
        first_column);

    Sums sums = {};
    a.fetch(0);
    b.fetch(0);
    for (Index first = 0; first < a.depth; first += SLAB) {
        a.deliver(slab.a, slab.a_scales);
        b.deliver(slab.b, slab.b_scales);
        __syncthreads();
        a.fetch(first + SLAB);
        b.fetch(first + SLAB);
        if (warp_index() / 4 * WARP_SIDE < run.rows)
            multiply_slab<Table::DEPTH>(sums, slab);
        __syncthreads();
    }

    float seen = 0;
#pragma unroll
    for (int tile = 0; tile < 8; tile++)
#pragma unroll
        for (int i = 0; i < 4; i += Gemm::OUTPUT_LANE) {
            const int row = row_of(tile / 4, i);
            const Index column = first_column + column_of(tile % 4, i);
            if (row < run.rows && column < n)
                Gemm::finish(f, run.first_row + row, column, run.group,
                             each<Gemm::OUTPUT_LANE>([&](int j) { return sums[tile / 4][tile % 4][i + j]; }), {}, seen);
        }
    report_nonfinite(f, seen);
}
