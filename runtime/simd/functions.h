/* Elementary functions on vectors, to a few units in the last place. They keep NaN, infinities and subnormals. */
#ifndef FUSE8_RUNTIME_SIMD_FUNCTIONS_H
#define FUSE8_RUNTIME_SIMD_FUNCTIONS_H

#include <float.h>

#include "runtime/simd/vector.h"

/* ln 2 in two parts; the first is so short that an exponent times it is exact. */
static const float ln2_high = 0x1.63p-1F, ln2_low = -0x1.bd0106p-13F;

/* The coefficients start with the highest power. */
INLINE F32 horner(F32 x, const float *coefficients, int count) {
    F32 y = splat(coefficients[0]);
    UNROLL
    for (int i = 1; i < count; i++)
        y = mul_add(y, x, splat(coefficients[i]));
    return y;
}

/* exp(x) = result * 2^exponent */
INLINE F32 exp_fraction(F32 x, I32 *exponent) {
    static const float taylor[] = {1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1, 1};
    const F32 rounder = splat(0x1.8p23F); /* adding it leaves a whole number in the low bits */
    F32 shifted = mul_add(x, splat((float)M_LOG2E), rounder), n = shifted - rounder;
    *exponent = (I32)((U32)shifted - (U32)rounder);
    return horner(mul_add(n, splat(-ln2_low), mul_add(n, splat(-ln2_high), x)), taylor, COUNT_OF(taylor));
}

INLINE F32 power_of_two(I32 exponent) {
    return (F32)(((U32)exponent + 127) << 23);
}

INLINE F32 vector_exp(F32 x) {
    I32 exponent;
    F32 fraction = exp_fraction(smaller(splat(89), larger(splat(-104), x)), &exponent);
    I32 half = exponent >> 1; /* in two steps, to reach subnormals and infinity */
    return fraction * power_of_two(half) * power_of_two(exponent - half);
}

/* For softmax, whose arguments are not above zero. What would be subnormal is 0, as those slow a GEMM down. The
 * polynomial is a minimax fit that is 1 at 0, and is off by less than 1e-7. */
INLINE F32 exp_of_score(F32 x) {
    static const float fit[] = {0.00829029735F, 0.0418980196F, 0.166676372F, 0.499991477F, 0.999999702F, 1};
    const F32 rounder = splat(0x1.8p23F + 127); /* adding it leaves a biased exponent in the low bits */
    F32 shifted = mul_add(x, splat((float)M_LOG2E), rounder), n = shifted - rounder;
    F32 fraction = horner(mul_add(n, splat(-ln2_low), mul_add(n, splat(-ln2_high), x)), fit, COUNT_OF(fit));
    return (F32)((I32)(fraction * (F32)((U32)shifted << 23)) & ~(x < -87));
}

INLINE F32 vector_log(F32 x) {
    static const float atanh_series[] = {2.F / 9, 2.F / 7, 2.F / 5, 2.F / 3};
    const uint32_t root_half = 0x3F3504F3; /* the fraction is brought between this and twice this */
    I32 is_subnormal = x < FLT_MIN;
    U32 bits = (U32)pick(is_subnormal, x * 0x1p24F, x) - root_half;
    F32 exponent = to_float(((I32)bits >> 23) - (is_subnormal & 24));
    F32 fraction = (F32)((bits & 0x7FFFFF) + root_half);
    F32 s = (fraction - 1) / (fraction + 1), s2 = s * s;
    F32 y = mul_add(s * s2, horner(s2, atanh_series, COUNT_OF(atanh_series)), s + s);
    y = mul_add(exponent, splat(ln2_high), mul_add(exponent, splat(ln2_low), y));
    y = pick(x > 0, y, pick(x == 0, splat(-INFINITY), splat(NAN)));
    return pick(x == INFINITY, x, y);
}

INLINE F32 vector_sigmoid(F32 x) {
    return 1 / (1 + vector_exp(-x));
}

INLINE F32 vector_tanh(F32 x) {
    static const float taylor[] = {21844.F / 6081075, -1382.F / 155925, 62.F / 2835, -17.F / 315, 2.F / 15, -1.F / 3};
    F32 size = (F32)magnitude_bits(x), square = x * x;
    F32 near_zero = mul_add(size * square, horner(square, taylor, COUNT_OF(taylor)), size);
    F32 y = pick(size < 0.4F, near_zero, 1 - 2 / (vector_exp(size + size) + 1));
    return (F32)((I32)y | ((I32)x & INT32_MIN));
}

