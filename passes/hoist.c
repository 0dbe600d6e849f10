/* Moves what depends only on fixed weights to the prepare stage, which runs when they change and not in every step.
 * For inference all weights are fixed, and so is the FP8 state; for training, only frozen weights are, unless
 * the options say that the caller tells of each change. In a functional plan none is, unless they say so. No bit
 * changes.
 */
#include "passes/passes.h"

static bool is_fixed(const Graph *g, const PassContext *cx, const Node *node) {
    if (node->op == OP_PARAM)
        return is_told_of_changes(cx, node->attrs.frozen);
    if (node->op == OP_STATE)
        return node->attrs.frozen || (!is_training(cx) && !cx->options.functional);
    bool is_cheaper_to_redo = node->op == OP_BROADCAST && node->columns != EXTENT_ONE;
    if (has_trait(node, NEVER_HOISTED) || is_cheaper_to_redo)
        return false;
    for (int i = 0; i < MAX_OPERANDS; i++)
        if (node->operands[i] && node_at(g, node->operands[i])->stage != STAGE_PREPARE)
            return false;
    bool starts_by_rank = node->attrs.over && has_trait(node, TAKES_SHARD);
    return shape_is_constant(g->sizes, &node->shape) && extent_is_constant(g->sizes, node->attrs.size) &&
           (starts_by_rank || extent_is_constant(g->sizes, node->attrs.start));
}

void pass_hoist(Graph *g, PassContext *cx) {
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        Node *node = node_at(g, ref);
        if (node->stage == STAGE_FORWARD && is_fixed(g, cx, node))
            node->stage = STAGE_PREPARE;
        if (!has_trait(node, QUANTIZES) || !node_is_param(operand_storage(g, node, 0)))
            continue;
        if (node->stage == STAGE_PREPARE)
            remark_applied(&cx->remarks, node->loc, "the weight is cast once, ahead of the steps");
        else
            remark_missed(&cx->remarks, node->loc, "the weight is cast in every step: %s",
                          cx->options.functional ? "each call brings its own" : "training changes it or its scale");
    }
    graph_reorder(g, NULL);
}
