/* The ops that rearrange tensors, and those that go between lists and tensors. */
#include "frontend/call.h"

Value call_shape(Call *c) {
    Ref x = tensor(c, "x");
    if (c->failed)
        return tensor_value(0);
    Shape shape = node_of(c, x).shape;
    Value *sizes = NEW(c->e->arena, Value, shape.rank);
    for (int axis = 0; axis < shape.rank; axis++) {
        sizes[axis] = size_value(c->e, shape.axes[axis]);
        sizes[axis].loc = c->loc;
    }
    return (Value){VALUE_LIST, .items = sizes, .count = shape.rank};
}

Value call_iota(Call *c) {
    Shape shape;
    if (!as_shape(c->e, argument(c, "shape"), &shape))
        return tensor_value(0);
    if (shape.rank == 0 || shape.rank == MAX_RANK)
        return REFUSE("the shape must have from 1 to %d axes, but it has %d", MAX_RANK - 1, shape.rank);
    if (extent_bound(c->g->sizes, shape_columns(&shape)) > INT32_MAX)
        return REFUSE("the last axis of %s is longer than an i32 can count", shape_format(c->g->sizes, &shape).text);
    Shape column = shape;
    column.axes[column.rank++] = EXTENT_ONE;
    Ref indices =
        graph_add(c->g, (Node){OP_POSITIONS, DTYPE_I32, .shape = column, .attrs.size = shape_columns(&shape)});
    return tensor_value(indices ? build_reshape(c->g, indices, shape) : 0);
}

/* A concat joins columns, so matrices are joined while transposed. Joining them as one long row each would be simpler,
 * but a kernel holds a whole row at a time, and gives it to one thread. */
static Ref join_rows(Graph *g, Ref *parts, int count) {
    Node first = *node_at(g, parts[0]);
    if (first.shape.rank < 2)
        return build_concat(g, parts, count, first.dtype);
    for (int i = 0; i < count; i++)
        parts[i] =
            build_unary(g, OP_TRANSPOSE, first.dtype, build_reshape(g, parts[i], shape_2d(first.rows, first.columns)));
    return build_unary(g, OP_TRANSPOSE, first.dtype, build_concat(g, parts, count, first.dtype));
}

Value call_stack(Call *c) {
    if (!given_as(c, "tensors", VALUE_LIST))
        return tensor_value(0);
    Value list = argument(c, "tensors");
    if (!list.count)
        return REFUSE("needs %s", "at least one tensor");
    Ref *parts = NEW(c->e->arena, Ref, list.count);
    for (int i = 0; i < list.count; i++) {
        if (!as_kind(c->e, list.items[i], VALUE_TENSOR, "an item of a stack"))
            return tensor_value(0);
        parts[i] = list.items[i].tensor;
        const Node *part = node_at(c->g, parts[i]), *first = node_at(c->g, parts[0]);
        if (part->dtype != first->dtype || !shape_equal(&part->shape, &first->shape))
            return REFUSE("the tensors must be alike, but one is %s and another %s", TYPE(parts[0]), TYPE(parts[i]));
    }
    Shape shape = node_of(c, parts[0]).shape;
    if (shape.rank == MAX_RANK)
        return REFUSE("%s already has the limit of %d axes", TYPE(parts[0]), MAX_RANK);
    shape = shape_with_rank(&shape, shape.rank + 1);
    shape.axes[0] = extent_of(c->g->sizes, list.count);
    Ref joined = list.count == 1 ? parts[0] : join_rows(c->g, parts, list.count);
    return tensor_value(joined ? build_reshape(c->g, joined, shape) : 0);
}

Value call_reshape(Call *c) {
    Ref x = tensor(c, "x");
    if (!given_as(c, "shape", VALUE_LIST) || c->failed)
        return tensor_value(0);
    Value list = argument(c, "shape");
    Value *sizes = arena_copy(c->e->arena, list.items, (size_t)list.count, sizeof *sizes);
    list.items = sizes;
    int open_axis = NONE;
    for (int axis = 0; axis < list.count && open_axis == NONE; axis++)
        if (sizes[axis].kind == VALUE_INTEGER && sizes[axis].integer == -1)
            sizes[open_axis = axis].integer = 1;
    Shape shape;
    if (!as_shape(c->e, list, &shape))
        return tensor_value(0);
    if (open_axis != NONE) {
        Node input = node_of(c, x);
        Extent known = shape_product(c->g->sizes, &shape, 0, shape.rank);
        shape.axes[open_axis] = extent_div(c->g->sizes, extent_mul(c->g->sizes, input.rows, input.columns), known);
        if (shape.axes[open_axis] == NONE)
            return REFUSE("no size for -1 fits: the elements of %s are not a multiple of %s", TYPE(x),
                          extent_format(c->g->sizes, known).text);
    }
    return tensor_value(build_reshape(c->g, x, shape));
}

Value call_split(Call *c) {
    Ref x = tensor(c, "x");
    if (!given_as(c, "sizes", VALUE_LIST) || c->failed)
        return tensor_value(0);
    Value list = argument(c, "sizes");
    Extent *sizes = NEW(c->e->arena, Extent, list.count), total = EXTENT_ZERO;
    for (int i = 0; i < list.count; i++) {
        if (!as_extent(c->e, list.items[i], "a size", &sizes[i]))
            return tensor_value(0);
        total = extent_add(c->g->sizes, total, sizes[i]);
    }
    if (total != node_of(c, x).columns)
        return REFUSE("the sizes add up to %s, but x is %s", extent_format(c->g->sizes, total).text, TYPE(x));
    Value *parts = NEW(c->e->arena, Value, list.count);
    Extent start = EXTENT_ZERO;
    for (int i = 0; i < list.count; i++) {
        parts[i] = tensor_value(build_slice(c->g, x, start, sizes[i]));
        start = extent_add(c->g->sizes, start, sizes[i]);
    }
    return list.count == 1 ? parts[0] : (Value){VALUE_LIST, .items = parts, .count = list.count};
}

Value call_concat(Call *c) {
    Value list = c->args[0];
    Ref *parts = NEW(c->e->arena, Ref, list.count);
    for (int i = 0; i < list.count; i++) {
        c->failed |= !as_kind(c->e, list.items[i], VALUE_TENSOR, "an argument of concat");
        parts[i] = list.items[i].tensor;
    }
    if (!list.count)
        return REFUSE("needs %s", "at least one tensor");
    return tensor_value(c->failed ? 0 : build_concat(c->g, parts, list.count, node_of(c, parts[0]).dtype));
}
