#include "runtime/tensors/fill.h"

#include <math.h>
#include <string.h>

#include "base/lora.h"
#include "base/random.h"
#include "runtime/simd/kernel_sets.h"
#include "runtime/tensors/fp8_layout.h"
#include "runtime/tensors/pretrained.h"

void fill_constant(const Tensor *tensor, double value) {
    uint32_t element = 0;
    dtype_store(tensor->dtype, &element, 0, value);
    int64_t size = dtype_size(tensor->dtype), count = element ? tensor_count(tensor) : 0;
    for (int64_t i = 0; i < count; i++)
        memcpy((char *)tensor->data + i * size, &element, (size_t)size);
}

/* Marsaglia's polar method */
static void draw_normal_pair(uint64_t *state, float deviation, float *pair) {
    float x, y, radius;
    do {
        uint64_t bits = next_random(state);
        x = (float)(int32_t)(uint32_t)bits * 0x1p-31F;
        y = (float)(int32_t)(uint32_t)(bits >> 32) * 0x1p-31F;
        radius = x * x + y * y;
    } while (radius >= 1 || radius == 0);
    float factor = deviation * sqrtf(-2 * logf(radius) / radius);
    pair[0] = x * factor;
    pair[1] = y * factor;
}

static void fill_normal(const Tensor *tensor, double deviation, uint64_t *state) {
    const SimdKernels *simd = best_simd();
    float chunk[256], one = 1;
    for (int64_t at = 0, total = tensor_count(tensor); at < total; at += COUNT_OF(chunk)) {
        int64_t count = min64(COUNT_OF(chunk), total - at);
        for (int64_t i = 0; i < count; i += 2)
            draw_normal_pair(state, (float)deviation, chunk + i);
        char *to = (char *)tensor->data + at * dtype_size(tensor->dtype);
        if (dtype_is_fp8(tensor->dtype))
            simd->quantize(to, chunk, &one, MAX_ELEMENTS, tensor->dtype, count);
        else
            simd->encode(to, chunk, tensor->dtype, count);
    }
}

static void fill_uniform(const Tensor *tensor, double bound, uint64_t *state) {
    for (int64_t i = 0, count = tensor_count(tensor); i < count; i++)
        dtype_store(tensor->dtype, tensor->data, i, bound * ((double)(next_random(state) >> 11) * 0x1p-52 - 1));
}

static void fill_bytes(const Tensor *tensor, uint64_t *state) {
    for (int64_t at = 0, total = tensor_bytes(tensor); at < total; at += (int64_t)sizeof *state)
        memcpy((char *)tensor->data + at, &(uint64_t){next_random(state)}, (size_t)min64(sizeof *state, total - at));
}

static void fill_indices(const Tensor *tensor, IndexUse use, int64_t limit, uint64_t *state) {
    int32_t *values = tensor->data;
    for (int64_t i = 0, count = tensor_count(tensor); i < count; i++)
        if (use == INDEX_BELOW_LIMIT)
            values[i] = (int32_t)(next_random(state) % (uint64_t)max64(limit, 1));
        else if (use == INDEX_OFFSETS_TO_LIMIT)
            values[i] = (int32_t)(limit * i / max64(count - 1, 1));
        else if (use == INDEX_COUNTS_TO_LIMIT)
            values[i] = (int32_t)(limit * (i + 1) / count - limit * i / count);
        else
            values[i] = (int32_t)(i % (tensor->rank ? tensor->shape[tensor->rank - 1] : 1));
}

/* A made-up scale would hide that a checkpoint has lost the real one. */
static bool scales_given_weight(const Tensors *tensors, size_t given_count, const char *name) {
    const NamedTensor *owner = checkpoint_owner(tensors, name);
    return owner && owner < tensors->items + given_count && checkpoint_holds_codes(tensors, owner);
}

static Status add_filled(Tensors *tensors, const Plan *plan, const PlanTensor *wanted, uint64_t seed, Diag *diag) {
    const char *name = plan_text(plan, wanted->name);
    uint64_t state = seed;
    for (const char *letter = name; *letter; letter++)
        state = next_random(&state) ^ (unsigned char)*letter;
    Tensor tensor = plan_whole_type(plan, wanted);
    TRY(tensors_allocate(tensors, name, &tensor, diag));
    if (wanted->dtype == DTYPE_U8) /* of FP4, all of whose codes are finite */
        fill_bytes(&tensor, &state);
    else if (wanted->fill == FILL_CONSTANT)
        fill_constant(&tensor, wanted->fill_value);
    else if (wanted->fill == FILL_UNIFORM)
        fill_uniform(&tensor, wanted->fill_value, &state);
    else if (wanted->dtype == DTYPE_E8M0)
        fill_constant(&tensor, 1);
    else if (wanted->dtype == DTYPE_I32)
        fill_indices(&tensor, wanted->index_use,
                     min64(max64(plan_extent_bound(plan, wanted->index_limit), 0), INT32_MAX), &state);
    else
        fill_normal(&tensor, wanted->fill == FILL_NORMAL ? wanted->fill_value : 1, &state);
    return OK;
}

Status tensors_fill(Tensors *tensors, const Plan *plan, TensorRole role, uint64_t seed, Diag *diag) {
    if (role != ROLE_PARAM && role != ROLE_INPUT && role != ROLE_RESULT_GRAD)
        return FAIL(diag, ERR_ARGUMENT, "only params, inputs and the gradients of results can be filled");
    if (role == ROLE_PARAM) {
        TRY(pretrained_check_whole(plan, tensors, diag));
        TRY(pretrained_check_strays(plan, tensors, diag));
    }
    size_t given_count = tensors->count;
    for (const PlanTensor *wanted = plan->tensors.items; wanted < plan->tensors.items + plan->tensors.count; wanted++) {
        const char *name = plan_text(plan, wanted->name);
        if (wanted->role != (int32_t)role || tensors_find(tensors, name) ||
            (role == ROLE_PARAM && scales_given_weight(tensors, given_count, name)))
            continue;
        TRY(add_filled(tensors, plan, wanted, seed, diag));
    }
    return OK;
}

Status tensors_fill_adapter(Tensors *tensors, const Plan *plan, uint64_t seed, Diag *diag) {
    for (const PlanTensor *wanted = plan->tensors.items; wanted < plan->tensors.items + plan->tensors.count; wanted++) {
        const char *name = plan_text(plan, wanted->name);
        if (plan->options.lora_rank && wanted->role == ROLE_PARAM && is_lora_name(name) && !tensors_find(tensors, name))
            TRY(add_filled(tensors, plan, wanted, seed, diag));
    }
    return OK;
}
