#include "base/polynomial.h"

#include "tests/support/support.h"

static const char *const names[MAX_DIMS] = {"batch", "seq"};

Test(polynomial, arithmetic_is_exact_and_canonical) {
    Polynomial batch = poly_dim(0), seq = poly_dim(1), one = poly_constant(1), longer, product, other, back;
    cr_assert(poly_add(&seq, &one, 1, &longer) && poly_multiply(&batch, &longer, &product) &&
              poly_multiply(&longer, &batch, &other));
    cr_assert(!memcmp(&product, &other, sizeof product));
    cr_assert_str_eq(poly_format(&product, names).text, "batch * seq + batch");
    cr_assert(poly_divide(&product, &longer, &back) && !memcmp(&back, &batch, sizeof back));
    cr_assert(!poly_divide(&product, &seq, &back));
    cr_assert(poly_add(&longer, &seq, -1, &back) && !memcmp(&back, &one, sizeof back));
    int64_t value;
    cr_assert(poly_evaluate(&product, (int64_t[MAX_DIMS]){3, 4}, &value) && value == 15);
    cr_assert(poly_solvable_dim(&product, 0) == NONE && poly_solvable_dim(&product, 1) == 1);
}

Test(polynomial, a_bound_holds_for_every_value_of_the_dims) {
    Polynomial seq = poly_dim(1), ten = poly_constant(10), falling;
    int64_t bound;
    cr_assert(poly_add(&ten, &seq, -1, &falling) && poly_bound(&falling, (int64_t[MAX_DIMS]){1, 7}, &bound));
    cr_assert_eq(bound, 10);
}

Test(polynomial, overflow_is_refused) {
    Polynomial huge = poly_constant(INT64_MAX), power = poly_dim(0), result;
    cr_assert(!poly_add(&huge, &huge, 1, &result) && !poly_multiply(&huge, &huge, &result));
    cr_assert(poly_multiply(&power, &power, &power) && poly_multiply(&power, &power, &power));
    cr_assert(!poly_multiply(&power, &power, &result), "an eighth power would carry into the next dim");
}
