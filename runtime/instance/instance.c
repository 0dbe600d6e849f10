/* An instance's memory. In host memory, where untouched pages are free, all of it is allocated at once. On a device, a
 * stand-in for a tensor waits until a call finds no buffer of the caller's there. For a functional plan,
 * whose calls bring their own, all but the FP8 state and the settings waits so. */
#include "runtime/instance/instance.h"

#include <stdlib.h>

#include "base/block.h"
#include "runtime/comm/communicator.h"
#include "runtime/device/collectives.h"
#include "runtime/tensors/fill.h"

void tape_destroy(Tape *tape) {
    if (!tape)
        return;
    Device *device = tape->instance->device;
    for (int i = 0; tape->staged && i < device->plan->tensors.count; i++)
        device->backend->release(device, tape->staged[i]);
    device->backend->release(device, tape->saved);
    free(tape->staged);
    free(tape->inputs);
    free(tape);
}

static Status allocate_space(Instance *instance, Space space, const char *purpose, char **block, Diag *diag) {
    Device *device = instance->device;
    return *block ? OK
                  : device->backend->allocate(device, plan_space_bytes(instance->plan, space), purpose, block, diag);
}

Status instance_allocate_spaces(Instance *instance, Diag *diag) {
    TRY(allocate_space(instance, SPACE_WORKSPACE, "the workspace", &instance->workspace, diag));
    return allocate_space(instance, SPACE_SAVED, "a tape", &instance->tape->saved, diag);
}

static Status create_tape(Instance *instance, bool has_memory, Tape **created, Diag *diag) {
    Tape *tape = malloc(sizeof *tape);
    if (!tape)
        return FAIL_MEMORY(diag);
    size_t count = (size_t)instance->plan->tensors.count;
    *tape = (Tape){instance, .inputs = calloc(count, sizeof(char *)), .staged = calloc(count, sizeof(char *)),
                   .variant = NONE};
    Status status = tape->inputs && tape->staged ? OK : FAIL_MEMORY(diag);
    if (status == OK && has_memory)
        status = allocate_space(instance, SPACE_SAVED, "a tape", &tape->saved, diag);
    if (status == OK)
        *created = tape;
    else
        tape_destroy(tape);
    return status;
}

Status tape_create(Instance *instance, Tape **tape, Diag *diag) {
    return create_tape(instance, true, tape, diag);
}

void instance_destroy(Instance *instance) {
    if (!instance)
        return;
    Device *device = instance->device;
    for (int i = 0; device && i < instance->plan->tensors.count; i++) {
        device->backend->release(device, instance->bindings[i].own);
        block_destroy(instance->bindings[i].mirror);
    }
    resident_release(instance->weights, instance->resident, device);
    tape_destroy(instance->tape);
    if (device) {
        device->backend->release(device, instance->workspace);
        block_destroy(device->trace);
        device->backend->close(device);
    }
    free(instance->fresh.counts);
    free(instance->extents);
    free(instance->uploads);
    free(instance->occupied);
    free(instance->addresses);
    free(instance->bindings);
    free(instance);
}

static Status write_first_value(Device *device, Tensor tensor, double value, Diag *diag) {
    char *to = tensor.data, *host;
    if (device->backend->uses_host_memory) {
        fill_constant(&tensor, value);
        return OK;
    }
    TRY(block_create(tensor_bytes(&tensor), "a first value", &host, diag));
    tensor.data = host;
    fill_constant(&tensor, value);
    Status status = device->backend->write(device, to, host, tensor_bytes(&tensor), diag);
    block_destroy(host);
    return status;
}

Status instance_allocate(Instance *instance, int index, char **block, Diag *diag) {
    if (*block)
        return OK;
    const PlanTensor *wanted = &instance->plan->tensors.items[index];
    Device *device = instance->device;
    Tensor tensor = plan_tensor_at(instance->plan, wanted, NULL);
    char *made;
    TRY(device->backend->allocate(device, tensor_bytes(&tensor), plan_text(instance->plan, wanted->name), &made, diag));
    tensor.data = made;
    Status status = OK;
    if (wanted->fill == FILL_CONSTANT || role_is_instances(wanted->role))
        status = write_first_value(device, tensor, wanted->fill == FILL_CONSTANT ? wanted->fill_value : 0, diag);
    if (status == OK)
        *block = made;
    else
        device->backend->release(device, made); /* or the next call would take it to be ready */
    return status;
}

