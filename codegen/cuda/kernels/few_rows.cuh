// A GEMM of up to eight rows, with its prologue and its epilogue: for decoding, norm, cast and GEMM in one launch.
//
// The weights are read once, and bound the time. A block takes 32 of their lines, its warps share k, and the rows are
// the narrow side of an mma. Every block computes all of the input for itself, straight into the registers that the mma
// reads.

constexpr int LINES = 32, STEPS = 4, CHUNK = STEPS * STEP;

// Where a lane's eight elements of a step lie in the chunk. Unless each step has a scale of its own, FP8 weights go in
// pairs of steps, which are then one load of 16 bytes.
template <class Gemm>
constexpr int STEPS_AT_ONCE = SIZE_OF<B_TYPE> == 1 && Gemm::B_IS_ALIGNED && !Gemm::HAS_STEP_SCALES ? 2 : 1;

template <class Gemm> DEVICE int column_in_chunk(int step) {
    constexpr int RUN = STEPS_AT_ONCE<Gemm>;
    return step / RUN * RUN * STEP + (lane_index() % 4 * RUN + step % RUN) * 8;
}

// One chunk of a lane's line, and of the one 8 below.
struct Weights {
    Packet<8 * SIZE_OF<B_TYPE>> steps[STEPS][2];
};

template <class Gemm> DEVICE Weights read_weights(Frame f, Index line, Index first) {
    constexpr int RUN = STEPS_AT_ONCE<Gemm>, WORDS = 2 * SIZE_OF<B_TYPE>;
    Weights weights;
#pragma unroll
    for (int i = 0; i < 2 * STEPS / RUN; i++) {
        const Index own = line + i % 2 * 8, k = first + column_in_chunk<Gemm>(i / 2 * RUN);
        const auto run = read_run<B_TYPE, 8 * RUN, Gemm::B_IS_ALIGNED>(Gemm::b(f), own * Gemm::b_pitch(f) + k,
                                                                       own < Gemm::n(f) ? Gemm::k(f) - k : 0);
#pragma unroll
        for (int word = 0; word < RUN * WORDS; word++)
            weights.steps[i / 2 * RUN + word / WORDS][i % 2].words[word % WORDS] = run.words[word];
    }
    return weights;
}

// The input of one chunk, and if it has blocks the scale of each step.
struct Input {
    Fragment steps[STEPS];
    float scales[STEPS];
};

template <class Prologue, class Gemm> DEVICE Input read_input(Frame f, Place at, Index rows, Index depth, float &seen) {
    constexpr int DEPTH = decltype(Gemm::a_scales(f))::DEPTH;
    Values<8> x[STEPS];
    float amaxes[STEPS] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        x[step] = eight_at<Prologue::INPUT_LANE>(
            Place{at.row, at.column + column_in_chunk<Gemm>(step), at.band_row, at.numbers}, at.row < rows ? depth : 0,
            [&](const Place &place) { return Prologue::input(f, place, seen); });
        fold_all_into<Amax>(amaxes[DEPTH == STEP ? step : 0], x[step]);
    }
    Input input = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        if constexpr (Gemm::CASTS_BLOCKS) {
            const int code =
                scale_code<Gemm::RULE>(fold_lanes<Amax, 4>(amaxes[DEPTH == STEP ? step : 0]), Gemm::TARGET);
            x[step] = scaled(x[step], spread<8>(number(encode_by(code))), seen);
            input.scales[step] = decode<E8M0>(code);
        } else if constexpr (DEPTH != 0) {
            const Index first = at.column + step * STEP;
            input.scales[step] = at.row < rows && first < depth ? Gemm::a_scales(f).at(at.row, first / DEPTH) : 0;
        }
        input.steps[step] = convert<A_FACTOR, A_TYPE, 8>(pack<A_TYPE>(x[step]));
    }
    return input;
}

