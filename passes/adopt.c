/* Lets a linear multiply the very codes and scales that a checkpoint stores, where its recipe has blocks of that shape.
 *
 *     %w = param "w" : bf16[n, k]           %w = param "w" : e4m3[n, k]
 *     %y = matmul(%x, %w)             =>    %d = param "w_scale" : f32[n, 1]
 *                                           %y = matmul(%x, %w, _, _, %d) recipe=rowwise
 *
 * So can a stack of weights that are stored alike, whose scales are then stacked too, and the transpose of either. FP4
 * codes are a view of a param of bytes. Any other stored weight keeps the spec's type, and is dequantized as it loads.
 * A shard of a weight takes the scales that go with its codes. */
#include <string.h>

#include "ir/build.h"
#include "passes/recipes.h"
#include "passes/shared_weight.h"
#include "passes/stored_scales.h"

typedef struct Adopter {
    Graph *g;
    PassContext *cx;
    const StoredWeight **stored;       /* by param */
    const StoredWeight *const **peers; /* the same, for one that has peers */
    const char **obstacle;             /* by the first param of a weight: why its codes cannot be used */
    Ref *codes;                        /* the same: they, as its linears read them; 0 until one has */
    ScaleBuilder scales;
} Adopter;

typedef struct Adoptee {
    Ref ref, first; /* the matmul, and the first param of its weight */
    StoredLinear linear;
    Ref dgrad; /* or 0 */
} Adoptee;

typedef VEC(Adoptee) Adoptees;

/* Divided experts have a Dgrad for each chunk of their tokens. */
static const char *dgrad_key(const Graph *g, const Node *matmul) {
    return arena_format(g->scratch, "%d %s", matmul->attrs.index, matmul->name);
}

/* ---- Which weights can keep their codes */

static bool are_scales_alike(const StoredScale *a, const StoredScale *b) {
    return !a->name == !b->name && a->dtype == b->dtype && a->divides == b->divides && a->rank == b->rank &&
           !memcmp(a->shape, b->shape, (size_t)a->rank * sizeof *a->shape);
}

static bool are_alike(const StoredWeight *a, const StoredWeight *b) {
    return a->dtype == b->dtype && a->block.lines == b->block.lines && a->block.depth == b->block.depth &&
           a->axes == b->axes && a->inputs == b->inputs && are_scales_alike(&a->scale, &b->scale) &&
           are_scales_alike(&a->input_scale, &b->input_scale) && are_scales_alike(&a->global_scale, &b->global_scale);
}

/* All ranks run one graph, so a param can keep its codes only if its peers are stored as it is. */
static void find_peers(Adopter *a, const Map *by_name, Ref ref) {
    const char *const *names = sizes_peers(a->g->sizes, node_at(a->g, ref)->attrs.peers);
    const StoredWeight **peers = NEW(a->g->scratch, const StoredWeight *, graph_ranks(a->g, AXES_EP));
    a->peers[ref] = peers;
    for (int rank = 0; rank < graph_ranks(a->g, AXES_EP) && a->stored[ref]; rank++) {
        int index = map_find_name(by_name, names[rank]);
        if (index != NONE && are_alike(&a->cx->stored[index], a->stored[ref]))
            peers[rank] = &a->cx->stored[index];
        else
            a->stored[ref] = NULL;
    }
}

static void find_stored(Adopter *a) {
    Map by_name = {0};
    for (int i = 0; i < a->cx->stored_count; i++)
        *map_name_slot(a->g->scratch, &by_name, a->cx->stored[i].name) = i;
    for (Ref ref = 1; ref < a->g->nodes.count; ref++) {
        const Node *node = node_at(a->g, ref);
        int index = node->op == OP_PARAM ? map_find_name(&by_name, node->name) : NONE;
        a->stored[ref] = index == NONE ? NULL : &a->cx->stored[index];
        if (a->stored[ref] && node->attrs.peers)
            find_peers(a, &by_name, ref);
    }
}

