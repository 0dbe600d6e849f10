/* Comparisons, where, clamp, max and pow at the values where they have a rule of their own. */
#include "tests/conformance/conformance.h"

#define VALUES(...) ((const double[]){__VA_ARGS__})
#define EXPECT_VALUES(run, name, ...) expect_values(run, name, VALUES(__VA_ARGS__), COUNT_OF(VALUES(__VA_ARGS__)))

static void expect_values(const Run *run, const char *name, const double *want, int count) {
    const double *got = values_named(run, name);
    for (int i = 0; i < count; i++)
        cr_expect(isnan(want[i]) ? isnan(got[i]) : got[i] == want[i], "%s[%d] is %.10g, not %.10g", name, i, got[i],
                  want[i]);
}

static void finish_step(Run *run) {
    run_step(run);
    CHECK(f8_wait(run->instance, NULL, error));
}

Test(conditions, agree_with_the_reference_with_and_without_fusion) {
    const char *options[] = {"train", "train dtype=bf16"};
    for (int i = 0; i < COUNT_OF(options); i++) {
        Run *run = open_on_back_end(conditions_spec, options[i], "batch=2 seq=7");
        Run *unfused = open_on_back_end(conditions_spec, text_of("%s no_fuse", options[i]), "batch=2 seq=7");
        expect_step_agrees(run, i ? 0x1p-9 : 2e-5);
        run_step(unfused);
        expect_same_bits(outputs_of(run), outputs_of(unfused), options[i]);
        run_close(run);
        run_close(unfused);
    }
}

Test(conditions, floats_compare_as_in_ieee_and_a_number_takes_the_tensors_type) {
    Run *run = open_on_back_end("layer f(x: bf16[5]) -> (eq, ne, lt, le, gt, ge, zero) {\n"
                                "  eq = x == 0.1\n  ne = x != 0.1\n  lt = x < 0.1\n  le = 0.1 >= x\n  gt = x > -inf\n"
                                "  ge = x >= x\n  zero = x == 0\n}",
                                "", "");
    set_values(run, "x", VALUES(0.1, NAN, -INFINITY, -0.0, 3));
    finish_step(run);
    EXPECT_VALUES(run, "eq", 1, 0, 0, 0, 0);
    EXPECT_VALUES(run, "ne", 0, 1, 1, 1, 1);
    EXPECT_VALUES(run, "lt", 0, 0, 1, 1, 0);
    EXPECT_VALUES(run, "le", 1, 0, 1, 1, 0);
    EXPECT_VALUES(run, "gt", 1, 0, 0, 1, 1);
    EXPECT_VALUES(run, "ge", 1, 0, 1, 1, 1);
    EXPECT_VALUES(run, "zero", 0, 0, 0, 1, 0);
    run_close(run);
}

/* Some of these have the bits of a NaN, of -0 or of a subnormal, and some lie between two FP32. */
Test(conditions, integers_stay_exact) {
    Run *run = open_on_back_end("dim n <= 9\nlayer f(x: i32[n]) -> (eq, le, gt, half, chosen, truth, clamped) {\n"
                                "  eq = x == 16777217\n  le = x <= -5000000\n  gt = n > x\n  half = x < 0.5\n"
                                "  chosen = where(x != -1, x, -5000001)\n  truth = where(x, 2.5, 0)\n"
                                "  clamped = clamp(x, min = -5000001, max = 16777217)\n}",
                                "", "n=7");
    set_values(run, "x", VALUES(16777217, 16777216, -5000000, -1, INT32_MIN, 0, INT32_MAX));
    finish_step(run);
    EXPECT_VALUES(run, "eq", 1, 0, 0, 0, 0, 0, 0);
    EXPECT_VALUES(run, "le", 0, 0, 1, 0, 1, 0, 0);
    EXPECT_VALUES(run, "gt", 0, 0, 1, 1, 1, 1, 0);
    EXPECT_VALUES(run, "half", 0, 0, 1, 1, 1, 1, 0);
    EXPECT_VALUES(run, "chosen", 16777217, 16777216, -5000000, -5000001, INT32_MIN, 0, INT32_MAX);
    EXPECT_VALUES(run, "truth", 2.5, 2.5, 2.5, 2.5, 2.5, 0, 2.5);
    EXPECT_VALUES(run, "clamped", 16777217, 16777216, -5000000, -1, -5000001, 0, 16777217);
    run_close(run);
}

