#include "runtime/weights.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/block.h"
#include "runtime/fill.h"

Status weights_create(const Tensors *tensors, Weights **weights, Diag *diag) {
    *weights = malloc(sizeof **weights);
    if (!*weights)
        return FAIL_MEMORY(diag);
    **weights = (Weights){tensors, 1, PTHREAD_MUTEX_INITIALIZER};
    return OK;
}

void weights_destroy(Weights *weights) {
    if (weights)
        pthread_mutex_destroy(&weights->lock);
    free(weights);
}

void weights_changed(Weights *weights) {
    atomic_fetch_add(&weights->version, 1);
}

static void resident_destroy(Resident *resident, Device *device) {
    for (int i = 0; resident->converted && i < resident->plan->tensors.count; i++)
        device->backend->release(device, resident->converted[i]);
    device->backend->release(device, resident->prepared);
    pthread_mutex_destroy(&resident->lock);
    free(resident->converted);
    free(resident->params);
    free(resident);
}

static Status resident_create(Device *device, int ordinal, Resident **created, Diag *diag) {
    Resident *resident = malloc(sizeof *resident);
    if (!resident)
        return FAIL_MEMORY(diag);
    const Plan *plan = device->plan;
    size_t count = (size_t)plan->tensors.count;
    *resident = (Resident){
        plan, ordinal, calloc(count, sizeof(char *)), calloc(count, sizeof(char *)), NULL, PTHREAD_MUTEX_INITIALIZER};
    Status status = resident->params && resident->converted
                        ? device->backend->allocate(device, plan_space_bytes(plan, SPACE_PREPARED),
                                                    "the prepared weights", &resident->prepared, diag)
                        : FAIL_MEMORY(diag);
    if (status == OK)
        *created = resident;
    else
        resident_destroy(resident, device);
    return status;
}

Status resident_acquire(Weights *weights, Device *device, int ordinal, Resident **resident, Diag *diag) {
    pthread_mutex_lock(&weights->lock);
    Resident *found = ordinal == NONE ? NULL : weights->residents;
    while (found && (found->plan != device->plan || found->ordinal != ordinal))
        found = found->next;
    Status status = found ? OK : resident_create(device, ordinal, &found, diag);
    if (status == OK && !found->users++) {
        found->next = weights->residents;
        weights->residents = found;
    }
    pthread_mutex_unlock(&weights->lock);
    *resident = found;
    return status;
}

void resident_release(Weights *weights, Resident *resident, Device *device) {
    if (!resident)
        return;
    pthread_mutex_lock(&weights->lock);
    if (!--resident->users) {
        Resident **link = &weights->residents;
        while (*link != resident)
            link = &(*link)->next;
        *link = resident->next;
        resident_destroy(resident, device);
    }
    pthread_mutex_unlock(&weights->lock);
}

/* Suggests only a tensor that the plan has no other use for. */
static Status report_missing(const Tensors *tensors, const Plan *plan, const char *name, Diag *diag) {
    int others = -1;
    for (const PlanTensor *param = plan->tensors.items; param < plan->tensors.items + plan->tensors.count; param++)
        others += param->role == ROLE_PARAM && !tensors_find(tensors, plan_text(plan, param->name));
    Guess guess = {name};
    for (size_t i = 0; i < tensors->count; i++)
        if (plan_find_tensor(plan, tensors->items[i].name) == NONE)
            guess_consider(&guess, tensors->items[i].name);
    return FAIL(diag, ERR_TENSOR, "the weights have no '%s'%s%s", name,
                others ? phrase(", nor %d more of the params", others).text : "",
                guess.best ? phrase("; they do have '%s'", guess.best).text : "");
}

/* Its codes alone would load without complaint, and be wrong by the scale. */
static bool has_stored_scale(const Tensors *tensors, const char *name) {
    return tensors_find(tensors, phrase("%s_scale", name).text) ||
           tensors_find(tensors, phrase("%s_scale_inv", name).text);
}

static Status copy_param(Device *device, const Tensor *given, const Tensor *wanted, const char *name, char *to,
                         Diag *diag) {
    if (device->backend->uses_host_memory)
        return tensor_convert(given, wanted->dtype, to, name, diag);
    if (given->dtype == wanted->dtype)
        return device->backend->write(device, to, given->data, tensor_bytes(given), diag);
    char *converted;
    TRY(block_create(tensor_bytes(wanted), name, &converted, diag));
    Status status = tensor_convert(given, wanted->dtype, converted, name, diag);
    if (status == OK)
        status = device->backend->write(device, to, converted, tensor_bytes(wanted), diag);
    block_destroy(converted);
    return status;
}

static Status resolve_param(const Tensors *tensors, Resident *resident, Device *device, int index, Diag *diag) {
    const Plan *plan = resident->plan;
    const char *name = plan_text(plan, plan->tensors.items[index].name);
    const Tensor *given = tensors_find(tensors, name), wanted = plan_tensor_at(plan, &plan->tensors.items[index], NULL);
    if (!given)
        return report_missing(tensors, plan, name, diag);
    if (given->rank != wanted.rank ||
        memcmp(given->shape, wanted.shape, (size_t)wanted.rank * sizeof *wanted.shape) != 0)
        return FAIL(diag, ERR_TENSOR, "the weight '%s' is %s, but the model needs %s", name, tensor_type(given).text,
                    tensor_type(&wanted).text);
    if (dtype_is_fp8(given->dtype) && has_stored_scale(tensors, name))
        return FAIL(diag, ERR_UNSUPPORTED, "the weight '%s' is FP8 with a stored scale, which is not supported", name);
    if (given->on_device && device->backend->uses_host_memory)
        return FAIL(diag, ERR_TENSOR, "the weight '%s' is on a GPU, and the plan is for the CPU", name);
    resident->params[index] = given->data;
    if (given->dtype == wanted.dtype && given->on_device != device->backend->uses_host_memory)
        return OK;
    if (!resident->converted[index])
        TRY(device->backend->allocate(device, tensor_bytes(&wanted), name, &resident->converted[index], diag));
    resident->params[index] = resident->converted[index];
    return copy_param(device, given, &wanted, name, resident->converted[index], diag);
}

Status resident_refresh(const Weights *weights, Resident *resident, Device *device, Diag *diag) {
    uint64_t version = atomic_load(&weights->version);
    if (resident->version == version)
        return OK;
    resident->version = 0;
    resident->is_prepared = false;
    for (int i = 0; i < resident->plan->tensors.count; i++)
        if (resident->plan->tensors.items[i].role == ROLE_PARAM)
            TRY(resolve_param(weights->tensors, resident, device, i, diag));
    resident->version = version;
    return OK;
}
