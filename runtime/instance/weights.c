#include "runtime/instance/weights.h"

#include <stdlib.h>
#include <string.h>

#include "base/file_watch.h"
#include "runtime/tensors/pretrained.h"
#include "runtime/tensors/shards.h"

Status weights_create(const Tensors *tensors, Weights **weights, Diag *diag) {
    *weights = malloc(sizeof **weights);
    if (!*weights)
        return FAIL_MEMORY(diag);
    **weights = (Weights){tensors, .version = 1, .lock = PTHREAD_MUTEX_INITIALIZER};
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
    free(resident->files);
    free(resident->frozen);
    free(resident);
}

static Status resident_create(Device *device, int ordinal, Resident **created, Diag *diag) {
    Resident *resident = malloc(sizeof *resident);
    if (!resident)
        return FAIL_MEMORY(diag);
    const Plan *plan = device->plan;
    size_t count = (size_t)plan->tensors.count;
    *resident = (Resident){plan,
                           device->prepares_for,
                           ordinal,
                           .params = calloc(count, sizeof(char *)),
                           .converted = calloc(count, sizeof(char *)),
                           .lock = PTHREAD_MUTEX_INITIALIZER,
                           .files = calloc(count, sizeof(void *)),
                           .frozen = calloc(count, sizeof(FrozenRow))};
    Status status = resident->params && resident->converted && resident->files && resident->frozen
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
    while (found &&
           (found->plan != device->plan || found->prepared_for != device->prepares_for || found->ordinal != ordinal))
        found = found->next;
    Status status = found ? OK : resident_create(device, ordinal, &found, diag);
    if (status == OK) {
        if (!found->users) {
            found->next = weights->residents;
            weights->residents = found;
        }
        found->users++;
    }
    pthread_mutex_unlock(&weights->lock);
    *resident = found;
    return status;
}

void resident_release(Weights *weights, Resident *resident, Device *device) {
    if (!resident)
        return;
    pthread_mutex_lock(&weights->lock);
    resident->users--;
    if (!resident->users) {
        Resident **link = &weights->residents;
        while (*link != resident)
            link = &(*link)->next;
        *link = resident->next;
        resident_destroy(resident, device);
    }
    pthread_mutex_unlock(&weights->lock);
}

static bool is_in_plan(const void *plan, const char *name) {
    return plan_find_tensor(plan, name) != NONE;
}

static Status survey_for(const Plan *plan, const Tensors *tensors, Checkpoint *checkpoint, Diag *diag) {
    *checkpoint = checkpoint_survey(tensors, (Promised){0});
    /* A plan for stored weights asks for the input scales that it needs. */
    if (strtol(plan_option(plan, "stored_weights"), NULL, 10))
        memset(checkpoint->static_input, 0, sizeof checkpoint->static_input);
    return checkpoint_check_unread(tensors, is_in_plan, plan, diag);
}

static Status start_generation(Resident *resident, const Tensors *tensors, Diag *diag) {
    TRY(tensors_check_files(tensors, diag));
    resident->generation++;
    resident->is_prepared = false;
    return survey_for(resident->plan, tensors, &resident->checkpoint, diag);
}

Status weights_check(const Plan *plan, const Tensors *tensors, Diag *diag) {
    TRY(tensors_check_files(tensors, diag));
    Checkpoint checkpoint;
    TRY(survey_for(plan, tensors, &checkpoint, diag));
    for (int i = 0; i < plan->tensors.count; i++) {
        const PlanTensor *tensor = &plan->tensors.items[i];
        if (tensor->role == ROLE_PARAM && tensors_find(tensors, plan_text(plan, tensor->name)))
            TRY(param_check_source(&checkpoint, plan, i, diag));
    }
    TRY(pretrained_check_strays(plan, tensors, diag));
    return frozen_verify(tensors, tensors, diag);
}

static bool is_newer(const Resident *resident, const NamedTensor *item) {
    return item && item->changed_at > resident->changes;
}

/* A trained param is the instance's own copy, which a caller may well be gathering into this very set. */
static bool was_replaced(const Resident *resident, const Tensors *tensors, const PlanTensor *param) {
    const NamedTensor *item = tensors_find_named(tensors, plan_text(resident->plan, param->name));
    if (plan_trains_tensor(resident->plan, param))
        return false;
    if (!item) /* a tied model's folder takes the head away */
        return resident->folders != tensors->folders;
    QuantizedWeight weight = {0};
    Diag ignored; /* resolving the param reports it */
    diag_init(&ignored);
    if (checkpoint_holds_codes(tensors, item) &&
        checkpoint_weight(&resident->checkpoint, item->name, &weight, &ignored) != OK)
        return true;
    return is_newer(resident, item) || is_newer(resident, weight.scale) || is_newer(resident, weight.global_scale);
}

