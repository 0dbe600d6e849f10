/* The caller's buffers, and the run-time dims that their shapes give. */
#include <inttypes.h>
#include <string.h>

#include "base/block.h"
#include "runtime/instance/instance.h"

static Status find_tensor(const Plan *plan, const char *name, int *index, Diag *diag) {
    *index = plan_find_tensor(plan, name);
    if (*index != NONE)
        return OK;
    Guess guess = {name};
    for (int i = 0; i < plan->tensors.count; i++)
        guess_consider(&guess, plan_text(plan, plan->tensors.items[i].name));
    return FAIL(diag, ERR_TENSOR, "the plan has no tensor '%s'%s", name, guess_hint(&guess).text);
}

static Status find_held_tensor(const Instance *instance, const char *name, int *index, Diag *diag) {
    TRY(find_tensor(instance->plan, name, index, diag));
    if (device_holds(instance->device, *index))
        return OK;
    return FAIL(
        diag, ERR_TENSOR,
        "rank %d does not hold '%s': it lies on those with the index %d along ep, from which it can be gathered",
        device_rank(instance->device), name, instance->plan->tensors.items[*index].holder);
}

static Status report_misfit(const Plan *plan, const PlanTensor *wanted, const Tensor *given, Phrase detail,
                            Diag *diag) {
    return FAIL(diag, ERR_TENSOR, "'%s' is %s, but the model needs %s%s", plan_text(plan, wanted->name),
                tensor_type(given).text, plan_tensor_type(plan, wanted).text, detail.text);
}

static Status check_bindable(const char *name, TensorRole role, Diag *diag) {
    if (role == ROLE_PARAM)
        return FAIL(diag, ERR_TENSOR, "'%s' cannot be bound: a param comes from the weights", name);
    if (role_is_instances(role))
        return FAIL(diag, ERR_TENSOR, "'%s' cannot be bound: %s belongs to the instance", name,
                    role == ROLE_STATE ? "FP8 state" : "it");
    return OK;
}

/* Sizes that depend on the dims are checked by each call. */
static Status check_buffer(const Instance *instance, const PlanTensor *wanted, const Tensor *given, Diag *diag) {
    const Plan *plan = instance->plan;
    const char *name = plan_text(plan, wanted->name);
    bool on_cpu = instance->device->backend->uses_host_memory;
    if (given->on_device && on_cpu)
        return FAIL(diag, ERR_TENSOR, "'%s' is on a GPU, and the plan is for the CPU", name);
    if (wanted->role == ROLE_LAYER_STATE && !given->on_device && !on_cpu)
        return FAIL(diag, ERR_TENSOR, "'%s' is in host memory, but a state must be on the GPU that runs the plan",
                    name);
    bool fits = given->dtype == (DType)wanted->dtype && given->rank == wanted->rank;
    for (int axis = 0; fits && axis < wanted->rank; axis++)
        fits = !poly_is_constant(&plan->extents.items[wanted->shape[axis]]) ||
               given->shape[axis] == plan_extent_bound(plan, wanted->shape[axis]);
    return fits ? OK : report_misfit(plan, wanted, given, (Phrase){""}, diag);
}

Status instance_bind(Instance *instance, const char *name, const Tensor *tensor, Diag *diag) {
    int index;
    TRY(find_held_tensor(instance, name, &index, diag));
    const PlanTensor *wanted = &instance->plan->tensors.items[index];
    TRY(check_bindable(name, wanted->role, diag));
    if (tensor) {
        TRY(check_buffer(instance, wanted, tensor, diag));
        instance->bindings[index].tensor = *tensor;
    }
    instance->bindings[index].is_bound = tensor != NULL;
    if (wanted->role == ROLE_LAYER_STATE) {
        fresh_slots_trust(&instance->fresh);
        instance->cache_version++;
    }
    return OK;
}

static Status mirror_on_host(Instance *instance, int index, Tensor *tensor, Diag *diag) {
    Binding *binding = &instance->bindings[index];
    Tensor largest = plan_tensor_at(instance->plan, &instance->plan->tensors.items[index], NULL);
    const char *on_device = tensor->data;
    if (!binding->mirror)
        TRY(block_create(tensor_bytes(&largest), "a copy on the host", &binding->mirror, diag));
    tensor->data = binding->mirror;
    return instance->device->backend->read(instance->device, binding->mirror, on_device, tensor_bytes(tensor), diag);
}

static bool is_read(const PlanTensor *tensor) {
    return tensor->role == ROLE_INPUT || tensor->role == ROLE_RESULT_GRAD;
}

