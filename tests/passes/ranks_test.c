/* How a graph is split over ranks, and where its collectives go. */
#include "plan/plan.h"
#include "tests/support/support.h"

static const char attention_spec[] =
    "const heads = 4\n"
    "const kv = 2\n"
    "layer block(x: bf16[2, 64, 32]) -> y {\n"
    "  param qkv: bf16[(heads + 2 * kv) * 16, 32]\n"
    "  param out: bf16[32, heads * 16]\n"
    "  q, k, v = split(linear(x, qkv, parallel = column), [heads * 16, kv * 16, kv * 16])\n"
    "  a = attention(rope(q, heads = heads), rope(k, heads = kv), v, heads = heads)\n"
    "  y = linear(a, out, parallel = row)\n"
    "}\n";

static void expect_refusal(const char *spec, const char *words, const char *message) {
    f8_plan *plan;
    f8_compile_options options = options_of(words);
    CHECK_FAILS(f8_compile_text(spec, "m.f8", &options, &plan, error), F8_ERROR_SPEC, message);
}

Test(rank_passes, heads_stay_split_from_a_merged_weight_to_one_sum) {
    const char *kernels = kernels_of(attention_spec, "train none tp:2", NULL);
    cr_expect_eq(count_words(kernels, "all_reduce"), 2);
    EXPECT_LACKS(kernels, "all_gather");
    EXPECT_HAS(explain_spec(attention_spec, "tp:2"), "over 2 ranks, in 3 segments");
}

Test(rank_passes, what_cannot_be_split_is_named) {
    expect_refusal(attention_spec, "tp:4", "m.f8:7:41: error: rope: the 2 heads of x cannot be split over 4 ranks");
    expect_refusal(parallel_mlp_spec, "tp:5", "a part of 144 of the width 288 cannot be split over 5 ranks");
}

Test(rank_passes, an_op_that_needs_whole_rows_gets_them_gathered) {
    const char *spec =
        "layer m(x: f32[4, 8]) -> y {\n  param w: f32[8, 8]\n  y = softmax(linear(x, w, parallel = column))\n}";
    EXPECT_HAS(explain_spec(spec, "tp:2"), "is gathered: softmax needs all its columns");
}

Test(rank_passes, gathers_move_fp8_under_every_recipe) {
    for (const char *const *recipe =
             (const char *const[]){"delayed", "tensorwise", "rowwise", "blockwise", "mxfp8", "mxfp8-32x32", NULL};
         *recipe; recipe++) {
        const char *text = explain_spec(parallel_mlp_spec, text_of("train dtype=bf16 tp:2 sequence %s", *recipe));
        EXPECT_HAS(text, "fprop gathers its operand in FP8");
        EXPECT_HAS(text, "all_gather of e4m3");
    }
}

Test(rank_passes, a_steady_delayed_step_has_one_collective_for_its_amaxes) {
    const char *options = "train delayed tp:2 dp:2 sequence";
    cr_expect_eq(count_words(kernels_of(parallel_mlp_spec, options, NULL), "all_max"), 1);
    cr_expect_gt(count_words(kernels_of(parallel_mlp_spec, options, "cold_kernels"), "all_max"), 1);
}

Test(rank_passes, a_chunk_is_sent_before_the_next_is_multiplied) {
    const char *kernels = kernels_of(parallel_mlp_spec, "rowwise tokens=1024 tp:2 sequence chunks:3", NULL);
    cr_expect_eq(count_words(kernels, "reduce_scatter"), 3);
    cr_expect_eq(count_words(strstr(kernels, "reduce_scatter"), "(fprop)"), 4, "%s", kernels);
}

Test(rank_passes, the_default_chunks_follow_the_tokens) {
    cr_expect_eq(count_words(kernels_of(parallel_mlp_spec, "none tp:2", NULL), "all_reduce"), 1);
    cr_expect_eq(count_words(kernels_of(parallel_mlp_spec, "none tp:2 tokens=4096", NULL), "all_reduce"), 8);
}

Test(rank_passes, the_first_gemm_waits_only_for_the_codes_and_scales_of_its_chunk) {
    const char *text = explain_spec(parallel_mlp_spec, "rowwise tokens=1024 tp:2 sequence chunks:4");
    EXPECT_HAS(text, "linear  [chunk 1 of 4]  (waits for 3)");
}

static bool results_trail(const char *spec, const char *options) {
    f8_plan *plan = compile_spec(spec, options);
    bool trail = plan_steady_variant((Plan *)plan)->results_trail;
    f8_plan_destroy(plan);
    return trail;
}

Test(rank_passes, backward_waits_for_a_result_only_if_it_reads_it_or_the_step_can_fault) {
    const char *head = "layer f(x: f32[64, 32], ids: i32[64]) -> y {\n"
                       "  param w: f32[32, 32]\n"
                       "  y = %s\n"
                       "}\n";
    cr_expect(results_trail(parallel_mlp_spec, "train tp:2 sequence"));
    cr_expect(results_trail(text_of(head, "linear(x, w, parallel = row)"), "train tp:2"));
    cr_expect_not(results_trail(parallel_mlp_spec, "tp:2 sequence"));
    cr_expect_not(results_trail(text_of(head, "tanh(linear(x, w, parallel = row))"), "train tp:2"));
    cr_expect_not(results_trail(text_of(head, "linear(x + embedding(ids, w), w, parallel = row)"), "train tp:2"));
}

Test(rank_passes, a_wgrad_runs_beside_the_sum_of_its_dgrad) {
    const char *kernels = kernels_of(parallel_mlp_spec, "train none tp:2", NULL);
    EXPECT_HAS(strstr(strstr(kernels, "(dgrad)"), "all_reduce"), "(wgrad)");
}

Test(rank_passes, heads_that_a_later_op_cuts_are_refused_also_where_only_the_keys_are_split) {
    expect_refusal("layer f(x: f32[5, 32]) -> y {\n"
                   "  param w: f32[32, 32]\n"
                   "  y = swiglu(attention(x, linear(x, w, parallel = column), x, heads = 8))\n"
                   "}\n",
                   "tp:2", "other ops cut across them");
}

Test(rank_passes, a_reshape_of_no_columns_does_not_keep_its_rows) {
    const char *spec = "dim tokens <= 11\n"
                       "layer f(x: f32[tokens, 8]) -> y {\n"
                       "  param w: f32[0, 8]\n"
                       "  y = tanh(reshape(linear(x, w, parallel = row), [0]))\n"
                       "}\n";
    EXPECT_HAS(explain_spec(spec, "train tp:2 sequence"), "reshape needs all its rows");
}
