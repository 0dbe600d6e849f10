/* The primitives of tile programs. */
#ifndef FUSE8_RUNTIME_SIMD_ROWS_H
#define FUSE8_RUNTIME_SIMD_ROWS_H

#include "runtime/simd/convert.h"
#include "runtime/simd/functions.h"

INLINE F32 truncate_to_int(F32 x) {
    const F32 most = splat(0x1.fffffep30F);
    I32 truncated = __builtin_convertvector(smaller(larger(x, splat(-0x1p31F)), most), I32);
    return (F32)(pick_int(x > most, splat_int(INT32_MAX), truncated) & ~is_nan(x));
}

/* A broadcast operand is read again and again from one vector, so that a single loop serves every mix of operands. */
INLINE void map_as(F32 (*formula)(F32, F32, F32), int arity, Lanes out, const Lanes *in, int64_t rows,
                   int64_t columns) {
    for (int64_t r = 0; r < rows; r++) {
        F32 repeated[TILE_OPERANDS], values[TILE_OPERANDS] = {{0}};
        const float *from[TILE_OPERANDS];
        int64_t step[TILE_OPERANDS];
        UNROLL
        for (int i = 0; i < arity; i++) {
            from[i] = in[i].data + r * in[i].stride;
            step[i] = in[i].splat ? 0 : LANES;
            if (in[i].splat) {
                repeated[i] = splat_lane(from[i]);
                from[i] = (const float *)&repeated[i];
            }
        }
        for (float *to = out.data + r * out.stride, *end = to + columns; to < end; to += LANES) {
            UNROLL
            for (int i = 0; i < arity; i++) {
                values[i] = load(from[i]);
                from[i] += step[i];
            }
            store(to, formula(values[0], values[1], values[2]));
        }
    }
}

#define FORMULA(name, formula)                                 \
    INLINE F32 map_##name(F32 a, UNUSED F32 b, UNUSED F32 c) { \
        return (formula);                                      \
    }

FORMULA(copy, a)
FORMULA(add, a + b)
FORMULA(sub, a - b)
FORMULA(mul, (a * b))
FORMULA(divide, a / b)
FORMULA(negate, -a)
FORMULA(absolute, (F32)magnitude_bits(a))
FORMULA(less, (F32)((a < b) & (I32)splat(1)))
FORMULA(less_equal, (F32)((a <= b) & (I32)splat(1)))
FORMULA(equal, (F32)((a == b) & (I32)splat(1)))
FORMULA(less_int, (F32)(((I32)a < (I32)b) & (I32)splat(1)))
FORMULA(choose, pick(a != 0, b, c))
FORMULA(exponential, vector_exp(a))
FORMULA(logarithm, vector_log(a))
FORMULA(square_root, square_root(a))
FORMULA(hyperbolic_tangent, vector_tanh(a))
FORMULA(sigmoid, vector_sigmoid(a))
FORMULA(normal_cdf, vector_normal_cdf(a))
FORMULA(error_function, vector_erf(a))
FORMULA(sine, vector_sine(a, 0))
FORMULA(cosine, vector_sine(a, 1))
FORMULA(round_bf16, round_to_bf16(a))
FORMULA(round_f16, round_to_f16(a))
FORMULA(to_float, to_float((I32)a))
FORMULA(hash_pair, hash_pairs((U32)a, (U32)b))
FORMULA(to_int, truncate_to_int(a))
FORMULA(draw_bf16, (F32)(((U32)a + ((U32)b & 0xFFFF)) & 0xFFFF0000))

#undef FORMULA

#define MAP(id, operands, name, traits)                                                                           \
    static void map_rows_##name(const Lanes *out, const Lanes in[TILE_OPERANDS], int64_t rows, int64_t columns) { \
        map_as(map_##name, operands, *out, in, rows, columns);                                                    \
    }
#include "plan/primitives.def"
#include "runtime/simd/totals.h"

INLINE void add_terms(F32 *totals, const float *x, const float *factor, int64_t at, int64_t count) {
    UNROLL
    for (int64_t v = 0; v < SUM_VECTORS; v++) {
        if (v * LANES >= count)
            break;
        F32 term = load_first(x + at + v * LANES, count - v * LANES, 0);
        totals[v] = factor ? mul_add(term, load_first(factor + at + v * LANES, count - v * LANES, 0), totals[v])
                           : totals[v] + term;
    }
}

INLINE float sum_as(const float *x, const float *factor, int64_t count) {
    Totals totals = {0};
    int64_t at = 0;
    for (; at + SUM_LANES <= count; at += SUM_LANES)
        add_terms(totals.part, x, factor, at, SUM_LANES);
    add_terms(totals.part, x, factor, at, count - at);
    return grand_total(totals);
}

static float row_sum(const float *x, const float *factor, int64_t count) {
    return factor ? sum_as(x, factor, count) : sum_as(x, NULL, count);
}

/* Passes over a NaN, which still reaches a softmax through its exponential. */
static float row_max(const float *x, int64_t count) {
    F32 tops = splat(-INFINITY);
    int64_t at = 0;
    for (; at + PAIR <= count; at += PAIR)
        tops = larger(larger(load(x + at), larger(load(x + at + LANES), splat(-INFINITY))), tops);
    for (; at < count; at += LANES)
        tops = larger(load_first(x + at, count - at, -INFINITY), tops);
    float top = tops[0];
    for (int i = 1; i < LANES; i++)
        top = tops[i] > top ? tops[i] : top;
    return top;
}

/* As integers, magnitudes keep their order, and a NaN is above them all. */
static float row_amax(const float *x, int64_t count) {
    I32 tops = {0};
    int64_t i = 0;
    for (; i + PAIR <= count; i += PAIR)
        tops = larger_int(tops, larger_int(magnitude_bits(load(x + i)), magnitude_bits(load(x + i + LANES))));
    for (; i < count; i += LANES)
        tops = larger_int(tops, magnitude_bits(load_first(x + i, count - i, 0)));
    return ((F32)splat_int(largest_lane(tops)))[0];
}

static void add_into(float *sums, const float *x, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store_first(sums + i, load_first(sums + i, count - i, 0) + load_first(x + i, count - i, 0), count - i);
}

static void end_streams(void) {
#ifdef SIMD_X86
    _mm_sfence();
#endif
}

static void amax_into(float *amaxes, const float *x, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        I32 top =
            larger_int((I32)load_first(amaxes + i, count - i, 0), magnitude_bits(load_first(x + i, count - i, 0)));
        store_first(amaxes + i, (F32)top, count - i);
    }
}

static void rotate_neighbours(float *out, const float *x, int64_t count, Rotation by) {
    for (int64_t head = 0; head < count; head += by.head_size)
        for (int64_t i = 0, at = head; i < by.pairs; i++, at += 2) {
            float cosine = by.table[i], sine = by.table[by.pairs + i] * by.direction;
            out[at] = x[at] * cosine - x[at + 1] * sine;
            out[at + 1] = x[at + 1] * cosine + x[at] * sine;
        }
}

static void rotate_halves(float *out, const float *x, int64_t count, Rotation by) {
    int64_t half = by.pairs;
    for (int64_t i = 0; i < half; i += LANES) {
        int64_t rest = half - i;
        F32 cosine = load_first(by.table + i, rest, 0), sine = load_first(by.table + half + i, rest, 0) * by.direction;
        for (int64_t at = i; at < count; at += by.head_size) {
            F32 low = load_first(x + at, rest, 0), high = load_first(x + at + half, rest, 0);
            store_first(out + at, low * cosine - high * sine, rest);
            store_first(out + at + half, high * cosine + low * sine, rest);
        }
    }
}

#endif
