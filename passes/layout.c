/* Lays each GEMM's operands out as the target reads them best. No bit changes.
 *
 *     %y = matmul(%dy8, %x8) a_layout=k_outer    =>    %t = transpose(%dy8)
 *                                                      %y = matmul(%t, %x8) a_layout=k_inner
 *
 * A new transpose stands right after the cast that feeds it, where fusion makes one kernel of the two. */
#include "passes/passes.h"

static Layout flipped(Layout layout) {
    return layout == LAYOUT_K_INNER ? LAYOUT_K_OUTER : LAYOUT_K_INNER;
}

static void set_operand(Graph *g, Ref gemm, int side, Ref operand, Layout layout) {
    Node *node = node_at(g, gemm);
    node->operands[side] = operand;
    *(side == MATMUL_A ? &node->attrs.a_layout : &node->attrs.b_layout) = layout;
}

static Ref relaid(Graph *g, Ref gemm, Ref operand, Op op) {
    const Node *from = node_at(g, operand);
    g->cursor = (Cursor){node_at(g, gemm)->loc, NULL, from->stage, operand + 1};
    return graph_add(g, (Node){op, from->dtype, {operand}});
}

static void lay_out(Graph *g, PassContext *cx, Ref gemm, int side) {
    Node node = *node_at(g, gemm), operand = *node_at(g, node.operands[side]);
    Layout layout = side == MATMUL_A ? node.attrs.a_layout : node.attrs.b_layout;
    const char *role = gemm_role_names[node.attrs.gemm], *which = side == MATMUL_A ? "first" : "second";
    bool is_fixed_weight = side == MATMUL_B && operand.stage == STAGE_PREPARE && layout == LAYOUT_K_INNER;

    if (is_fixed_weight && cx->target->packs_weights) {
        set_operand(g, gemm, side, relaid(g, gemm, node.operands[side], OP_PACK), LAYOUT_PANELS);
        node_at(g, gemm)->attrs.size = operand.rows;
        remark_applied(&cx->remarks, node.loc, "the weight is packed once, into panels of %d", PANEL_WIDTH);
    } else if (operand.op == OP_TRANSPOSE && !dtype_is_fp8(operand.dtype)) {
        set_operand(g, gemm, side, operand.operands[0], flipped(layout));
        remark_applied(&cx->remarks, node.loc, "%s reads its %s operand in place, with no transpose", role, which);
    } else if (dtype_is_fp8(operand.dtype) && cx->target->has_fp8_gemm &&
               layout != (side == MATMUL_A ? cx->target->fp8_a : cx->target->fp8_b)) {
        set_operand(g, gemm, side, relaid(g, gemm, node.operands[side], OP_TRANSPOSE), flipped(layout));
        remark_applied(&cx->remarks, node.loc, "%s gets a transposed FP8 copy of its %s operand", role, which);
    }
}

void pass_layout(Graph *g, PassContext *cx) {
    for (Ref ref = 1, count = g->nodes.count; ref < count; ref++)
        if (node_at(g, ref)->op == OP_MATMUL) {
            lay_out(g, cx, ref, MATMUL_A);
            lay_out(g, cx, ref, MATMUL_B);
        }
    graph_reorder(g, NULL);
}
