/* The checkpoints of a training run: gathering and saving one, and checking one that a run goes on from. */
#include <math.h>
#include <string.h>

#include "base/block.h"
#include "base/file_watch.h"
#include "runtime/instance/instance.h"
#include "runtime/instance/params.h"
#include "runtime/tensors/checksums.h"
#include "runtime/tensors/frozen.h"
#include "runtime/tensors/safetensors.h"
#include "runtime/tensors/shards.h"

#define DRAWS_NAME "dropout.draws"

static bool is_in_checkpoint(const Plan *plan, const PlanTensor *tensor) {
    return tensor->role == ROLE_OPTIMIZER_STATE || plan_trains_tensor(plan, tensor);
}

static bool has_checksum(const void *context, const char *name) {
    const Plan *plan = context;
    int index = plan_find_tensor(plan, name);
    if (index == NONE)
        return !strcmp(name, DRAWS_NAME) || !strcmp(name, FROZEN_NAME);
    return plan->tensors.items[index].role == ROLE_STATE || is_in_checkpoint(plan, &plan->tensors.items[index]);
}

/* The figures of the last update are only a report, and those of a skipped one need not be finite. */
static Status check_values(const char *name, const Tensor *tensor, Diag *diag) {
    bool is_progress = !strcmp(name, PROGRESS_NAME);
    bool has_sign = !is_progress && !length_before(name, SECOND_MOMENT_ENDING);
    int64_t count = is_progress ? min64(PROGRESS_LOSS, tensor_count(tensor)) : tensor_count(tensor);
    float values[1024];
    for (int64_t at = 0; at < count && dtype_is_wide(tensor->dtype); at += COUNT_OF(values)) {
        Tensor part = {(char *)tensor->data + dtype_bytes(tensor->dtype, at),
                       tensor->dtype,
                       1,
                       {min64(COUNT_OF(values), count - at)}};
        TRY(tensor_convert(&part, DTYPE_F32, values, name, diag));
        for (int64_t i = 0; i < part.shape[0]; i++)
            if (!isfinite(values[i]) || (values[i] < 0 && !has_sign))
                return FAIL(diag, ERR_DATA,
                            "the checkpoint's '%s' holds %g at element %lld, so no run can go on from it", name,
                            values[i], (long long)(at + i));
    }
    file_watch_evict(tensor->data, tensor_bytes(tensor));
    return OK;
}

static Status check_all_values(const Plan *plan, const Tensors *checkpoint, Diag *diag) {
    for (const PlanTensor *tensor = plan->tensors.items; tensor < plan->tensors.items + plan->tensors.count; tensor++) {
        const char *name = plan_text(plan, tensor->name);
        if (is_in_checkpoint(plan, tensor))
            TRY(check_values(name, tensors_find(checkpoint, name), diag));
    }
    return OK;
}

static bool is_left_out(const Plan *plan, const PlanTensor *tensor) {
    return tensor->role == ROLE_PARAM && !is_in_checkpoint(plan, tensor);
}

/* `row` is NULL on ranks that want no copy. */
static Status describe_frozen(Instance *instance, const PlanTensor *param, FrozenRow *row, Diag *diag) {
    const char *name = plan_text(instance->plan, param->name);
    FrozenRow noted = instance->resident->frozen[param - instance->plan->tensors.items];
    int32_t must_gather = !noted.name;
    TRY(instance_agree(instance, &must_gather, diag));
    if (row)
        *row = noted;
    if (!must_gather)
        return OK;
    if (!row)
        return instance_gather(instance, name, NULL, NULL, diag);
    Tensors *whole;
    TRY(tensors_create(&whole, diag));
    Status status = instance_gather(instance, name, NULL, whole, diag);
    if (status == OK)
        status = frozen_describe(whole, name, row, diag);
    tensors_destroy(whole);
    return status;
}

