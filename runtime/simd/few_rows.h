/* Streams a packed weight into FP32 FMAs. */
#ifndef FUSE8_RUNTIME_SIMD_FEW_ROWS_H
#define FUSE8_RUNTIME_SIMD_FEW_ROWS_H

#include "runtime/simd/streaming.h"

/* Decoding takes some of the other registers. */
enum { PASS_SUMS = VECTOR_REGISTERS / 2, MOST_PASS_ROWS = 8 };
enum { FLOAT_ROW_PITCH = GEMM_DEPTH + REGISTER_ALIGN };
enum { WITHOUT_BLOCKS = false, WITH_BLOCKS = true };

INLINE Pair load_weights(const char *from, int step, DType dtype) {
#ifdef SIMD_X86
    if (dtype == DTYPE_E4M3) { /* from memory, the conversion leaves the shuffle unit to the FMAs that share its port */
        PairOfWords words = fp8_as_f16(from, dtype);
        __asm__("" : "+m"(words));
        return load_pair((const char *)&words, DTYPE_F16);
    }
#endif
    return dtype == DTYPE_BF16 ? load_packed(from, step, dtype) : load_pair_unscaled(from, dtype);
}

/* One k. Without blocks, an E4M3 weight is left too small by decode_factor, and `a` has been made that much larger. */
INLINE void float_step(Pair (*sums)[PASS_SUMS], const Pass *p, int64_t k, int step, const float *scales, int rows,
                       int64_t columns, DType dtype) {
    const int64_t lane_bytes = packed_steps(dtype) * element_size(dtype);
    UNROLL
    for (int64_t j = 0; j < columns; j += PAIR) {
        const char *from = p->weights + j / PANEL_WIDTH * p->panel_bytes +
                           (k - step) * PANEL_WIDTH * element_size(dtype) + j % PANEL_WIDTH * lane_bytes;
        Pair weights = scales ? times_scales(load_pair(from, dtype), scales + j) : load_weights(from, step, dtype);
        UNROLL
        for (int64_t r = 0; r < rows; r++) {
            F32 factor = splat(p->a[r * FLOAT_ROW_PITCH + k]);
            Pair *sum = &sums[r][j / PAIR];
            sum->half[0] = mul_add(factor, weights.half[0], sum->half[0]);
            sum->half[1] = mul_add(factor, weights.half[1], sum->half[1]);
        }
    }
}

INLINE void float_pass(const Pass *p, int rows, int64_t columns, bool has_blocks, DType dtype) {
    const int row_steps = LANE_BYTES / element_size(dtype);
    Pair sums[MOST_PASS_ROWS][PASS_SUMS];
    float scales[MOST_STREAMS * PANEL_WIDTH + PANEL_WIDTH] = {0};
    UNROLL
    for (int64_t r = 0; r < rows; r++) {
        UNROLL
        for (int64_t j = 0; j < columns; j += PAIR)
            sums[r][j / PAIR] = p->k ? load_pair((char *)(p->sums + r * GEMM_SUM_PITCH + j), DTYPE_F32) : (Pair){0};
    }
    for (int64_t k = 0; k < p->depth; k += row_steps) {
        prefetch_weights(p, k / row_steps, columns);
        if (has_blocks && (k & (p->tile->b.block_depth - 1)) == 0 && p->column < p->tile->columns)
            decode_scales(scales, p->tile, p->column, columns, p->k + k);
        UNROLL
        for (int i = 0; i < row_steps; i++)
            if (i == 0 || k + i < p->depth)
                float_step(sums, p, k + i, i % packed_steps(dtype), has_blocks ? scales : NULL, rows, columns, dtype);
    }
    UNROLL
    for (int64_t r = 0; r < rows; r++) {
        UNROLL
        for (int64_t j = 0; j < columns; j += PAIR)
            store_pair(p->sums + r * GEMM_SUM_PITCH + j, sums[r][j / PAIR], DTYPE_F32);
    }
}

/* Weights in E5M2, or in blocks of anything but E4M3, are rare, and take the general way. */
#define STREAMED_FORMS(FORM, rows)             \
    FORM(e4m3, rows, WITHOUT_BLOCKS, E4M3)     \
    FORM(e4m3_blocks, rows, WITH_BLOCKS, E4M3) \
    FORM(hif8, rows, WITHOUT_BLOCKS, HIF8)     \
    FORM(bf16, rows, WITHOUT_BLOCKS, BF16)     \
    FORM(f16, rows, WITHOUT_BLOCKS, F16)       \
    FORM(f32, rows, WITHOUT_BLOCKS, F32)

#define FORM(name, rows, has_blocks, dtype)                                                            \
    static void name##_pass_of_##rows(const Pass *given, bool is_narrow) {                             \
        RUN_PASS(PASS_COLUMNS(PASS_SUMS / (rows)),                                                     \
                 if (2 * (rows) <= PASS_SUMS) float_pass(p, rows, COLUMNS, has_blocks, DTYPE_##dtype)) \
    }
#define FORMS(rows) STREAMED_FORMS(FORM, rows)
FOR_1_TO_8(FORMS)
#undef FORM

#define FORM(name, rows, has_blocks, dtype)                                                          \
    [has_blocks][DTYPE_##dtype][(rows)-1] = {2 * (rows) <= PASS_SUMS ? name##_pass_of_##rows : NULL, \
                                             PASS_COLUMNS(PASS_SUMS / (rows))},
static const PassKernel float_passes[2][DTYPE_COUNT][MOST_PASS_ROWS] = {FOR_1_TO_8(FORMS)};
#undef FORM
#undef FORMS

/* Zeros follow the last. False if an element is not finite once enlarged, as a wide one need not be. */
static bool decode_streamed_rows(const GemmTile *t, const Stream *s) {
    const bool enlarges = t->b.dtype == DTYPE_E4M3 && !t->b.block_depth;
    I32 largest = {0};
    for (int64_t k = 0; k < t->depth; k += GEMM_DEPTH)
        for (int64_t r = 0, depth = min64(GEMM_DEPTH, t->depth - k); r < s->rows; r++) {
            float *row = streamed_row(t, s, r, k);
            if (r < t->rows)
                decode_line(row, &t->a, t->row + r, k, depth);
            else
                memset(row, 0, (size_t)depth * sizeof *row);
            for (int64_t i = 0; i < depth && enlarges; i += LANES) {
                F32 x = load_first(row + i, depth - i, 0) * decode_factor(DTYPE_E4M3);
                largest = larger_int(largest, magnitude_bits(x));
                store(row + i, x);
            }
        }
    return largest_lane(largest) < FLOAT_INFINITY_BITS;
}

/* False if the tile must take the general way. */
static bool stream_weights(const GemmTile *t) {
    const PassKernel *kernels = float_passes[t->b.block_depth != 0][t->b.dtype];
    int64_t most_rows = MOST_PASS_ROWS, size = element_size(t->b.dtype);
    while (most_rows && !kernels[most_rows - 1].run)
        most_rows--;
    if (!most_rows)
        return false;
    Stream s = stream_of(t, GEMM_DEPTH, GEMM_DEPTH * (int64_t)PANEL_WIDTH * size, FLOAT_ROW_PITCH, most_rows);
    if (!can_stream(t, &s) || !(*t->holds_rows || decode_streamed_rows(t, &s)))
        return false;
    *t->holds_rows = true;
    stream_panels(t, &s, kernels[s.pass_rows - 1], packed_steps(t->b.dtype) * size);
    return true;
}

#endif
