#include "runtime/plan_verify.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/training.h"
#include "runtime/cpu/reach.h"
#include "runtime/cuda/abi.h"
#include "runtime/fill.h"

enum { LARGEST_PADDING = 1 << 12 };

/* Tables are checked in an order in which each refers only to earlier ones, and the first flaw ends the work. */
typedef struct Verifier {
    const Plan *plan;
    Flaw *flaw;
    int tp, dp;
    bool is_cpu;
    int64_t space_bytes[SPACE_COUNT], tensor_bytes, buffer_bytes;
} Verifier;

#define REQUIRE(condition, text)     \
    do {                             \
        if (!(condition)) {          \
            v->flaw->problem = text; \
            return false;            \
        }                            \
    } while (0)

#define REQUIRE_WITHIN(condition, limit)                            \
    do {                                                            \
        v->flaw->is_limit = !(condition);                           \
        REQUIRE(!v->flaw->is_limit, "is past the limit of " limit); \
    } while (0)

#define HAS(table, index) is_below(index, v->plan->table.count)
#define MAY_HAVE(table, index) ((index) == NONE || HAS(table, index))
#define HAS_RANGE(table, first, length) ((first) >= 0 && is_below(length, v->plan->table.count - (int64_t)(first) + 1))
#define LIST(...) (const int32_t[]){__VA_ARGS__}, COUNT_OF(((const int32_t[]){__VA_ARGS__}))

static bool is_below(int64_t value, int64_t end) {
    return value >= 0 && value < end;
}

static bool has_extents(const Verifier *v, const Extent *extents, int count) {
    for (int i = 0; i < count; i++)
        REQUIRE(HAS(extents, extents[i]), "names a size that the plan lacks");
    return true;
}

static bool may_have_buffers(const Verifier *v, const int32_t *buffers, int count) {
    for (int i = 0; i < count; i++)
        REQUIRE(MAY_HAVE(buffers, buffers[i]), "names a buffer that the plan lacks");
    return true;
}

static bool has_buffers(const Verifier *v, const int32_t *buffers, int count) {
    for (int i = 0; i < count; i++)
        REQUIRE(HAS(buffers, buffers[i]), "names a buffer that the plan lacks");
    return true;
}

static bool has_text(const Verifier *v, Text text) {
    REQUIRE(HAS(strings, text), "names a text that the plan lacks");
    return true;
}

static bool is_plans_type(int32_t dtype) {
    return is_below(dtype, DTYPE_E8M0 + 1) || dtype == DTYPE_HIF8;
}

static bool needs_only_given_dims(const Verifier *v, Extent extent) {
    return !(poly_dims(&v->plan->extents.items[extent]) >> plan_given_dims(v->plan));
}

static bool check_heading(Verifier *v) {
    const Plan *plan = v->plan;
    REQUIRE(plan->strings.count && !plan->strings.items[plan->strings.count - 1], "has a text with no end");
    int64_t tp = max64(strtol(plan_option(plan, "tp"), NULL, 10), 1),
            dp = max64(strtol(plan_option(plan, "dp"), NULL, 10), 1);
    REQUIRE(tp <= MOST_RANKS && dp <= MOST_RANKS / tp, "has too many ranks");
    REQUIRE(plan->tensors_by_name.count == plan->tensors.count, "lacks the order of its names");
    REQUIRE(plan->dims.count <= MAX_DIMS, "has too many dims");
    REQUIRE(is_below(plan->variants.count - 1, MAX_VARIANTS) && plan_find_variant(plan, GUARD_NONE),
            "lacks the usual variant, or has too many");
    const Polynomial first[] = {poly_constant(0), poly_constant(1)};
    REQUIRE(plan->extents.count >= COUNT_OF(first) && !memcmp(plan->extents.items, first, sizeof first),
            "lacks the sizes 0 and 1");
    v->tp = (int)tp;
    v->dp = (int)dp;
    v->is_cpu = !plan_architecture(plan);
    return true;
}