Status instance_get(Instance *instance, const char *name, Tensor *tensor, Diag *diag) {
    int index;
    TRY(find_held_tensor(instance, name, &index, diag));
    const PlanTensor *wanted = &instance->plan->tensors.items[index];
    const Binding *binding = &instance->bindings[index];
    bool is_trained = plan_trains_tensor(instance->plan, wanted);
    if (wanted->role == ROLE_PARAM && !is_trained)
        return FAIL(diag, ERR_TENSOR, "'%s' is a param: find it in the tensors behind the weights", name);
    if (!binding->is_bound && is_read(wanted) && wanted->fill == FILL_NONE)
        return FAIL(diag, ERR_ORDER, "'%s' is not bound", name);
    if (is_trained)
        TRY(instance_restart_params(instance, diag));
    *tensor = binding->last;
    if (!binding->is_bound) {
        if (is_trained)
            tensor->data = instance->resident->params[index];
        else
            tensor->data = role_is_instances(wanted->role) ? instance->addresses[index] : binding->own;
        if (!tensor->data) {
            TRY(instance_allocate(instance, index, &instance->bindings[index].own, diag));
            tensor->data = binding->own;
        }
        return instance->device->backend->uses_host_memory ? OK : mirror_on_host(instance, index, tensor, diag);
    }
    if (is_read(wanted) || tensor_count(&binding->tensor) < tensor_count(tensor))
        *tensor = binding->tensor;
    tensor->data = binding->tensor.data;
    tensor->on_device = binding->tensor.on_device;
    return OK;
}

/* ", where batch = 2, seq = 7" */
static Phrase describe_dims(const Plan *plan, const int64_t *dims, uint32_t which) {
    Phrase text = {""};
    for (int dim = 0; dim < plan->dims.count; dim++)
        if (which >> dim & 1)
            phrase_append(&text, ", %s%s = %" PRId64, *text.text ? "" : "where ",
                          plan_text(plan, plan->dims.items[dim].name), dims[dim]);
    return text;
}

Status instance_set_dims(Instance *instance, const int64_t *dims, Diag *diag) {
    const Plan *plan = instance->plan;
    for (int i = 0; i < plan->extents.count; i++) {
        int64_t size;
        if (!poly_evaluate(&plan->extents.items[i], dims, &size) || size < 0)
            return FAIL(diag, ERR_TENSOR, "the inputs are too small: the model has a size %s%s",
                        plan_extent_text(plan, i).text,
                        describe_dims(plan, dims, poly_dims(&plan->extents.items[i])).text);
    }
    for (int i = 0; i < plan->extents.count; i++)
        if (!poly_evaluate(&plan->extents.items[i], dims, &instance->extents[i]))
            return FAIL(diag, ERR_INTERNAL, "a size that was checked overflows");
    memmove(instance->dims, dims, sizeof instance->dims);
    return OK;
}

typedef struct Solver {
    const Plan *plan;
    int64_t dims[MAX_DIMS]; /* 0 until known */
    uint32_t known;
} Solver;

/* An axis gives a dim when that is its only unknown: its size is then base + slope * dim. */
static Status solve_axis(Solver *s, const PlanTensor *wanted, const Tensor *given, int axis, Diag *diag) {
    const Polynomial *size = &s->plan->extents.items[wanted->shape[axis]];
    int dim = poly_solvable_dim(size, s->known);
    if (dim == NONE)
        return OK;
    int64_t base = 0, next = 0;
    bool evaluates = poly_evaluate(size, s->dims, &base);
    s->dims[dim] = 1;
    evaluates &= poly_evaluate(size, s->dims, &next);
    s->dims[dim] = 0;
    if (!evaluates || next == base)
        return OK;
    int64_t value = (given->shape[axis] - base) / (next - base);
    const PlanDim *declared = &s->plan->dims.items[dim];
    const char *name = plan_text(s->plan, declared->name);
    if (value > declared->bound)
        return report_misfit(s->plan, wanted, given,
                             phrase(" with %s <= %" PRId64 "; compile with -D %s=%" PRId64 " to raise the bound", name,
                                    declared->bound, name, value),
                             diag);
    s->dims[dim] = max64(value, 0);
    s->known |= 1U << dim;
    return OK;
}

Status instance_infer_dims(Instance *instance, Diag *diag) {
    const Plan *plan = instance->plan;
    Solver solver = {plan};
    uint32_t known_before;
    do {
        known_before = solver.known;
        for (int i = 0; i < plan->tensors.count; i++) {
            const PlanTensor *wanted = &plan->tensors.items[i];
            if (wanted->role == ROLE_INPUT && !instance->bindings[i].is_bound)
                return FAIL(diag, ERR_ORDER, "the input '%s' is not bound", plan_text(plan, wanted->name));
            for (int axis = 0; wanted->role == ROLE_INPUT && axis < wanted->rank; axis++)
                TRY(solve_axis(&solver, wanted, &instance->bindings[i].tensor, axis, diag));
        }
    } while (solver.known != known_before);
    return instance_set_dims(instance, solver.dims, diag);
}

Status instance_shape(Instance *instance, const char *name, Tensor *tensor, Diag *diag) {
    int index;
    TRY(find_tensor(instance->plan, name, &index, diag));
    TRY(instance_infer_dims(instance, diag));
    *tensor = plan_tensor_at(instance->plan, &instance->plan->tensors.items[index], instance->extents);
    return OK;
}