static bool can_be_read_so(const StoredWeight *stored, bool is_transposed) {
    if (stored->axes != STORED_AS_DECLARED)
        return is_transposed;
    return !is_transposed || stored->block.lines == stored->block.depth;
}

/* False if the matmul has no weight whose stored form could be its own. */
static bool describe_linear(const Adopter *a, Ref ref, Adoptee *adoptee) {
    const Graph *g = a->g;
    const Node *matmul = node_at(g, ref);
    Ref first = graph_origin(g, matmul->operands[MATMUL_B]);
    const Node *param = node_at(g, first);
    StoredLinear l = {*matmul,
                      node_operand(g, matmul, MATMUL_B)->columns,
                      *param,
                      &a->stored[first],
                      stack_count(g, param),
                      operand_storage(g, matmul, MATMUL_B)->op == OP_TRANSPOSE};
    l.peers = param->attrs.peers ? &a->peers[first] : NULL;
    l.expert_ranks = l.peers ? 1 : graph_ranks(g, param->attrs.sharded & AXES_EP);
    l.param.attrs.sharded &= ~AXES_EP;
    *adoptee = (Adoptee){ref, first, l};
    for (int i = 0; i < l.count; i++)
        if (!l.stored[i] || !are_alike(l.stored[i], l.stored[0]))
            return false;
    return can_be_read_so(l.stored[0], l.is_transposed) && (l.stored[0]->inputs || (l.count == 1 && !l.is_transposed));
}

/* Whether each matrix of the params is one group's weight, with no reshape across their rows. */
static bool has_linears_shape(const Graph *g, const StoredLinear *l) {
    const Shape *shape = &l->param.shape;
    const Node *last = operand_storage(g, &l->matmul, MATMUL_B);
    int groups = l->matmul.attrs.groups;
    if (shape->rank != 2 + (groups && !node_is_viewed(&l->param)) || (node_is_viewed(&l->param) && l->count != groups))
        return false;
    Extent lines = shape->axes[shape->rank - 2 + l->is_transposed],
           depth = shape->axes[shape->rank - 1 - l->is_transposed];
    bool keeps_matrices =
        !l->is_transposed || (last->columns == depth && last->shape.axes[last->shape.rank - 2] == lines);
    return lines == l->matmul.columns && depth == l->depth && keeps_matrices;
}

static const char *find_obstacle(const Adopter *a, const StoredLinear *l) {
    const StoredWeight *stored = l->stored[0];
    Recipe recipe = linear_recipe(a->cx, &l->matmul);
    if (recipe == RECIPE_NONE)
        return "its linear is not quantized";
    const QuantizedFormat *format = recipe_format(recipe, PART_WEIGHT);
    Block wanted = format->block;
    bool fits = dtype_is_fp4(format->codes) == dtype_is_fp4(stored->dtype) && wanted.depth == stored->block.depth &&
                (wanted.depth || !stored->block.lines || wanted.lines);
    if (!fits || linear_format(a->cx, &l->matmul, recipe) == FORMAT_HIF8)
        return "its linear's recipe or format is not the checkpoint's";
    return has_linears_shape(a->g, l) ? why_scales_misfit(a->g, l) : "its shape is not the linear's";
}

static void follow_checkpoint(const PassContext *cx, Node *matmul, const StoredWeight *stored) {
    if (!cx->follows_checkpoint || matmul->attrs.recipe || own_recipe(cx, matmul, GEMM_FPROP) ||
        (matmul->attrs.groups && cx->options.no_use_gmm_fp8))
        return;
    matmul->attrs.recipe = stored_recipe(stored);
    matmul->attrs.input_recipe = stored->inputs == matmul->attrs.recipe ? RECIPE_UNSET : stored->inputs;
    matmul->attrs.amax_limit = stored->input_limit;
}

static void note_obstacle(Adopter *a, Ref first, const Node *user, const char *obstacle) {
    if (!a->stored[first] || !obstacle || a->obstacle[first])
        return;
    a->obstacle[first] = obstacle;
    remark_missed(&a->cx->remarks, user->loc, "a stored %s weight is dequantized as it loads: %s",
                  recipes_codes(1 << stored_recipe(a->stored[first])), obstacle);
}

