#include "api/variants.h"

static bool has_state(const Graph *g) {
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (node_at(g, ref)->op == OP_STATE)
            return true;
    return false;
}

/* With FP8 state there are two schedules: a cold one that is right for any state, and the steady one. Dumps and remarks
 * show the steady one. */
Status build_variants(PlanBuilder *plan, const Graph *forward, PassContext cx) {
    Graph *steady = graph_clone(forward);
    cx.steady = true;
    TRY(run_passes(steady, &cx));
    builder_add_remarks(plan, &cx.remarks);
    if (!has_state(steady))
        return codegen_variant(plan, steady, cx.target, GUARD_ALWAYS);

    Graph *cold = graph_clone(forward);
    cx.steady = false;
    cx.dump = NULL;
    TRY(run_passes(cold, &cx));
    TRY(codegen_variant(plan, cold, cx.target, GUARD_ALWAYS));
    return codegen_variant(plan, steady, cx.target, GUARD_HISTORIES_FILLED);
}
