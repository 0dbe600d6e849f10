#include "ir/spare_rows.h"

/* Whether its result has the rows that it walks over. */
static bool keeps_rows(const Node *node) {
    return node_class(node) != CLASS_COLUMN && node->op != OP_TRANSPOSE && !node->attrs.transposed;
}

static Ref offsets_behind(const Graph *g, const Ref *used_by, const Node *node) {
    if (node->op == OP_DISPATCH)
        return node->operands[ROUTED_OFFSETS];
    if (node->op == OP_COMBINE || node->op == OP_COMBINE_GRAD ||
        (node->op == OP_MATMUL && node->attrs.gemm == GEMM_WGRAD))
        return 0;
    if (node_at(g, node_offsets(node))->attrs.used_rows)
        return node_offsets(node);
    for (int i = 0; i < MAX_OPERANDS; i++)
        if (used_by[node->operands[i]] && keeps_rows(node_operand(g, node, i)))
            return used_by[node->operands[i]];
    return 0;
}

Ref *graph_spare_rows(const Graph *g, Arena *arena) {
    Ref *used_by = NEW(arena, Ref, g->nodes.count);
    for (Ref ref = 1; ref < g->nodes.count && graph_ranks(g, AXES_EP) > 1; ref++)
        used_by[ref] = offsets_behind(g, used_by, node_at(g, ref));
    return used_by;
}
