#include "plan/bounds.h"

#include <stdlib.h>

#include "plan/chunks.h"
#include "plan/gemm_side.h"
#include "plan/scores.h"

static bool is_fetched(const BoundsCheck *c, int64_t tensor) {
    for (int i = 0; i < c->kernel->transient_count; i++)
        if (c->plan->arguments.items[c->kernel->first_transient + i] == tensor)
            return c->kernel->stage == STAGE_PREPARE;
    return false;
}

static bool is_whole_step(const BoundsCheck *c) {
    for (int dim = 0; dim < c->plan->dims.count; dim++)
        if (c->plan->dims.items[dim].kind == DIM_APART)
            return !c->dims[dim];
    return false;
}

/* Whether each call that runs the kernel's stage has found the tensor, and checked its size. */
static bool is_at_hand(const BoundsCheck *c, const PlanTensor *tensor) {
    Stage stage = c->kernel->stage;
    if (c->plan->options.functional && !plan_tensor_is_needed(tensor, stage))
        return false;
    switch ((TensorRole)tensor->role) {
    case ROLE_PARAM: return !tensor->transient || is_fetched(c, tensor - c->plan->tensors.items);
    case ROLE_RESULT: return stage == STAGE_FORWARD || (stage == STAGE_BACKWARD && is_whole_step(c));
    case ROLE_INPUT:
    case ROLE_LAYER_STATE: return stage >= STAGE_FORWARD && stage <= STAGE_UPDATE;
    case ROLE_RESULT_GRAD:
    case ROLE_INPUT_GRAD: return c->trains && stage >= STAGE_BACKWARD && stage <= STAGE_UPDATE;
    case ROLE_PARAM_GRAD: return c->trains && stage >= STAGE_BACKWARD;
    case ROLE_STATE:
    case ROLE_OPTIMIZER_STATE:
    case ROLE_SETTING:
    case ROLE_HEALTH:
    case ROLE_COUNT: break;
    }
    return true;
}

static int64_t tensor_room(BoundsCheck *c, const PlanTensor *tensor, bool writes) {
    bounds_require(c, is_at_hand(c, tensor), "uses a tensor outside the stages that have it");
    bool is_callers = tensor->role == ROLE_INPUT || tensor->role == ROLE_RESULT_GRAD || tensor->role == ROLE_PARAM;
    bounds_require(c, !writes || !is_callers || plan_trains_tensor(c->plan, tensor),
                   "writes to a tensor that it may only read");
    int64_t room = max64(tensor->stack_count, 1) * (tensor->dtype == DTYPE_U8 ? 2 : 1); /* bytes hold FP4 */
    for (int axis = 0; axis < tensor->rank; axis++)
        room = times(room, bounds_size(c, tensor->shape[axis]));
    return room;
}

static bool overlap(const PlanBuffer *a, const PlanBuffer *b) {
    if (a->space != b->space || a->space == SPACE_TENSOR)
        return a->space == b->space && a->offset == b->offset;
    return max64(a->offset, b->offset) < min64(a->offset + a->bytes, b->offset + b->bytes);
}

DType bounds_buffer(BoundsCheck *c, int32_t index, int64_t elements, int use) {
    bounds_require(c, index != NONE, "lacks a buffer");
    if (c->problem)
        return DTYPE_F32;
    const PlanBuffer *buffers = c->plan->buffers.items, *buffer = &buffers[index];
    bool fits = buffer->space == SPACE_TENSOR
                    ? elements <= tensor_room(c, &c->plan->tensors.items[buffer->offset], use & WRITES)
                    : dtype_bytes(buffer->dtype, min64(elements, 2 * MAX_PLAN_BYTES + 1)) <= buffer->bytes;
    bounds_require_type(c, use & OR_FP4 || !dtype_is_fp4(buffer->dtype));
    bounds_require(c, fits, "reaches past the end of a buffer");
    bounds_require_type(c, !(use & (AS_F32 | AS_I32)) || buffer->dtype == (use & AS_F32 ? DTYPE_F32 : DTYPE_I32));
    for (int i = 0; use & WRITES && i < c->index_buffer_count; i++)
        bounds_require(c, !overlap(buffer, &buffers[c->index_buffers[i]]),
                       "has its indices written over while it runs");
    if (use & AS_INDICES)
        c->index_buffers[c->index_buffer_count++] = index;
    return c->problem ? DTYPE_F32 : (DType)buffer->dtype;
}

