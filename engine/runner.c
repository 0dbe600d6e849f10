#include "engine/runner.h"

#include <string.h>

#include "base/block.h"
#include "engine/edits.h"

static const struct {
    const char *name;
    int rank;
} serving_inputs[SERVING_INPUTS] = {
    [INPUT_IDS] = {"input_ids", 1}, [INPUT_POSITIONS] = {"positions", 1},   [INPUT_OFFSETS] = {"offsets", 1},
    [INPUT_PAGES] = {"pages", 2},   [INPUT_LOGIT_ROWS] = {"logit_rows", 1},
};

/* ---- The interface */

#define CANNOT "the model cannot generate: "

static Status find_tensor(const Plan *plan, const char *name, TensorRole role, DType dtype, int rank, int *index,
                          Diag *diag) {
    *index = plan_find_tensor(plan, name);
    const PlanTensor *found = *index == NONE ? NULL : &plan->tensors.items[*index];
    if (found && found->role == (int32_t)role && found->dtype == (int32_t)dtype && found->rank == rank)
        return OK;
    return FAIL(diag, ERR_TENSOR,
                CANNOT "it has no %s of rank %d in %s. Compile a folder with --mode serve, or end a spec with "
                       "import \"fuse8:serving.f8\"",
                name, rank, dtype_names[dtype]);
}

static int32_t bound_of(const Plan *plan, int tensor, int axis) {
    return (int32_t)min64(plan_extent_bound(plan, plan->tensors.items[tensor].shape[axis]), INT32_MAX);
}

static uint32_t dims_of(const Plan *plan, Extent extent) {
    return poly_dims(&plan->extents.items[extent]);
}

/* A spec that gets one of these wrong still compiles, and most would run and give wrong tokens. */
static Status check_shapes(const Runner *runner, const Plan *plan, Diag *diag) {
    const PlanTensor *tensors = plan->tensors.items, *logits = &tensors[runner->logits];
    Extent rows[SERVING_INPUTS];
    for (int i = 0; i < SERVING_INPUTS; i++)
        rows[i] = tensors[runner->inputs[i]].shape[0];
    if (logits->shape[0] != rows[INPUT_LOGIT_ROWS] || dims_of(plan, logits->shape[1]))
        return FAIL(diag, ERR_UNSUPPORTED,
                    CANNOT "logits is %s, but needs a row of a fixed size for each of logit_rows. Pick those "
                           "before the head, with rows_of(h, logit_rows)",
                    plan_tensor_type(plan, logits).text);
    static const ServingInput lists[] = {INPUT_IDS, INPUT_PAGES, INPUT_LOGIT_ROWS};
    uint32_t taken = 0;
    for (const ServingInput *input = lists; input < lists + COUNT_OF(lists); input++) {
        const PlanTensor *tensor = &tensors[runner->inputs[*input]];
        uint32_t dims = dims_of(plan, rows[*input]);
        bool is_one_sequence = *input == INPUT_PAGES && rows[*input] == EXTENT_ONE;
        if ((!dims && !is_one_sequence) || dims & taken)
            return FAIL(diag, ERR_UNSUPPORTED, CANNOT "%s is %s, but its first size must be a dim of its own",
                        serving_inputs[*input].name, plan_tensor_type(plan, tensor).text);
        if (!plan_tensor_is_needed(tensor, STAGE_FORWARD))
            return FAIL(diag, ERR_UNSUPPORTED, CANNOT "it never reads %s", serving_inputs[*input].name);
        taken |= dims;
    }
    return OK;
}

static bool holds_input(const Runner *runner, const Plan *plan, int32_t index, ServingInput input) {
    const PlanBuffer *buffer = &plan->buffers.items[index];
    return buffer->space == SPACE_TENSOR && buffer->offset == runner->inputs[input];
}

/* One table of pages serves all layers, so the smallest cache counts. */
static Status add_cache(Runner *runner, const Plan *plan, const PlanSlots *slots, Diag *diag) {
    if (!holds_input(runner, plan, slots->positions, INPUT_POSITIONS) ||
        !holds_input(runner, plan, slots->offsets, INPUT_OFFSETS) ||
        !holds_input(runner, plan, slots->pages, INPUT_PAGES))
        return FAIL(diag, ERR_UNSUPPORTED,
                    CANNOT "each paged_attention must get the inputs positions, pages and offsets as they are");
    if (runner->page_size && runner->page_size != slots->page_size)
        return FAIL(diag, ERR_UNSUPPORTED, CANNOT "its caches have pages of different sizes");
    if (runner->refill_after && slots->refill_after && runner->refill_after != slots->refill_after)
        return FAIL(diag, ERR_UNSUPPORTED, CANNOT "its caches differ in refill_after");
    runner->refill_after = slots->refill_after ? slots->refill_after : runner->refill_after;
    if (!runner->page_size || slots->page_count < runner->page_count)
        runner->page_count = slots->page_count;
    runner->page_size = slots->page_size;
    return OK;
}

