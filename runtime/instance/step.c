/* Runs the stages of a plan. Every check comes before the first kernel, so a refused call changes nothing. */
#include <string.h>

#include "base/file_watch.h"
#include "runtime/instance/instance.h"

/* Only the first variant has the optimizer. */
static const Call optimizer_call = {0, STAGE_OPTIMIZE, STAGE_OPTIMIZE};

static bool needs_cold_schedule(const Instance *instance) {
    Device *device = instance->device;
    if (device->known_filled || !plan_find_variant(instance->plan, GUARD_COLD))
        return false;
    if (!instance->has_new_amaxes)
        device->known_filled = device->backend->histories_filled(device, instance->addresses);
    return !device->known_filled;
}

int instance_choose_variant(const Instance *instance, bool is_cold) {
    const Plan *plan = instance->plan;
    int conditions = is_cold ? GUARD_COLD : GUARD_NONE;
    const PlanVariant *chosen = plan_find_variant(plan, conditions | GUARD_FEW_ROWS);
    if (!chosen || instance->extents[chosen->guard.few_rows] > FEW_ROWS)
        chosen = plan_find_variant(plan, conditions);
    return (int)(chosen - plan->variants.items);
}

static int choose_variant(const Instance *instance) {
    return instance_choose_variant(instance, needs_cold_schedule(instance));
}

/* A tensor that the rank does not hold has no address of its own. */
static void address_peers(Instance *instance) {
    const Plan *plan = instance->plan;
    for (int i = 0; i < plan->tensors.count && plan_ranks(plan, AXES_EP) > 1; i++)
        if (!plan->tensors.items[i].holder)
            instance->addresses[i] = instance->addresses[plan_own_peer(plan, device_rank(instance->device), i)];
}

/* Not where backward touches a result's buffer, as when that is also bound as the result's gradient. */
static bool can_results_trail(const Instance *instance, const Call *call) {
    if (!instance->plan->variants.items[call->variant].results_trail || call->first != STAGE_FORWARD ||
        call->last == STAGE_FORWARD)
        return false;
    Diag overlap;
    diag_init(&overlap);
    for (TensorRole role = ROLE_RESULT_GRAD; role <= ROLE_PARAM_GRAD; role++)
        if (instance_check_overlap(instance, ROLE_RESULT, role, &overlap) != OK)
            return false;
    return true;
}

static Status run_stages(Instance *instance, const Tape *tape, Call call, Diag *diag) {
    call.results_trail = can_results_trail(instance, &call);
    address_peers(instance);
    call.dims = instance->dims;
    call.extents = instance->extents;
    call.tensors = instance->addresses;
    call.spaces[SPACE_WORKSPACE] = instance->workspace;
    call.spaces[SPACE_SAVED] = tape->saved;
    call.spaces[SPACE_PREPARED] = instance->resident->prepared;
    if (instance->device->trace)
        instance->device->trace->calls++;
    return instance->device->backend->run(instance->device, &call, diag);
}

static void address_params(Instance *instance) {
    for (int i = 0; i < instance->plan->tensors.count; i++)
        if (instance->plan->tensors.items[i].role == ROLE_PARAM)
            instance->addresses[i] = instance->resident->params[i];
}

/* One kernel at a time, so that no more than a few weights are ever in memory twice. */
static Status prepare_from_transients(Instance *instance, Call call, Diag *diag) {
    const Plan *plan = instance->plan;
    const int32_t *starts = plan->variants.items[call.variant].stage_start;
    Status status = OK;
    call.one_kernel = true;
    for (call.kernel = starts[STAGE_PREPARE]; call.kernel < starts[STAGE_FORWARD] && status == OK; call.kernel++) {
        const PlanKernel *kernel = &plan->kernels.items[call.kernel];
        const int32_t *read = plan->arguments.items + kernel->first_transient;
        status = resident_fetch_transients(instance->resident, instance->device, read, kernel->transient_count, diag);
        address_params(instance);
        if (status == OK)
            status = run_stages(instance, instance->tape, call, diag);
        if (instance->device->backend->uses_host_memory)
            resident_evict_params(instance->resident, instance->device, read, kernel->transient_count);
    }
    resident_drop_transients(instance->resident, instance->device, NULL, 0);
    address_params(instance);
    return status;
}

