/* The shape rules of the ops that work within a row, reduce, or move values. */
#include "ir/shape_rules.h"
#include "ir/shapes.h"

bool shape_given(const Check *c) {
    REQUIRE(c->node->name, "needs a name");
    return true;
}

bool shape_param_view(const Check *c) {
    const Node *first = c->in[0], *end = c->g->nodes.items + c->g->nodes.count;
    int64_t count = extent_bound(c->sizes, first->attrs.size);
    REQUIRE(count > 0 && count <= end - first, "needs the first param of a stack");
    for (const Node *part = first; part < first + count; part++)
        REQUIRE(part->op == OP_PARAM && part->attrs.index == part - first && part->attrs.size == first->attrs.size &&
                    part->dtype == first->dtype && shape_equal(&part->shape, &first->shape),
                "needs params that are alike and follow each other");
    REQUIRE((first->dtype == DTYPE_U8 ? dtype_is_fp4(c->node->dtype) : first->dtype == c->node->dtype) &&
                node_bytes(c->g, c->node) == count * node_bytes(c->g, first),
            "does not fit params of %s", TYPE(first));
    return true;
}

bool shape_prepared(const Check *c) {
    REQUIRE(c->node->stage == STAGE_PREPARE, "belongs to the prepare stage");
    return true;
}

bool shape_scalar(const Check *c) {
    return take_shape(c, (Shape){0});
}

bool shape_alike(const Check *c) {
    return keep_dtype(c) && take_shape(c, c->in[0]->shape);
}

bool shape_reshape(const Check *c) {
    const Shape *to = &c->node->shape;
    Extent have = extent_mul(c->sizes, c->in[0]->rows, c->in[0]->columns);
    Extent want = shape_product(c->sizes, to, 0, to->rank);
    REQUIRE(have == want, "%s has %s elements, but %s has %s", TYPE(c->in[0]), extent_format(c->sizes, have).text,
            shape_format(c->sizes, to).text, extent_format(c->sizes, want).text);
    return keep_dtype(c);
}

bool shape_result(const Check *c) {
    const Node *from = c->in[0];
    int index = c->node->attrs.index;
    bool is_of_sinks = from->op == OP_ATTENTION_GRAD && index == ATTENDED_SINK_TERMS && from->operands[ATTEND_SINKS];
    if ((is_of_sinks || (from->op == OP_ATTENTION && index == 1)) && c->node->dtype == DTYPE_F32)
        return take_shape(c, shape_with_columns(from->shape, extent_of(c->sizes, from->attrs.heads)));
    if (from->op == OP_QUANTIZE_BLOCKS && index == 1 && node_has_blocks(c->node))
        return take_shape(c, node_at(c->g, from->operands[0])->shape);
    if (from->op == OP_SORT && index == SORT_SOURCES)
        return keep_dtype(c) && take_shape(c, shape_2d(sorted_rows(c->g, from), EXTENT_ONE));
    if (from->op == OP_SORT && index == SORT_COUNTS)
        return keep_dtype(c) && take_shape(c, (Shape){1, {from->attrs.size}});
    if (from->op == OP_ATTENTION_GRAD && index == ATTENDED_BIAS_TERMS && from->operands[ATTEND_BIAS] &&
        c->node->dtype == DTYPE_F32)
        return take_shape(c, score_shape(c->g, from));
    REQUIRE(from->op == OP_ATTENTION_GRAD && (index == 1 || index == 2), "%s has no such result", op_names[from->op]);
    return take_shape(c, node_at(c->g, from->operands[index])->shape);
}

bool shape_assign(const Check *c) {
    REQUIRE(has_trait(c->in[0], IS_WRITABLE), "writes only to a state tensor or a param");
    return need_same_shape(c, c->in[0], c->in[1]) && shape_alike(c);
}

bool shape_cast(const Check *c) {
    REQUIRE(dtype_is_arithmetic(c->in[0]->dtype) && dtype_is_arithmetic(c->node->dtype),
            "converts among f32, bf16, f16 and i32");
    return take_shape(c, c->in[0]->shape);
}

