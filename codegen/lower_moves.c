/* The ops that give whole rows other places, as loads. */
#include "codegen/lowering.h"

Val load_strided(Body *b, int32_t buffer, Extent width, Extent start, const StridedAxis *axes, int count) {
    Sizes *sizes = b->g->sizes;
    Extent listed[MOST_STRIDED_AXES * SIZES_OF_AXIS] = {EXTENT_ONE, EXTENT_ONE}, *last = NULL;
    for (int i = count - 1; i >= 0; i--) {
        if (axes[i].length == EXTENT_ONE)
            continue;
        if (last && axes[i].stride == extent_mul(sizes, last[AXIS_LENGTH], last[AXIS_STRIDE])) {
            last[AXIS_LENGTH] = extent_mul(sizes, last[AXIS_LENGTH], axes[i].length);
        } else {
            last = last ? last + SIZES_OF_AXIS : listed;
            last[AXIS_LENGTH] = axes[i].length;
            last[AXIS_STRIDE] = axes[i].stride;
        }
    }
    Primitive load = {.op = TILE_LOAD, .width = width, .buffer = buffer, .pitch = width, .start = start};
    if (last && (last > listed || last[AXIS_STRIDE] != EXTENT_ONE)) {
        load.op = TILE_LOAD_STRIDED;
        load.sizes = sizes_intern_segments(sizes, (Indices){listed, (int)(last - listed) + SIZES_OF_AXIS});
    }
    return body_emit(b, load);
}

static Shape operand_shape(const Body *b, const Node *node) {
    return shape_with_rank(&node_operand(b->g, node, 0)->shape, node->shape.rank);
}

static Extent rows_within(const Body *b, const Shape *shape, int axis) {
    return shape_product(b->g->sizes, shape, axis + 1, shape->rank - 1);
}

/* Each axis of the node goes along the operand's axis that `order` names, or without one its own. */
static Unrounded load_operand(Body *b, const Node *node, const Permutation *order, Extent first_row) {
    Shape from = operand_shape(b, node);
    StridedAxis axes[MAX_RANK] = {0};
    for (int axis = 0; axis < from.rank - 1; axis++) {
        int theirs = order ? order->from[axis] : axis;
        axes[axis] = (StridedAxis){node->shape.axes[axis],
                                   from.axes[theirs] == EXTENT_ONE ? EXTENT_ZERO : rows_within(b, &from, theirs)};
    }
    return (Unrounded){load_strided(b, buffer_of(b->buffers, node->operands[0]), node->columns,
                                    extent_mul(b->g->sizes, first_row, node->columns), axes, from.rank - 1)};
}

LOWERING(repeat_rows) {
    return load_operand(b, node, NULL, EXTENT_ZERO);
}

LOWERING(permute_rows) {
    Permutation order = permutation_of_digits(node->attrs.order);
    return load_operand(b, node, &order, EXTENT_ZERO);
}

/* Listing these sizes makes a run refuse dims for which the part would not lie within the whole. */
static void require_within(Body *b, const Attrs *attrs, Extent part, Extent whole) {
    if (attrs->index)
        return;
    builder_extent(b->buffers->plan, attrs->start);
    builder_extent(b->buffers->plan, part);
    builder_extent(b->buffers->plan, extent_sub(b->g->sizes, whole, extent_add(b->g->sizes, attrs->start, part)));
}

LOWERING(slice_rows) {
    const Attrs *attrs = &node->attrs;
    Shape from = operand_shape(b, node);
    require_within(b, attrs, attrs->size, from.axes[attrs->axis]);
    return load_operand(b, node, NULL, extent_mul(b->g->sizes, attrs->start, rows_within(b, &from, attrs->axis)));
}

LOWERING(place_rows) {
    Sizes *sizes = b->g->sizes;
    const Attrs *attrs = &node->attrs;
    Extent part = operand_shape(b, node).axes[attrs->axis], inner = rows_within(b, &node->shape, attrs->axis);
    require_within(b, attrs, part, attrs->size);
    Extent listed[PLACED_SIZES] = {[PLACED_PERIOD] = extent_mul(sizes, attrs->size, inner),
                                   [PLACED_FIRST] = extent_mul(sizes, attrs->start, inner),
                                   [PLACED_ROWS] = extent_mul(sizes, part, inner)};
    return (Unrounded){
        body_emit(b, (Primitive){.op = TILE_LOAD_PLACED,
                                 .operands = {node->operands[1] ? OPERAND(1) : 0},
                                 .width = node->columns,
                                 .buffer = buffer_of(b->buffers, node->operands[0]),
                                 .pitch = node->columns,
                                 .sizes = sizes_intern_segments(sizes, (Indices){listed, PLACED_SIZES})})};
}
