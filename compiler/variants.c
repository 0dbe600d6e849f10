#include "compiler/variants.h"

#include "codegen/cpu/cpu.h"
#include "codegen/cuda/cuda.h"

PlanBuilder *builder_for_target(Sizes *sizes, const Target *target) {
    return builder_create(sizes, (target->architecture ? cuda_backend_create : cpu_backend_create)(sizes->arena));
}

static bool has_fp8_state(const Graph *g) {
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (node_at(g, ref)->op == OP_STATE)
            return true;
    return false;
}

static bool has_gemm_for_few(const Graph *g, Extent rows) {
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (node_at(g, ref)->attrs.few_rows && node_at(g, ref)->rows == rows)
            return true;
    return false;
}

Extent find_varying_rows(const Graph *g, const PassContext *cx) {
    if (!cx->target->has_library_gemm || is_training(cx))
        return EXTENT_ZERO;
    if (cx->options.ep >
        1) /* replicas with different rows would take schedules whose collectives are in other orders */
        return EXTENT_ZERO;
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        if (node->op == OP_MATMUL && !node->attrs.groups && !extent_is_constant(g->sizes, node->rows) &&
            extent_bound(g->sizes, node->rows) > FEW_ROWS)
            return node->rows;
    }
    return EXTENT_ZERO;
}

/* One for few rows is left out if no GEMM is any different for that. */
static Status add_variant(PlanBuilder *plan, const Graph *forward, PassContext cx, Extent few_rows) {
    Graph *g = graph_clone(forward);
    cx.observers.dump = NULL;
    cx.few_rows = few_rows;
    TRY(run_passes(g, &cx));
    if (!cx.few_rows || has_gemm_for_few(g, cx.few_rows))
        TRY(codegen_variant(plan, g, cx.target, (Guard){!cx.steady, builder_extent(plan, cx.few_rows)}));
    graph_destroy(g);
    return OK;
}

/* The first variant is the one that a long run settles on, and dumps and remarks show it. With FP8 state there is also
 * a cold one, which is right for any state. On a GPU, inference has a twin of each for few rows. */
Status build_variants(PlanBuilder *plan, const Graph *forward, PassContext cx) {
    plan->keeps_no_copies = cx.options.zero_redundancy_weights || trains_adapter(&cx);
    plan->places_params = places_params(&cx);
    Graph *steady = graph_clone(forward);
    cx.steady = true;
    TRY(run_passes(steady, &cx));
    builder_add_remarks(plan, &cx.remarks);
    plan->precision = cx.precision;
    plan->weight_bytes = cx.weight_bytes;
    plan->scales_span_tokens = cx.scales_span_tokens;
    TRY(codegen_variant(plan, steady, cx.target, (Guard){0}));
    bool has_state = has_fp8_state(steady);
    graph_destroy(steady);
    Extent varying_rows = find_varying_rows(forward, &cx);
    if (varying_rows)
        TRY(add_variant(plan, forward, cx, varying_rows));
    if (!has_state)
        return OK;
    cx.steady = false;
    TRY(add_variant(plan, forward, cx, EXTENT_ZERO));
    return varying_rows ? add_variant(plan, forward, cx, varying_rows) : OK;
}
