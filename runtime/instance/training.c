/* What a training run keeps beside its gradients: the dropout seed and the optimizer's progress. */
#include "runtime/instance/instance.h"

Status instance_require_optimizer(const Instance *instance, Diag *diag) {
    return plan_optimizes(instance->plan) ? OK : FAIL(diag, ERR_ORDER, "the plan was compiled without an optimizer");
}

static int32_t hash_in(int32_t key, uint64_t number) {
    return hash_pair(hash_pair(key, (int32_t)(uint32_t)number), (int32_t)(uint32_t)(number >> 32));
}

Status instance_set_masks(Instance *instance, Masks masks, Diag *diag) {
    if (instance->dropout_key == NONE)
        return OK;
    Device *device = instance->device;
    uint64_t replica = device->link ? (uint64_t)link_index(device->link, AXES_DP) : 0;
    int32_t key = hash_in(hash_in(hash_in(0, instance->seed), instance->draws), replica);
    float active = masks == MASKS_NEW;
    if (masks != MASKS_OFF)
        instance->draws++;
    TRY(device->backend->set_words(device, instance->addresses[instance->dropout_key], &key, 1, diag));
    return device->backend->set_words(device, instance->addresses[instance->dropout_active], &active, 1, diag);
}

Status instance_read_progress(Instance *instance, float progress[PROGRESS_COLUMNS], Diag *diag) {
    TRY(instance_require_optimizer(instance, diag));
    Device *device = instance->device;
    TRY(device->backend->read(device, progress, instance->addresses[instance->progress],
                              PROGRESS_COLUMNS * sizeof *progress, diag));
    if (progress[PROGRESS_LOSS_SCALE] == 0)
        progress[PROGRESS_LOSS_SCALE] = (float)instance->plan->tensors.items[instance->progress].fill_value;
    return OK;
}
