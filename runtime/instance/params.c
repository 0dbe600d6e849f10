#include "runtime/instance/params.h"

#include <math.h>
#include <string.h>

#include "base/block.h"
#include "base/file_watch.h"
#include "runtime/instance/param_places.h"
#include "runtime/tensors/pretrained.h"
#include "runtime/tensors/shards.h"
#include "runtime/tensors/weight_casts.h"

/* A tensor of the set, as the param that it is to be. */
typedef struct Source {
    const char *name;
    Tensor given, wanted;
    QuantizedWeight quantized; /* all zeros unless `given` holds codes */
    bool is_whole;             /* where the plan wants only a shard */
    Shard shard;
} Source;

static Shard shard_on(const Device *device, const PlanTensor *tensor) {
    return (Shard){device->plan, tensor, device_rank(device)};
}

static bool is_as_wanted(const Source *source) {
    return source->given.dtype == source->wanted.dtype && !source->is_whole;
}

static Status convert_param(const Source *source, char *to, Diag *diag) {
    if (is_as_wanted(source) && !source->given.on_device) {
        if (source->given.data) /* an empty tensor may have none */
            memcpy(to, source->given.data, (size_t)tensor_bytes(&source->given));
        return OK;
    }
    if (source->is_whole)
        return shard_take(source->shard, &source->given, &source->quantized, source->wanted.dtype, to, diag);
    if (!source->quantized.scale || source->given.on_device || !dtype_is_float(source->wanted.dtype))
        return tensor_convert(&source->given, source->wanted.dtype, to, source->name, diag);
    TRY(weight_check_on_host(&source->quantized, diag));
    weight_dequantize(&source->quantized, source->wanted.dtype, to);
    return OK;
}

static Status copy_param(Device *device, const Source *source, char *to, Diag *diag) {
    if (device->backend->uses_host_memory)
        return convert_param(source, to, diag);
    int64_t bytes = tensor_bytes(&source->wanted);
    if (is_as_wanted(source))
        return device->backend->write(device, to, source->given.data, bytes, diag);
    char *converted;
    TRY(block_create(bytes, source->name, &converted, diag));
    Status status = convert_param(source, converted, diag);
    if (status == OK)
        status = device->backend->write(device, to, converted, bytes, diag);
    block_destroy(converted);
    return status;
}

/* No step need meet such a value, but a checkpoint refuses it in a trained param, and an export in any. */
static Status check_starting_values(const Source *source, Diag *diag) {
    const Plan *plan = source->shard.plan;
    const Tensor *given = &source->given;
    bool is_saved =
        plan_trains_tensor(plan, source->shard.tensor) || (plan_optimizes(plan) && plan_is_pretrained(plan));
    if (!is_saved || given->on_device || !dtype_is_float(given->dtype) || dtype_is_fp4(given->dtype) ||
        (dtype_has_kernels(given->dtype) && weight_is_finite(given)))
        return OK;
    for (int64_t i = 0, count = tensor_count(given); i < count; i++) {
        double value = dtype_load(given->dtype, given->data, i);
        if (!isfinite(value))
            return FAIL(diag, ERR_DATA,
                        "the starting weight '%s' holds %g at element %lld, so the run could not be saved",
                        source->name, value, (long long)i);
    }
    return OK;
}

static Status copy_by_way_of_host(Device *device, Source source, char *to, Diag *diag) {
    char *host;
    TRY(block_create(tensor_bytes(&source.given), source.name, &host, diag));
    Status status = device->backend->read(device, host, source.given.data, tensor_bytes(&source.given), diag);
    source.given.data = host;
    source.given.on_device = false;
    if (status == OK)
        status = check_starting_values(&source, diag);
    if (status == OK)
        status = copy_param(device, &source, to, diag);
    block_destroy(host);
    return status;
}

static void evict(const Tensor *tensor) {
    if (!tensor->on_device)
        file_watch_evict(tensor->data, tensor_bytes(tensor));
}

Status device_write_shard(Device *device, const PlanTensor *wanted, const Tensor *given, char *to, Diag *diag) {
    const Plan *plan = device->plan;
    Source source = {plan_text(plan, wanted->name), *given, plan_tensor_at(plan, wanted, NULL),
                     .shard = shard_on(device, wanted)};
    TRY(shard_check(plan, wanted, given, &source.is_whole, diag));
    TRY(copy_param(device, &source, to, diag));
    evict(given);
    return OK;
}

