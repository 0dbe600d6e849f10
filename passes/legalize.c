/* For a GPU: gives each GEMM and attention its implementation, and rewrites each matmul of cuBLASLt's into one that the
 * library runs as it stands, with ordinary ops around it for the rest. Those fuse with their neighbours like any
 * others.
 *
 *     %y = matmul(%x8, %w8, %bias, %dx, %dw)    =>    %p = pad(%x8)
 *                                                     %s = matmul(%p, %w8) padded=...
 *                                                     %y = add(mul(mul(%s, %dw), %dx), %bias)
 *
 * A size that depends on a dim is run at its bucket, so that one graph serves many sizes. Extra rows of an operand only
 * give extra rows of the result, which nothing reads; along k the padding must be zeros. Only the order of roundings
 * in FP32 changes.
 *
 * The generated kernels, for groups, for few rows and for FP4 that the library lacks, take any operands. */
#include "ir/build.h"
#include "ir/shapes.h"
#include "passes/implementations.h"
#include "passes/recipes.h"

typedef struct Rewrite {
    Graph *g;
    PassContext *cx;
    Ref ref;
    Node gemm;           /* the library's, as it takes shape */
    Ref bias, scales[2]; /* what is left to do after it */
    const char *role;
    bool keeps_widened; /* a fixed weight, from step to step */
    int first_side;     /* the second alone, where only the weight is made as the library would want it */
} Rewrite;

static const Node *operand(const Rewrite *r, int side) {
    return node_at(r->g, r->gemm.operands[side]);
}

static bool is_fp8(const Rewrite *r) {
    return dtype_is_fp8(operand(r, MATMUL_A)->dtype);
}

static bool has_codes(const Rewrite *r) {
    return dtype_is_code(operand(r, MATMUL_A)->dtype);
}

static bool has_fp4(const Rewrite *r) {
    return dtype_is_fp4(operand(r, MATMUL_B)->dtype);
}

/* Right after its operand it fuses with what makes that. Right before the GEMM it adds nothing to what is saved. */
typedef enum WrapperPlace { BESIDE_PRODUCER, BESIDE_GEMM } WrapperPlace;

static void wrap_operand(Rewrite *r, int side, Node wrapper, WrapperPlace place) {
    Ref last = (Ref)max64(wrapper.operands[0], wrapper.operands[1]);
    graph_cursor_at(r->g, r->ref);
    r->g->cursor.label = NULL;
    const Node *source = node_at(r->g, last);
    bool can_keep = wrapper.op != OP_WIDEN || r->keeps_widened;
    bool can_fuse = place == BESIDE_PRODUCER && node_does_work(node_at(r->g, graph_storage(r->g, last)));
    if (source->stage == STAGE_PREPARE ? can_keep : can_fuse) {
        r->g->cursor.stage = source->stage;
        r->g->cursor.before = source->before ? source->before : last + 1;
    }
    r->gemm.operands[side] = graph_add(r->g, wrapper);
}

/* FP4 keeps those of its blocks. */
static void defer_scales(Rewrite *r) {
    int first = has_fp4(r) ? MATMUL_A_GLOBAL : MATMUL_A_SCALE;
    for (int side = MATMUL_A; side <= MATMUL_B; side++) {
        r->scales[side] = r->gemm.operands[first + side];
        r->gemm.operands[first + side] = 0;
    }
}

static bool has_deferred_scales(const Rewrite *r) {
    return r->scales[MATMUL_A] || r->scales[MATMUL_B];
}

static void report_fallback(Rewrite *r, const char *what) {
    remark_missed(&r->cx->remarks, r->gemm.loc, "%s: %s %s", r->role, r->cx->target->name, what);
    if (r->cx->options.strict)
        diag_error_at(r->g->diag, r->gemm.loc, "%s %s; --strict forbids that", r->cx->target->name, what);
}

static bool has_blocks(const Rewrite *r) {
    return node_has_blocks(operand(r, MATMUL_B_SCALE));
}

/* The scales of blocks go into the widened codes, and any other is left for the sums. */
static void widen_operand(Rewrite *r, int side, DType dtype) {
    Ref blocks = node_has_blocks(node_at(r->g, r->scales[side])) ? r->scales[side] : 0;
    wrap_operand(r, side, (Node){OP_WIDEN, dtype, {r->gemm.operands[side], blocks}}, BESIDE_GEMM);
    r->scales[side] = blocks ? 0 : r->scales[side];
}

