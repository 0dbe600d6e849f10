/* Checks the fields of one kernel: its place in the schedule, its launch, and what its kind adds. */
#include <math.h>

#include "plan/bounds.h"
#include "plan/cuda_abi.h"
#include "plan/verifier.h"

static bool library_takes(DType dtype) {
    return dtype_is_wide(dtype) || dtype == DTYPE_E4M3 || dtype == DTYPE_E5M2 || dtype == DTYPE_E2M1;
}

static bool check_library_gemm(const Verifier *v, const PlanGemm *gemm) {
    REQUIRE(!v->is_cpu && is_below(gemm->multiple, LARGEST_PADDING) && (gemm->multiple || !gemm->padded) &&
                (gemm->a_scale == NONE || gemm->b_scale != NONE) && gemm->a_blocking.layout != SCALES_BY_ROW &&
                gemm->b_blocking.layout != SCALES_BY_ROW,
            "is no GEMM that a library can run");
    const int32_t typed[] = {gemm->a, gemm->b, gemm->result, gemm->bias == NONE ? gemm->a : gemm->bias};
    for (int i = 0; i < COUNT_OF(typed); i++)
        REQUIRE(typed[i] != NONE && library_takes(v->plan->buffers.items[typed[i]].dtype),
                "lacks an operand of a type that a library takes");
    REQUIRE(!dtype_is_fp4(v->plan->buffers.items[gemm->result].dtype) &&
                (gemm->alpha == NONE || v->plan->buffers.items[gemm->alpha].dtype == DTYPE_F32),
            "has a result or an alpha of the wrong type");
    return true;
}

static bool check_merged(const Verifier *v, const PlanGemm *gemm) {
    REQUIRE(is_below(gemm->merged_count, MOST_MERGED + 1) &&
                (!gemm->merged_count || (gemm->role == GEMM_FPROP && !gemm->groups.count)),
            "merges what cannot be merged");
    for (const PlanLinear *linear = gemm->merged; linear < gemm->merged + gemm->merged_count; linear++)
        if (!has_buffers(v, LIST(linear->b)) || !may_have_buffers(v, LIST(linear->b_scale)) ||
            !has_extents(v, LIST(linear->n)) || !has_text(v, linear->name))
            return false;
    return true;
}

static bool check_grouped_library(const Verifier *v, const PlanKernel *kernel) {
    const PlanGemm *gemm = &kernel->gemm;
    const PlanOptional *optional = &kernel->optional;
    const PlanBuffer *buffers = v->plan->buffers.items;
    REQUIRE(gemm->groups.count && gemm->groups.offsets != NONE && optional->setup.module != NONE &&
                optional->tables != NONE &&
                buffers[optional->tables].bytes >= GROUPED_TABLE_COUNT * grouped_table_bytes(gemm->groups.count),
            "lacks the tables of a grouped GEMM");
    REQUIRE(gemm->sums == NONE ? optional->finish.module == NONE
                               : optional->finish.module != NONE && buffers[gemm->sums].dtype == DTYPE_F32,
            "has sums with no launch to finish them, or the reverse");
    return true;
}

static bool check_generated_gemm(const Verifier *v, const PlanGemm *gemm) {
    REQUIRE(gemm->result == NONE, "has a library's result, and no library");
    return true;
}

static bool can_be_batched(const PlanKernel *kernel) {
    const PlanGemm *gemm = &kernel->gemm;
    return !gemm->groups.count && !gemm->merged_count && gemm->role != GEMM_WGRAD && gemm->b_layout != LAYOUT_PANELS &&
           !gemm->a_blocking.block.depth && !gemm->b_blocking.block.depth && gemm->column_scales == NONE &&
           kernel->rows == NONE && !kernel->chunk.count && !kernel_uses_library(kernel);
}

