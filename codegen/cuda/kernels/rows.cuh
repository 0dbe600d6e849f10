// The skeleton of a fused region. A generated `Part` says what happens to an element; the loops and barriers are here.
//
// A block takes a band of rows. First each warp works out the numbers that hold for a whole row, such as a norm's
// deviation, and leaves them in shared memory. Then the block sweeps the band in tiles, a row to a warp and N
// neighbouring columns to a lane, and writes the results. No wide value is kept between the two: it is computed again
// from inputs that the first pass left in cache, so a row can be of any width. A band never spans two groups.

constexpr int THREADS = 256, WARPS = THREADS / WARP;

struct Band : Run {
    Frame f;
    Index index;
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

// Writes the staged tile with its columns as rows, which are `pitch` long. With BATCHES, each `batch` rows make one
// matrix. With PADDED_GROUPS, each group starts at its padded place, and zeros fill its last 16 bytes. A thread takes a
// column. Neighbouring threads read neighbouring elements of the tile, so no two meet in a bank.
enum Transposition { ONE_MATRIX, BATCHES, PADDED_GROUPS };

template <Type T, int N, Transposition KIND>
DEVICE void write_transposed(const Band &band, char *buffer, Index first_column, Index width, Index batch,
                             Index pitch) {
    constexpr int SIZE = SIZE_OF<T>, RUN = 16 / SIZE;
    constexpr bool BATCHED = KIND == BATCHES, PADS = KIND == PADDED_GROUPS;
    const Index shift = PADS ? padded_start(band.group, band.group_row) - band.group_row : 0;
    auto element = [&](int row) {
        Packet<SIZE> packet = {};
        if (!PADS || row < band.rows)
            packet.read(band.scratch + (row * WARP * N + threadIdx.x) * SIZE);
        return packet;
    };
    Index column = first_column + threadIdx.x;
    __syncthreads();
    for (int row = 0; threadIdx.x < WARP * N && column < width && row < band.rows;) {
        Index whole_row = band.first_row + row, place = BATCHED ? whole_row % batch : whole_row + shift;
        Index index = ((BATCHED ? whole_row / batch * width : 0) + column) * pitch + place;
        if (PADS || (row + RUN <= band.rows && place + RUN <= batch && index % RUN == 0)) {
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
DEVICE Values<N> fold_partials(const char *partials, Groups groups, Index group, int band_rows, Index width,
                               Index column) {
    const Index first = first_run(group, groups.start(group), band_rows), rows = groups.size(group);
    Values<N> total = {};
    for (Index band = 0; band * band_rows < rows; band++)
        fold_into<Fold>(total, load<F32, N>(partials, (first + band) * width + column));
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
        atomicMax((int *)buffer + band.group, __float_as_int(amax));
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
            bool writes = band.f.args.control->fault == NO_FAULT && band.f.args.control->any_fault == NO_FAULT;
            if (at.column < width && writes)
                store<T>(state, at.row * width + at.column, x);
            if (at.column == 0 && (!writes || x.at[0] == 0))
                atomicOr(&band.f.args.control->has_empty_history, 1u);
        }
}

DEVICE void report_nonfinite(Frame f, float seen) {
    if (__float_as_int(seen) >= INFINITY_BITS) {
        atomicOr(&f.args.control->met_nonfinite, 1u);
        atomicOr(&f.args.control->alarm, 1u);
    }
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
    const Groups groups = Part::groups(f);
    const Index window = Part::launch_rows(f) / Part::BAND_ROWS, first = f.args.chunk * window; // in bands
    const Index end = window ? min(first + window, groups.runs(Part::BAND_ROWS)) : groups.runs(Part::BAND_ROWS);
    for (Index task = first * Part::CHUNKS + blockIdx.x; task < end * Part::CHUNKS; task += gridDim.x) {
        const Index index = task / Part::CHUNKS;
        const Band band = {groups.find_run(index, Part::BAND_ROWS),
                           f,
                           index,
                           (int)(task % Part::CHUNKS),
                           Part::CHUNKS,
                           Part::NUMBERS,
                           numbers,
                           scratch};
        if (!band.rows)
            continue;
        for (int row = warp_index(); row < band.rows; row += WARPS)
            Part::prepare_row(f, band.first_row + row, band.group, numbers + row * Part::NUMBERS);
        __syncthreads();
        Part::write_band(f, band);
        __syncthreads();
    }
    if (f.args.chunk == 0) // a GEMM reads the padding with the first chunk
        Part::finish(f);
}
