/* The collectives by which ranks agree: where they stand, what they mean, and that the verifier misses none. */
#include "ir/reference/reference.h"
#include "ir/verify.h"
#include "tests/support/support.h"

static const char classifier[] = "layer m(x: f32[8, 16], labels: i32[8]) -> loss {\n"
                                 "  param w: f32[10, 16]\n"
                                 "  loss = cross_entropy(linear(x, w), labels)\n"
                                 "}\n";

Test(synchronize, gradients_amaxes_and_faults_are_reduced_by_nodes) {
    const char *options = "train delayed adamw dp:2", *text = dump_after("synchronize", classifier, options);
    EXPECT_HAS(text, "mesh tp 1, dp 2\n");
    EXPECT_HAS(text, "\"w.grad\" role=param_grad partial=(dp)");
    cr_expect_eq(count_words(text, "over=(dp) in_place=1 deferred=1"), 2,
                 "the gradient, and the labels with their loss");
    cr_expect_eq(count_words(text, "over=(tp, dp) in_place=1"), 3, "the input, the weight and the gradient");
    cr_expect_eq(count_words(text, "any_fault over=(tp, dp)"), 1);

    const char *kernels = kernels_of(classifier, options, NULL);
    cr_expect(count_words(kernels, "all_reduce") == 1 && count_words(kernels, "any_fault") == 1, "%s", kernels);
    EXPECT_LACKS(kernels_of(parallel_mlp_spec, "train none dp:2", NULL), "any_fault");
}

Test(synchronize, replicas_agree_on_the_amax_of_a_weight_that_is_made_from_their_data) {
    const char *spec = "layer f(x: f32[4, 8], w: f32[6, 8]) -> y { y = linear(x, w, parallel = column) }";
    const char *text = dump_after("synchronize", spec, "train delayed zero_redundancy tp:2 dp:2");
    cr_expect_geq(count_words(text, "over=(tp, dp) in_place=1"), 3, "the input, the weight and the gradient");
}

Test(synchronize, a_full_bucket_is_summed_while_backward_goes_on) {
    const char *spec = "layer square(x) -> y {\n"
                       "  param w: f32[1024, 1024]\n"
                       "  y = linear(x, w)\n"
                       "}\n"
                       "layer m(x: f32[4, 1024]) -> y {\n"
                       "  y = x\n"
                       "  for i in 0..9 { y = square(y, name = \"{i}\") }\n"
                       "}\n";
    const char *kernels = kernels_of(spec, "train none dp:2", NULL), *first = strstr(kernels, "all_reduce");
    cr_assert_eq(count_words(kernels, "all_reduce"), 3, "%s", kernels);
    cr_expect_eq(count_words(first, "(wgrad)"), 5, "%s", kernels);
}

/* ---- The verifier */

static void expect_breach(Graph *g, const char *words) {
    cr_expect_eq(graph_verify(g, "a test"), ERR_INTERNAL);
    EXPECT_HAS(g->diag->message, words);
    diag_init(g->diag);
}

/* Has each collective in turn run over the wrong axes. A copy keeps the graph as it was. */
static void misdirect_collectives(Graph *g, PassContext *cx, void *context) {
    (void)context;
    cx->steady = true;
    cr_assert_eq(run_passes(g, cx), OK);
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        if (node->op != OP_ALL_REDUCE && node->op != OP_ALL_MAX)
            continue;
        Graph *broken = graph_clone(g);
        node_at(broken, ref)->attrs.over = node->attrs.over == AXES_TP ? AXES_DP : AXES_TP;
        expect_breach(broken, node->attrs.deferred ? "is never summed" : "differs between ranks which must agree");
    }
}

Test(synchronize, the_verifier_sees_a_reduction_over_the_wrong_axes) {
    with_graph(parallel_mlp_spec, "train none adamw tp:2 dp:2 sequence", misdirect_collectives, NULL);
}

static void raise_over_replicas_only(Graph *g, PassContext *cx, void *context) {
    (void)context;
    cx->steady = true;
    cr_assert_eq(run_passes(g, cx), OK);
    for (Node *node = node_at(g, 1); node < g->nodes.items + g->nodes.count; node++)
        if (node->op == OP_ALL_MAX)
            node->attrs.over = AXES_DP;
    expect_breach(g, "differs between ranks which must agree");
}

Test(synchronize, the_verifier_sees_a_history_that_would_differ_between_ranks) {
    with_graph(parallel_mlp_spec, "train delayed tp:2 dp:2", raise_over_replicas_only, NULL);
}

/* ---- The reference evaluator */

enum { TP = 3, DP = 2, TOKENS = 77 };

