#include "ir/reference.h"
#include "runtime/instance.h"
#include "tests/support/support.h"

/* One tensor is moved along a direction, and the reference evaluator runs without rounding. */
typedef struct Probe {
    const Run *run;
    const char *moved;
    double distance;
} Probe;

static double direction(int64_t index) {
    return sin((double)(index * index) + 1);
}

static void read_moved(void *context, const Node *node, double *values, int64_t count) {
    const Probe *probe = context;
    f8_tensor tensor = tensor_of(probe->run, node->name);
    const double *stored = values_of(&tensor);
    for (int64_t i = 0; i < count; i++)
        if (node->attrs.role == ROLE_RESULT_GRAD)
            values[i] = direction(i + 7);
        else
            values[i] = stored[i] + (!strcmp(node->name, probe->moved) ? probe->distance * direction(i) : 0);
}

/* The results against their seeds; or, given a name, that gradient against the direction. */
static double project(Graph *g, Probe probe, const char *gradient) {
    Reference reference = {g, .unrounded = true, .read = read_moved, .context = &probe};
    memcpy(reference.dims, ((const Instance *)probe.run->instance)->dims, sizeof reference.dims);
    cr_assert_eq(reference_run(&reference), OK);
    double sum = 0;
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        if (node->op == OP_OUTPUT && (gradient ? !strcmp(node->name, gradient) : node->attrs.role == ROLE_RESULT))
            for (int64_t i = 0; i < reference_count(&reference, node); i++)
                sum += reference.values[ref][i] * direction(gradient ? i : i + 7);
    }
    return sum;
}

static void check_every_gradient(Graph *g, PassContext *cx, void *run) {
    const double step = 1e-6;
    Graph *forward = graph_clone(g);
    pass_differentiate(g, cx);
    int checked = 0;
    for (Ref ref = 1; ref < forward->nodes.count; ref++) {
        const Node *leaf = node_at(forward, ref);
        if ((leaf->op != OP_INPUT && leaf->op != OP_PARAM) || leaf->attrs.frozen || leaf->dtype == DTYPE_I32)
            continue;
        double derived = project(g, (Probe){run, ""}, text_of("%s.grad", leaf->name));
        double measured = (project(forward, (Probe){run, leaf->name, step}, NULL) -
                           project(forward, (Probe){run, leaf->name, -step}, NULL)) /
                          (2 * step);
        cr_expect(fabs(derived - measured) <= 1e-5 * fabs(measured) + 1e-8 && measured != 0,
                  "%s: %.9g, but differences give %.9g", leaf->name, derived, measured);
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
        {packed_spec, "tokens=60 seqs=2"},
        {grouped_spec, "tokens=6"},
        {experts_spec, "seq=4"},
        {stacked_spec, "seq=5"},
        {"layer f(x: f32[3, 8]) -> y {\n  a, b = split(x, [5, 3])\n  c, d, e = split(x, [2, 3, 3])\n  y = concat(a * "
         "a, b * d, e)\n}",
         ""},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Run *run = run_open((Run){cases[i][0], "train none", cases[i][1]});
        with_graph(cases[i][0], "train none", check_every_gradient, run);
        run_close(run);
    }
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
