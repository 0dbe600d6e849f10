/* For a target whose GEMMs come from a library: rewrites each matmul into one that the library runs as it stands, with
 * ordinary ops around it for the rest. Those fuse with their neighbours like any others.
 *
 *     %y = matmul(%x8, %w8, %bias, %dx, %dw)    =>    %p = pad(%x8)
 *                                                     %s = matmul(%p, %w8) padded=...
 *                                                     %y = add(mul(mul(%s, %dw), %dx), %bias)
 *
 * A size that depends on a dim is run at its bucket, so that one graph serves many sizes. Extra rows of an operand only
 * give extra rows of the result, which nothing reads; along k the padding must be zeros. Only the order of roundings
 * in FP32 changes. */
#include "ir/build.h"
#include "ir/shapes.h"
#include "passes/passes.h"

typedef struct Rewrite {
    Graph *g;
    PassContext *cx;
    Ref ref;
    Node gemm;           /* the library's, as it takes shape */
    Ref bias, scales[2]; /* what is left to do after it */
    const char *role;
} Rewrite;

static const Node *operand(const Rewrite *r, int side) {
    return node_at(r->g, r->gemm.operands[side]);
}

static bool is_fp8(const Rewrite *r) {
    return dtype_is_fp8(operand(r, MATMUL_A)->dtype);
}

/* Right after its operand it fuses with what makes that. Right before the GEMM it adds nothing to what is saved. */
static void wrap_operand(Rewrite *r, int side, Node wrapper, bool beside_producer) {
    Ref from = wrapper.operands[0];
    graph_cursor_at(r->g, r->ref);
    r->g->cursor.label = NULL;
    const Node *source = node_at(r->g, from);
    if (source->stage == STAGE_PREPARE ||
        (beside_producer && node_does_work(node_at(r->g, graph_storage(r->g, from))))) {
        r->g->cursor.stage = source->stage;
        r->g->cursor.before = source->before ? source->before : from + 1;
    }
    r->gemm.operands[side] = graph_add(r->g, wrapper);
}

static void defer_scales(Rewrite *r) {
    for (int side = MATMUL_A; side <= MATMUL_B; side++) {
        r->scales[side] = r->gemm.operands[MATMUL_A_SCALE + side];
        r->gemm.operands[MATMUL_A_SCALE + side] = 0;
    }
}

static void report_fallback(Rewrite *r, const char *what) {
    remark_missed(&r->cx->remarks, r->gemm.loc, "%s: %s %s", r->role, r->cx->target->name, what);
    if (r->cx->strict)
        diag_error_at(r->g->diag, r->gemm.loc, "%s %s; --strict forbids that", r->cx->target->name, what);
}

static void choose_types(Rewrite *r) {
    const Target *target = r->cx->target;
    bool mixed = !is_fp8(r) && operand(r, MATMUL_A)->dtype != operand(r, MATMUL_B)->dtype;
    if (is_fp8(r) && !target->has_fp8_gemm) {
        report_fallback(r, "has no FP8 GEMM, so the codes are widened, exactly, to BF16, and run at its speed");
        for (int side = MATMUL_A; side <= MATMUL_B; side++)
            wrap_operand(r, side, (Node){OP_WIDEN, DTYPE_BF16, {r->gemm.operands[side]}}, false);
        defer_scales(r);
        r->gemm.attrs.accumulate = ACCUMULATE_PRECISE;
    } else if (is_fp8(r) && !target->has_row_scales &&
               !(node_is_single(operand(r, MATMUL_A_SCALE)) && node_is_single(operand(r, MATMUL_B_SCALE)))) {
        report_fallback(r, "has no FP8 GEMM with a scale for each row, so the next kernel scales its FP32 sums");
        defer_scales(r);
    }
    for (int side = MATMUL_A; side <= MATMUL_B && mixed; side++)
        if (operand(r, side)->dtype != DTYPE_F32)
            wrap_operand(r, side, (Node){OP_CAST, DTYPE_F32, {r->gemm.operands[side]}}, false);
}

static bool needs_padding(const Rewrite *r, Extent size, int multiple) {
    int64_t bound = extent_bound(r->g->sizes, size);
    return !extent_is_constant(r->g->sizes, size) || bound == 0 || bound % multiple;
}

