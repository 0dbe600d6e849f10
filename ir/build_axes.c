/* Slices, concats and permutations of any axes, from the ops on columns, those that copy rows, and the transpose. */
#include "ir/build.h"

Ref build_slice_along(Graph *g, Ref x, int axis, Extent start, Extent size) {
    const Node *node = node_at(g, x);
    if (start == EXTENT_ZERO && size == node->shape.axes[axis])
        return x;
    if (axis == node->shape.rank - 1)
        return build_slice(g, x, start, size);
    return graph_add(g, (Node){OP_SLICE_ROWS, node->dtype, {x}, .attrs = {.axis = axis, .start = start, .size = size}});
}

/* A chain of place_rows is one kernel, in which each link copies the rows that the earlier ones gave. So a long list is
 * joined in parts. */
static Ref concat_rows(Graph *g, const Ref *parts, int count, int axis, DType dtype) {
    enum { LONGEST_CHAIN = 8 };
    Ref links[LONGEST_CHAIN], joined = 0;
    int length = (int)min64(count, LONGEST_CHAIN);
    Attrs attrs = {.axis = axis};
    for (int i = 0; i < length; i++) {
        int first = (int)((int64_t)count * i / length), end = (int)((int64_t)count * (i + 1) / length);
        links[i] = end - first > 1 ? concat_rows(g, parts + first, end - first, axis, dtype)
                                   : build_cast(g, parts[first], dtype);
        attrs.size = extent_add(g->sizes, attrs.size, node_at(g, links[i])->shape.axes[axis]);
    }
    for (int i = 0; i < length && (joined || !i); i++) {
        joined = graph_add(g, (Node){OP_PLACE_ROWS, dtype, {links[i], joined}, .attrs = attrs});
        attrs.start = extent_add(g->sizes, attrs.start, node_at(g, links[i])->shape.axes[axis]);
    }
    return joined;
}

Ref build_concat_along(Graph *g, const Ref *parts, int count, int axis, DType dtype) {
    bool joins_rows = count > 1 && axis < node_at(g, parts[0])->shape.rank - 1;
    return joins_rows ? concat_rows(g, parts, count, axis, dtype) : build_concat(g, parts, count, dtype);
}

static Permutation unmoved(int rank) {
    Permutation order = {rank};
    for (int axis = 0; axis < rank; axis++)
        order.from[axis] = axis;
    return order;
}

/* Takes an axis of the source out of both. */
static void drop_axis(Shape *shape, Permutation *order, int dropped) {
    Shape from = *shape;
    *shape = (Shape){0};
    for (int axis = 0; axis < from.rank; axis++)
        if (axis != dropped)
            shape->axes[shape->rank++] = from.axes[axis];
    order->rank = 0;
    for (int axis = 0; axis < from.rank; axis++)
        if (order->from[axis] != dropped)
            order->from[order->rank++] = order->from[axis] - (order->from[axis] > dropped);
}

static bool moves_nothing(const Permutation *order) {
    Permutation same = unmoved(order->rank);
    return permutation_digits(order) == permutation_digits(&same);
}

static Ref permute_rows(Graph *g, Ref x, const Permutation *order) {
    Node node = {OP_PERMUTE_ROWS, node_at(g, x)->dtype, {x}, .attrs.order = permutation_digits(order)};
    return moves_nothing(order) ? x : graph_add(g, node);
}

/* Axes that stay neighbours are one. */
static void merge_neighbours(Sizes *sizes, Shape *shape, Permutation *order) {
    for (int axis = order->rank - 1; axis > 0; axis--) {
        int from = order->from[axis];
        if (order->from[axis - 1] != from - 1)
            continue;
        shape->axes[from - 1] = extent_mul(sizes, shape->axes[from - 1], shape->axes[from]);
        drop_axis(shape, order, from);
    }
}

/* Brings the axis that is to be the last next to the one that is, swaps the two, and then puts the rest in order. */
static Ref permute_columns(Graph *g, Ref x, const Permutation *order) {
    int last = order->rank - 1, incoming = order->from[last];
    Permutation before = unmoved(order->rank), after = {order->rank};
    for (int axis = incoming; axis < last; axis++)
        before.from[axis] = axis + 1 < last ? axis + 1 : incoming;
    for (int axis = 0; axis <= last; axis++) {
        int from = order->from[axis];
        after.from[axis] = from == incoming ? last : from - (from > incoming);
    }
    return permute_rows(g, build_unary(g, OP_TRANSPOSE, node_at(g, x)->dtype, permute_rows(g, x, &before)), &after);
}

Ref build_permute(Graph *g, Ref x, Permutation order) {
    Shape shape = node_at(g, x)->shape, result = shape_permuted(&shape, &order);
    for (int axis = shape.rank - 1; axis >= 0; axis--)
        if (shape.axes[axis] == EXTENT_ONE)
            drop_axis(&shape, &order, axis);
    if (moves_nothing(&order))
        return build_reshape(g, x, result);
    if (order.from[order.rank - 1] == order.rank - 1) {
        x = permute_rows(g, build_reshape(g, x, shape), &order);
    } else {
        merge_neighbours(g->sizes, &shape, &order);
        x = permute_columns(g, build_reshape(g, x, shape), &order);
    }
    return x ? build_reshape(g, x, result) : 0;
}
