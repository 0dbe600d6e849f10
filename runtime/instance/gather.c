/* What the ranks of an instance gather outside a step: tensors, and keys that must agree. It all goes from host memory
 * to host memory. */
#include <inttypes.h>
#include <string.h>

#include "base/block.h"
#include "base/checksum.h"
#include "base/file_watch.h"
#include "plan/file.h"
#include "runtime/instance/instance.h"
#include "runtime/tensors/shards.h"

enum { STAGED_BYTES = 16 << 20, MOST_NAMED = 8 };

/* `staging` has room for `most` bytes from each rank, and then for as many of this one's. */
static Status gather_staged(Device *device, MeshAxes over, Transfer all, char *staging, int64_t most, Diag *diag) {
    const Backend *backend = device->backend;
    int size = link_ranks(device->link, over);
    char *own = staging + size * most;
    for (int64_t at = 0; at < all.count; at += most) {
        Transfer part = {own, staging, min64(most, all.count - at)};
        TRY(backend->write(device, own, all.from + at, part.count, diag));
        TRY(backend->exchange(device, &(Collective){COLLECTIVE_ALL_GATHER, over, DTYPE_U8, &part, 1}, diag));
        for (int rank = 0; rank < size; rank++)
            TRY(backend->read(device, all.to + rank * all.count + at, staging + rank * part.count, part.count, diag));
    }
    return OK;
}

Status gather_bytes(Device *device, MeshAxes over, const void *from, int64_t bytes, char **gathered, Diag *diag) {
    const Backend *backend = device->backend;
    int size = plan_ranks(device->plan, over);
    TRY(block_create(size * bytes, "what is gathered from the ranks", gathered, diag));
    Transfer all = {from, *gathered, bytes};
    if (size == 1 || !bytes) {
        memcpy(*gathered, from, (size_t)bytes);
        return OK;
    }
    if (backend->uses_host_memory)
        return backend->exchange(device, &(Collective){COLLECTIVE_ALL_GATHER, over, DTYPE_U8, &all, 1}, diag);
    int64_t most = round_up(min64(bytes, STAGED_BYTES / size), BUFFER_ALIGN);
    char *staging;
    TRY(backend->allocate(device, (size + 1) * most, "what is gathered from the ranks", &staging, diag));
    Status status = gather_staged(device, over, all, staging, most, diag);
    backend->release(device, staging);
    return status;
}

/* As a maximum, in which the others have the lowest words. `staging` has room for them on the device. */
static Status broadcast_staged(Device *device, bool is_root, char *data, int64_t size, int32_t *words, char *staging,
                               Diag *diag) {
    const Backend *backend = device->backend;
    for (int64_t at = 0; at < size; at += STAGED_BYTES) {
        int64_t bytes = min64(STAGED_BYTES, size - at), count = ceil_div(bytes, sizeof *words);
        for (int64_t i = 0; i < count; i++)
            words[i] = INT32_MIN;
        if (is_root)
            memcpy(words, data + at, (size_t)bytes);
        TRY(backend->write(device, staging, words, count * (int64_t)sizeof *words, diag));
        Transfer part = {staging, staging, count};
        TRY(backend->exchange(device, &(Collective){COLLECTIVE_ALL_MAX, AXES_EP, DTYPE_I32, &part, 1}, diag));
        if (!is_root)
            TRY(backend->read(device, data + at, staging, bytes, diag));
    }
    return OK;
}

/* From one rank along ep to the others. */
static Status broadcast(Device *device, bool is_root, void *data, int64_t bytes, Diag *diag) {
    int64_t room = round_up(min64(bytes, STAGED_BYTES), sizeof(int32_t));
    char *words, *staging = NULL;
    TRY(block_create(room, "what one rank tells the others", &words, diag));
    Status status = device->backend->allocate(device, room, "what one rank tells the others", &staging, diag);
    if (status == OK)
        status = broadcast_staged(device, is_root, data, bytes, (int32_t *)words, staging, diag);
    device->backend->release(device, staging);
    block_destroy(words);
    return status;
}