/* With its terms so bounded, no value of a size overflows, nor does the difference of two. */
static bool check_extent(Verifier *v, const Polynomial *p) {
    double magnitude = 0;
    for (const Term *term = p->terms; term < p->terms + MAX_TERMS; term++) {
        bool follows = term == p->terms || (term[-1].coefficient && term[-1].powers > term->powers);
        REQUIRE(term->coefficient ? follows : !term->powers, "has its terms out of order");
        double product = fabs((double)term->coefficient);
        int dim = 0;
        for (uint64_t powers = term->powers; powers; powers >>= 4, dim++) {
            REQUIRE(dim < v->plan->dims.count && !(powers & 8), "names a dim that the plan lacks");
            product *= pow((double)max64(v->plan->dims.items[dim].bound, 1), (double)(powers & 7));
        }
        magnitude += product;
    }
    REQUIRE_WITHIN(magnitude <= (double)MAX_PLAN_BYTES, "2^56 for the terms of a size");
    return true;
}

static bool check_dim(Verifier *v, const PlanDim *dim) {
    bool is_given = dim - v->plan->dims.items < plan_given_dims(v->plan);
    REQUIRE(is_below(dim->bound, (is_given ? INT32_MAX : MAX_PLAN_BYTES) + 1), "has a bound out of range");
    REQUIRE(is_given || (v->tp > 1 && dim->kind >= DIM_RANK && dim->kind <= DIM_SHARE), "is of no kind that fits");
    if (!has_text(v, dim->name) || !has_extents(v, LIST(dim->tokens)))
        return false;
    REQUIRE(dim->kind < DIM_PIECE ||
                (needs_only_given_dims(v, dim->tokens) && is_below(dim->chunks - (int64_t)1, MOST_OVERLAP_CHUNKS) &&
                 is_below(dim->unit - (int64_t)1, LARGEST_PADDING)),
            "has no valid rule");
    REQUIRE(dim->kind != DIM_SHARE || (dim > v->plan->dims.items && dim[-1].kind == DIM_PIECE), "follows no piece");
    return true;
}

static bool check_variant(Verifier *v, const PlanVariant *variant) {
    for (Space space = 0; space < SPACE_COUNT; space++) {
        int64_t bytes = variant->bytes[space], first = variant->first_amax[space];
        REQUIRE(is_below(bytes, 2 * MAX_PLAN_BYTES) && is_below(first, bytes + 1) &&
                    is_below(variant->cleared[space], bytes - first + 1),
                "has a size of memory out of range");
        v->space_bytes[space] = max64(v->space_bytes[space], bytes);
    }
    for (Stage stage = 0; stage < STAGE_COUNT; stage++) {
        int64_t first = variant->stage_start[stage], count = variant->stage_start[stage + 1] - first;
        REQUIRE(HAS_RANGE(kernels, first, count), "names a kernel that the plan lacks");
        for (int64_t i = first; i < first + count; i++)
            REQUIRE(v->plan->kernels.items[i].stage == (int32_t)stage, "has a kernel in the wrong stage");
    }
    return has_extents(v, LIST(variant->guard.few_rows));
}

static bool can_vary(const PlanTensor *tensor) {
    return tensor->role != ROLE_PARAM && tensor->role <= ROLE_INPUT_GRAD;
}

static bool check_segments(const Verifier *v, const PlanTensor *tensor, Tensor type) {
    REQUIRE(HAS_RANGE(arguments, tensor->first_segment, tensor->segment_count), "names a segment that the plan lacks");
    if (!tensor->segment_count)
        return true;
    REQUIRE(is_below(tensor->split_axis, tensor->rank) && !can_vary(tensor), "cannot be split");
    int64_t total = 0;
    for (int i = 0; i < tensor->segment_count; i++) {
        int32_t segment = v->plan->arguments.items[tensor->first_segment + i];
        REQUIRE(segment >= 0 && segment % v->tp == 0, "has a segment that the ranks cannot share");
        total += segment;
    }
    type.shape[tensor->split_axis] *= v->tp;
    REQUIRE(total == type.shape[tensor->split_axis] && tensor_count(&type) != NONE, "is not the sum of its segments");
    return true;
}