static void bounds_optional(BoundsCheck *c, int32_t buffer, int64_t elements, int use) {
    if (buffer != NONE)
        bounds_buffer(c, buffer, elements, use);
}

/* The loops of attention are specialised for every type but that of scales. */
static DType bounds_factor(BoundsCheck *c, int32_t buffer, int64_t elements) {
    DType dtype = bounds_buffer(c, buffer, elements, READS);
    bounds_require_type(c, dtype != DTYPE_E8M0);
    return dtype;
}

void bounds_groups(BoundsCheck *c, Grouping groups) {
    bounds_require(c, !groups.count || !c->kernel->chunk.count, "has both groups and chunks");
    if (groups.count)
        bounds_optional(c, groups.offsets, groups.count + 1, AS_INDICES | AS_I32);
}

static void bounds_rows(BoundsCheck *c, const TileProgram *program) {
    bounds_require(c, program->window == NONE, "has an epilogue without a GEMM");
    bounds_groups(c, program->groups);
    bounds_program(c, program, max64(program->groups.count, 1));
}

/* Gives their type. */
static DType bounds_scales(BoundsCheck *c, GemmSide side, int64_t groups, int64_t divided, int64_t other) {
    int64_t depth = side.blocking.block.depth;
    bool by_row = side.blocking.layout == SCALES_BY_ROW;
    bounds_require(c, !depth || (depth > 1 && is_block_side(depth) && !(by_row && side.sums_rows)),
                   "has blocks of no valid form");
    bounds_require(c,
                   !dtype_is_fp4(side.dtype) ||
                       ((depth == NV_BLOCK || depth == MX_BLOCK) && !by_row && side.layout != LAYOUT_K_OUTER),
                   "has FP4 in no valid form");
    if (!depth || c->problem || panels_hold_scales(side.layout, side.dtype))
        return DTYPE_E8M0;
    int64_t scales =
        side.sums_rows ? times(ceil_div(divided, depth) + groups - 1, other) : times(ceil_div(other, depth), divided);
    DType dtype = bounds_buffer(c, side.scales, scales, READS);
    bounds_require_type(c, scales_suit_codes(dtype, (int)depth, side.dtype));
    return dtype;
}

/* As group_operand of operands.c sees it: the groups divide one axis, and all have the whole of the other. */
static void bounds_operand(BoundsCheck *c, const PlanGemm *gemm, GemmSide side, int use) {
    int64_t groups = max64(gemm->groups.count, 1), lines = bounds_size(c, side.lines), k = bounds_size(c, gemm->k);
    int64_t own = side.sums_rows ? k : lines, other = side.sums_rows ? lines : k;
    int64_t divided = side.is_stack ? times(groups, own) : own;
    int64_t elements = side.sums_rows ? times(dtype_pitch(side.dtype, divided), other)
                                      : times(divided, dtype_pitch(side.dtype, other));
    DType scale_type = bounds_scales(c, side, groups, divided, other);
    if (c->problem)
        return;
    if (gemm->is_batched) {
        elements = times(elements, bounds_size(c, gemm->batches));
    } else if (side.layout == LAYOUT_PANELS) {
        int64_t latest_start = side.is_stack || groups == 1 ? divided - own : divided;
        elements = times(padded_start(groups - 1, latest_start) + round_up(lines, PANEL_WIDTH),
                         packed_depth(k, side.dtype, side.blocking.block.depth, scale_type));
    } else if (is_padded_copy(gemm, side)) {
        elements = times(padded_start(groups, divided), other);
    }
    DType dtype = bounds_buffer(c, side.buffer, elements, use | OR_FP4);
    bounds_require_type(c, dtype == side.dtype && dtype != DTYPE_E8M0);
}

