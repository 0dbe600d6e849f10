/* Checks a serving step's sequences for what its kernels cannot know: that none passes the context limit, and that none
 * attends to keys and values that earlier weights gave, or that were made for another length, as under LongRoPE.
 *
 * Once the weights have changed, it counts for each page how many of its first slots have been written since. The
 * checks read the step's positions, offsets and pages on the host, and only where they could fail. They pass over any
 * that are out of range, which the step itself refuses. */
#include <stdlib.h>
#include <string.h>

#include "base/block.h"
#include "runtime/instance/instance.h"

/* What places a step's tokens, on the host. */
typedef struct Places {
    const PlanSlots *slots;
    int64_t sequences, rows, width;
    const int32_t *offsets, *positions, *pages;
} Places;

/* The positions that a step writes for one sequence. */
typedef struct Written {
    const int32_t *pages;
    int64_t first, last;
} Written;

static const PlanKernel *next_placing(const Plan *plan, const PlanKernel *after) {
    const int32_t *starts = plan_steady_variant(plan)->stage_start;
    for (int64_t i = after ? after - plan->kernels.items + 1 : starts[STAGE_FORWARD]; i < starts[STAGE_BACKWARD]; i++)
        if (plan->kernels.items[i].kind == KERNEL_CACHE_SLOTS)
            return &plan->kernels.items[i];
    return NULL;
}

Status fresh_slots_create(Instance *instance, Diag *diag) {
    const Plan *plan = instance->plan;
    FreshSlots *fresh = &instance->fresh;
    for (int i = 0; i < plan->tensors.count; i++)
        if (plan->tensors.items[i].role == ROLE_LAYER_STATE && plan->tensors.items[i].rank == 3)
            fresh->page_count = max64(fresh->page_count, plan_extent_bound(plan, plan->tensors.items[i].shape[0]));
    for (const PlanKernel *kernel = NULL; (kernel = next_placing(plan, kernel));)
        fresh->size += fresh->page_count;
    if (!fresh->size)
        return OK;
    fresh->counts = calloc((size_t)fresh->size, 3 * sizeof *fresh->counts);
    if (!fresh->counts)
        return FAIL_MEMORY(diag);
    fresh->next = fresh->counts + fresh->size;
    fresh->lengths = fresh->next + fresh->size;
    return OK;
}

static bool is_input(const Plan *plan, int32_t index) {
    const PlanBuffer *buffer = &plan->buffers.items[index];
    return buffer->space == SPACE_TENSOR && plan->tensors.items[buffer->offset].role == ROLE_INPUT;
}

/* Gives NULL within a caller's capture, which cannot read the device, and whose replays bring other values anyway. */
static Status read_input(Instance *instance, int32_t buffer, const int32_t **values, Diag *diag) {
    int64_t index = instance->plan->buffers.items[buffer].offset;
    Binding *binding = &instance->bindings[index];
    *values = binding->tensor.data;
    if (!binding->tensor.on_device)
        return OK;
    Tensor largest = plan_tensor_at(instance->plan, &instance->plan->tensors.items[index], NULL);
    if (!binding->mirror)
        TRY(block_create(tensor_bytes(&largest), "a copy on the host", &binding->mirror, diag));
    Diag attempt;
    diag_init(&attempt);
    Status status = instance->device->backend->read(instance->device, binding->mirror, binding->tensor.data,
                                                    instance_bytes_now(instance, (int)index), &attempt);
    *values = status == OK ? (const int32_t *)binding->mirror : NULL;
    return status == OK || status == ERR_ORDER ? OK : FAIL(diag, status, "%s", attempt.message);
}

/* It has no sequences if they cannot be read. */
static Status read_places(Instance *instance, const PlanSlots *slots, Places *places, Diag *diag) {
    const int64_t *extents = instance->extents;
    *places = (Places){slots, extents[slots->offset_count] - 1, extents[slots->rows], extents[slots->table_width]};
    TRY(read_input(instance, slots->offsets, &places->offsets, diag));
    TRY(read_input(instance, slots->positions, &places->positions, diag));
    TRY(read_input(instance, slots->pages, &places->pages, diag));
    if (!places->offsets || !places->positions || !places->pages)
        places->sequences = 0;
    return OK;
}

static bool find_written(const Places *places, int64_t sequence, Written *written) {
    int64_t from = places->offsets[sequence], to = places->offsets[sequence + 1];
    if (from < 0 || from >= to || to > places->rows)
        return false;
    int64_t first = places->positions[from];
    *written = (Written){places->pages + sequence * places->width, first, first + to - from - 1};
    return first >= 0 && written->last / places->slots->page_size < places->width;
}

static Status check_lengths(const Places *places, int64_t limit, Diag *diag) {
    Written written;
    for (int64_t sequence = 0; sequence < places->sequences; sequence++)
        if (find_written(places, sequence, &written) && written.last >= limit)
            return FAIL(diag, ERR_DATA,
                        "the context is full: sequence %lld would have %lld tokens, and the model's limit is %lld "
                        "(max_position_embeddings); see the instance's context_limit",
                        (long long)sequence, (long long)written.last + 1, (long long)limit);
    return OK;
}

/* Of the page at that place in the sequence's table. */
static int64_t slots_in_use(Written written, int64_t place, int64_t page_size) {
    return min64(written.last + 1 - place * page_size, page_size);
}

static void count_writes(const PlanSlots *slots, Written written, int32_t *counts, int64_t page_count) {
    int64_t size = slots->page_size;
    for (int64_t place = written.first / size; place <= written.last / size; place++) {
        int32_t page = written.pages[place];
        if (page >= 0 && page < page_count && written.first - place * size <= counts[page])
            counts[page] = (int32_t)max64(counts[page], slots_in_use(written, place, size));
    }
}

