/* Turns the forward graph into that of one rank along tp. Inputs and results stay whole.
 *
 *     %h = matmul(%x, %up) parallel=column        %g = all_gather(%x) partial=(tp)
 *     %y = matmul(%h, %down) parallel=row    =>   %h = matmul(%g, %up)               with the rank's rows of up
 *                                                 %t = matmul(%h, %down)             and its columns of down
 *                                                 %y = reduce_scatter(%t)
 *
 * Without sequence parallelism those two are a fan_out and an all_reduce. Each such op has its conjugate as its
 * gradient, so the backward pass needs nothing more. Wherever an op cannot take a value as it lies, the value is
 * gathered first. */
#include "ir/build.h"
#include "ir/shapes.h"
#include "passes/placement.h"
#include "passes/split_axes.h"

/* The new nodes that stand for an old one. */
typedef struct Forms {
    Ref placed; /* as the placement says */
    Ref whole, tokens, fanned_out;
    int uses;
} Forms;

typedef struct Sharder {
    Graph *g;
    PassContext *cx;
    Placements placements;
    Forms *forms;
} Sharder;

static Node old(const Sharder *s, Ref ref) {
    return *node_at(s->g, ref);
}

/* Is named for itself, and not for the op that needs it. */
static Ref add_move(const Sharder *s, Op op, Ref x, Attrs attrs) {
    const char *label = s->g->cursor.label;
    s->g->cursor.label = NULL;
    attrs.over = AXES_TP;
    Ref moved = op == OP_ALL_GATHER ? build_all_gather(s->g, x, attrs.partial)
                                    : graph_add(s->g, (Node){op, node_at(s->g, x)->dtype, {x}, .attrs = attrs});
    s->g->cursor.label = label;
    return moved;
}

static Ref add_transpose(const Sharder *s, Ref x) {
    const char *label = s->g->cursor.label;
    s->g->cursor.label = NULL;
    Ref transposed = build_unary(s->g, OP_TRANSPOSE, node_at(s->g, x)->dtype, x);
    s->g->cursor.label = label;
    return transposed;
}

static Ref to_shard(const Sharder *s, Op op, Ref x) {
    const TokenSharding *sharding = x ? shard_tokens(s->g, s->cx, node_at(s->g, x)->rows) : NULL;
    return sharding ? add_move(s, op, x, (Attrs){.size = sharding->shard}) : 0;
}

static Shape with_own_part(const Sharder *s, Shape shape, int axis) {
    shape.axes[axis] = extent_div(s->g->sizes, shape.axes[axis], extent_of(s->g->sizes, tp_of(s->g)));
    return shape;
}

/* Takes or gathers along any axis, which it makes the last meanwhile. `whole` is the shape on one device. */
static Ref move_along(const Sharder *s, Op op, Ref x, Shape whole, int axis) {
    Graph *g = s->g;
    Shape part = with_own_part(s, whole, axis), from = op == OP_TAKE_COLUMNS ? whole : part;
    Shape around = {3,
                    {shape_product(g->sizes, &from, 0, axis), from.axes[axis],
                     shape_product(g->sizes, &from, axis + 1, from.rank)}};
    int32_t segments = place_one_segment(g, &(Node){.columns = whole.axes[axis]}, g->cursor.loc);
    x = x && segments ? build_reshape(g, x, around) : 0;
    x = x ? add_transpose(s, x) : 0;
    x = x ? add_move(s, op, x, (Attrs){.segments = segments}) : 0;
    return x ? build_reshape(g, add_transpose(s, x), op == OP_TAKE_COLUMNS ? part : whole) : 0;
}

