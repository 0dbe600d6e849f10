#include "base/accumulator.h"

#include <math.h>
#include <string.h>

#include "base/common.h"

enum { INSTRUCTION_TERMS = 32, PROMOTED_TERMS = 128, KEPT_FRACTION_BITS = 13, FLOAT_FRACTION_BITS = 23 };
enum { FLOAT_BIAS = 127, NO_EXPONENT = -FLOAT_BIAS };

static int exponent_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return (int)(bits >> FLOAT_FRACTION_BITS & 0xFF) - FLOAT_BIAS;
}

static float power_of_two(int exponent) {
    uint32_t bits = (uint32_t)(exponent + FLOAT_BIAS) << FLOAT_FRACTION_BITS;
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

static float cut_fraction(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits &= ~0U << (FLOAT_FRACTION_BITS - KEPT_FRACTION_BITS);
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* A subnormal counts with its format's lowest exponent, since the hardware does not normalize it. */
static int stored_exponent(float x, bool is_e5m2) {
    return (int)max64(exponent_of(x), is_e5m2 ? -14 : -6);
}

static float run_instruction(Factors a, Factors b, int64_t first, int64_t count, float running) {
    float products[INSTRUCTION_TERMS], plain = running;
    int top = exponent_of(running);
    for (int64_t i = 0; i < count; i++) {
        float x = a.values[(first + i) * a.stride], y = b.values[(first + i) * b.stride];
        plain += products[i] = x * y;
        if (products[i] != 0)
            top = (int)max64(top, stored_exponent(x, a.is_e5m2) + stored_exponent(y, b.is_e5m2));
    }
    if (!isfinite(plain) || top == NO_EXPONENT)
        return plain;
    float to_units = power_of_two(KEPT_FRACTION_BITS - top);
    int32_t units = (int32_t)(running * to_units);
    for (int64_t i = 0; i < count; i++)
        units += (int32_t)(products[i] * to_units);
    return cut_fraction((float)units / to_units);
}

float hopper_dot(Factors a, Factors b, int64_t count, bool fast) {
    float total = 0, running = 0;
    for (int64_t first = 0; first < count; first += INSTRUCTION_TERMS) {
        if (!fast && first % PROMOTED_TERMS == 0) {
            total += running;
            running = 0;
        }
        running = run_instruction(a, b, first, min64(INSTRUCTION_TERMS, count - first), running);
    }
    return total + running;
}

static double longest_run(int64_t count, bool fast) {
    return (double)(fast ? count : min64(count, PROMOTED_TERMS));
}

/* A cut loses from 0 to 1 unit, which is at most 2^-13 of the sum, so its mean square is a third of a unit's. The
 * running sum's square grows evenly, which halves that, and an instruction's terms also align with their largest. */
double hopper_relative_error(int64_t count, bool fast) {
    return ldexp(sqrt((longest_run(count, fast) + INSTRUCTION_TERMS) / 6), -KEPT_FRACTION_BITS);
}

/* Cuts of opposite signs cancel, down to their root. Those of the sign that prevails add up. */
double hopper_error_bound(int64_t count, bool fast, SumSizes sizes) {
    double run = longest_run(count, fast), unit = ldexp(fabs(sizes.sum) + sqrt(sizes.squares), -KEPT_FRACTION_BITS);
    double surplus = sizes.magnitudes > 0 ? run * fabs(sizes.sum) / sizes.magnitudes : 0;
    return unit * (2 * sqrt(run) + surplus / 2);
}
