/* Puts each GEMM of a linear on FP8 or FP4 operands, by the GEMM's recipe.
 *
 *     %y = matmul(%x, %w)    =>    %a = amax(%x)
 *                                  %s = scale(%a) value=448
 *                                  %q = quantize(%x, %s)
 *                                  %d = div(1, %s)
 *                                  ... the same for %w ...
 *                                  %y = matmul(%q, %qw, _, %d, %dw)
 *
 * A block is small enough to be measured and cast in one go, so for a recipe with blocks those four are one op.
 *
 * Where a global scale stands above those of the blocks, the first, second and fourth make that.
 *
 * Every operand is cast from the unquantized tensor, along its own GEMM's summed axis; the casts that come out equal
 * are left for cse. What backward needs of x and w is cast in the forward stage, so only FP8 is saved.
 *
 * With only the weights in FP8, %x stays as it is, and has no scale.
 *
 * Where the ranks gather an operand, each casts its own tokens, and they gather the codes. */
#include <math.h>
#include <string.h>

#include "base/health.h"
#include "base/training.h"
#include "ir/build.h"
#include "ir/spare_rows.h"
#include "passes/expert_weights.h"
#include "passes/histories.h"
#include "passes/implementations.h"
#include "passes/recipes.h"
#include "passes/shared_weight.h"

typedef struct Quantizer {
    Graph *g;
    PassContext *cx;
    Map fprops;            /* by linear */
    Map histories;         /* by name */
    Map pushes;            /* by the name of the history */
    Map counters;          /* by name */
    Map delayed_parts;     /* by linear: a bit for each Part that a GEMM casts by its history */
    ExpertRecords records; /* of the histories of divided experts */
    Map scaled_by;         /* the history that scales each tensor */
    bool *is_read_wide;    /* by node */
    Ref step_key;          /* of stochastic rounding */
    int32_t draws;         /* the casts that round so */
} Quantizer;

/* One operand of one GEMM. */
typedef struct Cast {
    Operand of;
    const char *linear;
    GemmRole role;
    const RecipeRule *rule;
    const QuantizedFormat *scaling;
    Block block;
    Element element;
    double amax_limit;   /* 0 for none */
    double static_amax;  /* 0 if the tensor is measured */
    bool is_split;       /* over tp */
    bool is_divided;     /* its experts are, over ep */
    bool is_token_shard; /* by its rows: the codes are gathered afterwards */
    bool has_few_rows;   /* and is the input of a GPU's GEMM, each of whose blocks sees them all */
} Cast;

typedef struct Quantized {
    Ref codes, decode_scale;
    Ref amax, scale; /* where the tensor, or each group, has one scale */
    Ref global;      /* decodes too, above the scales of blocks */
    Ref multiplier;  /* `scale`, in the shape of `decode_scale` */
} Quantized;

/* Whether the cast is made when the weights change, and so serves every variant of the plan. */
static bool is_made_ahead(const Quantizer *q, const Cast *cast) {
    return cast->of.part == PART_WEIGHT && is_told_of_changes(q->cx, false);
}

static void move_after_fprop(const Quantizer *q, const char *linear) {
    q->g->cursor.stage = STAGE_FORWARD;
    q->g->cursor.before = map_find_name(&q->fprops, linear) + 1;
}

/* A tensor that comes in chunks records the largest of theirs. That is an amax so that the ranks raise it. */
static void record_chunk_amax(Graph *g, Ref pushed, Ref amax) {
    Cursor outer = g->cursor;
    g->cursor = (Cursor){outer.loc, "amax", STAGE_BACKWARD};
    Ref both = build_unary(g, OP_AMAX, DTYPE_F32,
                           build_binary(g, OP_MAXIMUM, DTYPE_F32, node_at(g, pushed)->operands[1], amax));
    node_at(g, pushed)->operands[1] = both;
    g->cursor = outer;
}