static bool check_tensor(Verifier *v, const PlanTensor *tensor) {
    REQUIRE(is_below(tensor->role, ROLE_COUNT) && is_below(tensor->dtype, DTYPE_E8M0 + 1) &&
                is_below(tensor->fill, FILL_COUNT) && is_below(tensor->index_use, INDEX_COUNTS_TO_LIMIT + 1) &&
                is_below(tensor->rank, MAX_RANK + 1),
            "has no valid role, type or rank");
    if (!has_text(v, tensor->name) || !has_extents(v, tensor->shape, tensor->rank) ||
        !has_extents(v, LIST(tensor->index_limit)))
        return false;

    for (int axis = 0; axis < tensor->rank; axis++)
        REQUIRE(can_vary(tensor) ? needs_only_given_dims(v, tensor->shape[axis])
                                 : poly_is_constant(&v->plan->extents.items[tensor->shape[axis]]),
                "has a size that must not vary");
    Tensor type = plan_tensor_at(v->plan, tensor, NULL);
    REQUIRE(tensor_count(&type) != NONE, "has a size out of range");
    v->tensor_bytes += tensor_bytes(&type);
    REQUIRE_WITHIN(v->tensor_bytes <= MAX_PLAN_BYTES, "2^56 bytes for all buffers");
    REQUIRE(tensor->role != ROLE_HEALTH || tensor->dtype == DTYPE_F32, "holds no counters");
    REQUIRE(!tensor->transient || (tensor->role == ROLE_PARAM && !plan_trains_tensor(v->plan, tensor)),
            "cannot be transient");
    REQUIRE(tensor->role != ROLE_STATE ||
                (tensor->dtype == DTYPE_F32 && is_below(tensor->rank - 1, 2) && tensor_count(&type)),
            "is no amax history");
    REQUIRE(!plan_is_alarm(v->plan, tensor) || tensor_bytes(&type) == sizeof(int32_t), "must be one word");
    return check_segments(v, tensor, type);
}

/* Rising names are also distinct. */
static bool check_name_order(Verifier *v, const int32_t *entry) {
    const Plan *plan = v->plan;
    REQUIRE(HAS(tensors, *entry), "names a tensor that the plan lacks");
    REQUIRE(entry == plan->tensors_by_name.items || strcmp(plan_text(plan, plan->tensors.items[entry[-1]].name),
                                                           plan_text(plan, plan->tensors.items[*entry].name)) < 0,
            "is out of order");
    return true;
}

/* The words of a tensor that the instance itself reads or writes; NONE if the plan has no such tensor. */
static int64_t own_words(const Plan *plan, const char *name) {
    int index = plan_find_own_tensor(plan, name);
    if (index == NONE)
        return NONE;
    Tensor type = plan_tensor_at(plan, &plan->tensors.items[index], NULL);
    return tensor_bytes(&type) / (int64_t)sizeof(int32_t);
}

static bool check_own_tensors(const Verifier *v) {
    const Plan *plan = v->plan;
    int64_t key = own_words(plan, DROPOUT_KEY_NAME);
    REQUIRE(key == NONE || (key == 1 && own_words(plan, DROPOUT_ACTIVE_NAME) == 1), "lacks the tensors of dropout");
    REQUIRE(!plan_optimizes(plan) || (plan_trains(plan) && own_words(plan, SETTINGS_NAME) == SETTING_COLUMNS &&
                                      own_words(plan, PROGRESS_NAME) == PROGRESS_COLUMNS),
            "lacks the tensors of its optimizer");
    return true;
}

static bool check_buffer(Verifier *v, const PlanBuffer *buffer) {
    REQUIRE(is_below(buffer->space, SPACE_COUNT) && is_plans_type(buffer->dtype) &&
                is_below(buffer->padded, LARGEST_PADDING) && buffer->bytes >= 0,
            "has no valid space, type or size");
    REQUIRE_WITHIN(buffer->bytes <= MAX_PLAN_BYTES - v->buffer_bytes, "2^56 bytes for all buffers");
    v->buffer_bytes += buffer->bytes;
    if (buffer->space == SPACE_TENSOR)
        REQUIRE(HAS(tensors, buffer->offset) && v->plan->tensors.items[buffer->offset].dtype == buffer->dtype,
                "names no tensor of its type");
    else
        REQUIRE(is_below(buffer->offset, v->space_bytes[buffer->space] - buffer->bytes + 1) &&
                    buffer->offset % sizeof(float) == 0,
                "lies outside its memory, or is not aligned");
    return true;
}

