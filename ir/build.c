#include "ir/build.h"

#include "ir/shapes.h"

Ref graph_add(Graph *g, Node node) {
    for (int i = 0; i < op_info[node.op].required_operands; i++)
        if (!node.operands[i] && g->diag->errors)
            return 0;
    node.loc = g->cursor.loc;
    node.loc.call = g->open_call ? g->open_call : node.loc.call;
    node.label = g->cursor.label;
    node.stage = g->cursor.stage;
    node.before = g->cursor.before;
    if (!infer_shape(g, &node))
        return 0;
    PUSH(g->node_arena, g->nodes, node);
    return g->nodes.count - 1;
}

Ref build_constant(Graph *g, double value) {
    return graph_add(g, (Node){OP_CONSTANT, DTYPE_F32, .attrs.value = value});
}

Ref build_size(Graph *g, Extent size) {
    return graph_add(g, (Node){OP_SIZE, DTYPE_F32, .attrs.size = size});
}

Ref build_unary(Graph *g, Op op, DType dtype, Ref x) {
    return graph_add(g, (Node){op, dtype, {x}});
}

Ref build_cast(Graph *g, Ref x, DType dtype) {
    return node_at(g, x)->dtype == dtype ? x : build_unary(g, OP_CAST, dtype, x);
}

Ref build_reshape(Graph *g, Ref x, Shape shape) {
    const Node *node = node_at(g, x);
    if (shape_equal(&node->shape, &shape))
        return x;
    if (node->op == OP_RESHAPE && shape_equal(&node_at(g, node->operands[0])->shape, &shape))
        return node->operands[0];
    return graph_add(g, (Node){OP_RESHAPE, node->dtype, {x}, shape});
}

Ref build_matrix(Graph *g, Ref x) {
    return build_reshape(g, x, shape_2d(node_at(g, x)->rows, node_at(g, x)->columns));
}

/* Gives x all the rows of `to`, unless it has a single row, which pointwise ops broadcast themselves. */
static Ref repeat_rows(Graph *g, Ref x, const Shape *to) {
    const Node *node = node_at(g, x);
    Shape shape = shape_with_columns(*to, node->columns), own = shape_with_rank(&node->shape, shape.rank);
    if (node->rows == EXTENT_ONE || shape_equal(&own, &shape))
        return x;
    return graph_add(g, (Node){OP_REPEAT_ROWS, node->dtype, {x}, shape});
}

Ref build_pointwise(Graph *g, Node node) {
    int count = op_info[node.op].required_operands;
    Shape shape = {0};
    bool fit = true;
    for (int i = 0; i < count; i++)
        fit = fit && node.operands[i] && shape_broadcast(&shape, &node_at(g, node.operands[i])->shape, &shape);
    for (int i = 0; i < count && fit; i++)
        node.operands[i] = repeat_rows(g, node.operands[i], &shape);
    return graph_add(g, node);
}

Ref build_binary(Graph *g, Op op, DType dtype, Ref a, Ref b) {
    return build_pointwise(g, (Node){op, dtype, {a, b}});
}

Ref build_broadcast(Graph *g, Ref x, Shape shape, DType dtype) {
    return graph_add(g, (Node){OP_BROADCAST, dtype, {x ? repeat_rows(g, x, &shape) : 0}, shape});
}

Ref build_zeros(Graph *g, Shape shape, DType dtype) {
    return build_broadcast(g, build_constant(g, 0), shape, dtype);
}

Ref build_slice(Graph *g, Ref x, Extent start, Extent size) {
    return graph_add(g, (Node){OP_SLICE, node_at(g, x)->dtype, {x}, .attrs = {.start = start, .size = size}});
}

/* A balanced tree, so that no element is copied more than log2(count) times. */
Ref build_concat(Graph *g, const Ref *parts, int count, DType dtype) {
    if (count == 1)
        return parts[0];
    Ref left = build_concat(g, parts, count / 2, dtype);
    Ref right = build_concat(g, parts + count / 2, count - count / 2, dtype);
    return graph_add(g, (Node){OP_CONCAT, dtype, {left, right}});
}