static Ref as_whole(Sharder *s, Ref ref) {
    Forms *forms = &s->forms[ref];
    Placement placement = s->placements.of[ref];
    if (forms->whole || placement == PLACED_WHOLE)
        return forms->whole ? forms->whole : forms->placed;
    remark_missed(&s->cx->remarks, s->g->cursor.loc, "the %s of %s is gathered: %s needs all its %s",
                  node_label(node_at(s->g, graph_storage(s->g, ref))), line_text(s->g, old(s, ref).loc).text,
                  s->g->cursor.label ? s->g->cursor.label : "a result",
                  placement == PLACED_COLUMNS ? "columns" : "rows");
    if (placement == PLACED_HEADS)
        return forms->whole =
                   move_along(s, OP_GATHER_COLUMNS, forms->placed, old(s, ref).shape, s->placements.axes[ref]);
    Ref gathered = placement == PLACED_TOKENS ? add_move(s, OP_ALL_GATHER, forms->placed, (Attrs){0})
                                              : add_move(s, OP_GATHER_COLUMNS, forms->placed,
                                                         (Attrs){.segments = s->placements.segments[ref]});
    return forms->whole = build_reshape(s->g, gathered, old(s, ref).shape);
}

/* Whole, for ranks that each do something else with it. */
static Ref as_fanned_out(Sharder *s, Ref ref) {
    Node node = old(s, ref);
    if (node.op == OP_RESHAPE && node.columns == old(s, node.operands[0]).columns)
        return build_reshape(s->g, as_fanned_out(s, node.operands[0]), node.shape);
    Forms *forms = &s->forms[ref];
    if (!forms->fanned_out)
        forms->fanned_out = build_reshape(s->g,
                                          s->placements.of[ref] == PLACED_TOKENS
                                              ? add_move(s, OP_ALL_GATHER, forms->placed, (Attrs){.partial = AXES_TP})
                                              : add_move(s, OP_FAN_OUT, as_whole(s, ref), (Attrs){0}),
                                          node.shape);
    return forms->fanned_out;
}

static Ref as_tokens(Sharder *s, Ref ref) {
    Forms *forms = &s->forms[ref];
    if (s->placements.of[ref] == PLACED_TOKENS)
        return forms->placed;
    return forms->tokens = forms->tokens ? forms->tokens : to_shard(s, OP_TAKE_ROWS, as_whole(s, ref));
}

static void declare_split(const Sharder *s, Node *param, int axis, int32_t segments) {
    param->attrs.sharded = AXES_TP;
    param->attrs.segments = segments;
    param->attrs.split_axis = axis;
    param->shape = with_own_part(s, param->shape, axis);
}

/* Gives each rank only its shard of a param that nothing else reads. `back` counts axes from the last. */
static bool split_param(Sharder *s, Ref ref, int back, int32_t segments) {
    Node *node = node_at(s->g, s->forms[ref].placed);
    Op op = old(s, ref).op;
    bool is_stored = op_has(op, IS_DECLARED);
    if (s->forms[ref].uses > 1 || s->placements.of[ref] == PLACED_HEADS ||
        (!is_stored && (op != OP_TRANSPOSE || !split_param(s, old(s, ref).operands[0], 1 - back, segments))))
        return false;
    if (is_stored)
        declare_split(s, node, node->shape.rank - 1 - back, segments);
    return infer_shape(s->g, node);
}

static Ref as_split(Sharder *s, Ref ref, int back, int32_t segments) {
    if (!segments)
        return 0;
    if ((!back && s->placements.segments[ref] == segments) || split_param(s, ref, back, segments))
        return s->forms[ref].placed;
    Ref x = as_whole(s, ref);
    if (node_at(s->g, graph_storage(s->g, x))->op == OP_PARAM)
        remark_missed(&s->cx->remarks, s->g->cursor.loc,
                      "every rank keeps the whole of this param: it has other readers");
    x = back ? add_transpose(s, x) : x;
    x = add_move(s, OP_TAKE_COLUMNS, x, (Attrs){.segments = segments});
    return back ? add_transpose(s, x) : x;
}

static int32_t own_segments(Sharder *s, Ref ref) {
    return s->placements.of[ref] == PLACED_COLUMNS ? s->placements.segments[ref]
                                                   : place_one_segment(s->g, node_at(s->g, ref), s->g->cursor.loc);
}