Test(conditions, nothing_of_the_side_not_taken_gets_through_where) {
    Run *run = open_on_back_end("layer f(c: f32[4], a: f32[4], b: f32[4]) -> y { y = where(c, a, b) }", "train", "");
    set_values(run, "c", VALUES(-2, -0.0, NAN, 0));
    set_values(run, "a", VALUES(1, NAN, 3, INFINITY));
    set_values(run, "b", VALUES(NAN, 2, -INFINITY, 4));
    set_values(run, "y.grad", VALUES(INFINITY, NAN, 5, 6));
    finish_step(run);
    EXPECT_VALUES(run, "y", 1, 2, 3, 4);
    EXPECT_VALUES(run, "a.grad", INFINITY, 0, 5, 0);
    EXPECT_VALUES(run, "b.grad", 0, NAN, 0, 6);
    EXPECT_VALUES(run, "c.grad", 0, 0, 0, 0);
    run_close(run);
}

Test(conditions, clamp_passes_the_gradient_at_its_bounds) {
    Run *run = open_on_back_end("layer f(x: f32[6]) -> y { y = clamp(x, -1, 2) }", "train", "");
    set_values(run, "x", VALUES(-3, -1, 0, 2, INFINITY, NAN));
    set_values(run, "y.grad", VALUES(1, 2, 3, 4, 5, 6));
    finish_step(run);
    EXPECT_VALUES(run, "y", -1, -1, 0, 2, 2, NAN);
    EXPECT_VALUES(run, "x.grad", 0, 2, 3, 4, 0, 0);
    run_close(run);
}

Test(conditions, a_nan_wins_a_max_and_ties_share_its_gradient) {
    Run *run = open_on_back_end("layer f(x: f32[3, 3]) -> (y, z) {\n  y = max(x)\n  z = max(stop_gradient(x), 0)\n}",
                                "train", "");
    set_values(run, "x", VALUES(-2, -7, -2, 1, NAN, 9, -INFINITY, -INFINITY, -INFINITY));
    set_values(run, "y.grad", VALUES(4, 1, 3));
    finish_step(run);
    EXPECT_VALUES(run, "y", -2, NAN, -INFINITY);
    EXPECT_VALUES(run, "z", 1, NAN, 9);
    EXPECT_VALUES(run, "x.grad", 2, 0, 2, NAN, NAN, NAN, 1, 1, 1);
    run_close(run);
}

Test(conditions, pow_takes_negative_numbers_and_zero) {
    Run *run = open_on_back_end("layer f(x: f32[4]) -> (y, one, inverse, root, odd) {\n  y = pow(x, 3) + pow(x, 0)\n"
                                "  z = stop_gradient(x)\n  one = pow(z, 1)\n  inverse = pow(z, -2)\n"
                                "  root = pow(z, -0.5)\n  odd = pow(slice(z, 0, 3), 0.3)\n}",
                                "train", "");
    set_values(run, "x", VALUES(-2, 0, 1, 4));
    set_values(run, "y.grad", VALUES(1, 1, 1, 1));
    finish_step(run);
    EXPECT_VALUES(run, "y", -7, 1, 2, 65);
    EXPECT_VALUES(run, "x.grad", 12, 0, 3, 48);
    EXPECT_VALUES(run, "one", -2, 0, 1, 4);
    EXPECT_VALUES(run, "inverse", 0.25, INFINITY, 1, 0.0625);
    EXPECT_VALUES(run, "root", NAN, INFINITY, 1, 0.5);
    EXPECT_VALUES(run, "odd", NAN, 0, 1);
    run_close(run);
}
