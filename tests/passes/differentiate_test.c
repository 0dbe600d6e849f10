/* The backward stage: its values against finite differences, and what it leaves out. */
#include "tests/support/support.h"

static void check_every_gradient(Graph *g, PassContext *cx, void *run) {
    Graph *forward = graph_clone(g);
    pass_differentiate(g, cx);
    int checked = 0;
    for (Ref ref = 1; ref < forward->nodes.count; ref++) {
        const Node *leaf = node_at(forward, ref);
        if ((leaf->op != OP_INPUT && leaf->op != OP_PARAM) || leaf->attrs.frozen || leaf->dtype == DTYPE_I32)
            continue;
        cr_expect_neq(expect_gradients_match(forward, g, run, leaf->name), 0, "%s", leaf->name);
        checked++;
    }
    cr_assert_gt(checked, 0);
}

Test(differentiate, gradients_match_finite_differences) {
    const char *cases[][2] = {
        {linear_spec, "tokens=5"},
        {norm_linear_spec, "tokens=5"},
        {mlp_spec, "tokens=3"},
        {block_spec, "seq=6"},
        {language_model_spec, "batch=2 seq=5"},
        {small_ops_spec, "tokens=6"},
        {broadcast_spec, "seq=4"},
        {axes_spec, "seq=4"},
        {conditions_spec, "seq=4"},
        {products_spec, "seq=4"},
        {"layer f(a: f32[2, 3, 4], b: f32[2, 5, 3]) -> y { y = matmul(transpose(a), transpose(b)) }", ""},
        {"layer f(x: f32[]) -> y { y = x + log_softmax(sigmoid(x)) }", ""},
        {packed_spec, "tokens=60 seqs=2"},
        {grouped_spec, "tokens=6"},
        {experts_spec, "seq=4"},
        {stacked_spec, "seq=5"},
        {rotations_spec, "seq=3"},
        {grouped_routing_spec, "seq=3"},
        {"layer f(x: f32[3, 8]) -> y {\n  a, b = split(x, [5, 3])\n  c, d, e = split(x, [2, 3, 3])\n"
         "  y = concat(a * a, b * d, e)\n}",
         ""},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Run *run = run_open((Run){cases[i][0], "train none", cases[i][1]});
        with_graph(cases[i][0], "train none", check_every_gradient, run);
        run_close(run);
    }
}

Test(differentiate, joins_the_gradients_of_slices_in_either_order) {
    const char *spec = "layer f(x: f32[3, 8]) -> y { y = concat(-slice(x, 4, 8), slice(x, 0, 4)) }";
    EXPECT_LACKS(dump_after("differentiate", spec, "train"), "= add");
}

Test(differentiate, leaves_inference_alone) {
    EXPECT_LACKS(dump_after("differentiate", mlp_spec, ""), "backward:");
}

Test(differentiate, builds_only_the_gemms_that_a_gradient_needs) {
    const char *spec = "layer f(x: f32[4, 8]) -> y {\n  frozen param fixed: f32[8, 8]\n  param free: f32[8, 8]\n"
                       "  y = linear(x, fixed) + linear(stop_gradient(x), free)\n}";
    const char *ir = dump_after("differentiate", spec, "train");
    cr_expect(count_words(ir, "gemm=dgrad") == 1 && count_words(ir, "gemm=wgrad") == 1);
    EXPECT_HAS(ir, "\"fixed\" gemm=dgrad");
    EXPECT_HAS(ir, "\"free\" gemm=wgrad");
    EXPECT_LACKS(ir, "fixed.grad");
    EXPECT_HAS(explain_spec(spec, "train"), "no Wgrad, and its input is not saved: the weight is frozen");
}

Test(differentiate, a_gradient_has_its_values_type_and_a_params_is_f32) {
    const char *ir = dump_after("differentiate", linear_spec, "train dtype=bf16");
    EXPECT_HAS(ir, "\"x.grad\" role=input_grad : bf16");
    EXPECT_HAS(ir, "\"weight.grad\" role=param_grad : f32");
    EXPECT_LACKS(ir, "= cast");
}

Test(differentiate, what_no_gradient_reaches_gets_zeros) {
    Run *run =
        run_open((Run){"layer f(x: f32[3]) -> y {\n  param idle: f32[3]\n  y = stop_gradient(x * idle)\n}", "train"});
    set_values(run, "idle.grad", (double[]){5, 5, 5});
    run_step(run);
    f8_tensor gradient = tensor_of(run, "idle.grad");
    cr_expect_arr_eq(values_of(&gradient), ((double[]){0, 0, 0}), 3 * sizeof(double));
    run_close(run);
}

Test(differentiate, the_jitter_of_a_scalar_is_one) {
    const char *ir = dump_after("differentiate", "layer f(x: f32[]) -> y { y = jitter(x, 0.1) }", "train");
    EXPECT_LACKS(ir, "role=result : f32[1]");
    EXPECT_HAS(ir, "role=result : f32[]");
}