static void bounds_pack(BoundsCheck *c, const PlanGemm *pack) {
    bounds_operand(c, pack, gemm_side_b(pack), READS);
    bounds_operand(c, pack, packed_side(pack), WRITES);
}

static void bounds_gemm(BoundsCheck *c, const PlanGemm *gemm) {
    const TileProgram *programs = c->plan->programs.items, *epilogue = &programs[gemm->epilogue];
    const TileProgram *prologue = c->kernel->rows == NONE ? NULL : &programs[c->kernel->rows];
    int64_t groups = max64(gemm->groups.count, 1), rows = bounds_size(c, epilogue->rows);
    bool is_stack = gemm->role == GEMM_WGRAD;
    bounds_require(c,
                   epilogue->window == gemm->n && epilogue->groups.count == gemm->groups.count &&
                       epilogue->groups.offsets == (is_stack ? NONE : gemm->groups.offsets) &&
                       rows == times(bounds_size(c, gemm->m), is_stack ? groups : bounds_size(c, gemm->batches)),
                   "has an epilogue of another shape");
    bounds_groups(c, gemm->groups);
    if (prologue) {
        bounds_require(c, prologue->window == NONE && bounds_size(c, prologue->rows) == rows,
                       "has a prologue of another shape");
        bounds_groups(c, prologue->groups);
        int64_t most_bands = first_run(groups, rows, SUM_RUN_ROWS); /* a band has room for at least so many rows */
        bounds_buffer(c, gemm->progress, most_bands, WRITES | AS_INDICES | AS_I32);
        bounds_program(c, prologue, max64(groups, prologue->groups.count));
    }
    bounds_program(c, epilogue, groups);
    for (int i = 0; i < epilogue->count && gemm->is_batched; i++) { /* its tiles start at any row */
        TileOp op = c->plan->instrs.items[epilogue->first + i].op;
        bounds_require(c, !primitive_has(op, SPANS_ROWS) && op != TILE_CAST_BLOCKS,
                       "has an epilogue that spans batches");
    }
    bounds_operand(c, gemm, gemm_side_a(gemm), READS);
    bounds_optional(c, gemm->column_scales, times(groups, bounds_size(c, gemm->n)), READS | AS_F32);
    int64_t columns = 0;
    for (int i = 0; i < gemm_linears(gemm); i++) {
        PlanGemm linear = gemm_of_linear(gemm, i);
        bounds_require(c, columns % PANEL_WIDTH == 0, "has a weight that starts within a panel");
        bounds_operand(c, &linear, gemm_side_b(&linear), READS);
        columns += bounds_size(c, linear.n);
    }
    bounds_require(c, columns == bounds_size(c, gemm->n), "has weights of another shape");
}

static void bounds_pages(BoundsCheck *c, int32_t positions, int32_t pages, Extent rows, Extent offset_count,
                         Extent table_width) {
    int64_t width = bounds_size(c, table_width);
    bounds_require(c, width <= MAX_CACHED_TOKENS, "has a size out of range");
    bounds_buffer(c, positions, bounds_size(c, rows), AS_INDICES | AS_I32);
    bounds_buffer(c, pages, times(max64(bounds_size(c, offset_count) - 1, 0), width), AS_INDICES | AS_I32);
}

