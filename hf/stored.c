#include "hf/stored.h"

#include "hf/load/quantization.h"

#include <string.h>

#include "base/json.h"
#include "compiler/source.h"

Tensor param_type(const Graph *g, const Node *param) {
    Tensor type = {NULL, param->dtype, param->shape.rank};
    for (int axis = 0; axis < type.rank; axis++)
        type.shape[axis] = extent_bound(g->sizes, param->shape.axes[axis]);
    return type;
}

static StoredScale stored_scale(const NamedTensor *scale, DType dtype, bool divides) {
    if (!scale)
        return (StoredScale){0};
    StoredScale stored = {scale->name, dtype, scale->tensor.rank, .divides = divides};
    memcpy(stored.shape, scale->tensor.shape, (size_t)stored.rank * sizeof *stored.shape);
    return stored;
}

/* A tie goes to the one that got there first. */
static Recipe commonest_recipe(const StoredWeight *weights, int count) {
    int votes[RECIPE_COUNT] = {0};
    Recipe best = RECIPE_UNSET;
    for (int i = 0; i < count; i++) {
        Recipe recipe = stored_recipe(&weights[i]);
        if (++votes[recipe] > votes[best])
            best = recipe;
    }
    return best;
}

/* The scale may become a param of the plan, under its own name. */
static Status check_unclaimed(const Graph *g, const Map *declared, const NamedTensor *scale, const char *weight) {
    if (scale && map_find_name(declared, scale->name) != NONE)
        return FAIL(g->diag, ERR_TENSOR, "'%s' would be both a tensor of the spec and a scale of the weight '%s'",
                    scale->name, weight);
    return OK;
}

typedef struct Finder {
    const Graph *g;
    const Checkpoint *checkpoint;
    const Json *config; /* the one that says how the checkpoint is quantized, or NULL */
    Map declared;       /* the graph's tensors, by name */
    Map with_recipe;    /* the linears for which the spec names one, by their weights' names */
    bool *is_table;     /* by node: whether an embedding reads it */
} Finder;

static bool is_declared(const void *declared, const char *name) {
    return map_find_name(declared, name) != NONE;
}

static Recipe recipe_of_inputs(InputCast cast) {
    if (!cast.is_cast)
        return RECIPE_NONE;
    if (cast.is_fp4)
        return cast.block.depth == MX_BLOCK ? RECIPE_MXFP4 : RECIPE_NVFP4;
    if (cast.block.depth)
        return cast.block.depth == MX_BLOCK ? RECIPE_MXFP8 : RECIPE_BLOCKWISE;
    return cast.block.lines ? RECIPE_ROWWISE : RECIPE_TENSORWISE;
}

static QuantizedModule module_of(const StoredWeight *stored, bool is_table) {
    return (QuantizedModule){stored->name, is_table, dtype_is_fp4(stored->dtype), stored->block};
}

/* With no config, the tensors tell. With one, a scale that is left over from calibration means nothing. */
static Status describe_inputs(const Finder *f, Ref param, const QuantizedWeight *weight, StoredWeight *stored) {
    InputCast cast = {true, weight->input_scale != NULL};
    if (f->config)
        TRY(quantization_of_inputs(f->config, module_of(stored, f->is_table[param]), &cast, f->g->diag));
    stored->inputs =
        f->config || (cast.is_static && !dtype_is_fp4(stored->dtype)) ? recipe_of_inputs(cast) : stored_recipe(stored);
    stored->input_limit = cast.limit;
    if (!cast.is_static)
        return OK;
    stored->input_scale = stored_scale(weight->input_scale, DTYPE_F32, weight->input_divides);
    return weight->input_scale ? OK : checkpoint_report_no_input_scale(stored->name, f->g->diag);
}

static Status describe_weight(const Finder *f, Ref param, const Tensor *given, StoredWeight *stored) {
    const Graph *g = f->g;
    const char *name = node_at(g, param)->name;
    QuantizedWeight weight;
    Tensor wanted = param_type(g, node_at(g, param));
    TRY(tensor_check_weight(given, &wanted, name, g->diag));
    TRY(checkpoint_weight(f->checkpoint, name, &weight, g->diag));
    TRY(check_unclaimed(g, &f->declared, weight.scale, name));
    TRY(check_unclaimed(g, &f->declared, weight.input_scale, name));
    TRY(check_unclaimed(g, &f->declared, weight.global_scale, name));
    bool runs_down = weight.block.depth == 1;
    Block block = runs_down ? (Block){1, weight.block.lines} : weight.block;
    DType scale_type = block.depth == MX_BLOCK ? DTYPE_E8M0 : block.depth == NV_BLOCK ? DTYPE_E4M3 : DTYPE_F32;
    *stored = (StoredWeight){name,
                             given->dtype,
                             block,
                             stored_scale(weight.scale, scale_type, false),
                             .axes = codes_are_transposed(&weight.codes->tensor) ? STORED_TRANSPOSED
                                     : runs_down                                 ? STORED_BY_COLUMNS
                                                                                 : STORED_AS_DECLARED,
                             .global_scale = stored_scale(weight.global_scale, DTYPE_F32, weight.global_divides)};
    return given->rank >= 2 ? describe_inputs(f, param, &weight, stored) : OK;
}

