// Scales for blocks: how they follow from an amax, where they lie, and the cast that makes them. The enums and the bits
// are those of base/scaling.h.

enum ScaleRule { SCALE_EXACT, SCALE_POWER_OF_TWO, SCALE_MX_UP, SCALE_MX_FLOOR };
enum ScaleLayout { SCALES_BY_LINE, SCALES_BY_TILE, SCALES_SWIZZLED, SCALES_BY_ROW };

// The E8M0 code of the scale that decodes.
template <ScaleRule RULE> DEVICE int scale_code(float amax, float target) {
    const int bits = __float_as_int(amax);
    if constexpr (RULE == SCALE_MX_FLOOR) {
        return bits < INFINITY_BITS ? max((bits >> 23) - (__float_as_int(target) >> 23) + 127, 0) : 0xFF;
    } else if constexpr (RULE == SCALE_MX_UP) {
        const int ratio = min(magnitude_bits(amax * (1 / target)), 0xFE << 23);
        return bits > INFINITY_BITS ? 0xFF : ratio > 0x400000 ? (ratio + 0x7FFFFF) >> 23 : 0;
    } else {
        return bits > 0 && bits < INFINITY_BITS ? max(254 - (__float_as_int(target / amax) >> 23), 0) : 127;
    }
}

// A NaN's code wraps around to itself.
DEVICE float encode_by(int code) {
    return decode<E8M0>(254 - code);
}

// `lines` and `length`, which is along the summed axis, are padded where the table is.
template <Type T, int BLOCK_DEPTH, ScaleLayout LAYOUT> struct ScaleTable {
    static constexpr int DEPTH = BLOCK_DEPTH;
    char *data;
    Index lines, length;
    Index period; // if not 0, each run of so many lines has a table of its own

    DEVICE Index steps() const {
        return LAYOUT == SCALES_BY_TILE ? padded(length / DEPTH, 4) : length / DEPTH;
    }
    DEVICE Index index(Index line, Index step) const {
        if (LAYOUT == SCALES_BY_LINE) {
            const Index first = period ? line / period * period : 0;
            return first * steps() + step * (period ? min(period, lines - first) : lines) + line - first;
        }
        if (LAYOUT != SCALES_SWIZZLED)
            return LAYOUT == SCALES_BY_ROW ? line * ((length + DEPTH - 1) / DEPTH) + step : line / 128 * steps() + step;
        const Index run = step * (DEPTH / 32);
        return 512 * (line / 128 * (length / 128) + run / 4) + line % 32 * 16 + line % 128 / 32 * 4 + run % 4;
    }
    DEVICE void skip(Index line, Index step) {
        static_assert(LAYOUT == SCALES_BY_LINE, "only there is a part of a table a table");
        data += index(line, step) * SIZE_OF<T>;
    }
    DEVICE float at(Index line, Index step) const {
        return load<T, 1>(data, index(line, step)).at[0];
    }
    DEVICE void set(Index line, Index step, float scale) const {
        constexpr int REPEATS = LAYOUT == SCALES_SWIZZLED ? DEPTH / 32 : 1;
        if (LAYOUT != SCALES_BY_TILE || line % 128 == 0)
            store<T>(data, index(line, step), spread<REPEATS>(number(scale)));
    }
    // The whole grid calls this, with the true sizes.
    DEVICE void zero_padding(Index true_lines, Index true_length) const {
        const Index thread = (Index)blockIdx.x * THREADS + threadIdx.x, threads = (Index)gridDim.x * THREADS;
        const Index true_steps = (true_length + DEPTH - 1) / DEPTH, gap = lines - true_lines;

#pragma unroll 1
        for (Index i = thread; i < gap * true_steps; i += threads)
            set(true_lines + i % gap, i / gap, 0);

#pragma unroll 1
        for (Index i = true_steps * lines + thread; i < steps() * lines; i += threads)
            set(i % lines, i / lines, 0);
    }
};

// For an operand without blocks.
struct NoScales {
    static constexpr int DEPTH = 0;
};