/* Lists the ranks whose key is not that of rank 0, as "rank 1" or "ranks 1, 3"; empty if there are none. */
static Status find_dissenters(Device *device, uint64_t key, Phrase *dissenters, Diag *diag) {
    char *gathered = NULL;
    Status status = gather_bytes(device, AXES_ALL, &key, sizeof key, &gathered, diag);
    const uint64_t *keys = (const uint64_t *)gathered;
    Phrase list = {""};
    int count = 0;
    for (int rank = 1, size = plan_ranks(device->plan, AXES_ALL); status == OK && rank < size; rank++)
        if (keys[rank] != keys[0]) {
            if (count < MOST_NAMED)
                phrase_append(&list, "%s%d", count ? ", " : "", rank);
            count++;
        }
    if (count > MOST_NAMED)
        phrase_append(&list, " and %d more", count - MOST_NAMED);
    *dissenters = count ? phrase("rank%s %s", count > 1 ? "s" : "", list.text) : list;
    block_destroy(gathered);
    return status;
}

Status instance_compare_plans(Instance *instance, Diag *diag) {
    PlanHeader header;
    memcpy(&header, instance->plan->image, sizeof header);
    Phrase dissenters;
    TRY(find_dissenters(instance->device, header.checksum, &dissenters, diag));
    if (!*dissenters.text)
        return OK;
    return FAIL(
        diag, ERR_ARGUMENT,
        "the ranks have different plans: that of %s is not that of rank 0. All need the same model, options and "
        "release; this one has %s, with the checksum %016" PRIx64,
        dissenters.text, plan_option(instance->plan, "file"), header.checksum);
}

Status instance_agree(Instance *instance, int32_t *value, Diag *diag) {
    char *gathered = NULL;
    Status status = gather_bytes(instance->device, AXES_ALL, value, sizeof *value, &gathered, diag);
    for (int rank = 0, size = plan_ranks(instance->plan, AXES_ALL); status == OK && rank < size; rank++)
        *value = (int32_t)max64(*value, ((const int32_t *)gathered)[rank]);
    block_destroy(gathered);
    return status;
}

/* One call of instance_gather. */
typedef struct Gathering {
    Device *device;
    const PlanTensor *wanted;
    const char *name;
    Tensor own;                    /* what this rank brings */
    char *copy, *shard, *gathered; /* blocks, or NULL */
} Gathering;

static bool is_like_a_param(const PlanTensor *tensor) {
    return tensor->role == ROLE_PARAM || tensor->role == ROLE_PARAM_GRAD || tensor->role == ROLE_OPTIMIZER_STATE;
}

static Status bring_to_host(Gathering *g, Diag *diag) {
    if (!g->own.on_device)
        return OK;
    if (g->device->backend->uses_host_memory)
        return FAIL(diag, ERR_TENSOR, "'%s' is on a GPU, and the plan is for the CPU", g->name);
    TRY(block_create(tensor_bytes(&g->own), g->name, &g->copy, diag));
    TRY(g->device->backend->read(g->device, g->copy, g->own.data, tensor_bytes(&g->own), diag));
    g->own.data = g->copy;
    g->own.on_device = false;
    return OK;
}

/* The ranks that do not hold the tensor go on with a copy of the holder's. */
static Status copy_from_holder(Gathering *g, Diag *diag) {
    bool holds = plan_rank_holds(g->device->plan, device_rank(g->device), g->wanted);
    TRY(broadcast(g->device, holds, &g->own, sizeof g->own, diag));
    if (!holds) {
        TRY(block_create(tensor_bytes(&g->own), g->name, &g->copy, diag));
        g->own.data = g->copy;
    }
    return broadcast(g->device, holds, g->own.data, tensor_bytes(&g->own), diag);
}

/* Of a param that was given whole, only this rank's shard counts. */
static Status cut_to_shard(Gathering *g, Diag *diag) {
    const Plan *plan = g->device->plan;
    bool is_whole;
    TRY(shard_check(plan, g->wanted, &g->own, &is_whole, diag));
    if (!is_whole)
        return OK;
    Tensor whole = g->own;
    g->own = plan_tensor_at(plan, g->wanted, NULL);
    g->own.dtype = whole.dtype;
    TRY(block_create(tensor_bytes(&g->own), g->name, &g->shard, diag));
    g->own.data = g->shard;
    return shard_take((Shard){plan, g->wanted, g->device->link->rank}, &whole, NULL, whole.dtype, g->shard, diag);
}