/* Through erfc(z) = t * exp(p(t - 1/2) - z^2) with t = 1 / (1 + z/2), which stays accurate in the far tail.
 * p is a least-squares fit at Chebyshev nodes for z up to 10.5, and is off by less than 7e-8. */
INLINE F32 vector_normal_cdf(F32 x) {
    static const float fit[] = {0.148791149F,  -0.0322870687F, -0.262099147F, 0.108985431F, 0.279242277F,
                                -0.157664433F, -0.375057489F,  0.189366296F,  1.34528542F,  -0.671794057F};
    F32 t = 1 / mul_add((F32)magnitude_bits(x), splat((float)(M_SQRT1_2 / 2)), splat(1));
    F32 tail = 0.5F * t * vector_exp(mul_add(x * -0.5F, x, horner(t - 0.5F, fit, COUNT_OF(fit))));
    return pick(x < 0, tail, 1 - tail);
}

/* Near zero, the difference from a half would lose the low bits. */
INLINE F32 vector_erf(F32 x) {
    static const float taylor[] = {1.F / 685440, -1.F / 75600, 1.F / 9360, -1.F / 1320, 1.F / 216, -1.F / 42,
                                   1.F / 10,     -1.F / 3,     1};
    F32 size = (F32)magnitude_bits(x);
    F32 near_zero = size * (float)M_2_SQRTPI * horner(x * x, taylor, COUNT_OF(taylor));
    F32 y = pick(size < 0.8F, near_zero, 1 - 2 * vector_normal_cdf(size * (float)-M_SQRT2));
    return (F32)((I32)y | ((I32)x & INT32_MIN));
}

/* Those lanes of `y` that `is_far` marks, by the C library. */
OUTLINE F32 with_far_sines(F32 y, I32 is_far, F32 x, int quarters) {
    for (int i = 0; i < LANES; i++)
        if (is_far[i])
            y[i] = (float)(quarters ? cos((double)x[i]) : sin((double)x[i]));
    return y;
}

/* sin(x + quarters * pi / 2), for 0 or 1. The multiple of pi / 2 comes off in double precision and in two parts, of
 * which the first is so short that its product is exact. */
INLINE F32 vector_sine(F32 x, int quarters) {
    typedef double F64 __attribute__((vector_size(8 * LANES)));
    static const float sine[] = {1.F / 362880, -1.F / 5040, 1.F / 120, -1.F / 6};
    static const float cosine[] = {-1.F / 3628800, 1.F / 40320, -1.F / 720, 1.F / 24, -1.F / 2, 1};
    const F32 rounder = splat(0x1.8p23F); /* adding it leaves a whole number in the low bits */
    F32 size = (F32)magnitude_bits(x), shifted = mul_add(size, splat((float)M_2_PI), rounder);
    F64 turns = __builtin_convertvector(shifted - rounder, F64);
    F32 rest = __builtin_convertvector(
        __builtin_convertvector(size, F64) - turns * 0x1.921fb544p0 - turns * 0x1.0b4611a626331p-34, F32);
    F32 square = rest * rest;
    U32 quadrant = (U32)shifted + (uint32_t)quarters;
    F32 y = pick((quadrant & 1) != 0, horner(square, cosine, COUNT_OF(cosine)),
                 mul_add(rest * square, horner(square, sine, COUNT_OF(sine)), rest));
    y = (F32)((U32)y ^ (((quadrant << 30) ^ (quarters ? (U32){0} : (U32)x)) & 0x80000000U));
    I32 is_far = size > 0x1p20F;
    return any_lane(is_far) ? with_far_sines(y, is_far, x, quarters) : y;
}

/* As hash_pair of base/training.h. */
INLINE F32 hash_pairs(U32 keys, U32 indices) {
    U32 x = keys + indices * 0x9E3779B9U;
    x = (x ^ x >> 16) * 0x85EBCA6BU;
    x = (x ^ x >> 13) * 0xC2B2AE35U;
    return (F32)((x ^ x >> 16) >> 2);
}

#endif
