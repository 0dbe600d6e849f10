/* One tile of a GEMM. Operands stay in their own type in memory; packing them for the micro-kernel is what decodes
 * them.
 *
 * For each GEMM_DEPTH of k, the block of b is decoded once and stays in L2, and a few rows of a at a time are decoded
 * into L1. With one or two rows there is nothing to reuse, so a packed weight is decoded straight into registers. */
#ifndef FUSE8_RUNTIME_CPU_SIMD_GEMM_H
#define FUSE8_RUNTIME_CPU_SIMD_GEMM_H

#include "runtime/cpu/simd/convert.h"
#include "runtime/cpu/simd/multiply.h"
#include "runtime/cpu/simd/transpose.h"

/* The padding keeps rows and panels from falling into the same cache sets. */
enum {
    STRIP_PITCH = GEMM_DEPTH + REGISTER_ALIGN,
    PANEL_FLOATS = GEMM_DEPTH * PAIR + REGISTER_ALIGN,
    STRIP_OFFSET = STRIP_PITCH * EPILOGUE_COLUMNS,
    CACHE_LINE = 64,
    STREAMED_ROWS = 2,
};

INLINE const char *element_at(const GemmOperand *operand, int64_t outer, int64_t k) {
    int64_t index = operand->layout == LAYOUT_K_INNER ? outer * operand->pitch + k
                    : operand->layout == LAYOUT_K_OUTER
                        ? k * operand->pitch + outer
                        : (outer / PANEL_WIDTH * operand->pitch + k) * PANEL_WIDTH + outer % PANEL_WIDTH;
    return operand->data + index * element_size(operand->dtype);
}

INLINE const char *scale_at(const GemmOperand *operand, int64_t outer, int64_t k) {
    return operand->scales + (k / operand->block_depth * operand->scale_pitch + outer * operand->scale_stride) *
                                 element_size(operand->scale_type);
}

/* Those of some of b's columns at one k, with zeros up to a whole panel. */
static void decode_scales(float *scales, const GemmTile *t, int64_t column, int64_t count, int64_t k) {
    count = min64(count, t->columns - column);
    decode(scales, scale_at(&t->b, t->column + column, k), t->b.scale_type, count);
    for (; count % PANEL_WIDTH; count++)
        scales[count] = 0;
}

INLINE Pair times_scales(Pair x, const float *scales) {
    return scales ? multiply_pairs(x, load_pair((const char *)scales, DTYPE_F32)) : x;
}

INLINE void decode_blocks(float *out, const GemmOperand *operand, int64_t outer, int64_t k, int64_t depth,
                          DType dtype) {
    const char *from = element_at(operand, outer, k), *scale = scale_at(operand, outer, k);
    const int64_t scale_step = operand->scale_pitch * element_size(operand->scale_type), span = operand->block_depth;
    for (int64_t i = 0; i < depth; scale += scale_step) {
        int32_t code = *(const uint8_t *)scale, bits = code << 23 | (code == 0 || code == 0xFF) << 22;
        if (operand->scale_type == DTYPE_F32)
            memcpy(&bits, scale, sizeof bits);
        Pair factor = {{(F32)splat_int(bits), (F32)splat_int(bits)}};
        for (int64_t end = min64(i + span, depth); i < end; i += PAIR)
            store_pair(out + i,
                       multiply_pairs(i + PAIR <= depth ? load_pair(from + i, dtype)
                                                        : load_partial_pair(from + i, dtype, depth - i),
                                      factor),
                       DTYPE_F32);
    }
}

/* Part of one line of a LAYOUT_K_INNER operand. `out` has room up to a multiple of PAIR. */
static void decode_line(float *out, const GemmOperand *operand, int64_t outer, int64_t k, int64_t depth) {
    if (operand->block_depth) {
        WITH_CONSTANT_FP8(operand->dtype, decode_blocks(out, operand, outer, k, depth, DTYPE))
    } else {
        decode(out, element_at(operand, outer, k), operand->dtype, depth);
    }
}

INLINE void prefetch_bytes(const char *from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += CACHE_LINE)
        __builtin_prefetch(from + at);
}

