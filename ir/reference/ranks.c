/* Reference loops for the ops between ranks. Every rank has its operands by the time that any runs the op. */
#include "ir/reference/ops.h"

static int group_size(const Eval *e) {
    return graph_ranks(e->reference->graph, e->attrs->over);
}

static int own_index(const Eval *e) {
    return mesh_index(e->reference->graph->sizes->mesh, e->attrs->over, e->rank);
}

/* The first operand, as the rank with that index in the group has it. */
static Matrix operand_at(const Eval *e, int index) {
    int rank = mesh_member(e->reference->graph->sizes->mesh, e->attrs->over, e->rank, index);
    return reference_value(e->reference - e->rank + rank, e->node->operands[0]);
}

/* Which of all tokens is that row of the shard with that index. */
static int64_t token_of(const Eval *e, int index, int64_t row) {
    const TokenSharding *sharding = sizes_find_sharding(e->reference->graph->sizes, e->node->rows);
    int64_t rows = reference_size(e->reference, sharding->chunk_shard);
    return (row / rows * group_size(e) + index) * rows + row % rows;
}

/* The same for the columns, of which a shard has an even part of each segment. */
static int64_t column_of(const Eval *e, int index, int64_t column) {
    const int32_t *segment = sizes_segments(e->reference->graph->sizes, e->attrs->segments).items;
    int64_t ranks = group_size(e), start = 0;
    for (; column >= *segment / ranks; start += *segment++)
        column -= *segment / ranks;
    return start + index * (*segment / ranks) + column;
}

void ref_take_rows(Eval *e) {
    FOR_ELEMENTS(e->out, r, c)
        *at(e->out, r, c) = *at(e->in[0], token_of(e, own_index(e), r), c);
}

void ref_take_columns(Eval *e) {
    FOR_ELEMENTS(e->out, r, c)
        *at(e->out, r, c) = *at(e->in[0], r, column_of(e, own_index(e), c));
}

void ref_gather_columns(Eval *e) {
    for (int index = 0; index < group_size(e); index++) {
        Matrix shard = operand_at(e, index);
        FOR_ELEMENTS(shard, r, c)
            *at(e->out, r, column_of(e, index, c)) = *at(shard, r, c);
    }
}

void ref_stack_ranks(Eval *e) {
    int64_t stride = e->out.rows / group_size(e);
    for (int index = 0; index < group_size(e); index++) {
        Matrix shard = operand_at(e, index);
        FOR_ELEMENTS(shard, r, c)
            *at(e->out, index * stride + r, c) = *at(shard, r, c);
    }
}

void ref_join_columns(Eval *e) {
    Matrix stack = e->in[0];
    int64_t stride = stack.rows / group_size(e);
    for (int index = 0; index < group_size(e); index++)
        FOR_ROWS(e->out, r)
            FOR_COLUMNS(stack, c)
                *at(e->out, r, column_of(e, index, c)) = *at(stack, index * stride + r, c);
}

void ref_all_gather(Eval *e) {
    for (int index = 0; index < group_size(e); index++) {
        Matrix shard = operand_at(e, index);
        FOR_ELEMENTS(shard, r, c)
            *at(e->out, token_of(e, index, r), c) = *at(shard, r, c);
    }
}

void ref_reduce_scatter(Eval *e) {
    for (int index = 0; index < group_size(e); index++) {
        Matrix terms = operand_at(e, index);
        FOR_ELEMENTS(e->out, r, c)
            *at(e->out, r, c) += *at(terms, token_of(e, own_index(e), r), c);
    }
}

void ref_gather_slices(Eval *e) {
    int64_t each = e->in[0].rows * e->in[0].columns;
    for (int64_t i = 0; i < e->out.rows * e->out.columns; i++)
        e->out.data[i] = operand_at(e, (int)(i / each)).data[i % each];
}