/* Attention to a fixed number of keys, such as learned ones, needs no cache. */
static bool lacks_cache(const Plan *plan, const PlanAttention *attention) {
    return !attention->page_size && (attention->buffers[SLOT_OFFSETS] != NONE || dims_of(plan, attention->key_length));
}

static Status find_caches(Runner *runner, const Plan *plan, Diag *diag) {
    static const char advice[] = "Call attend(q, k, v, places, ...) of fuse8:layers.f8, or paged_attention";
    for (const PlanKernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++) {
        if (kernel->kind == KERNEL_CACHE_SLOTS)
            TRY(add_cache(runner, plan, &kernel->slots, diag));
        if (kernel->kind == KERNEL_ATTENTION && lacks_cache(plan, &kernel->attention))
            return FAIL(diag, ERR_UNSUPPORTED,
                        CANNOT "the attention at %s has no cache, so it would see only the tokens of one step. %s",
                        plan_place_text(plan, kernel->line).text, advice);
    }
    const int32_t *starts = plan_steady_variant(plan)->stage_start;
    runner->has_other_state = starts[STAGE_UPDATE] < starts[STAGE_OPTIMIZE];
    return runner->page_count ? OK : FAIL(diag, ERR_TENSOR, CANNOT "it has no paged cache. %s", advice);
}

static Status find_interface(Runner *runner, const Plan *plan, Diag *diag) {
    const int *inputs = runner->inputs;
    for (int i = 0; i < SERVING_INPUTS; i++)
        TRY(find_tensor(plan, serving_inputs[i].name, ROLE_INPUT, DTYPE_I32, serving_inputs[i].rank, &runner->inputs[i],
                        diag));
    TRY(find_tensor(plan, "logits", ROLE_RESULT, DTYPE_F32, 2, &runner->logits, diag));
    if (plan_ranks(plan, AXES_DP) > 1 || takes_functional_calls(plan))
        return FAIL(diag, ERR_UNSUPPORTED, "a plan that is compiled with --dp or --functional cannot generate");
    TRY(find_caches(runner, plan, diag));
    TRY(check_shapes(runner, plan, diag));
    runner->most_tokens = bound_of(plan, inputs[INPUT_IDS], 0);
    runner->most_rows = (int32_t)min64(bound_of(plan, inputs[INPUT_LOGIT_ROWS], 0), runner->most_tokens);
    runner->most_sequences = (int32_t)min64(bound_of(plan, inputs[INPUT_PAGES], 0), runner->most_rows);
    runner->table_width = bound_of(plan, inputs[INPUT_PAGES], 1);
    runner->vocabulary = bound_of(plan, runner->logits, 1);
    if (!runner->most_sequences || !runner->table_width || !runner->vocabulary)
        return FAIL(diag, ERR_UNSUPPORTED, CANNOT "a step has no room for a token and its logits");
    return OK;
}

static Tensor input_for(const Runner *runner, ServingInput input, const Batch *batch) {
    const int64_t lengths[SERVING_INPUTS] = {[INPUT_IDS] = batch->tokens,
                                             [INPUT_POSITIONS] = batch->tokens,
                                             [INPUT_OFFSETS] = (int64_t)batch->count + 1,
                                             [INPUT_PAGES] = batch->count,
                                             [INPUT_LOGIT_ROWS] = batch->rows};
    return (Tensor){.data = runner->values[input],
                    .dtype = DTYPE_I32,
                    .rank = serving_inputs[input].rank,
                    .shape = {lengths[input], input == INPUT_PAGES ? runner->table_width : 0}};
}

#define ALLOCATE(array, count) block_create((count) * (int64_t)sizeof *(array), "an engine", (char **)&(array), diag)

Status runner_create(Runner *runner, Instance *instance, Diag *diag) {
    *runner = (Runner){instance};
    TRY(find_interface(runner, instance->plan, diag));
    Batch largest = {.count = runner->most_sequences, .tokens = runner->most_tokens, .rows = runner->most_rows};
    for (int i = 0; i < SERVING_INPUTS; i++) {
        Tensor input = input_for(runner, i, &largest);
        TRY(ALLOCATE(runner->values[i], tensor_count(&input)));
    }
    TRY(ALLOCATE(runner->rows, runner->most_rows));
    TRY(ALLOCATE(runner->sampled, runner->most_rows));
    TRY(ALLOCATE(runner->edits, (int64_t)runner->most_sequences * runner->vocabulary));
    return ALLOCATE(runner->edit_places, runner->vocabulary);
}

void runner_destroy(Runner *runner) {
    for (int i = 0; i < SERVING_INPUTS; i++)
        block_destroy(runner->values[i]);
    block_destroy(runner->rows);
    block_destroy(runner->sampled);
    block_destroy(runner->edits);
    block_destroy(runner->edit_places);
}

/* ---- A step */

static CacheVersion version_of(const Instance *instance) {
    return (CacheVersion){instance->resident->generation, instance->state_version, instance->cache_version};
}