static bool check_register(Verifier *v, const TileRegister *reg) {
    REQUIRE(is_below(reg->offset, MAX_REACH) && is_below(reg->stride, MAX_REACH), "lies outside the scratch");
    return has_extents(v, LIST(reg->width));
}

static bool check_instr(Verifier *v, const TileInstr *instr) {
    REQUIRE(instr->op >= 0, "is of no known kind");
    for (int i = 0; i <= TILE_OPERANDS; i++) {
        int32_t reg = i < TILE_OPERANDS ? instr->operands[i] : instr->result;
        REQUIRE(MAY_HAVE(registers, reg), "names a register that the plan lacks");
    }
    REQUIRE(is_below(instr->staging, MAX_REACH), "lies outside the scratch");
    return may_have_buffers(v, LIST(instr->buffer, instr->helper, instr->cast.scales)) &&
           has_extents(v, LIST(instr->pitch, instr->start, instr->count, instr->inner));
}

static bool check_grouping(const Verifier *v, Grouping groups) {
    REQUIRE(is_below(groups.count, MAX_GROUPS + 1), "has a count of groups out of range");
    return may_have_buffers(v, &groups.offsets, 1);
}

static bool check_program(Verifier *v, const TileProgram *program) {
    REQUIRE(HAS_RANGE(instrs, program->first, program->count) &&
                is_below(program->shared_count, program->count + (int64_t)1),
            "names an instruction that the plan lacks");
    REQUIRE(program->scratch_floats >= 0 && is_below(program->tile_rows - (int64_t)1, TRANSPOSE_ROWS) &&
                is_block_side(program->block_rows),
            "has tiles of no valid size");
    REQUIRE_WITHIN(program->scratch_floats < MAX_REACH, "2^48 floats of scratch");
    REQUIRE(MAY_HAVE(extents, program->window), "names a size that the plan lacks");
    return has_extents(v, LIST(program->rows)) && check_grouping(v, program->groups);
}

static bool check_module(Verifier *v, const PlanModule *module) {
    REQUIRE(HAS(code, module->image) && HAS(code, module->source) && !v->plan->code.items[v->plan->code.count - 1],
            "lies outside the plan's code");
    return has_text(v, module->name);
}

static bool check_grid(Verifier *v, const PlanGrid *grid) {
    REQUIRE(grid->band_rows > 0 && grid->band_blocks >= 0, "has bands of no valid size");
    return has_extents(v, LIST(grid->rows, grid->extra_bands));
}

static bool check_library_gemm(const Verifier *v, const PlanGemm *gemm) {
    REQUIRE(!v->is_cpu && is_below(gemm->multiple, LARGEST_PADDING) && (gemm->multiple || !gemm->padded) &&
                (gemm->a_scale == NONE || gemm->b_scale != NONE) && gemm->a_blocking.layout != SCALES_BY_ROW &&
                gemm->b_blocking.layout != SCALES_BY_ROW,
            "is no GEMM that a library can run");
    const int32_t typed[] = {gemm->a, gemm->b, gemm->result, gemm->bias == NONE ? gemm->a : gemm->bias};
    for (int i = 0; i < COUNT_OF(typed); i++)
        REQUIRE(typed[i] != NONE && v->plan->buffers.items[typed[i]].dtype <= DTYPE_E5M2,
                "lacks an operand of a type that a library takes");
    return true;
}

