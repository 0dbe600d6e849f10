/* Describes a region as a kernel of the plan, as far as that is the same on every back end. */
#include <assert.h>
#include <string.h>

#include "codegen/kernels.h"
#include "ir/shapes.h"
#include "plan/gemm_side.h"

static_assert(sizeof(PlanGemm) >= sizeof(PlanAttention), "the first member of a kernel's union is the largest");
static_assert((int)SLOT_DY == (int)ATTEND_DY, "the first slots are the operands of attention, in order");

/* The region holds the matmul, and perhaps the total that it adds to or the output that it writes to directly. */
static void describe_library_gemm(const Buffers *buffers, const Launch *launch, const Node *node, PlanGemm *gemm) {
    Ref last = launch->nodes.items[launch->nodes.count - 1];
    gemm->multiple = node->attrs.multiple;
    gemm->result = buffer_of(buffers, last);
    gemm->is_gradient = starts_gradient(buffers, last);
    for (int n = 0; n < launch->nodes.count; n++)
        gemm->always_adds |= node_at(buffers->g, launch->nodes.items[n])->op == OP_ADD_INTO;
    gemm->bias = buffer_of(buffers, node->operands[MATMUL_BIAS]);
    gemm->a_scale = buffer_of(buffers, node->operands[MATMUL_A_SCALE]);
    gemm->b = span_of(buffers, node, MATMUL_B);
    gemm->b_scale = span_of(buffers, node, MATMUL_B_SCALE);
    gemm->alpha = buffer_of(buffers, node->operands[MATMUL_B_GLOBAL]);
    gemm->padded = node->attrs.padded;
    for (int i = MATMUL_A_SCALE; i <= MATMUL_B_SCALE && node->operands[i]; i++)
        gemm->row_scales |= scale_is_by_line(node, node_at(buffers->g, node->operands[i]));
}

static void describe_merged(const Buffers *buffers, const Node *node, PlanGemm *gemm) {
    gemm->merged_count = count_linears(node);
    for (int i = 0; i < gemm->merged_count; i++) {
        PlanLinear *linear = &gemm->merged[i];
        linear->b = buffer_of(buffers, node->operands[weight_operand(i)]);
        linear->b_scale = gemm->b_scale == NONE ? NONE : buffer_of(buffers, node->operands[weight_scale_operand(i)]);
        linear->n = builder_extent(buffers->plan, linear_columns(buffers->g, node, i));
        linear->name = node->linears ? builder_text(buffers->plan, node->linears[i]) : gemm->linear;
    }
}

static PlanGemm emit_gemm(Body *body, const Launch *launch, const Node *node) {
    Buffers *buffers = body->buffers;
    PlanBuilder *plan = buffers->plan;
    GemmShape shape = gemm_shape(body->g, node);
    PlanGemm gemm = {.a = buffer_of(buffers, node->operands[MATMUL_A]),
                     .b = buffer_of(buffers, node->operands[MATMUL_B]),
                     .a_type = node_at(body->g, node->operands[MATMUL_A])->dtype,
                     .b_type = node_at(body->g, node->operands[MATMUL_B])->dtype,
                     .a_layout = node->attrs.a_layout,
                     .b_layout = node->attrs.b_layout,
                     .epilogue = NONE,
                     .column_scales = NONE,
                     .progress = NONE,
                     .groups = grouping_of(buffers, node),
                     .result = NONE,
                     .bias = NONE,
                     .alpha = NONE,
                     .sums = NONE,
                     .a_blocking = node_at(body->g, node->operands[MATMUL_A_SCALE])->attrs.blocking,
                     .b_blocking = node_at(body->g, node->operands[MATMUL_B_SCALE])->attrs.blocking,
                     .role = node->attrs.gemm,
                     .fast_accumulation = node->attrs.accumulate == ACCUMULATE_FAST,
                     .linear = builder_text(plan, node->name ? node->name : node_label(node))};
    gemm.m = builder_extent(plan, shape.m);
    gemm.n = builder_extent(plan, shape.n);
    gemm.k = builder_extent(plan, shape.k);
    gemm.used_rows = builder_extent(plan, node_operand(body->g, node, MATMUL_OFFSETS)->attrs.used_rows);
    gemm.is_batched = node->op == OP_BATCHED_MATMUL;
    gemm.batches = builder_extent(plan, count_batches(body->g, node));
    gemm.a_scale = gemm.a_blocking.block.depth ? buffer_of(buffers, node->operands[MATMUL_A_SCALE]) : NONE;
    gemm.b_scale = gemm.b_blocking.block.depth && !panels_hold_scales(gemm.b_layout, gemm.b_type)
                       ? buffer_of(buffers, node->operands[MATMUL_B_SCALE])
                       : NONE;
    if (count_linears(node) > 1)
        describe_merged(buffers, node, &gemm);
    if (implementation_info[node->choice.best].library)
        describe_library_gemm(buffers, launch, node, &gemm);
    return gemm;
}

