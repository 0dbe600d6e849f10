/* Makes one GEMM of the linears that read one input, such as q, k and v. No weight is copied, and each keeps its
 * scales.
 *
 *     %q = matmul(%x8, %wq, _, %dx, %dq)          %d = concat(broadcast(%dq), broadcast(%dk))
 *     %k = matmul(%x8, %wk, _, %dx, %dk)    =>    %y = matmul(%x8, %wq, _, %dx, %d, _, %wk)
 *                                                 %q = slice(%y)
 *                                                 %k = slice(%y) start=...
 *
 * The slices fuse with their readers. It runs after the last cse, which shows what is one input. No bit changes, unless
 * a library sums the wider product in another order, or the readers apply the scales: the sums are then rounded before
 * they are scaled, and again after. Sums in FP32 would avoid that, but their traffic costs more than merging gains.
 *
 * Backward is not merged. Wgrad's results are separate tensors, which would take a further pass to scale and part.
 * Dgrad sums along the axis on which the gradients' scales differ, so only with blocks or without FP8 could
 * it merge. */
#include "passes/merge.h"

#include "ir/build.h"
#include "ir/shapes.h"

typedef struct Merger {
    Graph *g;
    PassContext *cx;
    Indices *readers; /* of each node, through any views */
    Ref first_new;    /* from which on the nodes have no such list */
} Merger;

/* What siblings have in common. Has no padding, since it is hashed as bytes. */
typedef struct MergeKey {
    Attrs attrs;
    Blocking blocking;
    Ref input, input_scale, input_global;
    int32_t stage, dtype, input_type, weight_type, scale_type, global_type, bias_type;
} MergeKey;

static int32_t type_of(const Node *operand) {
    return operand->op ? (int32_t)operand->dtype : NONE;
}

/* Each block of a GEMM for few rows casts the input for itself, so static scales need not be the same. */
static bool can_keep_own_cast(const Graph *g, Ref ref) {
    const Node *input = node_operand(g, node_at(g, ref), MATMUL_A), *scale = node_at(g, input->operands[1]);
    return node_at(g, ref)->attrs.few_rows && input->op == OP_QUANTIZE && input->stage != STAGE_PREPARE &&
           scale->stage == STAGE_PREPARE && node_is_single(scale);
}

static MergeKey merge_key_of(const Graph *g, Ref ref) {
    const Node *node = node_at(g, ref), *input = node_operand(g, node, MATMUL_A);
    const Node *scale = node_operand(g, node, MATMUL_B_SCALE);
    bool has_own_cast = can_keep_own_cast(g, ref);
    Attrs attrs = node->attrs;
    attrs.value = 0; /* a static amax, which the cast has taken over */
    return (MergeKey){.attrs = attrs,
                      .blocking = scale->attrs.blocking,
                      .input = has_own_cast ? input->operands[0] : node->operands[MATMUL_A],
                      .input_scale = has_own_cast ? 0 : node->operands[MATMUL_A_SCALE],
                      .input_global = node->operands[MATMUL_A_GLOBAL],
                      .stage = node->stage,
                      .dtype = node->dtype,
                      .input_type = input->dtype,
                      .weight_type = type_of(node_operand(g, node, MATMUL_B)),
                      .scale_type = type_of(scale),
                      .global_type = type_of(node_operand(g, node, MATMUL_B_GLOBAL)),
                      .bias_type = type_of(node_operand(g, node, MATMUL_BIAS))};
}

/* ---- Whether to merge */

/* Whether the plan makes the value for this GEMM alone, and so can put it right behind its sibling's. */
static bool can_be_placed(const Merger *m, Ref ref, int operand, Stage stage) {
    Ref source = graph_storage(m->g, node_at(m->g, ref)->operands[operand]);
    const Node *maker = node_at(m->g, source);
    int gemms = 0;
    for (int i = 0; source < m->first_new && i < m->readers[source].count; i++)
        gemms += node_at(m->g, m->readers[source].items[i])->op == OP_MATMUL;
    return node_does_work(maker) && node_class(maker) < CLASS_CONTRACTION && maker->stage == stage && gemms == 1 &&
           maker->columns == node_operand(m->g, node_at(m->g, ref), operand)->columns;
}

static const Node *weight_of(const Graph *g, Ref ref) {
    return operand_storage(g, node_at(g, ref), MATMUL_B);
}

