/* Finds how a folder's plan would run each linear, for the writer to store it so. */
#include <stdlib.h>
#include <string.h>

#include "frontend/frontend.h"
#include "hf/hf.h"
#include "hf/import.h"
#include "hf/mapping.h"
#include "hf/model_folder.h"
#include "hf/quantized_folder.h"
#include "hf/stored.h"
#include "passes/recipes.h"
#include "runtime/tensors/pretrained.h"

enum { DEFAULT_SHARD_BYTES = 1 << 30 };

const char *const stored_recipe_names[] = {"tensorwise",  "rowwise", "blockwise", "mxfp8",
                                           "mxfp8-32x32", "mxfp4",   "nvfp4",     NULL};

typedef struct Job {
    QuantizedFolder folder;
    QuantizeOptions options;
    PassContext cx;
    char *spec;
    Diag *diag;
} Job;

typedef VEC(ModelParam) ModelParams;

static bool is_table(const Graph *g, Ref param) {
    for (const Node *node = node_at(g, 1); node < g->nodes.items + g->nodes.count; node++)
        if (node->op == OP_EMBEDDING && graph_storage(g, node->operands[1]) == param)
            return true;
    return false;
}

/* ---- One linear */

static int64_t inputs_of(const ModelParam *param) {
    return param->is_transposed ? stack_of(&param->type).rows : stack_of(&param->type).columns;
}

/* compressed-tensors takes a partial last block of 128 in a weight, but none in an input, and no smaller one. */
static bool has_partial_block(const ModelParam *param) {
    Block block = param->scheme.input.is_cast ? param->scheme.input.block : param->scheme.weight.stored;
    bool counts = block.depth && (param->scheme.input.is_cast || block.depth < LARGE_BLOCK);
    return counts && inputs_of(param) % block.depth;
}

/* No reader takes NVFP4 inputs without a calibrated scale, so those then stay wide. */
static Scheme scheme_of(const Job *job, const Node *linear) {
    Recipe recipe = linear_recipe(&job->cx, linear);
    Scheme scheme = {weight_cast(recipe_rules[recipe].weights)};
    scheme.weight.format.rule = rounded_as(scheme.weight.format.rule, job->options.mx_rounding);
    const QuantizedFormat *input = recipe_format(recipe, PART_INPUT);
    float amax = (float)linear->attrs.value;
    if (input_recipe(&job->cx, linear) == RECIPE_NONE || (input->has_tensor_scale && !(amax > 0)))
        return scheme;
    scheme.input = (InputCast){true, amax > 0, input->block, dtype_is_fp4(input->codes)};
    Scale scale = scale_of_tensor(input, amax);
    scheme.input_scale = input->has_tensor_scale ? scale.encode : scale.stored;
    return scheme;
}

/* What a precision file can ask for, and a checkpoint cannot say; empty if there is nothing. */
static Phrase find_inexpressible(const Job *job, const Node *linear, const ModelParam *param) {
    Recipe recipe = linear_recipe(&job->cx, linear);
    if (names_find(stored_recipe_names, recipe_names[recipe]) == NONE)
        return phrase("the recipe %s", recipe_names[recipe]);
    if (linear->attrs.format == FORMAT_HIF8)
        return phrase("format=hif8");
    if (linear->attrs.accumulate == ACCUMULATE_PRECISE)
        return phrase("accumulate=precise");
    if (has_partial_block(param))
        return phrase("%s with %lld inputs, which are no multiple of %d", recipe_names[recipe],
                      (long long)inputs_of(param), param->scheme.weight.stored.depth);
    bool casts_input = input_recipe(&job->cx, linear) != RECIPE_NONE;
    if (casts_input && param->is_transposed && (param->type.rank == 2 || is_fp4(&param->scheme)))
        return phrase("a cast input beside a transposed weight, without --weights-only");
    if (casts_input && !param->scheme.input.is_cast)
        return phrase("%s with neither an input_amax nor --weights-only", recipe_names[recipe]);
    return (Phrase){""};
}

