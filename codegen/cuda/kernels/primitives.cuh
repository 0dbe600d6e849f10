// The primitives that a generated body is written in. plan/primitives.def says what each means.

// What one part of a kernel sees of the arguments.
struct Frame {
    const Args &args;
    int first_buffer;
    int form; // which sizes it has, where parts that differ only in those share their code

    DEVICE char *operator[](int buffer) const {
        return args.buffers[first_buffer + buffer];
    }
    DEVICE Index dim(int index) const {
        return ptx_load_fixed(&args.control->dims[index]);
    }
    DEVICE Index bucket(int index) const {
        return args.buckets[index];
    }
};

// The size that a GEMM sees.
DEVICE Index padded(Index size, int multiple) {
    return (max(size, 1LL) + multiple - 1) / multiple * multiple;
}

// These mirror base/terms.h.
enum { PANEL_WIDTH = 32, IGNORED_LABEL = -100, NO_ROW = -1 };

DEVICE Index first_run(Index group, Index start, int unit) {
    return start / unit + group;
}

DEVICE Index padded_start(Index group, Index start) {
    return first_run(group, start, PANEL_WIDTH) * PANEL_WIDTH;
}

// Some rows of one group.
struct Run {
    Index group, group_row, first_row;
    int rows;
};

// Rows that have no groups.
struct OneGroup {
    Index rows;

    DEVICE Index start(Index) const {
        return 0;
    }
    DEVICE Index size(Index) const {
        return rows;
    }
    DEVICE Index runs(int unit) const {
        return (rows + unit - 1) / unit;
    }
    DEVICE Run find_run(Index index, int unit) const {
        return {0, 0, index * unit, (int)min(rows - index * unit, (Index)unit)};
    }
};

struct Groups {
    const char *offsets; // null if they are even
    int count;
    Index rows;

    DEVICE Index start(Index group) const {
        return offsets ? ((const int *)offsets)[group] : rows / count * group;
    }
    DEVICE Index size(Index group) const {
        return start(group + 1) - start(group);
    }
    DEVICE Index runs(int unit) const {
        return count == 1 ? (rows + unit - 1) / unit : first_run(count, rows, unit);
    }
    // Some numbers have no rows.
    DEVICE Run find_run(Index index, int unit) const {
        int group = 0;
        for (int end = count; end - group > 1;) {
            int middle = (group + end) / 2;
            bool is_reached = first_run(middle, start(middle), unit) <= index;
            group = is_reached ? middle : group;
            end = is_reached ? end : middle;
        }
        Index skipped = (index - first_run(group, start(group), unit)) * unit;
        return {group, start(group), start(group) + skipped, (int)max(min(size(group) - skipped, (Index)unit), 0LL)};
    }
};

// A row's index along an axis, and along the axes outside that one. An empty axis has no rows to ask for.
DEVICE Index along(Index row, Index length) {
    return row % max(length, 1LL);
}

DEVICE Index outside(Index row, Index length) {
    return row / max(length, 1LL);
}

template <int... I> DEVICE Values<sizeof...(I)> spread(float x, Indices<I...>) {
    return {{((void)I, x)...}};
}

template <int N> DEVICE Values<N> spread(Values<1> x) {
    return spread(x.at[0], Below<N>{});
}

DEVICE Values<1> number(float x) {
    return {{x}};
}

DEVICE Values<1> number_from_bits(int bits) {
    return {{__int_as_float(bits)}};
}

DEVICE int integer(Values<1> x) {
    return __float_as_int(x.at[0]);
}

// Mirrors base/training.h.
DEVICE float hash_bits(unsigned key, unsigned index) {
    unsigned x = key + index * 0x9E3779B9u;
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return __uint_as_float((x ^ x >> 16) >> 2);
}

// Of x >= 1, by one step of Newton's method. A division would branch, and no load moves past a branch.
DEVICE float reciprocal_of_large(float x) {
    const float guess = ptx_reciprocal(x);
    return x < 0x1p126f ? fmaf(guess, fmaf(-x, guess, 1), guess) : guess;
}