static Status record_frozen(Instance *instance, Tensors *into, Diag *diag) {
    const Plan *plan = instance->plan;
    int count = 0;
    for (int i = 0; i < plan->tensors.count; i++)
        count += is_left_out(plan, &plan->tensors.items[i]);
    FrozenRow *row = NULL;
    if (into)
        TRY(frozen_add_record(into, count, &row, diag));
    for (const PlanTensor *tensor = plan->tensors.items; tensor < plan->tensors.items + plan->tensors.count; tensor++)
        if (is_left_out(plan, tensor))
            TRY(describe_frozen(instance, tensor, into ? row++ : NULL, diag));
    return OK;
}

/* Transient params are read again for each step. What was trained does not depend on them. */
static Status refresh_unless_files_changed(Instance *instance, Diag *diag) {
    Diag ignored;
    diag_init(&ignored);
    int32_t have_changed = resident_check_files(instance->resident, &ignored) != OK;
    TRY(instance_agree(instance, &have_changed, diag));
    return have_changed ? OK : instance_refresh_weights(instance, diag);
}

/* Adds what is small, and then the checksums. */
static Status complete_checkpoint(Instance *instance, Tensors *into, Diag *diag) {
    Tensor format = {NULL, DTYPE_I32}, draws = {NULL, DTYPE_I64, 1, {2}};
    TRY(tensors_allocate(into, FORMAT_NAME, &format, diag));
    TRY(tensors_allocate(into, DRAWS_NAME, &draws, diag));
    *(int32_t *)format.data = CHECKPOINT_FORMAT;
    memcpy(draws.data, (uint64_t[]){instance->seed, instance->draws}, 2 * sizeof(uint64_t));
    TRY(instance_read_state(instance, into, diag));
    return checksums_add(into, has_checksum, instance->plan, diag);
}

Status instance_read_checkpoint(Instance *instance, Tensors *into, Diag *diag) {
    const Plan *plan = instance->plan;
    TRY(instance_require_optimizer(instance, diag));
    TRY(refresh_unless_files_changed(instance, diag));
    for (const PlanTensor *tensor = plan->tensors.items; tensor < plan->tensors.items + plan->tensors.count; tensor++)
        if (is_in_checkpoint(plan, tensor))
            TRY(instance_gather(instance, plan_text(plan, tensor->name), NULL, into, diag));
    TRY(record_frozen(instance, into, diag));
    if (!into)
        return OK;
    TRY(check_all_values(plan, into, diag));
    return complete_checkpoint(instance, into, diag);
}

/* The rank that writes a checkpoint asks the others for one tensor after another, by its index, and at the end for
 * NONE. So it can stop at any failure of its own, and none is left waiting. */
typedef struct Saver {
    Instance *instance;
    Tensors *outline; /* all that the file will hold; what is gathered has no data */
    Tensors *current;
    bool only_params;
} Saver;

static Status ask_for_tensor(void *context, const NamedTensor *item, const void **data, Diag *diag) {
    Saver *s = context;
    int32_t index = plan_find_tensor(s->instance->plan, item->name);
    if (!tensor_count(&item->tensor))
        return OK;
    if (s->current->count)
        tensors_remove(s->current, s->current->items[0].name);
    TRY(instance_agree(s->instance, &index, diag));
    TRY(instance_gather(s->instance, item->name, NULL, s->current, diag));
    const NamedTensor *whole = s->current->items;
    *data = whole->tensor.data;
    if (!s->only_params)
        checksums_update(s->outline, whole);
    return check_values(item->name, &whole->tensor, diag);
}

static Status serve_tensors(Instance *instance, Diag *diag) {
    for (const Plan *plan = instance->plan;;) {
        int32_t index = NONE;
        TRY(instance_agree(instance, &index, diag));
        if (index == NONE)
            return OK;
        TRY(instance_gather(instance, plan_text(plan, plan->tensors.items[index].name), NULL, NULL, diag));
    }
}