static Ref own_history(Quantizer *q, const Cast *cast, Ref amax) {
    Graph *g = q->g;
    const char *name = arena_format(g->arena, "%s.fp8.%s.amax_history", cast->linear, part_names[cast->of.part]);
    int32_t *history = map_name_slot(g->scratch, &q->histories, name);
    if (*history == NONE) {
        Extent length = extent_of(g->sizes, q->cx->options.amax_history_len);
        int groups = cast->of.groups * (cast->is_divided ? graph_ranks(g, AXES_EP) : 1);
        Shape shape = groups ? shape_2d(extent_of(g->sizes, groups), length) : (Shape){1, {length}};
        *history = graph_add(
            g, (Node){OP_STATE, DTYPE_F32, .shape = shape, .attrs.frozen = is_made_ahead(q, cast), .name = name});
        if (is_training(q->cx) && !cast->is_divided)
            *map_name_slot(g->scratch, &q->pushes, name) = record_amax(g, *history, amax);
    } else if (is_training(q->cx) && !cast->is_divided &&
               sizes_loss_chunk(g->sizes, node_at(g, cast->of.tensor)->rows) != NONE) {
        record_chunk_amax(g, map_find_name(&q->pushes, name), amax);
    }
    if (is_training(q->cx) && cast->is_divided)
        note_expert_amax(g, &q->records, *history, amax);
    return *history;
}

/* Linears that read one tensor all scale it by the first one's history, so they share a cast. Each still records its
 * own, so that the state stays valid if the spec later drops the first. */
static Ref scaling_history(Quantizer *q, const Cast *cast, Ref amax) {
    Ref own = own_history(q, cast, amax);
    int32_t key[] = {graph_storage(q->g, cast->of.tensor), cast->of.part, cast->of.groups, cast->of.offsets};
    int32_t *shared = map_slot(q->g->scratch, &q->scaled_by, key, sizeof key);
    if (*shared == NONE)
        *shared = own;
    Node *history = node_at(q->g, *shared); /* backward comes to the linears last to first, also for work in forward */
    history->before = (Ref)min64(history->before, q->g->cursor.before);
    return *shared;
}

static Ref over_ranks(const Quantizer *q, Ref amax, bool is_split) {
    const char *label = q->g->cursor.label;
    q->g->cursor.label = NULL;
    amax = is_split ? build_over(q->g, OP_ALL_MAX, amax, AXES_TP) : amax;
    q->g->cursor.label = label;
    return amax;
}

/* In a functional plan, forward reads a gradient's history too, so that every backward of one tape scales alike. */
static Ref past_amax(Quantizer *q, const Cast *cast, Ref recorded) {
    Graph *g = q->g;
    Cursor outer = g->cursor;
    bool reads_ahead = q->cx->options.functional && cast->of.part == PART_GRADIENT;
    if (reads_ahead)
        move_after_fprop(q, cast->linear);
    Ref past = scaling_history(q, cast, recorded);
    if (cast->is_divided)
        past = build_own_experts(g, past);
    if (q->cx->options.amax_compute_algo != AMAX_MAX)
        past = build_slice(g, past, EXTENT_ZERO, EXTENT_ONE);
    if (q->cx->options.amax_compute_algo == AMAX_MAX || reads_ahead) /* a slice of everything would be no copy */
        past = build_unary(g, OP_ROW_AMAX, DTYPE_F32, past);
    g->cursor = outer;
    return past;
}

/* With groups the history has a row for each, and so has the result. The amaxes that a step records are this
 * rank's own: the pass `synchronize` raises them all at once. */
static Ref delayed_amax(Quantizer *q, const Cast *cast, Ref current) {
    Graph *g = q->g;
    if (cast->of.groups)
        current = build_reshape(g, current, shape_2d(node_at(g, current)->columns, EXTENT_ONE));
    bool is_cold = !q->cx->steady || is_made_ahead(q, cast);
    Ref shared = over_ranks(q, current, is_cold && cast->is_split);
    Ref past = past_amax(q, cast, is_made_ahead(q, cast) ? shared : current);
    return is_cold ? build_binary(g, OP_POSITIVE_OR, DTYPE_F32, past, shared) : past;
}