static void follow_checkpoint(PassContext *cx) {
    bool casts_inputs = false;
    for (int i = 0; i < cx->stored_count; i++)
        casts_inputs |= cx->stored[i].inputs != RECIPE_NONE;
    cx->follows_checkpoint = true;
    cx->follows_input_casts = !cx->options.weights_only;
    cx->options.recipe = commonest_recipe(cx->stored, cx->stored_count);
    cx->options.weights_only |= !casts_inputs && !is_training(cx);
    cx->options.zero_redundancy_weights |= cx->options.weights_only;
}

Status stored_from_checkpoint(const Graph *g, const Checkpoint *checkpoint, const Json *folder_config,
                              bool recipe_given, PassContext *cx) {
    const Json *own = checkpoint->tensors->config;
    Finder f = {g, checkpoint, !own && quantization_is_set(folder_config) ? folder_config : own,
                .is_table = NEW(g->arena, bool, g->nodes.count)};
    TRY(quantization_read(f.config, "config.json", &(Promised){0}, g->diag));
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        if (node_names_tensor(node))
            *map_name_slot(g->arena, &f.declared, node->name) = ref;
        if (node->op == OP_MATMUL && (node->attrs.recipe || node->attrs.gemm_recipes[GEMM_FPROP]) && node->name)
            *map_name_slot(g->arena, &f.with_recipe, node->name) = ref;
        if (node->op == OP_EMBEDDING)
            f.is_table[graph_storage(g, node->operands[1])] = true;
    }
    TRY(checkpoint_check_unread(checkpoint->tensors, is_declared, &f.declared, g->diag));

    VEC(StoredWeight) stored = {0};
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        const NamedTensor *item = node->op == OP_PARAM ? tensors_find_named(checkpoint->tensors, node->name) : NULL;
        if (!item || !checkpoint_holds_codes(checkpoint->tensors, item) || !dtype_is_float(node->dtype))
            continue;
        Tensor given = weight_type(checkpoint->tensors, item);
        StoredWeight weight;
        TRY(describe_weight(&f, ref, &given, &weight));
        weight.is_followed =
            !recipe_given && !f.is_table[ref] && (folder_config || !is_declared(&f.with_recipe, node->name));
        if ((!is_training(cx) || trains_adapter(cx)) && given.rank >= 2)
            PUSH(g->arena, stored, weight);
    }
    cx->stored = stored.items;
    cx->stored_count = stored.count;
    if (stored.count && !recipe_given)
        follow_checkpoint(cx);
    return OK;
}

typedef struct InputMatch {
    const Plan *plan;
    const Tensors *weights;
    Diag *diag;
} InputMatch;

static Phrase cast_name(Recipe recipe, bool is_static, double limit) {
    return phrase("%s%s%s", is_static ? "static " : "", recipe_names[recipe],
                  limit > 0 ? phrase(" up to %.9g", limit).text : "");
}

static Status match_input(const InputMatch *m, const StoredWeight *stored) {
    InputCast cast = {true};
    TRY(quantization_of_inputs(m->weights->config, module_of(stored, false), &cast, m->diag));
    Phrase theirs = cast_name(recipe_of_inputs(cast), cast.is_static, cast.limit),
           ours = cast_name(stored->inputs, stored->input_scale.name != NULL, stored->input_limit);
    if (!strcmp(theirs.text, ours.text))
        return OK;
    return FAIL(m->diag, ERR_TENSOR,
                "the cast of the input of '%s' is %s by the weights' quantization_config, and %s in the plan, which "
                "follows another checkpoint; compile for these weights, or with a recipe",
                stored->name, theirs.text, ours.text);
}

static Status match_inputs(Arena *arena, void *context) {
    const InputMatch *m = context;
    PassContext cx = {0};
    TRY(source_restore(arena, m->plan->source.options, &(Spec){0}, &cx, m->diag));
    for (int i = 0; i < cx.stored_count; i++) {
        const StoredWeight *stored = &cx.stored[i];
        const NamedTensor *given = tensors_find_named(m->weights, stored->name);
        if (stored->is_followed && stored->inputs && given && checkpoint_holds_codes(m->weights, given))
            TRY(match_input(m, stored));
    }
    return OK;
}

Status stored_match_inputs(const Plan *plan, const Tensors *weights, Diag *diag) {
    if (!weights->config || strcmp(plan_option(plan, "follows_input_casts"), "1") != 0)
        return OK;
    TRY(quantization_read(weights->config, "the weights' config.json", &(Promised){0}, diag));
    return arena_run(match_inputs, &(InputMatch){plan, weights, diag}, diag);
}