static Status write_outline(Saver *s, const Tensors *extras, const char *path, Diag *diag) {
    const Plan *plan = s->instance->plan;
    if (extras)
        TRY(tensors_borrow(s->outline, extras, diag));
    for (const PlanTensor *tensor = plan->tensors.items; tensor < plan->tensors.items + plan->tensors.count; tensor++)
        if (s->only_params ? plan_trains_tensor(plan, tensor) : is_in_checkpoint(plan, tensor))
            TRY(tensors_put(s->outline, plan_text(plan, tensor->name), (Tensor[]){plan_whole_type(plan, tensor)}, NULL,
                            diag));
    if (!s->only_params)
        TRY(complete_checkpoint(s->instance, s->outline, diag));
    TensorSource source = {ask_for_tensor, s, s->only_params ? NULL : tensors_find_named(s->outline, CHECKSUMS_NAME)};
    StagedFile staged = {0};
    TRY(safetensors_stage_from(s->outline, &source, NULL, path, &staged, diag));
    Status status = file_commit(&staged, diag);
    file_discard(&staged);
    return status;
}

static Status lead_saving(Saver *s, const Tensors *extras, const char *path, Diag *diag) {
    TRY(tensors_create(&s->outline, diag));
    TRY(tensors_create(&s->current, diag));
    if (!s->only_params)
        TRY(record_frozen(s->instance, s->outline, diag));
    Status status = write_outline(s, extras, path, diag);
    Diag later;
    diag_init(&later);
    Status ending = instance_agree(s->instance, &(int32_t){NONE}, status == OK ? diag : &later);
    return status == OK ? ending : status;
}

static Status check_one_rank_writes(Instance *instance, bool writes, Diag *diag) {
    char *gathered = NULL;
    Status status = gather_bytes(instance->device, AXES_ALL, &(char){writes}, 1, &gathered, diag);
    int writers = 0;
    for (int rank = 0; status == OK && rank < plan_ranks(instance->plan, AXES_ALL); rank++)
        writers += gathered[rank];
    block_destroy(gathered);
    if (status == OK && writers != 1)
        return FAIL(diag, ERR_ARGUMENT, "one rank must give the checkpoint's path, but %d did", writers);
    return status;
}

Status instance_save_checkpoint(Instance *instance, const Tensors *extras, bool only_params, const char *path,
                                Diag *diag) {
    TRY(instance_require_optimizer(instance, diag));
    TRY(check_one_rank_writes(instance, path != NULL, diag));
    TRY(refresh_unless_files_changed(instance, diag));
    if (!path) {
        TRY(only_params ? OK : record_frozen(instance, NULL, diag));
        return serve_tensors(instance, diag);
    }
    Saver s = {instance, .only_params = only_params};
    Status status = lead_saving(&s, extras, path, diag);
    tensors_destroy(s.current);
    tensors_destroy(s.outline);
    return status;
}

static const Tensor *find_numbers(const Tensors *from, const char *name, DType dtype, int64_t count) {
    const Tensor *tensor = tensors_find(from, name);
    return tensor && tensor->dtype == dtype && tensor_count(tensor) == count && !tensor->on_device ? tensor : NULL;
}

static Status check_format(const Tensors *from, Diag *diag) {
    const Tensor *format = find_numbers(from, FORMAT_NAME, DTYPE_I32, 1);
    if (format && *(const int32_t *)format->data > CHECKPOINT_FORMAT)
        return FAIL(diag, ERR_UNSUPPORTED, "this is checkpoint format %d, and this release reads up to %d",
                    *(const int32_t *)format->data, CHECKPOINT_FORMAT);
    if (format && *(const int32_t *)format->data < FORMAT_WITHOUT_CHECKSUMS)
        format = NULL;
    if (!format || !find_numbers(from, DRAWS_NAME, DTYPE_I64, 2))
        return FAIL(diag, ERR_FORMAT, "this is not a training checkpoint: it has no valid '%s'",
                    format ? DRAWS_NAME : FORMAT_NAME);
    return OK;
}