/* cuBLASLt takes one matrix and one table of scales. The runtime puts params side by side, and the plan all else. */
static const char *why_not_in_library(const Merger *m, Ref ref, Ref first) {
    const Graph *g = m->g;
    bool are_params = node_is_param(weight_of(g, first)) && node_is_param(weight_of(g, ref));
    bool has_blocks = node_has_blocks(node_operand(g, node_at(g, ref), MATMUL_B_SCALE));
    Stage stage = are_params ? node_operand(g, node_at(g, first), MATMUL_B_SCALE)->stage : weight_of(g, first)->stage;
    if (m->cx->few_rows && (!are_params || has_blocks))
        return "an earlier variant of the plan has placed the weights";
    if (node_at(g, ref)->operands[MATMUL_B_GLOBAL])
        return "cuBLASLt takes one global scale for the whole weight";
    if (readers_apply_scales(g, ref) && node_at(g, ref)->dtype == DTYPE_F16)
        return "cuBLASLt takes one scale for the whole weight, and unscaled sums would overflow f16";
    if (node_at(g, ref)->attrs.b_layout != LAYOUT_K_INNER || !(are_params || can_be_placed(m, ref, MATMUL_B, stage)) ||
        (has_blocks && !can_be_placed(m, ref, MATMUL_B_SCALE, stage)))
        return "cuBLASLt would need a copy of the weights, side by side";
    return NULL;
}

static const char *why_not_mergeable(const Merger *m, Ref ref, Ref first) {
    const Graph *g = m->g;
    const Node *node = node_at(g, ref);
    bool in_library = node->choice.best == BY_CUBLASLT;
    /* No tile, and no block of scales, may span two weights. */
    int unit = in_library || node->choice.best == BY_TILED ? LARGE_BLOCK : PANEL_WIDTH;
    int64_t columns = extent_bound(g->sizes, node->columns);
    if (!shape_is_constant(g->sizes, &node_operand(g, node_at(g, ref), MATMUL_B)->shape))
        return "a weight's shape depends on a dim";
    if (!columns || columns % unit)
        return arena_format(g->arena, "a width is no multiple of %d", unit);
    return in_library ? why_not_in_library(m, ref, first) : NULL;
}

/* Lists what the operands of `ref` need that stands after `first`. False if that is more than work on rows. */
static bool list_latecomers(const Graph *g, Ref ref, Ref first, Indices *late) {
    enum { MOST_LATECOMERS = 256 };
    for (int i = 0; i < MAX_OPERANDS; i++) {
        Ref operand = node_at(g, ref)->operands[i];
        const Node *node = node_at(g, operand);
        if (operand < first || node->stage != node_at(g, first)->stage || (node->before && node->before <= first))
            continue;
        PUSH(g->scratch, *late, operand);
        bool is_light = node_class(node) < CLASS_CONTRACTION || node->op == OP_ALL_MAX || node->op == OP_GATHER_SLICES;
        if (!is_light || node->before || late->count > MOST_LATECOMERS || !list_latecomers(g, operand, first, late))
            return false;
    }
    return true;
}

/* Whether the reader's kernel could take its columns straight from the merged result. */
static bool reads_in_place(const Graph *g, Ref reader, Ref linear) {
    const Node *node = node_at(g, reader);
    for (int i = 0; i < MAX_OPERANDS; i++)
        if (graph_storage(g, node->operands[i]) == linear && !node_streams_operand(g, node, i))
            return false;
    return node_class(node) < CLASS_CONTRACTION && node->op != OP_OUTPUT;
}

static bool is_saved(const Merger *m, Ref linear) {
    const Indices *readers = &m->readers[linear];
    return readers->count && node_at(m->g, readers->items[readers->count - 1])->stage != node_at(m->g, linear)->stage;
}

/* If backward needs every part, it reads the merged result. Otherwise it gets copies, so that no more is saved. */
static bool is_saved_whole(const Merger *m, const Siblings *s) {
    bool all = true;
    for (int i = 0; i < s->count; i++)
        all &= is_saved(m, s->linears[i]);
    return all;
}

static bool copies_too_much(const Merger *m, const Siblings *s) {
    int64_t all = 0, copied = 0;
    for (const Ref *linear = s->linears; linear < s->linears + s->count; linear++) {
        bool is_copied = is_saved(m, *linear) && !is_saved_whole(m, s);
        for (int i = 0; i < m->readers[*linear].count; i++)
            is_copied |= !reads_in_place(m->g, m->readers[*linear].items[i], *linear);
        int64_t columns = extent_bound(m->g->sizes, node_at(m->g, *linear)->columns);
        all += columns;
        copied += is_copied ? columns : 0;
    }
    return 2 * copied > all && !node_at(m->g, s->linears[0])->attrs.few_rows;
}

