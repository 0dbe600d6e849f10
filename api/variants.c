#include "api/variants.h"

static bool has_node(const Graph *g, bool (*test)(const Node *, Extent), Extent rows) {
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (test(node_at(g, ref), rows))
            return true;
    return false;
}

static bool is_state(const Node *node, Extent rows) {
    (void)rows;
    return node->op == OP_STATE;
}

static bool is_generated_for(const Node *node, Extent rows) {
    return node->attrs.few_rows && node->rows == rows;
}

Extent find_varying_rows(const Graph *g, const PassContext *cx) {
    for (Ref ref = 1; ref < g->nodes.count && cx->target->has_library_gemm && !cx->train; ref++) {
        const Node *node = node_at(g, ref);
        if (node->op == OP_MATMUL && !node->attrs.groups && !extent_is_constant(g->sizes, node->rows) &&
            extent_bound(g->sizes, node->rows) > FEW_ROWS)
            return node->rows;
    }
    return EXTENT_ZERO;
}

static Status add_variant(PlanBuilder *plan, const Graph *forward, PassContext cx) {
    Graph *g = graph_clone(forward);
    cx.dump = NULL;
    TRY(run_passes(g, &cx));
    if (cx.few_rows && !has_node(g, is_generated_for, cx.few_rows))
        return OK;
    return codegen_variant(plan, g, cx.target, (Guard){!cx.steady, builder_extent(plan, cx.few_rows)});
}

/* The first variant is the one that a long run settles on, and dumps and remarks show it. With FP8 state there is also
 * a cold one, which is right for any state. On a GPU, inference has a twin of each for few rows. */
Status build_variants(PlanBuilder *plan, const Graph *forward, PassContext cx) {
    plan->tp = cx.tp;
    plan->dp = cx.dp;
    plan->keeps_no_copies = cx.zero_redundancy;
    Graph *steady = graph_clone(forward);
    cx.steady = true;
    TRY(run_passes(steady, &cx));
    builder_add_remarks(plan, &cx.remarks);
    TRY(codegen_variant(plan, steady, cx.target, (Guard){0}));
    Extent varying_rows = find_varying_rows(forward, &cx);
    for (int cold = false; cold <= has_node(steady, is_state, 0); cold++) {
        cx.steady = !cold;
        cx.few_rows = EXTENT_ZERO;
        if (cold)
            TRY(add_variant(plan, forward, cx));
        cx.few_rows = varying_rows;
        if (cx.few_rows)
            TRY(add_variant(plan, forward, cx));
    }
    return OK;
}