// The tensor cores' own sums are short, and are added up in FP32.
template <class Gemm>
DEVICE void multiply_chunk(Frame f, float (&sums)[4], const Input &input, const Weights &weights, Index line,
                           Index first) {
    constexpr int DEPTH = decltype(Gemm::b_scales(f))::DEPTH, SPAN = DEPTH == STEP ? 1 : STEPS;
    const Index n = Gemm::n(f), depth = Gemm::k(f);
#pragma unroll
    for (int step = 0; step < STEPS; step += SPAN) {
        float partial[4] = {};
#pragma unroll
        for (int s = step; s < step + SPAN; s++)
            multiply_step<B_FACTOR, A_FACTOR>(partial, convert<B_FACTOR, B_TYPE, 8>(weights.steps[s][0]),
                                              convert<B_FACTOR, B_TYPE, 8>(weights.steps[s][1]), input.steps[s]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if constexpr (DEPTH != 0) {
                const Index own = line + i / 2 * 8, k = first + step * STEP;
                const float input_scale =
                    __shfl_sync(ALL_LANES, input.scales[step], (lane_index() % 4 * 2 + i % 2) * 4);
                partial[i] = own < n && k < depth ? partial[i] * Gemm::b_scales(f).at(own, k / DEPTH) * input_scale : 0;
            }
            sums[i] += partial[i];
        }
    }
}

template <class Prologue, class Gemm> DEVICE void multiply_few_rows(Frame f) {
    __shared__ float numbers[WARPS * Prologue::NUMBERS + 1];
    // By warp, row and line. The gap spreads a warp's stores over the banks.
    __shared__ float totals[WARPS][WARPS][LINES + 4];
    const Index rows = Prologue::groups(f).rows, first_line = (Index)blockIdx.x * LINES;
    const int warp = warp_index(), lane = lane_index();
    if (warp < rows)
        Prologue::prepare_row(f, warp, 0, numbers + warp * Prologue::NUMBERS);
    __syncthreads();

    float sums[LINES / 16][4] = {}, seen = 0;

#pragma unroll 1
    for (Index first = warp * CHUNK; first < Gemm::k(f); first += WARPS * CHUNK) {
        const Place at = {lane / 4, first, lane / 4, numbers + lane / 4 * Prologue::NUMBERS};
        // As many tiles of weights as the registers hold are on their way while the input is computed.
        constexpr int AHEAD = STAYS_FP8 ? LINES / 16 : IS_FP8 ? 0 : 1;
        auto line = [&](int tile) { return first_line + tile * 16 + lane / 4; };
        Weights weights[LINES / 16];
#pragma unroll
        for (int tile = 0; tile < AHEAD; tile++)
            weights[tile] = read_weights<Gemm>(f, line(tile), first);
        const Input input = read_input<Prologue, Gemm>(f, at, rows, Gemm::k(f), seen);
#pragma unroll
        for (int tile = 0; tile < LINES / 16; tile++)
            multiply_chunk<Gemm>(f, sums[tile], input,
                                 tile < AHEAD ? weights[tile] : read_weights<Gemm>(f, line(tile), first), line(tile),
                                 first);
    }
#pragma unroll
    for (int i = 0; i < LINES / 4; i++)
        totals[warp][lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = sums[i / 4][i % 4];
    __syncthreads();

    if (warp < rows && first_line + lane < Gemm::n(f)) {
        float total = 0;
        for (int other = 0; other < WARPS; other++)
            total += totals[other][warp][lane];
        const Place at = {warp, first_line + lane, warp, numbers + warp * Prologue::NUMBERS};
        Gemm::finish(f, at.row, at.column, 0, number(total), Prologue::input_scale(at), seen);
    }
    report_nonfinite(f, seen);

    // The blocks share what the prologue stores for other kernels.
    Prologue::write_band(
        f, Band{{0, 0, 0, (int)rows}, f, 0, (int)blockIdx.x, (int)gridDim.x, Prologue::NUMBERS, numbers, nullptr});
    Prologue::finish(f);
}