static bool check_gemm(const Verifier *v, const PlanKernel *kernel) {
    const PlanGemm *gemm = &kernel->gemm;
    REQUIRE(dtype_fits_plans(gemm->a_type) && dtype_fits_plans(gemm->b_type) &&
                is_below(gemm->a_layout, LAYOUT_PANELS) && is_below(gemm->b_layout, LAYOUT_COUNT) &&
                is_below(gemm->role, GEMM_ROLE_COUNT) && is_below(gemm->a_blocking.layout, SCALES_BY_ROW + 1) &&
                is_below(gemm->b_blocking.layout, SCALES_BY_ROW + 1),
            "has no valid types, layouts or role");
    REQUIRE(v->is_cpu ? HAS(programs, gemm->epilogue) : gemm->epilogue == NONE, "names a program that the plan lacks");
    REQUIRE(gemm->is_batched ? can_be_batched(kernel) : gemm->batches == EXTENT_ONE, "cannot have batches");
    return has_text(v, gemm->linear) &&
           has_extents(v, LIST(gemm->m, gemm->n, gemm->k, gemm->batches, gemm->used_rows)) &&
           check_grouping(v, gemm->groups) && check_merged(v, gemm) &&
           may_have_buffers(v, LIST(gemm->a, gemm->b, gemm->progress, gemm->a_scale, gemm->b_scale, gemm->result,
                                    gemm->bias, gemm->alpha, gemm->sums, gemm->column_scales)) &&
           (kernel->implementation != BY_CUBLASLT_GROUPED || check_grouped_library(v, kernel)) &&
           (kernel_uses_library(kernel) ? check_library_gemm(v, gemm) : check_generated_gemm(v, gemm));
}

static bool check_pack(const Verifier *v, const PlanGemm *pack) {
    REQUIRE(v->is_cpu && dtype_fits_plans(pack->b_type) && pack->a_type == pack->b_type && pack->role == GEMM_FPROP &&
                !pack->is_batched && pack->a_layout == LAYOUT_K_INNER && pack->b_layout == LAYOUT_K_INNER &&
                is_below(pack->b_blocking.layout, SCALES_BY_ROW + 1),
            "has no valid types, layouts or role");
    return has_extents(v, LIST(pack->n, pack->k)) && check_grouping(v, pack->groups) &&
           has_buffers(v, LIST(pack->b, pack->result)) && may_have_buffers(v, &pack->b_scale, 1);
}

static bool check_attention(const Verifier *v, const PlanAttention *a) {
    REQUIRE(a->heads > 0 && a->kv_heads > 0 && a->heads % a->kv_heads == 0 && a->head_size > 0 &&
                (int64_t)a->heads * a->head_size <= MAX_ELEMENTS && a->window >= 0 && a->page_size >= 0,
            "has no valid heads, window or pages");
    REQUIRE(a->value_size > 0 && (int64_t)a->heads * a->value_size <= MAX_ELEMENTS &&
                (!a->is_latent || (a->page_size && a->value_size <= a->head_size)),
            "has no valid size of values");
    REQUIRE(a->buffers[SLOT_DSINKS] == NONE || a->buffers[SLOT_SINKS] != NONE, "lacks its sinks");
    REQUIRE(is_below(a->goal, ATTENTION_GOAL_COUNT), "is no known part of attention");
    REQUIRE(a->dropout >= 0 && a->dropout < 1 && (a->dropout == 0 || a->buffers[SLOT_SEEDS] != NONE) &&
                (!a->page_size || a->buffers[SLOT_SEEDS] == NONE),
            "has no valid dropout");
    bool is_packed = a->buffers[SLOT_OFFSETS] != NONE || a->page_size;
    REQUIRE((a->key_rows == a->rows && a->key_length == a->length) || (!is_packed && !a->causal && !a->window),
            "cannot have keys of another length");
    REQUIRE(!((a->mask_axes | a->bias_axes) & ~ALL_SCORE_AXES) && (!is_packed || !attention_is_masked(a)) &&
                (a->buffers[SLOT_DBIAS] == NONE || a->buffers[SLOT_BIAS] != NONE),
            "has no valid mask or bias");
    return has_buffers(v, a->buffers, SLOT_V + 1) && may_have_buffers(v, a->buffers, SLOT_COUNT) &&
           has_extents(
               v, LIST(a->rows, a->length, a->key_rows, a->key_length, a->offset_count, a->sequences, a->table_width));
}