template <int N, bool DOWN, class Table> DEVICE Values<N> load_scales(Table table, Index row, Index column) {
    if constexpr (DOWN)
        return each<N>([&](int i) { return table.at(column + i, row / Table::DEPTH); });
    else
        return spread<N>(number(table.at(row, column / Table::DEPTH)));
}

// Eight neighbouring elements from compute(place), which gives N at a time; zeros past the width.
template <int N, class Compute> DEVICE Values<8> eight_at(Place at, Index width, Compute compute) {
    if constexpr (N == 8)
        return at.column < width ? compute(at) : Values<8>{};
    else
        return each<8>([&](int i) {
            return at.column + i < width ? compute(Place{at.row, at.column + i, at.band_row, at.numbers}).at[0] : 0.f;
        });
}

// As for_rows, but all lanes take part, since they share their amaxes.
template <int N, int AT_ONCE, class Compute, class Visit>
DEVICE void for_eights(const Band &band, Index column, Index width, Compute compute, Visit visit) {
#pragma unroll 1
    for (int row = warp_index(); row < band.rows; row += AT_ONCE * WARPS) {
        Values<8> xs[AT_ONCE] = {};
        if (column < width)
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                xs[i] = eight_at<N>(place_after(band, row, i, column), width, compute);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (row + i * WARPS < band.rows)
                visit(place_after(band, row, i, column), xs[i]);
    }
}

// Casts one tile of a band, eight columns to a lane. A block is one row high, or as high as the band; then a first pass
// measures it, and the second finds the inputs in cache.
template <Type T, int N, int AT_ONCE, int ROWS, int COLUMNS, bool DOWN, ScaleRule RULE, bool TRANSPOSES,
          Transposition KIND, class Table, class Compute>
DEVICE void cast_blocks(const Band &band, Index first, Index width, char *codes, Index all_rows, Index pitch,
                        Table table, float target, float &seen, Compute compute) {
    const Index column = first + lane_index() * 8;
    int scale_codes[8];
    auto measure = [&](Values<8> x) {
        float amax = 0;
        if constexpr (COLUMNS > 1) {
            fold_all_into<Amax>(amax, x);
            amax = fold_lanes<Amax, COLUMNS / 8>(amax);
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            scale_codes[i] = scale_code<RULE>(COLUMNS > 1 ? amax : x.at[i], target);
    };
    if constexpr (ROWS > 1) {
        Values<8> amaxes = {};
        for_eights<N, AT_ONCE>(band, column, width, compute,
                               [&](const Place &, Values<8> x) { fold_into<Amax>(amaxes, x); });
        store<F32>(band.scratch, threadIdx.x * 8, amaxes);
        __syncthreads();
        for (int warp = 0; warp < WARPS; warp++)
            fold_into<Amax>(amaxes, load<F32, 8>(band.scratch, (warp * WARP + lane_index()) * 8));
        __syncthreads();
        measure(amaxes);
    }
    if constexpr (DOWN) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (warp_index() == 0 && column + i < width)
                table.set(column + i, band.index, decode<E8M0>(scale_codes[i]));
    }
    for_eights<N, AT_ONCE>(band, column, width, compute, [&](const Place &at, Values<8> x) {
        if constexpr (ROWS == 1)
            measure(x);
        x = scaled(x, each<8>([&](int i) { return encode_by(scale_codes[i]); }), seen);
        if (TRANSPOSES)
            stage_tile<T>(band, at, x);
        else if (N == 8 && column < width)
            store<T>(codes, at.row * pitch + column, x);
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (!TRANSPOSES && N == 1 && column + i < width)
                store<T>(codes, at.row * pitch + column + i, number(x.at[i]));
        if (!DOWN && column < width && column % COLUMNS == 0)
            table.set(at.row, column / COLUMNS, decode<E8M0>(scale_codes[0]));
    });
    if constexpr (TRANSPOSES)
        write_transposed<T, 8, KIND>(band, codes, first, width, all_rows, pitch);
}
