// The skeleton of a fused region. A generated `Part` says what happens to an element; the loops and barriers are here.
//
// A block takes a band of rows. First each warp works out the numbers that hold for a whole row, such as a norm's
// deviation, and leaves them in shared memory. Then the block sweeps the band in tiles, a row to a warp and N
// neighbouring columns to a lane, and writes the results. No wide value is kept between the two: it is computed again
// from inputs that the first pass left in cache, so a row can be of any width. A band never spans two groups.

constexpr int THREADS = 256, WARPS = THREADS / WARP;

// How many loads a thread keeps in flight. One compiles in half the time of four, which matters more for a kernel that
// only the first step of training needs.
template <int WANTED> constexpr int IN_FLIGHT = ONLY_WARMS_UP ? 1 : WANTED;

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

// Folds term(column) over a row. The whole warp calls this, and all of it gets the result. The loads of AT_ONCE terms
// are in flight together. With 0 there is only the loop for the row's end, and NVRTC has the term to compile once.
template <class Fold, int N, int AT_ONCE, class Term> DEVICE Values<1> fold_row(Index width, Term term) {
    constexpr int STEP = WARP * N;
    Index batched = 0;
    float total = Fold::start();
    if constexpr (AT_ONCE > 0 && !ONLY_WARMS_UP) {
        batched = width / (AT_ONCE * STEP) * (AT_ONCE * STEP);
#pragma unroll 1
        for (Index first = 0; first < batched; first += AT_ONCE * STEP)
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                fold_all_into<Fold>(total, term(first + i * STEP + lane_index() * N));
    }
#pragma unroll 1
    for (Index first = batched; first < width; first += STEP)
        if (first + lane_index() * N < width)
            fold_all_into<Fold>(total, term(first + lane_index() * N));
    return number(fold_lanes<Fold>(total));
}

// Where there are no more rows than warps, warp w prepares row w % rows, and the warps of a row share the search for
// its amax. A sum is not shared, since its order shows in its bits. The whole block calls this.
template <bool OF_ALL_ROWS, int N, int AT_ONCE, class Term>
DEVICE Values<1> shared_amax(int rows, Index width, Term term) {
    __shared__ float amaxes[WARPS];
    const int row = warp_index() % rows, warps = (WARPS - row + rows - 1) / rows;
    const Index share = padded((width + warps - 1) / warps, WARP * N), first = min(warp_index() / rows * share, width);
    Values<1> amax =
        fold_row<Amax, N, AT_ONCE>(min(share, width - first), [&](Index column) { return term(first + column); });
    if (lane_index() == 0)
        amaxes[warp_index()] = amax.at[0];
    __syncthreads();
    for (int warp = OF_ALL_ROWS ? 0 : row; warp < WARPS; warp += OF_ALL_ROWS ? 1 : rows)
        fold_into<Amax>(amax, number(amaxes[warp]));
    return amax;
}

template <class Part> DEVICE void prepare_rows(Frame f, Run run, float *numbers) {
    const int places = Part::SHARES_ROWS && run.rows ? WARPS : run.rows;
#pragma unroll 1
    for (int place = warp_index(); place < places; place += WARPS)
        Part::prepare_row(f, run.first_row + (Part::SHARES_ROWS ? place % run.rows : place), run.group,
                          numbers + place * Part::NUMBERS);
    __syncthreads();
}

template <int N, class Visit> DEVICE void for_tiles(const Band &band, Index width, Visit visit) {
#pragma unroll 1
    for (Index first = (Index)band.chunk * WARP * N; first < width; first += (Index)band.chunks * WARP * N)
        visit(first);
}

// The warp's row `index` steps after `row`. Past the band's end it is `row` again, so that a load needs no branch.
DEVICE Place place_after(const Band &band, int row, int index, Index column) {
    row += row + index * WARPS < band.rows ? index * WARPS : 0;
    return {band.first_row + row, column, row, band.numbers + row * band.stride};
}

template <int... I, class... Write> DEVICE void write_rows(int rows_left, Indices<I...>, const Write &...write) {
    ((I == 0 || I * WARPS < rows_left ? write() : void()), ...);
}

