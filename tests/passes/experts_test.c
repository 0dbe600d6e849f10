/* How --ep divides a graph, and that the result means what plain replicas do. */
#include "ir/reference/reference.h"
#include "tests/support/support.h"

static void expect_refusal(const char *between, const char *words, f8_status status, const char *message) {
    const char *spec = text_of("layer m(x: f32[6, 8], chosen: i32[6, 1]) -> y {\n"
                               "  param w: f32[4, 8, 8]\n"
                               "  rows, counts = dispatch(x, chosen, groups = 4)\n"
                               "  h = grouped_linear(rows, w, counts)\n"
                               "  y = %s\n"
                               "}\n",
                               between);
    f8_plan *plan;
    f8_compile_options options = options_of(words);
    CHECK_FAILS(f8_compile_text(spec, "m.f8", &options, &plan, error), status, message);
}

Test(experts_pass, what_cannot_be_divided_is_named) {
    const char *plain = "combine(h, chosen, cast(chosen, f32))";
    expect_refusal(plain, "dp:4 ep:3", F8_ERROR_OPTION, "--ep 3 does not divide --dp 4");
    expect_refusal(plain, "ep:3", F8_ERROR_SPEC, "its 4 experts cannot be divided among the 3 ranks");
    expect_refusal("h", "ep:2", F8_ERROR_SPEC, "a result would hold them");
    expect_refusal("linear(h, x)", "ep:2", F8_ERROR_SPEC,
                   "m.f8:5:7: error: --ep cannot divide the rows of the dispatch at line 3: linear");
    expect_refusal("h + x", "ep:2", F8_ERROR_SPEC, "also reads rows from elsewhere");
    expect_refusal("h * mean(x, 0)", "ep:2", F8_ERROR_SPEC, "what a replica makes of its own inputs");
    expect_refusal("grouped_linear(h, w * mean(x, 0), counts)", "ep:2", F8_ERROR_SPEC, "of its own inputs");
    expect_refusal("transpose(h)", "ep:2", F8_ERROR_SPEC, "does not work on each row by itself");
}

Test(experts_pass, tokens_travel_in_fp8_where_each_has_its_own_scales) {
    for (const char *const *recipe = (const char *const[]){"rowwise", "blockwise", "mxfp8", NULL}; *recipe; recipe++) {
        const char *text = explain_spec(divided_experts_spec, text_of("train dtype=bf16 ep:2 %s", *recipe));
        EXPECT_HAS(text, "send_tokens of e4m3 over (ep)");
    }
    EXPECT_HAS(explain_spec(divided_experts_spec, "train dtype=bf16 ep:2 delayed"),
               "the tokens travel in bf16: their scales are not each token's own");
}

Test(experts_pass, a_chunk_travels_while_another_is_multiplied) {
    const char *kernels = kernels_of(divided_experts_spec, "train none tokens=1024 ep:2", NULL);
    const char *returned = strstr(kernels, "return_slots");
    EXPECT_HAS(explain_spec(divided_experts_spec, "train none tokens=1024 ep:2"), "the tokens travel in 4 chunks");
    cr_expect_eq(count_words(returned, "(fprop)"), 6, "%s", kernels);
    EXPECT_HAS(strstr(strstr(kernels, "dispatch_grad"), "return_slots"), "(wgrad)");
}

Test(experts_pass, gradients_of_experts_are_summed_over_their_own_replicas) {
    const char *text = dump_after("synchronize", divided_experts_spec, "train none dp:4 ep:2");
    EXPECT_HAS(text, "mesh tp 1, dp 4, ep 2\n");
    EXPECT_HAS(text, "\"up.grad\" role=param_grad sharded=(ep) partial=(edp)");
    EXPECT_HAS(text, "\"1.down.grad\" role=param_grad sharded=(ep) partial=(edp)");
    EXPECT_HAS(text, "\"router.grad\" role=param_grad partial=(dp)");
    EXPECT_LACKS(text, "2.down");
}

static f8_tensor_info info_of(const f8_plan *plan, const char *name) {
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; !info.name || strcmp(info.name, name) != 0; i++)
        CHECK(f8_plan_tensor(plan, i, &info, error));
    return info;
}