static void widen_weight(Rewrite *r) {
    DType dtype = operand(r, MATMUL_A)->dtype;
    remark_missed(&r->cx->remarks, r->gemm.loc, "%s: the library takes no FP8 weight beside %s, so each step widens it",
                  r->role, dtype_names[dtype]);
    defer_scales(r);
    widen_operand(r, MATMUL_B, dtype);
}

/* A power of two times a code fits BF16. Any other scale of a block costs one more rounding. */
static void widen_operands(Rewrite *r, const char *reason) {
    const Node *scale = operand(r, MATMUL_B_SCALE);
    bool by_blocks = has_blocks(r), exact = scale->op != OP_LAY_SCALES || scale->dtype == DTYPE_E8M0;
    report_fallback(r, phrase("%s, so the codes are %swidened%s to BF16, and run at its speed", reason,
                              by_blocks ? "scaled and " : "", exact ? ", exactly," : "")
                           .text);
    defer_scales(r);
    for (int side = MATMUL_A; side <= MATMUL_B; side++)
        widen_operand(r, side, DTYPE_BF16);
    r->gemm.attrs.accumulate = ACCUMULATE_PRECISE;
}

/* Until the next cse, each cast and each table of scales has this one reader, so it can be told how to write. */
static void lay_out_scales(Rewrite *r) {
    bool as_mx = r->cx->target->scale_modes & TAKES_MX_BLOCKS;
    if (as_mx && operand(r, MATMUL_B_SCALE)->attrs.blocking.block.depth == LARGE_BLOCK && r->first_side == MATMUL_A)
        report_fallback(r,
                        "has no GEMM with scales for blocks of 128, so each is repeated, exactly, as four MX scales");
    for (int side = r->first_side; side <= MATMUL_B; side++) {
        Node gathered = *operand(r, MATMUL_A_SCALE + side);
        if (node_class(&gathered) == CLASS_COLLECTIVE)
            wrap_operand(r, MATMUL_A_SCALE + side,
                         (Node){OP_LAY_SCALES,
                                gathered.dtype,
                                {r->gemm.operands[MATMUL_A_SCALE + side]},
                                .attrs.blocking = gathered.attrs.blocking},
                         BESIDE_GEMM);
        Node *codes = node_at(r->g, r->gemm.operands[side]),
             *scales = node_at(r->g, r->gemm.operands[MATMUL_A_SCALE + side]);
        scales->dtype = has_fp4(r) ? scales->dtype : as_mx ? DTYPE_E8M0 : DTYPE_F32;
        scales->attrs.blocking.layout = as_mx                                    ? SCALES_SWIZZLED
                                        : scales->attrs.blocking.block.lines > 1 ? SCALES_BY_TILE
                                                                                 : SCALES_BY_LINE;
        scales->attrs.padded = true;
        scales->attrs.multiple = LARGE_BLOCK;
        if (node_has_blocks(codes)) {
            codes->attrs = scales->attrs;
            codes->attrs.index = 0;
        }
    }
}

/* The library multiplies its sums by one number, alpha, which stands in the place of the weight's global scale.
 * That product of both scales loses precision where the two amaxes multiply to less than about 1e-31. */
static void join_global_scales(Rewrite *r) {
    Ref input = r->gemm.operands[MATMUL_A_GLOBAL], weight = r->gemm.operands[MATMUL_B_GLOBAL];
    const Node *a = node_at(r->g, input), *b = node_at(r->g, weight);
    if (!input || !weight || !node_is_single(a) || !node_is_single(b)) {
        remark_missed(&r->cx->remarks, r->gemm.loc,
                      "%s: cuBLASLt takes no global scale for each row, so the next kernel scales its FP32 sums",
                      r->role);
        defer_scales(r);
        return;
    }
    graph_cursor_at(r->g, r->ref);
    if (a->stage == STAGE_PREPARE && b->stage == STAGE_PREPARE && r->gemm.stage != STAGE_PREPARE)
        r->g->cursor = (Cursor){r->g->cursor.loc, .stage = STAGE_PREPARE};
    r->g->cursor.label = "scale";
    r->gemm.operands[MATMUL_A_GLOBAL] = 0;
    r->gemm.operands[MATMUL_B_GLOBAL] = build_binary(r->g, OP_MUL, DTYPE_F32, input, weight);
}