static Adoptees find_adoptees(Adopter *a) {
    Graph *g = a->g;
    Adoptees adoptees = {0};
    Map latest = {0}; /* by dgrad_key, which the chunks of a loss share: the last Fprop so far */
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        Node *node = node_at(g, ref);
        bool is_on_the_way = node->op == OP_TRANSPOSE && node_is_param(operand_storage(g, node, 0));
        for (int i = 0; i < MAX_OPERANDS && node_does_work(node) && !is_on_the_way; i++)
            if (node->op != OP_MATMUL || i != MATMUL_B)
                note_obstacle(a, graph_origin(g, node->operands[i]), node, "it is not only a linear's weight");
        Adoptee adoptee;
        bool can_follow = adoptees.count && node->op == OP_MATMUL && node->attrs.gemm == GEMM_DGRAD;
        int fprop = can_follow ? map_find_name(&latest, dgrad_key(g, node)) : NONE;
        if (fprop != NONE)
            adoptees.items[fprop].dgrad = ref;
        if (node->op != OP_MATMUL || node->attrs.gemm != GEMM_FPROP)
            continue;
        if (!describe_linear(a, ref, &adoptee)) {
            note_obstacle(a, adoptee.first, node,
                          adoptee.linear.count > 1
                              ? "the weights of its stack are not stored alike, in rows of the linear's"
                              : "its scales do not follow the linear's rows");
            continue;
        }
        follow_checkpoint(a->cx, node, adoptee.linear.stored[0]);
        adoptee.linear.matmul = *node;
        note_obstacle(a, adoptee.first, node, find_obstacle(a, &adoptee.linear));
        *map_name_slot(g->scratch, &latest, dgrad_key(g, node)) = adoptees.count;
        PUSH(g->scratch, adoptees, adoptee);
    }
    return adoptees;
}

/* Also by way of what sharding or the spec has put in between. */
static bool reads_stored_weight(const Adopter *a, const Node *matmul) {
    Ref ref = matmul->operands[MATMUL_B];
    while (ref && node_at(a->g, ref)->op != OP_PARAM)
        ref = node_at(a->g, ref)->operands[0];
    return a->stored[ref];
}

static void count_dequantized(const Adopter *a) {
    a->cx->recast_count = a->cx->widened_count = 0;
    for (const Node *node = node_at(a->g, 1); node < a->g->nodes.items + a->g->nodes.count; node++) {
        Ref first = graph_origin(a->g, node->operands[MATMUL_B]);
        if (node->op != OP_MATMUL || node->attrs.gemm != GEMM_FPROP || node->attrs.index ||
            !reads_stored_weight(a, node) || (a->stored[first] && !a->obstacle[first]))
            continue;
        bool is_wide = linear_recipe(a->cx, node) == RECIPE_NONE;
        a->cx->widened_count += is_wide;
        a->cx->recast_count += !is_wide;
    }
}

/* ---- Using them */

/* A row of FP4 has a byte for two codes. Transposed ones have an axis more, for the bytes of each block. */
static void declare_as_bytes(Graph *g, const StoredLinear *l, Node *param) {
    int last = param->shape.rank - 1, codes = l->stored[0]->axes == STORED_TRANSPOSED ? l->stored[0]->block.depth : 2;
    param->dtype = DTYPE_U8;
    param->shape.axes[last - 1] = l->matmul.columns;
    param->shape.axes[last] = extent_div(g->sizes, l->depth, extent_of(g->sizes, codes));
    if (codes > 2)
        param->shape.axes[param->shape.rank++] = extent_of(g->sizes, codes / 2);
    if (l->param.attrs.sharded)
        shard_as_weight(g, l, param, last - 1 + split_side(l), split_side(l) == ALONG_DEPTH ? codes : 1);
    param->attrs.size = extent_of(g->sizes, l->count);
}