typedef struct Rank {
    const Graph *g;
    int rank;
} Rank;

/* Where an element of a rank's tensor lies in that of one rank, which has the replicas' tokens one after another. */
static int64_t whole_index(const Rank *r, const Node *node, int64_t index, int64_t count) {
    if (!extent_is_constant(r->g->sizes, node->rows))
        return r->rank / TP * count + index;
    if (!node->attrs.sharded)
        return index;
    int64_t inner = node->attrs.split_axis < node->shape.rank - 1 ? extent_bound(r->g->sizes, node->columns) : 1;
    int64_t run = sizes_segments(r->g->sizes, node->attrs.segments).items[0] / TP * inner; /* all are alike */
    return (index / run * TP + r->rank % TP) * run + index % run;
}

static void read_made_up(void *context, const Node *node, double *values, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        values[i] =
            0.3 * sin((double)(whole_index(context, node, i, count) * 7919 % 1009 + (int64_t)strlen(node->name)));
}

static void evaluate(Graph *g, PassContext *cx, Reference *references, int64_t tokens) {
    cr_assert_eq(run_passes(g, cx), OK);
    for (int rank = 0; rank < graph_ranks(g, AXES_ALL); rank++) {
        Rank *r = NEW(g->arena, Rank, 1);
        *r = (Rank){g, rank};
        references[rank] = (Reference){g, {tokens}, .unrounded = true, .read = read_made_up, .context = r};
    }
    cr_assert_eq(reference_run(references), OK, "%s", g->diag->message);
}

static const char *written_by(const Graph *g, const Node *node) {
    if (node->op == OP_OUTPUT)
        return node->attrs.partial ? NULL : node->name;
    return node->attrs.deferred ? node_at(g, node->operands[0])->name : NULL;
}

static const double *value_named(const Reference *reference, const char *name) {
    const Graph *g = reference->graph;
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (written_by(g, node_at(g, ref)) && !strcmp(written_by(g, node_at(g, ref)), name))
            return reference->values[ref];
    cr_assert_fail("one rank writes no '%s'", name);
    return NULL;
}

static void compare_with_alone(Graph *g, PassContext *cx, void *context) {
    Reference ranks[TP * DP];
    evaluate(g, cx, ranks, TOKENS);
    int compared = 0;
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const char *name = written_by(g, node_at(g, ref));
        const Node *node = node_at(g, ref), *tensor = node->attrs.deferred ? node_at(g, node->operands[0]) : node;
        for (int rank = 0; name && rank < TP * DP; rank++, compared++) {
            int64_t count = reference_count(&ranks[rank], node);
            const double *whole = value_named(context, name);
            double *want = NEW(g->arena, double, count);
            for (int64_t i = 0; i < count; i++)
                want[i] = whole[whole_index(ranks[rank].context, tensor, i, count)];
            double distance = relative_distance(ranks[rank].values[ref], want, count);
            cr_expect(distance < 1e-12, "'%s' is off by %.2g on rank %d", name, distance, rank);
        }
    }
    cr_expect_geq(compared, 7 * TP * DP);
}

typedef struct Comparison {
    const char *spec, *options;
} Comparison;

static void evaluate_alone_and_compare(Graph *g, PassContext *cx, void *context) {
    const Comparison *c = context;
    Reference alone;
    evaluate(g, cx, &alone, (int64_t)DP * TOKENS);
    with_graph(c->spec, text_of("%s tp:%d dp:%d", c->options, TP, DP), compare_with_alone, &alone);
}

static void expect_mesh_means_one_rank(const char *last_op, const char *options) {
    const char *spec = text_of("dim tokens <= 200\n"
                               "layer m(x: f32[tokens, 12]) -> y {\n"
                               "  param gain: f32[12]\n"
                               "  param up: f32[36, 12]\n"
                               "  param bias: f32[36]\n"
                               "  param down: f32[12, 18]\n"
                               "  param shift: f32[12]\n"
                               "  h = %s(swiglu(linear(rmsnorm(x, gain), up, bias, parallel = column)))\n"
                               "  y = x + linear(h, down, shift, parallel = row)\n"
                               "}\n",
                               last_op);
    with_graph(spec, options, evaluate_alone_and_compare, &(Comparison){spec, options});
}

Test(synchronize, the_graph_of_a_mesh_means_what_that_of_one_rank_does) {
    expect_mesh_means_one_rank("tanh", "train none");
    expect_mesh_means_one_rank("tanh", "train none sequence chunks:2");
    expect_mesh_means_one_rank("softmax", "train none sequence"); /* which gathers its columns */
}