static void choose_types(Rewrite *r) {
    const Target *target = r->cx->target;
    if (has_fp4(r)) {
        lay_out_scales(r);
        join_global_scales(r);
        return;
    }
    if (!is_fp8(r) && dtype_is_fp8(operand(r, MATMUL_B)->dtype))
        widen_weight(r);
    bool a_by_line = scale_is_by_line(&r->gemm, operand(r, MATMUL_A_SCALE)),
         b_by_line = scale_is_by_line(&r->gemm, operand(r, MATMUL_B_SCALE));
    bool mixed = !is_fp8(r) && operand(r, MATMUL_A)->dtype != operand(r, MATMUL_B)->dtype;
    const char *reason = is_fp8(r) ? reason_to_widen(r->g, target, &r->gemm) : NULL;
    if (reason) {
        widen_operands(r, reason);
    } else if (has_blocks(r)) {
        lay_out_scales(r);
    } else if (!(target->scale_modes & TAKES_LINE_SCALES) && (a_by_line || b_by_line)) {
        report_fallback(r, "has no FP8 GEMM with a scale for each row, so the next kernel scales its FP32 sums");
        defer_scales(r);
    } else if (b_by_line && r->gemm.attrs.input_recipe == RECIPE_TENSORWISE) {
        report_fallback(
            r, "has no FP8 GEMM with scales for the rows of only one operand, so the next kernel scales its FP32 sums");
        defer_scales(r);
    }
    for (int side = MATMUL_A; side <= MATMUL_B && mixed; side++)
        if (operand(r, side)->dtype != DTYPE_F32)
            wrap_operand(r, side, (Node){OP_CAST, DTYPE_F32, {r->gemm.operands[side]}}, BESIDE_GEMM);
}

static bool needs_padding(const Rewrite *r, Extent size, int multiple) {
    int64_t bound = extent_bound(r->g->sizes, size);
    return !extent_is_constant(r->g->sizes, size) || bound == 0 || bound % multiple;
}

/* Every buffer of the plan's own has room for its rows rounded up. The caller's do not, and a gathered weight has
 * too little for a GEMM with blocks. */
static bool has_spare_rows(const Rewrite *r, int side) {
    const Node *seen = operand(r, side), *stored = node_at(r->g, graph_storage(r->g, r->gemm.operands[side]));
    Layout layout = side == MATMUL_A ? r->gemm.attrs.a_layout : r->gemm.attrs.b_layout;
    return layout == LAYOUT_K_INNER && node_does_work(stored) && stored->columns == seen->columns &&
           seen->rows != EXTENT_ONE && (side == MATMUL_A || !has_blocks(r));
}

static void pad_operands(Rewrite *r) {
    GemmShape shape = gemm_shape(r->g, &r->gemm);
    int multiple = has_blocks(r) ? LARGE_BLOCK : PAD_MULTIPLE, needed = has_codes(r) ? multiple : 1;
    int padded = (needs_padding(r, shape.m, has_blocks(r) ? needed : 1) ? PADDED_M : 0) |
                 (needs_padding(r, shape.n, needed) ? PADDED_N : 0) |
                 (needs_padding(r, shape.k, needed) ? PADDED_K : 0);
    for (int side = r->first_side; side <= MATMUL_B; side++) {
        const Node *from = operand(r, side);
        bool has_its_lines = !(padded & (side == MATMUL_A ? PADDED_M : PADDED_N)) || has_spare_rows(r, side);
        if (node_has_blocks(from) || (!(padded & PADDED_K) && has_its_lines))
            continue;
        Node wrapper = {OP_PAD, from->dtype, {r->gemm.operands[side]}, .attrs = {.padded = true, .multiple = multiple}};
        if (from->op == OP_TRANSPOSE) {
            wrapper.op = OP_TRANSPOSE;
            wrapper.operands[0] = from->operands[0];
        }
        wrap_operand(r, side, wrapper, dtype_is_code(from->dtype) ? BESIDE_PRODUCER : BESIDE_GEMM);
        remark_applied(&r->cx->remarks, r->gemm.loc, "%s gets its %s operand padded with zeros", r->role,
                       side == MATMUL_A ? "first" : "second");
    }
    r->gemm.attrs.padded = padded;
    r->gemm.attrs.multiple = multiple;
}

/* The library adds a bias only in the result's own type, and to products of codes only if that has 16 bits. Its
 * manual allows F16 from FP4, but Transformer Engine refuses that. */
static void choose_result(Rewrite *r) {
    Ref bias = r->gemm.operands[MATMUL_BIAS];
    DType result = r->gemm.dtype;
    bool has_type =
        has_fp4(r) ? result != DTYPE_F16 : is_fp8(r) || result == DTYPE_F32 || result == operand(r, MATMUL_A)->dtype;
    bool can_round = has_type && !has_deferred_scales(r);
    bool can_add = !bias || (node_at(r->g, bias)->dtype == result && !(r->gemm.attrs.padded & PADDED_N) &&
                             (has_codes(r) ? result != DTYPE_F32 : result == operand(r, MATMUL_A)->dtype));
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
    if (!scale)
        return y;
    return build_binary(r->g, OP_MUL, DTYPE_F32, y,
                        node_is_single(node_at(r->g, scale)) ? scale : build_reshape(r->g, scale, along));
}

