/* The shape rules of the ops that work between ranks. */
#include "ir/shape_rules.h"

static Extent ranks_of(const Check *c) {
    return extent_of(c->sizes, graph_ranks(c->g, c->node->attrs.over));
}

static bool need_group(const Check *c) {
    REQUIRE(graph_ranks(c->g, c->node->attrs.over) > 1, "needs axes of the mesh with several ranks");
    return true;
}

bool shape_over_ranks(const Check *c) {
    return need_group(c) && shape_alike(c);
}

bool shape_any_fault(const Check *c) {
    return need_group(c) && shape_scalar(c);
}

bool shape_new_rows(const Check *c) {
    return need_group(c) && keep_dtype(c) && take_shape(c, shape_2d(c->node->attrs.size, c->in[0]->columns));
}

bool shape_take_columns(const Check *c) {
    Extent shard = extent_div(c->sizes, c->in[0]->columns, ranks_of(c));
    REQUIRE(shard != NONE, "%s cannot be split over %d ranks", TYPE(c->in[0]), graph_ranks(c->g, c->node->attrs.over));
    return need_group(c) && keep_dtype(c) && take_shape(c, shape_with_columns(c->in[0]->shape, shard));
}

bool shape_gather_columns(const Check *c) {
    return need_group(c) && keep_dtype(c) &&
           take_shape(c, shape_with_columns(c->in[0]->shape, extent_mul(c->sizes, c->in[0]->columns, ranks_of(c))));
}

bool shape_stack_ranks(const Check *c) {
    return need_group(c) && keep_dtype(c) &&
           take_shape(c, shape_2d(extent_mul(c->sizes, c->node->attrs.size, ranks_of(c)), c->in[0]->columns));
}

bool shape_join_columns(const Check *c) {
    REQUIRE(c->in[0]->op == OP_STACK_RANKS, "needs a stack of the ranks' matrices");
    return need_group(c) && keep_dtype(c) &&
           take_shape(c, shape_2d(c->node->attrs.size, extent_mul(c->sizes, c->in[0]->columns, ranks_of(c))));
}

static int64_t count_elements(const Check *c, const Node *node) {
    return extent_bound(c->sizes, shape_product(c->sizes, &node->shape, 0, node->shape.rank));
}

static bool need_slices(const Check *c, const Node *slice, const Node *whole, bool may_be_padded) {
    int64_t all = count_elements(c, slice) * graph_ranks(c->g, c->node->attrs.over), count = count_elements(c, whole);
    REQUIRE(shape_is_constant(c->sizes, &slice->shape) && shape_is_constant(c->sizes, &whole->shape) &&
                (all == count || (may_be_padded && all > count)),
            "%s is no slice of %s", TYPE(slice), TYPE(whole));
    return need_group(c) && keep_dtype(c);
}

bool shape_gather_slices(const Check *c) {
    return need_slices(c, c->in[0], c->node, true);
}

bool shape_scatter_slices(const Check *c) {
    return need_slices(c, c->node, c->in[0], false);
}