Test(experts_pass, the_plan_says_who_holds_each_tensor) {
    f8_plan *plan = compile_spec(divided_experts_spec, "train adamw dp:4 ep:2");
    f8_tensor_info fused = info_of(plan, "up"), moment = info_of(plan, "3.down.adamw.exp_avg");
    cr_expect(fused.is_share && fused.split_axis == 0 && fused.shape[0] == 2 && !fused.has_holder);
    cr_expect(moment.has_holder && moment.holder == 1 && !moment.is_share);
    cr_expect_eq(info_of(plan, "up.fp8.input.amax_history").shape[0], 4);
    f8_plan_destroy(plan);
}

Test(experts_pass, a_weight_that_cannot_be_divided_stays_whole) {
    EXPECT_HAS(explain_spec(divided_experts_spec, "train ep:2 freeze:3.down"), "every rank keeps this");
}

/* ---- The reference evaluator */

enum { DP = 4, EP = 2 };

typedef struct Rank {
    const Graph *g;
    int rank;
} Rank;

static const char *name_on(Rank r, const Node *tensor) {
    const char *const *peers = sizes_peers(r.g->sizes, tensor->attrs.peers);
    return peers ? text_of("%s%s", peers[r.rank % EP], tensor->name + strlen(peers[0])) : tensor->name;
}

static int64_t first_element(Rank r, const Node *tensor, int64_t count) {
    return tensor->attrs.segments ? r.rank % EP * count : 0;
}

static void read_made_up(void *context, const Node *node, double *values, int64_t count) {
    const Rank *r = context;
    const char *name = name_on(*r, node);
    int64_t first = first_element(*r, node, count) + *name + (node->op == OP_INPUT ? 100 * r->rank : 0);
    for (int64_t i = 0; i < count; i++)
        values[i] = node->op == OP_STATE ? 0 : 0.3 * sin((double)((first + i) * 7919 % 1009));
}

/* The replicas have 0, 5, 10 and 15 tokens. */
static void evaluate(Graph *g, PassContext *cx, Reference *ranks) {
    cr_assert_eq(run_passes(g, cx), OK, "%s", g->diag->message);
    for (int rank = 0; rank < DP; rank++)
        ranks[rank] = (Reference){g,
                                  {(int64_t)5 * rank},
                                  .unrounded = true,
                                  .read = read_made_up,
                                  .context = arena_copy(g->arena, &(Rank){g, rank}, 1, sizeof(Rank))};
    cr_assert_eq(reference_run(ranks), OK, "%s", g->diag->message);
}

/* The named tensor whose last value the node has, or NULL. */
static const Node *tensor_written(const Graph *g, const Node *node) {
    if (node->op == OP_OUTPUT)
        return node->attrs.partial ? NULL : node;
    return node->attrs.deferred ? node_at(g, node->operands[0]) : NULL;
}

static const double *value_named(const Reference *reference, const char *name) {
    const Graph *g = reference->graph;
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (tensor_written(g, node_at(g, ref)) && !strcmp(tensor_written(g, node_at(g, ref))->name, name))
            return reference->values[ref];
    cr_assert_fail("plain replicas write no '%s'", name);
    return NULL;
}

static void compare_with_replicas(Graph *g, PassContext *cx, void *context) {
    const Reference *replicas = context;
    Reference ranks[DP];
    evaluate(g, cx, ranks);
    int compared = 0;
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *tensor = tensor_written(g, node_at(g, ref));
        for (int rank = 0; tensor && rank < DP; rank++, compared++) {
            int64_t count = reference_count(&ranks[rank], tensor);
            const char *name = name_on((Rank){g, rank}, tensor);
            const double *want = value_named(&replicas[rank], name) + first_element((Rank){g, rank}, tensor, count);
            double distance = relative_distance(ranks[rank].values[ref], want, count);
            cr_expect(distance < 1e-12, "'%s' is off by %.2g on rank %d", name, distance, rank);
        }
    }
    cr_expect_geq(compared, 8 * DP);
}

static void evaluate_replicas_and_compare(Graph *g, PassContext *cx, void *options) {
    Reference replicas[DP];
    evaluate(g, cx, replicas);
    with_graph(divided_experts_spec, options, compare_with_replicas, replicas);
}

Test(experts_pass, divided_experts_mean_what_replicas_do) {
    const char *options[] = {"", "chunks:3"};
    for (int i = 0; i < COUNT_OF(options); i++)
        with_graph(divided_experts_spec, "train none tokens=16 dp:4", evaluate_replicas_and_compare,
                   text_of("train none tokens=16 dp:4 ep:2 %s", options[i]));
}