/* Every buffer of the plan's own has room for its rows rounded up. The caller's do not. */
static bool has_spare_rows(const Rewrite *r, int side) {
    const Node *seen = operand(r, side), *stored = node_at(r->g, graph_storage(r->g, r->gemm.operands[side]));
    Layout layout = side == MATMUL_A ? r->gemm.attrs.a_layout : r->gemm.attrs.b_layout;
    return layout == LAYOUT_K_INNER && node_does_work(stored) && stored->columns == seen->columns &&
           seen->rows != EXTENT_ONE;
}

static void pad_operands(Rewrite *r) {
    GemmShape shape = gemm_shape(r->g, &r->gemm);
    int multiple = is_fp8(r) ? PAD_MULTIPLE : 1;
    int padded = (needs_padding(r, shape.m, 1) ? PADDED_M : 0) | (needs_padding(r, shape.n, multiple) ? PADDED_N : 0) |
                 (needs_padding(r, shape.k, multiple) ? PADDED_K : 0);
    for (int side = MATMUL_A; side <= MATMUL_B; side++) {
        if (!(padded & PADDED_K) && (!(padded & (side == MATMUL_A ? PADDED_M : PADDED_N)) || has_spare_rows(r, side)))
            continue;
        const Node *from = operand(r, side);
        Node wrapper = {OP_PAD, from->dtype, {r->gemm.operands[side]}, .attrs.padded = true};
        if (from->op == OP_TRANSPOSE) {
            wrapper.op = OP_TRANSPOSE;
            wrapper.operands[0] = from->operands[0];
        }
        wrap_operand(r, side, wrapper, dtype_is_fp8(from->dtype));
        remark_applied(&r->cx->remarks, r->gemm.loc, "%s gets its %s operand padded with zeros", r->role,
                       side == MATMUL_A ? "first" : "second");
    }
    r->gemm.attrs.padded = padded;
}

/* The library adds a bias only in the result's own type, and in FP8 only if that has 16 bits. */
static void choose_result(Rewrite *r) {
    Ref bias = r->gemm.operands[MATMUL_BIAS];
    DType result = r->gemm.dtype;
    bool can_round = !r->scales[0] && (is_fp8(r) || result == DTYPE_F32 || result == operand(r, MATMUL_A)->dtype);
    bool can_add = !bias || (node_at(r->g, bias)->dtype == result && !(r->gemm.attrs.padded & PADDED_N) &&
                             (is_fp8(r) ? result != DTYPE_F32 : result == operand(r, MATMUL_A)->dtype));
    if (can_round && can_add)
        return;
    r->gemm.dtype = DTYPE_F32;
    r->gemm.operands[MATMUL_BIAS] = 0;
    r->bias = bias;
}

static Ref apply_scale(const Rewrite *r, Ref y, int side) {
    GemmShape shape = gemm_shape(r->g, &r->gemm);
    Shape along = side == MATMUL_A ? shape_2d(shape.m, EXTENT_ONE) : shape_2d(EXTENT_ONE, shape.n);
    Ref scale = r->scales[side];
    return build_binary(r->g, OP_MUL, DTYPE_F32, y,
                        node_is_single(node_at(r->g, scale)) ? scale : build_reshape(r->g, scale, along));
}

static void legalize(Graph *g, PassContext *cx, Ref ref) {
    Node old = *node_at(g, ref);
    Rewrite r = {g, cx, ref, old, .role = gemm_role_names[old.attrs.gemm]};
    choose_types(&r);
    pad_operands(&r);
    choose_result(&r);

    graph_cursor_at(g, ref);
    Ref y = graph_add(g, r.gemm);
    g->cursor.label = "unpad";
    if (r.gemm.attrs.padded & PADDED_N)
        y = build_unary(g, OP_UNPAD, r.gemm.dtype, y);
    g->cursor.label = "scale";
    for (int last = false; last <= true && r.scales[0]; last++)
        y = apply_scale(&r, y, last == (old.attrs.gemm == GEMM_WGRAD) ? MATMUL_B : MATMUL_A);
    g->cursor.label = "bias";
    if (r.bias)
        y = build_binary(g, OP_ADD, old.dtype, y, r.bias);
    g->cursor.label = "cast";
    y = build_cast(g, y, old.dtype);
    *node_at(g, ref) = (Node){OP_RESHAPE, old.dtype, {y}, old.shape, .loc = old.loc, old.rows, old.columns, old.stage};
}

void pass_legalize(Graph *g, PassContext *cx) {
    if (!cx->target->has_library_gemm)
        return;
    for (Ref ref = 1, count = g->nodes.count; ref < count; ref++)
        if (node_at(g, ref)->op == OP_MATMUL)
            legalize(g, cx, ref);
    graph_reorder(g, NULL);
}
