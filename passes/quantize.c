/* Puts each GEMM of a linear on FP8 operands, by the linear's recipe.
 *
 *     %y = matmul(%x, %w)    =>    %a = amax(%x)
 *                                  %s = scale(%a) value=448
 *                                  %q = quantize(%x, %s)
 *                                  %d = div(1, %s)
 *                                  ... the same for %w ...
 *                                  %y = matmul(%q, %qw, _, %d, %dw)
 *
 * Every operand is cast from the unquantized tensor, along its own GEMM's summed axis; the casts that come out equal
 * are left for cse. What backward needs of x and w is cast in the forward stage, so only FP8 is saved. */
#include <math.h>

#include "ir/build.h"
#include "passes/passes.h"

typedef enum Granularity { PER_TENSOR, PER_SUMMED_LINE } Granularity;

typedef struct RecipeRule {
    Granularity granularity;
    bool from_history;
    Format default_format;
} RecipeRule;

static const RecipeRule recipe_rules[] = {
    [RECIPE_DELAYED] = {PER_TENSOR, true, FORMAT_HYBRID},
    [RECIPE_TENSORWISE] = {PER_TENSOR, false, FORMAT_HYBRID},
    [RECIPE_ROWWISE] = {PER_SUMMED_LINE, false, FORMAT_E4M3},
};

/* The three tensors of a linear. */
typedef enum Part { PART_INPUT, PART_WEIGHT, PART_GRADIENT, PART_COUNT } Part;

static const char *const part_names[PART_COUNT] = {"input", "weight", "grad_output"};

static const Part gemm_parts[GEMM_ROLE_COUNT][2] = {
    [GEMM_FPROP] = {PART_INPUT, PART_WEIGHT},
    [GEMM_DGRAD] = {PART_GRADIENT, PART_WEIGHT},
    [GEMM_WGRAD] = {PART_GRADIENT, PART_INPUT},
};

static const DType element_types[][PART_COUNT] = {
    [FORMAT_E4M3] = {DTYPE_E4M3, DTYPE_E4M3, DTYPE_E4M3},
    [FORMAT_HYBRID] = {DTYPE_E4M3, DTYPE_E4M3, DTYPE_E5M2},
};

typedef struct Quantizer {
    Graph *g;
    PassContext *cx;
    Map fprops;    /* by linear */
    Map histories; /* by name */
    Map scaled_by; /* the history that scales each tensor */
} Quantizer;

/* One operand of one GEMM. */
typedef struct Cast {
    Ref tensor;
    Layout layout;
    Part part;
    const char *linear;
} Cast;

static void record_amax(Graph *g, Ref history, Ref amax) {
    Cursor outer = g->cursor;
    g->cursor = (Cursor){outer.loc, "record_amax", STAGE_UPDATE};
    Ref pushed = graph_add(g, (Node){OP_PUSH_AMAX, DTYPE_F32, {history, amax}});
    graph_add(g, (Node){OP_ASSIGN, DTYPE_F32, {history, pushed}});
    g->cursor = outer;
}

static Ref own_history(Quantizer *q, const Cast *cast, Ref amax) {
    Graph *g = q->g;
    const char *name = arena_format(g->arena, "%s.fp8.%s.amax_history", cast->linear, part_names[cast->part]);
    int32_t *history = map_name_slot(g->arena, &q->histories, name);
    if (*history == NONE) {
        Shape shape = {1, {extent_of(g->sizes, q->cx->history_length)}};
        *history = graph_add(g, (Node){OP_STATE, DTYPE_F32, .shape = shape, .name = name});
        if (q->cx->train)
            record_amax(g, *history, amax);
    }
    return *history;
}

/* Linears that read one tensor all scale it by the first one's history, so they share a cast. Each still records its
 * own, so that the state stays valid if the spec later drops the first. */
static Ref scaling_history(Quantizer *q, const Cast *cast, Ref amax) {
    Ref own = own_history(q, cast, amax);
    int32_t key[] = {graph_storage(q->g, cast->tensor), cast->part};
    int32_t *shared = map_slot(q->g->arena, &q->scaled_by, key, sizeof key);
    if (*shared == NONE)
        *shared = own;
    return *shared;
}

