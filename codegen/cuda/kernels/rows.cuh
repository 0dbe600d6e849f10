// The skeleton of a fused region. A generated `Part` says what happens to an element; the loops and barriers are here.
//
// A block takes a band of rows. First each warp works out the numbers that hold for a whole row, such as a norm's
// deviation, and leaves them in shared memory. Then the block sweeps the band in tiles, a row to a warp and N
// neighbouring columns to a lane, and writes the results. No wide value is kept between the two: it is computed again
// from inputs that the first pass left in cache, so a row can be of any width.

constexpr int THREADS = 256, WARPS = THREADS / WARP;

struct Band {
    Frame f;
    Index index, first_row;
    int rows;          // of this band, which at the end is shorter than the others
    int chunk, chunks; // blocks that share the band take its tiles in turn
    int stride;        // of `numbers`
    const float *numbers;
    char *scratch; // shared memory for one tile
};

struct Place {
    Index row, column;
    int band_row;
    const float *numbers;
};

// Folds term(column) over a row. The whole warp calls this, and all of it gets the result.
template <class Fold, int N, class Term> DEVICE Values<1> fold_row(Index width, Term term) {
    float total = Fold::start();
    for (Index column = lane_index() * N; column < width; column += WARP * N)
        fold_all_into<Fold>(total, term(column));
    return number(fold_lanes<Fold>(total));
}

template <int N, class Visit> DEVICE void for_tiles(const Band &band, Index width, Visit visit) {
    for (Index first = (Index)band.chunk * WARP * N; first < width; first += (Index)band.chunks * WARP * N)
        visit(first);
}

template <int N, class Visit> DEVICE void for_rows(const Band &band, Index first_column, Index width, Visit visit) {
    Index column = first_column + lane_index() * N;
    if (column < width)
        for (int row = warp_index(); row < band.rows; row += WARPS)
            visit(Place{band.first_row + row, column, row, band.numbers + row * band.stride});
}

template <Type T, int N> DEVICE void stage_tile(const Band &band, const Place &at, Values<N> x) {
    store<T>(band.scratch, (at.band_row * WARP + lane_index()) * N, x);
}

// Writes the staged tile with its columns as rows; each `group` rows make one matrix, whose rows are `pitch` long.
// A thread takes a column. Neighbouring threads read neighbouring elements of the tile, so no two meet in a bank.
template <Type T, int N, bool BATCHED>
DEVICE void write_transposed(const Band &band, char *buffer, Index first_column, Index width, Index group,
                             Index pitch) {
    constexpr int SIZE = SIZE_OF<T>, RUN = 16 / SIZE;
    auto element = [&](int row) {
        Packet<SIZE> packet;
        packet.read(band.scratch + (row * WARP * N + threadIdx.x) * SIZE);
        return packet;
    };
    Index column = first_column + threadIdx.x;
    __syncthreads();
    for (int row = 0; threadIdx.x < WARP * N && column < width && row < band.rows;) {
        Index whole_row = band.first_row + row, place = BATCHED ? whole_row % group : whole_row;
        Index index = ((BATCHED ? whole_row / group * width : 0) + column) * pitch + place;
        if (row + RUN <= band.rows && place + RUN <= group && index % RUN == 0) {
            Packet<16> run = {};
#pragma unroll
            for (int i = 0; i < RUN; i++)
                run.words[i * SIZE / 4] |= element(row + i).words[0] << (i * SIZE % 4 * 8);
            run.write(buffer + index * SIZE);
            row += RUN;
        } else {
            element(row++).write(buffer + index * SIZE);
        }
    }
    __syncthreads();
}

// Folds the warps' totals for a tile into this band's row of `partials`.
template <class Fold, int N>
DEVICE void write_partials(const Band &band, char *partials, Index first_column, Index width, Values<N> totals) {
    store<F32>(band.scratch, threadIdx.x * N, totals);
    __syncthreads();
    if (threadIdx.x < WARP * N && first_column + threadIdx.x < width) {
        Values<1> total = {};
        for (int warp = 0; warp < WARPS; warp++)
            fold_into<Fold>(total, load<F32, 1>(band.scratch, warp * WARP * N + threadIdx.x));
        store<F32>(partials, band.index * width + first_column + threadIdx.x, total);
    }
    __syncthreads();
}