static Status store_quantized(const Job *job, const Node *linear, ModelParam *param) {
    param->use = USE_QUANTIZED_LINEAR;
    param->scheme = scheme_of(job, linear);
    Phrase problem = job->options.precision ? find_inexpressible(job, linear, param) : (Phrase){""};
    if (*problem.text)
        return FAIL(job->diag, ERR_UNSUPPORTED,
                    "a checkpoint cannot express how '%s' is to run: %s; change that in %s, or let 'fuse8 audit "
                    "--storable' choose",
                    linear->name, problem.text, job->options.precision);
    return OK;
}

/* ---- The model */

static Status describe_linear(const Job *job, const Graph *g, const Node *linear, const int *index,
                              ModelParams *params) {
    Ref weight = graph_origin(g, linear->operands[MATMUL_B]);
    bool is_wide = linear_recipe(&job->cx, linear) == RECIPE_NONE;
    if (node_at(g, weight)->op != OP_PARAM)
        return is_wide
                   ? OK
                   : FAIL(job->diag, ERR_UNSUPPORTED,
                          "cannot quantize %s: the model computes a linear's weight from '%s', and so could not use "
                          "the stored codes; run the original with %s",
                          job->folder.input, linear->name, job->options.precision ? "--precision" : "--fp8-recipe");
    if (!is_wide && is_table(g, weight)) {
        /* The table stays wide, as it does when such a head is cast at run time, so the head becomes a copy. */
        ModelParam head = {job->folder.head, params->items[index[weight]].type, .copy_of = node_at(g, weight)->name};
        TRY(store_quantized(job, linear, &head));
        PUSH(g->arena, *params, head);
        return OK;
    }
    for (int i = 0, count = stack_count(g, node_at(g, weight)); i < count; i++) {
        ModelParam *param = &params->items[index[weight + i]];
        param->use = USE_WIDE_LINEAR;
        param->is_transposed = operand_storage(g, linear, MATMUL_B)->op == OP_TRANSPOSE;
        param->is_stacked = count > 1;
        if (!is_wide)
            TRY(store_quantized(job, linear, param));
    }
    return OK;
}

static Status list_params(const Job *job, const Graph *g, ModelParams *params) {
    int *index = NEW(g->arena, int, g->nodes.count);
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        index[ref] = params->count;
        if (node->op == OP_PARAM)
            PUSH(g->arena, *params, (ModelParam){node->name, param_type(g, node)});
        else if (node->op == OP_MATMUL)
            TRY(describe_linear(job, g, node, index, params));
    }
    for (int i = 0; i < params->count; i++)
        if (is_cast(&params->items[i]))
            return OK;
    return FAIL(job->diag, ERR_UNSUPPORTED, "no linear of %s would be quantized, so there is nothing to write",
                job->folder.input);
}

/* ---- The method: compressed-tensors, unless transformers could then not load the model */

static bool is_transposed_stack(const ModelParam *param) {
    return param->is_transposed && param->type.rank == 3;
}

static bool is_mxfp4_stack(const ModelParam *param) {
    return is_cast(param) && is_transposed_stack(param) && is_fp4(&param->scheme) &&
           param->scheme.weight.stored.depth == MX_BLOCK;
}

/* compressed-tensors has no transposed matrix, and transformers gives its experts no scales of blocks. */
static Method choose_method(ModelParams params) {
    const ModelParam *first = NULL;
    bool are_alike = true, has_experts_in_blocks = false;
    for (const ModelParam *param = params.items; param < params.items + params.count; param++) {
        if (!is_cast(param))
            continue;
        if (is_mxfp4_stack(param))
            return METHOD_MXFP4;
        if (param->is_transposed && param->type.rank == 2)
            return METHOD_FP8;
        first = first ? first : param;
        are_alike &= are_same_scheme(&param->scheme, &first->scheme);
        has_experts_in_blocks |= param->is_stacked && param->scheme.weight.stored.depth && !is_fp4(&param->scheme);
    }
    return has_experts_in_blocks && are_alike ? METHOD_FP8 : METHOD_COMPRESSED_TENSORS;
}

static bool has_transposed_matrix(ModelParams params) {
    for (int i = 0; i < params.count; i++)
        if (is_cast(&params.items[i]) && params.items[i].is_transposed && params.items[i].type.rank == 2)
            return true;
    return false;
}