/* With no buffers yet. */
static PlanAttention attention_of(const Buffers *buffers, const Node *node, int offsets_operand) {
    const Graph *g = buffers->g;
    const Attrs *attrs = &node->attrs;
    PlanAttention attention = {.scale = (float)attrs->scale,
                               .softcap = (float)attrs->softcap,
                               .dropout = (float)attrs->dropout,
                               .heads = attrs->heads,
                               .causal = attrs->causal,
                               .window = attrs->window};
    KeyHeads heads = key_heads(g, node);
    attention.kv_heads = (int32_t)heads.count;
    attention.head_size = (int32_t)heads.key_size;
    attention.value_size = (int32_t)heads.value_size;
    attention.is_latent = attrs->is_latent;
    attention.rows = builder_extent(buffers->plan, node->rows);
    attention.length = builder_extent(buffers->plan, node->shape.axes[node->shape.rank - 2]);
    attention.key_rows = attention.rows;
    attention.key_length = attention.length;
    attention.offset_count = builder_extent(buffers->plan, node_at(g, node->operands[offsets_operand])->columns);
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        attention.buffers[slot] = NONE;
    return attention;
}

static int32_t full_axes(const Node *mask_or_bias) {
    Shape shape = shape_with_rank(&mask_or_bias->shape, SCORE_RANK);
    int32_t axes = 0;
    for (int axis = 0; axis < SCORE_RANK; axis++)
        axes |= (shape.axes[axis] != EXTENT_ONE) << axis;
    return axes;
}

static PlanAttention emit_attention(Buffers *buffers, const Launch *launch, Ref core) {
    const Graph *g = buffers->g;
    const Node *node = node_at(g, core);
    PlanAttention attention = attention_of(buffers, node, ATTEND_OFFSETS);
    attention.goal = node->op == OP_ATTENTION ? ATTEND_FOR_Y : ATTEND_FOR_GRADIENTS;
    for (int slot = 0; slot <= SLOT_DY; slot++)
        attention.buffers[slot] = buffer_of(buffers, node->operands[slot]);
    attention.buffers[SLOT_SEEDS] = buffer_of(buffers, node->operands[ATTEND_SEEDS]);
    attention.buffers[SLOT_MASK] = buffer_of(buffers, node->operands[ATTEND_MASK]);
    attention.buffers[SLOT_BIAS] = buffer_of(buffers, node->operands[ATTEND_BIAS]);
    attention.buffers[SLOT_SINKS] = buffer_of(buffers, node->operands[ATTEND_SINKS]);
    attention.mask_axes = full_axes(node_operand(g, node, ATTEND_MASK));
    attention.bias_axes = full_axes(node_operand(g, node, ATTEND_BIAS));
    attention.key_rows = builder_extent(buffers->plan, node_operand(g, node, ATTEND_K)->rows);
    attention.key_length = builder_extent(buffers->plan, score_shape(g, node).axes[SCORE_KEYS]);
    static const int forward[] = {SLOT_Y, SLOT_LSE}, backward[] = {SLOT_DQ, SLOT_DK, SLOT_DV, SLOT_DBIAS, SLOT_DSINKS};
    const int *results = node->op == OP_ATTENTION ? forward : backward;
    for (int n = 0; n < launch->nodes.count; n++) {
        Ref ref = launch->nodes.items[n];
        if (node_at(g, ref)->phase == PHASE_CORE)
            attention.buffers[results[node_at(g, ref)->attrs.index]] = buffer_of(buffers, ref);
    }
    int64_t statistics = extent_bound(g->sizes, node->rows) * node->attrs.heads;
    if (node->op == OP_ATTENTION_GRAD)
        attention.buffers[SLOT_DELTA] = buffers_add_temporary(buffers, node, DTYPE_F32, statistics);
    if (node->operands[ATTEND_BIAS])
        attention.buffers[SLOT_TOP_BIAS] = buffers_add_temporary(buffers, node, DTYPE_F32, statistics);
    return attention;
}

