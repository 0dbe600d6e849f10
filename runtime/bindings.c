/* The caller's buffers, and the run-time dims that their shapes give. */
#include <inttypes.h>
#include <string.h>

#include "runtime/block.h"
#include "runtime/instance.h"

static Status find_tensor(const Plan *plan, const char *name, int *index, Diag *diag) {
    *index = plan_find_tensor(plan, name);
    if (*index != NONE)
        return OK;
    Guess guess = {name};
    for (int i = 0; i < plan->tensors.count; i++)
        guess_consider(&guess, plan_text(plan, plan->tensors.items[i].name));
    return FAIL(diag, ERR_TENSOR, "the plan has no tensor '%s'%s", name, guess_hint(&guess).text);
}

static Status report_misfit(const Plan *plan, const PlanTensor *wanted, const Tensor *given, Phrase detail,
                            Diag *diag) {
    return FAIL(diag, ERR_TENSOR, "'%s' is %s, but the model needs %s%s", plan_text(plan, wanted->name),
                tensor_type(given).text, plan_tensor_type(plan, wanted).text, detail.text);
}

Status instance_bind(Instance *instance, const char *name, const Tensor *tensor, Diag *diag) {
    const Plan *plan = instance->plan;
    int index;
    TRY(find_tensor(plan, name, &index, diag));
    const PlanTensor *wanted = &plan->tensors.items[index];
    if (wanted->role == ROLE_PARAM || role_is_instances(wanted->role))
        return FAIL(diag, ERR_TENSOR, "'%s' cannot be bound: %s", name,
                    wanted->role == ROLE_PARAM   ? "a param comes from the weights"
                    : wanted->role == ROLE_STATE ? "FP8 state belongs to the instance"
                                                 : "it belongs to the instance");
    if (tensor && tensor->on_device && instance->device->backend->uses_host_memory)
        return FAIL(diag, ERR_TENSOR, "'%s' is on a GPU, and the plan is for the CPU", name);
    if (tensor && wanted->role == ROLE_LAYER_STATE && !tensor->on_device &&
        !instance->device->backend->uses_host_memory)
        return FAIL(diag, ERR_TENSOR, "'%s' is in host memory, but a state must be on the GPU that runs the plan",
                    name);
    bool fits = !tensor || (tensor->dtype == (DType)wanted->dtype && tensor->rank == wanted->rank);
    for (int axis = 0; tensor && fits && axis < wanted->rank; axis++)
        fits = !poly_is_constant(&plan->extents.items[wanted->shape[axis]]) ||
               tensor->shape[axis] == plan_extent_bound(plan, wanted->shape[axis]);
    if (!fits)
        return report_misfit(plan, wanted, tensor, (Phrase){""}, diag);
    instance->bindings[index].is_bound = tensor != NULL;
    if (tensor)
        instance->bindings[index].tensor = *tensor;
    return OK;
}