static bool check_gemm(const Verifier *v, const PlanGemm *gemm) {
    REQUIRE(is_plans_type(gemm->a_type) && is_plans_type(gemm->b_type) && is_below(gemm->a_layout, LAYOUT_PANELS) &&
                is_below(gemm->b_layout, LAYOUT_COUNT) && is_below(gemm->role, GEMM_ROLE_COUNT) &&
                is_below(gemm->a_blocking.layout, SCALES_BY_ROW + 1) &&
                is_below(gemm->b_blocking.layout, SCALES_BY_ROW + 1),
            "has no valid types, layouts or role");
    REQUIRE(v->is_cpu ? HAS(programs, gemm->epilogue) : gemm->epilogue == NONE, "names a program that the plan lacks");
    return has_text(v, gemm->linear) && has_extents(v, LIST(gemm->m, gemm->n, gemm->k)) &&
           check_grouping(v, gemm->groups) &&
           may_have_buffers(
               v, LIST(gemm->a, gemm->b, gemm->progress, gemm->a_scale, gemm->b_scale, gemm->result, gemm->bias)) &&
           (gemm->result == NONE || check_library_gemm(v, gemm));
}

static bool check_attention(const Verifier *v, const PlanAttention *a) {
    REQUIRE(a->heads > 0 && a->kv_heads > 0 && a->heads % a->kv_heads == 0 && a->head_size > 0 &&
                (int64_t)a->heads * a->head_size <= MAX_ELEMENTS && a->window >= 0 && a->page_size >= 0,
            "has no valid heads, window or pages");
    return has_buffers(v, a->buffers, SLOT_V + 1) && may_have_buffers(v, a->buffers, SLOT_COUNT) &&
           has_extents(v, LIST(a->rows, a->length, a->offset_count, a->table_width));
}

static bool check_collective(const Verifier *v, const PlanCollective *c) {
    const Plan *plan = v->plan;
    REQUIRE(v->tp * v->dp > 1 && is_below(c->kind, COLLECTIVE_MAX + 1) && is_below(c->team, TEAM_COUNT) && c->step > 0,
            "is no collective that its ranks can make");
    REQUIRE(HAS_RANGE(arguments, c->first_gradient, c->gradient_count), "names an argument that the plan lacks");
    const int32_t *gradients = plan->arguments.items + c->first_gradient;
    if (!has_extents(v, LIST(c->rows, c->width)) || !has_buffers(v, gradients, c->gradient_count) ||
        !(c->gradient_count ? may_have_buffers : has_buffers)(v, LIST(c->from, c->to)))
        return false;
    double bytes =
        fabs((double)plan_extent_bound(plan, c->rows) * (double)plan_extent_bound(plan, c->width)) * sizeof(float);
    for (int i = 0; i < c->gradient_count; i++)
        bytes += (double)plan->buffers.items[gradients[i]].bytes;
    REQUIRE_WITHIN(bytes * plan_team_size(plan, c->team) <= 0x1p61, "2^61 bytes for a collective");
    return true;
}

static bool check_launch(const Verifier *v, const PlanKernel *kernel) {
    const PlanLaunch *launch = &kernel->launch;
    bool is_generated = !v->is_cpu && kernel->kind != KERNEL_COLLECTIVE && !kernel_is_librarys(kernel);
    REQUIRE(is_generated ? HAS(modules, launch->module) : launch->module == NONE, "names a module that the plan lacks");
    REQUIRE(HAS_RANGE(arguments, launch->first_argument, launch->argument_count) &&
                launch->argument_count <= MAX_KERNEL_BUFFERS,
            "names an argument that the plan lacks");
    REQUIRE(HAS_RANGE(grids, launch->first_grid, launch->grid_count), "names a grid that the plan lacks");
    return may_have_buffers(v, v->plan->arguments.items + launch->first_argument, launch->argument_count);
}

static bool check_schedule(const Verifier *v, const PlanKernel *kernel) {
    const Plan *plan = v->plan;
    REQUIRE(is_below(kernel->stage, STAGE_COUNT) && is_below(kernel->stream, MAX_STREAMS),
            "has no valid stage or stream");
    for (int s = 0; s < MAX_STREAMS; s++) {
        int32_t awaited = kernel->waits[s];
        REQUIRE(awaited == NONE ||
                    (is_below(awaited, kernel - plan->kernels.items) &&
                     (!v->is_cpu || s != COURIER_STREAM || plan->kernels.items[awaited].kind == KERNEL_COLLECTIVE)),
                "waits for a kernel that never comes");
    }
    REQUIRE(HAS_RANGE(arguments, kernel->first_transient, kernel->transient_count),
            "names an argument that the plan lacks");
    for (int i = 0; i < kernel->transient_count; i++)
        REQUIRE(HAS(tensors, plan->arguments.items[kernel->first_transient + i]), "names a tensor that the plan lacks");
    const PlanChunk *chunk = &kernel->chunk;
    REQUIRE(is_below(chunk->count, MOST_OVERLAP_CHUNKS + 1) && is_below(chunk->index, max64(chunk->count, 1)),
            "has no valid chunk");
    return has_extents(v, LIST(chunk->rows, chunk->tokens, chunk->round));
}

