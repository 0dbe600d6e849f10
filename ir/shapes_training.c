/* The shape rules of dropout and of the optimizer. */
#include "base/training.h"
#include "ir/shape_rules.h"

bool shape_hash(const Check *c) {
    const Node *key = c->in[0], *index = c->in[1];
    REQUIRE(key->dtype == DTYPE_I32 && index->dtype == DTYPE_I32 &&
                shape_broadcast(&key->shape, &index->shape, &c->node->shape),
            "cannot hash %s with %s", TYPE(key), TYPE(index));
    return keep_dtype(c) && need_simple_broadcast(c, key) && need_simple_broadcast(c, index);
}

bool shape_dropout(const Check *c) {
    const Node *x = c->in[DROPPED_X], *keys = c->in[DROPPED_KEYS], *columns = c->in[DROPPED_COLUMNS];
    REQUIRE(keys->rows == x->rows && columns->dtype == DTYPE_I32 && columns->rows == EXTENT_ONE &&
                columns->columns == x->columns && node_is_single(c->in[DROPPED_RATE]),
            "needs a key for each row of %s, a number for each column, and one rate", TYPE(x));
    return need_float(c, x) && need_index_per_row(c, keys) && take_shape(c, x->shape);
}

static bool need_numbers(const Check *c, const Node *x, int count) {
    REQUIRE(x->dtype == DTYPE_F32 && x->rows == EXTENT_ONE && x->columns == extent_of(c->sizes, count),
            "needs %d numbers in f32, but got %s", count, TYPE(x));
    return true;
}

bool shape_progress(const Check *c) {
    static const int counts[] = {[JUDGED_PROGRESS] = PROGRESS_COLUMNS,
                                 [JUDGED_SETTINGS] = SETTING_COLUMNS,
                                 [JUDGED_TOTALS] = TOTAL_COLUMNS,
                                 [JUDGED_SQUARES] = 1,
                                 [JUDGED_ALARM] = 1};
    for (int i = 0; i < COUNT_OF(counts); i++)
        if (!need_numbers(c, c->in[i], counts[i]))
            return false;
    return shape_alike(c);
}

/* The progress and the settings come last, and the tensors before them are alike. */
bool shape_optimizer(const Check *c) {
    int progress = op_info[c->node->op].max_operands - 2;
    for (int i = 1; i < progress; i++)
        if (!need_same_shape(c, c->in[0], c->in[i]))
            return false;
    return need_floats(c) && need_numbers(c, c->in[progress], PROGRESS_COLUMNS) &&
           need_numbers(c, c->in[progress + 1], SETTING_COLUMNS) && take_shape(c, c->in[0]->shape);
}

static bool need_twins_and_progress(const Check *c) {
    return need_floats(c) && need_same_shape(c, c->in[0], c->in[1]) && need_numbers(c, c->in[2], PROGRESS_COLUMNS);
}

bool shape_commit(const Check *c) {
    return need_twins_and_progress(c) && shape_alike(c);
}

bool shape_round_moment(const Check *c) {
    REQUIRE(c->node->dtype == DTYPE_BF16, "gives bf16");
    return need_twins_and_progress(c) && take_shape(c, c->in[0]->shape);
}
