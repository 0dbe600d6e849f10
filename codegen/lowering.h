/* What the lowerings are written in. An op lowers the same way wherever it stands, so fusion changes no bit. */
#ifndef FUSE8_CODEGEN_LOWERING_H
#define FUSE8_CODEGEN_LOWERING_H

#include "codegen/body.h"

static inline Val apply(Body *b, TileOp op, Val x) {
    return body_map(b, op, x, 0, 0);
}

static inline Val add(Body *b, Val x, Val y) {
    return body_map(b, TILE_ADD, x, y, 0);
}

static inline Val sub(Body *b, Val x, Val y) {
    return body_map(b, TILE_SUB, x, y, 0);
}

static inline Val mul(Body *b, Val x, Val y) {
    return body_map(b, TILE_MUL, x, y, 0);
}

static inline Val divide(Body *b, Val x, Val y) {
    return body_map(b, TILE_DIV, x, y, 0);
}

static inline Val times(Body *b, Val x, double factor) {
    return mul(b, x, body_constant(b, factor));
}

static inline Val plus(Body *b, Val x, double term) {
    return add(b, x, body_constant(b, term));
}

static inline Val one_minus(Body *b, Val x) {
    return sub(b, body_constant(b, 1), x);
}

/* 1 or 0. */
static inline Val compare(Body *b, Val x, TileOp comparison, Val y) {
    return body_map(b, comparison, x, y, 0);
}

static inline Val select_if(Body *b, Val condition, Val then, Val otherwise) {
    return body_map(b, TILE_SELECT, condition, then, otherwise);
}

/* x `comparison` y ? then : otherwise */
static inline Val choose(Body *b, Val x, TileOp comparison, Val y, Val then, Val otherwise) {
    return select_if(b, compare(b, x, comparison, y), then, otherwise);
}

static inline Extent width_of(const Body *b, Val x) {
    return b->primitives.items[x].width;
}

static inline Val reduce(Body *b, TileOp op, Val x, Val factor) {
    return body_emit(b, (Primitive){.op = op, .operands = {x, factor}, .width = EXTENT_ONE});
}

static inline Val size_of(Body *b, Extent size) {
    return body_emit(b, (Primitive){.op = TILE_SIZE, .width = EXTENT_ONE, .shared = true, .count = size});
}

/* Of x, or of x * factor. */
static inline Val row_mean(Body *b, Val x, Val factor) {
    return divide(b, reduce(b, TILE_ROW_SUM, x, factor), size_of(b, width_of(b, x)));
}

static inline Val slice(Body *b, Val x, Extent start, Extent width) {
    Sizes *sizes = b->g->sizes;
    Primitive from = b->primitives.items[x];
    /* Listing what lies to the right makes a run refuse dims for which the slice would pass the end. */
    builder_extent(b->buffers->plan, extent_sub(sizes, from.width, extent_add(sizes, start, width)));
    builder_extent(b->buffers->plan, start);
    if (width == from.width)
        return x;
    if (from.op == TILE_CONCAT) {
        Extent split = width_of(b, from.operands[0]), past = extent_sub(sizes, start, split);
        Extent short_of = extent_sub(sizes, split, extent_add(sizes, start, width));
        if (extent_is_constant(sizes, short_of) && extent_bound(sizes, short_of) >= 0)
            return slice(b, from.operands[0], start, width);
        if (extent_is_constant(sizes, past) && extent_bound(sizes, past) >= 0)
            return slice(b, from.operands[1], past, width);
    }
    if (from.op != TILE_LOAD)
        return body_emit(b, (Primitive){.op = TILE_SLICE, .operands = {x}, .width = width, .start = start});
    from.start = extent_add(sizes, from.start, start);
    from.width = width;
    return body_emit(b, from);
}

static inline Val column_of(Body *b, Val x, int64_t column) {
    return slice(b, x, extent_of(b->g->sizes, column), EXTENT_ONE);
}

static inline Val one_hot(Body *b, Val column, Extent width) {
    return body_emit(b, (Primitive){.op = TILE_ONE_HOT, .operands = {column}, .width = width});
}

static inline Val concat(Body *b, Val x, Val y) {
    Extent width = extent_add(b->g->sizes, width_of(b, x), width_of(b, y));
    return body_emit(b, (Primitive){.op = TILE_CONCAT, .operands = {x, y}, .width = width});
}

static inline Val concat_all(Body *b, const Val *parts, int count) {
    if (count == 1)
        return *parts;
    Val left = concat_all(b, parts, count / 2);
    return concat(b, left, concat_all(b, parts + count / 2, count - count / 2));
}

#define LOWERING(name) Unrounded lower_##name(Body *b, UNUSED Ref ref, const Node *node)
#define OPERAND(index) body_operand(b, node, index)

/* Row `id` / `divisor` of an operand that lies whole in memory, seen as rows of `width`. */
static inline Primitive gather_primitive(Body *b, const Node *node, int index, Extent width, Val id, Extent divisor) {
    const Node *table = node_at(b->g, node->operands[index]);
    Extent rows = width == table->columns ? table->rows : extent_mul(b->g->sizes, table->rows, table->columns);
    return (Primitive){.op = TILE_GATHER,
                       .operands = {id},
                       .width = width,
                       .buffer = buffer_of(b->buffers, node->operands[index]),
                       .pitch = width,
                       .count = rows,
                       .inner = divisor,
                       .line = node->loc.linked_line};
}

static inline Val gather(Body *b, const Node *node, int index, Extent width, Val id, Extent divisor) {
    return body_emit(b, gather_primitive(b, node, index, width, id, divisor));
}

/* An axis of a body's rows, and how many rows of a buffer lie between its neighbours. */
typedef struct StridedAxis {
    Extent length, stride;
} StridedAxis;

/* lower_moves.c. Rows of `width` from element `start` of the buffer on. The axes start with the outermost, whose length
 * does not matter. */
Val load_strided(Body *b, int32_t buffer, Extent width, Extent start, const StridedAxis *axes, int count);

#define OP(id, spelling, class, required, most, whole, shape, reference, gradient, lowering, ...) \
    Lowering lower_##lowering;
#include "ir/ops.def"

#endif