/* Whether the amax of the whole tensor can be taken in the GEMM's prologue. It must serve nothing but this cast, which
 * holds for a history too, since inference records none. */
static bool needs_no_launch(const Quantizer *q, const Cast *cast) {
    bool is_measured = !cast->static_amax && !(cast->rule->from_history && q->cx->steady);
    return cast->has_few_rows && is_measured && !cast->is_split && !q->cx->options.health;
}

/* All but the codes. */
static Quantized find_scale(Quantizer *q, const Cast *cast) {
    Graph *g = q->g;
    Node reduction = {cast->block.lines ? OP_COLUMN_AMAX : OP_AMAX,
                      DTYPE_F32,
                      {cast->of.tensor, cast->of.offsets},
                      .attrs.groups = cast->of.groups};
    if (cast->block.lines && cast->of.layout == LAYOUT_K_INNER)
        reduction = (Node){OP_ROW_AMAX, DTYPE_F32, {cast->of.tensor}};
    else if (needs_no_launch(q, cast))
        reduction.op = OP_FEW_ROWS_AMAX;
    g->cursor.label = "amax";
    Ref own_amax = graph_add(g, reduction), amax = own_amax;
    Shape shape = node_at(g, amax)->shape;
    g->cursor.label = "scale";
    double target = cast->element.target;
    if (cast->static_amax > 0) {
        amax = build_broadcast(g, build_constant(g, cast->static_amax), shape, DTYPE_F32);
    } else if (cast->rule->from_history) {
        amax = delayed_amax(q, cast, amax);
        target = ldexp(target, -q->cx->options.margin);
    } else {
        amax = over_ranks(
            q, amax, reduction.op == OP_AMAX ? cast->is_split : reduction.op == OP_COLUMN_AMAX && cast->is_token_shard);
    }
    if (cast->amax_limit > 0)
        amax = build_binary(g, OP_MINIMUM, DTYPE_F32, amax, build_constant(g, cast->amax_limit));
    Ref scale = graph_add(g, (Node){OP_SCALE, DTYPE_F32, {amax}, .attrs.value = target});
    Ref decode_scale = build_reshape(g, build_binary(g, OP_DIV, DTYPE_F32, build_constant(g, 1), scale), shape);
    Ref encode_scale = build_reshape(g, scale, shape);
    if (cast->static_amax > 0) /* as from a checkpoint, which holds only the decode scale */
        encode_scale = build_binary(g, OP_DIV, DTYPE_F32, build_constant(g, 1), decode_scale);
    return (Quantized){0, decode_scale, cast->block.lines ? 0 : own_amax, scale, .multiplier = encode_scale};
}

static Quantized cast_by_scale(Quantizer *q, const Cast *cast) {
    Quantized made = find_scale(q, cast);
    made.codes = build_quantize(q->g, &cast->of, made.multiplier, cast->element.dtype);
    return made;
}

/* In inference each row of an input has its own, so that no request can change another's answer. */
static Quantized find_global_scale(Quantizer *q, Cast cast) {
    cast.block = (Block){cast.of.part == PART_INPUT && !is_training(q->cx) && !cast.static_amax};
    cast.element.target = global_target(cast.scaling);
    q->cx->scales_span_tokens |= cast.of.part == PART_INPUT && !cast.block.lines && !cast.static_amax;
    return find_scale(q, &cast);
}

static Ref find_setting(Graph *g, const char *name, DType dtype) {
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (node_at(g, ref)->attrs.role == ROLE_SETTING && !strcmp(node_at(g, ref)->name, name))
            return ref;
    return graph_add(g, (Node){OP_INPUT, dtype, .attrs.role = ROLE_SETTING, .name = name});
}

