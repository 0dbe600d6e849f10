/* What becomes of the gathers of sliced params. The first pass moves them past the casts to FP8, so that codes travel.
 *
 *     %w = gather_slices(%s)                      %a = all_max(amax(%s))
 *     %q = quantize(%w, scale(amax(%w)))    =>    %q = gather_slices(quantize(%s, scale(%a)))
 *
 * The second gathers each weight again in backward, so that no whole one is saved. Neither changes a bit. */
#include "ir/build.h"
#include "passes/passes.h"

/* ---- Gathering codes */

/* The same work on the rank's own rows. */
typedef struct Own {
    Ref value;
    MeshAxes over;
} Own;

static bool casts_any_rows(const Node *node) {
    bool measures = node->op == OP_AMAX || node->op == OP_COLUMN_AMAX || node->op == OP_ROW_AMAX;
    return !node->attrs.groups && (measures || (has_trait(node, QUANTIZES) && dtype_is_fp8(node->dtype)));
}

/* By node: a reader for which forward needs the wide values anyway. */
static Ref *find_wide_readers(const Graph *g) {
    Ref *readers = NEW(g->scratch, Ref, g->nodes.count);
    for (Ref ref = 1; ref < g->nodes.count && node_at(g, ref)->stage <= STAGE_FORWARD; ref++) {
        const Node *node = node_at(g, ref);
        for (int i = casts_any_rows(node) ? 1 : 0; i < MAX_OPERANDS && node_does_work(node); i++)
            readers[graph_storage(g, node->operands[i])] = ref;
    }
    return readers;
}

static Ref on_own_rows(Graph *g, Node node, const Own *own) {
    for (int i = 0; i < MAX_OPERANDS; i++)
        node.operands[i] = own[node.operands[i]].value ? own[node.operands[i]].value : node.operands[i];
    if (node_has_blocks(&node) && !node.attrs.blocking.down)
        node.attrs.blocking.layout = SCALES_BY_ROW;
    return graph_add(g, node);
}

/* In place and not as a view, since a GEMM asks its very operands whether they have blocks. */
static void rewrite(Graph *g, Ref ref, Op op, Ref operand, Attrs attrs) {
    Node *node = node_at(g, ref);
    *node = (Node){op,         node->dtype,   {operand},  node->shape, attrs, .loc = node->loc,
                   node->rows, node->columns, node->stage};
}

/* The CPU's GEMMs take the scales of a weight only line by line. On a GPU, `legalize` lays them out. */
static void gather_scales(Graph *g, const PassContext *cx, Ref ref, Own own) {
    Node scales = *node_at(g, ref);
    Attrs attrs = {.over = own.over, .blocking = node_at(g, own.value)->attrs.blocking};
    if (cx->target->architecture || attrs.blocking.layout == scales.attrs.blocking.layout) {
        rewrite(g, ref, OP_GATHER_SLICES, own.value, attrs);
        return;
    }
    g->cursor.label = NULL;
    Ref gathered = graph_add(g, (Node){OP_GATHER_SLICES, scales.dtype, {own.value}, scales.shape, attrs});
    rewrite(g, ref, OP_LAY_SCALES, gathered, (Attrs){.blocking = scales.attrs.blocking});
}

/* Whether the node's rows follow from those of its first operand, which the rank has a slice of. */
static bool can_cast_slice(const Graph *g, const Node *node, const Own *own) {
    if (node->op == OP_QUANTIZE)
        return own[node->operands[1]].value || node_operand(g, node, 1)->rows == EXTENT_ONE;
    int64_t rows = extent_bound(g->sizes, node_at(g, own[node->operands[0]].value)->rows);
    return rows % max64(blocking_rows(node->attrs.blocking), 1) == 0;
}

/* A history takes the rank's own amax, since `synchronize` raises all of those at once. */
static void spare_all_max(const Graph *g, const PassContext *cx, Node *node) {
    int index = node->op == OP_PUSH_AMAX;
    const Node *raised = node_operand(g, node, index);
    bool is_spared = node->op == OP_ALL_MAX || (node->op == OP_PUSH_AMAX && !is_told_of_changes(cx, false));
    if (!is_spared || raised->op != OP_ALL_MAX || !(raised->attrs.over & AXES_DP))
        return;
    node->attrs.over |= node->op == OP_ALL_MAX ? raised->attrs.over : 0;
    node->operands[index] = raised->operands[0];
}

