#include "runtime/tensors/shards.h"

#include <string.h>

#include "runtime/tensors/weight_casts.h"

Status shard_check(const Plan *plan, const PlanTensor *tensor, const Tensor *given, bool *is_whole, Diag *diag) {
    const char *name = plan_text(plan, tensor->name);
    Tensor shard = plan_tensor_at(plan, tensor, NULL), whole = plan_whole_type(plan, tensor);
    *is_whole = !tensor_same_shape(given, &shard);
    if (!plan_tensor_divided(tensor))
        return tensor_check_weight(given, &shard, name, diag);
    if (!*is_whole || tensor_same_shape(given, &whole))
        return OK;
    return FAIL(diag, ERR_TENSOR, "the weight '%s' is %s, but the model needs %s, or a rank's shard of that, %s", name,
                tensor_type(given).text, tensor_type(&whole).text, tensor_type(&shard).text);
}

/* Walks the runs of elements that are adjacent both in the rank's part and in the whole. A shard has one for each
 * segment, for each index of the axes before the split one, and a slice has those of a range of the shard. */
typedef struct Runs {
    const int32_t *segments;
    int64_t segment_count, ranks, rank;
    int64_t inner;                    /* elements for each index of the split axis */
    int64_t first, end;               /* the range that is walked, in the shard */
    int64_t next, start;              /* the next segment, and where it starts in the shard */
    int64_t in_part, in_whole, count; /* the current run; the first counts from the range's start */
} Runs;

/* Of `count` elements of the part, from `first` on. */
static Runs runs_of(Shard shard, int64_t first, int64_t count) {
    const PlanTensor *tensor = shard.tensor;
    Mesh mesh = plan_mesh(shard.plan);
    Tensor part = plan_tensor_at(shard.plan, tensor, NULL), type = plan_unsliced_type(shard.plan, tensor);
    first += mesh_index(mesh, tensor->sliced, shard.rank) * tensor_count(&part);
    Runs runs = {
        .segments = shard.plan->arguments.items + tensor->first_segment,
        .segment_count = tensor->segment_count,
        .ranks = mesh_size(mesh, tensor->sharded),
        .rank = mesh_index(mesh, tensor->sharded, shard.rank),
        .inner = 1,
        .first = first,
        .end = min64(first + count, tensor_count(&type)),
    };
    if (!runs.segment_count || runs.first >= runs.end)
        return runs;
    for (int axis = tensor->split_axis + 1; axis < type.rank; axis++)
        runs.inner *= type.shape[axis];
    runs.start = first - first % (runs.inner * type.shape[tensor->split_axis]);
    return runs;
}

static bool next_run(Runs *runs) {
    for (runs->count = 0; runs->count <= 0;) {
        int64_t start = runs->start, from = max64(start, runs->first);
        if (from >= runs->end)
            return false;
        int64_t length = runs->segment_count
                             ? runs->segments[runs->next++ % runs->segment_count] / runs->ranks * runs->inner
                             : runs->end;
        runs->start += length;
        runs->in_part = from - runs->first;
        runs->in_whole = start * runs->ranks + runs->rank * length + from - start;
        runs->count = min64(runs->start, runs->end) - from;
    }
    return true;
}

Status shard_take(Shard shard, const Tensor *whole, const QuantizedWeight *quantized, DType dtype, char *to,
                  Diag *diag) {
    const char *name = plan_text(shard.plan, shard.tensor->name);
    if (whole->on_device)
        return FAIL(diag, ERR_TENSOR, "'%s' is whole and on a GPU; give it in host memory, or as a rank's shard", name);
    bool dequantizes = quantized && quantized->scale && dtype_is_float(dtype);
    if (whole->dtype != dtype)
        TRY(dequantizes ? weight_check_on_host(quantized, diag) : tensor_check_conversion(whole, dtype, name, diag));
    Tensor part = plan_tensor_at(shard.plan, shard.tensor, NULL);
    Runs runs = runs_of(shard, 0, tensor_count(&part));
    int64_t filled = max64(runs.end - runs.first, 0);
    memset(to + filled * dtype_size(dtype), 0, (size_t)((tensor_count(&part) - filled) * dtype_size(dtype)));
    while (next_run(&runs)) {
        Tensor run = {(char *)whole->data + dtype_bytes(whole->dtype, runs.in_whole), whole->dtype, 1, {runs.count}};
        char *place = to + runs.in_part * dtype_size(dtype);
        if (whole->dtype == dtype)
            memcpy(place, run.data, (size_t)tensor_bytes(&run));
        else if (dequantizes)
            weight_dequantize_run(quantized, runs.in_whole, runs.count, dtype, place);
        else
            TRY(tensor_convert(&run, dtype, place, name, diag));
    }
    return OK;
}