static void legalize(Graph *g, PassContext *cx, Ref ref) {
    Node old = *node_at(g, ref);
    Rewrite r = {g, cx, ref, old, .role = gemm_role_names[old.attrs.gemm]};
    r.keeps_widened = is_fp8(&r) && !cx->options.zero_redundancy_weights;
    choose_types(&r);
    pad_operands(&r);
    choose_result(&r);

    graph_cursor_at(g, ref);
    Ref y = graph_add(g, r.gemm);
    g->cursor.label = "unpad";
    if (r.gemm.attrs.padded & PADDED_N)
        y = build_unary(g, OP_UNPAD, r.gemm.dtype, y);
    g->cursor.label = "scale";
    for (int turn = 0; turn < 2; turn++)
        y = apply_scale(&r, y, scaled_side(old.attrs.gemm, turn));
    g->cursor.label = "bias";
    if (r.bias)
        y = build_binary(g, OP_ADD, old.dtype, y, r.bias);
    g->cursor.label = "cast";
    graph_replace(g, ref, build_cast(g, y, old.dtype));
}

/* The weight is laid out as for the library, so that it is the one that the plan's other variants have prepared. */
static void generate_for_few_rows(Graph *g, PassContext *cx, Ref ref) {
    Rewrite r = {g, cx, ref, *node_at(g, ref), .role = gemm_role_names[GEMM_FPROP], .first_side = MATMUL_B};
    if (has_codes(&r) && !reason_to_widen(g, cx->target, &r.gemm) && operand(&r, MATMUL_B)->stage == STAGE_PREPARE) {
        if (has_blocks(&r))
            lay_out_scales(&r);
        pad_operands(&r);
    }
    node_at(g, ref)->operands[MATMUL_B] = r.gemm.operands[MATMUL_B];
    node_at(g, ref)->attrs.few_rows = true;
}

/* The time of few rows is that of reading the weight, so there decoding is no fallback on a chip that has the recipe.
 */
static void remark_on_decoding(Rewrite *r) {
    const char *reason = reason_to_widen(r->g, r->cx->target, &r->gemm);
    if (!reason && r->gemm.attrs.groups)
        reason = "has no grouped FP4 GEMM for groups that are not padded";
    if (reason && has_codes(r))
        report_fallback(r, phrase("%s, so the kernel decodes the codes, exactly, to BF16", reason).text);
    else
        remark_applied(&r->cx->remarks, r->gemm.loc, "%s decodes FP4 inside its kernel", r->role);
}

static void remark_on_generated(Graph *g, PassContext *cx, Ref ref) {
    Rewrite r = {g, cx, ref, *node_at(g, ref), .role = gemm_role_names[node_at(g, ref)->attrs.gemm]};
    const Target *target = cx->target;
    if (has_fp4(&r))
        remark_on_decoding(&r);
    if (has_fp4(&r) || !is_fp8(&r))
        return;
    if (!target->has_fp8_gemm || operand(&r, MATMUL_A)->dtype == DTYPE_HIF8)
        report_fallback(
            &r,
            phrase("%s, so the kernel widens the codes, exactly, to BF16", reason_to_widen(g, target, &r.gemm)).text);
    else if (!target->has_fp8_mma)
        remark_missed(&cx->remarks, r.gemm.loc,
                      "%s: %s runs FP8 mma.sync as FP16, so %s FP8 saves bytes, not arithmetic", r.role, target->name,
                      r.gemm.choice.best == r.gemm.choice.fallback ? "here" : "without the library");
}

void pass_legalize(Graph *g, PassContext *cx) {
    for (Ref ref = 1, count = g->nodes.count; ref < count; ref++) {
        Choice choice = choose_implementation(g, cx, node_at(g, ref));
        node_at(g, ref)->choice = choice;
        if (choice.best == BY_FEW_ROWS)
            generate_for_few_rows(g, cx, ref);
        if (choice.best == BY_CUBLASLT)
            legalize(g, cx, ref);
        else if (node_at(g, ref)->op == OP_MATMUL)
            remark_on_generated(g, cx, ref);
    }
    graph_reorder(g, NULL);
}