/* A plan that reads codes as they are stored must also read their scale, or it would be wrong by that much. */
static Status check_stored_form(const Plan *plan, const Source *source, Diag *diag) {
    if (source->given.dtype != source->wanted.dtype)
        return FAIL(
            diag, ERR_TENSOR,
            "'%s' is %s, but the plan was compiled for a quantized checkpoint in which it is %s; compile the model "
            "for these weights",
            source->name, tensor_type(&source->given).text, tensor_type(&source->wanted).text);
    const NamedTensor *scales[] = {source->quantized.scale, source->quantized.global_scale};
    for (int i = 0; i < COUNT_OF(scales); i++)
        if (scales[i] && plan_find_tensor(plan, scales[i]->name) == NONE)
            return FAIL(diag, ERR_TENSOR,
                        "the plan was compiled for a quantized checkpoint that has no '%s'; compile the model for "
                        "these weights",
                        scales[i]->name);
    return OK;
}

static Status find_source(const Checkpoint *checkpoint, const Plan *plan, int index, Source *source, Diag *diag) {
    const char *name = plan_text(plan, plan->tensors.items[index].name);
    const NamedTensor *item = tensors_find_named(checkpoint->tensors, name);
    if (!item)
        return report_missing_param(plan, checkpoint->tensors, name, diag);
    *source = (Source){name, item->tensor, plan_tensor_at(plan, &plan->tensors.items[index], NULL)};
    bool is_arithmetic = dtype_is_arithmetic(source->wanted.dtype);
    if (dtype_is_wide(source->wanted.dtype))
        source->given = weight_type(checkpoint->tensors, item);
    if (source->wanted.dtype == DTYPE_E8M0)
        source->given = scale_as_float(&item->tensor);
    if (is_arithmetic || source->given.dtype == source->wanted.dtype)
        TRY(shard_check(plan, &plan->tensors.items[index], &source->given, &source->is_whole, diag));
    if (checkpoint_holds_codes(checkpoint->tensors, item))
        TRY(checkpoint_weight(checkpoint, name, &source->quantized, diag));
    return is_arithmetic ? OK : check_stored_form(plan, source, diag);
}

Status param_check_source(const Checkpoint *checkpoint, const Plan *plan, int index, Diag *diag) {
    Source source = {0};
    TRY(find_source(checkpoint, plan, index, &source, diag));
    TRY(checkpoint_check_values(&source.quantized, diag));
    if (source.given.dtype == source.wanted.dtype || source.given.on_device)
        return OK;
    return tensor_check_conversion(&source.given, source.wanted.dtype, source.name, diag);
}

Status param_resolve(Resident *resident, Device *device, int index, Diag *diag) {
    Source source = {0};
    TRY(find_source(&resident->checkpoint, resident->plan, index, &source, diag));
    if (source.given.on_device && device->backend->uses_host_memory)
        return FAIL(diag, ERR_TENSOR, "the weight '%s' is on a GPU, and the plan is for the CPU", source.name);
    source.shard = shard_on(device, &resident->plan->tensors.items[index]);
    if (!source.shard.tensor->transient) /* as param_check_source has for the others */
        TRY(checkpoint_check_values(&source.quantized, diag));
    TRY(check_starting_values(&source, diag));
    bool is_trained = plan_trains_tensor(resident->plan, source.shard.tensor); /* so it needs a copy to write */
    resident->params[index] = source.given.data;
    bool is_there = is_as_wanted(&source) && source.given.on_device != device->backend->uses_host_memory;
    bool outlives_file = plan_optimizes(resident->plan) && file_watch_find(source.given.data);
    if (is_there && !is_trained && !outlives_file && !source.shard.tensor->stack_count)
        return OK;
    ParamPlace place = param_place(resident->plan, index);
    if (!resident->converted[place.owner])
        TRY(device->backend->allocate(device, place.bytes, source.name, &resident->converted[place.owner], diag));
    char *copy = resident->params[index] = resident->converted[place.owner] + place.offset;
    if (source.given.on_device && (is_trained || is_there))
        return copy_by_way_of_host(device, source, copy, diag);
    TRY(copy_param(device, &source, copy, diag));
    evict(&source.given);
    if (source.quantized.scale && dtype_is_wide(source.wanted.dtype))
        evict(&source.quantized.scale->tensor);
    return OK;
}

GivenCodes params_count_dequantized(const Plan *plan, const Tensors *tensors) {
    GivenCodes codes = {0};
    for (const PlanTensor *param = plan->tensors.items; param < plan->tensors.items + plan->tensors.count; param++) {
        const NamedTensor *given =
            param->role == ROLE_PARAM ? tensors_find_named(tensors, plan_text(plan, param->name)) : NULL;
        if (!given || !checkpoint_holds_codes(tensors, given) || !dtype_is_arithmetic(param->dtype))
            continue;
        codes.count++;
        codes.recipes |= 1 << (dtype_is_fp8(given->tensor.dtype) ? RECIPE_TENSORWISE : RECIPE_MXFP4);
    }
    return codes;
}