/* NULL if the method can store it. Where transformers dequantizes, it takes all blocks to be of one size. */
static const char *why_not_storable(const ModelParam *param, Method method, bool dequantizes) {
    Block block = param->scheme.weight.stored;
    Stack stack = stack_of(&param->type);
    if (is_fp4(&param->scheme) && method != METHOD_MXFP4 && (param->is_transposed || method == METHOD_FP8))
        return "no checkpoint has this format for a model with transposed weights";
    if (method == METHOD_MXFP4 && !is_mxfp4_stack(param))
        return "beside transposed experts in mxfp4, a checkpoint can have no other quantized weight";
    bool has_partial_lines = block.lines > 1 && stack.columns > block.lines && stack.columns % block.lines;
    if ((is_fp4(&param->scheme) && inputs_of(param) % block.depth) ||
        (dequantizes && block.depth &&
         ((inputs_of(param) > block.depth && inputs_of(param) % block.depth) ||
          (param->is_transposed && has_partial_lines))))
        return "its last block would be partial";
    return NULL;
}

/* Under compressed-tensors, a model that has a partial block of 128 gets a scale for each token, in all its linears. */
static void avoid_partial_blocks(ModelParams params) {
    bool has_one = false;
    for (int i = 0; i < params.count; i++)
        has_one |= params.items[i].scheme.input.block.depth == LARGE_BLOCK && has_partial_block(&params.items[i]);
    for (int i = 0; i < params.count && has_one; i++)
        params.items[i].scheme.input.block.depth = 0;
}

/* It has transposed experts only in MXFP4, and nothing else beside those. */
static bool is_wide_in_transformers(const ModelParam *param, Method method) {
    return method == METHOD_MXFP4 ? !is_mxfp4_stack(param) : is_transposed_stack(param) && !is_fp4(&param->scheme);
}

/* On a CPU it divides a weight into equal blocks under "fp8", and fails only if it cannot. */
static bool seems_evenly_divided(int64_t size, int block) {
    return block > 1 && size > block && size % block && size % ceil_div(size, block) == 0;
}

/* What transformers would load without an error, and get wrong; NULL for nothing. It joins a layer's experts as it
 * loads them, and decodes those of all layers by one scheme, which is that of `first_expert`. */
static const char *why_misread(const ModelParam *param, Method method, const ModelParam *first_expert) {
    bool joins = param->is_stacked && method == METHOD_COMPRESSED_TENSORS;
    if (joins && first_expert && is_fp4(&first_expert->scheme) != (is_cast(param) && is_fp4(&param->scheme)))
        return "it takes either all experts to be FP4, or none; give mxfp4 to all of them, or to none";
    if (!is_cast(param))
        return NULL;
    Block block = param->scheme.weight.stored;
    if (joins && param->scheme.weight.format.has_tensor_scale)
        return "it drops the global scale of an expert in nvfp4; use mxfp4 or an FP8 recipe";
    if (joins && block.depth && !is_fp4(&param->scheme))
        return "beside other recipes, it takes an FP8 expert to have no blocks; use rowwise, or one recipe throughout";
    if (is_transposed_stack(param) && !is_fp4(&param->scheme))
        return "it drops the scales of transposed experts in FP8; leave them wide, or use mxfp4 for them alone";
    Stack stack = stack_of(&param->type);
    if (method == METHOD_FP8 &&
        (seems_evenly_divided(stack.rows, block.lines) || seems_evenly_divided(stack.columns, block.depth)))
        return "on a CPU, it takes the last block to be as large as the others; use rowwise";
    return NULL;
}

static Status refuse_misreadings(const Job *job, ModelParams params, Method method) {
    const ModelParam *first_expert = NULL;
    for (int i = 0; i < params.count && !first_expert; i++)
        first_expert = is_cast(&params.items[i]) && params.items[i].is_stacked ? &params.items[i] : NULL;
    for (const ModelParam *param = params.items; param < params.items + params.count; param++) {
        const char *problem = why_misread(param, method, first_expert);
        if (problem)
            return FAIL(job->diag, ERR_UNSUPPORTED, "transformers would misread '%s': %s", param->name, problem);
    }
    return OK;
}