/* New params take the places of the old, and so of all that lay between those and the linears. */
static Ref declare_codes(const Adopter *a, const Adoptee *adoptee) {
    Graph *g = a->g;
    const StoredLinear *l = &adoptee->linear;
    DType dtype = l->stored[0]->dtype;
    Ref first = g->nodes.count;
    for (Ref ref = adoptee->first; ref < adoptee->first + l->count; ref++) {
        Node param = *node_at(g, ref);
        param.dtype = dtype;
        if (dtype_is_fp4(dtype))
            declare_as_bytes(g, l, &param);
        graph_cursor_at(g, ref);
        g->cursor.before = adoptee->first;
        graph_add(g, param);
    }
    if (!node_is_viewed(node_at(g, first)))
        return first;
    Extent groups = extent_of(g->sizes, max64(l->matmul.attrs.groups, 1));
    bool runs_down = l->is_transposed && !dtype_is_fp4(dtype);
    Extent rows = runs_down ? l->depth : l->matmul.columns, columns = runs_down ? l->matmul.columns : l->depth;
    return graph_add(g, (Node){OP_PARAM_VIEW, dtype, {first}, shape_2d(extent_mul(g->sizes, groups, rows), columns)});
}

static Ref build_codes(Adopter *a, const Adoptee *adoptee) {
    Graph *g = a->g;
    const StoredLinear *l = &adoptee->linear;
    if (!a->codes[adoptee->first])
        a->codes[adoptee->first] = declare_codes(a, adoptee);
    Ref codes = a->codes[adoptee->first];
    graph_cursor_at(g, adoptee->ref);
    g->cursor.label = NULL;
    if (l->is_transposed && l->stored[0]->axes != STORED_TRANSPOSED) {
        Shape shape = node_at(g, operand_storage(g, &l->matmul, MATMUL_B)->operands[0])->shape;
        codes = build_unary(g, OP_TRANSPOSE, l->stored[0]->dtype, build_reshape(g, codes, shape));
    }
    return build_reshape(g, codes, node_operand(g, &l->matmul, MATMUL_B)->shape);
}

/* Gives the Fprop with them in place of its weight. */
static Node with_codes(Adopter *a, const Adoptee *adoptee) {
    const StoredLinear *l = &adoptee->linear;
    Node matmul = l->matmul;
    matmul.operands[MATMUL_B] = build_codes(a, adoptee);
    a->g->cursor.label = "scale";
    bool by_line =
        has_line_scales(l, OF_WEIGHT) || (linear_recipe(a->cx, &matmul) == RECIPE_ROWWISE && !matmul.attrs.groups);
    matmul.operands[MATMUL_B_SCALE] = l->stored[0]->block.depth ? build_block_scales(&a->scales, l)
                                      : by_line                 ? build_line_scales(&a->scales, l, OF_WEIGHT)
                                                                : build_group_scales(&a->scales, l, OF_WEIGHT);
    if (l->stored[0]->global_scale.name)
        matmul.operands[MATMUL_B_GLOBAL] = has_line_scales(l, GLOBAL_OF_WEIGHT)
                                               ? build_line_scales(&a->scales, l, GLOBAL_OF_WEIGHT)
                                               : build_group_scales(&a->scales, l, GLOBAL_OF_WEIGHT);
    return matmul;
}

/* A Dgrad gets scales of its own, since a later pass lays those of a GEMM out as its library wants. */
static void adopt_weight(Adopter *a, const Adoptee *adoptee) {
    Node matmul = with_codes(a, adoptee);
    *node_at(a->g, adoptee->ref) = matmul;
    remark_applied(&a->cx->remarks, matmul.loc, "the weight keeps the checkpoint's codes and scales");
    if (!adoptee->dgrad)
        return;
    matmul = with_codes(a, adoptee);
    const Ref *operands = matmul.operands;
    give_codes_to_dgrad(a->g, a->cx, adoptee->dgrad,
                        (WeightCodes){operands[MATMUL_B], operands[MATMUL_B_SCALE], operands[MATMUL_B_GLOBAL]});
}