// compute(place) gives a function that writes its results. For all that the compiler knows, a store may change what a
// later load reads, so the loads of all rows in flight come before any of their stores.
template <int N, int... I, class Compute>
DEVICE void for_rows(const Band &band, Index first_column, Index width, Indices<I...> in_flight, Compute compute) {
    const Index column = first_column + lane_index() * N;
    if (column < width)
#pragma unroll 1
        for (int row = warp_index(); row < band.rows; row += (int)sizeof...(I) * WARPS)
            write_rows(band.rows - row, in_flight, compute(place_after(band, row, I, column))...);
}

// In elements. Every other run of 16 rows has its columns swapped by 64, so that two runs lie in different banks.
template <int N> DEVICE int staged_at(int row, int column) {
    return row * WARP * N + (N == 8 ? column ^ (row & 16) * 4 : column);
}

template <Type T, int N> DEVICE void stage_tile(const Band &band, const Place &at, Values<N> x) {
    store<T>(band.scratch, staged_at<N>(at.band_row, lane_index() * N), x);
}

// Transposes the first `runs` * 16 rows of a staged tile of bytes. A thread turns four columns of a run in registers,
// and its neighbour the next run, so the two fill whole sectors. `first` is the tile's place in the buffer.
template <bool PADS> DEVICE void write_byte_runs(const Band &band, int runs, char *first, Index columns, Index pitch) {
    const int column = threadIdx.x / 2 % 64 * 4;
#pragma unroll 1
    for (int run = threadIdx.x / 128 * 2 + threadIdx.x % 2; run < runs && column < columns; run += THREADS / 64) {
        Packet<16> turned[4];
#pragma unroll
        for (int quad = 0; quad < 4; quad++) {
            unsigned rows[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int row = 4 * quad + i;
                const char *word = band.scratch + staged_at<8>(16 * run, column) + row * WARP * 8;
                rows[i] = !PADS || 16 * run + row < band.rows ? *(const unsigned *)word : 0;
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const unsigned interleave = i < 2 ? 0x5140 : 0x7362;
                turned[i].words[quad] = __byte_perm(__byte_perm(rows[0], rows[1], interleave),
                                                    __byte_perm(rows[2], rows[3], interleave), i % 2 ? 0x7632 : 0x5410);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (column + i < columns)
                turned[i].write(first + (column + i) * pitch + 16 * run);
    }
}

enum Transposition { ONE_MATRIX, BATCHES, PADDED_GROUPS };

// Writes the staged tile with its columns as rows, which are `pitch` long. With BATCHES, each `batch` rows make one
// matrix. With PADDED_GROUPS, each group starts at its padded place, and zeros fill its last 16 bytes. Of what
// write_byte_runs leaves, a thread takes a column. Neighbouring threads read neighbouring elements of the tile, so no
// two meet in a bank.
template <Type T, int N, Transposition KIND>
DEVICE void write_transposed(const Band &band, char *buffer, Index first_column, Index width, Index batch,
                             Index pitch) {
    constexpr int SIZE = SIZE_OF<T>, RUN = 16 / SIZE;
    constexpr bool BATCHED = KIND == BATCHES, PADS = KIND == PADDED_GROUPS, BY_WORDS = SIZE == 1 && N == 8 && !BATCHED;
    const Index shift = PADS ? padded_start(band.group, band.group_row) - band.group_row : 0;
    auto element = [&](int row) {
        Packet<SIZE> packet = {};
        if (!PADS || row < band.rows)
            packet.read(band.scratch + staged_at<N>(row, threadIdx.x) * SIZE);
        return packet;
    };
    Index column = first_column + threadIdx.x;
    int runs = 0;
    __syncthreads();
    if constexpr (BY_WORDS) {
        runs = PADS ? (band.rows + 15) / 16 : (pitch | band.first_row) % 16 ? 0 : band.rows / 16;
        write_byte_runs<PADS>(band, runs, buffer + first_column * pitch + band.first_row + shift, width - first_column,
                              pitch);
    }
#pragma unroll 1
    for (int row = 16 * runs; !(BY_WORDS && PADS) && threadIdx.x < WARP * N && column < width && row < band.rows;) {
        Index whole_row = band.first_row + row, place = BATCHED ? whole_row % batch : whole_row + shift;
        Index index = ((BATCHED ? whole_row / batch * width : 0) + column) * pitch + place;
        if (!BY_WORDS && (PADS || (row + RUN <= band.rows && place + RUN <= batch && index % RUN == 0))) {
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
template <class Fold, int N, class Groups>
DEVICE Values<N> fold_partials(const char *partials, Groups groups, Index group, int band_rows, Index width,
                               Index column) {
    const Index first = first_run(group, groups.start(group), band_rows), rows = groups.size(group);
    Values<N> total = {};
    const int bands = (int)((rows + band_rows - 1) / band_rows);
#pragma unroll 16
    for (int band = 0; band < bands; band++)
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

// State is rewritten in place, by one block. After a fault only the optimizer writes, to undo the step. An element may
// depend on those to its left, as in a history that shifts, so the block goes from right to left and reads before it
// writes.
template <Type T, bool OPTIMIZES, class Compute>
DEVICE void rewrite_state(const Band &band, char *state, Index width, Compute compute) {
#pragma unroll 1
    for (int row = 0; band.chunk == 0 && row < band.rows; row++)
#pragma unroll 1
        for (Index first = (width - 1) / THREADS * THREADS; first >= 0; first -= THREADS) {
            Place at = {band.first_row + row, first + threadIdx.x, row, band.numbers + row * band.stride};
            Values<1> x = at.column < width ? compute(at) : Values<1>{};
            __syncthreads();
            bool writes =
                OPTIMIZES || (band.f.args.control->fault == NO_FAULT && band.f.args.control->any_fault == NO_FAULT);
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

// A GEMM works on whole buckets, so the whole grid zeroes what lies beyond the true sizes in every step.
template <Type T> DEVICE void zero_padded_columns(char *buffer, Index rows, Index columns, Index pitch) {
    constexpr int AT_ONCE = T == E2M1 ? 2 : 1;
    const Index thread = (Index)blockIdx.x * THREADS + threadIdx.x, threads = (Index)gridDim.x * THREADS;
#pragma unroll 1
    for (Index row = thread / WARP; columns < pitch && row < rows; row += threads / WARP)
#pragma unroll 1
        for (Index column = row_pitch<T>(columns) + lane_index() * AT_ONCE; column < pitch; column += WARP * AT_ONCE)
            Packed<T, AT_ONCE>{}.write(buffer + bytes_before<T>(row * pitch + column));
}

template <Type T> DEVICE void zero_padded_rows(char *buffer, Index rows, Index padded_rows, Index pitch) {
    const Index thread = (Index)blockIdx.x * THREADS + threadIdx.x, threads = (Index)gridDim.x * THREADS;
#pragma unroll 1
    for (Index at = bytes_before<T>(rows * pitch) + 16 * thread; at < bytes_before<T>(padded_rows * pitch);
         at += 16 * threads)
        *(uint4 *)(buffer + at) = {};
}

// What one row of the grid does: which of the module's structs it runs, and the rest of its Frame.
struct Task {
    int kind, form, first_buffer;
};

// The grid has a block for each chunk of each band, at the dims' buckets. So some blocks may have no band.
template <class Part> DEVICE void run_part(Frame f, float *numbers, char *scratch) {
    const auto groups = Part::groups(f);
    Index first = 0, end = groups.runs(Part::BAND_ROWS); // in bands
    if constexpr (Part::HAS_WINDOW) {
        const Index window = Part::launch_rows(f) / Part::BAND_ROWS;
        first = f.args.chunk * window;
        end = min(first + window, end);
    }
    unsigned chunks = Part::chunks(f);
    if constexpr (Part::MOST_CHUNKS > 0) // the runtime adds blocks where the bands alone would leave the chip idle
        chunks = min(max(gridDim.x / (unsigned)max(end - first, 1LL), chunks), (unsigned)Part::MOST_CHUNKS);
    const Index index = first + blockIdx.x / chunks;
    const Run run = groups.find_run(index, Part::BAND_ROWS);
    if (index < end && run.rows) {
        if constexpr (Part::PREPARES)
            prepare_rows<Part>(f, run, numbers);
        Part::write_band(f, {run, f, index, (int)(blockIdx.x % chunks), (int)chunks, Part::NUMBERS, numbers, scratch});
    }
    if (f.args.chunk == 0) // a GEMM reads the padding with the first chunk
        Part::finish(f);
}