void ref_scatter_slices(Eval *e) {
    int64_t each = e->out.rows * e->out.columns;
    for (int index = 0; index < group_size(e); index++) {
        const double *terms = operand_at(e, index).data + own_index(e) * each;
        for (int64_t i = 0; i < each; i++)
            e->out.data[i] += terms[i];
    }
}

void ref_all_reduce(Eval *e) {
    for (int index = 0; index < group_size(e); index++) {
        Matrix terms = operand_at(e, index);
        FOR_ELEMENTS(e->out, r, c)
            *at(e->out, r, c) += *at(terms, r, c);
    }
}

void ref_all_max(Eval *e) {
    for (int index = 0; index < group_size(e); index++) {
        Matrix amaxes = operand_at(e, index);
        FOR_ELEMENTS(e->out, r, c)
            *at(e->out, r, c) = raised_amax(*at(e->out, r, c), *at(amaxes, r, c));
    }
}

/* ---- Tokens on their way to the ranks that have their experts */

static int64_t slot_rows(const Eval *e) {
    return reference_size(e->reference, e->attrs->size);
}

static int64_t first_token(const Eval *e) {
    return reference_size(e->reference, e->attrs->start);
}

/* Whether the rank with that index has an expert in that row. */
static bool visits(const Eval *e, Matrix experts, int64_t row, int index) {
    double held = (double)reference_size(e->reference, e->attrs->inner);
    bool found = false;
    FOR_COLUMNS(experts, choice)
        found |= floor(*at(experts, row, choice) / held) == index;
    return found;
}

void ref_slot_experts(Eval *e) {
    FOR_ELEMENTS(e->out, r, c)
        *at(e->out, r, c) = first_token(e) + r < e->in[0].rows ? *at(e->in[0], first_token(e) + r, c) : NO_ROW;
}

void ref_send_tokens(Eval *e) {
    const Node *x = node_operand(e->reference->graph, e->node, SENT_X);
    int64_t step = x->op == OP_RESULT ? max64(x->attrs.blocking.block.depth, 1) : 1;
    FOR_ROWS(e->out, r)
        if (visits(e, e->in[SENT_ROUTES], r, own_index(e)))
            FOR_COLUMNS(e->out, c)
                *at(e->out, r, c) =
                    *at(operand_at(e, (int)(r / slot_rows(e))), first_token(e) + r % slot_rows(e), c * step);
}

/* What the rank with that index has for a row of this rank's slot. */
static double returned(const Eval *e, int index, int64_t row, int64_t column) {
    row += own_index(e) * slot_rows(e);
    return visits(e, e->in[SENT_ROUTES], row, index) ? *at(operand_at(e, index), row, column) : 0;
}

void ref_return_slots(Eval *e) {
    FOR_ELEMENTS(e->out, r, c)
        *at(e->out, r, c) = returned(e, (int)(r / slot_rows(e)), r % slot_rows(e), c);
}

static Rows tokens_of_slot(const Eval *e) {
    return (Rows){first_token(e), min64(first_token(e) + slot_rows(e), e->out.rows)};
}

void ref_return_tokens(Eval *e) {
    Rows tokens = tokens_of_slot(e);
    for (int64_t token = tokens.first; token < tokens.end; token++)
        for (int index = 0; index < group_size(e); index++)
            FOR_COLUMNS(e->out, c)
                *at(e->out, token, c) += returned(e, index, token - tokens.first, c);
}

void ref_sum_slots(Eval *e) {
    Rows tokens = tokens_of_slot(e);
    for (int64_t token = tokens.first; token < tokens.end; token++)
        for (int index = 0; index < group_size(e); index++)
            if (visits(e, e->in[1], token, index))
                FOR_COLUMNS(e->out, c)
                    *at(e->out, token, c) += *at(e->in[0], index * slot_rows(e) + token - tokens.first, c);
}

/* Bad data on any rank end the run, so whichever gets this far has met none. */
void ref_any_fault(Eval *e) {
    *e->out.data = 0;
}
