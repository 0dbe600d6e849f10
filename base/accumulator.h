/* A model of how Hopper's tensor cores sum products of FP8 numbers.
 *
 * One instruction takes 32 exact products and the running sum, cuts each off 13 bits below the largest exponent among
 * them, adds them, and cuts the sum to 14 significant bits. Every cut is toward zero. */
#ifndef FUSE8_BASE_ACCUMULATOR_H
#define FUSE8_BASE_ACCUMULATOR_H

#include <stdbool.h>
#include <stdint.h>

/* Numbers that an FP8 format holds exactly, `stride` apart. */
typedef struct Factors {
    const float *values;
    int64_t stride;
    bool is_e5m2; /* or else E4M3 */
} Factors;

/* Fast accumulation carries the running sum through all of `count`. Precise accumulation starts it afresh every 128
 * terms, and adds those parts in FP32. */
float hopper_dot(Factors a, Factors b, int64_t count, bool fast);

/* What those cuts may do to sums of `count` terms, in any order. The first is the root mean square of the errors over
 * that of the sums, for terms of either sign. */
double hopper_relative_error(int64_t count, bool fast);

/* The second bounds the error of one sum, whatever the signs. */
typedef struct SumSizes {
    double sum, magnitudes, squares; /* the sums of the terms, of their magnitudes and of their squares */
} SumSizes;

double hopper_error_bound(int64_t count, bool fast, SumSizes sizes);

#endif
