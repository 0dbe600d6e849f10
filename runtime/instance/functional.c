/* Calls that bring all their memory. Of the instance they use only the device, the prepared space and the settings. */
#include <inttypes.h>
#include <string.h>

#include "runtime/instance/instance.h"

enum { RECEIPT_VARIANT, RECEIPT_HAS_BACKWARD };
enum { HOST_SPACE_ALIGN = 64, DEVICE_TENSOR_ALIGN = 16 };

bool takes_functional_calls(const Plan *plan) {
    return plan->options.functional && plan_ranks(plan, AXES_ALL) == 1 && !plan_optimizes(plan);
}

static Status set_dims(Instance *instance, const int64_t *given, Diag *diag) {
    const Plan *plan = instance->plan;
    int64_t dims[MAX_DIMS] = {0};
    for (int i = 0; i < plan_given_dims(plan); i++) {
        dims[i] = given[i];
        if (dims[i] < 0 || dims[i] > plan->dims.items[i].bound)
            return FAIL(diag, ERR_TENSOR, "%s is %" PRId64 ", and its bound is %" PRId64,
                        plan_text(plan, plan->dims.items[i].name), dims[i], plan->dims.items[i].bound);
    }
    return instance_set_dims(instance, dims, diag);
}

static bool is_touched(const PlanTensor *tensor, Stage stage, bool prepares) {
    switch ((TensorRole)tensor->role) {
    case ROLE_INPUT: return plan_tensor_is_needed(tensor, stage);
    case ROLE_PARAM: return prepares || plan_tensor_is_needed(tensor, stage);
    case ROLE_RESULT: return stage == STAGE_FORWARD;
    case ROLE_RESULT_GRAD:
    case ROLE_INPUT_GRAD:
    case ROLE_PARAM_GRAD: return stage == STAGE_BACKWARD;
    case ROLE_STATE:
    case ROLE_LAYER_STATE:
    case ROLE_OPTIMIZER_STATE:
    case ROLE_SETTING:
    case ROLE_HEALTH:
    case ROLE_COUNT: break;
    }
    return true;
}

static Status check_address(const char *what, const char *address, int64_t bytes, int64_t alignment, Diag *diag) {
    if (bytes && !address)
        return FAIL(diag, ERR_TENSOR, "the call has no memory for '%s'", what);
    if ((uintptr_t)address % (uintptr_t)alignment)
        return FAIL(diag, ERR_TENSOR, "the memory of '%s' is not aligned to %" PRId64 " bytes", what, alignment);
    return OK;
}

static Status find_tensor(Instance *instance, int index, char *given, Diag *diag) {
    const PlanTensor *tensor = &instance->plan->tensors.items[index];
    bool has_default = tensor->role == ROLE_RESULT_GRAD && tensor->fill != FILL_NONE;
    if (tensor->role == ROLE_SETTING || tensor->role == ROLE_HEALTH || (has_default && !given)) {
        TRY(instance_allocate(instance, index, &instance->bindings[index].own, diag));
        given = instance->bindings[index].own;
    }
    instance->call_addresses[index] = given;
    return check_address(plan_text(instance->plan, tensor->name), given, instance_bytes_now(instance, index),
                         instance->device->backend->uses_host_memory ? dtype_size(tensor->dtype) : DEVICE_TENSOR_ALIGN,
                         diag);
}

static bool must_prepare(const Instance *instance, const FunctionalCall *given) {
    return !instance->is_prepared_for_calls ||
           (given->weights_changed && instance->plan->options.zero_redundancy_weights);
}

