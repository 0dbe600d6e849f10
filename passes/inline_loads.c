/* Gives each reader of a broadcast a copy of its own, which fusion makes a part of that reader. So a table that many
 * layers use is read where it lies, and no expanded form of it is written, or saved for backward.
 *
 *     %3 = repeat_rows(%cos)             %3 = repeat_rows(%cos)
 *     %4 = mul(%q, %3)            =>     %4 = mul(%q, %3)
 *     %9 = mul(%dy, %3)                  %8 = repeat_rows(%cos)
 *                                        %9 = mul(%dy, %8)
 *
 * A GEMM or attention needs its operand in memory, and keeps the original. No bit changes. */
#include "ir/build.h"
#include "passes/passes.h"

static bool can_inline_operand(const Graph *g, const Node *node, int operand) {
    return has_trait(operand_storage(g, node, operand), IS_INLINED) && node->stage <= STAGE_BACKWARD &&
           node_does_work(node) && node_class(node) < CLASS_CONTRACTION && node_streams_operand(g, node, operand);
}

static Ref copy_for(Graph *g, Ref reader, Ref seen) {
    Node copy = *node_at(g, graph_storage(g, seen));
    copy.attrs.recomputed = node_at(g, reader)->attrs.recomputed;
    graph_cursor_at(g, reader);
    Ref added = graph_add(g, copy);
    return build_reshape(g, added, node_at(g, seen)->shape);
}

void pass_inline_loads(Graph *g, UNUSED PassContext *cx) {
    int count = g->nodes.count;
    for (Ref ref = 1; ref < count; ref++)
        for (int i = 0; i < MAX_OPERANDS; i++)
            if (can_inline_operand(g, node_at(g, ref), i)) {
                Ref copy = copy_for(g, ref, node_at(g, ref)->operands[i]);
                node_at(g, ref)->operands[i] = copy;
            }
    bool *keep = NEW(g->scratch, bool, g->nodes.count);
    for (Ref ref = g->nodes.count - 1; ref > 0; ref--) {
        keep[ref] |= ref >= count || !has_trait(node_at(g, graph_storage(g, ref)), IS_INLINED);
        for (int i = 0; i < MAX_OPERANDS && keep[ref]; i++)
            keep[node_at(g, ref)->operands[i]] = true;
    }
    graph_reorder(g, keep);
}