static PlanAttention emit_paged_attention(const Buffers *buffers, Ref core) {
    const Graph *g = buffers->g;
    const Node *node = node_at(g, core), *pages = node_at(g, node->operands[PAGED_PAGES]);
    PlanAttention attention = attention_of(buffers, node, PAGED_OFFSETS);
    attention.page_size = (int32_t)extent_bound(g->sizes, node->attrs.inner);
    attention.table_width = builder_extent(buffers->plan, pages->columns);
    static const int slots[] = {[PAGED_Q] = SLOT_Q,
                                [PAGED_CACHE] = SLOT_K,
                                [PAGED_SLOTS] = SLOT_CACHE_SLOTS,
                                [PAGED_POSITIONS] = SLOT_POSITIONS,
                                [PAGED_PAGES] = SLOT_PAGES,
                                [PAGED_OFFSETS] = SLOT_OFFSETS,
                                [PAGED_SCALES] = SLOT_SCALES,
                                [PAGED_SINKS] = SLOT_SINKS};
    for (int i = 0; i < COUNT_OF(slots); i++)
        attention.buffers[slots[i]] = buffer_of(buffers, node->operands[i]);
    attention.buffers[SLOT_V] = attention.buffers[SLOT_K];
    attention.buffers[SLOT_Y] = buffer_of(buffers, core);
    return attention;
}

static PlanSlots emit_slots(const Buffers *buffers, Ref core) {
    const Graph *g = buffers->g;
    const Node *node = node_at(g, core);
    PlanSlots slots = {buffer_of(buffers, node->operands[SLOTTED_POSITIONS]),
                       buffer_of(buffers, node->operands[SLOTTED_PAGES]),
                       buffer_of(buffers, node->operands[SLOTTED_OFFSETS]),
                       buffer_of(buffers, core),
                       .page_size = (int32_t)extent_bound(g->sizes, node->attrs.inner),
                       .page_count = (int32_t)extent_bound(g->sizes, node->attrs.size),
                       .window = node->attrs.window,
                       .refill_after = (int32_t)extent_bound(g->sizes, node->attrs.start)};
    slots.rows = builder_extent(buffers->plan, node->columns);
    slots.offset_count = builder_extent(buffers->plan, node_at(g, node->operands[SLOTTED_OFFSETS])->columns);
    slots.table_width = builder_extent(buffers->plan, node_at(g, node->operands[SLOTTED_PAGES])->columns);
    return slots;
}

static PlanScatter emit_scatter(const Buffers *buffers, Ref core) {
    const Node *node = node_at(buffers->g, core);
    PlanScatter scatter = {buffer_of(buffers, node->operands[0]), buffer_of(buffers, node->operands[1]),
                           buffer_of(buffers, core)};
    scatter.count = builder_extent(buffers->plan, node_at(buffers->g, node->operands[1])->rows);
    scatter.entries = builder_extent(buffers->plan, node->rows);
    scatter.width = builder_extent(buffers->plan, node->columns);
    return scatter;
}

static PlanSort emit_sort(const Buffers *buffers, Ref core) {
    const Graph *g = buffers->g;
    const Node *node = node_at(g, core);
    return (PlanSort){buffer_of(buffers, node->operands[0]),
                      buffer_of(buffers, core),
                      buffer_of(buffers, graph_result(g, core, SORT_SOURCES)),
                      buffer_of(buffers, graph_result(g, core, SORT_COUNTS)),
                      (int32_t)extent_bound(g->sizes, node->attrs.size),
                      builder_extent(buffers->plan, extent_mul(g->sizes, node->rows, node->columns)),
                      .skips = node->attrs.over != 0,
                      .first = builder_extent(buffers->plan, node->attrs.start),
                      .room = builder_extent(buffers->plan, sorted_rows(g, node))};
}

