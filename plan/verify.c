#include "plan/verify.h"

#include <math.h>
#include <string.h>

#include "base/training.h"
#include "plan/bounds.h"
#include "plan/plan_tensor.h"
#include "plan/verifier.h"

static bool needs_only_given_dims(const Verifier *v, Extent extent) {
    return !(poly_dims(&v->plan->extents.items[extent]) >> plan_given_dims(v->plan));
}

static bool check_heading(Verifier *v) {
    const Plan *plan = v->plan;
    REQUIRE(plan->strings.count && !plan->strings.items[plan->strings.count - 1], "has a text with no end");
    REQUIRE(plan->mesh.count == 1 && mesh_is_valid(plan_mesh(plan)), "has no mesh, or too many ranks");
    REQUIRE(plan->tensors_by_name.count == plan->tensors.count, "lacks the order of its names");
    REQUIRE(plan->dims.count <= MAX_DIMS, "has too many dims");
    REQUIRE(is_below(plan->variants.count - 1, MAX_VARIANTS) && plan_find_variant(plan, GUARD_NONE),
            "lacks the usual variant, or has too many");
    const Polynomial first[] = {poly_constant(0), poly_constant(1)};
    REQUIRE(plan->extents.count >= COUNT_OF(first) && !memcmp(plan->extents.items, first, sizeof first),
            "lacks the sizes 0 and 1");
    v->is_cpu = !plan_architecture(plan);
    return true;
}

/* With its terms so bounded, no value of a size overflows, nor does the difference of two. */
static bool check_extent(Verifier *v, const Polynomial *p) {
    enum { BITS_A_POWER = 4, HIGHEST_POWER = 7 }; /* of a Term */
    double magnitude = 0;
    for (const Term *term = p->terms; term < p->terms + MAX_TERMS; term++) {
        bool follows = term == p->terms || (term[-1].coefficient && term[-1].powers > term->powers);
        REQUIRE(term->coefficient ? follows : !term->powers, "has its terms out of order");
        double product = fabs((double)term->coefficient);
        int dim = 0;
        for (uint64_t powers = term->powers; powers; powers >>= BITS_A_POWER, dim++) {
            int power = (int)(powers % (1 << BITS_A_POWER));
            REQUIRE(dim < v->plan->dims.count && power <= HIGHEST_POWER, "names a dim that the plan lacks");
            product *= pow((double)max64(v->plan->dims.items[dim].bound, 1), power);
        }
        magnitude += product;
    }
    REQUIRE_WITHIN(magnitude <= (double)MAX_PLAN_BYTES, "2^56 for the terms of a size");
    return true;
}

static bool check_loss_dim(Verifier *v, const PlanDim *dim) {
    REQUIRE(!dim->over && dim->bound >= 1 && is_below(dim->first_row, MAX_PLAN_BYTES), "has no valid rule");
    return has_text(v, dim->labels) && has_extents(v, LIST(dim->tokens));
}