static bool takes_static_scale(const Adopter *a, const StoredLinear *l) {
    const StoredWeight *stored = l->stored[0];
    Recipe recipe = dtype_is_fp4(stored->dtype) ? RECIPE_NVFP4 : RECIPE_TENSORWISE;
    int64_t count = stored_scale_count(&stored->input_scale);
    return stored->input_scale.name && a->cx->follows_checkpoint && input_recipe(a->cx, &l->matmul) == recipe &&
           linear_format(a->cx, &l->matmul, recipe) != FORMAT_HIF8 && scale_follows_experts(l, &stored->input_scale) &&
           ((count == 1 && l->count == 1) || count == matrices_in_a_part(l));
}

/* The scales of the blocks are still found in each step. */
static void cast_under_global_scale(Graph *g, Node *matmul, Ref multiplier) {
    const QuantizedFormat *format = recipe_format(RECIPE_NVFP4, PART_INPUT);
    Operand input = matmul_operand(matmul, MATMUL_A);
    Attrs attrs = {.value = dtype_largest(format->codes),
                   .groups = input.groups,
                   .blocking.block = format->block,
                   .rule = format->rule};
    g->cursor.label = "quantize";
    Ref codes = graph_add(
        g, (Node){OP_QUANTIZE_BLOCKS, format->codes, {input.tensor, input.offsets, multiplier}, .attrs = attrs});
    attrs.index = 1;
    matmul->operands[MATMUL_A] = codes;
    matmul->operands[MATMUL_A_SCALE] = graph_add(g, (Node){OP_RESULT, format->scale_type, {codes}, .attrs = attrs});
}

static void adopt_static_scale(Adopter *a, const Adoptee *adoptee) {
    Graph *g = a->g;
    Node matmul = *node_at(g, adoptee->ref);
    graph_cursor_at(g, adoptee->ref);
    g->cursor.label = "scale";
    Ref decode_scale = build_group_scales(&a->scales, &adoptee->linear, OF_INPUT);
    Ref multiplier = build_binary(g, OP_DIV, DTYPE_F32, build_constant(g, 1), decode_scale);
    if (input_recipe(a->cx, &matmul) == RECIPE_NVFP4) {
        matmul.operands[MATMUL_A_GLOBAL] = decode_scale;
        cast_under_global_scale(g, &matmul, multiplier);
    } else {
        Operand input = matmul_operand(&matmul, MATMUL_A);
        matmul.operands[MATMUL_A_SCALE] = decode_scale;
        matmul.operands[MATMUL_A] = build_quantize(g, &input, multiplier, DTYPE_E4M3);
    }
    *node_at(g, adoptee->ref) = matmul;
    remark_applied(&a->cx->remarks, matmul.loc, "the input takes its static scale");
}

void pass_adopt(Graph *g, PassContext *cx) {
    int count = g->nodes.count;
    Adopter a = {g,
                 cx,
                 NEW(g->scratch, const StoredWeight *, count),
                 NEW(g->scratch, const StoredWeight *const *, count),
                 NEW(g->scratch, const char *, count),
                 NEW(g->scratch, Ref, count),
                 {g}};
    find_stored(&a);
    Adoptees adoptees = find_adoptees(&a);
    count_dequantized(&a);
    bool *is_replaced = NEW(g->scratch, bool, count);
    for (int i = 0; i < adoptees.count; i++) {
        const Adoptee *adoptee = &adoptees.items[i];
        bool keeps_codes = !a.obstacle[adoptee->first];
        if (adoptee->dgrad)
            follow_checkpoint(cx, node_at(g, adoptee->dgrad), adoptee->linear.stored[0]);
        if (keeps_codes)
            adopt_weight(&a, adoptee);
        if ((keeps_codes || adoptee->linear.stored[0]->inputs) && takes_static_scale(&a, &adoptee->linear))
            adopt_static_scale(&a, adoptee);
        for (int part = 0; part < adoptee->linear.count; part++)
            is_replaced[adoptee->first + part] = keeps_codes;
    }
    graph_drop(g, is_replaced, count);
}
