/* The micro-kernel: a few rows of FP32 by a PAIR of columns, held in registers. Each sum takes its terms in the order
 * of k, one FMA each, so its bits do not depend on how a product is cut into blocks. */
#ifndef FUSE8_RUNTIME_CPU_SIMD_MULTIPLY_H
#define FUSE8_RUNTIME_CPU_SIMD_MULTIPLY_H

#include "runtime/cpu/simd/vector.h"

#if LANES == 16 || defined(__aarch64__)
enum { MICRO_ROWS = 8 }; /* 16 sums in 32 registers */
#else
enum { MICRO_ROWS = 6 }; /* 12 sums in 16 registers */
#endif

/* c[r][j] (+)= sum over k of a[r * a_row + k * a_step] * b[j / PAIR * b_panel + k * b_step + j % PAIR] */
typedef struct Product {
    float *c;
    int64_t c_pitch;
    const float *a;
    int64_t a_row, a_step;
    const float *b;
    int64_t b_step, b_panel;
    int64_t depth;
    bool accumulate;
} Product;

INLINE void micro_kernel(const Product *p, float *c, const float *a, const float *b, int rows) {
    const int64_t a_row = p->a_row, a_step = p->a_step, b_step = p->b_step, c_pitch = p->c_pitch;
    F32 sums[MICRO_ROWS][2];
    UNROLL
    for (int r = 0; r < rows; r++) {
        sums[r][0] = p->accumulate ? load(c + r * c_pitch) : splat(0);
        sums[r][1] = p->accumulate ? load(c + r * c_pitch + LANES) : splat(0);
    }
    _Pragma("GCC unroll 4") for (int64_t k = p->depth; k > 0; k--, a += a_step, b += b_step) {
        F32 low = load(b), high = load(b + LANES);
        UNROLL
        for (int r = 0; r < rows; r++) {
            F32 factor = splat(a[r * a_row]);
            sums[r][0] = mul_add(factor, low, sums[r][0]);
            sums[r][1] = mul_add(factor, high, sums[r][1]);
        }
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        store(c + r * c_pitch, sums[r][0]);
        store(c + r * c_pitch + LANES, sums[r][1]);
    }
}

INLINE void multiply_strip(const Product *p, int64_t row, int rows, int64_t columns) {
    for (int64_t j = 0; j < columns; j += PAIR)
        micro_kernel(p, p->c + row * p->c_pitch + j, p->a + row * p->a_row, p->b + j / PAIR * p->b_panel, rows);
}

/* Columns are rounded up to a PAIR, for which b and c must have room. */
INLINE void multiply_as(const Product *p, int64_t rows, int64_t columns) {
    int64_t row = 0;
    for (; row + MICRO_ROWS <= rows; row += MICRO_ROWS)
        multiply_strip(p, row, MICRO_ROWS, columns);
    UNROLL
    for (int part = 4; part; part /= 2)
        if (rows - row >= part) {
            multiply_strip(p, row, part, columns);
            row += part;
        }
}

static void multiply(const Product *p, int64_t rows, int64_t columns) {
    multiply_as(p, rows, columns);
}

#endif
