/* FP8 state: an amax history for each tensor of each delayed linear, newest first, with zeros for "none yet". */
#include <math.h>
#include <string.h>

#include "runtime/fill.h"
#include "runtime/instance.h"

#define FOR_STATE(plan)                             \
    for (int i = 0; i < (plan)->tensors.count; i++) \
        if ((plan)->tensors.items[i].role == ROLE_STATE)

static const char *name_of(const Plan *plan, int index) {
    return plan_text(plan, plan->tensors.items[index].name);
}

bool instance_histories_filled(const Instance *instance) {
    FOR_STATE(instance->plan) {
        if (*(const float *)instance->bindings[i].own == 0)
            return false;
    }
    return true;
}

Status instance_read_state(const Instance *instance, Tensors *into, Diag *diag) {
    const Plan *plan = instance->plan;
    FOR_STATE(plan) {
        Tensor copy = plan_tensor_at(plan, &plan->tensors.items[i], NULL);
        TRY(tensors_allocate(into, name_of(plan, i), &copy, diag));
        memcpy(copy.data, instance->bindings[i].own, (size_t)tensor_bytes(&copy));
    }
    return OK;
}

static Status check_history(const char *name, const Tensor *history, Diag *diag) {
    if (history->rank != 1 || !dtype_is_float(history->dtype))
        return FAIL(diag, ERR_TENSOR, "the state '%s' must be a vector of floats, but it is %s", name,
                    tensor_type(history).text);
    for (int64_t i = 0; i < history->shape[0]; i++) {
        double amax = dtype_load(history->dtype, history->data, i);
        if (amax < 0 || !isfinite((float)amax))
            return FAIL(diag, ERR_TENSOR, "the state '%s' holds %g, and an amax is finite and not negative", name,
                        amax);
    }
    return OK;
}

/* Histories that the plan lacks, or the state, are normal after a spec is edited. No match at all is the wrong file. */
static Status check_state(const Plan *plan, const Tensors *from, Diag *diag) {
    const char *wanted = NULL;
    bool matches = false;
    FOR_STATE(plan) {
        const Tensor *history = tensors_find(from, name_of(plan, i));
        wanted = wanted ? wanted : name_of(plan, i);
        matches |= history != NULL;
        if (history)
            TRY(check_history(name_of(plan, i), history, diag));
    }
    if (wanted && from->count && !matches)
        return FAIL(diag, ERR_TENSOR,
                    "this is not the model's FP8 state: it has '%s', and none of the model's, such as '%s'",
                    from->items[0].name, wanted);
    return OK;
}

Status instance_write_state(Instance *instance, const Tensors *from, Diag *diag) {
    const Plan *plan = instance->plan;
    if (from)
        TRY(check_state(plan, from, diag));
    FOR_STATE(plan) {
        const Tensor *given = from ? tensors_find(from, name_of(plan, i)) : NULL;
        float *history = (float *)instance->bindings[i].own;
        for (int64_t age = 0, length = plan_extent_bound(plan, plan->tensors.items[i].shape[0]); age < length; age++)
            history[age] = given && age < given->shape[0] ? (float)dtype_load(given->dtype, given->data, age) : 0;
        instance->resident->variant = NONE; /* a plan with state has a resident to itself */
    }
    instance->state_version++;
    return OK;
}
