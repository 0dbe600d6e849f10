#include "tests/support/support.h"

static int forward_gemms(const char *spec, const char *options) {
    return count_words(kernels_of(spec, options, NULL), "(fprop)");
}

static const char *with_body(const char *body) {
    return text_of("dim n <= 64\nlayer f(x: bf16[n, 32]) -> y {\n  param w: bf16[32, 32]\n  param u: bf16[32, 32]\n"
                   "  param v: bf16[32, 32]\n  param t: bf16[32, 32]\n  param b: bf16[32]\n  %s\n}",
                   body);
}

Test(merge, takes_every_recipe_in_inference_and_in_training) {
    for (Recipe recipe = RECIPE_NONE; recipe_names[recipe]; recipe++) {
        cr_expect_eq(forward_gemms(siblings_spec, recipe_names[recipe]), 1, "%s", recipe_names[recipe]);
        cr_expect_eq(forward_gemms(siblings_spec, text_of("train %s", recipe_names[recipe])), 1, "%s",
                     recipe_names[recipe]);
    }
    cr_expect_eq(forward_gemms(siblings_spec, "no_fuse"), 3);
    EXPECT_HAS(explain_spec(siblings_spec, ""), "fprop of a.weight + b.weight + c.weight: e4m3 x e4m3");
}

Test(merge, takes_three_at_a_time) {
    cr_expect_eq(forward_gemms(with_body("y = linear(x, w) * linear(x, u) + linear(x, v) * linear(x, t)"), ""), 2);
}

Test(merge, leaves_linears_that_are_not_alike) {
    cr_expect_eq(forward_gemms(with_body("y = linear(x, w) * linear(-x, u)"), ""), 2);
    cr_expect_eq(forward_gemms(with_body("y = linear(x, w, b) * linear(x, u)"), ""), 2);
    cr_expect_eq(forward_gemms(with_body("y = linear(x, w, recipe = none) * linear(x, u)"), ""), 2);
}

Test(merge, says_why_it_declines) {
    EXPECT_HAS(explain_spec(siblings_spec, "n=40"), "3 linears read one input, but stay apart: a width is no multiple");
    EXPECT_HAS(explain_spec(with_body("y = attention(linear(x, w), linear(x, u), linear(x, v), heads = 2)"), ""),
               "most of the result would have to be copied apart again");
    const char *chained = "layer f(x: bf16[32, 32], w: bf16[32, 32]) -> y { y = -linear(x, linear(x, w)) }";
    EXPECT_HAS(explain_spec(chained, "none"), "a weight is ready only after the first of them");
}

static int64_t saved_bytes(const char *spec, const char *options) {
    return figures_of(spec, text_of("train tensorwise %s", options)).saved_bytes;
}

Test(merge, saves_no_more_for_backward) {
    cr_expect_leq(saved_bytes(siblings_spec, "tokens=4096"), saved_bytes(siblings_spec, "tokens=4096 no_fuse"));
    const char *attends = with_body("y = attention(tanh(linear(x, w)), tanh(linear(x, u)), linear(x, v), heads = 2)");
    cr_expect_eq(forward_gemms(attends, "train tensorwise"), 1);
    cr_expect_leq(saved_bytes(attends, "n=4096"), saved_bytes(attends, "n=4096 no_fuse"));
}