static bool has_transients(const Plan *plan) {
    for (int i = 0; i < plan->tensors.count; i++)
        if (plan->tensors.items[i].transient)
            return true;
    return false;
}

/* Waits at the end, since other instances may read the result from other streams. */
static Status run_prepare_stage(Instance *instance, int variant, Diag *diag) {
    const int32_t *starts = instance->plan->variants.items[variant].stage_start;
    Device *device = instance->device;
    if (starts[STAGE_PREPARE] == starts[STAGE_FORWARD])
        return OK;
    TRY(device->backend->wait(device, &instance->met_nonfinite, diag));
    Call call = {variant, STAGE_PREPARE, STAGE_PREPARE};
    bool reads_files = device->backend->uses_host_memory && instance->resident->file_count;
    TRY(has_transients(instance->plan) || reads_files ? prepare_from_transients(instance, call, diag)
                                                      : run_stages(instance, instance->tape, call, diag));
    return device->backend->wait(device, &instance->resident->met_nonfinite, diag);
}

/* A training run reads its transients again after each update. If their file has changed, all ranks fail in the same
 * call, so that they can still gather a checkpoint. */
static Status check_param_files(Instance *instance, Diag *diag) {
    const Plan *plan = instance->plan;
    if (!plan_optimizes(plan) || plan_ranks(plan, AXES_ALL) == 1 || !has_transients(plan))
        return resident_check_files(instance->resident, diag);
    if (instance->resident->is_prepared)
        return OK;
    Status own = resident_check_files(instance->resident, diag);
    int32_t has_changed = own != OK;
    TRY(instance_agree(instance, &has_changed, diag));
    if (own == OK && has_changed)
        return FAIL(diag, ERR_IO, "a file of another rank's weights was changed after its tensors were loaded");
    return own;
}

Status instance_find_params(Instance *instance, Diag *diag) {
    TRY(instance_allocate_spaces(instance, diag));
    pthread_mutex_lock(&instance->resident->lock);
    Status status = resident_refresh(instance->weights, instance->resident, instance->device, diag);
    if (status == OK)
        status = check_param_files(instance, diag);
    pthread_mutex_unlock(&instance->resident->lock);
    return status;
}

/* An optimizer's resident is the instance's alone, and so needs no lock. */
Status instance_restart_params(Instance *instance, Diag *diag) {
    if (!plan_optimizes(instance->plan) || instance->resident->version == atomic_load(&instance->weights->version))
        return OK;
    return resident_refresh(instance->weights, instance->resident, instance->device, diag);
}

static Status refresh_locked(Instance *instance, Diag *diag) {
    Resident *resident = instance->resident;
    TRY(resident_refresh(instance->weights, resident, instance->device, diag));
    address_params(instance);
    if (!resident->is_prepared) {
        resident->met_nonfinite = instance->is_prepared_for_calls = false;
        for (int variant = 0; variant < instance->plan->variants.count; variant++)
            TRY(run_prepare_stage(instance, variant, diag));
        resident->is_prepared = true;
    }
    instance->met_nonfinite |= resident->met_nonfinite;
    return OK;
}

static Status prepare_weights(Instance *instance, Diag *diag) {
    pthread_mutex_lock(&instance->resident->lock);
    Status status = refresh_locked(instance, diag);
    pthread_mutex_unlock(&instance->resident->lock);
    return status;
}

Status instance_refresh_weights(Instance *instance, Diag *diag) {
    TRY(instance_find_params(instance, diag));
    return prepare_weights(instance, diag);
}

static Status choose_tape(Instance *instance, Tape **tape, Diag *diag) {
    if (*tape && (*tape)->instance != instance)
        return FAIL(diag, ERR_ARGUMENT, "the tape belongs to another instance");
    *tape = *tape ? *tape : instance->tape;
    return OK;
}

