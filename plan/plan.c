#include "plan/plan.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/training.h"

const char *plan_option(const Plan *plan, const char *key) {
    const char *value = NULL;
    for (const char *option = plan->source.options; *option && !value; option += strlen(option) + 1)
        value = setting_value(option, key);
    return value ? value : "";
}

/* Each option "origin=FIRST LINE FILE" says that the spec from line FIRST on is FILE from LINE on. */
PlanPlace plan_place(const Plan *plan, int32_t line) {
    const char *root = plan_option(plan, "file");
    PlanPlace place = {root, line};
    for (const char *option = plan->source.options; *option; option += strlen(option) + 1) {
        const char *origin = setting_value(option, "origin");
        if (!origin)
            continue;
        char *rest;
        int64_t first = (int32_t)strtol(origin, &rest, 10), own = (int32_t)strtol(rest, &rest, 10);
        if (first <= line && *rest)
            place = (PlanPlace){rest + 1, own + line - first, strcmp(rest + 1, root) != 0};
    }
    return place;
}

Phrase plan_place_text(const Plan *plan, int32_t line) {
    if (!line)
        return (Phrase){""};
    PlanPlace place = plan_place(plan, line);
    return place.is_imported ? phrase("%s:%" PRId64, place.file, place.line) : phrase("line %" PRId64, place.line);
}

bool plan_trains(const Plan *plan) {
    return plan->options.mode == MODE_TRAIN;
}

bool plan_optimizes(const Plan *plan) {
    const int32_t *starts = plan_steady_variant(plan)->stage_start;
    return starts[STAGE_OPTIMIZE] < starts[STAGE_COUNT];
}

bool plan_trains_tensor(const Plan *plan, const PlanTensor *tensor) {
    return tensor->role == ROLE_PARAM && !tensor->frozen && tensor->dtype == DTYPE_F32 && plan_optimizes(plan);
}

int plan_architecture(const Plan *plan) {
    const Target *target = target_at(plan->options.target);
    return target ? target->architecture : 0;
}

Mesh plan_mesh(const Plan *plan) {
    return *plan->mesh.items;
}

int plan_ranks(const Plan *plan, MeshAxes axes) {
    return mesh_size(plan_mesh(plan), axes);
}

bool plan_rank_holds(const Plan *plan, int rank, const PlanTensor *tensor) {
    return !tensor->has_peers || tensor->holder == mesh_index(plan_mesh(plan), AXES_EP, rank);
}

int plan_own_peer(const Plan *plan, int rank, int tensor) {
    while (!plan_rank_holds(plan, rank, &plan->tensors.items[tensor]))
        tensor = plan->tensors.items[tensor].next_peer;
    return tensor;
}

int plan_given_dims(const Plan *plan) {
    int count = 0;
    while (count < plan->dims.count && plan->dims.items[count].kind == DIM_GIVEN)
        count++;
    return count;
}

const PlanVariant *plan_find_variant(const Plan *plan, int conditions) {
    bool cold = conditions & GUARD_COLD, few_rows = conditions & GUARD_FEW_ROWS;
    for (int i = 0; i < plan->variants.count; i++) {
        const PlanVariant *variant = &plan->variants.items[i];
        if (variant->guard.cold == cold && (variant->guard.few_rows != EXTENT_ZERO) == few_rows)
            return variant;
    }
    return NULL;
}

const PlanVariant *plan_steady_variant(const Plan *plan) {
    return plan->variants.items;
}

static int find_joined(const Plan *plan, const char *name, const char *ending) {
    size_t length = strlen(name);
    for (int low = 0, high = plan->tensors_by_name.count; low < high;) {
        int middle = low + (high - low) / 2, index = plan->tensors_by_name.items[middle];
        const char *other = plan_text(plan, plan->tensors.items[index].name);
        int order = strncmp(name, other, length);
        order = order ? order : strcmp(ending, other + length);
        if (!order)
            return index;
        if (order > 0)
            low = middle + 1;
        else
            high = middle;
    }
    return NONE;
}

int plan_find_tensor(const Plan *plan, const char *name) {
    return find_joined(plan, name, "");
}

int plan_find_companion(const Plan *plan, const PlanTensor *tensor, const char *ending) {
    return find_joined(plan, plan_text(plan, tensor->name), ending);
}

int plan_find_own_tensor(const Plan *plan, const char *name) {
    int index = plan_find_tensor(plan, name);
    return index != NONE && role_is_instances(plan->tensors.items[index].role) ? index : NONE;
}

bool plan_is_alarm(const Plan *plan, const PlanTensor *tensor) {
    return tensor->role == ROLE_SETTING && !strcmp(plan_text(plan, tensor->name), ALARM_NAME);
}

int64_t plan_extent_bound(const Plan *plan, Extent extent) {
    int64_t bounds[MAX_DIMS] = {0}, bound;
    for (int dim = 0; dim < plan->dims.count; dim++)
        bounds[dim] = plan->dims.items[dim].bound;
    return poly_bound(&plan->extents.items[extent], bounds, &bound) ? bound : 0;
}

int64_t plan_space_bytes(const Plan *plan, Space space) {
    int64_t bytes = 0;
    for (int i = 0; i < plan->variants.count; i++)
        bytes = max64(bytes, plan->variants.items[i].bytes[space]);
    return bytes;
}

Phrase plan_extent_text(const Plan *plan, Extent extent) {
    const char *names[MAX_DIMS] = {0};
    for (int dim = 0; dim < plan->dims.count; dim++)
        names[dim] = plan_text(plan, plan->dims.items[dim].name);
    return poly_format(&plan->extents.items[extent], names);
}

Phrase plan_tensor_type(const Plan *plan, const PlanTensor *tensor) {
    Phrase out = phrase("%s[", dtype_names[tensor->dtype]);
    for (int axis = 0; axis < tensor->rank; axis++)
        phrase_append(&out, "%s%s", axis ? ", " : "", plan_extent_text(plan, tensor->shape[axis]).text);
    phrase_append(&out, "]");
    return out;
}

bool plan_scales_span_tokens(const Plan *plan) {
    return strcmp(plan_option(plan, "scales_span_tokens"), "0") != 0;
}

int64_t plan_context_limit(const Plan *plan) {
    return max64(strtoll(plan_option(plan, "context_limit"), NULL, 10), 0);
}