/* Transient or not, which only the last variant can tell. */
static void list_transients(const Buffers *buffers, const Launch *launch, PlanKernel *kernel) {
    PlanBuilder *plan = buffers->plan;
    kernel->first_transient = plan->arguments.count;
    for (int n = 0;
         n < launch->nodes.count && launch->stage == STAGE_PREPARE && (plan->keeps_no_copies || plan->places_params);
         n++)
        for (int i = 0; i < MAX_OPERANDS; i++) {
            Ref source = graph_storage(buffers->g, node_at(buffers->g, launch->nodes.items[n])->operands[i]);
            if (node_is_param(node_at(buffers->g, source)))
                PUSH(plan->arena, plan->arguments, (int32_t)plan->buffers.items[buffer_of(buffers, source)].offset);
        }
    kernel->transient_count = plan->arguments.count - kernel->first_transient;
}

static bool has_word(const char *list, const char *word) {
    size_t length = strlen(word);
    for (const char *at = strstr(list, word); at; at = strstr(at + 1, word))
        if ((at == list || at[-1] == ' ') && (at[length] == ' ' || !at[length]))
            return true;
    return false;
}

Text list_ops(PlanBuilder *plan, const Graph *g, const Launch *launch, Phase first, Phase end) {
    const char *list = "";
    for (Phase phase = 0; phase < end; phase++)
        for (int n = 0; n < launch->nodes.count; n++) {
            const Node *node = node_at(g, launch->nodes.items[n]);
            bool takes_part = phase >= first || (node_class(node) == CLASS_COLUMN && node->op != OP_AMAX);
            if (node->phase == phase && takes_part && node->op != OP_OUTPUT && !has_word(list, node_label(node)))
                list = arena_format(plan->scratch, "%s%s%s", list, *list ? " " : "", node_label(node));
        }
    return builder_text(plan, *list ? list : op_names[OP_OUTPUT]);
}

Ref find_core(const Graph *g, const Launch *launch) {
    for (int n = 0; n < launch->nodes.count; n++)
        if (node_at(g, launch->nodes.items[n])->phase == PHASE_CORE)
            return launch->nodes.items[n];
    return 0;
}

/* Of a value in memory, if the routing is even. `seen` has those that are counted already. */
static int64_t spare_bytes(const Buffers *buffers, Ref ref, Map *seen) {
    const Graph *g = buffers->g;
    const Node *node = node_at(g, ref), *offsets = node_at(g, buffers->used_by[ref]);
    if (!buffers->used_by[ref] || buffer_of(buffers, ref) == NONE || node_class(node) == CLASS_COLUMN)
        return 0;
    int32_t *count = map_slot(g->scratch, seen, &ref, sizeof ref);
    if (*count != NONE)
        return 0;
    *count = 1;
    int64_t rows = extent_bound(g->sizes, offsets->attrs.size), used = extent_bound(g->sizes, offsets->attrs.used_rows);
    return buffers->plan->buffers.items[buffer_of(buffers, ref)].bytes / rows * (rows - used);
}

static int32_t untouched_kib(const Buffers *buffers, const Launch *launch) {
    const Graph *g = buffers->g;
    int64_t bytes = 0;
    Map seen = {0};
    for (int n = 0; n < launch->nodes.count; n++) {
        const Node *node = node_at(g, launch->nodes.items[n]);
        bytes += spare_bytes(buffers, launch->nodes.items[n], &seen);
        for (int i = 0; i < MAX_OPERANDS; i++)
            bytes += spare_bytes(buffers, graph_storage(g, node->operands[i]), &seen);
        if (node->op == OP_EMBEDDING)
            bytes += max64(node_bytes(g, node_at(g, node->operands[1])) - node_bytes(g, node), 0);
        else if (node->op == OP_STORE_ROWS)
            bytes += max64(node_bytes(g, node) - node_bytes(g, node_at(g, node->operands[STORED_ROWS])), 0);
    }
    return (int32_t)min64(bytes / 1024, INT32_MAX);
}

#define DESCRIBE(name) \
    static void describe_##name(Buffers *buffers, UNUSED const Launch *launch, UNUSED Ref core, PlanKernel *kernel)