static Ref hash_with(Graph *g, Ref key, int32_t number) {
    return build_binary(g, OP_HASH, DTYPE_I32, key, build_cast(g, build_constant(g, number), DTYPE_I32));
}

/* It follows from the key of dropout, whose ops count from 1. Forward saves it, since by a tape's backward that may be
 * another step's. */
static Ref next_key(Quantizer *q) {
    Graph *g = q->g;
    Cursor outer = g->cursor;
    if (!q->step_key) {
        g->cursor = (Cursor){outer.loc, "rounding_key", STAGE_FORWARD};
        find_setting(g, DROPOUT_ACTIVE_NAME, DTYPE_F32); /* the runtime sets both */
        q->step_key = hash_with(g, find_setting(g, DROPOUT_KEY_NAME, DTYPE_I32), 0);
    }
    g->cursor = outer;
    g->cursor.label = "rounding_key";
    return hash_with(g, q->step_key, ++q->draws);
}

/* F16 could overflow. */
static Ref transformed(Graph *g, const Operand *of) {
    DType dtype = node_at(g, of->tensor)->dtype == DTYPE_BF16 ? DTYPE_BF16 : DTYPE_F32;
    g->cursor.label = NULL;
    return graph_add(g, (Node){OP_HADAMARD, dtype, {of->tensor, of->offsets}, .attrs.groups = of->groups});
}

static Quantized cast_by_blocks(Quantizer *q, Cast cast) {
    Graph *g = q->g;
    if (cast.rule->transforms_for_wgrad && cast.role == GEMM_WGRAD)
        cast.of.tensor = transformed(g, &cast.of);
    Quantized global = cast.scaling->has_tensor_scale ? find_global_scale(q, cast) : (Quantized){0};
    Ref key = cast.rule->is_stochastic && cast.of.part == PART_GRADIENT ? next_key(q) : 0;
    Attrs attrs = {.value = cast.element.target,
                   .groups = cast.of.groups,
                   .blocking = {cast.block, cast.of.layout == LAYOUT_K_OUTER},
                   .rule = rounded_as(cast.scaling->rule, q->cx->options.mx_rounding)};
    if (cast.is_token_shard && !attrs.blocking.down)
        attrs.blocking.layout = SCALES_BY_ROW;
    if (blocking_rows(attrs.blocking) == 1 && node_at(g, global.multiplier)->shape.rank != 1)
        attrs.groups = 0; /* a row's blocks are the same whichever group it is in */
    g->cursor.label = "quantize";
    Ref codes = graph_add(g, (Node){OP_QUANTIZE_BLOCKS,
                                    cast.element.dtype,
                                    {cast.of.tensor, attrs.groups ? cast.of.offsets : 0, global.multiplier, key},
                                    .attrs = attrs});
    attrs.index = 1;
    return (Quantized){codes, graph_add(g, (Node){OP_RESULT, cast.scaling->scale_type, {codes}, .attrs = attrs}),
                       .global = global.decode_scale};
}

/* Each tensor of a linear has one set of counters, which watch its first cast, or the one that is delayed, since
 * that can saturate. Finer scales never pass the format's
 * range, so for those the counters get the tensor's amax and the smallest scale, which is that amax's. */
