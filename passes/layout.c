/* Lays each GEMM's operands out as the target reads them best. No bit changes.
 *
 *     %y = matmul(%dy8, %x8) a_layout=k_outer    =>    %t = transpose(%dy8)
 *                                                      %y = matmul(%t, %x8) a_layout=k_inner
 *
 * A new transpose stands right after the cast that feeds it, where fusion makes one kernel of the two. A cast by
 * blocks, which at this point has no other reader, transposes by itself. */
#include "ir/build.h"
#include "ir/shapes.h"
#include "passes/implementations.h"
#include "passes/recipes.h"

static void set_operand(Graph *g, Ref gemm, int side, Ref operand, Layout layout) {
    Node *node = node_at(g, gemm);
    node->operands[side] = operand;
    *(side == MATMUL_A ? &node->attrs.a_layout : &node->attrs.b_layout) = layout;
}

static Ref packed(Graph *g, Ref gemm) {
    const Node *node = node_at(g, gemm);
    Operand weight = matmul_operand(node, MATMUL_B);
    Ref scales = node_has_blocks(node_operand(g, node, MATMUL_B_SCALE)) ? node->operands[MATMUL_B_SCALE] : 0;
    g->cursor = (Cursor){node->loc, NULL, STAGE_PREPARE, max64(weight.tensor, scales) + 1};
    return graph_add(g, (Node){OP_PACK,
                               node_at(g, weight.tensor)->dtype,
                               {weight.tensor, scales},
                               .attrs = {.groups = weight.groups, .accumulate = node->attrs.accumulate}});
}

static Ref transposed(Graph *g, Ref gemm, int side) {
    Operand operand = matmul_operand(node_at(g, gemm), side);
    Node *from = node_at(g, operand.tensor);
    if (from->op == OP_QUANTIZE_BLOCKS) {
        Node *scales = node_at(g, node_at(g, gemm)->operands[MATMUL_A_SCALE + side]);
        from->attrs.transposed = scales->attrs.transposed = true;
        from->attrs.groups = scales->attrs.groups = operand.groups;
        from->operands[1] = operand.offsets;
        return infer_shape(g, from) ? operand.tensor : 0;
    }
    g->cursor = (Cursor){node_at(g, gemm)->loc, NULL, from->stage, max64(operand.tensor, operand.offsets) + 1};
    if (side == MATMUL_B && node_at(g, gemm)->attrs.shares_weight) /* so that it lasts no longer than the GEMM */
        g->cursor = (Cursor){g->cursor.loc, NULL, node_at(g, gemm)->stage, gemm};
    return graph_add(
        g, (Node){OP_TRANSPOSE, from->dtype, {operand.tensor, operand.offsets}, .attrs.groups = operand.groups});
}

/* For cuBLASLt, which takes the wider type either way. */
static bool is_widened(const Graph *g, const PassContext *cx, const Node *gemm) {
    return reason_to_widen(g, cx->target, gemm) && choose_implementation(g, cx, gemm).best == BY_CUBLASLT;
}

/* Every FP4 GEMM wants the two codes of a byte to be neighbours along k. */
static Layout layout_of_codes(const Target *target, DType codes, int side) {
    return dtype_is_fp4(codes) ? LAYOUT_K_INNER : side == MATMUL_A ? target->fp8_a : target->fp8_b;
}

static void lay_out(Graph *g, PassContext *cx, Ref gemm, int side) {
    Node node = *node_at(g, gemm), operand = *node_at(g, node.operands[side]);
    Layout layout = side == MATMUL_A ? node.attrs.a_layout : node.attrs.b_layout;
    const char *role = gemm_role_names[node.attrs.gemm], *which = side == MATMUL_A ? "first" : "second";
    const Node *scale = node_operand(g, &node, MATMUL_B_SCALE);
    bool is_fixed_weight = side == MATMUL_B && operand.stage == STAGE_PREPARE && layout == LAYOUT_K_INNER &&
                           (!node_has_blocks(scale) || scale->stage == STAGE_PREPARE);

    if (is_fixed_weight && cx->target->packs_weights && node.attrs.shares_weight) {
        remark_missed(&cx->remarks, node.loc, "the weight is not packed: Dgrad reads the same copy");
    } else if (is_fixed_weight && cx->target->packs_weights) {
        set_operand(g, gemm, side, packed(g, gemm), LAYOUT_PANELS);
        remark_applied(&cx->remarks, node.loc, "the weight is packed once, into panels of %d", PANEL_WIDTH);
    } else if (operand.op == OP_TRANSPOSE && !dtype_is_code(operand.dtype) && !node.attrs.groups &&
               node.attrs.accumulate != ACCUMULATE_FAST) {
        set_operand(g, gemm, side, operand.operands[0], layout_flipped(layout));
        remark_applied(&cx->remarks, node.loc, "%s reads its %s operand in place, with no transpose", role, which);
    } else if (dtype_is_code(operand.dtype) && layout != layout_of_codes(cx->target, operand.dtype, side) &&
               !is_widened(g, cx, &node)) {
        set_operand(g, gemm, side, transposed(g, gemm, side), layout_flipped(layout));
        remark_applied(&cx->remarks, node.loc, "%s gets a transposed %s copy of its %s operand%s", role,
                       dtype_is_fp4(operand.dtype) ? "FP4" : "FP8", which,
                       node.attrs.groups ? ", with each group padded" : "");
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