/* The run of axes that ends just before `end`, over which `narrow` has size 1. */
static int run_start(const Shape *narrow, int end) {
    while (end > 0 && narrow->axes[end - 1] == EXTENT_ONE)
        end--;
    return end;
}

/* Over axis 1, in one pass and in order. */
static Ref add_slices(Graph *g, Ref x, int64_t count, DType dtype) {
    Ref sum = 0;
    for (int64_t i = 0; i < count && x; i++) {
        Ref term = build_slice_along(g, x, 1, extent_of(g->sizes, i), EXTENT_ONE);
        sum = i ? build_binary(g, OP_ADD, i + 1 < count ? DTYPE_F32 : dtype, sum, term) : term;
    }
    return sum;
}

/* Sums x, seen as `shape`, over the axes from `start` up to `end`, none of which is the last. */
static Ref sum_leading_axes(Graph *g, Ref x, const Shape *shape, int start, int end, DType dtype) {
    Extent outer = shape_product(g->sizes, shape, 0, start), summed = shape_product(g->sizes, shape, start, end);
    Extent inner = shape_product(g->sizes, shape, end, shape->rank);
    if (outer == EXTENT_ONE)
        return build_unary(g, OP_COLUMN_SUM, dtype, build_reshape(g, x, shape_2d(summed, inner)));
    enum { FEW_TERMS = 16 }; /* a transpose would leave rows that are shorter than a vector */
    int64_t count = extent_is_constant(g->sizes, summed) ? extent_bound(g->sizes, summed) : 0;
    if (count > 1 && count <= FEW_TERMS && shape_columns(shape) != EXTENT_ONE) {
        Shape parts = {4, {outer, summed, shape_product(g->sizes, shape, end, shape->rank - 1), shape_columns(shape)}};
        return add_slices(g, build_reshape(g, x, parts), count, dtype);
    }
    x = build_reshape(g, x, (Shape){3, {outer, summed, inner}});
    return build_unary(g, OP_ROW_SUM, dtype, build_unary(g, OP_TRANSPOSE, node_at(g, x)->dtype, x));
}

Ref build_sum_to(Graph *g, Ref x, Shape shape, DType dtype) {
    if (!x)
        return 0;
    Shape from = node_at(g, x)->shape, to = shape_with_rank(&shape, from.rank);
    for (int end = from.rank; end > 0; end--) {
        if (from.axes[end - 1] == to.axes[end - 1])
            continue;
        int start = end == from.rank ? end - 1 : run_start(&to, end);
        Shape summed = from;
        for (int axis = start; axis < end; axis++)
            summed.axes[axis] = EXTENT_ONE;
        DType result = shape_equal(&summed, &to) ? dtype : DTYPE_F32;
        x = end == from.rank ? build_unary(g, OP_ROW_SUM, result, x)
                             : sum_leading_axes(g, x, &from, start, end, result);
        from = summed;
    }
    return build_cast(g, build_reshape(g, x, shape), dtype);
}

Ref build_all_gather(Graph *g, Ref shard, bool partial) {
    Node from = *node_at(g, shard);
    if (!shard)
        return 0;
    const TokenSharding *sharding = sizes_find_sharding(g->sizes, from.rows);
    Attrs attrs = {.over = sharding->over, .partial = partial ? sharding->over : 0, .size = sharding->tokens};
    if (from.op != OP_TAKE_ROWS)
        return graph_add(g, (Node){OP_ALL_GATHER, from.dtype, {shard}, .attrs = attrs});
    Ref whole = build_reshape(g, from.operands[0], shape_2d(attrs.size, from.columns));
    return partial ? build_over(g, OP_FAN_OUT, whole, attrs.over) : whole;
}

Ref build_over(Graph *g, Op op, Ref x, MeshAxes over) {
    return graph_add(g, (Node){op, node_at(g, x)->dtype, {x}, .attrs.over = over});
}
