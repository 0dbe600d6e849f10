/* Writes trained weights back into a copy of their Hugging Face model folder. */
#include <stdlib.h>
#include <string.h>

#include "base/block.h"
#include "base/file_guard.h"
#include "base/file_watch.h"
#include "base/folder.h"
#include "hf/adapter.h"
#include "hf/compile.h"
#include "hf/export_output.h"
#include "hf/folder_match.h"
#include "hf/hf.h"
#include "hf/load/load.h"
#include "hf/model_folder.h"
#include "plan/file.h"
#include "plan/plan_tensor.h"
#include "runtime/tensors/frozen.h"
#include "runtime/tensors/overlay.h"
#include "runtime/tensors/pretrained.h"
#include "runtime/tensors/safetensors.h"
#include "runtime/tensors/weight_casts.h"

typedef struct Export {
    const char *folder, *output;
    Checkpoint own, given;
    Tensors *loaded; /* the folder's own */
    Tensors *merged; /* those, and the given ones in their place */
    Tensors *written;
    Tensors *types;   /* with no data: for those of `written` that are converted only as their turn in the file comes */
    const Plan *plan; /* only for a family of the user's own */
    const Plan *any_plan;   /* of the model, or NULL */
    const Adapted *adapted; /* what is merged into the weights as they are written, or NULL */
    Json *config;
    Diag *diag;
} Export;

static bool is_scale(const Checkpoint *checkpoint, const NamedTensor *item) {
    const NamedTensor *owner = checkpoint_owner(checkpoint->tensors, item->name);
    return owner && checkpoint_holds_codes(checkpoint->tensors, owner);
}

/* Any tensor, with its scale if it holds codes and has one. */
static Status find_weight(const Export *x, const Checkpoint *checkpoint, const NamedTensor *item,
                          QuantizedWeight *weight) {
    *weight = (QuantizedWeight){item};
    return checkpoint_holds_codes(checkpoint->tensors, item)
               ? checkpoint_weight(checkpoint, item->name, weight, x->diag)
               : OK;
}

/* It has passed its checks, and is made again when it is written, so that the whole model is never in memory. */
static Status drop_copy(const Export *x, const char *name, Tensor copy, const Tensor *values) {
    copy.data = NULL;
    file_watch_evict(values->data, tensor_bytes(values));
    if (copy.dtype != values->dtype && tensor_count(values))
        TRY(tensors_put(x->types, name, &copy, NULL, x->diag));
    return tensor_count(values) ? tensors_put(x->written, name, values, NULL, x->diag) : OK;
}

/* Writes the values of `source` with the name, the shape and the type of `slot`; for codes, in bf16. */
static Status add_converted(const Export *x, const NamedTensor *slot, const Tensors *from,
                            const QuantizedWeight *source) {
    const Tensor type = weight_type(from, source->codes), *values = &type;
    Tensor copy = slot->tensor;
    if (dtype_is_code(copy.dtype))
        copy.dtype = DTYPE_BF16;
    else if (copy.dtype == DTYPE_F64)
        copy.dtype = DTYPE_F32;
    TRY(tensor_check_weight(values, &copy, slot->name, x->diag));
    TRY(tensor_check_conversion(values, copy.dtype, slot->name, x->diag));
    TRY(tensors_allocate(x->written, slot->name, &copy, x->diag));
    if (source->scale) {
        TRY(weight_check_on_host(source, x->diag));
        weight_dequantize(source, copy.dtype, copy.data);
    } else {
        TRY(tensor_convert(values, copy.dtype, copy.data, slot->name, x->diag));
    }
    if (dtype_is_float(copy.dtype) && !pretrained_is_harmless(x->written, slot->name) && !weight_is_finite(&copy))
        return FAIL(x->diag, ERR_TENSOR, "the weight '%s' holds a NaN, or a value that is too large for %s", slot->name,
                    dtype_names[copy.dtype]);
    return source->scale || dtype_is_code(values->dtype) ? OK : drop_copy(x, slot->name, copy, values);
}

static Status add_own(const Export *x, const Checkpoint *merged, const NamedTensor *item) {
    if (!tensors_find(x->given.tensors, item->name) && !checkpoint_holds_codes(x->loaded, item))
        return tensors_put(x->written, item->name, &item->tensor, NULL, x->diag);
    QuantizedWeight weight;
    TRY(find_weight(x, merged, tensors_find_named(x->merged, item->name), &weight));
    TRY(checkpoint_check_values(&weight, x->diag));
    return add_converted(x, &(NamedTensor){item->name, weight_type(x->loaded, item)}, x->merged, &weight);
}

static bool is_own_weight(const void *context, const char *name) {
    const Export *x = context;
    const NamedTensor *item = tensors_find_named(x->loaded, name);
    return item && !is_scale(&x->own, item);
}

