/* Dropout and the optimizer, as primitives. ir/reference/training.c says the same in plain C. */
#include <math.h>

#include "base/training.h"
#include "codegen/lowering.h"

LOWERING(hash) {
    Val key = OPERAND(0);
    return (Unrounded){body_map(b, TILE_HASH, key, OPERAND(1), 0)};
}

LOWERING(dropout) {
    Val x = OPERAND(DROPPED_X), keys = OPERAND(DROPPED_KEYS), rate = OPERAND(DROPPED_RATE);
    Val draw = apply(b, TILE_TO_FLOAT, body_map(b, TILE_HASH, keys, OPERAND(DROPPED_COLUMNS), 0));
    Val stays = compare(b, times(b, rate, HASH_RANGE), TILE_LESS_EQUAL, draw);
    Val gain = divide(b, body_constant(b, 1), one_minus(b, rate));
    return (Unrounded){mul(b, x, mul(b, stays, gain))};
}

/* One of the numbers of an operand that lies in memory. */
static Val column(Body *b, const Node *node, int operand, int index) {
    return column_of(b, OPERAND(operand), index);
}

static Val at_least(Body *b, Val x, double limit) {
    Val edge = body_constant(b, limit);
    return choose(b, x, TILE_LESS, edge, edge, x);
}

static Val at_most(Body *b, Val x, double limit) {
    Val edge = body_constant(b, limit);
    return choose(b, edge, TILE_LESS, x, edge, x);
}

static Val judge(Body *b, Val alarm, Val squares, Val loss, Val labels) {
    Val verdicts[VERDICT_EMPTY + 1];
    for (int verdict = 0; verdict < COUNT_OF(verdicts); verdict++)
        verdicts[verdict] = body_constant(b, verdict);
    Val if_finite = select_if(b, labels, verdicts[VERDICT_APPLIED], verdicts[VERDICT_EMPTY]);
    Val size = add(b, squares, times(b, loss, 0)); /* NaN unless the loss is finite */
    Val if_calm = choose(b, size, TILE_LESS, body_constant(b, INFINITY), if_finite, verdicts[VERDICT_NONFINITE]);
    return select_if(b, alarm, verdicts[VERDICT_OVERFLOW], if_calm);
}

static void adjust_loss_scale(Body *b, Val *next, Val scale, Val applies) {
    Val zero = body_constant(b, 0), verdict = next[PROGRESS_VERDICT];
    Val overflows = choose(b, verdict, TILE_LESS, body_constant(b, VERDICT_EMPTY), verdict, zero);
    Val calm = add(b, next[PROGRESS_CALM_STEPS], applies);
    Val grows = compare(b, body_constant(b, CALM_STEPS_TO_GROW), TILE_LESS_EQUAL, calm);
    Val halved = at_least(b, times(b, scale, 0.5), 1), doubled = at_most(b, times(b, scale, 2), LARGEST_LOSS_SCALE);
    next[PROGRESS_CALM_STEPS] = select_if(b, add(b, overflows, grows), zero, calm);
    next[PROGRESS_LOSS_SCALE] = select_if(b, overflows, halved, select_if(b, grows, doubled, scale));
}

