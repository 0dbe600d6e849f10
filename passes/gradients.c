#include "passes/gradients.h"

#include "ir/build.h"

#define gradient_none NULL

static Ref operand(const Pullback *p, int index) {
    return p->node.operands[index];
}

static Shape operand_shape(const Pullback *p, int index) {
    return node_at(p->g, operand(p, index))->shape;
}

/* Where the operand was broadcast, `terms` is summed back to its shape. */
static void give(Pullback *p, int index, Ref terms) {
    p->gradient[index] = build_sum_to(p->g, terms, operand_shape(p, index), p->dtype[index]);
}

/* Terms that are still to be summed stay in FP32. */
static DType term_type(const Pullback *p, int index) {
    Shape shape = operand_shape(p, index);
    return shape_equal(&shape, &p->node.shape) ? p->dtype[index] : DTYPE_F32;
}

static void give_node(Pullback *p, int index, Node node) {
    node.dtype = p->dtype[index];
    p->gradient[index] = graph_add(p->g, node);
}

static void gradient_identity(Pullback *p) {
    for (int i = 0; i < MAX_OPERANDS; i++)
        if (p->wanted[i])
            give(p, i, p->dy);
}

static void gradient_reshape(Pullback *p) {
    give(p, 0, build_reshape(p->g, p->dy, operand_shape(p, 0)));
}

static void gradient_transpose(Pullback *p) {
    give(p, 0, build_unary(p->g, OP_TRANSPOSE, node_at(p->g, p->dy)->dtype, p->dy));
}

static void gradient_spread(Pullback *p) {
    p->gradient[0] = build_broadcast(p->g, p->dy, operand_shape(p, 0), p->dtype[0]);
}

static void gradient_neg(Pullback *p) {
    give_node(p, 0, (Node){OP_NEG, .operands = {p->dy}});
}

static void give_negated(Pullback *p, int index, Ref terms) {
    give(p, index, terms);
    give_node(p, index, (Node){OP_NEG, .operands = {p->gradient[index]}});
}

static void gradient_sub(Pullback *p) {
    if (p->wanted[0])
        give(p, 0, p->dy);
    if (p->wanted[1])
        give_negated(p, 1, p->dy);
}

static void gradient_mul(Pullback *p) {
    for (int i = 0; i < 2; i++)
        if (p->wanted[i])
            give(p, i, build_binary(p->g, OP_MUL, term_type(p, i), p->dy, operand(p, 1 - i)));
}

static void gradient_div(Pullback *p) {
    Ref a = operand(p, 0), b = operand(p, 1);
    if (p->wanted[0])
        give(p, 0, build_binary(p->g, OP_DIV, term_type(p, 0), p->dy, b));
    if (p->wanted[1]) {
        Ref dy_over_b = build_binary(p->g, OP_DIV, DTYPE_F32, p->dy, b);
        Ref a_over_b = build_binary(p->g, OP_DIV, DTYPE_F32, a, b);
        give_negated(p, 1, build_binary(p->g, OP_MUL, term_type(p, 1), dy_over_b, a_over_b));
    }
}

static void gradient_function(Pullback *p) {
    Node terms = {OP_POINTWISE_GRAD, .operands = {p->dy, operand(p, 0), operand(p, 1)}, .attrs.of = p->node.op};
    for (int i = 0; i < op_info[p->node.op].max_operands; i++)
        if (p->wanted[i]) {
            terms.dtype = term_type(p, i);
            terms.attrs.index = i;
            give(p, i, graph_add(p->g, terms));
        }
}

static void gradient_power(Pullback *p) {
    Graph *g = p->g;
    double exponent = p->node.attrs.value;
    if (exponent == 0) {
        p->gradient[0] = build_zeros(g, p->node.shape, p->dtype[0]);
        return;
    }
    Ref lower = graph_add(g, (Node){OP_POWER, DTYPE_F32, {operand(p, 0)}, .attrs.value = exponent - 1});
    Ref slope = build_binary(g, OP_MUL, DTYPE_F32, lower, build_constant(g, exponent));
    give_node(p, 0, (Node){OP_MUL, .operands = {p->dy, slope}});
}

