/* Reference loops for reductions, and for the ops that compute from whole rows. */
#include <math.h>

#include "ir/reference/ops.h"

static double sum(double total, double x) {
    return total + x;
}

static double larger(double top, double x) {
    return isnan(x) || x > top ? x : top;
}

static void reduce_rows(Eval *e, double (*fold)(double, double)) {
    FOR_ELEMENTS(e->in[0], r, c)
        e->out.data[r] = fold(e->out.data[r], *at(e->in[0], r, c));
}

/* To a number for each group and column, or with one column to a number for each group. */
static void reduce_groups(Eval *e, double (*fold)(double, double), int64_t columns) {
    FOR_GROUPS(e, g) {
        Rows rows = reference_group(e, e->in[0].rows, g);
        for (int64_t r = rows.first; r < rows.end; r++)
            FOR_COLUMNS(e->in[0], c) {
                double *result = &e->out.data[g * columns + c % columns];
                *result = fold(*result, *at(e->in[0], r, c));
            }
    }
}

void ref_row_sum(Eval *e) {
    reduce_rows(e, sum);
}

void ref_row_amax(Eval *e) {
    reduce_rows(e, raised_amax);
}

void ref_row_max(Eval *e) {
    FOR_ROWS(e->out, r)
        e->out.data[r] = -INFINITY;
    reduce_rows(e, larger);
}

void ref_column_sum(Eval *e) {
    reduce_groups(e, sum, e->in[0].columns);
}

void ref_column_amax(Eval *e) {
    reduce_groups(e, raised_amax, e->in[0].columns);
}

void ref_amax(Eval *e) {
    reduce_groups(e, raised_amax, 1);
}

void ref_few_rows_amax(Eval *e) {
    FOR_ROWS(e->out, row)
        FOR_ELEMENTS(e->in[0], r, c)
            e->out.data[row] = raised_amax(e->out.data[row], *at(e->in[0], r, c));
}

typedef struct Moments {
    double mean, inverse_deviation;
} Moments;

static Moments moments_of(const Eval *e, Op norm, Matrix x, int64_t r) {
    double mean = 0, variance = 0;
    if (norm == OP_LAYERNORM)
        FOR_COLUMNS(x, c)
            mean += *at(x, r, c) / (double)x.columns;
    FOR_COLUMNS(x, c)
        variance += pow(*at(x, r, c) - mean, 2) / (double)x.columns;
    return (Moments){mean, 1 / sqrt(variance + e->attrs->eps)};
}

static double normalized(Moments moments, double x) {
    return (x - moments.mean) * moments.inverse_deviation;
}

void ref_norm(Eval *e) {
    Matrix out = normed_rows(e, e->out), x = normed_rows(e, e->in[0]), gain = e->in[1], bias = e->in[2];
    FOR_ROWS(x, r) {
        Moments moments = moments_of(e, e->node->op, x, r);
        FOR_COLUMNS(x, c)
            *at(out, r, c) = normalized(moments, *at(x, r, c)) * (gain.data[c] + e->attrs->zero_centered) +
                             (bias.data ? bias.data[c] : 0);
    }
}

void ref_norm_grad(Eval *e) {
    Matrix out = normed_rows(e, e->out), dy = normed_rows(e, e->in[0]), x = normed_rows(e, e->in[1]), gain = e->in[2];
    FOR_ROWS(x, r) {
        Moments moments = moments_of(e, e->attrs->of, x, r);
        double mean = 0, along = 0;
        FOR_COLUMNS(x, c) {
            double scaled = *at(dy, r, c) * (gain.data[c] + e->attrs->zero_centered);
            *at(out, r, c) = scaled;
            mean += e->attrs->of == OP_LAYERNORM ? scaled / (double)x.columns : 0;
            along += scaled * normalized(moments, *at(x, r, c)) / (double)x.columns;
        }
        FOR_COLUMNS(x, c)
            *at(out, r, c) =
                (*at(out, r, c) - mean - along * normalized(moments, *at(x, r, c))) * moments.inverse_deviation;
    }
}

void ref_norm_gain_terms(Eval *e) {
    Matrix out = normed_rows(e, e->out), dy = normed_rows(e, e->in[0]), x = normed_rows(e, e->in[1]);
    FOR_ROWS(out, r) {
        Moments moments = moments_of(e, e->attrs->of, x, r);
        FOR_COLUMNS(out, c)
            *at(out, r, c) = *at(dy, r, c) * normalized(moments, *at(x, r, c));
    }
}