/* Codes and scales pair up as they would if the model were run with the given weights. */
static Status merge(const Export *x) {
    const Tensors *given = x->given.tensors;
    for (const NamedTensor *item = x->loaded->items; item < x->loaded->items + x->loaded->count; item++)
        if (!overlay_outdates(x->loaded, given, item->name) && !tensors_find(given, item->name))
            TRY(tensors_put(x->merged, item->name, &item->tensor, NULL, x->diag));
    for (size_t i = 0; i < given->count; i++) {
        const NamedTensor *item = &given->items[i], *owner = checkpoint_owner(given, item->name);
        if (!owner || !owner->replaces_codes)
            TRY(tensors_put(x->merged, item->name, &item->tensor, NULL, x->diag));
    }
    TRY(checkpoint_check_unread(x->merged, is_own_weight, x, x->diag));
    return frozen_verify(x->merged, x->merged, x->diag);
}

/* Such as a value head: no logit depends on it, but it may have been trained. */
static Status add_extras(const Export *x, const Json *config) {
    PlanNaming room;
    const Naming *naming = x->plan ? plan_naming(x->plan, &room) : naming_of(config);
    for (size_t i = 0; naming && i < x->given.tensors->count; i++) {
        const NamedTensor *item = &x->given.tensors->items[i];
        if (matches_any(naming->harmless, item->name) && !tensors_find(x->written, item->name))
            TRY(tensors_put(x->written, item->name, &item->tensor, NULL, x->diag));
    }
    return OK;
}

static bool has_name(const Export *x, const char *name) {
    return tensors_find(x->loaded, name) || is_lora_name(name) || pretrained_is_harmless(x->given.tensors, name) ||
           (x->plan && plan_find_tensor(x->plan, name) == NONE && plan_accounts_for(x->plan, x->given.tensors, name));
}

/* A wrapper's prefix, say, would leave every weight as it was. */
static Status check_names(const Export *x) {
    const Tensors *given = x->given.tensors;
    for (const NamedTensor *item = given->items; item < given->items + given->count; item++) {
        if (has_name(x, item->name) || is_scale(&x->given, item))
            continue;
        Guess guess = {item->name};
        for (size_t i = 0; i < x->loaded->count; i++)
            guess_consider(&guess, x->loaded->items[i].name);
        for (const char *dot = strchr(item->name, '.'); dot; dot = strchr(dot + 1, '.'))
            guess.best = tensors_find(x->loaded, dot + 1) ? dot + 1 : guess.best;
        return FAIL(x->diag, ERR_TENSOR, "the model in %s has no weight '%s'%s", x->folder, item->name,
                    guess_hint(&guess).text);
    }
    return OK;
}

static Status add_params(const Export *x, const Plan *plan) {
    TRY(pretrained_check_whole(plan, x->given.tensors, x->diag));
    TRY(pretrained_check_strays(plan, x->given.tensors, x->diag));
    TRY(frozen_verify(x->given.tensors, x->given.tensors, x->diag));
    for (const PlanTensor *param = plan->tensors.items; param < plan->tensors.items + plan->tensors.count; param++) {
        const char *name = plan_text(plan, param->name);
        const NamedTensor *item = tensors_find_named(x->given.tensors, name);
        if (param->role != ROLE_PARAM || is_lora_name(name) || (item && is_scale(&x->given, item)))
            continue;
        if (!item)
            return report_missing_param(plan, x->given.tensors, name, x->diag);
        NamedTensor slot = {item->name, plan_whole_type(plan, param)};
        slot.tensor.dtype = weight_type(x->given.tensors, item).dtype;
        if (param->dtype == DTYPE_U8)
            slot.tensor = weight_type(x->given.tensors, item);
        QuantizedWeight weight;
        TRY(find_weight(x, &x->given, item, &weight));
        TRY(add_converted(x, &slot, x->given.tensors, &weight));
    }
    return OK;
}

static Status compile_for(const Export *x, const Tensors *weights, Plan **plan) {
    CompileRequest request = {.options = default_options};
    request.options.target = TARGET_CPU;
    return compile_folder(x->folder, request, weights, plan, x->diag);
}

/* A folder may have no weights that can be read. Then all weights are new, and its plan says which there must be. */
static Status add_new(const Export *x) {
    Plan *plan;
    TRY(compile_for(x, x->given.tensors, &plan));
    Status status = add_params(x, plan);
    plan_destroy(plan);
    return status;
}

static Status collect_tensors(Export *x) {
    TRY(tensors_create(&x->loaded, x->diag));
    TRY(tensors_create(&x->merged, x->diag));
    TRY(tensors_create(&x->written, x->diag));
    TRY(tensors_create(&x->types, x->diag));
    Diag attempt;
    diag_init(&attempt);
    Absence absence;
    Status status = load_folder_weights(x->loaded, x->folder, &absence, &attempt);
    if (absence != ABSENCE_NONE)
        return x->plan ? add_params(x, x->plan) : add_new(x);
    if (status != OK)
        return FAIL(x->diag, status, "%s", attempt.message);
    TRY(pretrained_rename_for(x->loaded, x->plan, x->diag));
    TRY(pretrained_check_experts(NULL, x->loaded, x->given.tensors, x->diag));
    TRY(check_names(x));
    TRY(overlay_check(x->plan, x->loaded, x->given.tensors, x->diag));
    x->own = checkpoint_survey(x->loaded, (Promised){0});
    TRY(merge(x));
    Checkpoint merged = checkpoint_survey(x->merged, (Promised){x->own.promised.scales || x->given.promised.scales});
    memset(merged.static_input, 0, sizeof merged.static_input); /* no scale of an input is written */
    for (size_t i = 0; i < x->loaded->count; i++)
        if (!is_scale(&x->own, &x->loaded->items[i]) && !checkpoint_is_cache_scale(x->loaded->items[i].name))
            TRY(add_own(x, &merged, &x->loaded->items[i]));
    return OK;
}