// Each defines a function of numbers, and one of Values that applies it element by element.
#define UNARY(name, formula)                                                \
    DEVICE float name(float a) {                                            \
        return formula;                                                     \
    }                                                                       \
    template <int N, int... I> DEVICE Values<N> name(Elements<N, I...> a) { \
        return {{name(a.at[I])...}};                                        \
    }

#define BINARY(name, formula)                                                                   \
    DEVICE float name(float a, float b) {                                                       \
        return formula;                                                                         \
    }                                                                                           \
    template <int N, int... I> DEVICE Values<N> name(Elements<N, I...> a, const Values<N> &b) { \
        return {{name(a.at[I], b.at[I])...}};                                                   \
    }

UNARY(copy, a)
BINARY(add, a + b)
BINARY(sub, a - b)
BINARY(mul, (a * b))
BINARY(divide, a / b)
UNARY(negate, -a)
UNARY(absolute, fabsf(a))
BINARY(less, a < b ? 1.f : 0.f)
BINARY(less_equal, a <= b ? 1.f : 0.f)
BINARY(equal, a == b ? 1.f : 0.f)
BINARY(less_int, __float_as_int(a) < __float_as_int(b) ? 1.f : 0.f)
UNARY(exponential, expf(a))
UNARY(logarithm, logf(a))
UNARY(square_root, sqrtf(a))
UNARY(hyperbolic_tangent, tanhf(a))
UNARY(sigmoid, reciprocal_of_large(1 + expf(-a)))
UNARY(normal_cdf, 0.5f * erfcf(a * -0.707106781f))
UNARY(error_function, erff(a))
UNARY(sine, sinf(a))
UNARY(cosine, cosf(a))
UNARY(to_float, (float)__float_as_int(a))
BINARY(hash_pair, hash_bits(__float_as_uint(a), __float_as_uint(b)))
UNARY(to_int, __int_as_float(a != a ? 0 : __float2int_rz(a)))
BINARY(draw_bf16, __uint_as_float((__float_as_uint(a) + (__float_as_uint(b) & 0xFFFF)) & 0xFFFF0000))

#undef UNARY
#undef BINARY

template <int N, int... I> DEVICE Values<N> choose(Elements<N, I...> a, const Values<N> &b, const Values<N> &c = {}) {
    return {{(a.at[I] != 0 ? b.at[I] : c.at[I])...}};
}

template <int N> DEVICE Values<N> round_bf16(Values<N> x) {
    return unpack<BF16, N>(pack<BF16>(x));
}

template <int N> DEVICE Values<N> round_f16(Values<N> x) {
    return unpack<F16, N>(pack<F16>(x));
}

template <Type T, int N>
DEVICE Values<N> gather(Frame f, const char *table, Index entries, Index width, Values<1> id, int divisor, Index column,
                        int line) {
    if (integer(id) >= 0 && integer(id) / divisor < entries)
        return load<T, N>(table, integer(id) / divisor * width + column);
    raise_fault(f.args.control, FAULT_ID, line, integer(id), entries);
    return {};
}

template <Type T, int N>
DEVICE Values<N> gather_any(Frame f, const char *table, Index entries, Index width, Values<1> id, int divisor,
                            Index column, int line) {
    return integer(id) == NO_ROW ? Values<N>{} : gather<T, N>(f, table, entries, width, id, divisor, column, line);
}

DEVICE bool label_counts(Frame f, Values<1> label, Index classes, int line) {
    bool counts = integer(label) >= 0 && integer(label) < classes;
    if (!counts && integer(label) != IGNORED_LABEL)
        raise_fault(f.args.control, FAULT_LABEL, line, integer(label), classes);
    return counts;
}

template <int N> DEVICE Values<N> one_hot(Values<1> label, Index column) {
    return each<N>([&](int i) { return column + i == integer(label) ? 1.f : 0.f; });
}

template <int N> DEVICE Values<N> column_indices(Index column) {
    return each<N>([&](int i) { return (float)(column + i); });
}