Status checkpoint_verify(const Tensors *tensors, Diag *diag) {
    return checkpoint_has_checksums(tensors) ? checksums_verify(tensors, false, diag) : OK;
}

static Status check_tensor(const Plan *plan, const PlanTensor *wanted, const Tensors *from, Diag *diag) {
    const char *name = plan_text(plan, wanted->name);
    const Tensor *given = tensors_find(from, name);
    Tensor whole = plan_whole_type(plan, wanted);
    if (!given)
        return FAIL(diag, ERR_TENSOR, "the checkpoint is of another model, or of other frozen params: it has no '%s'",
                    name);
    bool is_moment = length_before(name, FIRST_MOMENT_ENDING) || length_before(name, SECOND_MOMENT_ENDING);
    bool converts = is_moment && (given->dtype == DTYPE_F32 || given->dtype == DTYPE_BF16);
    if (given->on_device || (given->dtype != whole.dtype && !converts) || !tensor_same_shape(given, &whole))
        return FAIL(diag, ERR_TENSOR,
                    "the checkpoint is of another model: its '%s' is %s, and this one needs %s on the host", name,
                    tensor_type(given).text, tensor_type(&whole).text);
    return OK;
}

/* Going on without a param that the run has trained would lose that work in silence. */
static Status check_nothing_is_left(const Plan *plan, const Tensors *from, Diag *diag) {
    for (size_t i = 0; i < from->count; i++) {
        const NamedTensor *item = &from->items[i];
        int stem = length_before(item->name, FIRST_MOMENT_ENDING);
        if (stem && plan_find_tensor(plan, item->name) == NONE)
            return FAIL(diag, ERR_TENSOR,
                        "the checkpoint is of another model, or of other frozen params: it also trains '%.*s'", stem,
                        item->name);
    }
    return OK;
}

static bool has_fp8_state(const Plan *plan, const Tensors *from) {
    for (const PlanTensor *tensor = plan->tensors.items; tensor < plan->tensors.items + plan->tensors.count; tensor++)
        if (tensor->role == ROLE_STATE && tensors_find(from, plan_text(plan, tensor->name)))
            return true;
    return false;
}

Status instance_write_checkpoint(Instance *instance, const Tensors *from, Diag *diag) {
    TRY(tensors_check_files(from, diag));
    const Plan *plan = instance->plan;
    TRY(instance_require_optimizer(instance, diag));
    TRY(check_format(from, diag));
    for (const PlanTensor *tensor = plan->tensors.items; tensor < plan->tensors.items + plan->tensors.count; tensor++)
        if (is_in_checkpoint(plan, tensor))
            TRY(check_tensor(plan, tensor, from, diag));
    TRY(check_nothing_is_left(plan, from, diag));
    if (checkpoint_has_checksums(from))
        TRY(checksums_verify(from, true, diag));
    TRY(check_all_values(plan, from, diag));
    TRY(instance_refresh_weights(instance, diag)); /* now, or a change of theirs would later undo this */
    TRY(frozen_verify(from, instance->weights->tensors, diag));
    TRY(instance_write_state(instance, has_fp8_state(plan, from) ? from : NULL, diag));

    instance->resident->is_prepared = instance->has_micro_batch = instance->has_gradients = false;
    for (const PlanTensor *tensor = plan->tensors.items; tensor < plan->tensors.items + plan->tensors.count; tensor++)
        if (is_in_checkpoint(plan, tensor) && plan_rank_holds(plan, device_rank(instance->device), tensor))
            TRY(device_write_shard(instance->device, tensor, tensors_find(from, plan_text(plan, tensor->name)),
                                   instance->addresses[tensor - plan->tensors.items], diag));
    const uint64_t *draws = tensors_find(from, DRAWS_NAME)->data;
    instance->seed = draws[0];
    instance->draws = draws[1];
    return OK;
}