static Status check_input_files(const Instance *instance, Diag *diag) {
    for (int i = 0; i < instance->plan->tensors.count; i++)
        if (instance->plan->tensors.items[i].role == ROLE_INPUT && instance->bindings[i].is_bound)
            TRY(file_watch_check(instance->bindings[i].tensor.data, diag));
    return OK;
}

static Status resolve_forward(Instance *instance, Tape *tape, Diag *diag) {
    TRY(check_input_files(instance, diag));
    TRY(instance_infer_dims(instance, diag));
    TRY(instance_resolve(instance, tape, ROLE_INPUT, diag));
    TRY(instance_resolve(instance, tape, ROLE_RESULT, diag));
    TRY(instance_check_caches(instance, diag));
    TRY(instance_resolve(instance, tape, ROLE_LAYER_STATE, diag));
    TRY(instance_check_overlap(instance, ROLE_INPUT, ROLE_LAYER_STATE, diag));
    TRY(instance_check_overlap(instance, ROLE_LAYER_STATE, ROLE_RESULT, diag));
    TRY(instance_check_overlap(instance, ROLE_LAYER_STATE, ROLE_LAYER_STATE, diag));
    return instance_check_overlap(instance, ROLE_INPUT, ROLE_RESULT, diag);
}

static Status resolve_backward(Instance *instance, Tape *tape, Diag *diag) {
    TRY(instance_resolve(instance, tape, ROLE_RESULT_GRAD, diag));
    for (TensorRole written = ROLE_INPUT_GRAD; written <= ROLE_PARAM_GRAD; written++) {
        TRY(instance_resolve(instance, tape, written, diag));
        TRY(instance_check_overlap(instance, ROLE_INPUT, written, diag));
        TRY(instance_check_overlap(instance, ROLE_RESULT_GRAD, written, diag));
    }
    return OK;
}

static Stage last_stage(const Instance *instance) {
    const int32_t *starts = plan_steady_variant(instance->plan)->stage_start;
    return plan_trains(instance->plan) || starts[STAGE_UPDATE] < starts[STAGE_OPTIMIZE] ? STAGE_UPDATE : STAGE_FORWARD;
}

/* The gradients of results may be bound later, or for other sizes, and then only forward can be made ready. */
Status instance_prepare(Instance *instance, Diag *diag) {
    TRY(instance_refresh_weights(instance, diag));
    for (int i = 0; i < instance->plan->tensors.count; i++)
        if (instance->plan->tensors.items[i].role == ROLE_INPUT && !instance->bindings[i].is_bound)
            return OK;
    TRY(resolve_forward(instance, instance->tape, diag));
    for (TensorRole role = ROLE_RESULT; role <= ROLE_INPUT_GRAD; role++)
        instance_note_shapes(instance, role);
    Diag attempt;
    diag_init(&attempt);
    Status status = resolve_backward(instance, instance->tape, &attempt);
    if (status == ERR_MEMORY || status == ERR_DEVICE)
        return FAIL(diag, status, "%s", attempt.message);
    Stage last = status == OK ? last_stage(instance) : STAGE_FORWARD;
    return run_stages(instance, instance->tape, (Call){choose_variant(instance), STAGE_FORWARD, last, .rehearse = true},
                      diag);
}

static Status copy_in(Instance *instance, Call *call, bool same_inputs, Diag *diag) {
    if (call->first == STAGE_FORWARD && !same_inputs) {
        TRY(instance_copy_staged(instance, ROLE_INPUT, TO_DEVICE, diag));
        instance_list_uploads(instance, call);
    }
    if (call->last > STAGE_FORWARD && !same_inputs)
        TRY(instance_copy_staged(instance, ROLE_RESULT_GRAD, TO_DEVICE, diag));
    return call->accumulate ? instance_copy_staged(instance, ROLE_PARAM_GRAD, TO_DEVICE, diag) : OK;
}

