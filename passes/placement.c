/* A column linear gives values that are split by columns, and they stay so through every op that treats columns or
 * heads alike. Which columns a rank has follows from how they are used: where `split` or a gated activation cuts them,
 * each segment is split by itself, which is what makes a merged weight come out right. A reshape can move the split to
 * an axis of heads, and back. */
#include "passes/placement.h"

#include <string.h>

#include "ir/shapes.h"
#include "passes/recipes.h"
#include "passes/split_axes.h"

typedef struct Placer {
    Graph *g;
    const PassContext *cx;
    Placement *of;
    Indices *cuts; /* by node: where its segments start, but for the first; rising */
    bool changed;
    bool *cuts_heads; /* by node: a norm of heads, or a reshape, that the ranks cannot share */
    int32_t *axes;
} Placer;

static bool is_parallel(const Node *node, Parallel how) {
    return node->op == OP_MATMUL && node->attrs.parallel == (int32_t)how;
}

static bool norms_heads(const Node *node) {
    return has_trait(node, IS_NORM) && node->attrs.inner;
}

static bool keeps_columns(const Placer *p, const Node *node) {
    if (norms_heads(node))
        return p->of[node->operands[0]] == PLACED_COLUMNS && !p->cuts_heads[node - p->g->nodes.items];
    if (node->op == OP_CONCAT)
        return p->of[node->operands[0]] == p->of[node->operands[1]];
    if (node->op == OP_SLICE)
        return extent_is_constant(p->g->sizes, node->attrs.start) && extent_is_constant(p->g->sizes, node->columns);
    return is_elementwise(p->g, node) || node_class(node) == CLASS_ATTENTION ||
           has_trait(node, KEEPS_COLUMNS | REGROUPS_HEADS);
}

static bool can_shard_tokens(const Placer *p, const Node *node) {
    return p->cx->options.sequence_parallel && extent_bound(p->g->sizes, node->rows) > 1;
}

/* The axis of the result to which the op carries the split of an operand; NONE if there is none. */
static int follow_split_axis(const Placer *p, const Node *node) {
    for (int i = 0; i < MAX_OPERANDS && !p->cuts_heads[node - p->g->nodes.items]; i++) {
        Ref from = node->operands[i];
        int given = p->of[from] == PLACED_HEADS     ? p->axes[from]
                    : p->of[from] == PLACED_COLUMNS ? node_at(p->g, from)->shape.rank - 1
                                                    : NONE;
        for (int axis = 0; given != NONE && axis < node->shape.rank; axis++)
            if (can_split_axis(p->g, node, axis, tp_of(p->g)) && operand_split_axis(p->g, node, i, axis) == given)
                return axis;
    }
    return NONE;
}

static Placement follow_operands(const Placer *p, const Node *node) {
    if (is_parallel(node, PARALLEL_COLUMN))
        return PLACED_COLUMNS;
    if (node->op == OP_MATMUL)
        return is_parallel(node, PARALLEL_ROW) && can_shard_tokens(p, node) ? PLACED_TOKENS : PLACED_WHOLE;
    Placement placement = PLACED_WHOLE;
    for (int i = 0; i < MAX_OPERANDS; i++) {
        Placement theirs = p->of[node->operands[i]];
        if (theirs == PLACED_COLUMNS && keeps_columns(p, node))
            return PLACED_COLUMNS;
        if (theirs == PLACED_TOKENS && keeps_tokens(p->g, node))
            placement = PLACED_TOKENS;
    }
    int axis = p->axes[node - p->g->nodes.items] = follow_split_axis(p, node);
    return axis == NONE ? placement : axis == node->shape.rank - 1 ? PLACED_COLUMNS : PLACED_HEADS;
}

/* A param or a rearrangement of which all readers need only their own heads is not held whole. */
static void split_heads_backwards(Placer *p) {
    const Graph *g = p->g;
    int32_t *wanted = NEW(g->arena, int32_t, g->nodes.count); /* the axis of the readers so far, or NONE */
    bool *is_read = NEW(g->arena, bool, g->nodes.count);
    for (Ref ref = g->nodes.count - 1; ref > 0; ref--) {
        const Node *node = node_at(g, ref);
        if (p->of[ref] == PLACED_WHOLE && is_read[ref] && wanted[ref] != NONE && wanted[ref] < node->shape.rank - 1 &&
            only_rearranges(node) && can_split_axis(g, node, wanted[ref], tp_of(g))) {
            p->of[ref] = PLACED_HEADS;
            p->axes[ref] = wanted[ref];
        }
        for (int i = 0; i < MAX_OPERANDS; i++) {
            Ref from = node->operands[i];
            int axis = from && p->of[ref] == PLACED_HEADS ? operand_split_axis(g, node, i, p->axes[ref]) : NONE;
            wanted[from] = !is_read[from] || wanted[from] == axis ? axis : NONE;
            is_read[from] = true;
        }
    }
}

