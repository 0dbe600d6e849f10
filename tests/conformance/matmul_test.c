/* Batched products. */
#include "tests/conformance/conformance.h"

typedef struct Product {
    const char *a, *b, *y, *dims;
} Product;

static const char *spec_of(const Product *p) {
    return text_of("const dtype = f32\ndim batch <= 3\ndim m <= 70\ndim n <= 300\ndim k <= 270\n"
                   "layer f(a: %s, b: %s) -> y { y = %s }",
                   p->a, p->b, p->y);
}

static void expect_products_agree(const Product *products, int count, const char *options, double tolerance) {
    for (const Product *p = products; p < products + count; p++) {
        Run *run = open_on_back_end(spec_of(p), options, p->dims);
        expect_step_agrees(run, tolerance);
        run_close(run);
    }
}

/* With their gradients, these have each layout of each operand, past the edge of a tile along each axis. */
static const Product layouts[] = {
    {"dtype[batch, m, k]", "dtype[batch, k, n]", "matmul(a, b)", "batch=2 m=67 n=259 k=9"},
    {"dtype[batch, 2, k, m]", "dtype[batch, 2, 24, k]", "matmul(transpose(a), transpose(b))", "batch=1 m=5 k=261"},
};

Test(matmul, agrees_in_every_layout) {
    expect_products_agree(layouts, COUNT_OF(layouts), "train", 2e-5);
}

Test(matmul, agrees_in_16_bits_and_in_mixed_types) {
    expect_products_agree(layouts, COUNT_OF(layouts), "train dtype=bf16", 0x1p-9);
    const Product mixed = {"f16[batch, m, 16]", "bf16[batch, 16, 8]", "matmul(a, b)", "m=3"};
    expect_products_agree(&mixed, 1, "", 2e-5);
}

Test(matmul, any_size_can_be_zero_or_one) {
    const char *dims[] = {"batch=0 m=2 n=3 k=4", "m=0 n=3 k=4", "m=2 n=0 k=4", "m=2 n=3 k=0", "m=1 n=1 k=1"};
    f8_plan *plan = compile_spec(spec_of(layouts), "train " BACK_END);
    for (int i = 0; i < COUNT_OF(dims); i++) {
        Run *run = run_open((Run){spec_of(layouts), "train " BACK_END, dims[i], .plan = plan});
        expect_step_agrees(run, 2e-5);
        run->plan = NULL;
        run_close(run);
    }
    f8_plan_destroy(plan);
}

/* The front end folds, broadcasts and sees through transposes, which the reference cannot judge. Sums of products can.
 */
Test(matmul, leading_axes_broadcast_as_in_numpy) {
    const char *cases[][3] = {{"batch, 2, 3, m, 5", "batch, 2, 1, 4, 5", "batch, 2, 1, 1, 4, 5"},
                              {"batch, 1, m, 5", "3, 4, 5", "3, 1, 4, 5"},
                              {"batch, m, 5", "4, 5", "4, 5"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *spec = text_of("dim batch <= 3\ndim m <= 9\nlayer f(a: f32[%s], b: f32[%s]) -> (y, z, want) {\n"
                                   "  y = matmul(a, transpose(b))\n  z = transpose(matmul(b, transpose(a)))\n"
                                   "  want = sum(reshape(a, [%.*s1, 5]) * reshape(b, [%s]))\n}",
                                   cases[i][0], cases[i][1], (int)strlen(cases[i][0]) - 1, cases[i][0], cases[i][2]);
        Run *run = open_on_back_end(spec, "", "batch=2 m=7");
        expect_step_agrees(run, 2e-5);
        f8_tensor want = tensor_of(run, "want");
        cr_expect_lt(relative_distance(values_named(run, "y"), values_of(&want), f8_tensor_count(&want)), 1e-6);
        cr_expect_lt(relative_distance(values_named(run, "z"), values_of(&want), f8_tensor_count(&want)), 1e-6);
        run_close(run);
    }
}

Test(matmul, attention_that_is_written_out_agrees_and_fusion_changes_no_bit) {
    Run *run = open_on_back_end(products_spec, "train none", "batch=2 seq=19");
    Run *unfused = open_on_back_end(products_spec, "train none no_fuse", "batch=2 seq=19");
    expect_step_agrees(run, 2e-5);
    run_step(unfused);
    expect_same_bits(outputs_of(run), outputs_of(unfused), "fusion");
    run_close(run);
    run_close(unfused);
}

Test(matmul, stays_wide_copies_no_transpose_and_takes_an_epilogue) {
    const char *spec = "dim s <= 64\nlayer f(q: bf16[2, 3, s, 16], k: bf16[2, 3, s, 16], bias: bf16[3, s, s]) -> y {\n"
                       "  y = matmul(q, permute(k, [0, 1, 3, 2])) / 4 + stop_gradient(bias)\n}";
    cr_expect_str_eq(kernels_of(spec, "tensorwise " BACK_END, "kernels"), "matmul div add (fprop)\n");
    const char *ir = dump_after("fuse", spec, "train tensorwise " BACK_END);
    EXPECT_LACKS(ir, "transpose");
    EXPECT_LACKS(ir, "e4m3");
    EXPECT_HAS(explain_spec(spec, BACK_END), "m = s, n = s, k = 16, 6 times");
}
