/* Reverse-mode differentiation. For training, adds a backward stage that reads RESULT.grad and writes INPUT.grad and
 * PARAM.grad.
 *
 *     %3 = matmul(%x, %w)    =>    %5 = matmul(%dy, %w) gemm=dgrad
 *                                  %6 = matmul(%dy, %x) gemm=wgrad
 *
 * Only what a wanted gradient needs is built, so a frozen weight has no Wgrad. The forward stage keeps its bits. */
#include <string.h>

#include "ir/build.h"
#include "ir/varying.h"
#include "passes/gradients.h"
#include "passes/passes.h"

/* The gradient of some columns of a tensor. */
typedef struct Piece {
    Ref gradient;
    Extent start, size;
} Piece;

typedef struct Adjoint {
    bool wanted;
    DType dtype;
    Ref sum;           /* of the contributions so far */
    VEC(Piece) pieces; /* from slices, right to left, and not yet in the sum */
} Adjoint;

/* A param's gradient is FP32, also on its way through a reshape or a transpose. */
static DType gradient_type(const Graph *g, const Node *node) {
    const Node *source = node;
    while (node_class(source) == CLASS_VIEW || node_class(source) == CLASS_LAYOUT ||
           has_trait(source, SELECTS_COLUMNS) || source->op == OP_SLICE_ROWS || source->op == OP_PERMUTE_ROWS)
        source = node_at(g, source->operands[0]);
    return source->op == OP_PARAM ? DTYPE_F32 : node->dtype;
}

static Adjoint *find_wanted(const Graph *g) {
    Adjoint *adjoints = NEW(g->scratch, Adjoint, g->nodes.count);
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        bool wanted =
            (node->op == OP_INPUT && node->attrs.role == ROLE_INPUT) || (node->op == OP_PARAM && !node->attrs.frozen);
        if (gradient_rules[node->op] || node->op == OP_SLICE)
            for (int i = 0; i < MAX_OPERANDS; i++)
                wanted |= adjoints[node->operands[i]].wanted;
        adjoints[ref] = (Adjoint){wanted && dtype_is_float(node->dtype), gradient_type(g, node)};
    }
    return adjoints;
}

static void accumulate(Graph *g, Adjoint *adjoint, Ref contribution) {
    const char *label = g->cursor.label;
    g->cursor.label = NULL;
    adjoint->sum = adjoint->sum ? build_binary(g, OP_ADD, adjoint->dtype, adjoint->sum, contribution)
                                : build_cast(g, contribution, adjoint->dtype);
    g->cursor.label = label;
}

/* One concat of the pieces, with zeros between them, in place of a sum of mostly empty tensors. */
static void join_pieces(Graph *g, Adjoint *adjoint, Shape shape) {
    if (!adjoint->pieces.count)
        return;
    Cursor outer = g->cursor;
    g->cursor.loc = node_at(g, adjoint->pieces.items[0].gradient)->loc;
    g->cursor.label = "split_grad";
    Indices parts = {0};
    Extent end = EXTENT_ZERO;
    for (int i = adjoint->pieces.count - 1; i >= NONE; i--) {
        Piece piece = i == NONE ? (Piece){.start = shape_columns(&shape)} : adjoint->pieces.items[i];
        Extent gap = extent_sub(g->sizes, piece.start, end);
        if (gap != EXTENT_ZERO)
            PUSH(g->scratch, parts, build_zeros(g, shape_with_columns(shape, gap), adjoint->dtype));
        if (piece.gradient)
            PUSH(g->scratch, parts, piece.gradient);
        end = extent_add(g->sizes, piece.start, piece.size);
    }
    adjoint->pieces.count = 0;
    accumulate(g, adjoint, build_reshape(g, build_concat(g, parts.items, parts.count, adjoint->dtype), shape));
    g->cursor = outer;
}

static bool ends_before(Graph *g, Piece left, Piece right) {
    return extent_never_negative(g->sizes,
                                 extent_sub(g->sizes, right.start, extent_add(g->sizes, left.start, left.size)));
}

/* A piece at either end of those so far joins them. Any other may overlap one, so it starts a new term of the sum. */
static void add_piece(Graph *g, Adjoint *whole, const Node *slice, Ref gradient) {
    Piece piece = {gradient, slice->attrs.start, slice->attrs.size};
    bool is_rightmost = false;
    if (whole->pieces.count && !ends_before(g, piece, whole->pieces.items[whole->pieces.count - 1])) {
        is_rightmost = ends_before(g, whole->pieces.items[0], piece);
        if (!is_rightmost)
            join_pieces(g, whole, node_at(g, slice->operands[0])->shape);
    }
    PUSH(g->scratch, whole->pieces, piece);
    if (is_rightmost) {
        memmove(whole->pieces.items + 1, whole->pieces.items, (size_t)(whole->pieces.count - 1) * sizeof piece);
        whole->pieces.items[0] = piece;
    }
}

