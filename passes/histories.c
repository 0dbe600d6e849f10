/* Records amaxes in their histories, and keeps a bad batch out of those, where one huge amax would round all else to
 * zero for as long as it stays.
 *
 * With an optimizer, each history has a copy as of the last update. Micro-batches record as ever, and then:
 *
 *     optimize:  %c = commit(%copy, %history, %progress)      the history, or the copy if the step is skipped
 *                assign(%copy, %c)
 *                assign(%history, settled(%c))
 *
 * Without one the caller skips steps, unseen. So a step in which any cast has met an infinity or a NaN records nothing:
 *
 *     backward:  %all = amax(%a1 + %a2 + ...)
 *     update:    push_amax(%history, %a1, %all)
 *
 * That is an amax so that the ranks raise it with the others, and agree. */
#include "passes/histories.h"

#include "base/training.h"
#include "ir/build.h"
#include "passes/expert_weights.h"

/* ---- Recording */

Ref record_amax(Graph *g, Ref history, Ref amax) {
    Cursor outer = g->cursor;
    g->cursor = (Cursor){outer.loc, "record_amax", STAGE_UPDATE};
    Ref pushed = graph_add(g, (Node){OP_PUSH_AMAX, DTYPE_F32, {history, amax}});
    graph_add(g, (Node){OP_ASSIGN, DTYPE_F32, {history, pushed}});
    g->cursor = outer;
    return pushed;
}

static Ref tensor_measured(const Graph *g, Ref amax) {
    return graph_storage(g, node_at(g, graph_storage(g, amax))->operands[0]);
}

void note_expert_amax(Graph *g, ExpertRecords *records, Ref history, Ref amax) {
    int32_t *index = map_slot(g->scratch, &records->by_history, &history, sizeof history);
    if (*index == NONE) {
        *index = records->list.count;
        PUSH(g->scratch, records->list, (ExpertRecord){history});
    }
    Indices *amaxes = &records->list.items[*index].amaxes;
    for (int i = 0; i < amaxes->count; i++)
        if (tensor_measured(g, amaxes->items[i]) == tensor_measured(g, amax))
            return;
    PUSH(g->scratch, *amaxes, amax);
}

/* The result is an amax, so that the ranks raise it with the others. */
void record_expert_amaxes(Graph *g, const ExpertRecords *records) {
    for (const ExpertRecord *record = records->list.items; record < records->list.items + records->list.count;
         record++) {
        const Node *last = node_at(g, record->amaxes.items[record->amaxes.count - 1]);
        g->cursor = (Cursor){last->loc, "record_amax", last->stage};
        Ref *columns = NEW(g->scratch, Ref, record->amaxes.count);
        for (int i = 0; i < record->amaxes.count; i++)
            columns[i] = build_among_experts(g, record->amaxes.items[i]);
        Ref chunks = build_concat(g, columns, record->amaxes.count, DTYPE_F32);
        Extent experts = node_at(g, chunks)->rows;
        Ref all = graph_add(
            g, (Node){OP_AMAX, DTYPE_F32, {chunks}, .attrs.groups = (int32_t)extent_bound(g->sizes, experts)});
        record_amax(g, record->history, build_reshape(g, all, shape_2d(experts, EXTENT_ONE)));
    }
}

/* ---- Protecting */

static void undo_if_skipped(Graph *g, Ref record, Ref progress) {
    Ref history = node_at(g, record)->operands[0];
    g->cursor = (Cursor){node_at(g, record)->loc, "commit_amax", STAGE_OPTIMIZE};
    const Node *state = node_at(g, history);
    Ref copy = graph_add(g, (Node){OP_OPTIMIZER_STATE, DTYPE_F32, .shape = state->shape, .attrs.role = ROLE_SETTING,
                                   .name = arena_format(g->arena, "%s" COMMITTED_ENDING, state->name)});
    Ref committed = graph_add(g, (Node){OP_COMMIT, DTYPE_F32, {copy, record, progress}});
    graph_add(g, (Node){OP_ASSIGN, DTYPE_F32, {copy, committed}});
    graph_add(g, (Node){OP_ASSIGN, DTYPE_F32, {history, build_unary(g, OP_SETTLED, DTYPE_F32, committed)}});
}

static Node *push_of(const Graph *g, Ref record) {
    return node_at(g, node_at(g, record)->operands[1]);
}

/* A tree, whose equal nodes share their code on a GPU. NVRTC is slow on one sum over a deep model. */
static Ref sum_all(Graph *g, const Ref *terms, int count) {
    enum { FAN_IN = 32 };
    int span = 1;
    while (span * FAN_IN < count)
        span *= FAN_IN;
    Ref total = 0;
    for (int first = 0; first < count; first += span) {
        Ref term = terms[first];
        if (span > 1)
            term = build_unary(g, OP_SETTLED, DTYPE_F32, sum_all(g, terms + first, (int)min64(span, count - first)));
        total = total ? build_binary(g, OP_ADD, DTYPE_F32, total, term) : term;
    }
    return total;
}

static void record_only_if_finite(Graph *g, Indices records) {
    g->cursor = (Cursor){.label = "check_amaxes", STAGE_BACKWARD};
    Indices amaxes = {0};
    Map measured = {0}; /* linears that read one tensor would add the same term */
    for (int i = 0; i < records.count; i++) {
        Ref amax = push_of(g, records.items[i])->operands[1];
        Ref tensor = tensor_measured(g, amax);
        int32_t *term = map_slot(g->scratch, &measured, &tensor, sizeof tensor);
        if (*term != NONE)
            continue;
        *term = amaxes.count;
        Extent groups = node_at(g, amax)->rows;
        if (groups != EXTENT_ONE)
            amax = build_unary(g, OP_ROW_AMAX, DTYPE_F32, build_reshape(g, amax, (Shape){1, {groups}}));
        PUSH(g->scratch, amaxes, amax);
    }
    Ref all = build_unary(g, OP_AMAX, DTYPE_F32, sum_all(g, amaxes.items, amaxes.count));
    for (int i = 0; i < records.count; i++)
        push_of(g, records.items[i])->operands[2] = all;
}

void protect_histories(Graph *g, const PassContext *cx) {
    Indices records = {0};
    Ref progress = 0; /* only the first variant has it */
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        if (node->op == OP_ASSIGN && node_at(g, node->operands[1])->op == OP_PUSH_AMAX)
            PUSH(g->scratch, records, ref);
        progress = node->op == OP_PROGRESS ? ref : progress;
    }
    if (records.count && !cx->options.optimizer)
        record_only_if_finite(g, records);
    for (int i = 0; i < records.count && progress; i++)
        undo_if_skipped(g, records.items[i], progress);
}