/* What only feeds sharded tokens or a column linear, as a first norm does, need not be computed whole on every rank. */
static void shard_tokens_backwards(Placer *p) {
    const Graph *g = p->g;
    bool *needed_whole = NEW(g->arena, bool, g->nodes.count), *from_input = NEW(g->arena, bool, g->nodes.count);
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        for (int i = 0; i < MAX_OPERANDS; i++)
            from_input[ref] |= node_at(g, ref)->op == OP_INPUT || from_input[node_at(g, ref)->operands[i]];
    for (Ref ref = g->nodes.count - 1; ref > 0; ref--) {
        const Node *node = node_at(g, ref);
        if (p->of[ref] == PLACED_WHOLE && !needed_whole[ref] && from_input[ref] && keeps_tokens(g, node) &&
            can_shard_tokens(p, node))
            p->of[ref] = PLACED_TOKENS;
        for (int i = 0; i < MAX_OPERANDS; i++)
            needed_whole[node->operands[i]] |= node->op == OP_MATMUL
                                                   ? !is_parallel(node, PARALLEL_COLUMN) || i != MATMUL_A
                                                   : p->of[ref] != PLACED_TOKENS;
    }
}

static int64_t width_of(const Placer *p, Ref ref) {
    return extent_bound(p->g->sizes, node_at(p->g, ref)->columns);
}

static void add_cut(Placer *p, Ref ref, int64_t cut) {
    Indices *cuts = &p->cuts[ref];
    int at = 0;
    while (at < cuts->count && cuts->items[at] < cut)
        at++;
    if (cut <= 0 || cut >= width_of(p, ref) || (at < cuts->count && cuts->items[at] == cut))
        return;
    PUSH(p->g->arena, *cuts, 0);
    for (int i = cuts->count - 1; i > at; i--)
        cuts->items[i] = cuts->items[i - 1];
    cuts->items[at] = (int32_t)cut;
    p->changed = true;
}

/* The columns of `part` are those of `whole` from `start` on. */
static void align(Placer *p, Ref whole, int64_t start, Ref part) {
    if (p->of[whole] != PLACED_COLUMNS || p->of[part] != PLACED_COLUMNS)
        return;
    add_cut(p, whole, start);
    add_cut(p, whole, start + width_of(p, part));
    for (int i = 0; i < p->cuts[part].count; i++)
        add_cut(p, whole, start + p->cuts[part].items[i]);
    for (int i = 0; i < p->cuts[whole].count; i++)
        add_cut(p, part, p->cuts[whole].items[i] - start);
}

static void align_operands(Placer *p, Ref ref) {
    const Node *node = node_at(p->g, ref);
    Ref first = node->operands[0];
    if (node->op == OP_CONCAT) {
        align(p, ref, 0, first);
        align(p, ref, width_of(p, first), node->operands[1]);
    } else if (node->op == OP_SLICE) {
        align(p, first, extent_bound(p->g->sizes, node->attrs.start), ref);
    } else if (node->op == OP_STORE_ROWS) {
        align(p, node->operands[2], 0, ref);
    } else if (node->op == OP_GATED) {
        align(p, first, 0, ref);
        align(p, first, width_of(p, ref), ref);
    } else if (node->op != OP_MATMUL && node_class(node) != CLASS_ATTENTION && !has_trait(node, REGROUPS_HEADS)) {
        align(p, first, 0, ref);
        if (!norms_heads(node))
            for (int i = 1; node->operands[i]; i++)
                align(p, node->operands[i], 0, ref);
    }
}

static Indices segments_of(const Placer *p, Ref ref) {
    const Indices *cuts = &p->cuts[ref];
    Indices segments = {0};
    for (int i = 0; i <= cuts->count; i++)
        PUSH(p->g->arena, segments,
             (i < cuts->count ? cuts->items[i] : (int32_t)width_of(p, ref)) - (i ? cuts->items[i - 1] : 0));
    return segments;
}