LOWERING(progress) {
    Val next[PROGRESS_COLUMNS];
    for (int i = 0; i < PROGRESS_COLUMNS; i++)
        next[i] = column(b, node, JUDGED_PROGRESS, i);
    bool is_scaled = node->attrs.scale != 1;
    Val scale = body_constant(b, node->attrs.scale), squares = OPERAND(JUDGED_SQUARES);
    scale = is_scaled ? select_if(b, next[PROGRESS_LOSS_SCALE], next[PROGRESS_LOSS_SCALE], scale) : scale;
    next[PROGRESS_LABELS] = column(b, node, JUDGED_TOTALS, TOTAL_LABELS);
    Val loss = column(b, node, JUDGED_TOTALS, TOTAL_LOSS);
    next[PROGRESS_VERDICT] = judge(b, OPERAND(JUDGED_ALARM), squares, loss, next[PROGRESS_LABELS]);
    Val applies = compare(b, next[PROGRESS_VERDICT], TILE_LESS_EQUAL, body_constant(b, VERDICT_APPLIED));
    next[PROGRESS_APPLIED] = add(b, next[PROGRESS_APPLIED], applies);
    next[PROGRESS_SKIPPED] = add(b, next[PROGRESS_SKIPPED], one_minus(b, applies));
    for (int i = 0; i < 2; i++) {
        Val *correction = &next[PROGRESS_CORRECTION1 + i];
        Val uptake = mul(b, applies, column(b, node, JUDGED_SETTINGS, SETTING_UPTAKE1 + i));
        *correction = add(b, *correction, mul(b, uptake, one_minus(b, *correction)));
    }
    next[PROGRESS_LOSS_SCALE] = scale;
    if (is_scaled)
        adjust_loss_scale(b, next, scale, applies);

    Val labels = at_least(b, next[PROGRESS_LABELS], 1), summed = mul(b, scale, labels);
    Val unscale = divide(b, body_constant(b, node->attrs.value), summed);
    Val norm = mul(b, apply(b, TILE_SQRT, squares), unscale);
    next[PROGRESS_NORM] = norm;
    Val most = column(b, node, JUDGED_SETTINGS, SETTING_MOST_NORM);
    next[PROGRESS_LOSS] = divide(b, loss, labels);
    next[PROGRESS_FACTOR] = choose(b, most, TILE_LESS, norm, mul(b, unscale, divide(b, most, norm)), unscale);
    return (Unrounded){concat_all(b, next, PROGRESS_COLUMNS)};
}

LOWERING(moment) {
    enum { PROGRESS = 2, SETTINGS };
    Val old = OPERAND(0), gradient = OPERAND(1);
    Val mean = mul(b, gradient, column(b, node, PROGRESS, PROGRESS_FACTOR));
    Val change = sub(b, node->attrs.power == 1 ? mean : mul(b, mean, mean), old);
    Val next = add(b, old, mul(b, change, column(b, node, SETTINGS, SETTING_UPTAKE1 + node->attrs.power - 1)));
    return (Unrounded){select_if(b, column(b, node, PROGRESS, PROGRESS_VERDICT), old, next)};
}

LOWERING(round_moment) {
    Val next = OPERAND(0), stored = OPERAND(1), step = column(b, node, 2, PROGRESS_APPLIED);
    Val key = body_map(b, TILE_HASH, step, body_constant(b, 0), 0);
    return (Unrounded){body_map(b, TILE_DRAW_BF16, next, body_map(b, TILE_HASH, key, stored, 0), 0)};
}

LOWERING(adamw) {
    enum { PROGRESS = 3, SETTINGS };
    Val old = OPERAND(0), first = OPERAND(1), second = OPERAND(2), rate = column(b, node, SETTINGS, SETTING_RATE);
    Val stride = divide(b, rate, column(b, node, PROGRESS, PROGRESS_CORRECTION1));
    Val one = body_constant(b, 1), correction = divide(b, one, column(b, node, PROGRESS, PROGRESS_CORRECTION2));
    Val root = apply(b, TILE_SQRT, mul(b, second, correction));
    Val size = add(b, root, column(b, node, SETTINGS, SETTING_EPSILON));
    Val change = divide(b, mul(b, first, stride), size);
    if (node->shape.rank > 1)
        change = add(b, change, mul(b, old, mul(b, rate, column(b, node, SETTINGS, SETTING_DECAY))));
    Val next = sub(b, old, change);
    return (Unrounded){select_if(b, column(b, node, PROGRESS, PROGRESS_VERDICT), old, next)};
}

LOWERING(commit) {
    Val old = OPERAND(0), next = OPERAND(1);
    return (Unrounded){select_if(b, column(b, node, 2, PROGRESS_VERDICT), old, next)};
}