DESCRIBE(attention) {
    kernel->kind = KERNEL_ATTENTION;
    kernel->attention = emit_attention(buffers, launch, core);
}

DESCRIBE(attention_grad) {
    kernel->kind = KERNEL_ATTENTION_GRAD;
    kernel->attention = emit_attention(buffers, launch, core);
}

DESCRIBE(paged_attention) {
    kernel->kind = KERNEL_ATTENTION;
    kernel->attention = emit_paged_attention(buffers, core);
}

DESCRIBE(cache_slots) {
    kernel->kind = KERNEL_CACHE_SLOTS;
    kernel->slots = emit_slots(buffers, core);
}

DESCRIBE(sort) {
    kernel->kind = KERNEL_SORT;
    kernel->sort = emit_sort(buffers, core);
}

DESCRIBE(pack) {
    const Graph *g = buffers->g;
    const Node *node = node_at(g, core);
    Extent groups = extent_of(g->sizes, max64(node->attrs.groups, 1));
    kernel->kind = KERNEL_PACK;
    kernel->gemm = (PlanGemm){.b = buffer_of(buffers, node->operands[0]),
                              .a_type = node->dtype,
                              .b_type = node->dtype,
                              .fast_accumulation = node->attrs.accumulate == ACCUMULATE_FAST,
                              .groups = {node->attrs.groups, NONE},
                              .b_scale = buffer_of(buffers, node->operands[1]),
                              .b_blocking = node_at(g, node->operands[1])->attrs.blocking,
                              .result = buffer_of(buffers, core)};
    kernel->gemm.n = builder_extent(buffers->plan, extent_div(g->sizes, node->rows, groups));
    kernel->gemm.k = builder_extent(buffers->plan, node->columns);
}

DESCRIBE(scatter) {
    kernel->kind = KERNEL_SCATTER;
    kernel->scatter = emit_scatter(buffers, core);
}

DESCRIBE(all_gather) {
    kernel->kind = KERNEL_COLLECTIVE;
    kernel->collective = describe_collective(buffers, launch, COLLECTIVE_ALL_GATHER);
}

DESCRIBE(reduce_scatter) {
    kernel->kind = KERNEL_COLLECTIVE;
    kernel->collective = describe_collective(buffers, launch, COLLECTIVE_REDUCE_SCATTER);
}

DESCRIBE(all_reduce) {
    kernel->kind = KERNEL_COLLECTIVE;
    kernel->collective = describe_collective(buffers, launch, COLLECTIVE_ALL_REDUCE);
}

DESCRIBE(all_max) {
    kernel->kind = KERNEL_COLLECTIVE;
    kernel->collective = describe_collective(buffers, launch, COLLECTIVE_ALL_MAX);
}

DESCRIBE(all_to_all) {
    kernel->kind = KERNEL_COLLECTIVE;
    kernel->collective = describe_collective(buffers, launch, COLLECTIVE_ALL_TO_ALL);
}

static void (*const describers[OP_COUNT])(Buffers *, const Launch *, Ref core, PlanKernel *) = {
#define OP(...)
#define KERNEL_OP(id, spelling, class, required, most, whole, shape, reference, gradient, kernel, ...) \
    [OP_##id] = describe_##kernel,
#include "ir/ops.def"
};

PlanKernel describe_kernel(Body *body, const Launch *launch, Ref core) {
    const Node *node = node_at(body->g, core ? core : launch->nodes.items[0]);
    PlanKernel kernel = {
        KERNEL_ROWS, launch->stage, .rows = NONE, .finish = NONE, .line = node->loc.linked_line, .launch.module = NONE};
    kernel.layer = builder_text(body->buffers->plan, node->loc.call ? body->g->calls.items[node->loc.call].name : "");
    kernel.region = launch->region;
    kernel.untouched_kib = untouched_kib(body->buffers, launch);
    list_transients(body->buffers, launch, &kernel);
    if (node_class(node) == CLASS_CONTRACTION) {
        kernel.kind = KERNEL_GEMM;
        kernel.gemm = emit_gemm(body, launch, node);
    } else if (describers[node->op]) {
        describers[node->op](body->buffers, launch, core, &kernel);
    }
    return kernel;
}
