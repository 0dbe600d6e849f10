/* Checks the buffers that hold a kernel's indices, as it is launched. In a sound plan an earlier kernel has made or
 * checked them, and has said what is wrong with the data. Either way they are few. */
#include "plan/gemm_side.h"
#include "plan/plan_tensor.h"
#include "runtime/cpu/launch.h"

static bool groups_fit(const Job *job, Grouping grouping, Extent rows) {
    Groups groups = groups_of(job->frame, grouping, job->frame->extents[rows]);
    bool fit = !groups.offsets || (groups.offsets[0] == 0 && groups.offsets[groups.count] <= groups.rows);
    for (int64_t group = 0; groups.offsets && group < groups.count; group++)
        fit &= groups.offsets[group] <= groups.offsets[group + 1];
    return fit;
}

static bool program_fits(const Job *job, int32_t index) {
    const TileProgram *programs = job->frame->plan->programs.items;
    return index == NONE || groups_fit(job, programs[index].groups, programs[index].rows);
}

static int64_t elements_of(const Frame *frame, int32_t index) {
    const PlanBuffer *buffer = &frame->plan->buffers.items[index];
    if (buffer->space != SPACE_TENSOR)
        return buffer->bytes / dtype_bytes(buffer->dtype, 1);
    Tensor type = plan_tensor_at(frame->plan, &frame->plan->tensors.items[buffer->offset], frame->extents);
    return tensor_count(&type);
}

static int64_t count_pages(const Frame *frame, const PlanAttention *a) {
    int64_t tokens = elements_of(frame, a->buffers[SLOT_K]) / cache_row_width(a);
    if (a->buffers[SLOT_SCALES] != NONE)
        tokens = min64(tokens, elements_of(frame, a->buffers[SLOT_SCALES]) / cache_row_heads(a));
    return tokens / a->page_size;
}

/* Offsets that are wrong are left to the kernel, which names them. */
static bool pages_fit(const Job *job, const PlanAttention *a) {
    const Frame *frame = job->frame;
    const int32_t *offsets = frame_integers(frame, a->buffers[SLOT_OFFSETS]),
                  *positions = frame_integers(frame, a->buffers[SLOT_POSITIONS]);
    if (!offsets_fit(job, offsets, frame->extents[a->offset_count], frame->extents[a->rows]))
        return false;
    int64_t width = frame->extents[a->table_width], page_count = count_pages(frame, a);
    bool fit = true;
    for (int64_t sequence = 0; fit && sequence + 1 < frame->extents[a->offset_count]; sequence++) {
        int64_t length = offsets[sequence + 1] - offsets[sequence];
        if (!length)
            continue;
        int64_t start = positions[offsets[sequence]], last = (start + length - 1) / a->page_size;
        const int32_t *pages = frame_integers(frame, a->buffers[SLOT_PAGES]) + sequence * width;
        fit = start >= 0 && last < width;
        for (int64_t page = first_page_seen(start, a->window, a->page_size); fit && page <= last; page++)
            fit = pages[page] >= 0 && pages[page] < page_count;
    }
    return fit;
}

bool indices_fit(const Job *job) {
    const PlanKernel *kernel = job->kernel;
    bool fit = true;
    if (kernel->kind == KERNEL_ROWS)
        fit = program_fits(job, kernel->rows);
    else if (kernel->kind == KERNEL_GEMM)
        fit = program_fits(job, kernel->rows) && groups_fit(job, kernel->gemm.groups, gemm_tokens(&kernel->gemm));
    else if (kernel->kind == KERNEL_ATTENTION && kernel->attention.page_size)
        fit = pages_fit(job, &kernel->attention);
    if (!fit)
        frame_raise(job->frame, (Fault){FAULT_PLAN, kernel->line});
    return fit;
}