/* `tensor` has a letter for each segment that `ref` may have, with a head's size beside it in `sizes`. Rope has one for
 * any number. */
static void check_heads_of(const Placer *p, const Node *node, Ref ref, const char *tensor, const int64_t *sizes) {
    Indices segments = segments_of(p, ref);
    bool attends = node->op != OP_ROPE, is_cut = attends && segments.count > (int)strlen(tensor);
    for (int s = 0; s < segments.count && !p->g->diag->errors; s++) {
        int part = attends ? s : 0;
        if (is_cut || segments.items[s] % sizes[part])
            diag_error_at(p->g->diag, node->loc,
                          "%s: its heads cannot be split over %d ranks, because other ops cut across them",
                          node_label(node), tp_of(p->g));
        else if (segments.items[s] / sizes[part] % tp_of(p->g))
            diag_error_at(p->g->diag, node->loc, "%s: the %d heads of %c cannot be split over %d ranks",
                          node_label(node), (int)(segments.items[s] / sizes[part]), tensor[part], tp_of(p->g));
    }
}

bool shares_cache(const Graph *g, const Placement *of, const Node *node) {
    return node->op == OP_PAGED_ATTENTION && of[node->operands[PAGED_CACHE]] == PLACED_WHOLE &&
           key_heads(g, node).count == 1;
}

static void check_heads(const Placer *p, Ref ref) {
    const Node *node = node_at(p->g, ref);
    const Ref *operands = node->operands;
    if (node->op == OP_ROPE) {
        check_heads_of(p, node, ref, "x", (int64_t[]){extent_bound(p->g->sizes, node->attrs.inner)});
        return;
    }
    KeyHeads heads = key_heads(p->g, node);
    const int64_t sizes[] = {heads.key_size, heads.value_size};
    bool is_paged = node->op == OP_PAGED_ATTENTION, is_shared = shares_cache(p->g, p->of, node);
    if (is_paged && !is_shared && p->of[operands[PAGED_Q]] != p->of[operands[PAGED_CACHE]])
        diag_error_at(p->g->diag, node->loc, "paged_attention: q, k and v must all come from column linears, or none");
    check_heads_of(p, node, operands[ATTEND_Q], "q", sizes);
    check_heads_of(p, node, ref, "q", sizes + 1);
    if (!is_shared)
        check_heads_of(p, node, operands[ATTEND_K], is_paged && !node->attrs.is_latent ? "kv" : "k", sizes);
    if (!is_paged)
        check_heads_of(p, node, operands[ATTEND_V], "v", sizes + 1);
}

static int32_t intern_checked(Graph *g, const Node *node, Indices segments, Loc loc) {
    bool is_fixed = extent_is_constant(g->sizes, node->columns) && extent_bound(g->sizes, node->columns) <= INT32_MAX;
    for (int s = 0; s < segments.count; s++)
        if (!is_fixed || segments.items[s] % tp_of(g)) {
            diag_error_at(g->diag, loc, "%sthe width %s cannot be split over %d ranks%s",
                          segments.count > 1 ? phrase("a part of %d of ", segments.items[s]).text : "",
                          extent_format(g->sizes, node->columns).text, tp_of(g),
                          is_fixed ? "" : ": it must be a fixed i32");
            return 0;
        }
    return sizes_intern_segments(g->sizes, segments);
}

int32_t place_one_segment(Graph *g, const Node *node, Loc loc) {
    Indices segments = {0};
    PUSH(g->arena, segments, (int32_t)extent_bound(g->sizes, node->columns));
    return intern_checked(g, node, segments, loc);
}

static void place_and_cut(Placer *p) {
    const Graph *g = p->g;
    p->cuts = NEW(g->arena, Indices, g->nodes.count);
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        p->of[ref] = follow_operands(p, node_at(g, ref));
    shard_tokens_backwards(p);
    split_heads_backwards(p);
    do {
        p->changed = false;
        for (Ref ref = g->nodes.count - 1; ref > 0; ref--)
            align_operands(p, ref);
    } while (p->changed);
}