bool need_simple_broadcast(const Check *c, const Node *x) {
    const Shape *to = &c->node->shape;
    Shape joined;
    REQUIRE(shape_broadcast(&x->shape, to, &joined) && shape_equal(&joined, to) &&
                (x->rows == EXTENT_ONE || x->rows == shape_product(c->sizes, to, 0, to->rank - 1)),
            "cannot broadcast %s to %s", TYPE(x), shape_format(c->sizes, to).text);
    return true;
}

bool shape_broadcast_to(const Check *c) {
    return (c->in[0]->dtype == DTYPE_I32 ? keep_dtype(c) : need_floats(c)) && need_simple_broadcast(c, c->in[0]);
}

static bool broadcast_operands(const Check *c) {
    Shape *shape = &c->node->shape;
    *shape = c->in[0]->shape;
    for (int i = 1; c->in[i]; i++) {
        for (int earlier = 0; earlier < i; earlier++)
            REQUIRE(shape_broadcast(&c->in[earlier]->shape, &c->in[i]->shape, &(Shape){0}),
                    "cannot broadcast %s with %s", TYPE(c->in[earlier]), TYPE(c->in[i]));
        shape_broadcast(shape, &c->in[i]->shape, shape);
    }
    for (int i = 0; c->in[i]; i++)
        if (!need_simple_broadcast(c, c->in[i]))
            return false;
    return true;
}

bool shape_pointwise(const Check *c) {
    return broadcast_operands(c) && need_floats(c);
}

static bool need_one_kind(const Check *c, const Node *a, const Node *b) {
    return (a->dtype == DTYPE_I32 && b->dtype == DTYPE_I32) || (need_float(c, a) && need_float(c, b));
}

bool shape_compare(const Check *c) {
    REQUIRE(c->node->dtype == DTYPE_I32, "gives an i32");
    return broadcast_operands(c) && need_one_kind(c, c->in[0], c->in[1]);
}

bool shape_where(const Check *c) {
    REQUIRE(dtype_is_arithmetic(c->in[0]->dtype), "cannot take %s as a condition", TYPE(c->in[0]));
    return broadcast_operands(c) && need_one_kind(c, c->in[1], c->in[2]) && need_one_kind(c, c->in[1], c->node);
}

bool shape_twins(const Check *c) {
    return need_same_shape(c, c->in[0], c->in[1]) && shape_pointwise(c);
}

static bool need_activation(const Check *c) {
    Op of = c->node->attrs.of;
    REQUIRE(op_has(of, IS_FUNCTION) && op_info[of].max_operands == 1, "`of` must name an activation");
    return true;
}

bool shape_pointwise_grad(const Check *c) {
    const Attrs *attrs = &c->node->attrs;
    int operands = c->in[2] ? 2 : 1;
    REQUIRE(op_has(attrs->of, IS_FUNCTION) && op_info[attrs->of].max_operands == operands && attrs->index >= 0 &&
                attrs->index < operands,
            "`of` must name a pointwise function of these operands, and `index` one of them");
    if (!c->in[2])
        return shape_twins(c);
    return need_floats(c) && take_shape(c, c->in[0]->shape) && need_simple_broadcast(c, c->in[1]) &&
           need_simple_broadcast(c, c->in[2]);
}

bool shape_counted(const Check *c) {
    return need_index_per_row(c, c->in[0]) && take_shape(c, c->in[0]->shape);
}

static bool need_row_vector(const Check *c, const Node *x, const Node *vector, const char *what) {
    Extent inner = c->node->attrs.inner, size = inner ? inner : x->columns;
    REQUIRE(!inner || extent_div(c->sizes, x->columns, inner) != NONE, "%s does not split into heads of %s", TYPE(x),
            extent_format(c->sizes, inner).text);
    REQUIRE(!vector || (vector->shape.rank == 1 && vector->columns == size),
            "x is %s, so the %s must be [%s], but it is %s", TYPE(x), what, extent_format(c->sizes, size).text,
            TYPE(vector));
    return true;
}

bool shape_norm(const Check *c) {
    const Node *x = c->in[0];
    return need_floats(c) && need_row_vector(c, x, c->in[1], "gain") && need_row_vector(c, x, c->in[2], "bias") &&
           take_shape(c, x->shape);
}

