/* Runs the stages of a plan. Every check comes before the first kernel, so a refused call changes nothing. */
#include <string.h>

#include "runtime/instance.h"

static int choose_variant(const Instance *instance) {
    int variant = instance->plan->variants.count - 1;
    while (instance->plan->variants.items[variant].guard == GUARD_HISTORIES_FILLED &&
           !instance_histories_filled(instance))
        variant--;
    return variant;
}

static Status run_stages(Instance *instance, const Tape *tape, int variant, Stage first, Stage last, bool accumulate,
                         bool *met_nonfinite, Diag *diag) {
    const Plan *plan = instance->plan;
    const int32_t *starts = plan->variants.items[variant].stage_start;
    Frame frame = {plan, instance->extents, instance->addresses, .accumulate = accumulate};
    frame.spaces[SPACE_WORKSPACE] = instance->workspace;
    frame.spaces[SPACE_SAVED] = tape->saved;
    frame.spaces[SPACE_PREPARED] = instance->resident->prepared;
    cpu_run(&instance->cpu, &frame, plan->kernels.items + starts[first], starts[last + 1] - starts[first]);
    *met_nonfinite |= atomic_load(&frame.met_nonfinite);
    return frame_status(&frame, diag);
}

static Status refresh_locked(Instance *instance, int variant, Diag *diag) {
    Resident *resident = instance->resident;
    TRY(resident_refresh(instance->weights, resident, diag));
    for (int i = 0; i < instance->plan->tensors.count; i++)
        if (instance->plan->tensors.items[i].role == ROLE_PARAM)
            instance->addresses[i] = resident->params[i];
    if (resident->variant != variant) {
        resident->variant = NONE;
        resident->met_nonfinite = false;
        TRY(run_stages(instance, instance->tape, variant, STAGE_PREPARE, STAGE_PREPARE, false, &resident->met_nonfinite,
                       diag));
        resident->variant = variant;
    }
    instance->met_nonfinite |= resident->met_nonfinite;
    return OK;
}

static Status refresh_weights(Instance *instance, int variant, Diag *diag) {
    pthread_mutex_lock(&instance->resident->lock);
    Status status = refresh_locked(instance, variant, diag);
    pthread_mutex_unlock(&instance->resident->lock);
    return status;
}

Status instance_prepare(Instance *instance, Diag *diag) {
    bool has_inputs = true;
    for (int i = 0; i < instance->plan->tensors.count; i++)
        has_inputs &= instance->plan->tensors.items[i].role != ROLE_INPUT || instance->bindings[i].is_bound;
    if (has_inputs) {
        TRY(instance_infer_dims(instance, diag));
        TRY(instance_resolve(instance, ROLE_INPUT, diag));
        for (TensorRole role = ROLE_RESULT; role <= ROLE_INPUT_GRAD; role++)
            instance_note_shapes(instance, role);
    }
    return refresh_weights(instance, choose_variant(instance), diag);
}

static Status choose_tape(Instance *instance, Tape **tape, Diag *diag) {
    if (*tape && (*tape)->instance != instance)
        return FAIL(diag, ERR_ARGUMENT, "the tape belongs to another instance");
    *tape = *tape ? *tape : instance->tape;
    return OK;
}

static Status resolve_forward(Instance *instance, Diag *diag) {
    TRY(instance_infer_dims(instance, diag));
    TRY(instance_resolve(instance, ROLE_INPUT, diag));
    TRY(instance_resolve(instance, ROLE_RESULT, diag));
    return instance_check_overlap(instance, ROLE_INPUT, ROLE_RESULT, diag);
}

static Status resolve_backward(Instance *instance, Diag *diag) {
    TRY(instance_resolve(instance, ROLE_RESULT_GRAD, diag));
    for (TensorRole written = ROLE_INPUT_GRAD; written <= ROLE_PARAM_GRAD; written++) {
        TRY(instance_resolve(instance, written, diag));
        TRY(instance_check_overlap(instance, ROLE_INPUT, written, diag));
        TRY(instance_check_overlap(instance, ROLE_RESULT_GRAD, written, diag));
    }
    return OK;
}

static Status run_forward(Instance *instance, Tape *tape, Diag *diag) {
    int variant = choose_variant(instance);
    TRY(refresh_weights(instance, variant, diag));
    instance_note_shapes(instance, ROLE_RESULT);
    tape->variant = NONE;
    TRY(run_stages(instance, tape, variant, STAGE_FORWARD, STAGE_FORWARD, false, &instance->met_nonfinite, diag));
    tape->variant = variant;
    tape->weights_version = atomic_load(&instance->weights->version);
    tape->state_version = instance->state_version;
    memcpy(tape->dims, instance->dims, sizeof tape->dims);
    memcpy(tape->inputs, instance->addresses, (size_t)instance->plan->tensors.count * sizeof *tape->inputs);
    return OK;
}

static Status run_backward(Instance *instance, Tape *tape, bool accumulate, Diag *diag) {
    int variant = tape->variant;
    TRY(refresh_weights(instance, variant, diag));
    instance_note_shapes(instance, ROLE_RESULT_GRAD);
    instance_note_shapes(instance, ROLE_INPUT_GRAD);
    tape->variant = NONE;
    return run_stages(instance, tape, variant, STAGE_BACKWARD, STAGE_UPDATE, accumulate, &instance->met_nonfinite,
                      diag);
}

Status instance_forward(Instance *instance, Tape *tape, Diag *diag) {
    TRY(choose_tape(instance, &tape, diag));
    TRY(resolve_forward(instance, diag));
    return run_forward(instance, tape, diag);
}

Status instance_backward(Instance *instance, Tape *tape, bool accumulate, Diag *diag) {
    TRY(choose_tape(instance, &tape, diag));
    if (!plan_trains(instance->plan))
        return FAIL(diag, ERR_ORDER, "the plan was compiled for inference, so it has no backward pass");
    if (tape->variant == NONE)
        return FAIL(diag, ERR_ORDER, "each backward needs a forward of its own before it, on the same tape");
    if (tape->weights_version != atomic_load(&instance->weights->version) ||
        tape->state_version != instance->state_version)
        return FAIL(diag, ERR_ORDER, "the weights or the FP8 state were replaced between forward and backward");
    TRY(instance_set_dims(instance, tape->dims, diag));
    for (int i = 0; i < instance->plan->tensors.count; i++)
        if (instance->plan->tensors.items[i].role == ROLE_INPUT)
            instance->addresses[i] = tape->inputs[i];
    TRY(resolve_backward(instance, diag));
    return run_backward(instance, tape, accumulate, diag);
}

Status instance_step(Instance *instance, bool accumulate, Diag *diag) {
    TRY(resolve_forward(instance, diag));
    TRY(resolve_backward(instance, diag));
    TRY(run_forward(instance, instance->tape, diag));
    return plan_trains(instance->plan) ? run_backward(instance, instance->tape, accumulate, diag) : OK;
}
