/* Sends tokens to their experts in FP8, where the recipe scales each token by itself.
 *
 *     %h = dispatch(send_tokens(%x))    =>    %q, %d = the codes of %x and their scales
 *                                             %h = dispatch(send_tokens(%q)) * dispatch(send_tokens(%d))
 *
 * The linears then cast %h as ever. For Fprop that gives the same values again, so no rounding is added. Wgrad scales
 * across tokens, and so casts values that are rounded already. The gradient is that of %x itself.
 *
 * A scale for each expert does not allow this: a token travels once for all its experts on a rank. */
#include "ir/build.h"
#include "passes/recipes.h"

/* What all readers of a value would cast it to. */
typedef struct Wish {
    Recipe recipe;
    Format format;
    const char *obstacle;
} Wish;

static const char *find_obstacle(const PassContext *cx, const Node *reader, int operand) {
    if (reader->op != OP_MATMUL || operand > MATMUL_B || input_recipe(cx, reader) == RECIPE_NONE)
        return "something reads them wide";
    const QuantizedFormat *format = recipe_format(input_recipe(cx, reader), PART_INPUT);
    if (reader->attrs.gemm != GEMM_FPROP)
        return NULL;
    if (!dtype_is_fp8(format->codes))
        return "no collective moves FP4";
    return !format->block.lines || reader->attrs.value || reader->attrs.amax_limit
               ? "their scales are not each token's own"
               : NULL;
}

static void note_reader(const PassContext *cx, Wish *wish, const Node *reader, int operand) {
    wish->obstacle = wish->obstacle ? wish->obstacle : find_obstacle(cx, reader, operand);
    if (wish->obstacle || reader->attrs.gemm != GEMM_FPROP)
        return;
    Recipe recipe = input_recipe(cx, reader);
    Format format = linear_format(cx, reader, recipe);
    if (wish->recipe && (wish->recipe != recipe || wish->format != format))
        wish->obstacle = "their linears cast them differently";
    wish->recipe = recipe;
    wish->format = format;
}

typedef struct Codes {
    Ref codes, scales;
} Codes;

static Codes cast_tokens(Graph *g, const PassContext *cx, Ref x, Wish wish) {
    const QuantizedFormat *format = recipe_format(wish.recipe, PART_INPUT);
    Element element = recipe_element(wish.recipe, wish.format, PART_INPUT);
    if (!format->block.depth) {
        g->cursor.label = "amax";
        Ref amax = build_unary(g, OP_ROW_AMAX, DTYPE_F32, x);
        g->cursor.label = "scale";
        Ref scale = graph_add(g, (Node){OP_SCALE, DTYPE_F32, {amax}, .attrs.value = element.target});
        Ref decode_scale = build_binary(g, OP_DIV, DTYPE_F32, build_constant(g, 1), scale);
        return (Codes){build_quantize(g, &(Operand){x}, scale, element.dtype), decode_scale};
    }
    Attrs attrs = {.value = element.target,
                   .blocking = {format->block, .layout = SCALES_BY_ROW},
                   .rule = rounded_as(format->rule, cx->options.mx_rounding)};
    g->cursor.label = "quantize";
    Ref codes = graph_add(g, (Node){OP_QUANTIZE_BLOCKS, element.dtype, {x}, .attrs = attrs});
    attrs.index = 1;
    return (Codes){codes, graph_add(g, (Node){OP_RESULT, format->scale_type, {codes}, .attrs = attrs})};
}

/* As the old dispatch has its operand, but in FP32. */
static Ref send_and_dispatch(Graph *g, Node dispatch, Ref x) {
    Node send = *node_operand(g, &dispatch, ROUTED_X);
    send.operands[SENT_X] = x;
    send.dtype = node_at(g, x)->dtype;
    g->cursor.label = send.label;
    dispatch.operands[ROUTED_X] = graph_add(g, send);
    dispatch.dtype = DTYPE_F32;
    g->cursor.label = dispatch.label;
    return graph_add(g, dispatch);
}

/* BF16 holds a code times a power of two exactly. */
static void send_codes(Graph *g, const PassContext *cx, Ref ref, Wish wish) {
    Node dispatch = *node_at(g, ref);
    const QuantizedFormat *format = recipe_format(wish.recipe, PART_INPUT);
    graph_cursor_at(g, ref);
    Codes own = cast_tokens(g, cx, node_operand(g, &dispatch, ROUTED_X)->operands[SENT_X], wish);
    Ref scales = send_and_dispatch(g, dispatch, own.scales), codes = send_and_dispatch(g, dispatch, own.codes);
    if (format->block.depth) {
        Extent depth = extent_of(g->sizes, format->block.depth);
        scales = graph_add(g, (Node){OP_REPEAT_COLUMNS, DTYPE_F32, {scales}, .attrs.inner = depth});
        scales = build_slice_along(g, scales, 1, EXTENT_ZERO, dispatch.columns);
    }
    DType dtype = format->rule != SCALE_EXACT && dispatch.dtype == DTYPE_BF16 ? DTYPE_BF16 : DTYPE_F32;
    Ref values = build_binary(g, OP_MUL, dtype, codes, scales);
    node_at(g, ref)->dtype = dtype;
    graph_replace(g, ref, values);
}

void pass_send_codes(Graph *g, PassContext *cx) {
    int count = g->nodes.count;
    Wish *wishes = NEW(g->scratch, Wish, count);
    for (const Node *node = node_at(g, 1); node < g->nodes.items + count; node++)
        for (int i = 0; i < MAX_OPERANDS; i++)
            if (node_operand(g, node, i)->op == OP_DISPATCH)
                note_reader(cx, &wishes[node->operands[i]], node, i);
    for (Ref ref = 1; ref < count; ref++) {
        const Node *node = node_at(g, ref);
        if (node->op != OP_DISPATCH || node->stage != STAGE_FORWARD || !node->operands[ROUTED_OFFSETS])
            continue;
        if (wishes[ref].obstacle) {
            remark_missed(&cx->remarks, node->loc, "the tokens travel in %s: %s", dtype_names[node->dtype],
                          wishes[ref].obstacle);
        } else {
            remark_applied(&cx->remarks, node->loc, "the tokens travel in FP8");
            send_codes(g, cx, ref, wishes[ref]);
        }
    }
    graph_reorder(g, NULL);
}