/* These two take steps `first` to `end` of the block at `k`, over which the scales stay the same. */
INLINE void decode_k_outer(const GemmTile *t, int64_t k, int64_t first, int64_t end, const float *scales, DType dtype) {
    enum { AHEAD = 8 };
    const int64_t size = element_size(dtype), pitch = t->b.pitch * size, columns = t->columns;
    const char *from = element_at(&t->b, t->column, k + first);
    for (int64_t i = first; i < end; i++, from += pitch) {
        if (k + i + AHEAD < t->depth)
            prefetch_bytes(from + AHEAD * pitch, columns * size);
        float *to = t->decoded + i * PAIR;
        int64_t j = 0;
        for (; j + PAIR <= columns; j += PAIR, to += PANEL_FLOATS)
            store_pair(to, times_scales(load_pair(from + j * size, dtype), scales ? scales + j : NULL), DTYPE_F32);
        if (j < columns)
            store_pair(to,
                       times_scales(load_partial_pair(from + j * size, dtype, columns - j), scales ? scales + j : NULL),
                       DTYPE_F32);
    }
}

INLINE void decode_panels(const GemmTile *t, int64_t k, int64_t first, int64_t end, const float *scales, DType dtype) {
    for (int64_t j = 0; j < t->columns; j += PAIR) {
        const char *from = element_at(&t->b, t->column + j, k);
        float *to = t->decoded + j / PAIR * PANEL_FLOATS;
        for (int64_t i = first; i < end; i++)
            store_pair(to + i * PAIR,
                       times_scales(load_pair(from + i * PANEL_WIDTH * element_size(dtype), dtype),
                                    scales ? scales + j : NULL),
                       DTYPE_F32);
    }
}

INLINE void decode_steps(const GemmTile *t, int64_t k, int64_t first, int64_t end, const float *scales, DType dtype) {
    if (t->b.layout == LAYOUT_K_OUTER)
        decode_k_outer(t, k, first, end, scales, dtype);
    else
        decode_panels(t, k, first, end, scales, dtype);
}

static void decode_k_inner(const GemmTile *t, int64_t k, int64_t depth) {
    float *rows = t->decoded + STRIP_OFFSET;
    for (int64_t j = 0; j < t->columns; j += PAIR) {
        for (int64_t r = 0; r < PAIR; r++) {
            if (j + PAIR + r < t->columns)
                prefetch_bytes(element_at(&t->b, t->column + j + PAIR + r, k), depth * element_size(t->b.dtype));
            if (j + r < t->columns)
                decode_line(rows + r * STRIP_PITCH, &t->b, t->column + j + r, k, depth);
            else
                memset(rows + r * STRIP_PITCH, 0, (size_t)depth * sizeof *rows);
        }
        transpose(t->decoded + j / PAIR * PANEL_FLOATS, PAIR, rows, STRIP_PITCH, PAIR, depth, sizeof *rows);
    }
}

/* To panels of [depth][PAIR]. */
static void decode_b(const GemmTile *t, int64_t k, int64_t depth) {
    if (t->b.layout == LAYOUT_K_INNER) {
        decode_k_inner(t, k, depth);
    } else if (!t->b.block_depth) {
        WITH_CONSTANT_DTYPE(t->b.dtype, decode_steps(t, k, 0, depth, NULL, DTYPE))
    } else {
        float scales[EPILOGUE_COLUMNS];
        for (int64_t first = 0; first < depth; first += t->b.block_depth) {
            decode_scales(scales, t, 0, t->columns, k + first);
            WITH_CONSTANT_FP8(t->b.dtype,
                              decode_steps(t, k, first, min64(first + t->b.block_depth, depth), scales, DTYPE))
        }
    }
}

INLINE Product block_product(const GemmTile *t, int64_t row, int64_t k, int64_t depth, int64_t a_row, int64_t a_step) {
    return (Product){t->sums + row * GEMM_SUM_PITCH,
                     GEMM_SUM_PITCH,
                     t->decoded + STRIP_OFFSET,
                     a_row,
                     a_step,
                     t->decoded,
                     PAIR,
                     PANEL_FLOATS,
                     depth,
                     k > 0};
}

static void multiply_k_inner(const GemmTile *t, int64_t k, int64_t depth) {
    for (int64_t row = 0; row < t->rows; row += MICRO_ROWS) {
        int64_t rows = min64(MICRO_ROWS, t->rows - row);
        for (int64_t r = row; r < row + rows; r++) {
            decode_line(t->decoded + STRIP_OFFSET + (r - row) * STRIP_PITCH, &t->a, t->row + r, k, depth);
            if (r + MICRO_ROWS < t->rows)
                prefetch_bytes(element_at(&t->a, t->row + r + MICRO_ROWS, k), depth * element_size(t->a.dtype));
        }
        Product product = block_product(t, row, k, depth, STRIP_PITCH, 1);
        multiply_as(&product, rows, t->columns);
    }
}