// After a fault all rows go to the first group, so that the kernels that still run stay within their buffers.
DEVICE Values<1> group_offset(Frame f, const char *counts, int groups, Index rows, bool has_spare, Index group,
                              int line) {
    Index total = 0, before = 0;
    int negative = -1;
    for (int i = groups - 1; i >= 0; i--) {
        int count = ((const int *)counts)[i];
        negative = count < 0 ? i : negative;
        total += count;
        before += i < group ? count : 0;
    }
    const bool fits = has_spare ? total <= rows : total == rows;
    if (negative >= 0)
        raise_fault(f.args.control, FAULT_NEGATIVE_COUNT, line, ((const int *)counts)[negative], negative);
    else if (!fits)
        raise_fault(f.args.control, FAULT_COUNT_SUM, line, total, rows);
    return number_from_bits((int)(negative < 0 && fits ? before : group ? rows : 0));
}

// In double precision, because an FP32 angle is already off by 0.004 at position 100,000.
DEVICE Values<1> rope_table(Values<1> position, Values<1> factor, Index column, int half, double theta) {
    double angle = integer(position) * pow(theta, -(double)(column % half) / half) * factor.at[0];
    return number((float)(column < half ? cos(angle) : sin(angle)));
}

template <int N> DEVICE Values<N> rotate(Values<N> x, Values<N> partner, Values<N> cosine, Values<N> sine, float sign) {
    return each<N>([&](int i) { return x.at[i] * cosine.at[i] + partner.at[i] * (sine.at[i] * sign); });
}

template <class Fold, int N, int... I> DEVICE void fold_into(Values<N> &totals, Elements<N, I...> x) {
    totals = {{Fold::fold(totals.at[I], x.at[I])...}};
}

template <class Fold, int N, int... I> DEVICE void fold_all_into(float &total, Elements<N, I...> x) {
    ((total = Fold::fold(total, x.at[I])), ...);
}

// These two fold a head to the same bits: each run of 8 columns in order, and then the runs in order. In the first, one
// lane does it all, from term(column), which gives N at a time.
template <class Fold, int N, class Term> DEVICE Values<1> fold_head(Index head, Index size, Term term) {
    float total = Fold::start();
#pragma unroll 2
    for (int first = 0; first < size; first += 8) {
        float run = Fold::start();
#pragma unroll 1
        for (int i = 0; i < 8 && first + i < size; i += N)
            fold_all_into<Fold>(run, term(head * size + first + i));
        total = Fold::fold(total, run);
    }
    return number(total);
}

// Neighbouring lanes each have one run. All of them call this and get the result; the rest of the warp need not.
template <class Fold, int SIZE> DEVICE Values<1> fold_head_together(Values<8> own) {
    constexpr int LANES = SIZE / 8;
    const unsigned members = ALL_LANES >> (WARP - LANES) << (lane_index() / LANES * LANES);
    float run = Fold::start(), total = Fold::start();
    fold_all_into<Fold>(run, own);
#pragma unroll
    for (int lane = 0; lane < LANES; lane++)
        total = Fold::fold(total, __shfl_sync(members, run, lane, LANES));
    return number(total);
}

// x * scale, ready to be stored as FP8. The conversion would saturate an infinity, so x * 0 is added: that is NaN for
// one, and otherwise a zero of the product's own sign.
template <int N, int... I> DEVICE Values<N> scaled(Elements<N, I...> x, const Values<N> &scale) {
    return {{fmaf(x.at[I], 0.f, x.at[I] * scale.at[I])...}};
}

// `seen` keeps the largest magnitude that was cast.
template <int N> DEVICE Values<N> scaled(const Values<N> &x, const Values<N> &scale, float &seen) {
    fold_all_into<Amax>(seen, x);
    return scaled(x, scale);
}

template <int N> DEVICE void store_gradient(Frame f, char *buffer, Index index, Values<N> x) {
    store<F32>(buffer, index, f.args.accumulate ? add(load<F32, N>(buffer, index), x) : x);
}
