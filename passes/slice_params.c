/* For --shard-optimizer: gives each replica one slice of every trained param, and of its gradient.
 *
 *     %w = param : bf16[512, 256]             %s = param sliced=(dp) : bf16[128, 256]
 *                                       =>    %w = gather_slices(%s) over=(dp) : bf16[512, 256]
 *     output(%dw) partial=(dp)                output(scatter_slices(%dw) over=(dp)) sliced=(dp)
 *
 * The optimizer then makes a master and moments of the slice. Each micro-batch scatters its own gradient, and the
 * slices accumulate, so a whole gradient lives only from its kernel to its collective. */
#include "ir/build.h"
#include "ir/varying.h"
#include "passes/passes.h"

/* In elements. For less, the collectives of a param cost more than its memory is worth. A slice that is not made of
 * rows is one long row, which kernels take slowly. */
enum { LEAST_SLICED_BY_ROWS = 1 << 10, LEAST_SLICED = 1 << 16, LEAST_SCATTERED_BY_TERMS = 1 << 20 };

typedef struct Slicer {
    Graph *g;
    Remarks *remarks;
    Ref *first_reader; /* by node */
    Map slices;        /* by the name of the gradient: the sliced param */
} Slicer;

static int64_t count_elements(const Graph *g, const Node *node) {
    return extent_bound(g->sizes, node->rows) * extent_bound(g->sizes, node->columns);
}

/* It has rank 0 for a param that stays whole. That of a vector is a vector, since AdamW decays only matrices. */
static Shape shape_of_slice(const Graph *g, const Node *param, int ranks) {
    int64_t rows = extent_bound(g->sizes, param->rows), count = count_elements(g, param);
    if (rows >= ranks && count >= LEAST_SLICED_BY_ROWS)
        return shape_2d(extent_of(g->sizes, ceil_div(rows, ranks)), param->columns);
    if (count < LEAST_SLICED)
        return (Shape){0};
    Extent length = extent_of(g->sizes, ceil_div(count, ranks));
    return param->shape.rank > 1 ? shape_2d(EXTENT_ONE, length) : (Shape){1, {length}};
}

/* Gives the gather, or 0. It stands before the first reader, wherever the spec declares the param. */
static Ref slice_param(Slicer *s, Ref ref) {
    Graph *g = s->g;
    Node whole = *node_at(g, ref), slice = whole;
    slice.attrs.sliced = replica_axes(g, &whole);
    if (!slice.attrs.sliced)
        return 0;
    slice.shape = shape_of_slice(g, &whole, graph_ranks(g, slice.attrs.sliced));
    if (!slice.shape.rank) {
        remark_missed(s->remarks, whole.loc, "every replica keeps the whole of this param: it is too small to slice");
        return 0;
    }
    remark_applied(s->remarks, whole.loc, "this param is sliced over %s", mesh_axes_text(slice.attrs.sliced).text);
    slice.attrs.unsliced = sizes_intern_segments(g->sizes, (Indices){whole.shape.axes, whole.shape.rank});
    graph_cursor_at(g, ref);
    Ref own = graph_add(g, slice), reader = s->first_reader[ref];
    g->cursor.before = node_at(g, reader)->stage == whole.stage && reader ? reader : ref;
    *map_name_slot(g->scratch, &s->slices, arena_format(g->scratch, "%s.grad", whole.name)) = own;
    return graph_add(g, (Node){OP_GATHER_SLICES, whole.dtype, {own}, whole.shape, {.over = slice.attrs.sliced}});
}

/* Zeros fill the last slices, so they add nothing to the gradient's norm, and their masters stay zero. */
static Ref pad_gradient(Graph *g, Ref gradient, const Node *slice) {
    int64_t count = count_elements(g, node_at(g, gradient));
    int64_t padded = count_elements(g, slice) * graph_ranks(g, slice->attrs.sliced);
    if (count == padded)
        return gradient;
    Extent columns = slice->columns == node_at(g, gradient)->columns ? slice->columns : EXTENT_ONE;
    int64_t width = extent_bound(g->sizes, columns);
    Ref rows = build_reshape(g, gradient, shape_2d(extent_of(g->sizes, count / width), columns));
    return graph_add(g, (Node){OP_PLACE_ROWS, DTYPE_F32, {rows}, .attrs.size = extent_of(g->sizes, padded / width)});
}

/* As soon as the terms are whole. */
static Ref scatter(Graph *g, Ref terms, const Node *slice) {
    g->cursor.before = terms + 1;
    Ref padded = pad_gradient(g, terms, slice);
    return graph_add(g, (Node){OP_SCATTER_SLICES, DTYPE_F32, {padded}, slice->shape, {.over = slice->attrs.sliced}});
}

/* A tied table gets one term as backward starts and one as it ends. If each travels by itself, neither waits whole. */
static Ref scatter_by_terms(Graph *g, Ref gradient, const Node *slice) {
    Node sum = *node_at(g, gradient);
    bool splits = sum.op == OP_ADD && count_elements(g, &sum) >= LEAST_SCATTERED_BY_TERMS;
    for (int i = 0; i < 2 && splits; i++) {
        const Node *term = node_operand(g, &sum, i);
        splits = term->dtype == DTYPE_F32 && term->stage == STAGE_BACKWARD && shape_equal(&term->shape, &sum.shape);
    }
    if (!splits)
        return scatter(g, gradient, slice);
    Ref first = scatter(g, sum.operands[0], slice), second = scatter(g, sum.operands[1], slice);
    g->cursor.before = gradient + 1;
    return build_binary(g, OP_ADD, DTYPE_F32, first, second);
}

static void slice_gradient(Graph *g, Ref output, Node slice) {
    Node whole = *node_at(g, output);
    g->cursor = (Cursor){whole.loc, NULL, STAGE_BACKWARD};
    Ref sum = scatter_by_terms(g, whole.operands[0], &slice);
    Attrs attrs = sharded_like(&slice);
    attrs.role = ROLE_PARAM_GRAD;
    attrs.partial = whole.attrs.partial & ~slice.attrs.sliced;
    graph_add(g, (Node){OP_OUTPUT, DTYPE_F32, {sum}, .attrs = attrs, .name = whole.name});
}

void pass_slice_params(Graph *g, PassContext *cx) {
    int count = g->nodes.count;
    Slicer s = {g, &cx->remarks, NEW(g->scratch, Ref, count)};
    for (Ref ref = count - 1; ref > 0; ref--)
        for (int i = 0; i < MAX_OPERANDS; i++)
            s.first_reader[node_at(g, ref)->operands[i]] = ref;
    Ref *gathers = NEW(g->scratch, Ref, count);
    bool *is_replaced = NEW(g->scratch, bool, count);
    for (Ref ref = 1; ref < count; ref++) {
        Node *node = node_at(g, ref);
        for (int i = 0; i < MAX_OPERANDS; i++)
            node->operands[i] = gathers[node->operands[i]] ? gathers[node->operands[i]] : node->operands[i];
        if (node->op == OP_PARAM && !node->attrs.frozen && dtype_is_float(node->dtype)) {
            gathers[ref] = slice_param(&s, ref);
            is_replaced[ref] = gathers[ref];
        } else if (node->op == OP_OUTPUT && map_find_name(&s.slices, node->name) != NONE) {
            slice_gradient(g, ref, *node_at(g, map_find_name(&s.slices, node->name)));
            is_replaced[ref] = true;
        }
    }
    graph_drop(g, is_replaced, count);
}