static void gradient_where(Pullback *p) {
    for (int i = 1; i <= 2; i++) {
        if (p->wanted[i]) {
            Node terms = {OP_WHERE, term_type(p, i), {operand(p, 0)}};
            terms.operands[i] = p->dy;
            terms.operands[3 - i] = build_constant(p->g, 0);
            give(p, i, graph_add(p->g, terms));
        }
    }
}

/* Ties share it. */
static void gradient_row_max(Pullback *p) {
    Graph *g = p->g;
    Ref x = operand(p, 0), top = build_unary(g, OP_ROW_MAX, DTYPE_F32, x);
    Ref ties = build_cast(g, build_binary(g, OP_EQUAL, DTYPE_I32, x, top), DTYPE_F32);
    Ref share = build_binary(g, OP_DIV, DTYPE_F32, p->dy, build_unary(g, OP_ROW_SUM, DTYPE_F32, ties));
    give(p, 0, build_binary(g, OP_MUL, p->dtype[0], ties, share));
}

static void gradient_dropout(Pullback *p) {
    Node again = p->node;
    again.operands[DROPPED_X] = p->dy;
    give_node(p, DROPPED_X, again);
}

static void gradient_gated(Pullback *p) {
    give_node(p, 0, (Node){OP_GATED_GRAD, .operands = {p->dy, operand(p, 0)}, .attrs = p->node.attrs});
}

static void gradient_softmax(Pullback *p) {
    give_node(p, 0, (Node){OP_SOFTMAX_GRAD, .operands = {p->dy, operand(p, 0)}});
}

static void gradient_log_softmax(Pullback *p) {
    Graph *g = p->g;
    Ref weights = build_unary(g, OP_SOFTMAX, DTYPE_F32, operand(p, 0));
    Ref shares = build_binary(g, OP_MUL, DTYPE_F32, weights, build_unary(g, OP_ROW_SUM, DTYPE_F32, p->dy));
    give_node(p, 0, (Node){OP_SUB, .operands = {p->dy, build_reshape(g, shares, p->node.shape)}});
}

/* For a norm's gain or bias, which all heads share. */
static void give_over_heads(Pullback *p, int index, Ref terms) {
    Extent size = p->node.attrs.inner, width = p->node.columns;
    if (size) {
        Ref sums = build_sum_to(p->g, terms, (Shape){1, {width}}, DTYPE_F32);
        terms = build_reshape(p->g, sums, shape_2d(extent_div(p->g->sizes, width, size), size));
    }
    give(p, index, terms);
}

static void gradient_norm(Pullback *p) {
    Attrs attrs = p->node.attrs;
    attrs.of = p->node.op;
    if (p->wanted[0])
        give_node(p, 0, (Node){OP_NORM_GRAD, .operands = {p->dy, operand(p, 0), operand(p, 1)}, .attrs = attrs});
    if (p->wanted[1])
        give_over_heads(p, 1,
                        graph_add(p->g, (Node){OP_NORM_GAIN_TERMS, DTYPE_F32, {p->dy, operand(p, 0)}, .attrs = attrs}));
    if (p->wanted[2])
        give_over_heads(p, 2, p->dy);
}

static void gradient_deinterleave(Pullback *p) {
    give_node(p, 0, (Node){OP_DEINTERLEAVE, .operands = {p->dy}, .attrs.inverse = !p->node.attrs.inverse});
}

static void gradient_concat(Pullback *p) {
    Extent start = EXTENT_ZERO;
    for (int i = 0; i < 2; i++) {
        Extent size = node_at(p->g, operand(p, i))->columns;
        if (p->wanted[i])
            give(p, i, build_slice(p->g, p->dy, start, size));
        start = size;
    }
}

static void give_copied_rows(Pullback *p, Op op, Attrs attrs) {
    give(p, 0, graph_add(p->g, (Node){op, node_at(p->g, p->dy)->dtype, {p->dy}, .attrs = attrs}));
}

static void gradient_permute_rows(Pullback *p) {
    Permutation order = permutation_of_digits(p->node.attrs.order), inverse = permutation_inverse(&order);
    give_copied_rows(p, OP_PERMUTE_ROWS, (Attrs){.order = permutation_digits(&inverse)});
}