static void bounds_scores(BoundsCheck *c, const PlanAttention *a) {
    const int32_t *slots = a->buffers;
    bounds_size(c, a->length);
    bounds_size(c, a->key_length);
    if (c->problem)
        return;
    ScoreSizes sizes = attention_score_sizes(a, c->extents);
    bounds_require(c, times(sizes.of[SCORE_BATCH], sizes.of[SCORE_KEYS]) <= bounds_size(c, a->key_rows),
                   "has more sequences of queries than of keys");
    if (slots[SLOT_MASK] != NONE)
        bounds_factor(c, slots[SLOT_MASK], count_scores(score_sizes_along(sizes, a->mask_axes)));
    if (slots[SLOT_BIAS] != NONE) {
        bounds_factor(c, slots[SLOT_BIAS], count_scores(score_sizes_along(sizes, a->bias_axes)));
        bounds_buffer(c, slots[SLOT_TOP_BIAS], count_scores(top_bias_sizes(a, sizes)), AS_F32 | WRITES);
    }
    bounds_optional(c, slots[SLOT_DBIAS], count_scores(sizes), AS_F32 | WRITES);
    if (attention_is_masked(a))
        bounds_buffer(c, slots[SLOT_TILE_TERMS], count_scores(score_tiles(a, sizes)), AS_F32 | WRITES);
}

static void bounds_attention(BoundsCheck *c, const PlanAttention *a) {
    const int32_t *slots = a->buffers;
    bool is_grad = c->kernel->kind == KERNEL_ATTENTION_GRAD;
    int64_t rows = bounds_size(c, a->rows), statistics = times(rows, a->heads),
            queries = times(statistics, a->head_size), results = times(statistics, a->value_size);
    int64_t key_rows = bounds_size(c, a->key_rows); /* indices_fit knows what a cache must hold */
    int64_t key_heads = a->page_size ? 0 : times(key_rows, a->kv_heads);
    int64_t keys = times(key_heads, a->head_size), values = times(key_heads, a->value_size);
    bounds_require(c, !a->page_size || slots[SLOT_OFFSETS] != NONE, "lacks a buffer");
    bounds_optional(c, slots[SLOT_OFFSETS], bounds_size(c, a->offset_count), AS_INDICES | AS_I32);
    if (a->page_size)
        bounds_pages(c, slots[SLOT_POSITIONS], slots[SLOT_PAGES], a->rows, a->offset_count, a->table_width);
    bounds_require(c,
                   (is_grad || (slots[SLOT_DK] == NONE && slots[SLOT_DV] == NONE && slots[SLOT_DBIAS] == NONE &&
                                slots[SLOT_DSINKS] == NONE)) &&
                       (!a->page_size || (!is_grad && slots[SLOT_LSE] == NONE)),
                   "has a result that its kind cannot give");
    bounds_factor(c, slots[SLOT_Q], queries);
    bounds_factor(c, slots[SLOT_K], keys);
    bounds_factor(c, slots[SLOT_V], values);
    bounds_optional(c, slots[SLOT_SCALES], 0, READS | AS_F32);
    bounds_buffer(c, slots[SLOT_Y], results, is_grad ? READS : WRITES);
    bounds_require(c, !is_grad || (slots[SLOT_LSE] != NONE && slots[SLOT_DY] != NONE && slots[SLOT_DELTA] != NONE),
                   "lacks a buffer");
    bounds_optional(c, slots[SLOT_LSE], statistics, AS_F32 | (is_grad ? READS : WRITES));
    if (slots[SLOT_DY] != NONE)
        bounds_factor(c, slots[SLOT_DY], results);
    bounds_optional(c, slots[SLOT_SEEDS], statistics, AS_F32 | READS);
    bounds_optional(c, slots[SLOT_DELTA], statistics, AS_F32 | WRITES);
    bounds_optional(c, slots[SLOT_DQ], queries, WRITES);
    bounds_optional(c, slots[SLOT_DK], keys, WRITES);
    bounds_optional(c, slots[SLOT_DV], values, WRITES);
    if (slots[SLOT_SINKS] != NONE)
        bounds_factor(c, slots[SLOT_SINKS], a->heads);
    bounds_optional(c, slots[SLOT_DSINKS], statistics, AS_F32 | WRITES);
    bounds_scores(c, a);
}