static Status allocate_own(Instance *instance, int index, Diag *diag) {
    const PlanTensor *tensor = &instance->plan->tensors.items[index];
    Binding *binding = &instance->bindings[index];
    binding->last = plan_tensor_at(instance->plan, tensor, NULL);
    if (!device_holds(instance->device, index))
        return OK;
    bool is_optional = tensor->role == ROLE_RESULT_GRAD && tensor->fill != FILL_NONE;
    bool is_written = tensor->role == ROLE_RESULT || tensor->role == ROLE_INPUT_GRAD ||
                      tensor->role == ROLE_PARAM_GRAD || tensor->role == ROLE_LAYER_STATE;
    bool is_free = instance->device->backend->uses_host_memory && !takes_functional_calls(instance->plan);
    if (role_is_instances(tensor->role) || (is_free && (is_optional || is_written)))
        TRY(instance_allocate(instance, index, &binding->own, diag));
    instance->addresses[index] = plan_is_alarm(instance->plan, tensor) ? instance->device->alarm : binding->own;
    return OK;
}

static Status allocate_tables(Instance *instance, Diag *diag) {
    const Plan *plan = instance->plan;
    instance->bindings = calloc((size_t)plan->tensors.count, sizeof *instance->bindings);
    instance->addresses = calloc(2 * (size_t)plan->tensors.count, sizeof *instance->addresses);
    instance->occupied = calloc((size_t)plan->tensors.count, sizeof *instance->occupied);
    instance->uploads = calloc((size_t)plan->tensors.count, sizeof *instance->uploads);
    instance->extents = calloc((size_t)plan->extents.count, sizeof *instance->extents);
    if (!instance->bindings || !instance->addresses || !instance->occupied || !instance->uploads || !instance->extents)
        return FAIL_MEMORY(diag);
    instance->call_addresses = instance->addresses + plan->tensors.count;
    for (int i = 0; i < plan->extents.count; i++)
        instance->extents[i] = plan_extent_bound(plan, i);
    return OK;
}

static Status open_device(Instance *instance, const DeviceOptions *options, Diag *diag) {
    const Plan *plan = instance->plan;
    TRY(communicator_check_size(options->communicator, plan, diag));
    TRY((plan_architecture(plan) ? cuda_open : cpu_open)(plan, options, &instance->device, diag));
    if (!instance->device->link)
        return OK;
    TRY(instance_compare_plans(instance, diag));
    TRY(connect_groups(instance->device, diag));
    return plan_architecture(plan) ? warm_up_collectives(instance->device, diag) : OK;
}

static bool can_share_resident(const Instance *instance) {
    const Plan *plan = instance->plan;
    for (int i = 0; i < plan->tensors.count; i++)
        if (plan->tensors.items[i].role == ROLE_STATE)
            return false;
    return !plan_optimizes(plan) && !plan->options.functional && !instance->device->link;
}

static Status set_up(Instance *instance, const DeviceOptions *options, Diag *diag) {
    TRY(allocate_tables(instance, diag));
    TRY(fresh_slots_create(instance, diag));
    TRY(open_device(instance, options, diag));
    Device *device = instance->device;
    TRY(create_tape(instance, false, &instance->tape, diag));
    for (int i = 0; i < instance->plan->tensors.count; i++)
        TRY(allocate_own(instance, i, diag));
    TRY(resident_acquire(instance->weights, device, can_share_resident(instance) ? options->ordinal : NONE,
                         &instance->resident, diag));
    return takes_functional_calls(instance->plan) ? OK : instance_find_params(instance, diag);
}

Status instance_create(const Plan *plan, Weights *weights, const DeviceOptions *options, Instance **created,
                       Diag *diag) {
    Instance *instance = malloc(sizeof *instance);
    if (!instance)
        return FAIL_MEMORY(diag);
    *instance = (Instance){plan,
                           weights,
                           .dropout_key = plan_find_own_tensor(plan, DROPOUT_KEY_NAME),
                           .dropout_active = plan_find_own_tensor(plan, DROPOUT_ACTIVE_NAME),
                           .settings = plan_find_own_tensor(plan, SETTINGS_NAME),
                           .progress = plan_find_own_tensor(plan, PROGRESS_NAME)};
    Status status = set_up(instance, options, diag);
    if (status == OK) {
        *created = instance;
        return OK;
    }
    if (instance->device && instance->device->link)
        instance->device->link->broken = true; /* the others may have gone on, so closing it must not wait for them */
    instance_destroy(instance);
    return status;
}
