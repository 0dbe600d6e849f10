/* Where each pass fires, and where it must decline. */
#include "tests/support/support.h"

static const char *with_body(const char *body) {
    return text_of("dim n <= 64\nlayer f(x: bf16[n, 32]) -> y {\n  param w: bf16[32, 32]\n  param u: bf16[32, 32]\n"
                   "  param b: bf16[32]\n  %s\n}",
                   body);
}

static int casts_in(const char *spec, const char *options) {
    return count_words(dump_after("fuse", spec, options), "= quantize(");
}

Test(quantize_pass, follows_the_recipe_and_its_default_format) {
    cr_expect_eq(casts_in(linear_spec, "train none"), 0);
    cr_expect_eq(casts_in(linear_spec, "train tensorwise"), 3);
    cr_expect_eq(casts_in(linear_spec, "train rowwise"), 6, "each direction is cast from the unquantized tensor");
    EXPECT_HAS(dump_after("quantize", linear_spec, "train"), "\"weight.fp8.grad_output.amax_history\" : f32[1024]");
    EXPECT_HAS(dump_after("quantize", linear_spec, "train tensorwise"), "e5m2");
    EXPECT_LACKS(dump_after("quantize", linear_spec, "train tensorwise e4m3"), "e5m2");
    EXPECT_LACKS(dump_after("quantize", linear_spec, "train rowwise"), "e5m2");
    EXPECT_HAS(dump_after("quantize", linear_spec, "train rowwise hybrid"), "e5m2");
    EXPECT_HAS(dump_after("quantize", linear_spec, ""), "row_amax");
}

Test(quantize_pass, the_spec_overrides_the_options) {
    cr_expect_eq(casts_in(with_body("y = linear(linear(x, w, recipe = none), u)"), "tensorwise"), 2);
    cr_expect_eq(casts_in(with_body("y = linear(linear(x, w, recipe = tensorwise), u)"), "none"), 2);
    EXPECT_HAS(explain_spec(with_body("y = linear(x, w, recipe = none)"), ""),
               "stays in bf16: the spec asks for the recipe none");
}

Test(quantize_pass, inference_never_writes_state) {
    EXPECT_LACKS(dump_after("fuse", linear_spec, "delayed"), "assign");
    cr_expect_eq(count_words(dump_after("fuse", linear_spec, "train delayed"), "= assign("), 3);
}

static int64_t saved_bytes(const char *spec, const char *options) {
    return figures_of(spec, options).saved_bytes;
}

Test(quantize_pass, the_input_of_a_gemm_is_saved_in_fp8_only) {
    const char *spec = with_body("y = linear(rmsnorm(x, b), w)");
    cr_expect_eq(saved_bytes(spec, "train none n=2000") - saved_bytes(spec, "train none n=1000"), 1000L * 32 * 2);
    for (const char *const *recipe = (const char *const[]){"delayed", "tensorwise", "rowwise", NULL}; *recipe; recipe++)
        cr_expect_eq(saved_bytes(spec, text_of("train %s n=2000", *recipe)) -
                         saved_bytes(spec, text_of("train %s n=1000", *recipe)),
                     1000L * 32, "%s", *recipe);
    const char *frozen =
        "dim n <= 9\nlayer f(x: bf16[n, 32]) -> y {\n  frozen param w: bf16[32, 32]\n  y = linear(-x, w)\n}";
    cr_expect_eq(saved_bytes(frozen, "train tensorwise n=1000"), 0);
}

Test(accumulate, is_fast_only_for_an_fp8_fprop) {
    const char *said = explain_spec(linear_spec, "train");
    EXPECT_HAS(said, "fprop of weight: e4m3 x e4m3, fast");
    EXPECT_HAS(said, "dgrad of weight: e5m2 x e4m3, precise");
    EXPECT_HAS(said, "wgrad of weight: e5m2 x e4m3, precise");
    EXPECT_LACKS(dump_after("accumulate", linear_spec, "train no_fast_accum"), "accumulate=fast");
    EXPECT_LACKS(dump_after("accumulate", linear_spec, "train none"), "accumulate=fast");
    EXPECT_LACKS(dump_after("accumulate", with_body("y = linear(x, w, accumulate = precise)"), ""), "accumulate=fast");
    cr_expect_eq(
        count_words(dump_after("accumulate", with_body("y = linear(x, w, accumulate = fast)"), "train no_fast_accum"),
                    "accumulate=fast"),
        1);
}

Test(cse, one_cast_feeds_q_k_and_v) {
    for (const char *const *recipe = (const char *const[]){"delayed", "tensorwise", "rowwise", NULL}; *recipe; recipe++)
        cr_expect_eq(casts_in(block_spec, *recipe), 4 + 2, "%s: four weights, and two activations", *recipe);
    EXPECT_HAS(dump_after("fuse", block_spec, "train delayed"), "\"v.weight.fp8.input.amax_history\"");
}

Test(cse, keeps_apart_what_differs) {
    cr_expect_eq(casts_in(with_body("y = linear(x, w) + linear(x, u, recipe = rowwise)"), "tensorwise"), 4);
    const char *ir = dump_after("cse", with_body("y = rmsnorm(x, b) + rmsnorm(x, b) + rmsnorm(x, b, eps = 1)"), "");
    cr_expect_eq(count_words(ir, "= rmsnorm("), 2);
    cr_expect_eq(count_words(ir, "= param"), 3);
}

