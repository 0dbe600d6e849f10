/* A head and its loss in chunks give what the reference gives for all tokens at once. */
#include "tests/conformance/conformance.h"

static const char head_spec[] = "dim batch <= 2\n"
                                "dim seq <= 20\n"
                                "const dtype = f32\n"
                                "const tied = false\n"
                                "const cap = 0\n"
                                "const classes = 48\n"
                                "layer lm(ids: i32[batch, seq], labels: i32[batch, seq]) -> loss {\n"
                                "  param table: dtype[classes, 16] = normal(1)\n"
                                "  param up: dtype[32, 16] = normal(0.3)\n"
                                "  param down: dtype[16, 32] = normal(0.3)\n"
                                "  param bias: dtype[classes] = normal(1)\n"
                                "  head = table\n"
                                "  if !tied {\n"
                                "    param head: dtype[classes, 16] = normal(0.3)\n"
                                "  }\n"
                                "  h = linear(embedding(ids, table), up, recipe = none, parallel = column)\n"
                                "  h = linear(gelu(h), down, recipe = none, parallel = row)\n"
                                "  logits = linear(h, head, bias, recipe = none)\n"
                                "  if cap > 0 {\n"
                                "    logits = cap * tanh(logits / cap)\n"
                                "  }\n"
                                "  loss = cross_entropy(logits, labels)\n"
                                "}\n";

/* Only one label in `period` counts, or none for 0. */
static void keep_labels(Run *run, int period) {
    f8_tensor labels = tensor_in(run->inputs, "labels");
    for (int64_t i = 0; i < f8_tensor_count(&labels); i++)
        ((int32_t *)labels.data)[i] = period && i % period == period - 1 ? (int32_t)(i * 7 % 37) : IGNORED_LABEL;
}

static Run *open_head(const char *options, const char *dims, int period) {
    Run *run = open_on_back_end(head_spec, text_of("train loss_chunks:3 %s", options), dims);
    keep_labels(run, period);
    return run;
}

Test(conformance, a_loss_in_chunks_agrees_for_any_tokens_and_labels) {
    Run *run = open_head("none", NULL, 1);
    for (int period = 0; period <= 3; period++) {
        keep_labels(run, period);
        expect_step_agrees(run, 2e-5);
    }
    run_close(run);
    run = open_head("none tied=true cap=3 classes=37", "batch=1 seq=17", 2);
    expect_step_agrees(run, 2e-5);
    run_close(run);
}

Test(conformance, a_loss_in_chunks_is_the_same_in_calls_apart_and_adds_up_over_micro_batches) {
    Run *run = open_head("none dtype=bf16", NULL, 1);
    expect_step_agrees(run, 1e-2);
    const f8_tensors *of_step = outputs_of(run);
    double loss = *values_named(run, "loss"), *gradient = values_named(run, "head.grad");

    CHECK(f8_step(run->instance, F8_ACCUMULATE, error));
    for (int i = 0; i < 48 * 16; i++)
        gradient[i] *= 2;
    cr_expect_lt(relative_distance(values_named(run, "head.grad"), gradient, (int64_t)48 * 16), 1e-6);

    CHECK(f8_forward(run->instance, NULL, error));
    cr_expect_eq(*values_named(run, "loss"), loss);
    CHECK(f8_backward(run->instance, NULL, 0, error));
    expect_same_bits(of_step, outputs_of(run), "a backward of its own");

    ((int32_t *)tensor_in(run->inputs, "labels").data)[39] = 48;
    expect_fault(run, "48");
    run_close(run);
}

/* The input's outlier is in the last chunk. A second step scales all chunks alike, by the histories. */
static Run *after_two_quantized_steps(int chunks) {
    Run *run = open_head(text_of("delayed quantize_head loss_chunks:%d", chunks), NULL, 1);
    double *table = values_named(run, "table");
    int32_t *ids = tensor_in(run->inputs, "ids").data;
    for (int i = 0; i < 40; i++)
        ids[i] = i;
    table[(ptrdiff_t)39 * 16] = 50;
    set_values(run, "table", table);
    run_step(run);
    CHECK(f8_wait(run->instance, NULL, error));
    run_step(run);
    return run;
}

Test(conformance, a_quantized_head_records_the_amax_of_all_its_chunks) {
    if (strcmp(BACK_END, "cpu") != 0 && !on_real_gpu() && !getenv("FUSE8_THOROUGH"))
        cr_skip_test("needs FUSE8_THOROUGH on the simulated device");
    Run *whole = after_two_quantized_steps(1), *chunked = after_two_quantized_steps(3);
    const char *history = "head.fp8.input.amax_history";
    cr_expect_eq(*values_named(chunked, history), *values_named(whole, history));
    cr_expect_lt(relative_distance(values_named(chunked, "loss"), values_named(whole, "loss"), 1), 1e-5);
    cr_expect_lt(
        relative_distance(values_named(chunked, "head.grad"), values_named(whole, "head.grad"), (int64_t)48 * 16), 0.1);
    run_close(whole);
    run_close(chunked);
}

Test(conformance, a_head_in_chunks_takes_any_recipe) {
    if (!getenv("FUSE8_THOROUGH"))
        cr_skip_test("needs FUSE8_THOROUGH");
    for (const char *const *recipe = recipe_names + RECIPE_NONE + 1; *recipe; recipe++) {
        const char *options = text_of("%s quantize_head adamw dtype=f16 classes=37", *recipe);
        Run *whole = open_head(text_of("%s loss_chunks:1", options), "seq=13", 2),
            *chunked = open_head(options, "seq=13", 2);
        run_step(whole);
        run_step(chunked);
        double tolerance = strstr(*recipe, "fp4") ? 0.4 : 0.15; /* the scales and the blocks have other tokens */
        cr_expect_lt(relative_distance(values_named(chunked, "loss"), values_named(whole, "loss"), 1), tolerance / 10,
                     "%s", *recipe);
        cr_expect_lt(
            relative_distance(values_named(chunked, "head.grad"), values_named(whole, "head.grad"), (int64_t)37 * 16),
            tolerance, "%s", *recipe);
        run_close(whole);
        run_close(chunked);
    }
}

Test(conformance, ranks_run_a_loss_in_chunks, .fini = remove_scratch) {
    skip_without_gpus(2);
    write_text("m.f8", head_spec);
    Run *run = open_head("none", NULL, 2);
    CHECK(f8_tensors_save(run->params, scratch_path("w"), error));
    CHECK(f8_tensors_save(run->inputs, scratch_path("in"), error));
    run_close(run);
    const char *command = "fuse8 run m.f8 --target " BACK_END " --mode train --recipe none --weights w --input in";
    succeed(text_of("%s -o want", command));
    succeed_on(2, text_of("%s -o got --loss-chunks 2 --tp 2 --sequence-parallel", command));
    expect_close_files("got", "want", 2e-5, "chunks on two ranks");
}
