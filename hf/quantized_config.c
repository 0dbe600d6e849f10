/* The "quantization_config" of a folder that is written. */
#include <stdlib.h>
#include <string.h>

#include "hf/model_folder.h"
#include "hf/quantized_folder.h"
#include "passes/recipes.h"
#include "runtime/tensors/pretrained.h"

Phrase module_name(const char *param) {
    return phrase("%.*s", (int)(strlen(param) - (name_ends_with(param, ".weight") ? strlen(".weight") : 0)), param);
}

Json *append_module(Json *names, const Naming *naming, const char *param) {
    Phrase stored = module_name(param);
    names = json_append(names, json_text(stored.text));
    for (const char *const *pair = naming->in_memory; *pair; pair += 2) {
        Phrase other = with_prefix_replaced(stored.text, pair[0], pair[1]);
        if (*other.text)
            names = json_append(names, json_text(other.text));
    }
    return names;
}

/* Adds them to the names. A head that is tied to the embedding is a module with no param of its own. */
static Json *with_wide_linears(Json *names, const QuantizedFolder *job) {
    bool has_head = false;
    for (const ModelParam *param = job->params; param < job->params + job->param_count; param++) {
        has_head |= !strcmp(param->name, job->head);
        if (param->use == USE_WIDE_LINEAR)
            names = append_module(names, job->naming, param->name);
    }
    return has_head ? names : append_module(names, job->naming, job->head);
}

static bool is_same_block(Block a, Block b) {
    return a.lines == b.lines && a.depth == b.depth;
}

bool are_same_scheme(const Scheme *a, const Scheme *b) {
    return is_fp4(a) == is_fp4(b) && is_same_block(a->weight.stored, b->weight.stored) &&
           a->input.is_cast == b->input.is_cast && a->input.is_static == b->input.is_static &&
           is_same_block(a->input.block, b->input.block);
}

/* ---- compressed-tensors */

typedef struct Group {
    const Scheme *scheme;
    Json *modules; /* their names */
} Group;

static const char *strategy_of(Block block, bool is_input) {
    if (block.lines > 1)
        return "block";
    if (block.depth)
        return block.depth == NV_BLOCK ? "tensor_group" : "group";
    return !block.lines ? "tensor" : is_input ? "token" : "channel";
}

static Json *describe_cast(const Scheme *scheme, bool is_input) {
    Block block = is_input ? scheme->input.block : scheme->weight.stored;
    Json *dynamic =
        is_input && block.depth == NV_BLOCK ? json_text("local") : json_boolean(is_input && !scheme->input.is_static);
    Json *cast = JSON_OBJECT({"num_bits", json_integer(is_fp4(scheme) ? 4 : 8)}, {"type", json_text("float")},
                             {"symmetric", json_boolean(true)}, {"dynamic", dynamic},
                             {"strategy", json_text(strategy_of(block, is_input))});
    if (block.depth == MX_BLOCK || block.depth == NV_BLOCK)
        cast =
            json_with(cast, "scale_dtype", json_text(block.depth == MX_BLOCK ? "torch.uint8" : "torch.float8_e4m3fn"));
    if (block.lines > 1)
        return json_with(cast, "block_structure", JSON_ARRAY(json_integer(block.lines), json_integer(block.depth)));
    return block.depth ? json_with(cast, "group_size", json_integer(block.depth)) : cast;
}

static const char *format_of(const Scheme *scheme) {
    bool is_mx = scheme->weight.stored.depth == MX_BLOCK;
    if (is_fp4(scheme))
        return is_mx ? "mxfp4-pack-quantized" : "nvfp4-pack-quantized";
    return is_mx ? "mxfp8-quantized" : scheme->input.is_cast ? "float-quantized" : "naive-quantized";
}

static Json *describe_group(const Scheme *scheme, Json *targets) {
    return JSON_OBJECT({"targets", targets}, {"format", json_text(format_of(scheme))},
                       {"weights", describe_cast(scheme, false)},
                       {"input_activations", scheme->input.is_cast ? describe_cast(scheme, true) : json_null()});
}