/* The file may have changed by the time that a checkpoint is taken. */
static Status note_frozen(Resident *resident, const Tensors *tensors, int index, Diag *diag) {
    const Plan *plan = resident->plan;
    const PlanTensor *param = &plan->tensors.items[index];
    if (!plan_optimizes(plan) || plan_trains_tensor(plan, param))
        return OK;
    const char *name = plan_text(plan, param->name);
    const Tensor *given = tensors_find(tensors, name), whole = plan_whole_type(plan, param);
    resident->frozen[index] = (FrozenRow){0};
    if (!given) /* another rank's */
        return OK;
    Tensor values = weight_type(tensors, tensors_find_named(tensors, name));
    if (!file_watch_find(given->data) || !(tensor_same_shape(&values, &whole) || tensor_same_shape(given, &whole)))
        return OK;
    TRY(frozen_describe(tensors, name, &resident->frozen[index], diag));
    file_watch_evict(given->data, tensor_bytes(given));
    return OK;
}

static void list_files(Resident *resident, const Tensors *tensors) {
    const Plan *plan = resident->plan;
    resident->file_count = 0;
    for (const PlanTensor *param = plan->tensors.items; param < plan->tensors.items + plan->tensors.count; param++) {
        if (param->role != ROLE_PARAM || (plan_optimizes(plan) && !param->transient))
            continue;
        const Tensor *given = tensors_find(tensors, plan_text(plan, param->name));
        const void *file = given ? file_watch_find(given->data) : NULL;
        bool is_new = file != NULL;
        for (int i = 0; is_new && i < resident->file_count; i++)
            is_new = resident->files[i] != file;
        if (is_new)
            resident->files[resident->file_count++] = file;
    }
}

Status resident_check_files(const Resident *resident, Diag *diag) {
    for (int i = 0; i < resident->file_count; i++)
        TRY(file_watch_check(resident->files[i], diag));
    return OK;
}

Status resident_refresh(const Weights *weights, Resident *resident, Device *device, Diag *diag) {
    uint64_t version = atomic_load(&weights->version), generation = resident->generation;
    bool has_changed = resident->version != version;
    if (!has_changed && resident->changes == weights->tensors->changes)
        return OK;
    if (weights->check_origin && resident->configs != weights->tensors->configs)
        TRY(weights->check_origin(resident->plan, weights->tensors, diag));
    if (has_changed)
        TRY(start_generation(resident, weights->tensors, diag));
    for (int i = 0; i < resident->plan->tensors.count; i++) {
        const PlanTensor *tensor = &resident->plan->tensors.items[i];
        if (tensor->role != ROLE_PARAM || !(has_changed || was_replaced(resident, weights->tensors, tensor)))
            continue;
        if (!device_holds(device, i)) {
            TRY(note_frozen(resident, weights->tensors, i, diag));
            continue;
        }
        if (resident->generation == generation)
            TRY(start_generation(resident, weights->tensors, diag));
        TRY(tensor->transient ? param_check_source(&resident->checkpoint, resident->plan, i, diag)
                              : param_resolve(resident, device, i, diag));
        TRY(note_frozen(resident, weights->tensors, i, diag));
    }
    TRY(pretrained_check_strays(resident->plan, weights->tensors, diag));
    if (has_changed)
        TRY(frozen_verify(weights->tensors, weights->tensors, diag));
    list_files(resident, weights->tensors);
    resident->version = version;
    resident->folders = weights->tensors->folders;
    resident->configs = weights->tensors->configs;
    resident->changes = weights->tensors->changes;
    return OK;
}

void resident_drop_transients(Resident *resident, Device *device, const int32_t *kept, int count) {
    for (int i = 0; i < resident->plan->tensors.count; i++) {
        bool stays = !resident->plan->tensors.items[i].transient;
        for (int k = 0; k < count && resident->params[i]; k++)
            stays |= plan_own_peer(resident->plan, device_rank(device), kept[k]) == i;
        if (stays)
            continue;
        if (resident->converted[i])
            device->backend->release(device, resident->converted[i]);
        resident->params[i] = resident->converted[i] = NULL;
    }
}

Status resident_fetch_transients(Resident *resident, Device *device, const int32_t *wanted, int count, Diag *diag) {
    for (int k = 0; k < count; k++) {
        int own = plan_own_peer(resident->plan, device_rank(device), wanted[k]);
        const PlanTensor *param = &resident->plan->tensors.items[own];
        if (!param->transient || param->stack_index || resident->params[own])
            continue;
        resident_drop_transients(resident, device, wanted, count);
        for (int part = 0; part < max64(param->stack_count, 1); part++)
            TRY(param_resolve(resident, device, own + part, diag));
    }
    return OK;
}

void resident_evict_params(const Resident *resident, const Device *device, const int32_t *read, int count) {
    for (int k = 0; k < count; k++) {
        Tensor type = plan_tensor_at(resident->plan, &resident->plan->tensors.items[read[k]], NULL);
        file_watch_evict(resident->params[plan_own_peer(resident->plan, device_rank(device), read[k])],
                         tensor_bytes(&type));
    }
}