static bool check_kernel(Verifier *v, const PlanKernel *k) {
    REQUIRE(MAY_HAVE(programs, k->rows) && MAY_HAVE(programs, k->finish) &&
                (k->rows != NONE || k->kind != KERNEL_ROWS || !v->is_cpu),
            "names a program that the plan lacks");
    if (!has_text(v, k->ops) || !has_text(v, k->layer) || !check_schedule(v, k) || !check_launch(v, k))
        return false;
    switch (k->kind) {
    case KERNEL_ROWS: return true;
    case KERNEL_GEMM: return check_gemm(v, &k->gemm);
    case KERNEL_ATTENTION:
    case KERNEL_ATTENTION_GRAD: return check_attention(v, &k->attention);
    case KERNEL_COLLECTIVE: return check_collective(v, &k->collective);
    case KERNEL_SCATTER:
    case KERNEL_STORE_ROWS:
        return has_buffers(v, LIST(k->scatter.ids, k->scatter.rows, k->scatter.table)) &&
               has_extents(v, LIST(k->scatter.count, k->scatter.entries, k->scatter.width));
    case KERNEL_SORT:
        REQUIRE(is_below(k->sort.groups, MAX_GROUPS + 1), "has a count of groups out of range");
        return may_have_buffers(v, LIST(k->sort.ids, k->sort.places, k->sort.sources, k->sort.counts)) &&
               has_extents(v, LIST(k->sort.count));
    case KERNEL_CACHE_SLOTS:
        REQUIRE(k->slots.page_size > 0 && k->slots.window >= 0, "has no valid window or pages");
        return has_buffers(v, LIST(k->slots.positions, k->slots.pages, k->slots.offsets, k->slots.slots)) &&
               has_extents(v, LIST(k->slots.rows, k->slots.offset_count, k->slots.table_width));
    default: REQUIRE(false, "is of no known kind");
    }
}

static bool check_remark(Verifier *v, const PlanRemark *remark) {
    return has_text(v, remark->pass) && has_text(v, remark->text);
}

static bool check_tables(Verifier *v) {
#define CHECK_EACH(table, name, check)               \
    for (int i = 0; i < v->plan->table.count; i++) { \
        *v->flaw = (Flaw){name, i};                  \
        if (!check(v, &v->plan->table.items[i]))     \
            return false;                            \
    }
    *v->flaw = (Flaw){"it", NONE};
    if (!check_heading(v))
        return false;
    CHECK_EACH(extents, "size", check_extent)
    CHECK_EACH(dims, "dim", check_dim)
    CHECK_EACH(variants, "variant", check_variant)
    CHECK_EACH(tensors, "tensor", check_tensor)
    CHECK_EACH(tensors_by_name, "sorted name", check_name_order)
    CHECK_EACH(buffers, "buffer", check_buffer)
    CHECK_EACH(registers, "register", check_register)
    CHECK_EACH(instrs, "instruction", check_instr)
    CHECK_EACH(programs, "program", check_program)
    CHECK_EACH(modules, "module", check_module)
    CHECK_EACH(grids, "grid", check_grid)
    CHECK_EACH(kernels, "kernel", check_kernel)
    CHECK_EACH(remarks, "remark", check_remark)
    *v->flaw = (Flaw){"it", NONE};
    return check_own_tensors(v);
}

Status plan_verify(const Plan *plan, Flaw *flaw, Diag *diag) {
    Verifier v = {plan, flaw};
    return check_tables(&v) && v.is_cpu ? reach_check_at_bounds(plan, flaw, diag) : OK;
}