typedef struct Converter {
    const Tensors *values;
    const Adapted *adapted;
    char *block;
} Converter;

static Status convert_for_file(void *context, const NamedTensor *item, const void **data, Diag *diag) {
    Converter *c = context;
    const Tensor *values = tensors_find(c->values, item->name);
    if (!tensor_count(values))
        return OK;
    block_destroy(c->block);
    c->block = NULL;
    TRY(block_create(tensor_bytes(&item->tensor), item->name, &c->block, diag));
    *data = c->block;
    TRY(tensor_convert(values, item->tensor.dtype, c->block, item->name, diag));
    file_watch_evict(values->data, tensor_bytes(values));
    return c->adapted ? adapter_merge(c->adapted, item->name, item->tensor.dtype, c->block) : OK;
}

static Status stage_weights(const Export *x, const char *mark, const char *path, StagedFile *staged) {
    TRY(tensors_check_files(x->written, x->diag));
    Tensors *outline;
    TRY(tensors_create(&outline, x->diag));
    Converter converter = {x->written, x->adapted};
    Status status = tensors_borrow(outline, x->written, x->diag);
    if (status == OK)
        status = tensors_borrow(outline, x->types, x->diag);
    if (status == OK)
        status =
            safetensors_stage_from(outline, &(TensorSource){convert_for_file, &converter}, mark, path, staged, x->diag);
    block_destroy(converter.block);
    tensors_destroy(outline);
    return status;
}

static Status write_files(const Export *x) {
    Json *config = x->config;
    json_remove(config, "quantization_config");
    Phrase mark;
    TRY(folder_make(x->output, x->diag));
    TRY(export_check_output(x->folder, x->loaded, config, x->output, &mark, x->diag));
    char *weights_path = path_join(x->output, "model.safetensors");
    StagedFile staged = {0};
    Status status = weights_path ? stage_weights(x, mark.text, weights_path, &staged) : FAIL_MEMORY(x->diag);
    if (status == OK)
        status = model_folder_copy_companions(x->folder, x->output, x->diag);
    if (status == OK)
        status = model_folder_write_json(x->output, "config.json", config, x->diag);
    if (status == OK)
        status = file_commit(&staged, x->diag);
    file_discard(&staged);
    free(weights_path);
    return status;
}

static Status write_adapted(const Adapted *adapted, void *context) {
    Export *x = context;
    x->adapted = adapted;
    TRY(adapter_check_merge(adapted, x->written));
    for (const NamedTensor *item = x->written->items; item < x->written->items + x->written->count; item++) {
        Tensor type = item->tensor;
        type.data = NULL;
        if (map_find_name(&adapted->by_weight, item->name) != NONE && !tensors_find(x->types, item->name))
            TRY(tensors_put(x->types, item->name, &type, NULL, x->diag));
    }
    return write_files(x);
}

static Status write_with_any_adapter(Export *x) {
    const Tensors *given = x->given.tensors;
    bool has_adapter = false;
    for (size_t i = 0; i < given->count; i++)
        has_adapter |= is_lora_name(given->items[i].name);
    if (!has_adapter)
        return write_files(x);
    Plan *made = NULL;
    if (!x->any_plan)
        TRY(compile_for(x, x->written, &made));
    Status status = with_adapted(made ? made : x->any_plan, given, write_adapted, x, x->diag);
    plan_destroy(made);
    return status;
}

static Status write_export(Export x) {
    TRY(tensors_check_files(x.given.tensors, x.diag));
    if (x.given.tensors->trained_by)
        TRY(match_folder(x.given.tensors->trained_by, x.folder, NULL, true, x.diag));
    TRY(model_folder_read_config(x.folder, &x.config, x.diag));
    Status status = collect_tensors(&x);
    if (status == OK)
        status = add_extras(&x, x.config);
    if (status == OK)
        status = write_with_any_adapter(&x);
    tensors_destroy(x.types);
    tensors_destroy(x.written);
    tensors_destroy(x.merged);
    tensors_destroy(x.loaded);
    json_free(x.config);
    return status;
}

/* A file of the output may be a link to one of the folder's. */
Status export_folder(const Plan *plan, const char *folder, const Tensors *weights, const char *output, Diag *diag) {
    Export x = {folder, output, .given = checkpoint_survey(weights, (Promised){0}), .any_plan = plan, .diag = diag};
    x.plan = plan_naming(plan, &(PlanNaming){0}) ? plan : NULL;
    FileGuard guard;
    file_guard_begin(&guard);
    Status status = write_export(x);
    file_guard_end(&guard);
    return status;
}