static int32_t find_stale_page(const PlanSlots *slots, Written written, const int32_t *counts, int64_t page_count) {
    int64_t size = slots->page_size, oldest = slots->window ? max64(written.first - slots->window + 1, 0) : 0;
    for (int64_t place = oldest / size; place <= written.last / size; place++) {
        int32_t page = written.pages[place];
        if (page >= 0 && page < page_count && counts[page] < slots_in_use(written, place, size))
            return page;
    }
    return NONE;
}

/* All writes come first, since a sequence may share a prefix that another brings in the same step. */
static Status check_freshness(const Places *places, int32_t *counts, int64_t page_count, Diag *diag) {
    Written written;
    for (int64_t sequence = 0; sequence < places->sequences; sequence++)
        if (find_written(places, sequence, &written))
            count_writes(places->slots, written, counts, page_count);
    for (int64_t sequence = 0; sequence < places->sequences; sequence++) {
        if (!find_written(places, sequence, &written))
            continue;
        int32_t page = find_stale_page(places->slots, written, counts, page_count);
        if (page != NONE)
            return FAIL(
                diag, ERR_DATA,
                "sequence %lld would read page %d of the cache, which it has not filled since the weights changed; "
                "feed it again from position 0",
                (long long)sequence, page);
    }
    return OK;
}

static Status check_refill(const Places *places, int64_t sequence, Written written, int32_t *lengths,
                           int64_t page_count, Diag *diag) {
    const PlanSlots *slots = places->slots;
    int64_t size = slots->page_size, oldest = slots->window ? max64(written.first - slots->window + 1, 0) : 0;
    int32_t mark = written.last < slots->refill_after ? written.pages[slots->refill_after / size] : PAGE_TO_COME;
    if (mark != PAGE_UNUSED && mark != PAGE_TO_COME)
        return FAIL(diag, ERR_DATA,
                    "this model must know whether sequence %lld has more than %d tokens; in its row of pages, follow "
                    "those that the step touches with -2 for each that the rest of its prompt needs, and then -1",
                    (long long)sequence, slots->refill_after);
    for (int64_t place = oldest / size; place <= written.last / size; place++) {
        int32_t page = written.pages[place];
        if (page < 0 || page >= page_count)
            continue;
        if (place * size < written.first && lengths[page] && lengths[page] != mark)
            return FAIL(diag, ERR_DATA,
                        "sequence %lld would read page %d of the cache, which was filled for a sequence of %s %d "
                        "tokens; feed it again from position 0",
                        (long long)sequence, page, mark == PAGE_UNUSED ? "more than" : "at most", slots->refill_after);
        lengths[page] = mark;
    }
    return OK;
}

static Status check_kernel(Instance *instance, const PlanSlots *slots, int32_t *counts, Diag *diag) {
    const Plan *plan = instance->plan;
    const FreshSlots *fresh = &instance->fresh;
    int64_t limit = instance->context_limit;
    bool can_pass_limit = limit && instance->extents[slots->table_width] * slots->page_size > limit;
    bool mixes_lengths =
        slots->refill_after > 0 && instance->extents[slots->table_width] > slots->refill_after / slots->page_size;
    bool are_inputs =
        is_input(plan, slots->offsets) && is_input(plan, slots->positions) && is_input(plan, slots->pages);
    if (!are_inputs && fresh->is_counting)
        return FAIL(diag, ERR_DATA,
                    "the cache is from before the weights changed, and this spec computes what it reads of it; bind "
                    "the cache again, and feed each sequence from position 0");
    if (!are_inputs || !(can_pass_limit || mixes_lengths || fresh->is_counting))
        return OK;
    Places places;
    TRY(read_places(instance, slots, &places, diag));
    if (can_pass_limit)
        TRY(check_lengths(&places, limit, diag));
    Written written;
    for (int64_t sequence = 0; mixes_lengths && sequence < places.sequences; sequence++)
        if (find_written(&places, sequence, &written))
            TRY(check_refill(&places, sequence, written, fresh->lengths, fresh->page_count, diag));
    return fresh->is_counting ? check_freshness(&places, counts, fresh->page_count, diag) : OK;
}

Status sequences_check(Instance *instance, Diag *diag) {
    FreshSlots *fresh = &instance->fresh;
    if (!fresh->size)
        return OK;
    size_t bytes = (size_t)fresh->size * sizeof *fresh->counts;
    if (fresh->generation && fresh->generation != instance->resident->generation) {
        memset(fresh->counts, 0, bytes);
        fresh->is_counting = true;
    }
    fresh->generation = instance->resident->generation;
    int32_t *counts = fresh->is_counting ? memcpy(fresh->next, fresh->counts, bytes) : fresh->next;
    for (const PlanKernel *kernel = NULL; (kernel = next_placing(instance->plan, kernel)); counts += fresh->page_count)
        TRY(check_kernel(instance, &kernel->slots, counts, diag));
    return OK;
}

void fresh_slots_commit(FreshSlots *fresh) {
    if (fresh->is_counting)
        memcpy(fresh->counts, fresh->next, (size_t)fresh->size * sizeof *fresh->counts);
}

void fresh_slots_trust(FreshSlots *fresh) {
    fresh->generation = 0;
    fresh->is_counting = false;
    if (fresh->lengths)
        memset(fresh->lengths, 0, (size_t)fresh->page_count * sizeof *fresh->lengths);
}
