/* The kernels that are written whole by hand, and need only their constants: attention, the scatter and the sort. */
#include "codegen/cuda/source.h"

enum { ATTENTION_THREADS = 128, MMA_BLOCK = 64, PLAIN_BLOCK = 16, LARGEST_MMA_HEAD = 128 };
enum { SCATTER_THREADS = 256, SCATTER_BLOCK = 128, SORT_THREADS = 256 };

static void define_size(Source *source, const PlanBuilder *plan, const char *name, Extent size) {
    source_line(source, "#define %s %s", name, cuda_size(&plan->extents.items[size]).text);
}

static DType dtype_of(const PlanBuilder *plan, int32_t buffer) {
    return buffer == NONE ? DTYPE_F32 : (DType)plan->buffers.items[buffer].dtype;
}

static bool fits_tensor_cores(const PlanBuilder *plan, const PlanAttention *attention) {
    DType dtype = dtype_of(plan, attention->buffers[SLOT_Q]);
    int32_t dy = attention->buffers[SLOT_DY];
    return dtype != DTYPE_F32 && dtype_of(plan, attention->buffers[SLOT_K]) == dtype &&
           dtype_of(plan, attention->buffers[SLOT_V]) == dtype && (dy == NONE || dtype_of(plan, dy) == dtype) &&
           attention->head_size % 16 == 0 && attention->head_size <= LARGEST_MMA_HEAD;
}

/* Bounds the number of sequences: the offsets' count, or the rows over the length of one. */
static Extent sequence_count(PlanBuilder *plan, const PlanAttention *attention) {
    if (attention->buffers[SLOT_OFFSETS] != NONE)
        return attention->offset_count;
    Extent rows = extent_intern(plan->sizes, &plan->extents.items[attention->rows]);
    Extent count = extent_div(plan->sizes, rows, extent_intern(plan->sizes, &plan->extents.items[attention->length]));
    return builder_extent(plan, count == NONE ? EXTENT_ZERO : count);
}

PlanLaunch cuda_emit_attention(const Buffers *buffers, const PlanKernel *kernel, bool keys_resident) {
    static const char *const type_names[SLOT_COUNT] = {"Q", "K", "V", NULL, "Y", NULL, "DY", "DQ", "DK", "DV"};
    PlanBuilder *plan = buffers->plan;
    const PlanAttention *attention = &kernel->attention;
    bool packed = attention->buffers[SLOT_OFFSETS] != NONE, uses_mma = fits_tensor_cores(plan, attention);
    int block = uses_mma ? MMA_BLOCK : PLAIN_BLOCK;
    const char *function = kernel->kind == KERNEL_ATTENTION ? "attend"
                           : keys_resident                  ? "attend_grad_keys"
                                                            : "attend_grad_queries";
    KernelDraft draft = {arena_format(plan->arena, "%s_%s", function, uses_mma ? "mma" : "plain"), ATTENTION_THREADS};

    Source source = {plan->arena};
    source_line(&source, "constexpr int HEADS = %d, KV_HEADS = %d, HEAD_SIZE = %d, WINDOW = %d, BLOCK = %d, LINE = %d;",
                attention->heads, attention->kv_heads, attention->head_size, attention->window, block,
                packed ? kernel->line : 0);
    source_line(&source, "constexpr bool CAUSAL = %d, PACKED = %d;", attention->causal, packed);
    source_line(&source, "constexpr float SCALE = %.8ef, SOFTCAP = %.8ef;", attention->scale, attention->softcap);
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        PUSH(plan->arena, draft.arguments, attention->buffers[slot]);
        if (type_names[slot])
            source_line(&source, "constexpr Type %s_TYPE = %s;", type_names[slot],
                        cuda_type(dtype_of(plan, attention->buffers[slot])).text);
    }
    define_size(&source, plan, "ROWS", attention->rows);
    define_size(&source, plan, "LENGTH", attention->length);
    define_size(&source, plan, "OFFSET_COUNT", attention->offset_count);
    draft.declarations = arena_format(plan->arena, "%s\n%s\n%s", source.text.items, embedded_attention_cuh,
                                      uses_mma ? embedded_attention_mma_cuh : embedded_attention_plain_cuh);
    draft.statements = arena_format(
        plan->arena, "    Tokens tokens;\n    if (locate<%s>(Frame{args}, tokens))\n        %s(Frame{args}, tokens);\n",
        keys_resident ? "true" : "false", function);
    PlanGrid grid = {attention->rows, sequence_count(plan, attention), block,
                     keys_resident ? attention->kv_heads : attention->heads};
    PUSH(plan->arena, draft.grids, grid);
    return cuda_finish_kernel(buffers, &draft);
}

PlanLaunch cuda_emit_scatter(const Buffers *buffers, const PlanKernel *kernel) {
    PlanBuilder *plan = buffers->plan;
    const PlanScatter *scatter = &kernel->scatter;
    Source source = {plan->arena};
    source_line(&source, "constexpr int BLOCK = %d;", SCATTER_BLOCK);
    source_line(&source, "constexpr Type ROWS_TYPE = %s;", cuda_type(dtype_of(plan, scatter->rows)).text);
    define_size(&source, plan, "COUNT", scatter->count);
    define_size(&source, plan, "COLUMNS", scatter->width);
    define_size(&source, plan, "ENTRIES", scatter->entries);
    source_append(&source, embedded_scatter_cuh);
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
    define_size(&source, plan, "COUNT", sort->count);
    source_append(&source, embedded_sort_cuh);
    int32_t arguments[] = {sort->ids, sort->places, sort->sources, sort->counts};
    PlanGrid grid = {EXTENT_ONE, EXTENT_ZERO, 1, sort->groups};
    return cuda_finish_kernel(buffers, &(KernelDraft){"sort",
                                                      SORT_THREADS,
                                                      source.text.items,
                                                      "    sort(Frame{args});\n",
                                                      {arguments, COUNT_OF(arguments)},
                                                      {&grid, 1}});
}