static void multiply_k_outer(const GemmTile *t, int64_t k, int64_t depth) {
    enum { AHEAD = 8 };
    for (int64_t row = 0; row < t->rows; row += GEMM_ROW_UNIT) {
        int64_t rows = min64(GEMM_ROW_UNIT, t->rows - row);
        for (int64_t i = 0; i < depth; i++) {
            if (i + AHEAD < depth)
                prefetch_bytes(element_at(&t->a, t->row + row, k + i + AHEAD), rows * element_size(t->a.dtype));
            decode(t->decoded + STRIP_OFFSET + i * GEMM_ROW_UNIT, element_at(&t->a, t->row + row, k + i), t->a.dtype,
                   rows);
        }
        Product product = block_product(t, row, k, depth, 1, GEMM_ROW_UNIT);
        multiply_as(&product, rows, t->columns);
    }
}

/* One panel of the weight, read once from start to end. An FP8 weight without blocks is left too small by
 * decode_factor, and `a`, which is then FP8 too, is made that much larger, so that every product is exactly the same.
 */
INLINE void stream_panel(const GemmTile *t, int64_t column, int rows, bool has_blocks, DType dtype) {
    enum { PAIRS = PANEL_WIDTH / PAIR, PREFETCH_BYTES = 1024 };
    const int64_t size = element_size(dtype);
    const char *from = element_at(&t->b, t->column + column, 0);
    Pair sums[STREAMED_ROWS][PAIRS] = {{{{{0}}}}};
    float scales[PANEL_WIDTH];
    for (int64_t k = 0; k < t->depth; k++, from += PANEL_WIDTH * size) {
        __builtin_prefetch(from + PREFETCH_BYTES);
        if (has_blocks && (k & (t->b.block_depth - 1)) == 0)
            decode_scales(scales, t, column, PANEL_WIDTH, k);
        UNROLL
        for (int64_t p = 0; p < PAIRS; p++) {
            Pair weights = has_blocks ? times_scales(load_pair(from + p * PAIR, dtype), scales + p * PAIR)
                                      : load_pair_unscaled(from + p * PAIR * size, dtype);
            UNROLL
            for (int r = 0; r < rows; r++) {
                F32 factor = splat(t->decoded[r * t->depth + k]);
                sums[r][p].half[0] = mul_add(factor, weights.half[0], sums[r][p].half[0]);
                sums[r][p].half[1] = mul_add(factor, weights.half[1], sums[r][p].half[1]);
            }
        }
    }
    UNROLL
    for (int64_t r = 0; r < rows; r++) {
        UNROLL
        for (int64_t p = 0; p < PAIRS; p++)
            store_pair(t->sums + r * GEMM_SUM_PITCH + column + p * PAIR, sums[r][p], DTYPE_F32);
    }
}

INLINE void stream_panels(const GemmTile *t, bool has_blocks, DType dtype) {
    for (int64_t column = 0; column < t->columns; column += PANEL_WIDTH)
        if (t->rows == 1)
            stream_panel(t, column, 1, has_blocks, dtype);
        else
            stream_panel(t, column, STREAMED_ROWS, has_blocks, dtype);
}

static void stream_weights(const GemmTile *t) {
    for (int64_t r = 0; r < t->rows; r++)
        decode_line(t->decoded + r * t->depth, &t->a, t->row + r, 0, t->depth);
    if (t->b.block_depth) {
        WITH_CONSTANT_FP8(t->b.dtype, stream_panels(t, true, DTYPE))
        return;
    }
    for (int64_t i = 0; i < t->rows * t->depth && t->b.dtype == DTYPE_E4M3; i += LANES)
        store(t->decoded + i, load(t->decoded + i) * decode_factor(DTYPE_E4M3));
    WITH_CONSTANT_DTYPE(t->b.dtype, stream_panels(t, false, DTYPE))
}

static bool can_stream_weights(const GemmTile *t) {
    return t->rows <= STREAMED_ROWS && t->a.layout == LAYOUT_K_INNER && t->b.layout == LAYOUT_PANELS &&
           t->rows * t->depth + PAIR <= GEMM_DECODED_FLOATS && element_size(t->a.dtype) <= element_size(t->b.dtype);
}

static void gemm_tile(const GemmTile *t) {
    if (can_stream_weights(t)) {
        stream_weights(t);
        return;
    }
    for (int64_t k = 0; k == 0 || k < t->depth; k += GEMM_DEPTH) {
        int64_t depth = min64(GEMM_DEPTH, t->depth - k);
        decode_b(t, k, depth);
        if (t->a.layout == LAYOUT_K_INNER)
            multiply_k_inner(t, k, depth);
        else
            multiply_k_outer(t, k, depth);
    }
}

#endif
