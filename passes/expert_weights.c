/* A rank's part of a value is an even part of its first axis. That carries back through the ops that made a weight, as
 * far as they treat the experts apart and serve nothing else:
 *
 *     a param with an axis of experts      is sharded along that
 *     a stack of params                    keeps the first rank's, each of which stands for its peers on the others
 *     anything else                        stays whole on every rank, which takes a slice of it */
#include "passes/expert_weights.h"

#include <string.h>

#include "ir/build.h"
#include "ir/shapes.h"

typedef struct Use {
    int readers;
    bool in_part, whole;
    bool is_divided;
} Use;

typedef struct Splitter {
    Graph *g;
    PassContext *cx;
    int ranks;
    Use *uses;
    Ref *parts;
    bool *is_dropped;
} Splitter;

static Extent part_of(Graph *g, Extent whole) {
    return extent_of(g->sizes, extent_bound(g->sizes, whole) / graph_ranks(g, AXES_EP));
}

void shard_by_experts(Graph *g, Node *param) {
    Indices segments = {0};
    PUSH(g->arena, segments, (int32_t)extent_bound(g->sizes, param->shape.axes[0]));
    param->attrs.sharded = AXES_EP;
    param->attrs.segments = sizes_intern_segments(g->sizes, segments);
    param->shape.axes[0] = part_of(g, param->shape.axes[0]);
}

static Ref move_own_part(Graph *g, Op op, Ref x, Extent part, Extent size) {
    Attrs attrs = {.over = AXES_EP, .start = extent_mul(g->sizes, sizes_rank(g->sizes, AXES_EP), part), .size = size};
    return graph_add(g, (Node){op, node_at(g, x)->dtype, {x}, .attrs = attrs});
}

Ref build_own_experts(Graph *g, Ref x) {
    Extent part = part_of(g, node_at(g, x)->shape.axes[0]);
    return move_own_part(g, OP_SLICE_ROWS, x, part, part);
}

Ref build_among_experts(Graph *g, Ref own) {
    Extent part = node_at(g, own)->shape.axes[0];
    return move_own_part(g, OP_PLACE_ROWS, own, part,
                         extent_mul(g->sizes, part, extent_of(g->sizes, graph_ranks(g, AXES_EP))));
}

/* ---- Stacks */

/* The concat that joins the items of a stack, if the node is one: matrices are joined while transposed. */
static Ref concat_behind(const Graph *g, const Node *node) {
    const Node *joined = node_operand(g, node, 0);
    bool stacks = node->op == OP_TRANSPOSE ? node->shape.rank == 2 : node->op == OP_RESHAPE && joined->shape.rank == 1;
    return stacks && joined->op == OP_CONCAT ? node->operands[0] : 0;
}

static Indices list_items(const Splitter *s, Ref concat) {
    Indices items = {0}, pending = {0};
    PUSH(s->g->scratch, pending, concat);
    while (pending.count) {
        Ref ref = pending.items[--pending.count];
        const Node *node = node_at(s->g, ref);
        if (node->op == OP_CONCAT && s->uses[ref].readers == 1 && node->dtype == node_at(s->g, concat)->dtype) {
            PUSH(s->g->scratch, pending, node->operands[1]);
            PUSH(s->g->scratch, pending, node->operands[0]);
        } else {
            PUSH(s->g->scratch, items, ref);
        }
    }
    return items;
}

/* The param behind an item, if it is made from that as the first item is from its own; otherwise 0. */
static Ref param_behind(const Splitter *s, Ref item, Ref first) {
    for (;;) {
        const Node *node = node_at(s->g, item), *like = node_at(s->g, first);
        if (s->uses[item].readers != 1 || node->op != like->op || node->dtype != like->dtype ||
            !shape_equal(&node->shape, &like->shape) ||
            memcmp(&node->attrs, &like->attrs, sizeof node->attrs) !=
                0) /* NOLINT(bugprone-suspicious-memory-comparison): it has no padding */
            return 0;
        if (!node->operands[0] || node->operands[1])
            return node->op == OP_PARAM ? item : 0;
        item = node->operands[0];
        first = like->operands[0];
    }
}

/* Empty unless the node is a stack of params that are alike, and that the ranks can share evenly. */
static Indices stacked_params(const Splitter *s, const Node *node) {
    Indices params = {0};
    if (node->op == OP_PARAM_VIEW) {
        const Node *first = node_operand(s->g, node, 0);
        bool is_alike = true;
        for (int i = 0; i < stack_count(s->g, first); i++) {
            PUSH(s->g->scratch, params, node->operands[0] + i);
            is_alike &= first[i].attrs.frozen == first->attrs.frozen;
        }
        return is_alike && params.count % s->ranks == 0 ? params : (Indices){0};
    }
    Indices items = concat_behind(s->g, node) ? list_items(s, concat_behind(s->g, node)) : (Indices){0};
    for (int i = 0; i < items.count; i++) {
        Ref param = param_behind(s, items.items[i], items.items[0]);
        if (!param || items.count % s->ranks)
            return (Indices){0};
        PUSH(s->g->scratch, params, param);
    }
    return params;
}

