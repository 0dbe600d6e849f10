#include "plan/costs.h"

#include <math.h>

#include "plan/gemm_side.h"

static double bound(const Plan *plan, Extent extent) {
    return (double)plan_extent_bound(plan, extent);
}

static Extent few_rows_of(const Plan *plan, const PlanKernel *kernel) {
    int64_t index = kernel - plan->kernels.items;
    for (const PlanVariant *v = plan->variants.items; v < plan->variants.items + plan->variants.count; v++)
        if (index >= v->stage_start[0] && index < v->stage_start[STAGE_COUNT])
            return v->guard.few_rows;
    return EXTENT_ZERO;
}

/* The most that a size can be when the kernel runs, which in a schedule for few rows is less than its bound. */
static double largest(const Plan *plan, const PlanKernel *kernel, Extent extent) {
    Extent few = few_rows_of(plan, kernel);
    Polynomial factor;
    bool shrinks =
        bound(plan, few) > FEW_ROWS && poly_divide(&plan->extents.items[extent], &plan->extents.items[few], &factor);
    return shrinks ? bound(plan, extent) / bound(plan, few) * FEW_ROWS : bound(plan, extent);
}

/* ---- Attention */

#define SLOT(name) (1u << SLOT_##name)

/* How many there are of the products whose cost follows the size of a key, and of those that follow a value's. */
typedef struct Products {
    int of_keys, of_values;
} Products;

/* Backward keeps no scores, so each of its passes makes them again, and their gradients. */
static const struct {
    Products done, needed; /* the second is its share of those that the mathematics needs */
    unsigned unused_slots;
} attention_goals[ATTENTION_GOAL_COUNT] = {
    [ATTEND_FOR_Y] = {{1, 1}, {1, 1}},
    [ATTEND_FOR_MERGED_Y] = {{0}, {0}, SLOT(Q) | SLOT(K) | SLOT(V) | SLOT(PAGES) | SLOT(SINKS)},
    [ATTEND_FOR_GRADIENTS] = {{2 + 2, 1 + 2}, {2, 2}},
    [ATTEND_FOR_DQ] = {{2, 1}, {2, 2}, SLOT(DK) | SLOT(DV)},
    [ATTEND_FOR_DK_DV] = {{2, 2}, {0}, SLOT(Y) | SLOT(DQ) | SLOT(DBIAS) | SLOT(SINKS) | SLOT(DSINKS)},
};

static Products count_products(const PlanKernel *kernel) {
    AttentionGoal goal = kernel->attention.goal;
    if (goal == ATTEND_FOR_GRADIENTS && kernel->implementation == BY_CUDNN)
        return (Products){3, 2}; /* one pass, which sums dq by atomics */
    if (goal == ATTEND_FOR_GRADIENTS && !attention_has_key_gradients(&kernel->attention))
        goal = ATTEND_FOR_DQ;
    return attention_goals[goal].done;
}

static double cache_row_bytes(const Plan *plan, const PlanAttention *a) {
    return (double)dtype_bytes(plan->buffers.items[a->buffers[SLOT_K]].dtype, cache_row_width(a));
}

/* Sequences are taken to be equally long, and in a cache as long as their tables and the cache allow. */
Sequences attention_sequences(const Plan *plan, const PlanKernel *kernel) {
    const PlanAttention *a = &kernel->attention;
    double rows = largest(plan, kernel, a->rows), packed = bound(plan, a->offset_count) - 1;
    double count = fmin(packed > 0 ? packed : rows / fmax(bound(plan, a->length), 1), rows);
    if (count <= 0)
        return (Sequences){0};
    double tabled = bound(plan, a->table_width) * a->page_size;
    double cached = floor((double)plan->buffers.items[a->buffers[SLOT_K]].bytes / cache_row_bytes(plan, a) / count);
    return (Sequences){count, rows / count, fmax(rows / count, fmin(tabled, cached))};
}

/* Of a query with itself or an earlier key, among the first `length` tokens of a sequence. */
static double causal_pairs(const PlanAttention *a, double length) {
    double reach = a->window ? fmin(a->window, length) : length;
    return length * reach - reach * (reach - 1) / 2;
}

/* What a mask or a bias hides is known only in a step, so those pairs count. */
static double product_flops(const Plan *plan, const PlanKernel *kernel, Products products) {
    const PlanAttention *a = &kernel->attention;
    double depth = (double)products.of_keys * a->head_size + (double)products.of_values * a->value_size;
    Sequences s = attention_sequences(plan, kernel);
    if (a->key_length != a->length)
        return 2 * s.count * s.tokens * bound(plan, a->key_length) * a->heads * depth;
    double earlier = causal_pairs(a, s.context) - causal_pairs(a, s.context - s.tokens);
    return 2 * s.count * (a->causal || a->page_size ? earlier : 2 * earlier - s.tokens) * a->heads * depth;
}

