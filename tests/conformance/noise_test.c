/* What only training does to a model: attention's dropout, jitter, a padding row, and the loss that balances experts.
 */
#include "tests/conformance/conformance.h"

Test(conformance, attention_with_dropout_agrees_with_the_reference) {
    const char *spec = "dim tokens <= 80\n"
                       "layer f(q: f32[tokens, 32], k: f32[tokens, 16], v: f32[tokens, 16], offsets: i32[3]) -> y {\n"
                       "  y = attention(q, k, v, heads = 4, offsets = offsets, window = 50, dropout = 0.3)\n}";
    Run *run = open_on_back_end(spec, "train", "tokens=75");
    set_values(run, "offsets", (const double[]){0, 2, 75});
    expect_step_agrees(run, 2e-5);
    run_close(run);
}

/* Equal scores and one-hot values make y the weights themselves, and the gradient of v their product with dy. */
Test(conformance, attention_drops_weights_at_its_rate_and_only_in_training) {
    enum { TOKENS = 32, HEADS = 4, WIDTH = HEADS * TOKENS, COUNT = TOKENS * WIDTH };
    const char *spec = "layer f(q: f32[32, 128], v: f32[32, 128]) -> y {\n"
                       "  y = attention(q, q, v, heads = 4, causal = false, dropout = 0.25)\n}";
    Run *run = open_on_back_end(spec, "train", NULL);
    double *one_hot = kept(COUNT * sizeof *one_hot), *want_dv = kept(COUNT * sizeof *want_dv);
    for (int i = 0; i < COUNT; i++)
        one_hot[i] = i % TOKENS == i / WIDTH;
    scale_values(run, "q", 0);
    set_values(run, "v", one_hot);
    run_step(run);
    const double *y = values_named(run, "y"), *dy = values_named(run, "y.grad");
    double dropped = 0, in_next_head = 0;
    for (int i = 0; i < COUNT; i++) {
        cr_assert(y[i] == 0 || fabs(y[i] * TOKENS * 0.75 - 1) < 1e-5, "weight %d is %g", i, y[i]);
        dropped += (y[i] == 0) / (double)COUNT;
        in_next_head += (y[i] == 0 && y[(i + TOKENS) % COUNT] == 0) / (double)COUNT;
        int key = i % TOKENS, head_start = i % WIDTH - key;
        for (int j = 0; j < TOKENS; j++)
            want_dv[key * WIDTH + head_start + j] += y[i] * dy[i - key + j];
    }
    cr_expect_float_eq(dropped, 0.25, 0.027); /* four standard deviations, as below */
    cr_expect_float_eq(in_next_head, 0.0625, 0.018);
    cr_expect_lt(relative_distance(values_named(run, "v.grad"), want_dv, COUNT), 1e-5);
    CHECK(f8_evaluate(run->instance, NULL, error));
    y = values_named(run, "y");
    for (int i = 0; i < COUNT; i++)
        cr_assert_float_eq(y[i], 1.0 / TOKENS, 1e-7);
    run_close(run);
}

Test(conformance, jitter_is_uniform_and_only_in_training) {
    enum { COUNT = 64 * 64 };
    Run *run = open_on_back_end("layer f(x: f32[64, 64]) -> y { y = jitter(x, 0.5) }", "train", NULL);
    run_step(run);
    const double *x = values_named(run, "x"), *y = values_named(run, "y");
    double mean = 0, variance = 0;
    for (int i = 0; i < COUNT; i++) {
        double change = y[i] / x[i] - 1;
        cr_assert_leq(fabs(change), 0.5 + 1e-6);
        mean += change / COUNT;
        variance += change * change / COUNT;
    }
    cr_expect_float_eq(mean, 0, 0.018); /* four standard deviations, as below */
    cr_expect_float_eq(variance, 1.0 / 12, 0.005);
    CHECK(f8_evaluate(run->instance, NULL, error));
    cr_expect_eq(relative_distance(values_named(run, "y"), x, COUNT), 0);
    run_close(run);
}

Test(conformance, a_padding_row_is_read_but_gets_no_gradient) {
    Run *run = open_on_back_end(
        "layer f(ids: i32[3]) -> y {\n  param table: f32[3, 8]\n  y = embedding(ids, table, padding = 1)\n}", "train",
        NULL);
    set_values(run, "ids", (const double[]){0, 1, 2});
    run_step(run);
    const double *dy = values_named(run, "y.grad"), *gradient = values_named(run, "table.grad");
    cr_expect_eq(relative_distance(values_named(run, "y"), values_named(run, "table"), 24), 0);
    for (int i = 0; i < 24; i++)
        cr_expect_eq(gradient[i], i / 8 == 1 ? 0 : dy[i], "element %d", i);
    run_close(run);
}

/* Pooled, the three tokens choose the experts 2 and 1 times, and give them shares that add up to 1.75 and 1.25. */
Test(conformance, the_load_balancing_loss_pools_all_routes) {
    const char *spec = "layer f(a: f32[2, 2], b: f32[1, 2]) -> loss {\n"
                       "  weights, experts = route(a, k = 1)\n  weights, experts = route(b, k = 1)\n"
                       "  loss = load_balancing_loss(0.5)\n}";
    Run *run = open_on_back_end(spec, "train", NULL);
    set_values(run, "a", (const double[]){log(3), 0, log(3), 0});
    set_values(run, "b", (const double[]){0, log(3)});
    set_values(run, "loss.grad", (const double[]){1});
    run_step(run);
    cr_expect_float_eq(*values_named(run, "loss"), (2 * 1.75 + 1.25) / 9, 1e-6);
    cr_expect_float_eq(*values_named(run, "b.grad"), 0.25 * 0.75 / 9, 1e-7);
    run_close(run);
}

/* Without the second token, the experts are chosen 2 and 0 times, and have shares that add up to 1.25 and 0.75. */
Test(conformance, the_load_balancing_loss_leaves_out_masked_tokens) {
    const char *spec = "layer f(a: f32[3, 2], mask: i32[3]) -> loss {\n"
                       "  weights, experts = route(a, k = 1)\n  loss = load_balancing_loss(0.5, mask = mask)\n}";
    Run *run = open_on_back_end(spec, "train", NULL);
    set_values(run, "a", (const double[]){log(3), 0, 0, log(3), 0, 0});
    set_values(run, "mask", (const double[]){1, 0, 7});
    set_values(run, "loss.grad", (const double[]){1});
    run_step(run);
    cr_expect_float_eq(*values_named(run, "loss"), 2 * 1.25 / 4, 1e-6);
    cr_expect_float_eq(values_named(run, "a.grad")[0], 2 * 0.25 * 0.75 / 4, 1e-7);
    cr_expect_eq(values_named(run, "a.grad")[2], 0);
    run_close(run);
}