static bool check_cudnn(const Verifier *v, const PlanKernel *k) {
    const PlanLaunch *setup = &k->optional.setup;
    REQUIRE(setup->module != NONE && setup->argument_count == SDPA_OPERAND_COUNT, "lacks its setup for cuDNN");
    return true;
}

static bool check_routes(const Verifier *v, const PlanKernel *k) {
    const PlanRoutes *routes = &k->collective.routes;
    REQUIRE(routes->choices > 0 && routes->held > 0 && routes->first_row >= 0 && k->collective.step == 1 &&
                !k->chunk.count,
            "has no valid routes");
    return has_buffers(v, &routes->experts, 1);
}

static bool check_collective(const Verifier *v, const PlanCollective *c) {
    const Plan *plan = v->plan;
    REQUIRE(is_group(v, c->over) && is_below(c->kind, COLLECTIVE_KIND_COUNT) && c->step > 0,
            "is no collective that its ranks can make");
    REQUIRE(c->moves == MOVES_GRADIENTS ? c->kind == COLLECTIVE_ALL_REDUCE
            : c->moves == MOVES_FAULT   ? c->kind == COLLECTIVE_ALL_MAX && !c->gradient_count
                                        : c->moves == MOVES_ROWS && !c->gradient_count,
            "moves what its kind cannot");
    REQUIRE(HAS_RANGE(arguments, c->first_gradient, c->gradient_count), "names an argument that the plan lacks");
    const int32_t *gradients = plan->arguments.items + c->first_gradient;
    if (!has_extents(v, LIST(c->rows, c->width)) || !has_buffers(v, gradients, c->gradient_count))
        return false;
    if (c->moves != MOVES_ROWS ? !may_have_buffers(v, LIST(c->from, c->to)) : !has_buffers(v, LIST(c->from, c->to)))
        return false;
    double bytes =
        fabs((double)plan_extent_bound(plan, c->rows) * (double)plan_extent_bound(plan, c->width)) * sizeof(float);
    for (int i = 0; i < c->gradient_count; i++)
        bytes += (double)plan->buffers.items[gradients[i]].bytes;
    REQUIRE_WITHIN(bytes * plan_ranks(plan, c->over) <= 0x1p61, "2^61 bytes for a collective");
    return true;
}

static bool check_implementation(const Verifier *v, const PlanKernel *k) {
    REQUIRE(is_below(k->implementation, v->is_cpu ? 1 : IMPLEMENTATION_COUNT) &&
                is_below(k->fallback, IMPLEMENTATION_COUNT) &&
                (implementation_info[k->implementation].is_optional ? !implementation_info[k->fallback].library
                                                                    : !kernel_has_fallback(k)),
            "has no valid implementation");
    REQUIRE(!kernel_uses_library(k) ||
                (k->implementation == BY_CUDNN ? kernel_is_attention(k) : k->kind == KERNEL_GEMM),
            "is of a kind that its library does not run");
    return has_text(v, k->refusals);
}

static bool check_launch(const Verifier *v, const PlanLaunch *launch) {
    REQUIRE(MAY_HAVE(modules, launch->module), "names a module that the plan lacks");
    REQUIRE(launch->module == NONE || !v->plan->modules.items[launch->module].samples, "launches the sampling module");
    REQUIRE(HAS_RANGE(arguments, launch->first_argument, launch->argument_count) &&
                launch->argument_count <= MAX_KERNEL_BUFFERS,
            "names an argument that the plan lacks");
    REQUIRE(HAS_RANGE(grids, launch->first_grid, launch->grid_count), "names a grid that the plan lacks");
    return may_have_buffers(v, v->plan->arguments.items + launch->first_argument, launch->argument_count);
}

static bool check_launches(const Verifier *v, const PlanKernel *k) {
    bool is_generated = !v->is_cpu && k->kind != KERNEL_COLLECTIVE && !implementation_info[k->fallback].library;
    REQUIRE(is_generated == (k->launch.module != NONE), "names a module that the plan lacks");
    const PlanOptional *optional = &k->optional;
    return check_launch(v, &k->launch) &&
           (!kernel_has_fallback(k) ||
            (check_launch(v, &optional->setup) && check_launch(v, &optional->finish) &&
             check_launch(v, &optional->second) && may_have_buffers(v, &optional->tables, 1)));
}