static Status check_all_bring_the_same(const Gathering *g, Diag *diag) {
    Phrase request = phrase("%td %s", g->wanted - g->device->plan->tensors.items, tensor_type(&g->own).text),
           dissenters;
    TRY(find_dissenters(g->device, crc64(request.text, strlen(request.text)), &dissenters, diag));
    if (!*dissenters.text)
        return OK;
    return FAIL(diag, ERR_TENSOR,
                "cannot gather '%s', which is %s here: %s gave another name, type or shape than rank 0", g->name,
                tensor_type(&g->own).text, dissenters.text);
}

/* `whole` is NULL on ranks that want no copy. */
static Status gather_piece(Gathering *g, int64_t first, int64_t count, const Tensor *whole, Diag *diag) {
    const Plan *plan = g->device->plan;
    MeshAxes over = plan_tensor_divided(g->wanted);
    int64_t size = dtype_size(g->own.dtype);
    block_destroy(g->gathered);
    g->gathered = NULL;
    TRY(gather_bytes(g->device, over, (char *)g->own.data + first * size, count * size, &g->gathered, diag));
    for (int index = 0; whole && index < plan_ranks(plan, over); index++) {
        int rank = mesh_member(plan_mesh(plan), over, g->device->link->rank, index);
        shard_put((Shard){plan, g->wanted, rank}, g->gathered + index * count * size, first, count, whole);
    }
    return OK;
}

/* Piece by piece, so that a rank that wants no copy never holds the whole. */
static Status gather_shards(Gathering *g, Tensors *into, Diag *diag) {
    const Plan *plan = g->device->plan;
    Tensor whole = plan_whole_type(plan, g->wanted);
    whole.dtype = g->own.dtype;
    char *block = NULL;
    if (into)
        TRY(block_create(tensor_bytes(&whole), g->name, &block, diag));
    whole.data = block;
    int64_t piece = STAGED_BYTES / plan_ranks(plan, plan_tensor_divided(g->wanted)) / dtype_size(whole.dtype);
    Status status = OK;
    for (int64_t first = 0, count = tensor_count(&g->own); first < count && status == OK; first += piece)
        status = gather_piece(g, first, min64(piece, count - first), into ? &whole : NULL, diag);
    if (status == OK && into)
        return tensors_put(into, g->name, &whole, block, diag);
    block_destroy(block);
    return status;
}

static Status gather_replicas(Gathering *g, Tensors *into, Diag *diag) {
    if (g->own.rank == MAX_RANK)
        return FAIL(diag, ERR_UNSUPPORTED, "'%s' has %d axes, which leaves none for the replicas", g->name, MAX_RANK);
    TRY(gather_bytes(g->device, AXES_DP, g->own.data, tensor_bytes(&g->own), &g->gathered, diag));
    if (!into)
        return OK;
    Tensor stack = {g->gathered, g->own.dtype, g->own.rank + 1, {plan_ranks(g->device->plan, AXES_DP)}};
    memcpy(stack.shape + 1, g->own.shape, (size_t)g->own.rank * sizeof *stack.shape);
    g->gathered = NULL;
    return tensors_put(into, g->name, &stack, stack.data, diag);
}

static Status put_copy(const Gathering *g, Tensors *into, Diag *diag) {
    Tensor copy = g->own;
    char *block;
    TRY(block_create(tensor_bytes(&copy), g->name, &block, diag));
    copy.data = memcpy(block, g->own.data, (size_t)tensor_bytes(&copy));
    return tensors_put(into, g->name, &copy, block, diag);
}