static void watch_cast(Quantizer *q, const Cast *cast, Quantized made) {
    Graph *g = q->g;
    const char *name = arena_format(g->arena, "%s.fp8.%s" HEALTH_ENDING, cast->linear, part_names[cast->of.part]);
    Ref *counters = map_name_slot(g->scratch, &q->counters, name);
    int32_t delayed = map_find_name(&q->delayed_parts, cast->linear);
    if (*counters != NONE || (delayed != NONE && delayed >> cast->of.part & 1 && !cast->rule->from_history))
        return;
    g->cursor.label = "health";
    if (!made.amax)
        made.amax = graph_add(
            g, (Node){OP_AMAX, DTYPE_F32, {cast->of.tensor, cast->of.offsets}, .attrs.groups = cast->of.groups});
    if (cast->is_divided) /* a copy, since `synchronize` would raise the amax to that of other ranks' experts */
        made.amax = build_unary(g, OP_CAST, DTYPE_F32, made.amax);
    g->cursor = (Cursor){g->cursor.loc, "health", STAGE_UPDATE};
    if (cast->block.lines)
        made.scale = graph_add(g, (Node){OP_SCALE, DTYPE_F32, {made.amax}, .attrs.value = cast->element.target});
    Extent groups = node_at(g, made.amax)->columns;
    Shape column = shape_2d(groups, EXTENT_ONE);
    *counters =
        graph_add(g, (Node){OP_COUNTERS, DTYPE_F32, .shape = shape_2d(groups, extent_of(g->sizes, HEALTH_COLUMNS)),
                            .attrs.role = ROLE_HEALTH, .name = name});
    Node tally = {
        OP_TALLY, DTYPE_F32, {*counters}, .attrs.value = dtype_largest(cast->element.dtype) * SATURATION_SLACK};
    tally.operands[1] = build_reshape(g, made.amax, column);
    tally.operands[2] = build_reshape(g, made.scale, column);
    graph_add(g, (Node){OP_ASSIGN, DTYPE_F32, {*counters, graph_add(g, tally)}});
}

/* A gradient is cast both ways at once. Unless one cast serves both, that is as many bytes as 16 bits. */
static bool gathers_codes(const Quantizer *q, const Cast *cast) {
    Ref source = graph_storage(q->g, cast->of.tensor);
    const Node *gather = node_at(q->g, source), *seen = node_at(q->g, cast->of.tensor);
    return dtype_is_fp8(cast->element.dtype) && gather->op == OP_ALL_GATHER && !q->is_read_wide[source] &&
           gather->columns == seen->columns && extent_is_constant(q->g->sizes, seen->columns) && !cast->of.groups &&
           cast->of.part != PART_WEIGHT &&
           (!cast->block.lines || cast->of.part == PART_INPUT || gather->dtype == DTYPE_F32);
}

/* In the GEMM's own stage, so that only the rank's shard is saved for backward. */
static Quantized gather_codes(Quantizer *q, const Cast *cast, Quantized shard, Ref gemm) {
    Graph *g = q->g;
    graph_cursor_at(g, gemm);
    g->cursor.label = NULL;
    Quantized whole = {build_all_gather(g, shard.codes, false), shard.decode_scale};
    Node scales = *node_at(g, shard.decode_scale);
    if (cast->block.depth || (cast->block.lines && cast->of.layout == LAYOUT_K_INNER))
        whole.decode_scale = graph_add(g, (Node){OP_ALL_GATHER,
                                                 scales.dtype,
                                                 {shard.decode_scale},
                                                 .attrs = {.over = AXES_TP,
                                                           .size = node_at(g, whole.codes)->rows,
                                                           .blocking = scales.attrs.blocking}});
    remark_applied(&q->cx->remarks, g->cursor.loc, "%s gathers its operand in FP8",
                   gemm_role_names[node_at(g, gemm)->attrs.gemm]);
    return whole;
}