static Ref shard_column_linear(Sharder *s, Node node, int32_t segments) {
    Ref *operands = node.operands;
    operands[MATMUL_A] = as_fanned_out(s, operands[MATMUL_A]);
    operands[MATMUL_B] = as_split(s, operands[MATMUL_B], 1, segments);
    if (operands[MATMUL_BIAS])
        operands[MATMUL_BIAS] = as_split(s, operands[MATMUL_BIAS], 0, segments);
    int count = sizes_segments(s->g->sizes, segments).count;
    remark_applied(&s->cx->remarks, node.loc, "linear is split by its outputs over %d ranks%s", tp_of(s->g),
                   count > 1 ? phrase(", in %d segments", count).text : "");
    return graph_add(s->g, node);
}

/* The bias is added once, after the sum. */
static Ref shard_row_linear(Sharder *s, Node node, bool scatters) {
    Ref *operands = node.operands, bias = operands[MATMUL_BIAS];
    int32_t segments = own_segments(s, operands[MATMUL_A]);
    operands[MATMUL_A] = as_split(s, operands[MATMUL_A], 0, segments);
    operands[MATMUL_B] = as_split(s, operands[MATMUL_B], 0, segments);
    operands[MATMUL_BIAS] = 0;
    remark_applied(&s->cx->remarks, node.loc, "linear is split by its inputs over %d ranks, and summed by %s",
                   tp_of(s->g), scatters ? "a reduce-scatter" : "an all-reduce");
    Ref terms = graph_add(s->g, node),
        y = scatters ? to_shard(s, OP_REDUCE_SCATTER, terms) : add_move(s, OP_ALL_REDUCE, terms, (Attrs){0});
    s->g->cursor.label = "bias";
    return bias ? build_binary(s->g, OP_ADD, node.dtype, y, scatters ? as_fanned_out(s, bias) : as_whole(s, bias)) : y;
}

/* A mask or a bias of attention: the rank's own heads, or all of it where the heads share it. */
static Ref as_own_heads(Sharder *s, Ref ref) {
    Node node = old(s, ref);
    Shape shape = shape_with_rank(&node.shape, SCORE_RANK);
    if (shape.axes[SCORE_HEADS] == EXTENT_ONE)
        return node.dtype == DTYPE_I32 ? as_whole(s, ref) : as_fanned_out(s, ref);
    return move_along(s, OP_TAKE_COLUMNS, as_whole(s, ref), shape, SCORE_HEADS);
}

static Ref as_split_along(Sharder *s, Ref ref, int axis) {
    Node node = old(s, ref);
    if (axis == NONE)
        return node.dtype == DTYPE_I32 ? as_whole(s, ref) : as_fanned_out(s, ref);
    if (axis == node.shape.rank - 1)
        return as_split(s, ref, 0, place_one_segment(s->g, &node, s->g->cursor.loc));
    if (s->placements.of[ref] == PLACED_HEADS && s->placements.axes[ref] == axis)
        return s->forms[ref].placed;
    return move_along(s, OP_TAKE_COLUMNS, as_whole(s, ref), node.shape, axis);
}

static Ref shard_along(Sharder *s, Node node, int axis) {
    for (int i = 0; i < MAX_OPERANDS && node.operands[i]; i++)
        node.operands[i] = as_split_along(s, node.operands[i], operand_split_axis(s->g, &node, i, axis));
    if (node.op == OP_PARAM)
        declare_split(s, &node, axis, place_one_segment(s->g, &(Node){.columns = node.shape.axes[axis]}, node.loc));
    else
        node.shape = with_own_part(s, node.shape, axis);
    return graph_add(s->g, node);
}