static Status gather(Gathering *g, Tensors *into, Diag *diag) {
    TRY(bring_to_host(g, diag));
    if (g->wanted->has_peers)
        TRY(copy_from_holder(g, diag));
    /* FP4 that the plan dequantizes has no shards of its own, so each rank has it whole. */
    bool is_packed = g->wanted->role == ROLE_PARAM && g->own.dtype == DTYPE_U8 && dtype_is_wide(g->wanted->dtype);
    if (is_like_a_param(g->wanted) && !is_packed)
        TRY(cut_to_shard(g, diag));
    TRY(check_all_bring_the_same(g, diag));
    if (plan_tensor_divided(g->wanted) && !is_packed)
        return gather_shards(g, into, diag);
    if (!is_like_a_param(g->wanted) && g->wanted->role != ROLE_STATE && plan_ranks(g->device->plan, AXES_DP) > 1)
        return gather_replicas(g, into, diag);
    return into ? put_copy(g, into, diag) : OK;
}

/* Codes would be taken for plain values without them. A plan that keeps the codes has params for the scales. */
static Status bring_scales(const Gathering *g, const Tensors *weights, Tensors *into, Diag *diag) {
    const NamedTensor *codes = tensors_find_named(weights, g->name);
    Tensor whole = plan_whole_type(g->device->plan, g->wanted);
    if (into == weights || !dtype_is_arithmetic(whole.dtype) || !codes || !checkpoint_holds_codes(weights, codes) ||
        codes->tensor.dtype != g->own.dtype || !tensor_same_shape((Tensor[]){weight_type(weights, codes)}, &whole))
        return OK;
    QuantizedWeight weight;
    TRY(checkpoint_weight(&(Checkpoint){weights}, g->name, &weight, diag));
    const NamedTensor *scales[] = {weight.scale, weight.global_scale};
    for (int i = 0; i < COUNT_OF(scales); i++) {
        if (!scales[i] || scales[i]->tensor.on_device)
            continue;
        TRY(file_watch_check(scales[i]->tensor.data, diag));
        TRY(put_copy(&(Gathering){.name = scales[i]->name, .own = scales[i]->tensor}, into, diag));
    }
    return OK;
}

/* As it was given. If its file has changed since, a training run may have an exact copy. */
static Status find_untrained(const Instance *instance, const char *name, const Tensor *kept, const Tensor **found,
                             Diag *diag) {
    TRY(tensors_require(instance->weights->tensors, name, found, diag));
    if (!plan_optimizes(instance->plan) || !kept->data || kept->dtype != (*found)->dtype)
        return file_watch_check((*found)->data, diag);
    Diag ignored;
    diag_init(&ignored);
    if (file_watch_check((*found)->data, &ignored) != OK)
        *found = kept;
    return OK;
}

Status instance_gather(Instance *instance, const char *name, const Tensor *own, Tensors *into, Diag *diag) {
    const Plan *plan = instance->plan;
    int index = plan_find_tensor(plan, name);
    if (index == NONE)
        return FAIL(diag, ERR_TENSOR, "the plan has no tensor '%s'", name);
    Gathering g = {instance->device, &plan->tensors.items[index], plan_text(plan, plan->tensors.items[index].name)};
    const Tensor nothing = {0};
    Tensor kept = plan_tensor_at(plan, g.wanted, NULL); /* read in place, since a get would keep a copy on the host */
    kept.data = g.wanted->role == ROLE_PARAM ? instance->resident->params[index] : instance->addresses[index];
    kept.on_device = !g.device->backend->uses_host_memory;
    if (!device_holds(g.device, index))
        own = &nothing;
    if (!own && (plan_trains_tensor(plan, g.wanted) || g.wanted->role == ROLE_OPTIMIZER_STATE))
        own = &kept;
    if (!own && g.wanted->role == ROLE_PARAM)
        TRY(find_untrained(instance, name, &kept, &own, diag));
    if (own)
        g.own = *own;
    else
        TRY(instance_get(instance, name, &g.own, diag));
    Status status = gather(&g, into, diag);
    if (status == OK && into && g.wanted->role == ROLE_PARAM) {
        tensors_note_training(into, plan);
        status = bring_scales(&g, instance->weights->tensors, into, diag);
    }
    block_destroy(g.gathered);
    block_destroy(g.shard);
    block_destroy(g.copy);
    return status;
}