void shard_put(Shard shard, const char *from, int64_t first, int64_t count, const Tensor *whole) {
    int64_t size = dtype_size(whole->dtype);
    for (Runs runs = runs_of(shard, first, count); next_run(&runs);)
        memcpy((char *)whole->data + runs.in_whole * size, from + runs.in_part * size, (size_t)(runs.count * size));
}

/* Whether the plan has the whole of scales that differ from shard to shard. Those fit only the whole of the codes. */
static bool picks_its_scales(Shard shard, const QuantizedWeight *quantized) {
    int scale = quantized->scale ? plan_find_tensor(shard.plan, quantized->scale->name) : NONE;
    return scale != NONE && !shard.plan->tensors.items[scale].sharded && quantized->block.depth &&
           quantized->scale->tensor.shape[shard.tensor->split_axis] > 1;
}

/* A shard keeps the type that it was given in. But one that the plan dequantizes would no longer fit its scales. */
static Status add_shard(const Checkpoint *checkpoint, Shard shard, Tensors *shards, Diag *diag) {
    const char *name = plan_text(shard.plan, shard.tensor->name);
    const NamedTensor *item = tensors_find_named(checkpoint->tensors, name);
    if (!item)
        return OK;
    const Tensor type = dtype_is_wide(shard.tensor->dtype) ? weight_type(checkpoint->tensors, item) : item->tensor,
                 *given = &type;
    bool is_whole, holds_codes = checkpoint_holds_codes(checkpoint->tensors, item);
    TRY(shard_check(shard.plan, shard.tensor, given, &is_whole, diag));
    if (!is_whole)
        return OK;
    Tensor copy = plan_tensor_at(shard.plan, shard.tensor, NULL);
    QuantizedWeight quantized = {0};
    if (holds_codes)
        TRY(checkpoint_weight(checkpoint, name, &quantized, diag));
    if (holds_codes && dtype_is_arithmetic(copy.dtype))
        TRY(checkpoint_check_values(&quantized, diag));
    else if (picks_its_scales(shard, &quantized))
        return OK;
    else
        copy.dtype = given->dtype;
    TRY(tensors_allocate(shards, name, &copy, diag));
    return shard_take(shard, given, &quantized, copy.dtype, copy.data, diag);
}

Status tensors_shard(Tensors *tensors, const Plan *plan, int rank, Diag *diag) {
    int ranks = plan_ranks(plan, AXES_ALL);
    if (rank < 0 || rank >= ranks)
        return FAIL(diag, ERR_ARGUMENT, "the plan's ranks are from 0 to %d, so there is no rank %d", ranks - 1, rank);
    Tensors *shards;
    TRY(tensors_create(&shards, diag));
    Checkpoint checkpoint = checkpoint_survey(tensors, (Promised){0});
    Status status = OK;
    for (int i = 0; i < plan->tensors.count && status == OK; i++)
        if (plan->tensors.items[i].role == ROLE_PARAM && plan_tensor_divided(&plan->tensors.items[i]))
            status = add_shard(&checkpoint, (Shard){plan, &plan->tensors.items[i], rank}, shards, diag);
    if (status == OK)
        status = tensors_take(tensors, shards, diag);
    tensors_destroy(shards);
    return status;
}