/* The same part of the axis, with the size that the operand has there. */
static Attrs back_along_axis(const Pullback *p) {
    Attrs attrs = p->node.attrs;
    attrs.size = operand_shape(p, 0).axes[attrs.axis];
    return attrs;
}

static void gradient_slice_rows(Pullback *p) {
    give_copied_rows(p, OP_PLACE_ROWS, back_along_axis(p));
}

static void gradient_place_rows(Pullback *p) {
    if (p->wanted[0])
        give_copied_rows(p, OP_SLICE_ROWS, back_along_axis(p));
    if (p->wanted[1])
        give(p, 1, p->dy);
}

static void gradient_rope(Pullback *p) {
    Attrs attrs = p->node.attrs;
    attrs.inverse = !attrs.inverse;
    give_node(p, 0, (Node){OP_ROPE, .operands = {p->dy, operand(p, 1)}, .attrs = attrs});
}

static void gradient_embedding(Pullback *p) {
    Extent entries = node_at(p->g, operand(p, 1))->rows;
    give(p, 1, graph_add(p->g, (Node){OP_EMBEDDING_GRAD, DTYPE_F32, {operand(p, 0), p->dy}, .attrs.size = entries}));
}

static void gradient_cross_entropy(Pullback *p) {
    give_node(p, 0, (Node){OP_CROSS_ENTROPY_GRAD, .operands = {operand(p, 0), operand(p, 1), p->dy}});
}

static void give_gemm(Pullback *p, int index, GemmRole role, Layout dy_layout, Ref other) {
    Node gemm = {OP_MATMUL, .operands = {p->dy, other}, .attrs = p->node.attrs, .name = p->node.name};
    gemm.operands[MATMUL_OFFSETS] = operand(p, MATMUL_OFFSETS);
    gemm.attrs.gemm = role;
    gemm.attrs.a_layout = dy_layout;
    gemm.attrs.b_layout = LAYOUT_K_OUTER;
    give_node(p, index, gemm);
}

static void gradient_matmul(Pullback *p) {
    p->g->cursor.label = p->node.label;
    if (p->wanted[MATMUL_A])
        give_gemm(p, MATMUL_A, GEMM_DGRAD, LAYOUT_K_INNER, operand(p, MATMUL_B));
    if (p->wanted[MATMUL_B])
        give_gemm(p, MATMUL_B, GEMM_WGRAD, LAYOUT_K_OUTER, operand(p, MATMUL_A));
    p->g->cursor.label = "bias_grad";
    if (p->wanted[MATMUL_BIAS] && p->node.attrs.groups)
        give_node(p, MATMUL_BIAS,
                  (Node){OP_COLUMN_SUM, .operands = {p->dy, operand(p, MATMUL_OFFSETS)},
                         .attrs.groups = p->node.attrs.groups});
    else if (p->wanted[MATMUL_BIAS])
        give(p, MATMUL_BIAS, p->dy);
}

/* Each gradient comes out laid as its operand is, so nothing is transposed. */
static void gradient_batched_matmul(Pullback *p) {
    const Layout layouts[] = {p->node.attrs.a_layout, p->node.attrs.b_layout};
    p->g->cursor.label = p->node.label;
    for (int side = MATMUL_A; side <= MATMUL_B; side++) {
        if (!p->wanted[side])
            continue;
        const Ref factors[] = {p->dy, operand(p, !side)};
        const Layout laid[] = {side == MATMUL_A ? LAYOUT_K_INNER : LAYOUT_K_OUTER, layout_flipped(layouts[!side])};
        int first = layouts[side] == LAYOUT_K_OUTER;
        give_node(p, side,
                  (Node){OP_BATCHED_MATMUL, .operands = {factors[first], factors[!first]},
                         .attrs = {.gemm = GEMM_DGRAD, .a_layout = laid[first], .b_layout = laid[!first]}});
    }
}

static void gradient_take(Pullback *p) {
    Extent columns = node_at(p->g, operand(p, 0))->columns;
    give_node(p, 0, (Node){OP_TAKE_GRAD, .operands = {p->dy, operand(p, 1)}, .attrs.size = columns});
}

static void give_routed(Pullback *p, Op op) {
    give_node(p, ROUTED_X,
              (Node){op, .operands = {p->dy, operand(p, ROUTED_PLACES), operand(p, ROUTED_SOURCES),
                                      operand(p, ROUTED_WEIGHTS), operand(p, ROUTED_OFFSETS)}});
}

