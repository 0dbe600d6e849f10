/* The small kernels that are written whole by hand, and need only their constants. */
#include "codegen/cuda/source.h"

enum { SCATTER_THREADS = 256, SCATTER_BLOCK = 128, SORT_THREADS = 256, CACHE_THREADS = 256, CACHE_WARPS = 8 };

PlanLaunch cuda_emit_scatter(const Buffers *buffers, const PlanKernel *kernel) {
    PlanBuilder *plan = buffers->plan;
    const PlanScatter *scatter = &kernel->scatter;
    Source source = {plan->arena};
    source_line(&source, "constexpr int BLOCK = %d;", SCATTER_BLOCK);
    source_line(&source, "constexpr Type ROWS_TYPE = %s;", cuda_type(cuda_buffer_dtype(plan, scatter->rows)).text);
    source_define_size(&source, plan, "COUNT", scatter->count);
    source_define_size(&source, plan, "COLUMNS", scatter->width);
    source_define_size(&source, plan, "ENTRIES", scatter->entries);
    source_append(&source, SKELETON("scatter"));
    int32_t arguments[] = {scatter->ids, scatter->rows, scatter->table};
    PlanGrid grid = {scatter->entries, EXTENT_ZERO, SCATTER_BLOCK, 1};
    return cuda_finish_kernel(buffers, &(KernelDraft){"scatter",
                                                      SCATTER_THREADS,
                                                      source.text.items,
                                                      "    scatter(Frame{args});\n",
                                                      {arguments, COUNT_OF(arguments)},
                                                      {&grid, 1}});
}

PlanLaunch cuda_emit_sort(const Buffers *buffers, const PlanKernel *kernel) {
    PlanBuilder *plan = buffers->plan;
    const PlanSort *sort = &kernel->sort;
    Source source = {plan->arena};
    source_line(&source, "constexpr int GROUPS = %d, LINE = %d;", sort->groups, kernel->line);
    source_define_size(&source, plan, "COUNT", sort->count);
    source_append(&source, SKELETON("sort"));
    int32_t arguments[] = {sort->ids, sort->places, sort->sources, sort->counts};
    PlanGrid grid = {EXTENT_ONE, EXTENT_ZERO, 1, sort->groups};
    return cuda_finish_kernel(buffers, &(KernelDraft){"sort",
                                                      SORT_THREADS,
                                                      source.text.items,
                                                      "    sort(Frame{args});\n",
                                                      {arguments, COUNT_OF(arguments)},
                                                      {&grid, 1}});
}

PlanLaunch cuda_emit_cache_slots(const Buffers *buffers, const PlanKernel *kernel) {
    PlanBuilder *plan = buffers->plan;
    const PlanSlots *slots = &kernel->slots;
    Source source = {plan->arena};
    source_line(&source, "constexpr int PAGE_SIZE = %d, PAGE_COUNT = %d, WINDOW = %d, LINE = %d;", slots->page_size,
                slots->page_count, slots->window, kernel->line);
    source_define_size(&source, plan, "ROWS", slots->rows);
    source_define_size(&source, plan, "OFFSET_COUNT", slots->offset_count);
    source_define_size(&source, plan, "TABLE_WIDTH", slots->table_width);
    source_append(&source, SKELETON("cache_slots"));
    int32_t arguments[] = {slots->positions, slots->pages, slots->offsets, slots->slots};
    PlanGrid grid = {EXTENT_ONE, EXTENT_ZERO, 1, 1};
    return cuda_finish_kernel(buffers, &(KernelDraft){"cache_slots",
                                                      CACHE_THREADS,
                                                      source.text.items,
                                                      "    cache_slots(Frame{args});\n",
                                                      {arguments, COUNT_OF(arguments)},
                                                      {&grid, 1}});
}

PlanLaunch cuda_emit_store_rows(const Buffers *buffers, const PlanKernel *kernel) {
    PlanBuilder *plan = buffers->plan;
    const PlanScatter *scatter = &kernel->scatter;
    int64_t bytes = cuda_size_bound(plan, scatter->width) * dtype_size(cuda_buffer_dtype(plan, scatter->rows));
    Source source = {plan->arena};
    source_line(&source, "constexpr int BLOCK = %d, PACKET = %d;", CACHE_WARPS, (int)((bytes | 16) & -(bytes | 16)));
    source_line(&source, "constexpr Index ROW_BYTES = %lld;", (long long)bytes);
    source_define_size(&source, plan, "COUNT", scatter->count);
    source_append(&source, SKELETON("store_rows"));
    int32_t arguments[] = {scatter->ids, scatter->rows, scatter->table};
    PlanGrid grid = {scatter->count, EXTENT_ZERO, CACHE_WARPS, 1};
    return cuda_finish_kernel(buffers, &(KernelDraft){"store_rows",
                                                      CACHE_THREADS,
                                                      source.text.items,
                                                      "    store_rows(Frame{args});\n",
                                                      {arguments, COUNT_OF(arguments)},
                                                      {&grid, 1}});
}