static Ref delayed_amax(Quantizer *q, const Cast *cast, Ref current) {
    Ref history = scaling_history(q, cast, current);
    Ref past = q->cx->amax_rule == AMAX_MAX ? build_unary(q->g, OP_ROW_AMAX, DTYPE_F32, history)
                                            : build_slice(q->g, history, EXTENT_ZERO, EXTENT_ONE);
    return q->cx->steady ? past : build_binary(q->g, OP_POSITIVE_OR, DTYPE_F32, past, current);
}

static Ref build_scale(Quantizer *q, const Cast *cast, const RecipeRule *rule, DType element) {
    Graph *g = q->g;
    Op reduce = rule->granularity == PER_TENSOR  ? OP_AMAX
                : cast->layout == LAYOUT_K_INNER ? OP_ROW_AMAX
                                                 : OP_COLUMN_AMAX;
    g->cursor.label = "amax";
    Ref amax = build_unary(g, reduce, DTYPE_F32, cast->tensor);
    g->cursor.label = "scale";
    double target = fp8_max(element);
    if (rule->from_history) {
        amax = delayed_amax(q, cast, amax);
        target = ldexp(target, -q->cx->margin);
    }
    return graph_add(g, (Node){OP_SCALE, DTYPE_F32, {amax}, .attrs.value = target});
}

static void quantize_operand(Quantizer *q, Ref gemm, int side, const RecipeRule *rule, Format format) {
    Graph *g = q->g;
    Node node = *node_at(g, gemm);
    Cast cast = {node.operands[side], side == MATMUL_A ? node.attrs.a_layout : node.attrs.b_layout,
                 gemm_parts[node.attrs.gemm][side], node.name};
    graph_cursor_at(g, gemm);
    if (node.attrs.gemm != GEMM_FPROP && cast.part != PART_GRADIENT) {
        g->cursor.stage = STAGE_FORWARD;
        g->cursor.before = map_find_name(&q->fprops, node.name) + 1;
    }
    DType element = element_types[format][cast.part];
    Ref scale = build_scale(q, &cast, rule, element);
    Ref decode_scale = build_binary(g, OP_DIV, DTYPE_F32, build_constant(g, 1), scale);
    g->cursor.label = NULL;
    Ref codes = graph_add(g, (Node){OP_QUANTIZE, element, {cast.tensor, scale}});
    node_at(g, gemm)->operands[side] = codes;
    node_at(g, gemm)->operands[MATMUL_A_SCALE + side] = decode_scale;
}

static void quantize_gemm(Quantizer *q, Ref gemm) {
    Node node = *node_at(q->g, gemm);
    Recipe recipe = node.attrs.recipe ? (Recipe)node.attrs.recipe : q->cx->recipe;
    if (recipe == RECIPE_NONE) {
        if (node.attrs.gemm == GEMM_FPROP)
            remark_missed(&q->cx->remarks, node.loc, "linear stays in %s: %s asks for the recipe none",
                          dtype_names[node.dtype], node.attrs.recipe ? "the spec" : "the compile option");
        return;
    }
    const RecipeRule *rule = &recipe_rules[recipe];
    Format format = node.attrs.format ? (Format)node.attrs.format
                    : q->cx->format   ? q->cx->format
                                      : rule->default_format;
    if (node.attrs.gemm == GEMM_FPROP) {
        *map_name_slot(q->g->arena, &q->fprops, node.name) = gemm;
        remark_applied(&q->cx->remarks, node.loc, "linear runs in FP8: %s, %s", recipe_names[recipe],
                       format_names[format]);
    }
    quantize_operand(q, gemm, MATMUL_A, rule, format);
    quantize_operand(q, gemm, MATMUL_B, rule, format);
}

void pass_quantize(Graph *g, PassContext *cx) {
    Quantizer q = {g, cx};
    for (Ref ref = 1, count = g->nodes.count; ref < count; ref++)
        if (node_at(g, ref)->op == OP_MATMUL)
            quantize_gemm(&q, ref);
    graph_reorder(g, NULL);
}