static void gradient_dispatch(Pullback *p) {
    give_routed(p, OP_COMBINE);
}

static void gradient_combine(Pullback *p) {
    if (p->wanted[ROUTED_WEIGHTS])
        give_node(p, ROUTED_WEIGHTS,
                  (Node){OP_COMBINE_GRAD, .operands = {operand(p, ROUTED_X), operand(p, ROUTED_PLACES), p->dy}});
    if (p->wanted[ROUTED_X])
        give_routed(p, OP_DISPATCH);
}

static void gradient_attention(Pullback *p) {
    Cursor backward = p->g->cursor;
    p->g->cursor = (Cursor){p->node.loc, p->node.label, STAGE_FORWARD, p->y + 1};
    Ref lse = graph_add(p->g, (Node){OP_RESULT, DTYPE_F32, {p->y}, .attrs.index = 1});
    p->g->cursor = backward;

    Node grad = p->node;
    grad.op = OP_ATTENTION_GRAD;
    grad.operands[ATTEND_Y] = p->y;
    grad.operands[ATTEND_LSE] = lse;
    grad.operands[ATTEND_DY] = p->dy;
    give_node(p, ATTEND_Q, grad);
    for (int i = ATTEND_K; i <= ATTEND_V; i++)
        if (p->wanted[i])
            give_node(p, i, (Node){OP_RESULT, .operands = {p->gradient[ATTEND_Q]}, .attrs.index = i});
    for (int i = ATTEND_BIAS, index = ATTENDED_BIAS_TERMS; i <= ATTEND_SINKS; i++, index++)
        if (p->wanted[i])
            give(p, i, graph_add(p->g, (Node){OP_RESULT, DTYPE_F32, {p->gradient[ATTEND_Q]}, .attrs.index = index}));
}

static DType gradient_dtype(const Pullback *p) {
    return node_at(p->g, p->dy)->dtype;
}

/* These are named for what they do, and not for the op that they undo. */
static void give_from_ranks(Pullback *p, Op op, Attrs attrs) {
    p->g->cursor.label = NULL;
    attrs.over = p->node.attrs.over;
    Ref moved = graph_add(p->g, (Node){op, gradient_dtype(p), {p->dy}, .attrs = attrs});
    give(p, 0, build_reshape(p->g, moved, operand_shape(p, 0)));
}

static void gradient_fan_out(Pullback *p) {
    give_from_ranks(p, OP_ALL_REDUCE, (Attrs){0});
}

static void gradient_take_rows(Pullback *p) {
    p->g->cursor.label = NULL;
    give(p, 0, build_reshape(p->g, build_all_gather(p->g, p->dy, false), operand_shape(p, 0)));
}

static void gradient_all_gather(Pullback *p) {
    give_from_ranks(p, p->node.attrs.partial ? OP_REDUCE_SCATTER : OP_TAKE_ROWS,
                    (Attrs){.size = node_at(p->g, operand(p, 0))->rows});
}

static void gradient_take_columns(Pullback *p) {
    give_from_ranks(p, OP_GATHER_COLUMNS, p->node.attrs);
}

static void gradient_gather_columns(Pullback *p) {
    give_from_ranks(p, OP_TAKE_COLUMNS, p->node.attrs);
}

static void give_the_other_way(Pullback *p, Op op) {
    p->g->cursor.label = NULL;
    Node node = {
        op, gradient_dtype(p), {p->dy, operand(p, SENT_ROUTES), operand(p, SENT_EXPERTS)}, .attrs = p->node.attrs};
    give(p, SENT_X, graph_add(p->g, node));
}

static void gradient_send_tokens(Pullback *p) {
    give_the_other_way(p, OP_RETURN_TOKENS);
}

static void gradient_return_tokens(Pullback *p) {
    give_the_other_way(p, OP_SEND_TOKENS);
}

void (*const gradient_rules[OP_COUNT])(Pullback *) = {
#define OP(id, spelling, class, required, most, whole, shape, reference, gradient, ...) [OP_##id] = gradient_##gradient,
#include "ir/ops.def"
};