static int64_t unread_cache_bytes(const Plan *plan, const PlanKernel *kernel) {
    if (!kernel_reads_cache(kernel))
        return 0;
    const PlanAttention *a = &kernel->attention;
    Sequences s = attention_sequences(plan, kernel);
    double keys = a->window ? fmin(s.context, a->window + s.tokens - 1) : s.context;
    double whole = (double)plan->buffers.items[a->buffers[SLOT_K]].bytes;
    return (int64_t)fmax(whole - s.count * keys * cache_row_bytes(plan, a), 0);
}

/* ---- Any kernel */

int64_t kernel_sent_bytes(const Plan *plan, const PlanKernel *kernel) {
    const PlanCollective *c = &kernel->collective;
    int64_t ranks = plan_ranks(plan, c->over), bytes = c->moves == MOVES_FAULT ? sizeof(int32_t) : 0;
    for (int i = 0; i < c->gradient_count; i++)
        bytes += plan->buffers.items[plan->arguments.items[c->first_gradient + i]].bytes;
    if (c->moves == MOVES_ROWS)
        bytes = dtype_bytes(plan->buffers.items[c->to].dtype,
                            plan_extent_bound(plan, c->rows) / c->step * plan_extent_bound(plan, c->width));
    return collective_is_all_reduce(c->kind) ? 2 * bytes * (ranks - 1) / ranks / chunks_of(kernel)
                                             : bytes * (ranks - 1);
}

DType kernel_sent_type(const Plan *plan, const PlanKernel *kernel) {
    const PlanCollective *c = &kernel->collective;
    if (c->moves == MOVES_ROWS)
        return plan->buffers.items[c->to].dtype;
    return c->moves == MOVES_FAULT ? DTYPE_I32 : DTYPE_F32;
}

double gemm_used_share(const Plan *plan, const PlanGemm *gemm) {
    int64_t used = plan_extent_bound(plan, gemm->used_rows), room = plan_extent_bound(plan, gemm_tokens(gemm));
    return used > 0 && used < room ? (double)used / (double)room : 1;
}

double kernel_flops(const Plan *plan, const PlanKernel *kernel) {
    if (kernel->kind == KERNEL_GEMM)
        return 2 * largest(plan, kernel, kernel->gemm.m) * largest(plan, kernel, kernel->gemm.n) *
               largest(plan, kernel, kernel->gemm.k) * largest(plan, kernel, kernel->gemm.batches) *
               gemm_used_share(plan, &kernel->gemm) / (double)chunks_of(kernel);
    return kernel_is_attention(kernel) ? product_flops(plan, kernel, count_products(kernel)) : 0;
}

static Extent kernel_rows(const Plan *plan, const PlanKernel *kernel) {
    if (kernel->kind == KERNEL_GEMM)
        return kernel->gemm.m;
    if (kernel->launch.module != NONE && kernel->launch.grid_count)
        return plan->grids.items[kernel->launch.first_grid].rows;
    return kernel->rows == NONE ? EXTENT_ZERO : plan->programs.items[kernel->rows].rows;
}

bool kernel_is_idle_in_step(const Plan *plan, const PlanKernel *kernel) {
    uint32_t dims = poly_dims(&plan->extents.items[kernel_rows(plan, kernel)]);
    for (int dim = plan_given_dims(plan); dim < plan->dims.count; dim++)
        if (plan->dims.items[dim].kind == DIM_APART)
            return kernel->stage == STAGE_FORWARD && dims >> dim & 1;
    return false;
}

static bool is_replayed(const PlanKernel *kernel) {
    return kernel->stage == STAGE_BACKWARD &&
           (kernel->kind == KERNEL_ATTENTION || (kernel->kind == KERNEL_GEMM && kernel->gemm.role == GEMM_FPROP));
}

static double needed_flops(const Plan *plan, const PlanKernel *kernel) {
    if (is_replayed(kernel))
        return 0;
    if (kernel_is_attention(kernel))
        return product_flops(plan, kernel, attention_goals[kernel->attention.goal].needed);
    return kernel_flops(plan, kernel);
}

double plan_step_flops(const Plan *plan) {
    const int32_t *starts = plan_steady_variant(plan)->stage_start;
    double flops = 0;
    for (int i = starts[STAGE_FORWARD]; i < starts[STAGE_COUNT]; i++)
        flops += needed_flops(plan, &plan->kernels.items[i]);
    return flops;
}

typedef struct BufferWalk {
    const Plan *plan;
    BufferVisitor *visit;
    void *context;
} BufferWalk;

static void visit_buffers(const BufferWalk *walk, const int32_t *buffers, int count) {
    for (int i = 0; i < count; i++)
        if (buffers[i] != NONE)
            walk->visit(walk->context, buffers[i]);
}