// In the kernel after that one, the bands are folded in order.
template <class Fold, int N>
DEVICE Values<N> fold_partials(const char *partials, Index rows, int band_rows, Index width, Index column) {
    Values<N> total = {};
    for (Index band = 0; band * band_rows < rows; band++)
        fold_into<Fold>(total, load<F32, N>(partials, band * width + column));
    return total;
}

// One atomic for the block. The runtime clears the word at the start of the step.
DEVICE void write_amax(const Band &band, char *buffer, float amax) {
    amax = fold_lanes<Amax>(amax);
    if (lane_index() == 0)
        store<F32>(band.scratch, warp_index(), number(amax));
    __syncthreads();
    if (threadIdx.x == 0) {
        fold_all_into<Amax>(amax, load<F32, WARPS>(band.scratch, 0));
        atomicMax((int *)buffer, __float_as_int(amax));
    }
    __syncthreads();
}

// State is rewritten in place, by one block, unless the step has met a fault. An element may depend on those to its
// left, as in a history that shifts, so the block goes from right to left and reads before it writes.
template <Type T, class Compute>
DEVICE void rewrite_state(const Band &band, char *state, Index width, Compute compute) {
    for (int row = 0; band.chunk == 0 && row < band.rows; row++)
        for (Index first = (width - 1) / THREADS * THREADS; first >= 0; first -= THREADS) {
            Place at = {band.first_row + row, first + threadIdx.x, row, band.numbers + row * band.stride};
            Values<1> x = at.column < width ? compute(at) : Values<1>{};
            __syncthreads();
            if (at.column < width && band.f.args.control->fault == NO_FAULT)
                store<T>(state, at.row * width + at.column, x);
        }
}

DEVICE void report_nonfinite(Frame f, float seen) {
    if (__float_as_int(seen) >= INFINITY_BITS)
        atomicOr(&f.args.control->met_nonfinite, 1u);
}

// A GEMM works on whole buckets, so what lies beyond the true sizes is zeroed in every step.
template <Type T> DEVICE void zero_padding(char *buffer, Index rows, Index columns, Index padded_rows, Index pitch) {
    Index thread = (Index)blockIdx.x * THREADS + threadIdx.x, threads = (Index)gridDim.x * THREADS,
          gap = pitch - columns;
    for (Index i = thread; i < rows * gap; i += threads)
        Packet<SIZE_OF<T>>{}.write(buffer + (i / gap * pitch + columns + i % gap) * SIZE_OF<T>);
    for (Index at = rows * pitch * SIZE_OF<T> + 16 * thread; at < padded_rows * pitch * SIZE_OF<T>; at += 16 * threads)
        Packet<16>{}.write(buffer + at);
}

template <class Part> DEVICE void run_part(Frame f, float *numbers, char *scratch) {
    const Index rows = Part::rows(f), tasks = (rows + Part::BAND_ROWS - 1) / Part::BAND_ROWS * Part::CHUNKS;
    for (Index task = blockIdx.x; task < tasks; task += gridDim.x) {
        Index index = task / Part::CHUNKS, first_row = index * Part::BAND_ROWS;
        Band band = {f,
                     index,
                     first_row,
                     (int)min(rows - first_row, (Index)Part::BAND_ROWS),
                     (int)(task % Part::CHUNKS),
                     Part::CHUNKS,
                     Part::NUMBERS,
                     numbers,
                     scratch};
        for (int row = warp_index(); row < band.rows; row += WARPS)
            Part::prepare_row(f, first_row + row, numbers + row * Part::NUMBERS);
        __syncthreads();
        Part::write_band(f, band);
        __syncthreads();
    }
    Part::finish(f);
}
