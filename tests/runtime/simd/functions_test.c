/* The vector functions against libm in double precision, on every instruction set. */
#include <float.h>

#include "runtime/simd/simd.h"
#include "tests/support/support.h"

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double normal_cdf(double x) {
    return erfc(-x / sqrt(2)) / 2;
}

typedef struct Function {
    TileOp op;
    double (*exact)(double);
    double ulps, floor; /* allowed: this many units of 2^-24 of the result, plus the floor */
} Function;

/* The tail of the normal distribution inherits the rounding of x^2 / 2, which is up to 100 there. */
static const Function functions[] = {
    {TILE_EXP, exp, 3, FLT_TRUE_MIN},
    {TILE_LOG, log, 4},
    {TILE_SQRT, sqrt, 1},
    {TILE_TANH, tanh, 6},
    {TILE_SIGMOID, sigmoid, 4, FLT_MIN},
    {TILE_NORMAL_CDF, normal_cdf, 8, 1e-9},
    {TILE_ERF, erf, 6, FLT_TRUE_MIN},
    {TILE_SIN, sin, 3},
    {TILE_COS, cos, 3},
};

Test(functions, are_accurate_over_all_of_fp32) {
    enum { COUNT = 1 << 18 };
    float *x = kept(COUNT * sizeof *x), *y = kept(COUNT * sizeof *y);
    for (uint32_t i = 0; i < COUNT; i++)
        memcpy(x + i, &(uint32_t){i * 16384 + i % 16381}, sizeof *x);
    memcpy(x, (float[]){0, -0.F, INFINITY, -INFINITY, NAN, 1, FLT_MAX, 88.7F, 88.8F, -103.9F}, 10 * sizeof *x);
    const SimdKernels *simd;
    for (int set = 0; (simd = vector_kernels(set)); set++)
        for (const Function *f = functions; f < functions + COUNT_OF(functions); f++) {
            simd->map[f->op](&(Lanes){y}, (Lanes[TILE_OPERANDS]){{x}}, 1, COUNT);
            for (int i = 0; i < COUNT; i++) {
                double want = f->exact(x[i]);
                bool close =
                    isnan(want) ? isnan(y[i])
                                : y[i] == (float)want || fabs(y[i] - want) <= f->ulps * 0x1p-24 * fabs(want) + f->floor;
                if (!close)
                    cr_assert_fail("%s, function %d of %a: %a, not %a", simd->name, (int)(f - functions), x[i], y[i],
                                   want);
            }
        }
    cr_assert_not_null(vector_kernels(0));
}

Test(functions, transposes_of_every_size_move_every_element_and_no_other) {
    enum { PITCH = 41 };
    const SimdKernels *simd;
    uint8_t in[PITCH * PITCH * 4], out[sizeof in], want[sizeof in];
    for (size_t i = 0; i < sizeof in; i++)
        in[i] = (uint8_t)(i * 7 % 251 + 1);
    for (int set = 0; (simd = vector_kernels(set)); set++)
        for (int64_t size = 1; size <= 4; size *= 2)
            for (int64_t rows = 0; rows < PITCH; rows += 8 - rows % 3)
                for (int64_t columns = 0; columns < PITCH; columns += 5 + columns % 4) {
                    memset(out, 0, sizeof out);
                    memset(want, 0, sizeof want);
                    for (int64_t i = 0; i < rows * columns; i++)
                        memcpy(want + (i % columns * PITCH + i / columns) * size,
                               in + (i / columns * PITCH + i % columns) * size, (size_t)size);
                    simd->transpose(out, PITCH, in, PITCH, rows, columns, (int)size);
                    cr_assert_arr_eq(out, want, sizeof out);
                }
}
