#include "passes/split_axes.h"

#include "ir/shapes.h"

enum { UNSPLITTABLE = NONE - 1 };

bool is_elementwise(const Graph *g, const Node *node) {
    if (node_class(node) == CLASS_VIEW)
        return node->columns == node_at(g, node->operands[0])->columns &&
               node->rows == node_at(g, node->operands[0])->rows;
    return node_class(node) == CLASS_POINTWISE && !has_trait(node, HAS_EFFECT) && node->op != OP_BROADCAST;
}

bool keeps_tokens(const Graph *g, const Node *node) {
    return is_elementwise(g, node) || has_trait(node, KEEPS_TOKENS);
}

bool only_rearranges(const Node *node) {
    return node->op == OP_PARAM || node->op == OP_RESHAPE || node->op == OP_BROADCAST || node->op == OP_TRANSPOSE ||
           has_trait(node, COPIES_ROWS);
}

/* The axis of `other` that has as many elements before it. An equal part of either is the same elements. */
static int matching_axis(const Graph *g, const Shape *shape, int axis, const Shape *other) {
    Extent outer = shape_product(g->sizes, shape, 0, axis);
    for (int own = 0; own < other->rank; own++)
        if (other->axes[own] != EXTENT_ONE && shape_product(g->sizes, other, 0, own) == outer)
            return own;
    return UNSPLITTABLE;
}

int operand_split_axis(const Graph *g, const Node *node, int operand, int axis) {
    const Shape *shape = &node->shape, *from = &node_operand(g, node, operand)->shape;
    if (node->op == OP_RESHAPE)
        return matching_axis(g, shape, axis, from);
    if (node->op == OP_PERMUTE_ROWS)
        return permutation_of_digits(node->attrs.order).from[axis];
    if (node->op == OP_SLICE_ROWS)
        return axis == node->attrs.axis ? UNSPLITTABLE : axis;
    if (node->op == OP_BATCHED_MATMUL || (node->op == OP_TRANSPOSE && !node->attrs.groups))
        return axis < shape->rank - 2 && from->rank == shape->rank ? axis : UNSPLITTABLE;
    if (node->op != OP_REPEAT_ROWS && node->op != OP_BROADCAST && !keeps_tokens(g, node))
        return UNSPLITTABLE;
    int own = axis - (shape->rank - from->rank);
    if (own < 0 || from->axes[own] == EXTENT_ONE)
        return node->op == OP_REPEAT_ROWS || node_operand(g, node, operand)->rows == EXTENT_ONE ? NONE : UNSPLITTABLE;
    return from->axes[own] == shape->axes[axis] ? own : UNSPLITTABLE;
}

static bool divides(const Graph *g, Extent size, int ranks) {
    return extent_is_constant(g->sizes, size) && extent_bound(g->sizes, size) > 0 &&
           extent_bound(g->sizes, size) <= INT32_MAX && extent_bound(g->sizes, size) % ranks == 0;
}

bool can_split_axis(const Graph *g, const Node *node, int axis, int ranks) {
    if (!divides(g, node->shape.axes[axis], ranks) || (axis == node->shape.rank - 1 && node->op != OP_RESHAPE))
        return false;
    for (int i = 0; i < MAX_OPERANDS; i++) {
        int own = node->operands[i] ? operand_split_axis(g, node, i, axis) : NONE;
        if (own == UNSPLITTABLE || (own != NONE && !divides(g, node_operand(g, node, i)->shape.axes[own], ranks)))
            return false;
    }
    return true;
}