static Status fit_to_method(const Job *job, ModelParams params, Method method) {
    bool dequantizes = has_transposed_matrix(params);
    if (method == METHOD_COMPRESSED_TENSORS)
        avoid_partial_blocks(params);
    for (ModelParam *param = params.items; param < params.items + params.count; param++) {
        bool was_asked_for = job->options.precision || !strcmp(param->name, job->folder.head);
        if (is_cast(param) && !was_asked_for && is_wide_in_transformers(param, method))
            param->use = USE_WIDE_LINEAR;
        if (dequantizes || method == METHOD_MXFP4)
            param->scheme.input = (InputCast){0};
        const char *problem = is_cast(param) ? why_not_storable(param, method, dequantizes) : NULL;
        if (problem)
            return FAIL(job->diag, ERR_UNSUPPORTED, "cannot store '%s', which is %s, in %s: %s", param->name,
                        tensor_type(&param->type).text, is_fp4(&param->scheme) ? "FP4" : "FP8", problem);
    }
    return refuse_misreadings(job, params, method);
}

static bool has_transposed_experts(const Graph *g) {
    for (const Node *node = node_at(g, 1); node < g->nodes.items + g->nodes.count; node++)
        if (node->op == OP_MATMUL && operand_storage(g, node, MATMUL_B)->op == OP_TRANSPOSE &&
            node_at(g, graph_origin(g, node->operands[MATMUL_B]))->shape.rank == 3)
            return true;
    return false;
}

/* As for the folder's plan, a precision file alone quantizes only the linears that it names. transformers loads
 * transposed experts in no other format than MXFP4. */
static Recipe default_recipe(const Graph *g, QuantizeOptions options) {
    if (options.recipe != NONE)
        return (Recipe)names_find(recipe_names, stored_recipe_names[options.recipe]);
    if (options.precision)
        return options.weights_only ? RECIPE_ROWWISE : RECIPE_NONE;
    return has_transposed_experts(g) ? RECIPE_MXFP4 : RECIPE_ROWWISE;
}

static bool has_param(const Graph *g, const char *name) {
    for (const Node *node = node_at(g, 1); node < g->nodes.items + g->nodes.count; node++)
        if (node->op == OP_PARAM && !strcmp(node->name, name))
            return true;
    return false;
}

static Status quantize_in_arena(Arena *arena, const Mapping *mapping, void *context) {
    Job *job = context;
    job->folder.naming = &mapping->naming;
    job->folder.head = mapping->naming.head;
    Options *options = &job->cx.options;
    *options = (Options){.mode = MODE_INFER,
                         .weights_only = job->options.weights_only,
                         .quantize_head = job->options.quantize_head,
                         .precision.name = job->options.precision};
    if (options->precision.name)
        TRY(spec_text_from_file(arena, options->precision.name, &options->precision.text, job->diag));
    Graph *g = graph_create(arena, job->diag);
    TRY(frontend_build(g, &(Spec){IMPORTED_SPEC, job->spec}));
    job->folder.ties_head = !has_param(g, mapping->naming.head);
    job->cx.remarks = (Remarks){arena, .pass = "quantize"};
    pass_stack_params(g, &job->cx);
    options->recipe = default_recipe(g, job->options);
    pass_precision(g, &job->cx);
    TRY(job->diag->status);

    ModelParams params = {0};
    TRY(list_params(job, g, &params));
    job->folder.method = choose_method(params);
    TRY(fit_to_method(job, params, job->folder.method));
    job->folder.params = params.items;
    job->folder.param_count = params.count;
    return quantized_folder_write(&job->folder, job->diag);
}

static Status find_family(const char *folder, SourceFile *family, Diag *diag) {
    Json *config;
    TRY(model_folder_read_config(folder, &config, diag));
    Status status = find_mapping(folder, config, family, diag);
    json_free(config);
    return status;
}

Status quantize_folder(const char *folder, const char *output, QuantizeOptions options, Diag *diag) {
    Job job = {
        {folder, output, options.shard_bytes ? options.shard_bytes : DEFAULT_SHARD_BYTES}, options, .diag = diag};
    Promised promised;
    SourceFile family = {options.family};
    Status status = import_folder(folder, (Import){.family = family}, &job.spec, &promised, diag);
    if (status == OK && promised.scales)
        status = FAIL(diag, ERR_UNSUPPORTED, "%s is already quantized; start from the original model", folder);
    if (status == OK)
        status = find_family(folder, &family, diag);
    if (status == OK)
        status = with_mapping(family, quantize_in_arena, &job, diag);
    free(job.spec);
    return status;
}
