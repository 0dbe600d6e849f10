/* The shape rules of the ops that route tokens to experts. */
#include "ir/shape_rules.h"

bool need_groups(const Check *c, const Node *offsets, Extent rows) {
    int groups = c->node->attrs.groups;
    REQUIRE(groups <= MAX_GROUPS, "%d groups are past the limit of %d", groups, MAX_GROUPS);
    if (offsets)
        REQUIRE(offsets->op == OP_OFFSETS && offsets->columns == extent_of(c->sizes, groups + 1),
                "%s is not the offsets of %d groups", TYPE(offsets), groups);
    else
        REQUIRE(!groups || extent_div(c->sizes, rows, extent_of(c->sizes, groups)) != NONE,
                "%s rows do not make %d even groups", extent_format(c->sizes, rows).text, groups);
    return true;
}

static bool need_indices(const Check *c, const Node *indices, const char *what) {
    REQUIRE(indices->dtype == DTYPE_I32 && indices->shape.rank && extent_is_constant(c->sizes, indices->columns) &&
                indices->columns != EXTENT_ZERO,
            "%s must be i32, with a last axis that is fixed and not empty, but it is %s", what, TYPE(indices));
    return true;
}

bool shape_offsets(const Check *c) {
    const Node *counts = c->in[0];
    REQUIRE(counts->shape.rank == 1, "counts must be a vector, but it is %s", TYPE(counts));
    return need_indices(c, counts, "counts") && keep_dtype(c) &&
           take_shape(c, (Shape){1, {extent_add(c->sizes, counts->columns, EXTENT_ONE)}});
}

bool shape_spread(const Check *c) {
    const Node *v = c->in[0];
    const Shape *to = &c->node->shape;
    REQUIRE(v->rows == extent_of(c->sizes, c->node->attrs.groups) && to->rank == 2 && to->axes[1] == v->columns,
            "cannot spread %s to %s", TYPE(v), shape_format(c->sizes, to).text);
    return keep_dtype(c) && need_groups(c, c->in[1], to->axes[0]);
}

bool shape_top_k(const Check *c) {
    const Node *x = c->in[0];
    Extent k = c->node->attrs.size;
    REQUIRE(extent_is_constant(c->sizes, x->columns), "the last axis of %s must not depend on a dim", TYPE(x));
    REQUIRE(c->node->dtype == DTYPE_I32 && extent_bound(c->sizes, k) <= extent_bound(c->sizes, x->columns),
            "k is %s, but there are only %s experts", extent_format(c->sizes, k).text,
            extent_format(c->sizes, x->columns).text);
    return need_floats(c) && take_shape(c, shape_with_columns(x->shape, k));
}

bool shape_take(const Check *c) {
    REQUIRE(same_leading_axes(c->in[0], c->in[1]), "%s and %s do not fit", TYPE(c->in[0]), TYPE(c->in[1]));
    return need_float(c, c->in[0]) && need_indices(c, c->in[1], "columns") && take_shape(c, c->in[1]->shape);
}

bool shape_take_grad(const Check *c) {
    return need_same_shape(c, c->in[0], c->in[1]) && shape_take(c) &&
           take_shape(c, shape_with_columns(c->in[0]->shape, c->node->attrs.size));
}

bool shape_sort(const Check *c) {
    return need_indices(c, c->in[0], "experts") && shape_alike(c);
}

static bool need_routing(const Check *c) {
    const Node *places = c->in[ROUTED_PLACES], *weights = c->in[ROUTED_WEIGHTS];
    REQUIRE(places->op == OP_SORT && c->in[ROUTED_SOURCES]->operands[0] == c->node->operands[ROUTED_PLACES],
            "needs the two orders of one sort");
    REQUIRE(!weights || shape_equal(&weights->shape, &places->shape),
            "experts is %s, so weights must have that shape, but it is %s", TYPE(places), TYPE(weights));
    const Node *x = c->in[ROUTED_X], *offsets = c->in[ROUTED_OFFSETS];
    REQUIRE(places->attrs.over ? offsets && offsets->op == OP_OFFSETS && offsets->attrs.used_rows : !offsets,
            "has offsets exactly if its sort leaves rows spare");
    bool has_travelled = operand_storage(c->g, c->node, ROUTED_X)->op == OP_SEND_TOKENS && dtype_is_float(x->dtype);
    return (has_travelled || need_float(c, x)) && (!weights || need_float(c, weights));
}