static void bounds_slots(BoundsCheck *c, const PlanSlots *slots) {
    bounds_buffer(c, slots->offsets, bounds_size(c, slots->offset_count), AS_INDICES | AS_I32);
    bounds_pages(c, slots->positions, slots->pages, slots->rows, slots->offset_count, slots->table_width);
    bounds_buffer(c, slots->slots, bounds_size(c, slots->rows), WRITES | AS_I32);
}

static void bounds_scatter(BoundsCheck *c, const PlanScatter *scatter) {
    int64_t count = bounds_size(c, scatter->count), width = bounds_size(c, scatter->width);
    bounds_buffer(c, scatter->ids, count, AS_INDICES | AS_I32);
    /* The rows count as indices, so that the table must lie apart from them. */
    bounds_buffer(c, scatter->rows, times(count, width), AS_INDICES);
    bounds_buffer(c, scatter->table, times(bounds_size(c, scatter->entries), width), WRITES | AS_F32);
}

static void bounds_sort(BoundsCheck *c, const PlanSort *sort) {
    int64_t count = bounds_size(c, sort->count);
    bounds_require(c, count <= INT32_MAX && bounds_size(c, sort->first) <= INT32_MAX, "has a size out of range");
    bounds_buffer(c, sort->ids, count, AS_INDICES | AS_I32);
    bounds_buffer(c, sort->places, count, WRITES | AS_INDICES | AS_I32);
    bounds_optional(c, sort->sources, bounds_size(c, sort->room), WRITES | AS_I32);
    bounds_optional(c, sort->counts, sort->groups, WRITES | AS_I32);
}

/* As transfer_of of collectives.c. */
static void bounds_transfer(BoundsCheck *c, const PlanKernel *kernel) {
    const PlanCollective *moved = &kernel->collective;
    int64_t ranks = plan_ranks(c->plan, moved->over);
    bounds_size(c, moved->rows);
    Window own = collective_window(c->plan, kernel, c->dims);
    int64_t part = own.rows ? times(own.first / moved->step + own.rows / moved->step, bounds_size(c, moved->width)) : 0;
    DType from =
        bounds_buffer(c, moved->from, times(part, moved->kind == COLLECTIVE_REDUCE_SCATTER ? ranks : 1), READS);
    DType to = bounds_buffer(c, moved->to, times(part, moved->kind == COLLECTIVE_ALL_GATHER ? ranks : 1), WRITES);
    bool can_reduce = moved->kind == COLLECTIVE_ALL_MAX ? to == DTYPE_F32 : dtype_is_wide(to);
    bounds_require_type(c, from == to && (moved->kind == COLLECTIVE_ALL_GATHER || can_reduce));
}

static void bounds_all_to_all(BoundsCheck *c, const PlanCollective *moved) {
    const PlanRoutes *routes = &moved->routes;
    int64_t rows = bounds_size(c, moved->rows), width = bounds_size(c, moved->width);
    int64_t all_rows = times(rows, plan_ranks(c->plan, moved->over));
    bounds_buffer(c, routes->experts, times(all_rows, routes->choices), READS | AS_I32);
    DType from =
        bounds_buffer(c, moved->from, times(routes->first_row + (routes->returns ? all_rows : rows), width), READS);
    bounds_require_type(c, from == bounds_buffer(c, moved->to, times(all_rows, width), WRITES));
}

static void bounds_collective(BoundsCheck *c, const PlanKernel *kernel) {
    const PlanCollective *moved = &kernel->collective;
    for (int i = 0; i < moved->gradient_count; i++) {
        int32_t buffer = c->plan->arguments.items[moved->first_gradient + i];
        bounds_buffer(c, buffer, c->plan->buffers.items[buffer].bytes / (int64_t)sizeof(float), WRITES | AS_F32);
    }
    if (moved->kind == COLLECTIVE_ALL_TO_ALL)
        bounds_all_to_all(c, moved);
    else if (moved->moves == MOVES_ROWS)
        bounds_transfer(c, kernel);
}