static Status open_call(Instance *instance, const FunctionalCall *given, Stage stage, Call *call, Diag *diag) {
    const Plan *plan = instance->plan;
    if (!takes_functional_calls(plan))
        return FAIL(diag, ERR_ORDER,
                    "such a call needs a plan with the option 'functional', one rank and no optimizer");
    TRY(set_dims(instance, given->dims, diag));
    int64_t alignment = instance->device->backend->uses_host_memory ? HOST_SPACE_ALIGN : BUFFER_ALIGN;
    TRY(check_address("tape", given->tape, plan_space_bytes(plan, SPACE_SAVED), alignment, diag));
    TRY(check_address("workspace", given->workspace, plan_space_bytes(plan, SPACE_WORKSPACE), alignment, diag));
    bool reads_all_params = must_prepare(instance, given) && plan->options.zero_redundancy_weights;
    for (int i = 0; i < plan->tensors.count; i++) {
        instance->call_addresses[i] = NULL;
        if (is_touched(&plan->tensors.items[i], stage, reads_all_params))
            TRY(find_tensor(instance, i, given->tensors[i], diag));
    }
    *call = (Call){.is_functional = true,
                   .dims = instance->dims,
                   .extents = instance->extents,
                   .tensors = instance->call_addresses,
                   .spaces = {[SPACE_WORKSPACE] = given->workspace,
                              [SPACE_SAVED] = given->tape,
                              [SPACE_PREPARED] = instance->resident->prepared}};
    return OK;
}

static Status run(Instance *instance, Call call, int variant, Stage first, Stage last, Diag *diag) {
    call.variant = variant;
    call.first = first;
    call.last = last;
    if (instance->device->trace)
        instance->device->trace->calls++;
    return instance->device->backend->run(instance->device, &call, diag);
}

/* Unless the weights are cast ahead, this makes only constants, and runs once. */
static Status prepare(Instance *instance, const FunctionalCall *given, Call call, Diag *diag) {
    const Plan *plan = instance->plan;
    if (!must_prepare(instance, given))
        return OK;
    instance->is_prepared_for_calls = instance->resident->is_prepared = false;
    for (int i = 0; i < plan->variants.count; i++)
        if (plan->variants.items[i].stage_start[STAGE_PREPARE] < plan->variants.items[i].stage_start[STAGE_FORWARD])
            TRY(run(instance, call, i, STAGE_PREPARE, STAGE_PREPARE, diag));
    instance->is_prepared_for_calls = true;
    return OK;
}

static bool is_cold(const Instance *instance, const FunctionalCall *given) {
    Device *device = instance->device;
    if (!plan_find_variant(instance->plan, GUARD_COLD))
        return false;
    return !(device->backend->uses_host_memory ? device->backend->histories_filled(device, instance->call_addresses)
                                               : given->histories_filled);
}

Status instance_call_forward(Instance *instance, const FunctionalCall *given, Diag *diag) {
    Call call;
    TRY(open_call(instance, given, STAGE_FORWARD, &call, diag));
    TRY(prepare(instance, given, call, diag));
    instance->seed = given->seed;
    instance->draws = 0;
    TRY(instance_set_masks(instance, given->dropout ? MASKS_NEW : MASKS_OFF, diag));
    int variant = instance_choose_variant(instance, is_cold(instance, given));
    given->receipt[RECEIPT_VARIANT] = variant;
    given->receipt[RECEIPT_HAS_BACKWARD] = false;
    return run(instance, call, variant, STAGE_FORWARD, instance_last_forward_stage(instance), diag);
}

Status instance_call_backward(Instance *instance, const FunctionalCall *given, Diag *diag) {
    int variant = given->receipt[RECEIPT_VARIANT];
    if (!plan_trains(instance->plan))
        return FAIL(diag, ERR_ORDER, "the plan was compiled for inference, so it has no backward pass");
    if (variant < 0 || variant >= instance->plan->variants.count)
        return FAIL(diag, ERR_ARGUMENT, "the receipt is not one that this plan's forward has written");
    Call call;
    TRY(open_call(instance, given, STAGE_BACKWARD, &call, diag));
    TRY(prepare(instance, given, call, diag));
    call.repeats = given->receipt[RECEIPT_HAS_BACKWARD];
    TRY(run(instance, call, variant, STAGE_BACKWARD, call.repeats ? STAGE_BACKWARD : STAGE_UPDATE, diag));
    given->receipt[RECEIPT_HAS_BACKWARD] = true;
    return OK;
}
