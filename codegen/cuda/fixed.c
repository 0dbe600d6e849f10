/* The small kernels that are written whole by hand, and need only their constants. */
#include <string.h>

#include "codegen/cuda/source.h"

enum { SCATTER_BLOCK = 128 }; /* entries of the table */
enum { SAMPLE_THREADS = 512, SAMPLE_BUFFERS = 2 };

/* `name` is that of the skeleton's function. */
static PlanLaunch finish(const Buffers *buffers, const char *name, const Source *source, Indices arguments,
                         PlanGrid grid) {
    const char *call = arena_format(source->arena, "    %s(Frame{args});\n", name);
    KernelDraft draft = {name, BLOCK_THREADS, source->text.items, call, arguments, .grids = {&grid, 1}};
    return cuda_finish_kernel(buffers, &draft);
}

PlanLaunch cuda_emit_scatter(const Buffers *buffers, const PlanKernel *kernel) {
    PlanBuilder *plan = buffers->plan;
    const PlanScatter *scatter = &kernel->scatter;
    Source source = {plan->scratch};
    source_line(&source, "constexpr int BLOCK = %d;", SCATTER_BLOCK);
    source_line(&source, "constexpr Type ROWS_TYPE = %s;", cuda_type(cuda_buffer_dtype(plan, scatter->rows)).text);
    source_define_size(&source, plan, "COUNT", scatter->count);
    source_define_size(&source, plan, "COLUMNS", scatter->width);
    source_define_size(&source, plan, "ENTRIES", scatter->entries);
    source_append(&source, SKELETON("scatter"));
    int32_t arguments[] = {scatter->ids, scatter->rows, scatter->table};
    PlanGrid grid = {scatter->entries, .band_rows = SCATTER_BLOCK, .band_blocks = 1};
    return finish(buffers, "scatter", &source, (Indices){arguments, COUNT_OF(arguments)}, grid);
}

PlanLaunch cuda_emit_sort(const Buffers *buffers, const PlanKernel *kernel) {
    PlanBuilder *plan = buffers->plan;
    const PlanSort *sort = &kernel->sort;
    Source source = {plan->scratch};
    source_line(&source, "constexpr int GROUPS = %d, LINE = %d;", sort->groups, kernel->line);
    source_line(&source, "constexpr bool SKIPS = %s;", sort->skips ? "true" : "false");
    source_define_size(&source, plan, "COUNT", sort->count);
    source_define_size(&source, plan, "FIRST", sort->first);
    source_define_size(&source, plan, "ROOM", sort->room);
    source_append(&source, SKELETON("sort"));
    int32_t arguments[] = {sort->ids, sort->places, sort->sources, sort->counts};
    PlanGrid grid = {EXTENT_ONE, .band_rows = 1, .band_blocks = sort->groups};
    return finish(buffers, "sort", &source, (Indices){arguments, COUNT_OF(arguments)}, grid);
}

PlanLaunch cuda_emit_cache_slots(const Buffers *buffers, const PlanKernel *kernel) {
    PlanBuilder *plan = buffers->plan;
    const PlanSlots *slots = &kernel->slots;
    Source source = {plan->scratch};
    source_line(&source, "constexpr int PAGE_SIZE = %d, PAGE_COUNT = %d, WINDOW = %d, LINE = %d;", slots->page_size,
                slots->page_count, slots->window, kernel->line);
    source_define_size(&source, plan, "ROWS", slots->rows);
    source_define_size(&source, plan, "OFFSET_COUNT", slots->offset_count);
    source_define_size(&source, plan, "TABLE_WIDTH", slots->table_width);
    source_append(&source, SKELETON("cache_slots"));
    int32_t arguments[] = {slots->positions, slots->pages, slots->offsets, slots->slots};
    PlanGrid grid = {EXTENT_ONE, .band_rows = 1, .band_blocks = 1};
    return finish(buffers, "cache_slots", &source, (Indices){arguments, COUNT_OF(arguments)}, grid);
}

static bool has_f32_logits(const PlanBuilder *plan) {
    for (const PlanTensor *tensor = plan->tensors.items; tensor < plan->tensors.items + plan->tensors.count; tensor++)
        if (!strcmp(plan->strings.items + tensor->name, "logits"))
            return tensor->role == ROLE_RESULT && tensor->dtype == DTYPE_F32;
    return false;
}

/* It takes its sizes at run time, so all plans for a target share one entry of the cache of kernels. */
void cuda_emit_sampling(const Buffers *buffers) {
    KernelDraft draft = {"sample", SAMPLE_THREADS, SKELETON("sample"), "    sample(Frame{args});\n"};
    PlanLaunch *code = cuda_find_code(buffers, draft.declarations);
    if (code->module != NONE || !has_f32_logits(buffers->plan))
        return;
    code->module = cuda_add_module(buffers, draft.name, draft.threads);
    buffers->plan->modules.items[code->module].samples = true;
    cuda_write_module(buffers, code->module, &draft, SAMPLE_BUFFERS);
}
