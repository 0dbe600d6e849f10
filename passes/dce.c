/* Dead code: drops what no output and no write to state depends on. Inputs and params stay, read or not, because they
 * are the plan's interface. */
#include "passes/passes.h"

void pass_dce(Graph *g, PassContext *cx) {
    bool *live = NEW(g->arena, bool, g->nodes.count);
    for (Ref ref = g->nodes.count - 1; ref > 0; ref--) {
        const Node *node = node_at(g, ref);
        bool is_interface = node->op == OP_INPUT || node->op == OP_PARAM || node->op == OP_LAYER_STATE;
        if (is_interface && !live[ref] && !cx->reported_unread)
            remark_missed(&cx->remarks, node->loc, "this %s is never read, but stays in the plan", op_names[node->op]);
        live[ref] |= is_interface || node->op == OP_OUTPUT || node->op == OP_ASSIGN || node->op == OP_STORE_ROWS;
        if (live[ref])
            for (int i = 0; i < MAX_OPERANDS; i++)
                live[node->operands[i]] = true;
        else if (node_does_work(node))
            remark_applied(&cx->remarks, node->loc, "%s is dropped: nothing reads it", node_label(node));
    }
    cx->reported_unread = true;
    graph_reorder(g, live);
}
