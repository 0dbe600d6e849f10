/* The ops that route tokens to experts, as primitives. A token has few experts, so the loops over them are unrolled. */
#include <float.h>
#include <math.h>

#include "codegen/lowering.h"

#define FOR_CHOICES(width) \
    for (int64_t choice = 0, choices = extent_bound(b->g->sizes, width); choice < choices; choice++)

/* In these two, the first operand may be none yet. */
static Val append(Body *b, Val row, Val x) {
    return row ? concat(b, row, x) : x;
}

static Val add_to(Body *b, Val sum, Val x) {
    return sum ? add(b, sum, x) : x;
}

/* A row of an operand that lies in memory, or zeros for NO_ROW. */
static Val gather_any(Body *b, const Node *node, int index, Val row) {
    Primitive load = gather_primitive(b, node, index, node_operand(b->g, node, index)->columns, row, EXTENT_ONE);
    load.value = true;
    return body_emit(b, load);
}

/* The row of the first operand that a token has for that choice. A rank's own sort leaves some without. */
static Val gather_chosen(Body *b, const Node *node, Val places, int64_t choice) {
    Val place = column_of(b, places, choice);
    return node_operand(b->g, node, ROUTED_PLACES)->attrs.over
               ? gather_any(b, node, ROUTED_X, place)
               : gather(b, node, ROUTED_X, node_operand(b->g, node, ROUTED_X)->columns, place, EXTENT_ONE);
}

LOWERING(offsets) {
    return (Unrounded){body_emit(b, (Primitive){.op = TILE_OFFSETS,
                                                .width = node->columns,
                                                .buffer = buffer_of(b->buffers, node->operands[0]),
                                                .count = node->attrs.size,
                                                .value = node->attrs.used_rows != EXTENT_ZERO,
                                                .line = node->loc.linked_line})};
}

LOWERING(spread) {
    return (Unrounded){body_load_by_group(b, buffer_of(b->buffers, node->operands[0]), node->columns)};
}

/* A NaN goes first, so that it reaches the weights. One that is taken goes last, even after one that was -inf. What is
 * left follows from the latest choice alone, so a GPU, which computes it again in each pass, needs no earlier one. */
LOWERING(top_k) {
    Val shares = OPERAND(0), above = body_constant(b, INFINITY), lowest = body_constant(b, -FLT_MAX), chosen = 0;
    Val taken = body_constant(b, -INFINITY);
    Extent width = width_of(b, shares);
    Val falling = apply(b, TILE_NEG, body_emit(b, (Primitive){.op = TILE_COLUMNS, .width = width, .shared = true}));
    shares = choose(b, shares, TILE_LESS, above, shares, above);
    shares = choose(b, shares, TILE_LESS, lowest, lowest, shares);
    Val left = shares;
    FOR_CHOICES(node->columns) {
        Val top = reduce(b, TILE_ROW_MAX, left, 0);
        Val place = reduce(b, TILE_ROW_MAX, choose(b, left, TILE_LESS, top, taken, falling), 0);
        chosen = append(b, chosen, apply(b, TILE_TO_INT, apply(b, TILE_NEG, place)));
        if (choice + 1 == choices)
            break;
        Val if_level = choose(b, falling, TILE_LESS, place, shares, taken);
        left = choose(b, shares, TILE_LESS, top, shares, choose(b, top, TILE_LESS, shares, taken, if_level));
    }
    return (Unrounded){chosen};
}

LOWERING(take) {
    Val x = OPERAND(0), columns = OPERAND(1), taken = 0;
    FOR_CHOICES(node->columns) {
        Val column = column_of(b, columns, choice);
        taken =
            append(b, taken, body_emit(b, (Primitive){.op = TILE_PICK, .operands = {x, column}, .width = EXTENT_ONE}));
    }
    return (Unrounded){taken};
}

LOWERING(take_grad) {
    Val dy = OPERAND(0), columns = OPERAND(1), dx = body_constant(b, 0);
    FOR_CHOICES(width_of(b, dy)) {
        Val is_chosen = one_hot(b, column_of(b, columns, choice), node->columns);
        dx = select_if(b, is_chosen, column_of(b, dy, choice), dx);
    }
    return (Unrounded){dx};
}

LOWERING(dispatch) {
    Val source = OPERAND(ROUTED_SOURCES);
    Val x = gather(b, node, ROUTED_X, node->columns, source, node_at(b->g, node->operands[ROUTED_PLACES])->columns);
    if (!node->operands[ROUTED_WEIGHTS])
        return (Unrounded){x};
    return (Unrounded){mul(b, x, gather(b, node, ROUTED_WEIGHTS, EXTENT_ONE, source, EXTENT_ONE))};
}

LOWERING(combine) {
    Val places = OPERAND(ROUTED_PLACES), weights = node->operands[ROUTED_WEIGHTS] ? OPERAND(ROUTED_WEIGHTS) : 0, y = 0;
    FOR_CHOICES(width_of(b, places)) {
        Val row = gather_chosen(b, node, places, choice);
        y = add_to(b, y, weights ? mul(b, row, column_of(b, weights, choice)) : row);
    }
    return (Unrounded){y};
}

LOWERING(combine_grad) {
    Val places = OPERAND(1), dy = OPERAND(2), slopes = 0;
    FOR_CHOICES(node->columns) {
        Val row = gather_chosen(b, node, places, choice);
        slopes = append(b, slopes, reduce(b, TILE_ROW_SUM, dy, row));
    }
    return (Unrounded){slopes};
}

/* ---- Between ranks. Rows are counted in FP32, which is exact up to MOST_SLOT_ROWS. */

static Val own_row(Body *b, const Node *node) {
    return apply(b, TILE_TO_FLOAT,
                 body_emit(b, (Primitive){.op = TILE_POSITIONS, .width = EXTENT_ONE, .count = node->rows}));
}

static Val row_if(Body *b, Val condition, Val row) {
    return apply(b, TILE_TO_INT, select_if(b, condition, row, body_constant(b, NO_ROW)));
}

LOWERING(slot_experts) {
    Val token = add(b, own_row(b, node), size_of(b, node->attrs.start));
    Val exists = compare(b, token, TILE_LESS, size_of(b, node_operand(b->g, node, 0)->rows));
    return (Unrounded){row_if(b, exists, apply(b, TILE_TO_FLOAT, gather_any(b, node, 0, row_if(b, exists, token))))};
}

/* A rank's term counts at the first of the token's choices that lies on it. */
LOWERING(sum_slots) {
    Val experts = OPERAND(1), size = size_of(b, node->attrs.size), zero = body_constant(b, 0), y = 0;
    Val row = sub(b, own_row(b, node), size_of(b, node->attrs.start));
    Val is_in_slot = choose(b, row, TILE_LESS, zero, zero, compare(b, row, TILE_LESS, size));
    Indices ranks = {0};
    FOR_CHOICES(width_of(b, experts)) {
        Val expert = plus(b, apply(b, TILE_TO_FLOAT, column_of(b, experts, choice)), 0.5);
        Val rank = apply(b, TILE_TO_FLOAT, apply(b, TILE_TO_INT, divide(b, expert, size_of(b, node->attrs.inner))));
        Val counts = is_in_slot;
        for (int i = 0; i < ranks.count; i++)
            counts = choose(b, rank, TILE_EQUAL, ranks.items[i], zero, counts);
        PUSH(b->g->scratch, ranks, rank);
        y = add_to(b, y, gather_any(b, node, 0, row_if(b, counts, add(b, mul(b, rank, size), row))));
    }
    return (Unrounded){y};
}
