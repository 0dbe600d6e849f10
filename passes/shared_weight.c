/* Dgrad sums over the weight's rows, so it cannot apply a scale of each row to its sums. It applies them to the
 * gradient:
 *
 *     %dx = matmul(%dy, %w) gemm=dgrad    =>    %dx = matmul(%dy * %scales, %codes) gemm=dgrad
 *
 * No such trick serves for blocks. Those are dequantized just before the GEMM, into the workspace. */
#include "passes/shared_weight.h"

#include "ir/build.h"
#include "passes/recipes.h"

static Extent count_of(const Graph *g, Ref scale) {
    return extent_mul(g->sizes, node_at(g, scale)->rows, node_at(g, scale)->columns);
}

/* `factors` has a row for all of x, or for each of its groups. */
static Ref times(Graph *g, Ref x, Ref factors, int32_t groups, Ref offsets, DType dtype) {
    if (groups) {
        Shape shape = shape_2d(node_at(g, x)->rows, node_at(g, factors)->columns);
        factors = graph_add(g, (Node){OP_SPREAD, DTYPE_F32, {factors, offsets}, shape, .attrs.groups = groups});
    }
    return build_binary(g, OP_MUL, dtype, x, factors);
}

static Ref dequantized(Graph *g, const Node *dgrad, WeightCodes weight, DType dtype) {
    bool has_blocks = node_has_blocks(node_at(g, weight.scale));
    Ref outer = has_blocks ? weight.global : weight.scale;
    Ref wide = graph_add(g, (Node){OP_WIDEN, outer ? DTYPE_F32 : dtype, {weight.codes, has_blocks ? weight.scale : 0}});
    if (!outer)
        return wide;
    Extent count = count_of(g, outer);
    int32_t groups = count == node_at(g, wide)->rows ? 0 : dgrad->attrs.groups;
    return times(g, wide, build_reshape(g, outer, shape_2d(count, EXTENT_ONE)), groups, 0, dtype);
}

void give_codes_to_dgrad(Graph *g, PassContext *cx, Ref dgrad, WeightCodes weight) {
    Node gemm = *node_at(g, dgrad), dy = *node_operand(g, &gemm, MATMUL_A);
    Extent groups = extent_of(g->sizes, max64(gemm.attrs.groups, 1));
    graph_cursor_at(g, dgrad);
    g->cursor.label = "scale";
    if (linear_recipe(cx, &gemm) == RECIPE_NONE) {
        g->cursor.label = "widen";
        weight = (WeightCodes){dequantized(g, &gemm, weight, dy.dtype)};
        remark_missed(&cx->remarks, gemm.loc, "Dgrad dequantizes the frozen weight in each step, and runs wide");
    } else if (count_of(g, weight.scale) != groups) {
        Ref scales = build_reshape(g, weight.scale, shape_2d(groups, dy.columns));
        gemm.operands[MATMUL_A] =
            times(g, gemm.operands[MATMUL_A], scales, gemm.attrs.groups, gemm.operands[MATMUL_OFFSETS], DTYPE_F32);
        g->cursor = (Cursor){gemm.loc, "scale", STAGE_PREPARE};
        Shape shape = {1, {gemm.attrs.groups ? groups : gemm.columns}};
        weight.scale = build_broadcast(g, build_constant(g, 1), shape, DTYPE_F32);
    } else if (gemm.attrs.groups) { /* as a matrix, those of experts with one row would pass for scales of lines */
        weight.scale = build_reshape(g, weight.scale, (Shape){1, {groups}});
    }
    gemm.operands[MATMUL_B] = weight.codes;
    gemm.operands[MATMUL_B_SCALE] = weight.scale;
    *node_at(g, dgrad) = gemm;
}
