/* Allocates all that an instance will ever need. */
#include "runtime/instance.h"

#include <stdlib.h>

#include "runtime/block.h"
#include "runtime/fill.h"

void tape_destroy(Tape *tape) {
    if (!tape)
        return;
    block_destroy(tape->saved);
    free(tape->inputs);
    free(tape);
}

Status tape_create(const Instance *instance, Tape **created, Diag *diag) {
    Tape *tape = malloc(sizeof *tape);
    if (!tape)
        return FAIL_MEMORY(diag);
    *tape = (Tape){instance, NULL, calloc((size_t)instance->plan->tensors.count, sizeof(char *)), .variant = NONE};
    Status status = tape->inputs
                        ? block_create(plan_space_bytes(instance->plan, SPACE_SAVED), "a tape", &tape->saved, diag)
                        : FAIL_MEMORY(diag);
    if (status == OK)
        *created = tape;
    else
        tape_destroy(tape);
    return status;
}

void instance_destroy(Instance *instance) {
    if (!instance)
        return;
    for (int i = 0; instance->bindings && i < instance->plan->tensors.count; i++)
        block_destroy(instance->bindings[i].own);
    resident_release(instance->weights, instance->resident);
    tape_destroy(instance->tape);
    block_destroy(instance->workspace);
    cpu_destroy(&instance->cpu);
    free(instance->extents);
    free(instance->addresses);
    free(instance->bindings);
    free(instance);
}

static Status allocate_own(Instance *instance, int index, Diag *diag) {
    const PlanTensor *tensor = &instance->plan->tensors.items[index];
    bool is_read = tensor->role == ROLE_INPUT || tensor->role == ROLE_RESULT_GRAD;
    if (tensor->role == ROLE_PARAM || (is_read && tensor->fill == FILL_NONE))
        return OK;
    Tensor own = instance->bindings[index].last = plan_tensor_at(instance->plan, tensor, NULL);
    TRY(block_create(tensor_bytes(&own), plan_text(instance->plan, tensor->name), &instance->bindings[index].own,
                     diag));
    own.data = instance->addresses[index] = instance->bindings[index].own;
    fill_constant(&own, tensor->fill_value);
    return OK;
}

static Status allocate(Instance *instance, int threads, const char *kernels, Diag *diag) {
    const Plan *plan = instance->plan;
    instance->bindings = calloc((size_t)plan->tensors.count, sizeof *instance->bindings);
    instance->addresses = calloc((size_t)plan->tensors.count, sizeof *instance->addresses);
    instance->extents = calloc((size_t)plan->extents.count, sizeof *instance->extents);
    if (!instance->bindings || !instance->addresses || !instance->extents)
        return FAIL_MEMORY(diag);
    TRY(cpu_create(&instance->cpu, plan, threads, kernels, diag));
    TRY(block_create(plan_space_bytes(plan, SPACE_WORKSPACE), "the workspace", &instance->workspace, diag));
    TRY(tape_create(instance, &instance->tape, diag));

    bool has_state = false;
    for (int i = 0; i < plan->tensors.count; i++) {
        has_state |= plan->tensors.items[i].role == ROLE_STATE;
        TRY(allocate_own(instance, i, diag));
    }
    for (int i = 0; i < plan->extents.count; i++)
        instance->extents[i] = plan_extent_bound(plan, i);
    TRY(resident_acquire(instance->weights, plan, !has_state, &instance->resident, diag));
    pthread_mutex_lock(&instance->resident->lock);
    Status status = resident_refresh(instance->weights, instance->resident, diag);
    pthread_mutex_unlock(&instance->resident->lock);
    return status;
}

Status instance_create(const Plan *plan, Weights *weights, int threads, const char *kernels, Instance **created,
                       Diag *diag) {
    Instance *instance = malloc(sizeof *instance);
    if (!instance)
        return FAIL_MEMORY(diag);
    *instance = (Instance){plan, weights};
    Status status = allocate(instance, threads, kernels, diag);
    if (status == OK)
        *created = instance;
    else
        instance_destroy(instance);
    return status;
}