static const char *why_not_merged(const Merger *m, const Siblings *s, Indices *late) {
    for (const Ref *linear = s->linears; linear < s->linears + s->count; linear++) {
        const char *reason = why_not_mergeable(m, *linear, s->linears[0]);
        if (reason)
            return reason;
        if (!list_latecomers(m->g, *linear, s->linears[0], late))
            return "a weight is ready only after the first of them";
    }
    return copies_too_much(m, s) ? "most of the result would have to be copied apart again" : NULL;
}

/* ---- Merging */

/* The columns of `linear`, made right before the node `place`. They fuse with `reader`, and so count as its work. */
static Ref slice_at(Graph *g, Ref place, Ref reader, Ref merged, Extent start, Ref linear) {
    graph_cursor_at(g, place);
    g->cursor.loc = node_at(g, reader)->loc;
    return build_merged_part(g, merged, start, linear);
}

static void slice_for_later_readers(const Merger *m, Ref merged, Extent start, Ref linear) {
    Graph *g = m->g;
    for (int r = 0; r < m->readers[linear].count; r++) {
        Ref reader = m->readers[linear].items[r];
        if (node_at(g, reader)->stage == node_at(g, linear)->stage)
            continue;
        for (int i = 0; i < MAX_OPERANDS; i++) {
            Ref seen = node_at(g, reader)->operands[i];
            if (graph_storage(g, seen) != linear)
                continue;
            Ref slice = slice_at(g, reader, reader, merged, start, linear);
            seen = build_reshape(g, slice, node_at(g, seen)->shape);
            node_at(g, reader)->operands[i] = seen;
        }
    }
}

static void merge(const Merger *m, const Siblings *s) {
    Graph *g = m->g;
    Indices late = {0};
    Loc loc = node_at(g, s->linears[0])->loc;
    const char *reason = why_not_merged(m, s, &late);
    if (reason) {
        remark_missed(&m->cx->remarks, loc, "%d linears read one input, but stay apart: %s", s->count, reason);
        return;
    }
    remark_applied(&m->cx->remarks, loc, "%d linears read one input, and become one GEMM", s->count);
    for (int i = 0; i < late.count; i++)
        node_at(g, late.items[i])->before = s->linears[0];
    bool saves_whole = is_saved_whole(m, s);
    Ref merged = build_merged(g, s);
    Extent start = EXTENT_ZERO;
    for (const Ref *linear = s->linears; linear < s->linears + s->count; linear++) {
        if (saves_whole)
            slice_for_later_readers(m, merged, start, *linear);
        Ref reader = m->readers[*linear].count ? m->readers[*linear].items[0] : *linear;
        graph_replace(g, *linear, slice_at(g, *linear, reader, merged, start, *linear));
        start = extent_add(g->sizes, start, node_at(g, *linear)->columns);
    }
}

static Indices *find_readers(const Graph *g) {
    Indices *readers = NEW(g->scratch, Indices, g->nodes.count);
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        for (int i = 0; i < MAX_OPERANDS && node_does_work(node_at(g, ref)); i++)
            if (node_at(g, ref)->operands[i])
                PUSH(g->scratch, readers[graph_storage(g, node_at(g, ref)->operands[i])], ref);
    return readers;
}

void pass_merge(Graph *g, PassContext *cx) {
    Siblings *found = NEW(g->scratch, Siblings, g->nodes.count);
    int count = 0;
    Map open = {0};
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        if (node->op != OP_MATMUL || node->attrs.gemm != GEMM_FPROP || node->attrs.groups ||
            node->stage == STAGE_PREPARE)
            continue;
        MergeKey key = merge_key_of(g, ref);
        int32_t *index = map_slot(g->scratch, &open, &key, offsetof(MergeKey, bias_type) + sizeof key.bias_type);
        if (*index == NONE || found[*index].count == MOST_MERGED)
            *index = count++;
        found[*index].linears[found[*index].count++] = ref;
    }
    Merger m = {g, cx, find_readers(g), g->nodes.count};
    for (int i = 0; i < count; i++)
        if (found[i].count > 1)
            merge(&m, &found[i]);
    graph_reorder(g, NULL);
}