/* The other stream's kernels from `pending` on may be writing while this one runs. */
static void end_launch(BoundsCheck *c, const PlanKernel *pending) {
    const PlanKernel *own = c->kernel;
    if (c->index_buffer_count && own->stream == COMM_STREAM && !c->problem)
        c->problem = "reads indices on the stream for collectives";
    for (c->kernel = pending; c->index_buffer_count && c->kernel < own; c->kernel++)
        if (c->kernel->kind == KERNEL_COLLECTIVE)
            bounds_collective(c, c->kernel);
        else if (c->kernel->stream == COMM_STREAM)
            bounds_rows(c, &c->plan->programs.items[c->kernel->rows]);
    c->kernel = own;
    c->index_buffer_count = 0;
}

static void bounds_kernel(BoundsCheck *c, const PlanKernel *pending) {
    const PlanKernel *kernel = c->kernel;
    switch ((KernelKind)kernel->kind) {
    case KERNEL_ROWS: bounds_rows(c, &c->plan->programs.items[kernel->rows]); break;
    case KERNEL_GEMM: bounds_gemm(c, &kernel->gemm); break;
    case KERNEL_ATTENTION:
    case KERNEL_ATTENTION_GRAD: bounds_attention(c, &kernel->attention); break;
    case KERNEL_SCATTER: bounds_scatter(c, &kernel->scatter); break;
    case KERNEL_SORT: bounds_sort(c, &kernel->sort); break;
    case KERNEL_CACHE_SLOTS: bounds_slots(c, &kernel->slots); break;
    case KERNEL_PACK: bounds_pack(c, &kernel->gemm); break;
    case KERNEL_COLLECTIVE: bounds_collective(c, kernel); break;
    }
    end_launch(c, pending);
    if (kernel->finish != NONE)
        bounds_rows(c, &c->plan->programs.items[kernel->finish]);
    end_launch(c, pending);
}

Flaw bounds_check_stage(const Plan *plan, const PlanVariant *variant, Stage stage, const int64_t *dims,
                        const int64_t *extents) {
    for (int dim = 0; dim < plan->dims.count; dim++)
        if (dims[dim] > plan->dims.items[dim].bound)
            return (Flaw){"dim", dim, "comes out above its bound"};
    BoundsCheck c = {plan, dims, extents, .trains = plan_trains(plan)};
    Stage joined = stage == STAGE_BACKWARD && variant->results_trail ? STAGE_FORWARD : stage;
    for (int i = variant->stage_start[joined], pending = i; i < variant->stage_start[stage + 1]; i++) {
        c.kernel = &plan->kernels.items[i];
        if (c.kernel->stream != COMM_STREAM)
            pending = (int)max64(pending, c.kernel->waits[COMM_STREAM] + 1);
        while (pending < i && plan->kernels.items[pending].stream != COMM_STREAM)
            pending++;
        bounds_kernel(&c, &plan->kernels.items[pending]);
        if (c.problem)
            return (Flaw){"kernel", i, c.problem};
    }
    return (Flaw){0};
}

/* A size such as 10 - n can be negative there. No step can then have those dims, and the check waits for one. */
Status bounds_check_at_bounds(const Plan *plan, Flaw *flaw, Diag *diag) {
    int64_t dims[MAX_DIMS] = {0}, *extents = calloc((size_t)plan->extents.count, sizeof *extents);
    if (!extents)
        return FAIL_MEMORY(diag);
    for (int dim = 0; dim < plan_given_dims(plan); dim++)
        dims[dim] = plan->dims.items[dim].bound;
    derive_dims(plan, 0, dims, dims);
    derive_loss_dims(plan, true, 0, dims, dims);
    bool can_run = true;
    for (int i = 0; i < plan->extents.count; i++)
        can_run &= poly_evaluate(&plan->extents.items[i], dims, &extents[i]) && extents[i] >= 0;
    for (int i = 0; can_run && i < plan->variants.count; i++)
        for (Stage stage = 0; stage < STAGE_COUNT && !flaw->problem; stage++)
            *flaw = bounds_check_stage(plan, &plan->variants.items[i], stage, dims, extents);
    free(extents);
    return OK;
}