static Ref shard_by_columns(Sharder *s, Node node, int32_t segments) {
    Sizes *sizes = s->g->sizes;
    Extent ranks = extent_of(sizes, tp_of(s->g));
    bool keeps_cache = shares_cache(s->g, s->placements.of, &node);
    for (int i = 0; i < MAX_OPERANDS; i++) {
        Ref from = node.operands[i];
        bool has_indices = node_class(&node) == CLASS_ATTENTION || node.op == OP_STORE_ROWS;
        bool is_table = (node.op == OP_ROPE && i == 1) || (has_indices && old(s, from).dtype == DTYPE_I32);
        if (from && node.op == OP_ATTENTION && (i == ATTEND_MASK || i == ATTEND_BIAS))
            node.operands[i] = as_own_heads(s, from);
        else if (!from || is_table || (keeps_cache && (i == PAGED_CACHE || i == PAGED_SCALES)))
            node.operands[i] = as_whole(s, from);
        else if (has_trait(&node, IS_NORM) && i > 0) /* a gain or bias that all heads share */
            node.operands[i] = as_fanned_out(s, from);
        else if (node_class(&node) != CLASS_POINTWISE && node.op != OP_STORE_ROWS)
            node.operands[i] = as_split(s, from, 0, own_segments(s, from));
        else
            node.operands[i] =
                old(s, from).columns == EXTENT_ONE ? as_fanned_out(s, from) : as_split(s, from, 0, segments);
    }
    node.shape = shape_with_columns(node.shape, extent_div(sizes, node.columns, ranks));
    node.attrs.heads /= tp_of(s->g);
    if (node.op != OP_ROPE) { /* whose places are within a head */
        node.attrs.start = extent_div(sizes, node.attrs.start, ranks);
        node.attrs.size = extent_div(sizes, node.attrs.size, ranks);
    }
    return graph_add(s->g, node);
}

static Ref shard_by_tokens(Sharder *s, Node node) {
    for (int i = 0; i < MAX_OPERANDS && node.operands[i]; i++) {
        Node from = old(s, node.operands[i]);
        node.operands[i] = from.rows == node.rows
                               ? as_tokens(s, node.operands[i])
                               : build_reshape(s->g, as_fanned_out(s, node.operands[i]), (Shape){1, {from.columns}});
    }
    return node.op == OP_RESHAPE ? node.operands[0] : graph_add(s->g, node);
}

static Ref shard_node(Sharder *s, Ref ref) {
    Node node = old(s, ref);
    Placement placement = s->placements.of[ref];
    s->g->cursor = (Cursor){node.loc, node.label, node.stage};
    if (node.op == OP_MATMUL && node.attrs.parallel)
        return node.attrs.parallel == PARALLEL_COLUMN ? shard_column_linear(s, node, s->placements.segments[ref])
                                                      : shard_row_linear(s, node, placement == PLACED_TOKENS);
    if (placement == PLACED_HEADS ||
        (placement == PLACED_COLUMNS && node.op == OP_RESHAPE && !is_elementwise(s->g, &node)))
        return shard_along(s, node, s->placements.axes[ref]);
    if (placement != PLACED_WHOLE)
        return placement == PLACED_COLUMNS ? shard_by_columns(s, node, s->placements.segments[ref])
                                           : shard_by_tokens(s, node);
    for (int i = 0; i < MAX_OPERANDS; i++)
        node.operands[i] = as_whole(s, node.operands[i]);
    return graph_add(s->g, node);
}

void pass_shard(Graph *g, PassContext *cx) {
    int count = g->nodes.count;
    Sharder s = {g, cx, .forms = NEW(g->arena, Forms, count)};
    if (sizes_rank(g->sizes, AXES_TP) == EXTENT_ZERO)
        diag_report(g->diag, ERR_UNSUPPORTED, "--tp takes one more dim, which is past the limit of %d", MAX_DIMS);
    if (g->diag->errors || !place_values(g, cx, &s.placements))
        return;
    bool has_marks = false;
    for (Ref ref = 1; ref < count; ref++) {
        has_marks |= node_at(g, ref)->attrs.parallel != PARALLEL_UNSET;
        for (int i = 0; i < MAX_OPERANDS; i++)
            s.forms[node_at(g, ref)->operands[i]].uses++;
    }
    if (!has_marks)
        remark_missed(&cx->remarks, (Loc){0}, "every rank does all the work: no linear says parallel = column or row");
    for (Ref ref = 1; ref < count && !g->diag->errors; ref++)
        s.forms[ref].placed = shard_node(&s, ref);
    bool *is_new = NEW(g->arena, bool, g->nodes.count);
    for (Ref ref = count; ref < g->nodes.count; ref++)
        is_new[ref] = true;
    graph_reorder(g, is_new);
}
