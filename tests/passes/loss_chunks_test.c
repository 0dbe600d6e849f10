/* What the chunks of a head and its loss save, and when there are none. */
#include "tests/support/support.h"

static const char *spec_ending(const char *results, const char *ending) {
    return text_of("dim tokens <= 2048\n"
                   "const classes = 8192\n"
                   "layer m(x: bf16[tokens, 32], labels: i32[tokens]) -> %s {\n"
                   "  param w: bf16[classes, 32]\n"
                   "  logits = linear(x, w, recipe = none)\n"
                   "  %s\n"
                   "}\n",
                   results, ending);
}

static const char *plain_spec(void) {
    return spec_ending("loss", "loss = cross_entropy(logits, labels)");
}

Test(loss_chunks, hold_an_eighth_of_the_logits_by_default) {
    const int64_t logit_bytes = INT64_C(2048) * 8192 * 2;
    f8_plan_info whole = figures_of(plain_spec(), "train loss_chunks:1");
    cr_expect_geq(whole.saved_bytes + whole.workspace_bytes, 2 * logit_bytes);
    for (const char *const *options = (const char *const[]){"train", "train adamw dp:2", "none", NULL}; *options;
         options++) {
        f8_plan_info chunked = figures_of(plain_spec(), *options);
        cr_expect_lt(chunked.saved_bytes + chunked.workspace_bytes, 2 * logit_bytes / 7, "%s", *options);
    }
    cr_expect_eq(figures_of(plain_spec(), "train").flops, whole.flops);
}

Test(loss_chunks, say_why_there_are_none) {
    static const char *const cases[][3] = {
        {"(loss, logits)", "loss = cross_entropy(logits, labels)", "they are a result"},
        {"loss", "loss = exp(cross_entropy(logits, labels))", "needs what is made from all of them"},
        {"loss", "loss = cross_entropy(logits - mean(logits, axis = 0), labels)", "all logits exist at once"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        EXPECT_HAS(explain_spec(spec_ending(cases[i][0], cases[i][1]), "train"), cases[i][2]);
    EXPECT_HAS(explain_spec(plain_spec(), "train functional"), "a framework calls backward apart");
    EXPECT_LACKS(explain_spec(plain_spec(), "train classes=100"), "loss_chunks");
}

static f8_tensors *step_with(const char *spec, const char *options, int threads) {
    Run *run = run_open((Run){spec, text_of("train tokens=70 classes=50 %s", options), .threads = threads});
    int32_t *labels = tensor_in(run->inputs, "labels").data;
    for (int i = 0; i < 70; i += 3)
        labels[i] = IGNORED_LABEL;
    run_step(run);
    f8_tensors *outputs = outputs_of(run);
    run_close(run);
    return outputs;
}

static double distance_in(const f8_tensors *got, const f8_tensors *want, const char *name) {
    f8_tensor ours = tensor_in(got, name), theirs = tensor_in(want, name);
    return relative_distance(values_of(&ours), values_of(&theirs), f8_tensor_count(&theirs));
}

Test(loss_chunks, keep_the_bits_of_the_loss_and_of_each_row) {
    const f8_tensors *whole = step_with(plain_spec(), "", 1), *chunked = step_with(plain_spec(), "loss_chunks:8", 1);
    cr_expect_eq(distance_in(chunked, whole, "loss"), 0);
    cr_expect_eq(distance_in(chunked, whole, "x.grad"), 0);
    cr_expect_lt(distance_in(chunked, whole, "w.grad"), 1e-6);
    expect_same_bits(chunked, step_with(plain_spec(), "loss_chunks:8 no_fuse", 3), "fusion");
}

Test(loss_chunks, keep_the_ignored_rows_that_another_term_reads) {
    const char *spec =
        spec_ending("loss", "loss = cross_entropy(logits, labels) + mean(sum(logits * logits), axis = 0)");
    EXPECT_HAS(explain_spec(spec, "train"), "take up to 256 tokens at a time\n");
    const f8_tensors *whole = step_with(spec, "", 1), *chunked = step_with(spec, "loss_chunks:4", 1);
    cr_expect_eq(distance_in(chunked, whole, "loss"), 0);
    cr_expect_lt(distance_in(chunked, whole, "w.grad"), 1e-6);
}