Status runner_check_cache(Runner *runner, bool *is_stale, Diag *diag) {
    TRY(instance_find_params(runner->instance, diag));
    CacheVersion now = version_of(runner->instance);
    *is_stale = memcmp(&now, &runner->version, sizeof now) != 0;
    runner->version = now;
    return OK;
}

static void pack_inputs(Runner *runner, const Batch *batch) {
    int32_t *const *values = runner->values;
    int32_t token = 0, row = 0;
    for (int64_t i = 0; i < batch->count; i++) {
        Chunk chunk = batch->chunks[i];
        const Request *r = chunk.request;
        for (int32_t at = 0; at < chunk.count; at++, token++) {
            values[INPUT_IDS][token] = r->tokens[r->cached + at];
            values[INPUT_POSITIONS][token] = r->cached + at;
            if (at >= chunk.count - chunk.rows)
                values[INPUT_LOGIT_ROWS][row++] = token;
        }
        values[INPUT_OFFSETS][i + 1] = token;
        int32_t *listed = values[INPUT_PAGES] + i * runner->table_width;
        int64_t touched = ceil_div(r->cached + chunk.count, runner->page_size);
        for (int32_t place = 0; place < runner->table_width; place++)
            listed[place] = place < touched ? r->pages[place] : place < r->page_count ? PAGE_TO_COME : PAGE_UNUSED;
    }
}

/* The caller's own bindings are back in place afterwards, so the instance never points into the engine. */
static Status forward(Runner *runner, const Batch *batch, Diag *diag) {
    Instance *instance = runner->instance;
    Binding callers[SERVING_INPUTS];
    for (int i = 0; i < SERVING_INPUTS; i++) {
        Binding *binding = &instance->bindings[runner->inputs[i]];
        callers[i] = *binding;
        binding->tensor = input_for(runner, i, batch);
        binding->is_bound = true;
    }
    Status status = instance_forward(instance, NULL, diag);
    for (int i = 0; i < SERVING_INPUTS; i++) {
        instance->bindings[runner->inputs[i]].tensor = callers[i].tensor;
        instance->bindings[runner->inputs[i]].is_bound = callers[i].is_bound;
    }
    runner->version.contents = instance->cache_version;
    return status;
}

static Status sample(Runner *runner, const Batch *batch, Diag *diag) {
    SampleRow *row = runner->rows;
    LogitEdit *edits = runner->edits;
    for (const Chunk *chunk = batch->chunks; chunk < batch->chunks + batch->count; chunk++) {
        const Request *r = chunk->request;
        for (int32_t position = r->next_output; position < r->next_output + chunk->rows; position++, row++) {
            *row = (SampleRow){.given = position < r->length ? r->tokens[position] : NONE, .top_count = r->top_count};
            if (row->given != NONE)
                continue;
            row->edits = edits;
            row->edit_count = list_edits(r, edits, runner->edit_places);
            row->mask = r->mask;
            row->draw = request_next_draw(r);
            edits += row->edit_count;
        }
    }
    Device *device = runner->instance->device;
    SampleCall call = {.logits = (const float *)runner->instance->addresses[runner->logits],
                       .count = batch->rows,
                       .vocabulary = runner->vocabulary,
                       .rows = runner->rows,
                       .results = runner->sampled};
    return batch->rows ? device->backend->sample(device, &call, diag) : OK;
}

/* Their logits may differ in the last bit, and only one may have met an overflow. */
static Status agree_with_ranks(Runner *runner, const Batch *batch, bool *has_overflowed, Diag *diag) {
    int32_t any = *has_overflowed;
    TRY(instance_agree(runner->instance, &any, diag));
    *has_overflowed = any;
    char *gathered = NULL;
    int64_t bytes = batch->rows * (int64_t)sizeof *runner->sampled;
    Status status = gather_bytes(runner->instance->device, AXES_ALL, runner->sampled, bytes, &gathered, diag);
    if (status == OK)
        memcpy(runner->sampled, gathered, (size_t)bytes);
    block_destroy(gathered);
    return status;
}

Status runner_step(Runner *runner, const Batch *batch, Diag *diag) {
    bool has_overflowed = false;
    pack_inputs(runner, batch);
    Status status = forward(runner, batch, diag);
    if (status == OK)
        status = sample(runner, batch, diag);
    if (status == OK || status == ERR_DATA) /* or the next step would get the blame for this one's overflow */
        TRY(instance_wait(runner->instance, &has_overflowed, diag));
    TRY(status);
    if (plan_ranks(runner->instance->plan, AXES_ALL) > 1)
        TRY(agree_with_ranks(runner, batch, &has_overflowed, diag));
    if (has_overflowed)
        return FAIL(diag, ERR_DATA, "the model overflowed: a value that is not finite met a cast to FP8");
    return OK;
}

Status runner_read_logits(Runner *runner, const float **logits, Diag *diag) {
    Tensor tensor;
    TRY(instance_get(runner->instance, "logits", &tensor, diag));
    if (tensor.on_device)
        return FAIL(diag, ERR_TENSOR, "a request wants its logits on the host, but they are bound to device memory");
    *logits = tensor.data;
    return OK;
}