static void quantize_operand(Quantizer *q, Ref gemm, int side, Recipe recipe, Format format) {
    Graph *g = q->g;
    Node node = *node_at(g, gemm);
    Cast cast = {matmul_operand(&node, side), node.name, node.attrs.gemm, &recipe_rules[recipe]};
    if (recipe == RECIPE_NONE || dtype_is_code(node_at(g, cast.of.tensor)->dtype))
        return;
    bool is_shared = cast.of.part == PART_WEIGHT && shares_codes(q->cx, &node);
    if (is_shared) { /* it is cast once, so it needs no history */
        cast.of.layout = LAYOUT_K_INNER;
        cast.rule = &recipe_rules[cast.rule->from_history ? RECIPE_TENSORWISE : recipe];
    }
    cast.scaling = recipe_format(recipe, cast.of.part);
    cast.block = cast.scaling->block;
    if (cast.rule->has_square_blocks && cast.of.part == PART_WEIGHT && is_training(q->cx) && !is_shared)
        cast.block.lines = cast.block.depth;
    cast.element = recipe_element(recipe, format, cast.of.part);
    cast.amax_limit = cast.of.part == PART_INPUT ? node.attrs.amax_limit : 0;
    cast.static_amax = cast.of.part == PART_INPUT ? node.attrs.value : 0;
    q->cx->scales_span_tokens |= cast.of.part == PART_INPUT && !cast.block.lines && !cast.static_amax;
    cast.has_few_rows = side == MATMUL_A && !q->cx->options.no_fuse && q->cx->target->architecture &&
                        !why_not_few_rows_in_any_type(g, q->cx, &node);
    cast.is_divided = has_divided_experts(g, &node);
    cast.is_token_shard = gathers_codes(q, &cast);
    Part whole_part = node.attrs.parallel == PARALLEL_COLUMN ? PART_INPUT : PART_GRADIENT;
    cast.is_split =
        cast.is_token_shard || (graph_ranks(g, AXES_TP) > 1 && node.attrs.parallel && cast.of.part != whole_part);
    if (cast.is_token_shard)
        cast.of.tensor = node_at(g, graph_storage(g, cast.of.tensor))->operands[0];
    else if (node_at(g, graph_storage(g, cast.of.tensor))->op == OP_ALL_GATHER)
        remark_missed(&q->cx->remarks, node.loc, "%s gathers its operand before the cast: %s",
                      gemm_role_names[node.attrs.gemm],
                      dtype_is_fp8(cast.element.dtype) ? "FP8 would not be fewer bytes" : "no collective moves FP4");
    graph_cursor_at(g, gemm);
    if (node.stage == STAGE_BACKWARD && cast.of.part != PART_GRADIENT &&
        node_at(g, cast.of.tensor)->stage != STAGE_BACKWARD)
        move_after_fprop(q, node.name);
    Quantized result = cast.block.depth ? cast_by_blocks(q, cast) : cast_by_scale(q, &cast);
    if (q->cx->options.health)
        watch_cast(q, &cast, result);
    if (cast.is_token_shard)
        result = gather_codes(q, &cast, result, gemm);
    node_at(g, gemm)->operands[side] = result.codes;
    node_at(g, gemm)->operands[MATMUL_A_SCALE + side] = result.decode_scale;
    node_at(g, gemm)->operands[MATMUL_A_GLOBAL + side] = result.global;
}

/* The cast is Fprop's again, which cse then finds. */
static void share_weight(Quantizer *q, Ref dgrad) {
    Node node = *node_at(q->g, dgrad);
    if (node_operand(q->g, &node, MATMUL_B)->stage == STAGE_BACKWARD ||
        dtype_is_code(node_operand(q->g, &node, MATMUL_B)->dtype))
        return; /* it has a checkpoint's codes */
    Recipe recipe = gemm_recipe(q->cx, &node, GEMM_FPROP);
    quantize_operand(q, dgrad, MATMUL_B, recipe, linear_format(q->cx, &node, recipe));
    Ref *operands = node_at(q->g, dgrad)->operands;
    WeightCodes weight = {operands[MATMUL_B], operands[MATMUL_B_SCALE], operands[MATMUL_B_GLOBAL]};
    operands[MATMUL_B_GLOBAL] = 0;
    give_codes_to_dgrad(q->g, q->cx, dgrad, weight);
}

