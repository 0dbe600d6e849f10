/* The ops that compute within a row, as primitives. */
#include <float.h>
#include <math.h>

#include "base/health.h"
#include "codegen/lowering.h"

static Val integer_literal(Body *b, const Node *node) {
    return body_emit(b, (Primitive){.op = TILE_INTEGER,
                                    .value = node->attrs.value,
                                    .width = EXTENT_ONE,
                                    .shared = true,
                                    .count = node->attrs.size});
}

LOWERING(constant) {
    return (Unrounded){node->dtype == DTYPE_I32 ? integer_literal(b, node) : body_constant(b, node->attrs.value)};
}

LOWERING(size) {
    return (Unrounded){node->dtype == DTYPE_I32 ? integer_literal(b, node) : size_of(b, node->attrs.size)};
}

LOWERING(copy) {
    return body_unrounded_operand(b, node, 0);
}

LOWERING(assign) {
    return (Unrounded){OPERAND(1)};
}

LOWERING(cast) {
    bool from_integer = node_at(b->g, node->operands[0])->dtype == DTYPE_I32, to_integer = node->dtype == DTYPE_I32;
    Val x = OPERAND(0);
    if (from_integer == to_integer)
        return (Unrounded){x};
    return (Unrounded){apply(b, to_integer ? TILE_TO_INT : TILE_TO_FLOAT, x)};
}

LOWERING(broadcast) {
    return (Unrounded){body_emit(b, (Primitive){.op = TILE_COPY, .operands = {OPERAND(0)}, .width = node->columns})};
}

/* `then` where amax is neither zero, infinite nor NaN. */
static Val if_usable(Body *b, Val amax, Val then, Val otherwise) {
    Val if_finite = choose(b, amax, TILE_LESS, body_constant(b, INFINITY), then, otherwise);
    return choose(b, body_constant(b, 0), TILE_LESS, amax, if_finite, otherwise);
}

LOWERING(scale) {
    Val amax = OPERAND(0), ratio = divide(b, body_constant(b, node->attrs.value), amax);
    Val most = body_constant(b, FLT_MAX);
    Val clamped = choose(b, ratio, TILE_LESS, most, ratio, most);
    return (Unrounded){if_usable(b, amax, clamped, body_constant(b, 1))};
}

LOWERING(quantize) {
    Val x = OPERAND(0);
    return (Unrounded){x, OPERAND(1)};
}

LOWERING(push_amax) {
    Val history = OPERAND(0), amax = OPERAND(1);
    if (node->operands[2])
        amax = add(b, amax, times(b, OPERAND(2), 0)); /* NaN unless that is finite */
    Val kept = slice(b, history, EXTENT_ZERO, extent_sub(b->g->sizes, node->columns, EXTENT_ONE));
    return (Unrounded){if_usable(b, amax, concat(b, amax, kept), history)};
}

LOWERING(tally) {
    Val next[HEALTH_COLUMNS] = {[HEALTH_AMAX] = OPERAND(1)};
    next[HEALTH_SCALE] = OPERAND(2);
    for (int i = HEALTH_PEAK; i < HEALTH_COLUMNS; i++)
        next[i] = column_of(b, OPERAND(0), i);
    Val is_finite = compare(b, next[HEALTH_AMAX], TILE_LESS, body_constant(b, INFINITY));
    Val finite = select_if(b, is_finite, next[HEALTH_AMAX], body_constant(b, 0));
    Val reach = mul(b, finite, next[HEALTH_SCALE]);
    next[HEALTH_PEAK] = choose(b, next[HEALTH_PEAK], TILE_LESS, finite, finite, next[HEALTH_PEAK]);
    next[HEALTH_STEPS] = plus(b, next[HEALTH_STEPS], 1);
    next[HEALTH_SATURATED] =
        add(b, next[HEALTH_SATURATED], compare(b, body_constant(b, node->attrs.value), TILE_LESS, reach));
    next[HEALTH_NONFINITE] = add(b, next[HEALTH_NONFINITE], one_minus(b, is_finite));
    return (Unrounded){concat_all(b, next, HEALTH_COLUMNS)};
}

/* A norm works on each head, where a row has several. A number for each is then as wide as there are heads. */
static bool has_heads(const Node *norm) {
    return norm->attrs.inner && norm->attrs.inner != norm->columns;
}

/* Of x, or of x * factor. */
static Val mean_of_heads(Body *b, const Node *norm, Val x, Val factor) {
    if (!has_heads(norm))
        return row_mean(b, x, factor);
    Extent size = norm->attrs.inner, heads = extent_div(b->g->sizes, norm->columns, size);
    Val sums = body_emit(b, (Primitive){.op = TILE_HEAD_SUM, .operands = {x, factor}, .width = heads, .inner = size});
    return divide(b, sums, size_of(b, size));
}

