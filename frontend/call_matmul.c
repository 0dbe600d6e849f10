/* The batched product of two computed tensors. */
#include "frontend/call.h"

/* An operand as the language sees it, and how that lies in memory. */
typedef struct Factor {
    Ref stored;
    Shape shape;
    bool is_transposed;
} Factor;

static Extent matrix_rows(const Shape *shape) {
    return shape->axes[shape->rank - 2];
}

/* A GEMM reads a transposed matrix as it lies. */
static Factor factor_of(const Graph *g, Ref x) {
    const Node *seen = node_at(g, x), *from = seen;
    while (from->op == OP_RESHAPE)
        from = node_operand(g, from, 0);
    bool is_transposed = from->op == OP_TRANSPOSE && from->columns == seen->columns &&
                         matrix_rows(&from->shape) == matrix_rows(&seen->shape);
    return (Factor){is_transposed ? from->operands[0] : x, seen->shape, is_transposed};
}

/* As it lies, broadcast to these leading axes. */
static Ref lay_out(Graph *g, Factor f, Shape leading) {
    Shape own = f.is_transposed ? shape_transposed(f.shape) : f.shape;
    Shape wanted = shape_with_matrix(leading, matrix_rows(&own), shape_columns(&own));
    Ref x = build_reshape(g, f.stored, own);
    return !x || shape_equal(&own, &wanted) ? x : build_broadcast(g, x, wanted, node_at(g, x)->dtype);
}

/* Where b is the same along the last of the leading axes, as keys are for a group of heads, those are more rows of a.
 */
static void fold_shared_axes(Sizes *sizes, Factor *a, Factor *b, Shape *leading) {
    while (leading->rank && !a->is_transposed && b->shape.axes[leading->rank - 1] == EXTENT_ONE) {
        Shape left = shape_batch_axes(a->shape), right = shape_batch_axes(b->shape);
        Extent rows = extent_mul(sizes, left.axes[left.rank - 1], matrix_rows(&a->shape));
        left.axes[--left.rank] = right.axes[--right.rank] = leading->axes[--leading->rank] = 0;
        a->shape = shape_with_matrix(left, rows, shape_columns(&a->shape));
        b->shape = shape_with_matrix(right, matrix_rows(&b->shape), shape_columns(&b->shape));
    }
}

Value call_matmul(Call *c) {
    Ref left = tensor(c, "a"), right = tensor(c, "b");
    if (!require_float(c, left) || !require_float(c, right))
        return tensor_value(0);
    Factor a = factor_of(c->g, left), b = factor_of(c->g, right);
    if (a.shape.rank < 2 || b.shape.rank < 2 || shape_columns(&a.shape) != matrix_rows(&b.shape))
        return REFUSE("needs [..., m, k] and [..., k, n], but got %s and %s", TYPE(left), TYPE(right));
    Shape ours = shape_batch_axes(a.shape), theirs = shape_batch_axes(b.shape), leading;
    if (!shape_broadcast(&ours, &theirs, &leading))
        return REFUSE("cannot broadcast the leading axes of %s with those of %s", TYPE(left), TYPE(right));
    Shape result = shape_with_matrix(leading, matrix_rows(&a.shape), shape_columns(&b.shape));
    a.shape = shape_with_rank(&a.shape, result.rank);
    b.shape = shape_with_rank(&b.shape, result.rank);
    fold_shared_axes(c->g->sizes, &a, &b, &leading);

    Node product = {OP_BATCHED_MATMUL, common_type(c->e, argument(c, "a"), argument(c, "b"))};
    product.operands[MATMUL_A] = lay_out(c->g, a, leading);
    product.operands[MATMUL_B] = lay_out(c->g, b, leading);
    product.attrs.a_layout = a.is_transposed ? LAYOUT_K_OUTER : LAYOUT_K_INNER;
    product.attrs.b_layout = b.is_transposed ? LAYOUT_K_INNER : LAYOUT_K_OUTER;
    Ref y = graph_add(c->g, product);
    return tensor_value(y ? build_reshape(c->g, y, result) : 0);
}