static const char *gradient_name(Graph *g, const char *name) {
    return arena_format(g->arena, "%s.grad", name);
}

/* A loss needs no gradient from the caller, and neither does a later result that only reports something. The
 * replicas' gradients are summed, so each replica's loss counts for its part of their mean. */
static void seed_results(Graph *g, Adjoint *adjoints, int forward_count) {
    bool first = true;
    for (Ref ref = 1; ref < forward_count; ref++) {
        Node result = *node_at(g, ref);
        if (result.op != OP_OUTPUT)
            continue;
        bool is_scalar = node_is_single(&result);
        Attrs attrs = {.role = ROLE_RESULT_GRAD,
                       .fill = first && !is_scalar ? FILL_NONE : FILL_CONSTANT,
                       .value = first && is_scalar ? 1.0 / graph_ranks(g, AXES_DP) : 0};
        first = false;
        if (!dtype_is_float(result.dtype))
            continue;
        g->cursor = (Cursor){result.loc, .stage = STAGE_BACKWARD};
        Ref seed =
            graph_add(g, (Node){OP_INPUT, result.dtype, {0}, result.shape, attrs, gradient_name(g, result.name)});
        if (adjoints[result.operands[0]].wanted)
            accumulate(g, &adjoints[result.operands[0]], seed);
    }
}

static void write_gradient(Graph *g, PassContext *cx, const Node *leaf, const Adjoint *adjoint) {
    g->cursor.label = NULL;
    if (!adjoint->sum)
        remark_missed(&cx->remarks, leaf->loc, "no gradient reaches this %s, so zeros are written", op_names[leaf->op]);
    Ref gradient = adjoint->sum ? adjoint->sum : build_zeros(g, leaf->shape, adjoint->dtype);
    Attrs attrs = sharded_like(leaf);
    attrs.role = leaf->op == OP_PARAM ? ROLE_PARAM_GRAD : ROLE_INPUT_GRAD;
    attrs.partial = leaf->op == OP_PARAM ? replica_axes(g, leaf) : 0;
    graph_add(g, (Node){OP_OUTPUT, adjoint->dtype, {gradient}, .attrs = attrs, .name = gradient_name(g, leaf->name)});
}

static void remark_on_linear(PassContext *cx, const Pullback *p) {
    if (p->wanted[MATMUL_A] && p->wanted[MATMUL_B])
        remark_applied(&cx->remarks, p->node.loc, "linear gets Dgrad and Wgrad");
    if (!p->wanted[MATMUL_A])
        remark_missed(&cx->remarks, p->node.loc, "linear gets no Dgrad: nothing before it needs a gradient");
    if (!p->wanted[MATMUL_B])
        remark_missed(&cx->remarks, p->node.loc,
                      "linear gets no Wgrad, and its input is not saved: the weight is frozen");
}

static void pull_back(Graph *g, PassContext *cx, Adjoint *adjoints, Ref ref) {
    Pullback p = {g, ref, adjoints[ref].sum, *node_at(g, ref)};
    for (int i = 0; i < MAX_OPERANDS; i++) {
        p.wanted[i] = adjoints[p.node.operands[i]].wanted;
        p.dtype[i] = adjoints[p.node.operands[i]].dtype;
    }
    g->cursor.label = arena_format(g->arena, "%s_grad", node_label(&p.node));
    gradient_rules[p.node.op](&p);
    for (int i = 0; i < MAX_OPERANDS; i++)
        if (p.wanted[i])
            accumulate(g, &adjoints[p.node.operands[i]], p.gradient[i]);
    if (p.node.op == OP_MATMUL)
        remark_on_linear(cx, &p);
}

static bool is_stateless(Graph *g) {
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (node_at(g, ref)->op == OP_LAYER_STATE) {
            diag_error_at(g->diag, node_at(g, ref)->loc, "a spec with a state, such as '%s', runs only in inference",
                          node_at(g, ref)->name);
            return false;
        }
    return true;
}

void pass_differentiate(Graph *g, PassContext *cx) {
    if (!is_training(cx) || !is_stateless(g))
        return;
    int forward_count = g->nodes.count;
    Adjoint *adjoints = find_wanted(g);
    seed_results(g, adjoints, forward_count);
    for (Ref ref = forward_count - 1; ref > 0; ref--) {
        Adjoint *adjoint = &adjoints[ref];
        Node node = *node_at(g, ref);
        if (!adjoint->wanted)
            continue;
        g->cursor = (Cursor){node.loc, .stage = STAGE_BACKWARD};
        join_pieces(g, adjoint, node.shape);
        if (node_class(&node) == CLASS_SOURCE)
            write_gradient(g, cx, &node, adjoint);
        else if (adjoint->sum && node.op == OP_SLICE)
            add_piece(g, &adjoints[node.operands[0]], &node, adjoint->sum);
        else if (adjoint->sum)
            pull_back(g, cx, adjoints, ref);
    }
    graph_reorder(g, NULL);
}