static void quantize_gemm(Quantizer *q, Ref gemm) {
    Node node = *node_at(q->g, gemm);
    Recipe recipe = linear_recipe(q->cx, &node);
    bool is_fprop = node.attrs.gemm == GEMM_FPROP,
         is_remarked = is_fprop || recipe != gemm_recipe(q->cx, &node, GEMM_FPROP);
    const char *subject = is_fprop ? node_label(&node) : gemm_role_names[node.attrs.gemm];
    if (node.stage == STAGE_FORWARD)
        *map_name_slot(q->g->scratch, &q->fprops, node.name) = gemm;
    else if (node.attrs.gemm == GEMM_DGRAD && shares_codes(q->cx, &node)) /* a loss in chunks runs Fprop there too */
        share_weight(q, gemm);
    if (recipe == RECIPE_NONE) {
        if (is_remarked)
            remark_missed(&q->cx->remarks, node.loc, "%s stays in %s: %s asks for the recipe none", subject,
                          dtype_names[node_operand(q->g, &node, MATMUL_A)->dtype], recipe_chooser(q->cx, &node));
        return;
    }
    Format format = linear_format(q->cx, &node, recipe);
    if (format == FORMAT_HIF8 && recipe != RECIPE_TENSORWISE) {
        diag_error_at(q->g->diag, node.loc,
                      "%s: the format hif8 works only with the recipe tensorwise, and the recipe is %s",
                      node_label(&node), recipe_names[recipe]);
        return;
    }
    Element element = recipe_element(recipe, format, PART_WEIGHT);
    if (is_remarked) {
        remark_applied(&q->cx->remarks, node.loc, "%s %s %s: %s, %s", subject,
                       input_recipe(q->cx, &node) == RECIPE_NONE ? "has only its weight in" : "runs in",
                       recipes_codes(1 << recipe), recipe_names[recipe],
                       dtype_is_fp8(element.dtype) ? format_names[format] : dtype_names[element.dtype]);
    }
    quantize_operand(q, gemm, MATMUL_A, input_recipe(q->cx, &node), format);
    quantize_operand(q, gemm, MATMUL_B, recipe, format);
}

static bool *find_wide_reads(const Graph *g, const PassContext *cx) {
    bool *is_read = NEW(g->scratch, bool, g->nodes.count);
    for (const Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++) {
        bool casts =
            node->op == OP_MATMUL && linear_recipe(cx, node) != RECIPE_NONE && input_recipe(cx, node) != RECIPE_NONE;
        casts &= node->attrs.gemm != GEMM_DGRAD || !shares_codes(cx, node); /* which may scale its gradient first */
        for (int i = casts ? MATMUL_BIAS : 0; i < MAX_OPERANDS && node_does_work(node); i++)
            is_read[graph_storage(g, node->operands[i])] = true;
    }
    return is_read;
}

static Map find_delayed_parts(const Graph *g, const PassContext *cx) {
    Map found = {0};
    for (const Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++)
        if (node->op == OP_MATMUL && recipe_rules[linear_recipe(cx, node)].from_history) {
            int32_t *parts = map_name_slot(g->scratch, &found, node->name);
            *parts = (*parts == NONE ? 0 : *parts) | 1 << matmul_operand(node, MATMUL_A).part |
                     1 << matmul_operand(node, MATMUL_B).part;
        }
    return found;
}

void pass_quantize(Graph *g, PassContext *cx) {
    Quantizer q = {g, cx, .delayed_parts = find_delayed_parts(g, cx), .is_read_wide = find_wide_reads(g, cx)};
    cx->precision = summarize_precision(g, cx);
    cx->weight_bytes = count_weight_bytes(g, cx);
    for (Ref ref = 1, count = g->nodes.count; ref < count; ref++)
        if (node_at(g, ref)->op == OP_MATMUL)
            quantize_gemm(&q, ref);
    record_expert_amaxes(g, &q.records);
    protect_histories(g, cx);
    graph_reorder(g, NULL);
}