/* What is read must have exactly its shape. What is written needs only the room. */
static Status check_size(const Instance *instance, const PlanTensor *wanted, const Tensor *given, Diag *diag) {
    Tensor needed = plan_tensor_at(instance->plan, wanted, instance->extents);
    if (is_read(wanted) ? tensor_same_shape(given, &needed) : tensor_count(given) >= tensor_count(&needed))
        return OK;
    uint32_t dims = 0;
    for (int axis = 0; axis < wanted->rank; axis++)
        dims |= poly_dims(&instance->plan->extents.items[wanted->shape[axis]]);
    return report_misfit(instance->plan, wanted, given, describe_dims(instance->plan, instance->dims, dims), diag);
}

static bool is_staged(const Instance *instance, const Binding *binding) {
    return binding->is_bound && !binding->tensor.on_device && !instance->device->backend->uses_host_memory;
}

/* The device has one set of places, so they serve one tape. An input keeps its place wherever the others are bound. */
static char *place_input(Instance *instance, const Tape *tape, int index, int64_t *taken) {
    Device *device = instance->device;
    if (instance->plan->tensors.items[index].role != ROLE_INPUT || tape != instance->tape ||
        !device->backend->place_input)
        return NULL;
    return device->backend->place_input(device, instance->dims, index, taken);
}

Status instance_resolve(Instance *instance, Tape *tape, TensorRole role, Diag *diag) {
    const Plan *plan = instance->plan;
    int64_t taken = 0;
    for (int i = 0; i < plan->tensors.count; i++) {
        const PlanTensor *wanted = &plan->tensors.items[i];
        Binding *binding = &instance->bindings[i];
        if (wanted->role != (int32_t)role || !device_holds(instance->device, i))
            continue;
        if (binding->is_bound)
            TRY(check_size(instance, wanted, &binding->tensor, diag));
        else if (is_read(wanted) && wanted->fill == FILL_NONE)
            return FAIL(diag, ERR_ORDER, "'%s' is not bound", plan_text(plan, wanted->name));
        char *place = place_input(instance, tape, i, &taken);
        binding->is_gathered = place && is_staged(instance, binding);
        instance->addresses[i] = binding->is_gathered ? place : binding->tensor.data;
        if (!binding->is_bound || (is_staged(instance, binding) && !binding->is_gathered)) {
            char **stand_in = binding->is_bound && is_read(wanted) ? &tape->staged[i] : &binding->own;
            TRY(instance_allocate(instance, i, stand_in, diag));
            instance->addresses[i] = *stand_in;
        }
    }
    return OK;
}

/* A caller that moves or shares the codes alone would have them decoded by the scales of other tokens. */
Status instance_check_caches(const Instance *instance, Diag *diag) {
    const Plan *plan = instance->plan;
    for (int i = 0; i < plan->tensors.count; i++) {
        const PlanTensor *cache = &plan->tensors.items[i];
        if (cache->role != ROLE_LAYER_STATE || !dtype_is_fp8(cache->dtype) || !instance->bindings[i].is_bound)
            continue;
        int scales = plan_find_companion(plan, cache, CACHE_SCALES_ENDING);
        if (scales != NONE && !instance->bindings[scales].is_bound)
            return FAIL(diag, ERR_ORDER, "the FP8 cache '%s' is bound, so its scales, '%s', must be too",
                        plan_text(plan, cache->name), plan_text(plan, plan->tensors.items[scales].name));
    }
    return OK;
}

int64_t instance_bytes_now(const Instance *instance, int index) {
    Tensor tensor = plan_tensor_at(instance->plan, &instance->plan->tensors.items[index], instance->extents);
    return tensor_bytes(&tensor);
}

void instance_note_shapes(Instance *instance, TensorRole role) {
    const Plan *plan = instance->plan;
    for (int i = 0; i < plan->tensors.count; i++)
        if (plan->tensors.items[i].role == (int32_t)role)
            instance->bindings[i].last = plan_tensor_at(plan, &plan->tensors.items[i], instance->extents);
}

Status instance_copy_staged(Instance *instance, TensorRole role, CopyDirection direction, Diag *diag) {
    Device *device = instance->device;
    for (int i = 0; i < instance->plan->tensors.count; i++) {
        const Binding *binding = &instance->bindings[i];
        if (instance->plan->tensors.items[i].role != (int32_t)role || !is_staged(instance, binding) ||
            binding->is_gathered)
            continue;
        int64_t bytes = instance_bytes_now(instance, i);
        if (direction == TO_DEVICE)
            TRY(device->backend->write(device, instance->addresses[i], binding->tensor.data, bytes, diag));
        else
            TRY(device->backend->read(device, binding->tensor.data, instance->addresses[i], bytes, diag));
    }
    return OK;
}

void instance_list_uploads(Instance *instance, Call *call) {
    call->uploads = instance->uploads;
    for (int i = 0; i < instance->plan->tensors.count; i++)
        if (instance->bindings[i].is_gathered)
            instance->uploads[call->upload_count++] =
                (Upload){instance->addresses[i], instance->bindings[i].tensor.data, instance_bytes_now(instance, i)};
}