bool shape_norm_grad(const Check *c) {
    REQUIRE(op_has(c->node->attrs.of, IS_NORM), "`of` must name a norm");
    return need_row_vector(c, c->in[1], c->in[2], "gain") && need_same_shape(c, c->in[0], c->in[1]) && need_floats(c) &&
           take_shape(c, c->in[1]->shape);
}

bool shape_gated(const Check *c) {
    Extent half = extent_div(c->sizes, c->in[0]->columns, extent_of(c->sizes, 2));
    REQUIRE(half != NONE, "the last axis of %s must be even, to be split into gate and value", TYPE(c->in[0]));
    return need_activation(c) && need_floats(c) && take_shape(c, shape_with_columns(c->in[0]->shape, half));
}

bool shape_gated_grad(const Check *c) {
    const Node *dy = c->in[0], *x = c->in[1];
    REQUIRE(dy->rows == x->rows && extent_add(c->sizes, dy->columns, dy->columns) == x->columns, "%s is not half of %s",
            TYPE(dy), TYPE(x));
    return need_activation(c) && need_floats(c) && take_shape(c, x->shape);
}

bool shape_slice(const Check *c) {
    const Attrs *attrs = &c->node->attrs;
    Extent rest = extent_sub(c->sizes, c->in[0]->columns, extent_add(c->sizes, attrs->start, attrs->size));
    REQUIRE(extent_bound(c->sizes, rest) >= 0, "reaches past the end of %s", TYPE(c->in[0]));
    return keep_dtype(c) && take_shape(c, shape_with_columns(c->in[0]->shape, attrs->size));
}

bool shape_concat(const Check *c) {
    const Node *a = c->in[0], *b = c->in[1];
    REQUIRE(same_leading_axes(a, b), "%s and %s must agree on every axis but the last", TYPE(a), TYPE(b));
    bool integers = a->dtype == DTYPE_I32 && b->dtype == DTYPE_I32;
    return (integers ? keep_dtype(c) : need_floats(c)) &&
           take_shape(c, shape_with_columns(a->shape, extent_add(c->sizes, a->columns, b->columns)));
}

bool shape_repeat_rows(const Check *c) {
    const Shape *to = &c->node->shape;
    const Node *x = c->in[0];
    Shape joined;
    REQUIRE(shape_columns(to) == x->columns && shape_broadcast(&x->shape, to, &joined) && shape_equal(&joined, to),
            "cannot repeat %s to %s", TYPE(x), shape_format(c->sizes, to).text);
    return keep_dtype(c);
}

bool shape_permute_rows(const Check *c) {
    Permutation order = permutation_of_digits(c->node->attrs.order);
    REQUIRE(order.rank && order.rank == c->in[0]->shape.rank && order.from[order.rank - 1] == order.rank - 1,
            "`order` must name each axis of %s, and leave the last where it is", TYPE(c->in[0]));
    return keep_dtype(c) && take_shape(c, shape_permuted(&c->in[0]->shape, &order));
}

/* Gives the `axis` its `size`. */
static bool resize_leading_axis(const Check *c) {
    const Attrs *attrs = &c->node->attrs;
    REQUIRE(attrs->axis >= 0 && attrs->axis < c->in[0]->shape.rank - 1, "`axis` must be a leading one of %s",
            TYPE(c->in[0]));
    return keep_dtype(c) && take_shape(c, shape_with_axis(c->in[0]->shape, attrs->axis, attrs->size));
}

static bool need_part_of(const Check *c, const Node *part, const Node *whole) {
    int axis = c->node->attrs.axis;
    Extent end = extent_add(c->sizes, c->node->attrs.start, part->shape.axes[axis]);
    REQUIRE(extent_bound(c->sizes, extent_sub(c->sizes, whole->shape.axes[axis], end)) >= 0,
            "reaches past the end of axis %d of %s", axis, TYPE(whole));
    return true;
}

bool shape_slice_rows(const Check *c) {
    return resize_leading_axis(c) && need_part_of(c, c->node, c->in[0]);
}

