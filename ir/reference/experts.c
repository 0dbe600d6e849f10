/* Reference loops for the ops that route tokens to experts. */
#include "ir/reference/ops.h"

Rows reference_group(const Eval *e, int64_t rows, int64_t group) {
    const double *offsets = e->reference->values[node_offsets(e->node)];
    int64_t size = rows / max64(e->attrs->groups, 1);
    return offsets ? (Rows){(int64_t)offsets[group], (int64_t)offsets[group + 1]}
                   : (Rows){group * size, (group + 1) * size};
}

void ref_offsets(Eval *e) {
    Matrix counts = e->in[0];
    bool valid = true;
    FOR_COLUMNS(counts, g) {
        valid &= counts.data[g] >= 0;
        e->out.data[g + 1] = e->out.data[g] + counts.data[g];
    }
    double spare = (double)reference_size(e->reference, e->attrs->size) - e->out.data[counts.columns];
    if (!valid || spare < 0 || (spare > 0 && !e->attrs->used_rows))
        e->fault = "counts must not be negative, and must sum to the rows";
}

void ref_spread(Eval *e) {
    FOR_GROUPS(e, g) {
        Rows rows = reference_group(e, e->out.rows, g);
        for (int64_t r = rows.first; r < rows.end; r++)
            FOR_COLUMNS(e->out, c)
                *at(e->out, r, c) = *at(e->in[0], g, c);
    }
}

static double sort_key(double x) {
    return isnan(x) ? INFINITY : x;
}

void ref_top_k(Eval *e) {
    Matrix x = e->in[0];
    FOR_ELEMENTS(x, r, c) {
        int64_t ahead = 0;
        FOR_COLUMNS(x, other) {
            double own = sort_key(*at(x, r, c)), theirs = sort_key(*at(x, r, other));
            ahead += theirs > own || (theirs == own && other < c);
        }
        if (ahead < e->out.columns)
            *at(e->out, r, ahead) = (double)c;
    }
}

static int64_t index_at(Matrix indices, int64_t row, int64_t column) {
    return (int64_t)*at(indices, row, column);
}

void ref_take(Eval *e) {
    FOR_ELEMENTS(e->out, r, c)
        *at(e->out, r, c) = *at(e->in[0], r, index_at(e->in[1], r, c));
}

void ref_take_grad(Eval *e) {
    FOR_ELEMENTS(e->in[0], r, c)
        *at(e->out, r, index_at(e->in[1], r, c)) += *at(e->in[0], r, c);
}

void ref_sort(Eval *e) {
    int64_t count = e->out.rows * e->out.columns, groups = reference_size(e->reference, e->attrs->size), place = 0;
    double *sources = e->further[SORT_SOURCES - 1] = reference_matrix(e, count, 1).data;
    double *counts = e->further[SORT_COUNTS - 1] = reference_matrix(e, 1, groups).data;
    int64_t first = reference_size(e->reference, e->attrs->start);
    for (int64_t i = 0; i < count; i++)
        e->out.data[i] = NO_ROW;
    for (int64_t g = 0; g < groups; g++)
        for (int64_t i = 0; i < count; i++)
            if (e->in[0].data[i] == (double)(first + g)) {
                counts[g]++;
                sources[place] = (double)i;
                e->out.data[i] = (double)place++;
            }
    if (place < count && !e->attrs->over)
        e->fault = "an expert is out of range";
}

static double weight_at(const Eval *e, int64_t token, int64_t choice) {
    return e->in[ROUTED_WEIGHTS].data ? *at(e->in[ROUTED_WEIGHTS], token, choice) : 1;
}

#define FOR_PLACED(places, token, choice) \
    FOR_ELEMENTS(places, token, choice)   \
        if (index_at(places, token, choice) != NO_ROW)

void ref_dispatch(Eval *e) {
    Matrix places = e->in[ROUTED_PLACES];
    FOR_PLACED(places, token, choice)
    FOR_COLUMNS(e->out, c)
        *at(e->out, index_at(places, token, choice), c) = *at(e->in[ROUTED_X], token, c) * weight_at(e, token, choice);
}

void ref_combine(Eval *e) {
    Matrix places = e->in[ROUTED_PLACES];
    FOR_PLACED(places, token, choice)
    FOR_COLUMNS(e->out, c)
        *at(e->out, token, c) += *at(e->in[ROUTED_X], index_at(places, token, choice), c) * weight_at(e, token, choice);
}

void ref_combine_grad(Eval *e) {
    FOR_PLACED(e->in[1], token, choice)
    FOR_COLUMNS(e->in[0], c)
        *at(e->out, token, choice) += *at(e->in[0], index_at(e->in[1], token, choice), c) * *at(e->in[2], token, c);
}