static double log_sum_exp(Matrix x, int64_t r) {
    double top = -INFINITY, sum = 0;
    FOR_COLUMNS(x, c)
        top = fmax(top, *at(x, r, c));
    FOR_COLUMNS(x, c)
        sum += exp(*at(x, r, c) - top);
    return top + log(sum);
}

void ref_softmax(Eval *e) {
    FOR_ROWS(e->out, r) {
        double total = log_sum_exp(e->in[0], r);
        FOR_COLUMNS(e->out, c)
            *at(e->out, r, c) = exp(*at(e->in[0], r, c) - total);
    }
}

void ref_log_softmax(Eval *e) {
    FOR_ROWS(e->out, r) {
        double total = log_sum_exp(e->in[0], r);
        FOR_COLUMNS(e->out, c)
            *at(e->out, r, c) = *at(e->in[0], r, c) - total;
    }
}

void ref_softmax_grad(Eval *e) {
    Matrix dy = e->in[0], x = e->in[1];
    FOR_ROWS(x, r) {
        double total = log_sum_exp(x, r), along = 0;
        FOR_COLUMNS(x, c)
            along += *at(dy, r, c) * exp(*at(x, r, c) - total);
        FOR_COLUMNS(x, c)
            *at(e->out, r, c) = exp(*at(x, r, c) - total) * (*at(dy, r, c) - along);
    }
}

void ref_counted(Eval *e) {
    FOR_ROWS(e->out, r)
        e->out.data[r] = e->in[0].data[r] != IGNORED_LABEL;
}

/* NONE for a row that does not count. */
static int64_t checked_label(Eval *e, int64_t label, int64_t classes) {
    if (label >= 0 && label < classes)
        return label;
    if (label != IGNORED_LABEL)
        e->fault = "a label is out of range";
    return NONE;
}

static int64_t label_of(Eval *e, int64_t r) {
    return checked_label(e, (int64_t)e->in[1].data[r], e->in[0].columns);
}

void ref_check_labels(Eval *e) {
    FOR_ROWS(e->out, r)
        e->out.data[r] =
            checked_label(e, (int64_t)e->in[0].data[r], reference_size(e->reference, e->attrs->size)) != NONE;
}

void ref_cross_entropy(Eval *e) {
    FOR_ROWS(e->out, r) {
        int64_t label = label_of(e, r);
        if (label != NONE)
            e->out.data[r] = log_sum_exp(e->in[0], r) - *at(e->in[0], r, label);
    }
}

void ref_cross_entropy_grad(Eval *e) {
    FOR_ROWS(e->out, r) {
        int64_t label = label_of(e, r);
        double total = log_sum_exp(e->in[0], r);
        if (label != NONE)
            FOR_COLUMNS(e->out, c)
                *at(e->out, r, c) = e->in[2].data[r] * (exp(*at(e->in[0], r, c) - total) - (c == label));
    }
}

void ref_deinterleave(Eval *e) {
    FOR_ELEMENTS(e->out, r, c) {
        int64_t apart = c / 2 + c % 2 * (e->out.columns / 2);
        *at(e->out, r, e->attrs->inverse ? c : apart) = *at(e->in[0], r, e->attrs->inverse ? apart : c);
    }
}

void ref_rope_table(Eval *e) {
    int64_t half = e->out.columns / 2;
    FOR_ROWS(e->out, r)
        for (int64_t i = 0; i < half; i++) {
            double angle = e->in[0].data[r] * pow(e->attrs->theta, -(double)i / (double)half);
            angle *= e->node->operands[1] ? e->in[1].data[i] : 1;
            *at(e->out, r, i) = cos(angle);
            *at(e->out, r, half + i) = sin(angle);
        }
}

void ref_rope(Eval *e) {
    Matrix x = e->in[0], table = e->in[1];
    int64_t head = reference_size(e->reference, e->attrs->inner), start = reference_size(e->reference, e->attrs->start);
    int64_t half = table.columns / 2, apart = reference_size(e->reference, e->attrs->size);
    FOR_ELEMENTS(x, r, c) {
        int64_t place = c % head - start, pair = apart == 1 ? place / 2 : place % half;
        if (place < 0 || place >= table.columns) {
            *at(e->out, r, c) = *at(x, r, c);
            continue;
        }
        double partner = place / apart % 2 ? *at(x, r, c - apart) : -*at(x, r, c + apart);
        double cosine = *at(table, r, pair), sine = *at(table, r, half + pair) * (e->attrs->inverse ? -1 : 1);
        *at(e->out, r, c) = *at(x, r, c) * cosine + partner * sine;
    }
}