bool shape_place_rows(const Check *c) {
    const Node *others = c->in[1];
    REQUIRE(!others || others->dtype == c->node->dtype, "cannot change the element type of %s", TYPE(others));
    return resize_leading_axis(c) && need_part_of(c, c->in[0], c->node) &&
           (!others || need_same_shape(c, others, c->node));
}

bool shape_row_reduce(const Check *c) {
    return need_floats(c) && take_shape(c, shape_with_columns(c->in[0]->shape, EXTENT_ONE));
}

bool shape_column_reduce(const Check *c) {
    return need_float(c, c->in[0]) && need_groups(c, c->in[1], c->in[0]->rows) &&
           take_shape(c, shape_2d(group_count(c), c->in[0]->columns));
}

bool shape_deinterleave(const Check *c) {
    REQUIRE(extent_div(c->sizes, c->in[0]->columns, extent_of(c->sizes, 2)) != NONE, "the last axis of %s must be even",
            TYPE(c->in[0]));
    return shape_alike(c);
}

bool shape_positions(const Check *c) {
    REQUIRE(c->node->dtype == DTYPE_I32 && shape_columns(&c->node->shape) == EXTENT_ONE, "gives an i32 for each row");
    return true;
}

bool shape_rope_table(const Check *c) {
    Extent size = c->node->attrs.size;
    REQUIRE(extent_is_constant(c->sizes, size) && size != EXTENT_ZERO && extent_bound(c->sizes, size) % 2 == 0,
            "the head size must be even, but it is %s", extent_format(c->sizes, size).text);
    REQUIRE(!c->in[1] || shape_equal(&c->in[1]->shape, &(Shape){1, {size}}), "needs a factor for each column");
    return need_index_per_row(c, c->in[0]) && take_shape(c, shape_with_columns(c->in[0]->shape, size));
}

bool shape_rope(const Check *c) {
    const Node *x = c->in[0], *table = c->in[1];
    const Attrs *attrs = &c->node->attrs;
    int64_t turned = extent_bound(c->sizes, table->columns), apart = extent_bound(c->sizes, attrs->size);
    REQUIRE(x->rows == table->rows && extent_div(c->sizes, x->columns, attrs->inner) != NONE &&
                extent_bound(c->sizes, attrs->start) + turned <= extent_bound(c->sizes, attrs->inner) &&
                (apart == 1 || 2 * apart == turned),
            "the table %s does not fit %s", TYPE(table), TYPE(x));
    return need_floats(c) && take_shape(c, x->shape);
}

bool shape_embedding(const Check *c) {
    const Node *ids = c->in[0], *table = c->in[1];
    REQUIRE(table->shape.rank == 2, "the table must be [entries, width], but it is %s", TYPE(table));
    return need_index_per_row(c, ids) && need_float(c, table) &&
           take_shape(c, shape_with_columns(ids->shape, table->columns));
}

bool shape_embedding_grad(const Check *c) {
    const Node *ids = c->in[0], *dy = c->in[1];
    REQUIRE(ids->rows == dy->rows && c->node->dtype == DTYPE_F32, "%s and %s do not fit", TYPE(ids), TYPE(dy));
    return need_index_per_row(c, ids) && need_float(c, dy) && take_shape(c, shape_2d(c->node->attrs.size, dy->columns));
}

bool shape_cross_entropy(const Check *c) {
    const Node *logits = c->in[0], *labels = c->in[1], *dy = c->in[2];
    REQUIRE(labels->rows == logits->rows, "%s and %s do not fit", TYPE(logits), TYPE(labels));
    return need_float(c, logits) && need_index_per_row(c, labels) && (!dy || need_same_shape(c, labels, dy)) &&
           take_shape(c, dy ? logits->shape : labels->shape);
}

bool shape_transpose(const Check *c) {
    Shape shape = c->in[0]->shape;
    REQUIRE(shape.rank >= 2, "needs at least two axes, but got %s", TYPE(c->in[0]));
    REQUIRE(!c->node->attrs.groups || shape.rank == 2, "only a matrix has groups");
    return keep_dtype(c) && need_groups(c, c->in[1], c->in[0]->rows) && take_shape(c, shape_transposed(shape));
}