static void divide_stack(const Splitter *s, Ref ref, Indices params) {
    Graph *g = s->g;
    int held = params.count / s->ranks;
    const char **names = NEW(g->scratch, const char *, s->ranks);
    for (int i = 0; i < held; i++) {
        for (int rank = 0; rank < s->ranks; rank++) {
            names[rank] = node_at(g, params.items[rank * held + i])->name;
            s->is_dropped[params.items[rank * held + i]] = rank > 0;
        }
        Node *param = node_at(g, params.items[i]);
        param->attrs.sharded = AXES_EP;
        param->attrs.peers = sizes_add_peers(g->sizes, names);
        param->attrs.size = node_is_viewed(param) ? extent_of(g->sizes, held) : EXTENT_ZERO;
    }
    Ref concat = concat_behind(g, node_at(g, ref));
    if (!concat)
        return;
    graph_cursor_at(g, ref);
    Ref own = build_concat(g, list_items(s, concat).items, held, node_at(g, concat)->dtype);
    node_at(g, ref)->operands[0] = own;
}

/* ---- Any other op */

static bool has_parts(const Splitter *s, const Node *node) {
    return node->shape.rank > 1 && shape_is_constant(s->g->sizes, &node->shape) &&
           extent_bound(s->g->sizes, node->shape.axes[0]) % s->ranks == 0;
}

static bool keeps_first_axis(const Node *node) {
    if (node->op == OP_TRANSPOSE)
        return node->shape.rank > 2;
    if (node->op == OP_PERMUTE_ROWS)
        return permutation_of_digits(node->attrs.order).from[0] == 0;
    if (node->op == OP_SLICE_ROWS || node->op == OP_PLACE_ROWS)
        return node->attrs.axis > 0;
    return node_class(node) == CLASS_POINTWISE ||
           (node_class(node) == CLASS_ROW && node->operands[0] && !op_info[node->op].whole_operands);
}

/* An operand of one row is broadcast, so all experts share it. */
static bool follows_parts(const Splitter *s, const Node *node, int operand) {
    return node->operands[operand] &&
           (node_class(node) == CLASS_VIEW || node_operand(s->g, node, operand)->rows != EXTENT_ONE);
}

/* Whether the node's parts need only its operands' parts. */
static bool treats_parts_apart(const Splitter *s, const Node *node) {
    bool is_view = node->op == OP_RESHAPE || node->op == OP_STOP_GRADIENT;
    if (!is_view && !keeps_first_axis(node))
        return node->op == OP_PARAM && !node_is_viewed(node);
    for (int i = 0; i < MAX_OPERANDS; i++) {
        const Node *from = node_operand(s->g, node, i);
        if (follows_parts(s, node, i) &&
            (!has_parts(s, from) || (!is_view && from->shape.axes[0] != node->shape.axes[0])))
            return false;
    }
    return true;
}

static void choose_divided(Splitter *s, int count) {
    const Graph *g = s->g;
    for (Ref ref = 1; ref < count; ref++)
        for (int i = 0; i < MAX_OPERANDS; i++)
            s->uses[node_at(g, ref)->operands[i]].readers++;
    for (Ref ref = count - 1; ref > 0; ref--) {
        const Node *node = node_at(g, ref);
        Use *use = &s->uses[ref];
        bool may_divide = use->in_part && !use->whole, is_stack = may_divide && stacked_params(s, node).count;
        use->is_divided = is_stack || (may_divide && treats_parts_apart(s, node));
        for (int i = 0; i < MAX_OPERANDS && !is_stack; i++) {
            bool is_weight = node->op == OP_MATMUL && s->is_dropped[ref] && (i == MATMUL_B || i == MATMUL_BIAS);
            Use *theirs = &s->uses[node->operands[i]];
            *(is_weight || (use->is_divided && follows_parts(s, node, i)) ? &theirs->in_part : &theirs->whole) = true;
        }
    }
}

static void divide_node(const Splitter *s, Ref ref) {
    Graph *g = s->g;
    Indices params = stacked_params(s, node_at(g, ref));
    if (params.count)
        divide_stack(s, ref, params);
    Node *node = node_at(g, ref);
    for (int i = 0; i < MAX_OPERANDS && !params.count; i++)
        if (node->operands[i] && s->parts[node->operands[i]])
            node->operands[i] = s->parts[node->operands[i]];
    if (node->op == OP_PARAM)
        shard_by_experts(g, node);
    else
        node->shape.axes[0] = part_of(g, node->shape.axes[0]);
    s->parts[ref] = infer_shape(g, node) ? ref : 0;
}

static void slice_node(const Splitter *s, Ref ref) {
    Graph *g = s->g;
    Node node = *node_at(g, ref);
    remark_missed(&s->cx->remarks, node.loc, "every rank keeps this %s for all the experts: %s", node_label(&node),
                  s->uses[ref].whole ? "something else reads it too" : "it cannot be made for some of them");
    g->cursor = (Cursor){node.loc, "own_experts", node.stage, ref + 1};
    s->parts[ref] = build_own_experts(g, ref);
}

Ref *divide_expert_weights(Graph *g, PassContext *cx, bool *is_dropped) {
    int count = g->nodes.count;
    Splitter s = {g, cx, graph_ranks(g, AXES_EP), NEW(g->scratch, Use, count), NEW(g->scratch, Ref, count), is_dropped};
    choose_divided(&s, count);
    for (Ref ref = 1; ref < count && !g->diag->errors; ref++)
        if (s.uses[ref].is_divided)
            divide_node(&s, ref);
        else if (s.uses[ref].in_part)
            slice_node(&s, ref);
    return s.parts;
}