/* To the norm's width: by TILE_REPEAT_COLUMNS from a number for each head, or by TILE_REPEAT_ROW from one head. */
static Val over_heads(Body *b, const Node *norm, TileOp repeat, Val x) {
    if (!has_heads(norm))
        return x;
    bool is_shared = b->primitives.items[x].shared;
    return body_emit(
        b, (Primitive){
               .op = repeat, .operands = {x}, .width = norm->columns, .shared = is_shared, .inner = norm->attrs.inner});
}

static Val spread_mean(Body *b, const Node *norm, Val x, Val factor) {
    return over_heads(b, norm, TILE_REPEAT_COLUMNS, mean_of_heads(b, norm, x, factor));
}

typedef struct Normalized {
    Val value, inverse_deviation;
} Normalized;

static Normalized normalize(Body *b, const Node *node, Op norm, Val x) {
    Val centred = norm == OP_LAYERNORM ? sub(b, x, spread_mean(b, node, x, 0)) : x;
    Val deviation = apply(b, TILE_SQRT, plus(b, mean_of_heads(b, node, centred, centred), node->attrs.eps));
    Val one_if_finite =
        plus(b, sub(b, deviation, deviation), 1); /* else NaN: 1 / inf would hide it in a row of zeros */
    Val inverse = over_heads(b, node, TILE_REPEAT_COLUMNS, divide(b, one_if_finite, deviation));
    return (Normalized){mul(b, centred, inverse), inverse};
}

static Val gain_of(Body *b, const Node *node, int index) {
    Val gain = node->attrs.zero_centered ? plus(b, OPERAND(index), 1) : OPERAND(index);
    return over_heads(b, node, TILE_REPEAT_ROW, gain);
}

LOWERING(norm) {
    Val x = normalize(b, node, node->op, OPERAND(0)).value, y = mul(b, x, gain_of(b, node, 1));
    return (Unrounded){node->operands[2] ? add(b, y, over_heads(b, node, TILE_REPEAT_ROW, OPERAND(2))) : y};
}

LOWERING(norm_grad) {
    Normalized x = normalize(b, node, node->attrs.of, OPERAND(1));
    Val gain = gain_of(b, node, 2), scaled = mul(b, OPERAND(0), gain);
    Val across = sub(b, scaled, mul(b, x.value, spread_mean(b, node, scaled, x.value)));
    if (node->attrs.of == OP_LAYERNORM)
        across = sub(b, across, spread_mean(b, node, scaled, 0));
    return (Unrounded){mul(b, across, x.inverse_deviation)};
}

LOWERING(norm_gain_terms) {
    Val x = normalize(b, node, node->attrs.of, OPERAND(1)).value;
    return (Unrounded){mul(b, OPERAND(0), x)};
}

static Val shifted(Body *b, Val x) {
    return sub(b, x, reduce(b, TILE_ROW_MAX, x, 0));
}

static Val softmax(Body *b, Val x) {
    Val weights = apply(b, TILE_EXP, shifted(b, x));
    return divide(b, weights, reduce(b, TILE_ROW_SUM, weights, 0));
}

LOWERING(softmax) {
    return (Unrounded){softmax(b, OPERAND(0))};
}

static Val log_of_total(Body *b, Val logits) {
    return apply(b, TILE_LOG, reduce(b, TILE_ROW_SUM, apply(b, TILE_EXP, logits), 0));
}

LOWERING(log_softmax) {
    Val logits = shifted(b, OPERAND(0));
    return (Unrounded){sub(b, logits, log_of_total(b, logits))};
}

LOWERING(softmax_grad) {
    Val y = softmax(b, OPERAND(1)), dy = OPERAND(0);
    return (Unrounded){mul(b, y, sub(b, dy, reduce(b, TILE_ROW_SUM, dy, y)))};
}

/* Any other negative label is a fault, which TILE_PICK reports. */
static Val if_counted(Body *b, Val labels, Val then) {
    Val zero = body_constant(b, 0);
    return choose(b, zero, TILE_LESS_EQUAL, apply(b, TILE_TO_FLOAT, labels), then, zero);
}

LOWERING(counted) {
    Val labels = OPERAND(0);
    return (Unrounded){if_counted(b, labels, body_constant(b, 1))};
}