static Status finish_forward(Instance *instance, Tape *tape, const Call *call, Diag *diag) {
    tape->variant = call->last == STAGE_FORWARD ? call->variant : NONE;
    tape->generation = instance->resident->generation;
    tape->state_version = instance->state_version;
    memcpy(tape->dims, instance->dims, sizeof tape->dims);
    memcpy(tape->inputs, instance->addresses, (size_t)instance->plan->tensors.count * sizeof *tape->inputs);
    instance_note_shapes(instance, ROLE_RESULT);
    return instance_copy_staged(instance, ROLE_RESULT, TO_HOST, diag);
}

static Status finish_backward(Instance *instance, Diag *diag) {
    instance_note_shapes(instance, ROLE_RESULT_GRAD);
    instance_note_shapes(instance, ROLE_INPUT_GRAD);
    TRY(instance_copy_staged(instance, ROLE_INPUT_GRAD, TO_HOST, diag));
    return instance_copy_staged(instance, ROLE_PARAM_GRAD, TO_HOST, diag);
}

/* The alarm is for the micro-batches of one update, so the first of them clears what came before. */
static Status open_micro_batch(Instance *instance, Diag *diag) {
    Device *device = instance->device;
    if (plan_optimizes(instance->plan) && !instance->has_micro_batch)
        TRY(device->backend->set_words(device, device->alarm, &(int32_t){0}, 1, diag));
    instance->has_micro_batch = true;
    return instance_set_masks(instance, instance->skips_dropout ? MASKS_SKIPPED : MASKS_NEW, diag);
}

static Status run(Instance *instance, Tape *tape, Stage first, Stage last, StepFlags flags, Diag *diag) {
    int variant = first == STAGE_FORWARD ? choose_variant(instance) : tape->variant;
    bool optimizes_apart = last == STAGE_OPTIMIZE && variant != optimizer_call.variant;
    Call call = {variant, first, optimizes_apart ? STAGE_UPDATE : last, flags.accumulate, flags.defer_reduction};
    TRY(prepare_weights(instance, diag));
    TRY(sequences_check(instance, diag));
    tape->variant = NONE;
    TRY(copy_in(instance, &call, flags.same_inputs, diag));
    instance->has_new_amaxes |= last > STAGE_FORWARD && plan_optimizes(instance->plan);
    instance->cache_version++;
    TRY(run_stages(instance, tape, call, diag));
    fresh_slots_commit(&instance->fresh);
    if (optimizes_apart)
        TRY(run_stages(instance, tape, optimizer_call, diag));
    if (last > STAGE_FORWARD)
        instance->has_gradients = !flags.defer_reduction || plan_ranks(instance->plan, AXES_DP) == 1;
    if (first == STAGE_FORWARD)
        TRY(finish_forward(instance, tape, &call, diag));
    return last > STAGE_FORWARD ? finish_backward(instance, diag) : OK;
}

static Status check_forward(Instance *instance, Tape **tape, Diag *diag) {
    TRY(choose_tape(instance, tape, diag));
    TRY(resolve_forward(instance, *tape, diag));
    return instance_find_params(instance, diag);
}

/* In training, the state is written only after backward. */
Stage instance_last_forward_stage(const Instance *instance) {
    return plan_trains(instance->plan) ? STAGE_FORWARD : last_stage(instance);
}

static Status run_forward(Instance *instance, Tape *tape, Diag *diag) {
    return run(instance, tape, STAGE_FORWARD, instance_last_forward_stage(instance), (StepFlags){0}, diag);
}

Status instance_forward(Instance *instance, Tape *tape, Diag *diag) {
    TRY(check_forward(instance, &tape, diag));
    TRY(open_micro_batch(instance, diag));
    return run_forward(instance, tape, diag);
}

Status instance_evaluate(Instance *instance, Tape *tape, Diag *diag) {
    TRY(check_forward(instance, &tape, diag));
    TRY(instance_set_masks(instance, MASKS_OFF, diag));
    TRY(run_forward(instance, tape, diag));
    tape->variant = NONE;
    return OK;
}