static Own cast_slice(Graph *g, PassContext *cx, Ref ref, const Own *own) {
    Node node = *node_at(g, ref);
    Own from = own[node.operands[0]];
    if (node_class(&node) == CLASS_VIEW)
        return node.columns == node_operand(g, &node, 0)->columns ? from : (Own){0};
    if (node.op != OP_SCALE && node.op != OP_RESULT && !casts_any_rows(&node))
        return (Own){0};
    if (has_trait(&node, QUANTIZES) && !can_cast_slice(g, &node, own)) {
        remark_missed(&cx->remarks, node.loc, "the weight is gathered before its cast: a slice would split its blocks");
        return (Own){0};
    }
    if (has_trait(&node, QUANTIZES))
        remark_applied(&cx->remarks, node.loc, "the weight is gathered in FP8");
    graph_cursor_at(g, ref);
    Own made = {on_own_rows(g, node, own), from.over};
    bool spans_rows = node_class(&node) == CLASS_COLUMN;
    if (node.op == OP_RESULT)
        gather_scales(g, cx, ref, made);
    else if (node.op != OP_SCALE)
        rewrite(g, ref, spans_rows ? OP_ALL_MAX : OP_GATHER_SLICES, made.value, (Attrs){.over = made.over});
    return spans_rows ? (Own){0} : made;
}

void pass_gather_codes(Graph *g, PassContext *cx) {
    int count = g->nodes.count;
    const Ref *wide_readers = find_wide_readers(g);
    Own *own = NEW(g->scratch, Own, count);
    for (Ref ref = 1; ref < count; ref++) {
        Node *node = node_at(g, ref);
        spare_all_max(g, cx, node);
        if (node->op == OP_GATHER_SLICES && wide_readers[ref])
            remark_missed(&cx->remarks, node->loc, "the weight is gathered in %s: %s reads it so",
                          dtype_names[node->dtype], node_label(node_at(g, wide_readers[ref])));
        else if (node->op == OP_GATHER_SLICES && node->columns == node_operand(g, node, 0)->columns)
            own[ref] = (Own){node->operands[0], node->attrs.over};
        else if (node->operands[0] < count && own[node->operands[0]].value)
            own[ref] = cast_slice(g, cx, ref, own);
    }
    graph_reorder(g, NULL);
}

/* ---- Gathering again */

/* By node: whether forward makes it row by row from slices, with nothing of the batch. Amaxes and scales are saved. */
static bool *find_repeatable(const Graph *g) {
    bool *is_repeatable = NEW(g->scratch, bool, g->nodes.count), *needs_batch = NEW(g->scratch, bool, g->nodes.count);
    for (Ref ref = 1; ref < g->nodes.count && node_at(g, ref)->stage <= STAGE_FORWARD; ref++) {
        const Node *node = node_at(g, ref);
        bool follows = false;
        needs_batch[ref] = node->op == OP_INPUT || !shape_is_constant(g->sizes, &node->shape);
        for (int i = 0; i < MAX_OPERANDS; i++) {
            needs_batch[ref] |= needs_batch[node->operands[i]];
            follows |= is_repeatable[node->operands[i]] || node_operand(g, node, i)->attrs.sliced;
        }
        bool is_light = node_class(node) < CLASS_CONTRACTION && node_class(node) != CLASS_COLUMN;
        is_repeatable[ref] = node->stage == STAGE_FORWARD &&
                             (node->op == OP_GATHER_SLICES || (follows && is_light && !needs_batch[ref]));
    }
    return is_repeatable;
}

void pass_gather_again(Graph *g, PassContext *cx) {
    (void)cx;
    int count = g->nodes.count;
    const bool *is_repeatable = find_repeatable(g);
    Ref *places = NEW(g->scratch, Ref, count), *copies = NEW(g->scratch, Ref, count);
    for (Ref ref = count - 1; ref > 0; ref--) {
        const Node *node = node_at(g, ref);
        Ref place = node->stage == STAGE_BACKWARD ? ref : places[ref];
        for (int i = 0; i < MAX_OPERANDS && place; i++) {
            Ref *earliest = &places[node->operands[i]];
            if (is_repeatable[node->operands[i]] && (!*earliest || place < *earliest))
                *earliest = place;
        }
    }
    for (Ref ref = 1; ref < count; ref++) {
        Node node = *node_at(g, ref);
        for (int i = 0; i < MAX_OPERANDS; i++)
            node.operands[i] = copies[node.operands[i]] ? copies[node.operands[i]] : node.operands[i];
        if (node.stage == STAGE_BACKWARD)
            *node_at(g, ref) = node;
        g->cursor = (Cursor){node.loc, node.label, STAGE_BACKWARD, places[ref]};
        copies[ref] = places[ref] ? graph_add(g, node) : 0;
    }
    graph_reorder(g, NULL);
}