/* Between heads and columns that are cut into segments, a reshape would put a rank's heads in the wrong places. */
static bool reshapes_segments(const Placer *p, Ref ref) {
    Ref from = node_at(p->g, ref)->operands[0];
    bool is_split = p->of[ref] == PLACED_HEADS || (p->of[ref] == PLACED_COLUMNS && p->of[from] == PLACED_HEADS);
    return node_at(p->g, ref)->op == OP_RESHAPE && is_split && !p->cuts_heads[ref] &&
           p->cuts[ref].count + p->cuts[from].count > 0;
}

/* Marks those, and the norms of which a rank would get part of a head, so that they gather their operand. False if none
 * is new. */
static bool find_cut_heads(Placer *p) {
    bool found = false;
    for (Ref ref = 1; ref < p->g->nodes.count; ref++) {
        const Node *node = node_at(p->g, ref);
        if (reshapes_segments(p, ref))
            found = p->cuts_heads[ref] = true;
        if (!norms_heads(node) || p->of[ref] != PLACED_COLUMNS)
            continue;
        Indices segments = segments_of(p, ref);
        for (int s = 0; s < segments.count; s++)
            p->cuts_heads[ref] |= segments.items[s] % (extent_bound(p->g->sizes, node->attrs.inner) * tp_of(p->g)) != 0;
        found |= p->cuts_heads[ref];
    }
    return found;
}

bool place_values(Graph *g, const PassContext *cx, Placements *placements) {
    int count = g->nodes.count;
    Placer p = {g, cx, NEW(g->arena, Placement, count), .cuts_heads = NEW(g->arena, bool, count),
                .axes = NEW(g->arena, int32_t, count)};
    do
        place_and_cut(&p);
    while (find_cut_heads(&p));
    for (Ref ref = 1; ref < count && !g->diag->errors; ref++)
        if (p.of[ref] == PLACED_COLUMNS &&
            (node_class(node_at(g, ref)) == CLASS_ATTENTION || node_at(g, ref)->op == OP_ROPE))
            check_heads(&p, ref);
    *placements = (Placements){p.of, NEW(g->arena, int32_t, count), p.axes};
    for (Ref ref = 1; ref < count && !g->diag->errors; ref++)
        if (p.of[ref] == PLACED_COLUMNS)
            placements->segments[ref] = intern_checked(g, node_at(g, ref), segments_of(&p, ref), node_at(g, ref)->loc);
    return !g->diag->errors;
}

/* A chunk's shard holds whole blocks of scales, and whole bands of a GPU's kernels. */
static int shard_unit(const Graph *g, const PassContext *cx) {
    GemmRole last = is_training(cx) ? GEMM_WGRAD : GEMM_FPROP;
    for (const Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++)
        for (GemmRole role = 0; role <= last && node->op == OP_MATMUL; role++) {
            int depth = recipe_format(gemm_recipe(cx, node, role), PART_INPUT)->block.depth;
            if (depth == LARGE_BLOCK || (depth && (cx->target->scale_modes & TAKES_MX_BLOCKS)))
                return LARGE_BLOCK;
        }
    return MX_BLOCK;
}

/* The first and last chunk's transfers are in the open, so eight chunks can hide seven eighths. A chunk must still make
 * a GEMM that runs at full speed. On a CPU that takes more rows in training, where each chunk packs the weights again.
 */
static int default_chunks(const Graph *g, const PassContext *cx, Extent tokens) {
    enum { MOST_CHUNKS = 8, CPU_INFERENCE_ROWS = 128, CPU_TRAINING_ROWS = 256, GPU_ROWS = 2048 };
    int rows = cx->target->architecture ? GPU_ROWS : is_training(cx) ? CPU_TRAINING_ROWS : CPU_INFERENCE_ROWS;
    int64_t fit = extent_bound(g->sizes, tokens) / rows;
    return (int)max64(min64(fit, MOST_CHUNKS), 1);
}

const TokenSharding *shard_tokens(Graph *g, const PassContext *cx, Extent tokens) {
    const TokenSharding *sharding = sizes_find_sharding(g->sizes, tokens);
    if (!sharding)
        sharding = sizes_shard_tokens(
            g->sizes, tokens, AXES_TP,
            cx->options.overlap_chunks ? cx->options.overlap_chunks : default_chunks(g, cx, tokens), shard_unit(g, cx));
    if (!sharding)
        diag_error_at(g->diag, g->cursor.loc,
                      "sharding %s rows over the ranks takes two more dims, which is past the limit of %d",
                      extent_format(g->sizes, tokens).text, MAX_DIMS);
    return sharding;
}