Status instance_backward(Instance *instance, Tape *tape, StepFlags flags, Diag *diag) {
    TRY(choose_tape(instance, &tape, diag));
    if (!plan_trains(instance->plan))
        return FAIL(diag, ERR_ORDER, "the plan was compiled for inference, so it has no backward pass");
    if (tape->variant == NONE)
        return FAIL(diag, ERR_ORDER, "each backward needs a forward of its own before it, on the same tape");
    TRY(instance_find_params(instance, diag));
    if (tape->generation != instance->resident->generation || tape->state_version != instance->state_version)
        return FAIL(diag, ERR_ORDER, "the weights or the FP8 state were replaced between forward and backward");
    TRY(instance_set_dims(instance, tape->dims, diag));
    for (int i = 0; i < instance->plan->tensors.count; i++)
        if (instance->plan->tensors.items[i].role == ROLE_INPUT)
            instance->addresses[i] = tape->inputs[i];
    TRY(resolve_backward(instance, tape, diag));
    return run(instance, tape, STAGE_BACKWARD, STAGE_UPDATE, flags, diag);
}

static Status send_settings(Instance *instance, const Settings *settings, Diag *diag) {
    Device *device = instance->device;
    return device->backend->set_words(device, instance->addresses[instance->settings], settings->values,
                                      SETTING_COLUMNS, diag);
}

/* The params have changed under every tape, and under any casts that were made ahead. */
static void close_update(Instance *instance) {
    instance->has_micro_batch = instance->has_gradients = instance->has_new_amaxes = false;
    instance->state_version++;
    if (instance->plan->options.zero_redundancy_weights)
        instance->resident->is_prepared = false;
}

/* Bad data stops a step on the CPU before its optimizer, which must still undo what earlier micro-batches recorded. */
static Status skip_update(Instance *instance, Diag *diag) {
    Device *device = instance->device;
    TRY(device->backend->set_words(device, device->alarm, &(int32_t){1}, 1, diag));
    return run_stages(instance, instance->tape, optimizer_call, diag);
}

Status instance_step(Instance *instance, StepFlags flags, const Settings *settings, Diag *diag) {
    if (settings)
        TRY(instance_require_optimizer(instance, diag));
    if (settings && flags.defer_reduction)
        return FAIL(diag, ERR_ARGUMENT,
                    "the optimizer needs the replicas' sum, so its step cannot defer the reduction");
    TRY(resolve_forward(instance, instance->tape, diag));
    TRY(resolve_backward(instance, instance->tape, diag));
    TRY(instance_find_params(instance, diag));
    if (!flags.accumulate)
        instance->has_micro_batch = false;
    TRY(open_micro_batch(instance, diag));
    if (!settings)
        return run(instance, instance->tape, STAGE_FORWARD, last_stage(instance), flags, diag);
    TRY(send_settings(instance, settings, diag));
    Status status = run(instance, instance->tape, STAGE_FORWARD, STAGE_OPTIMIZE, flags, diag);
    if (status == ERR_DATA)
        TRY(skip_update(instance, diag));
    close_update(instance);
    return status;
}

Status instance_optimize(Instance *instance, const Settings *settings, Diag *diag) {
    TRY(instance_require_optimizer(instance, diag));
    if (!instance->has_gradients)
        return FAIL(diag, ERR_ORDER,
                    "each update needs a backward before it, and the last of those must not defer the reduction");
    TRY(instance_resolve(instance, instance->tape, ROLE_PARAM_GRAD, diag));
    TRY(instance_refresh_weights(instance, diag));
    TRY(instance_copy_staged(instance, ROLE_PARAM_GRAD, TO_DEVICE, diag));
    TRY(send_settings(instance, settings, diag));
    TRY(run_stages(instance, instance->tape, optimizer_call, diag));
    close_update(instance);
    return OK;
}

Status instance_wait(Instance *instance, bool *met_nonfinite, Diag *diag) {
    *met_nonfinite = instance->met_nonfinite;
    instance->met_nonfinite = false;
    return instance->device->backend->wait(instance->device, met_nonfinite, diag);
}