static bool check_dim(Verifier *v, const PlanDim *dim) {
    bool is_given = dim - v->plan->dims.items < plan_given_dims(v->plan);
    REQUIRE(is_below(dim->bound, (is_given ? INT32_MAX : MAX_PLAN_BYTES) + 1), "has a bound out of range");
    if (dim->kind == DIM_LOSS_CHUNK || dim->kind == DIM_APART)
        return has_text(v, dim->name) && check_loss_dim(v, dim);
    REQUIRE(is_given || (is_group(v, dim->over) && dim->kind >= DIM_RANK && dim->kind <= DIM_SHARD),
            "is of no kind that fits");
    if (!has_text(v, dim->name) || !has_extents(v, LIST(dim->tokens)))
        return false;
    REQUIRE(dim->kind < DIM_CHUNK_SHARD ||
                (needs_only_given_dims(v, dim->tokens) && is_below(dim->chunks - (int64_t)1, MOST_OVERLAP_CHUNKS) &&
                 is_below(dim->unit - (int64_t)1, LARGEST_PADDING)),
            "has no valid rule");
    REQUIRE(dim->kind != DIM_SHARD || (dim > v->plan->dims.items && dim[-1].kind == DIM_CHUNK_SHARD),
            "follows no shard of a chunk");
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
    REQUIRE(is_below(variant->before_backward, variant->cleared[SPACE_SAVED] + 1), "has a size of memory out of range");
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

static bool check_slices(const Verifier *v, const PlanTensor *tensor, int64_t count) {
    if (!tensor->sliced)
        return true;
    REQUIRE(is_group(v, tensor->sliced) && !(tensor->sliced & tensor->sharded) && !can_vary(tensor) && count &&
                dtype_is_wide(tensor->dtype) && is_below(tensor->unsliced_rank, MAX_RANK + 1),
            "cannot be sliced");
    if (!has_extents(v, tensor->unsliced_shape, tensor->unsliced_rank))
        return false;
    Tensor shard = plan_unsliced_type(v->plan, tensor);
    REQUIRE(is_below(tensor_count(&shard) - 1, count * plan_ranks(v->plan, tensor->sliced)),
            "is more than its slices hold");
    return true;
}

static bool check_segments(const Verifier *v, const PlanTensor *tensor, Tensor type) {
    REQUIRE(HAS_RANGE(arguments, tensor->first_segment, tensor->segment_count), "names a segment that the plan lacks");
    REQUIRE(tensor->segment_count ? is_group(v, tensor->sharded) : !tensor->sharded, "is sharded over no ranks");
    if (!tensor->segment_count)
        return true;
    int ranks = plan_ranks(v->plan, tensor->sharded);
    REQUIRE(is_below(tensor->split_axis, type.rank) && !can_vary(tensor), "cannot be split");
    int64_t total = 0;
    for (int i = 0; i < tensor->segment_count; i++) {
        int32_t segment = v->plan->arguments.items[tensor->first_segment + i];
        REQUIRE(segment >= 0 && segment % ranks == 0, "has a segment that cannot be sharded");
        total += segment;
    }
    type.shape[tensor->split_axis] *= ranks;
    REQUIRE(total == type.shape[tensor->split_axis] && tensor_count(&type) != NONE, "is not the sum of its segments");
    return true;
}

/* Each part is held against the one before it, and vouches for the one after. */
static bool check_stack(Verifier *v, const PlanTensor *tensor) {
    const Plan *plan = v->plan;
    if (!tensor->stack_count && !tensor->stack_index)
        return true;
    int64_t first = tensor - plan->tensors.items - (int64_t)tensor->stack_index;
    REQUIRE(tensor->role == ROLE_PARAM && (!plan_trains(plan) || tensor->frozen) && !plan->options.functional &&
                first >= 0 && is_below(tensor->stack_index, tensor->stack_count) &&
                first + tensor->stack_count <= plan->tensors.count,
            "cannot be in a stack");
    REQUIRE(tensor->stack_index + 1 == tensor->stack_count || tensor[1].stack_index == tensor->stack_index + 1,
            "ends its stack early");
    const PlanTensor *before = tensor->stack_index ? tensor - 1 : NULL;
    REQUIRE(!before || (before->stack_index + 1 == tensor->stack_index && before->stack_count == tensor->stack_count &&
                        before->dtype == tensor->dtype && before->transient == tensor->transient &&
                        before->has_peers == tensor->has_peers && before->holder == tensor->holder &&
                        before->rank == tensor->rank && !memcmp(before->shape, tensor->shape, sizeof tensor->shape)),
            "is unlike the rest of its stack");
    return true;
}

/* Each vouches for the next. */
static bool check_peers(const Verifier *v, const PlanTensor *tensor) {
    const Plan *plan = v->plan;
    int ranks = plan_ranks(plan, AXES_EP);
    REQUIRE(is_below(tensor->holder, tensor->has_peers ? ranks : 1), "has no valid holder");
    if (!tensor->has_peers)
        return true;
    REQUIRE((tensor->role == ROLE_PARAM || tensor->role == ROLE_PARAM_GRAD || tensor->role == ROLE_OPTIMIZER_STATE) &&
                strcmp(plan_text(plan, tensor->name), PROGRESS_NAME) != 0,
            "cannot have peers");
    if (tensor->holder + 1 == ranks)
        return true;
    REQUIRE(HAS(tensors, tensor->next_peer), "names a tensor that the plan lacks");
    PlanTensor alike = *tensor;
    const PlanTensor *next = &plan->tensors.items[tensor->next_peer];
    alike.name = next->name;
    alike.next_peer = next->next_peer;
    alike.holder++;
    REQUIRE(!memcmp(&alike, next, sizeof alike),
            "is unlike its peer"); /* NOLINT(bugprone-suspicious-memory-comparison): no padding */
    return true;
}

static bool check_tensor(Verifier *v, const PlanTensor *tensor) {
    bool holds_fp4 = tensor->role == ROLE_PARAM && tensor->dtype == DTYPE_U8;
    REQUIRE(is_below(tensor->role, ROLE_COUNT) && (dtype_has_kernels(tensor->dtype) || holds_fp4) &&
                dtype_is_public(tensor->dtype) && is_below(tensor->fill, FILL_COUNT) &&
                is_below(tensor->index_use, INDEX_COUNTS_TO_LIMIT + 1) && is_below(tensor->rank, MAX_RANK + 1),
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
    return check_stack(v, tensor) && check_peers(v, tensor) && check_slices(v, tensor, tensor_count(&type)) &&
           check_segments(v, tensor, plan_unsliced_type(v->plan, tensor));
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
    REQUIRE(is_below(buffer->space, SPACE_COUNT) && dtype_fits_plans(buffer->dtype) &&
                is_below(buffer->padded, LARGEST_PADDING) && buffer->bytes >= 0,
            "has no valid space, type or size");
    REQUIRE_WITHIN(buffer->bytes <= MAX_PLAN_BYTES - v->buffer_bytes, "2^56 bytes for all buffers");
    v->buffer_bytes += buffer->bytes;
    if (buffer->space == SPACE_TENSOR)
        REQUIRE(HAS(tensors, buffer->offset) && !v->plan->tensors.items[buffer->offset].stack_index &&
                    !v->plan->tensors.items[buffer->offset].holder &&
                    v->plan->tensors.items[buffer->offset].dtype ==
                        (dtype_is_fp4(buffer->dtype) ? DTYPE_U8 : buffer->dtype),
                "names no tensor of its type");
    else
        REQUIRE(is_below(buffer->offset, v->space_bytes[buffer->space] - buffer->bytes + 1) &&
                    buffer->offset % sizeof(float) == 0,
                "lies outside its memory, or is not aligned");
    return true;
}

static bool check_register(Verifier *v, const TileRegister *reg) {
    REQUIRE(is_below(reg->offset, MAX_INDEX) && is_below(reg->stride, MAX_INDEX), "lies outside the scratch");
    return has_extents(v, LIST(reg->width));
}

static bool check_instr(Verifier *v, const TileInstr *instr) {
    REQUIRE(is_below(instr->op, TILE_OP_COUNT), "is of no known kind");
    for (int i = 0; i < TILE_OPERANDS; i++)
        REQUIRE(MAY_HAVE(registers, instr->operands[i]), "names a register that the plan lacks");
    REQUIRE(MAY_HAVE(registers, instr->result), "names a register that the plan lacks");
    REQUIRE(is_below(instr->staging, MAX_INDEX), "lies outside the scratch");
    REQUIRE(HAS_RANGE(arguments, instr->first_size, instr->size_count) &&
                instr->size_count <= MOST_STRIDED_AXES * SIZES_OF_AXIS,
            "names a size that the plan lacks");
    return may_have_buffers(v, LIST(instr->buffer, instr->helper, instr->cast.scales)) &&
           has_extents(v, v->plan->arguments.items + instr->first_size, instr->size_count) &&
           has_extents(v, LIST(instr->pitch, instr->start, instr->count, instr->inner));
}

static bool check_program(Verifier *v, const TileProgram *program) {
    REQUIRE(HAS_RANGE(instrs, program->first, program->count) &&
                is_below(program->shared_count, program->count + (int64_t)1),
            "names an instruction that the plan lacks");
    REQUIRE(program->scratch_floats >= 0 && is_below(program->tile_rows - (int64_t)1, TRANSPOSE_ROWS) &&
                is_block_side(program->block_rows),
            "has tiles of no valid size");
    REQUIRE_WITHIN(program->scratch_floats < MAX_INDEX, "2^48 floats of scratch");
    REQUIRE(MAY_HAVE(extents, program->window), "names a size that the plan lacks");
    return has_extents(v, LIST(program->rows)) && check_grouping(v, program->groups);
}

static bool check_module(Verifier *v, const PlanModule *module) {
    REQUIRE(HAS(code, module->image) && !v->plan->code.items[v->plan->code.count - 1], "lies outside the plan's code");
    REQUIRE(module->waits == 0 || module->waits == 1, "waits in an unknown way");
    REQUIRE(module->samples == 0 || module->samples == 1, "samples in an unknown way");
    return has_text(v, module->name);
}

static bool check_grid(Verifier *v, const PlanGrid *grid) {
    REQUIRE(grid->band_rows > 0 && grid->band_blocks >= 0 && grid->most_band_blocks >= 0, "has bands of no valid size");
    return has_extents(v, LIST(grid->rows, grid->extra_bands));
}

static bool check_remark(Verifier *v, const PlanRemark *remark) {
    return has_text(v, remark->pass) && has_text(v, remark->text);
}

/* Each table refers only to those before it. */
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
    CHECK_EACH(kernels, "kernel", verify_kernel)
    CHECK_EACH(remarks, "remark", check_remark)
    *v->flaw = (Flaw){"it", NONE};
    return check_own_tensors(v);
}

Status plan_verify(const Plan *plan, Flaw *flaw, Diag *diag) {
    Verifier v = {plan, flaw};
    bool is_sound = check_tables(&v);
    return is_sound && v.is_cpu ? bounds_check_at_bounds(plan, flaw, diag) : OK;
}