static Json *describe_groups(const Group *groups, int count, Json *ignored) {
    const char *format = NULL;
    Json *described = json_empty_object();
    for (int i = 0; i < count; i++) {
        Json *targets = count == 1 ? JSON_ARRAY(json_text("Linear")) : json_share(groups[i].modules);
        described = json_with(described, phrase("group_%d", i).text, describe_group(groups[i].scheme, targets));
        const char *own = format_of(groups[i].scheme);
        format = !format || !strcmp(format, own) ? own : "mixed-precision";
    }
    return JSON_OBJECT({"quant_method", json_text("compressed-tensors")}, {"format", json_text(format)},
                       {"quantization_status", json_text("compressed")}, {"config_groups", described},
                       {"ignore", ignored});
}

/* Wide experts are ignored, but transformers looks for packed ones unless the first group is FP8. */
static int add_group_of_wide_experts(const QuantizedFolder *job, const Scheme *fp8, Group *groups) {
    bool has_wide_expert = false, has_cast_expert = false, has_fp4 = false;
    for (const ModelParam *param = job->params; param < job->params + job->param_count; param++) {
        has_wide_expert |= param->is_stacked && !is_cast(param);
        has_cast_expert |= param->is_stacked && is_cast(param);
        has_fp4 |= is_cast(param) && is_fp4(&param->scheme);
    }
    if (!has_wide_expert || has_cast_expert || !has_fp4)
        return 0;
    *groups = (Group){fp8, json_empty_array()};
    for (const ModelParam *param = job->params; param < job->params + job->param_count; param++)
        if (param->is_stacked)
            groups->modules = append_module(groups->modules, job->naming, param->name);
    return 1;
}

/* transformers takes the first group for that of the experts. */
static Json *describe_compressed_tensors(const QuantizedFolder *job, Json *wide) {
    Group *groups = calloc((size_t)job->param_count, sizeof *groups);
    if (!groups) {
        json_free(wide);
        return NULL;
    }
    const Scheme by_row = {weight_cast(recipe_rules[RECIPE_ROWWISE].weights)};
    int count = add_group_of_wide_experts(job, &by_row, groups);
    for (int turn = 0; turn < 2; turn++)
        for (const ModelParam *param = job->params; param < job->params + job->param_count; param++) {
            if (!is_cast(param) || param->is_stacked == turn)
                continue;
            int at = 0;
            while (at < count && !are_same_scheme(&param->scheme, groups[at].scheme))
                at++;
            if (at == count)
                groups[count++] = (Group){&param->scheme, json_empty_array()};
            groups[at].modules = append_module(groups[at].modules, job->naming, param->name);
        }
    Json *described = describe_groups(groups, count, wide);
    for (int i = 0; i < count; i++)
        json_free(groups[i].modules);
    free(groups);
    return described;
}

/* ---- transformers' own methods */

static Json *describe_fp8(const QuantizedFolder *job, Json *wide) {
    const ModelParam *first = job->params;
    while (!is_cast(first))
        first++;
    Block block = first->scheme.weight.stored;
    return JSON_OBJECT({"quant_method", json_text(block.depth == MX_BLOCK ? "mxfp8" : "fp8")},
                       {"activation_scheme", json_text("dynamic")},
                       {"weight_block_size",
                        block.depth ? JSON_ARRAY(json_integer(block.lines), json_integer(block.depth)) : json_null()},
                       {"dequantize", json_boolean(!first->scheme.input.is_cast)}, {"modules_to_not_convert", wide});
}

Json *describe_quantization(const QuantizedFolder *folder, Json *unused_modules) {
    Json *wide = with_wide_linears(unused_modules, folder);
    if (folder->method == METHOD_MXFP4)
        return JSON_OBJECT({"quant_method", json_text("mxfp4")}, {"modules_to_not_convert", wide});
    return folder->method == METHOD_FP8 ? describe_fp8(folder, wide) : describe_compressed_tensors(folder, wide);
}