static Status mirror_on_host(Instance *instance, int index, Tensor *tensor, Diag *diag) {
    Binding *binding = &instance->bindings[index];
    Tensor largest = plan_tensor_at(instance->plan, &instance->plan->tensors.items[index], NULL);
    if (!tensor->data)
        TRY(instance_allocate(instance, index, &binding->own, diag));
    const char *on_device = tensor->data ? tensor->data : binding->own;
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
    TRY(find_tensor(instance->plan, name, &index, diag));
    const PlanTensor *wanted = &instance->plan->tensors.items[index];
    const Binding *binding = &instance->bindings[index];
    bool is_trained = plan_trains_tensor(instance->plan, wanted);
    if (wanted->role == ROLE_PARAM && !is_trained)
        return FAIL(diag, ERR_TENSOR, "'%s' is a param: find it in the tensors behind the weights", name);
    if (!binding->is_bound && is_read(wanted) && wanted->fill == FILL_NONE)
        return FAIL(diag, ERR_ORDER, "'%s' is not bound", name);
    *tensor = binding->last;
    if (!binding->is_bound) {
        tensor->data = is_trained                        ? instance->resident->params[index]
                       : role_is_instances(wanted->role) ? instance->addresses[index]
                                                         : binding->own;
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
    if (is_read(wanted) ? !memcmp(given->shape, needed.shape, (size_t)needed.rank * sizeof *needed.shape)
                        : tensor_count(given) >= tensor_count(&needed))
        return OK;
    uint32_t dims = 0;
    for (int axis = 0; axis < wanted->rank; axis++)
        dims |= poly_dims(&instance->plan->extents.items[wanted->shape[axis]]);
    return report_misfit(instance->plan, wanted, given, describe_dims(instance->plan, instance->dims, dims), diag);
}

static bool is_staged(const Instance *instance, const Binding *binding) {
    return binding->is_bound && !binding->tensor.on_device && !instance->device->backend->uses_host_memory;
}

Status instance_resolve(Instance *instance, Tape *tape, TensorRole role, Diag *diag) {
    const Plan *plan = instance->plan;
    for (int i = 0; i < plan->tensors.count; i++) {
        const PlanTensor *wanted = &plan->tensors.items[i];
        Binding *binding = &instance->bindings[i];
        if (wanted->role != (int32_t)role)
            continue;
        if (binding->is_bound)
            TRY(check_size(instance, wanted, &binding->tensor, diag));
        else if (is_read(wanted) && wanted->fill == FILL_NONE)
            return FAIL(diag, ERR_ORDER, "'%s' is not bound", plan_text(plan, wanted->name));
        instance->addresses[i] = binding->tensor.data;
        if (!binding->is_bound || is_staged(instance, binding)) {
            char **stand_in = binding->is_bound && is_read(wanted) ? &tape->staged[i] : &binding->own;
            TRY(instance_allocate(instance, i, stand_in, diag));
            instance->addresses[i] = *stand_in;
        }
    }
    return OK;
}

static int64_t bytes_now(const Instance *instance, int index) {
    Tensor tensor = plan_tensor_at(instance->plan, &instance->plan->tensors.items[index], instance->extents);
    return tensor_bytes(&tensor);
}

/* Shell's sort, since qsort allocates. */
static void sort_by_start(Occupied *items, int count) {
    int gap = 1;
    while (gap < count / 3)
        gap = 3 * gap + 1;
    for (; gap; gap /= 3)
        for (int i = gap; i < count; i++) {
            Occupied item = items[i];
            int at = i;
            for (; at >= gap && items[at - gap].start > item.start; at -= gap)
                items[at] = items[at - gap];
            items[at] = item;
        }
}

static int list_occupied(const Instance *instance, TensorRole read, TensorRole written) {
    int count = 0;
    for (int i = 0; i < instance->plan->tensors.count; i++) {
        TensorRole role = instance->plan->tensors.items[i].role;
        uintptr_t start = (uintptr_t)instance->addresses[i],
                  bytes = role == read || role == written ? (uintptr_t)bytes_now(instance, i) : 0;
        if (bytes)
            instance->occupied[count++] = (Occupied){start, start + bytes, i};
    }
    sort_by_start(instance->occupied, count);
    return count;
}

/* In the order of addresses, a buffer need only be held against the one of the other role that reaches furthest. */
Status instance_check_overlap(const Instance *instance, TensorRole read, TensorRole written, Diag *diag) {
    const Plan *plan = instance->plan;
    Occupied furthest[2] = {0}; /* of those written, and of those read */
    for (int i = 0, count = list_occupied(instance, read, written); i < count; i++) {
        Occupied own = instance->occupied[i];
        bool reads = plan->tensors.items[own.tensor].role == (int32_t)read;
        Occupied other = furthest[read == written || !reads];
        if (other.end > own.start) {
            int reader = reads && (read != written || own.tensor < other.tensor) ? own.tensor : other.tensor;
            return FAIL(diag, ERR_TENSOR,
                        "'%s' would be written over '%s' while that is read; bind it to a buffer of its own",
                        plan_text(plan, plan->tensors.items[own.tensor + other.tensor - reader].name),
                        plan_text(plan, plan->tensors.items[reader].name));
        }
        if (own.end > furthest[reads].end)
            furthest[reads] = own;
    }
    return OK;
}

void instance_note_shapes(Instance *instance, TensorRole role) {
    const Plan *plan = instance->plan;
    for (int i = 0; i < plan->tensors.count; i++)
        if (plan->tensors.items[i].role == (int32_t)role)
            instance->bindings[i].last = plan_tensor_at(plan, &plan->tensors.items[i], instance->extents);
}

Status instance_copy_staged(Instance *instance, TensorRole role, bool to_device, Diag *diag) {
    Device *device = instance->device;
    for (int i = 0; i < instance->plan->tensors.count; i++) {
        const Binding *binding = &instance->bindings[i];
        if (instance->plan->tensors.items[i].role != (int32_t)role || !is_staged(instance, binding))
            continue;
        TRY(to_device ? device->backend->write(device, instance->addresses[i], binding->tensor.data,
                                               bytes_now(instance, i), diag)
                      : device->backend->read(device, binding->tensor.data, instance->addresses[i],
                                              bytes_now(instance, i), diag));
    }
    return OK;
}