Test(dce, drops_what_nothing_reads_but_keeps_the_interface) {
    const char *spec = with_body("idle = gelu(linear(x, w))\n  y = relu(x)");
    const char *ir = dump_after("dce", spec, "train");
    cr_expect(!strstr(ir, "matmul") && !strstr(ir, "gelu") && !strstr(ir, "amax_history"), "%s", ir);
    EXPECT_HAS(ir, "param \"w\"");
    EXPECT_HAS(ir, "= relu(");
    EXPECT_HAS(explain_spec(spec, ""), "gelu is dropped: nothing reads it");
}

Test(hoist, only_fixed_weights_are_cast_ahead) {
    cr_expect_str_eq(kernels_of(linear_spec, "", "prepare_kernels"), "amax scale quantize\npack\n");
    cr_expect_str_eq(kernels_of(linear_spec, "", NULL), "amax scale quantize linear (fprop)\n");
    cr_expect_str_eq(kernels_of(linear_spec, "train tensorwise", "prepare_kernels"), "");
    EXPECT_HAS(kernels_of(packed_spec, "train tensorwise", "prepare_kernels"), "quantize\npack");
    EXPECT_LACKS(kernels_of(packed_spec, "train delayed", "prepare_kernels"), "quantize");
}

Test(layout, transposes_fp8_for_the_target_and_reads_wider_types_in_place) {
    cr_expect_eq(count_words(dump_after("fuse", linear_spec, "train tensorwise"), "= transpose("), 2);
    EXPECT_LACKS(dump_after("fuse", linear_spec, "train none"), "= transpose(");
    EXPECT_LACKS(kernels_of(with_body("y = linear(transpose(x), transpose(x))"), "none", NULL), "transpose");
}

Test(fuse, a_delayed_mlp_has_every_fusion_forward_and_backward) {
    cr_expect_str_eq(kernels_of(mlp_spec, "train delayed", NULL),
                     "scale\n"
                     "amax quantize transpose\n"
                     "rmsnorm amax quantize linear (fprop)\n"
                     "amax quantize transpose\n"
                     "swiglu amax quantize linear add (fprop)\n"
                     "scale check_amaxes\n"
                     "amax quantize transpose linear (dgrad)\n"
                     "linear (wgrad)\n"
                     "swiglu_grad amax quantize transpose linear check_amaxes (dgrad)\n"
                     "linear (wgrad)\n"
                     "rmsnorm_grad add\n"
                     "record_amax\n");
}

Test(fuse, a_cast_waits_for_its_own_amax_unless_the_history_gives_the_scale) {
    cr_expect_str_eq(kernels_of(norm_linear_spec, "tensorwise", NULL),
                     "layernorm amax scale\nquantize linear (fprop)\n");
    EXPECT_HAS(explain_spec(norm_linear_spec, "tensorwise"),
               "it waits for scale, which needs a reduction over all rows");
    cr_expect_str_eq(kernels_of(norm_linear_spec, "delayed", "cold_kernels"),
                     "layernorm amax scale\nquantize linear (fprop)\n");
    cr_expect_str_eq(kernels_of(norm_linear_spec, "delayed", NULL), "layernorm quantize linear (fprop)\n");
}

Test(fuse, an_epilogue_takes_pointwise_ops_and_reductions_over_rows) {
    const char *kernels = kernels_of(with_body("y = linear(gelu(linear(x, w, b)), u) + x"), "train delayed", NULL);
    EXPECT_HAS(kernels, "linear gelu (fprop)\n");
    EXPECT_HAS(kernels, "\nlinear add (fprop)\n");
    EXPECT_HAS(kernels, "linear gelu_grad bias_grad check_amaxes (dgrad)\n");
}

Test(fuse, a_layer_that_nobody_foresaw_fuses_too) {
    cr_expect_str_eq(kernels_of(with_body("c = x - mean(x)\n  y = softmax(c / sqrt(sum(c * c))) * tanh(x)"), "", NULL),
                     "mean sub mul sum sqrt div softmax tanh\n");
}

Test(fuse, declines_and_says_why) {
    static const char *const cases[][3] = {
        {"y = softmax(linear(x, w))", "linear (fprop)\nsoftmax\n",
         "it needs whole rows, and a GEMM finishes its result in tiles"},
        {"h = -x\n  y = h * sum(h, axis = 0)", "neg sum\nmul\n", "needs sum from line 7"},
        {"y = relu(reshape(-x, [2 * n, 16]))", "neg\nrelu\n", "their rows do not line up"},
        {"y = relu(transpose(-x))", "neg transpose\nrelu\n", "transpose is complete only after its last row"},
        {"h = -x\n  y = linear(h, h)", "neg\nlinear (fprop)\n", "each row of the GEMM reads all of it"},
        {"y = -attention(-x, x, x, heads = 2)", "neg\nattention\nneg\n", "attention has a kernel of its own"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        cr_expect_str_eq(kernels_of(with_body(cases[i][0]), "none", NULL), cases[i][1], "%s", cases[i][0]);
        EXPECT_HAS(explain_spec(with_body(cases[i][0]), "none"), cases[i][2]);
    }
}

Test(fuse, can_be_turned_off) {
    cr_expect_str_eq(kernels_of(mlp_spec, "none no_fuse", NULL),
                     "rmsnorm\nlinear (fprop)\nswiglu\nlinear (fprop)\nadd\noutput\n");
}
