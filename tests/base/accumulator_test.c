#include "base/accumulator.h"

#include "tests/support/support.h"

enum { TERMS = 4096 };

static float ones[TERMS];

static float sum_of(const float *terms, int64_t count, bool fast) {
    for (int i = 0; i < TERMS; i++)
        ones[i] = 1;
    return hopper_dot((Factors){terms, 1}, (Factors){ones, 1}, count, fast);
}

Test(accumulator, terms_are_cut_toward_zero_13_bits_below_the_largest) {
    cr_expect_eq(sum_of((float[]){256, 0x1p-5F}, 2, true), 256 + 0x1p-5F);
    cr_expect_eq(sum_of((float[]){256, 0x1p-6F, 0x1p-6F}, 3, true), 256);
    cr_expect_eq(sum_of((float[]){256, -0x1.Ep-6F}, 2, true), 256);
    cr_expect_eq(sum_of((float[]){256, 256, 0x1p-5F}, 3, true), 512, "the sum keeps 14 bits");
    cr_expect_eq(sum_of((float[]){0, 0}, 2, true), 0);
    cr_expect(isnan(sum_of((float[]){1, NAN}, 2, true)));
}

Test(accumulator, products_are_not_normalized) {
    /* 1.5 * 1.5 has the exponent 0 and not 1, so 2^-13 survives beside it. */
    const float a[] = {1.5F, -1.5F, 0x1p-6F}, b[] = {1.5F, 1.5F, 0x1p-7F};
    cr_expect_eq(hopper_dot((Factors){a, 1}, (Factors){b, 1}, 3, true), 0x1p-13F);
    /* In E4M3 2^-9 is subnormal and counts as 2^-6; in E5M2 it is itself. */
    const float c[] = {0x1p-9F, 0x1p-9F}, d[] = {256, 0x1p-5F};
    cr_expect_eq(hopper_dot((Factors){c, 1}, (Factors){d, 1}, 2, true), 0.5F);
    cr_expect_eq(hopper_dot((Factors){c, 1, true}, (Factors){d, 1}, 2, true), 0.5F + 0x1p-14F);
}

Test(accumulator, precise_sums_start_afresh_every_128_terms) {
    static float terms[TERMS] = {256};
    for (int i = 1; i < TERMS; i++)
        terms[i] = 0x1p-6F;
    cr_expect_eq(sum_of(terms, TERMS, true), 256);
    cr_expect_eq(sum_of(terms, TERMS, false), 256 + (TERMS - 128) * 0x1p-6F);
}