static bool check_schedule(const Verifier *v, const PlanKernel *kernel) {
    const Plan *plan = v->plan;
    REQUIRE(is_below(kernel->stage, STAGE_COUNT) && is_below(kernel->stream, MAX_STREAMS),
            "has no valid stage or stream");
    bool is_copy = kernel->kind == KERNEL_ROWS && kernel->finish == NONE && plan_ranks(plan, AXES_ALL) > 1;
    REQUIRE(!v->is_cpu || is_copy || (kernel->stream == COMM_STREAM) == (kernel->kind == KERNEL_COLLECTIVE),
            "is on a stream that cannot run it");
    for (int s = 0; s < MAX_STREAMS; s++) {
        int32_t awaited = kernel->waits[s];
        REQUIRE(awaited == NONE ||
                    (is_below(awaited, kernel - plan->kernels.items) &&
                     (!v->is_cpu || s != COMM_STREAM || plan->kernels.items[awaited].stream == COMM_STREAM)),
                "waits for a kernel that never comes");
    }
    REQUIRE(HAS_RANGE(arguments, kernel->first_transient, kernel->transient_count),
            "names an argument that the plan lacks");
    for (int i = 0; i < kernel->transient_count; i++)
        REQUIRE(HAS(tensors, plan->arguments.items[kernel->first_transient + i]) &&
                    !plan->tensors.items[plan->arguments.items[kernel->first_transient + i]].holder,
                "names a tensor that the plan lacks");
    const PlanChunk *chunk = &kernel->chunk;
    REQUIRE(is_below(chunk->count, MOST_OVERLAP_CHUNKS + 1) && is_below(chunk->index, max64(chunk->count, 1)),
            "has no valid chunk");
    return has_extents(v, LIST(chunk->rows, chunk->tokens, chunk->chunk_tokens));
}

bool verify_kernel(const Verifier *v, const PlanKernel *k) {
    REQUIRE(MAY_HAVE(programs, k->rows) && MAY_HAVE(programs, k->finish) &&
                (k->rows != NONE || k->kind != KERNEL_ROWS || !v->is_cpu),
            "names a program that the plan lacks");
    if (!has_text(v, k->ops) || !has_text(v, k->layer) || !check_schedule(v, k) || !check_implementation(v, k) ||
        !check_launches(v, k))
        return false;
    switch ((KernelKind)k->kind) {
    case KERNEL_ROWS: return true;
    case KERNEL_GEMM: return check_gemm(v, k);
    case KERNEL_ATTENTION:
    case KERNEL_ATTENTION_GRAD:
        return check_attention(v, &k->attention) && (k->implementation != BY_CUDNN || check_cudnn(v, k));
    case KERNEL_PACK: return check_pack(v, &k->gemm);
    case KERNEL_COLLECTIVE:
        return check_collective(v, &k->collective) &&
               (k->collective.kind != COLLECTIVE_ALL_TO_ALL || check_routes(v, k));
    case KERNEL_SCATTER:
        return has_buffers(v, LIST(k->scatter.ids, k->scatter.rows, k->scatter.table)) &&
               has_extents(v, LIST(k->scatter.count, k->scatter.entries, k->scatter.width));
    case KERNEL_SORT:
        REQUIRE(is_below(k->sort.groups, MAX_GROUPS + 1), "has a count of groups out of range");
        return may_have_buffers(v, LIST(k->sort.ids, k->sort.places, k->sort.sources, k->sort.counts)) &&
               has_extents(v, LIST(k->sort.count, k->sort.first, k->sort.room));
    case KERNEL_CACHE_SLOTS:
        REQUIRE(k->slots.page_size > 0 && k->slots.window >= 0, "has no valid window or pages");
        return has_buffers(v, LIST(k->slots.positions, k->slots.pages, k->slots.offsets, k->slots.slots)) &&
               has_extents(v, LIST(k->slots.rows, k->slots.offset_count, k->slots.table_width));
    }
    REQUIRE(false, "is of no known kind");
}