static void visit_program(const BufferWalk *walk, int32_t index) {
    const TileProgram *program = index == NONE ? NULL : &walk->plan->programs.items[index];
    for (int i = 0; program && i < program->count; i++) {
        const TileInstr *instr = &walk->plan->instrs.items[program->first + i];
        if (instr->op == TILE_CAST_BLOCKS || instr->op == TILE_LOAD_BLOCKS)
            visit_buffers(walk, &instr->cast.scales, 1);
        const int32_t buffers[] = {instr->buffer, instr->helper};
        visit_buffers(walk, buffers, (int)min64(primitive_info[instr->op].buffers, COUNT_OF(buffers)));
    }
}

#define VISIT(walk, ...) visit_buffers(walk, (const int32_t[]){__VA_ARGS__}, COUNT_OF(((const int32_t[]){__VA_ARGS__})))

/* Of a kernel that is not generated, and so has no list of arguments. */
static void visit_fields(const BufferWalk *walk, const PlanKernel *k) {
    switch ((KernelKind)k->kind) {
    case KERNEL_ROWS: break;
    case KERNEL_GEMM:
        VISIT(walk, k->gemm.a, k->gemm.b, k->gemm.result, k->gemm.bias, k->gemm.alpha, k->gemm.a_scale,
              k->gemm.b_scale);
        for (int i = 1; i < k->gemm.merged_count; i++)
            if (!kernel_uses_library(k))
                VISIT(walk, k->gemm.merged[i].b, k->gemm.merged[i].b_scale);
            else if (gemm_merges_params(&k->gemm))
                VISIT(walk, k->gemm.merged[i].b);
        visit_program(walk, k->gemm.epilogue);
        break;
    case KERNEL_ATTENTION:
    case KERNEL_ATTENTION_GRAD: visit_buffers(walk, k->attention.buffers, SLOT_COUNT); break;
    case KERNEL_SCATTER: VISIT(walk, k->scatter.ids, k->scatter.rows, k->scatter.table); break;
    case KERNEL_PACK: VISIT(walk, k->gemm.b, k->gemm.b_scale, k->gemm.result); break;
    case KERNEL_SORT: VISIT(walk, k->sort.ids, k->sort.places, k->sort.sources, k->sort.counts); break;
    case KERNEL_CACHE_SLOTS: VISIT(walk, k->slots.positions, k->slots.pages, k->slots.offsets, k->slots.slots); break;
    case KERNEL_COLLECTIVE:
        VISIT(walk, k->collective.from, k->collective.to);
        if (k->collective.kind == COLLECTIVE_ALL_TO_ALL)
            VISIT(walk, k->collective.routes.experts);
        visit_buffers(walk, walk->plan->arguments.items + k->collective.first_gradient, k->collective.gradient_count);
        break;
    }
}

void kernel_visit_buffers(const Plan *plan, const PlanKernel *kernel, BufferVisitor *visit, void *context) {
    BufferWalk walk = {plan, visit, context};
    if (kernel->launch.module != NONE)
        visit_buffers(&walk, plan->arguments.items + kernel->launch.first_argument, kernel->launch.argument_count);
    else
        visit_fields(&walk, kernel);
    visit_program(&walk, kernel->rows);
    visit_program(&walk, kernel->finish);
}

typedef struct Tally {
    const Plan *plan;
    const PlanKernel *kernel, **seen;
    int64_t bytes;
} Tally;

static void count_buffer(void *context, int32_t buffer) {
    Tally *tally = context;
    tally->bytes += tally->seen[buffer] == tally->kernel ? 0 : tally->plan->buffers.items[buffer].bytes;
    tally->seen[buffer] = tally->kernel;
}

static void forget_buffer(void *context, int32_t buffer) {
    ((Tally *)context)->seen[buffer] = NULL;
}

/* A launch of attention is given every slot, whichever it uses. */
static void count_attention(Tally *tally, const PlanAttention *attention) {
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        if (attention->buffers[slot] != NONE && !(attention_goals[attention->goal].unused_slots >> slot & 1))
            count_buffer(tally, attention->buffers[slot]);
}

int64_t kernel_bytes(const Plan *plan, const PlanKernel *kernel, const PlanKernel **seen) {
    Tally tally = {plan, kernel, seen};
    if (kernel_is_attention(kernel))
        count_attention(&tally, &kernel->attention);
    else
        kernel_visit_buffers(plan, kernel, count_buffer, &tally);
    kernel_visit_buffers(plan, kernel, forget_buffer, &tally);
    int64_t untouched = (int64_t)kernel->untouched_kib * 1024 + unread_cache_bytes(plan, kernel);
    return max64(tally.bytes - untouched, 0) / chunks_of(kernel);
}