bool shape_dispatch(const Check *c) {
    const Node *x = c->in[ROUTED_X], *places = c->in[ROUTED_PLACES];
    REQUIRE(x->shape.rank && same_leading_axes(x, places),
            "x is %s and experts is %s, but they must agree on every axis but the last", TYPE(x), TYPE(places));
    return need_routing(c) && take_shape(c, shape_2d(c->in[ROUTED_SOURCES]->rows, x->columns));
}

bool shape_combine(const Check *c) {
    const Node *rows = c->in[ROUTED_X], *places = c->in[ROUTED_PLACES];
    Extent wanted = c->in[ROUTED_SOURCES]->rows;
    REQUIRE(rows->shape.rank == 2 && rows->rows == wanted, "experts is %s, so rows must be [%s, width], but it is %s",
            TYPE(places), extent_format(c->sizes, wanted).text, TYPE(rows));
    return need_routing(c) && take_shape(c, shape_with_columns(places->shape, rows->columns));
}

bool shape_combine_grad(const Check *c) {
    const Node *rows = c->in[0], *places = c->in[1], *dy = c->in[2];
    REQUIRE(places->op == OP_SORT && same_leading_axes(dy, places) && dy->columns == rows->columns,
            "%s and %s do not fit", TYPE(rows), TYPE(dy));
    return need_float(c, rows) && need_float(c, dy) && take_shape(c, places->shape);
}

/* ---- Between ranks */

static bool need_experts(const Check *c, const Node *experts) {
    const Attrs *attrs = &c->node->attrs;
    REQUIRE(graph_ranks(c->g, attrs->over) > 1 && extent_bound(c->sizes, attrs->inner) > 0 &&
                extent_is_constant(c->sizes, attrs->size) && extent_is_constant(c->sizes, attrs->start),
            "needs several ranks, some experts on each, and a fixed slot");
    REQUIRE(experts->shape.rank == 2, "experts must be a matrix, but it is %s", TYPE(experts));
    return need_indices(c, experts, "experts");
}

static bool need_slots(const Check *c, const Node *slots) {
    Extent ranks = extent_of(c->sizes, graph_ranks(c->g, c->node->attrs.over));
    REQUIRE(slots->shape.rank == 2 && slots->rows == extent_mul(c->sizes, ranks, c->node->attrs.size),
            "%s is not a slot for each rank", TYPE(slots));
    return true;
}

static bool need_routes(const Check *c) {
    return need_experts(c, c->in[SENT_ROUTES]) && need_slots(c, c->in[SENT_ROUTES]) && keep_dtype(c);
}

bool shape_slot_experts(const Check *c) {
    return need_experts(c, c->in[0]) && keep_dtype(c) &&
           take_shape(c, shape_2d(c->node->attrs.size, c->in[0]->columns));
}

bool shape_send_tokens(const Check *c) {
    const Node *x = c->in[SENT_X];
    REQUIRE(x->shape.rank == 2 && x->rows == c->in[SENT_EXPERTS]->rows && extent_is_constant(c->sizes, x->columns),
            "needs a row of a fixed width for each token, but got %s", TYPE(x));
    int64_t width = ceil_div(extent_bound(c->sizes, x->columns), max64(x->attrs.blocking.block.depth, 1));
    Extent columns = dtype_is_code(x->dtype) ? x->columns : extent_of(c->sizes, width);
    return need_routes(c) && take_shape(c, shape_2d(c->in[SENT_ROUTES]->rows, columns));
}

bool shape_return_slots(const Check *c) {
    return need_routes(c) && need_slots(c, c->in[SENT_X]) && shape_alike(c);
}

static bool sum_by(const Check *c, const Node *experts) {
    return need_experts(c, experts) && need_slots(c, c->in[SENT_X]) && need_float(c, c->in[SENT_X]) &&
           take_shape(c, shape_2d(experts->rows, c->in[SENT_X]->columns));
}

bool shape_return_tokens(const Check *c) {
    return need_routes(c) && sum_by(c, c->in[SENT_EXPERTS]);
}

bool shape_sum_slots(const Check *c) {
    return sum_by(c, c->in[1]);
}