LOWERING(check_labels) {
    Primitive pick = {.op = TILE_PICK, .operands = {body_constant(b, 1), OPERAND(0)}, .width = EXTENT_ONE};
    pick.count = node->attrs.size;
    pick.line = node->loc.linked_line;
    return (Unrounded){body_emit(b, pick)};
}

LOWERING(cross_entropy) {
    Val logits = shifted(b, OPERAND(0)), labels = OPERAND(1);
    Val picked = body_emit(
        b,
        (Primitive){.op = TILE_PICK, .operands = {logits, labels}, .width = EXTENT_ONE, .line = node->loc.linked_line});
    Val total = log_of_total(b, logits);
    return (Unrounded){if_counted(b, labels, sub(b, total, picked))};
}

LOWERING(cross_entropy_grad) {
    Val probabilities = softmax(b, OPERAND(0)), labels = OPERAND(1);
    Val target = one_hot(b, labels, node->columns);
    Val error = sub(b, probabilities, target);
    return (Unrounded){if_counted(b, labels, mul(b, error, OPERAND(2)))};
}

LOWERING(slice) {
    return (Unrounded){slice(b, OPERAND(0), node->attrs.start, node->columns)};
}

LOWERING(deinterleave) {
    TileOp op = node->attrs.inverse ? TILE_INTERLEAVE : TILE_DEINTERLEAVE;
    return (Unrounded){body_emit(b, (Primitive){.op = op, .operands = {OPERAND(0)}, .width = node->columns})};
}

LOWERING(concat) {
    Val left = OPERAND(0);
    return (Unrounded){concat(b, left, OPERAND(1))};
}

LOWERING(embedding) {
    return (Unrounded){gather(b, node, 1, node->columns, OPERAND(0), EXTENT_ONE)};
}

LOWERING(positions) {
    return (Unrounded){body_emit(b, (Primitive){.op = TILE_POSITIONS, .width = EXTENT_ONE, .count = node->attrs.size})};
}

LOWERING(rope_table) {
    Val positions = OPERAND(0), factors = node->operands[1] ? OPERAND(1) : 0;
    Primitive table = {
        .op = TILE_ROPE_TABLE, .operands = {positions, factors}, .width = node->columns, .value = node->attrs.theta};
    return (Unrounded){body_emit(b, table)};
}

LOWERING(rope) {
    Val x = OPERAND(0), table = OPERAND(1);
    Primitive rotation = {.op = TILE_ROTATE,
                          .operands = {x, table},
                          .width = node->columns,
                          .value = node->attrs.inverse ? -1 : 1,
                          .start = node->attrs.start,
                          .count = node->attrs.size,
                          .inner = node->attrs.inner};
    return (Unrounded){body_emit(b, rotation)};
}

LOWERING(row_sum) {
    return (Unrounded){reduce(b, TILE_ROW_SUM, OPERAND(0), 0)};
}

/* The primitive passes over a NaN, which the amax does not. */
LOWERING(row_max) {
    Val x = OPERAND(0), top = reduce(b, TILE_ROW_MAX, x, 0), amax = reduce(b, TILE_ROW_AMAX, x, 0);
    return (Unrounded){choose(b, amax, TILE_EQUAL, amax, top, amax)};
}

LOWERING(row_amax) {
    return (Unrounded){reduce(b, TILE_ROW_AMAX, OPERAND(0), 0)};
}

static Val regroup_columns(Body *b, TileOp op, Val x, const Node *node) {
    return body_emit(b, (Primitive){.op = op, .operands = {x}, .width = node->columns, .inner = node->attrs.inner});
}

/* One head is the whole row, and a value of one column has primitives of its own. */
LOWERING(head_amax) {
    Val x = OPERAND(0);
    return (Unrounded){node->columns == EXTENT_ONE ? reduce(b, TILE_ROW_AMAX, x, 0)
                                                   : regroup_columns(b, TILE_HEAD_AMAX, x, node)};
}

LOWERING(repeat_columns) {
    Val x = OPERAND(0);
    return width_of(b, x) == EXTENT_ONE ? lower_broadcast(b, ref, node)
                                        : (Unrounded){regroup_columns(b, TILE_REPEAT_COLUMNS, x, node)};
}

LOWERING(few_rows_amax) {
    return (Unrounded){reduce(b, TILE_FEW_ROWS_AMAX, OPERAND(0), 0)};
}

#define lower_memory NULL
#define lower_kernel_of_its_own NULL

Lowering *const lowerings[OP_COUNT] = {
#define OP(id, spelling, class, required, most, whole, shape, reference, gradient, lowering, ...) \
    [OP_##id] = lower_##lowering,
#include "ir/ops.def"
};
