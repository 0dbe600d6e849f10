/* The public calls that save, load and describe a plan. None needs the compiler. */
#include <stdlib.h>
#include <string.h>

#include "api/boundary.h"
#include "hf/load/folder_guard.h"
#include "plan/plan_tensor.h"
#include "report/explain.h"
#include "report/footprint.h"
#include "runtime/cpu/cpu.h"

static Status save(const Plan *plan, const char *path, Diag *diag) {
    TRY(file_guard_check_kept(&plan->inputs, path, diag));
    TRY(check_derived_output(path, diag));
    return file_replace(path, &(Span){plan->image, plan->image_size}, 1, diag);
}

f8_status f8_plan_save(const f8_plan *plan, const char *path, f8_error *error) {
    RETURN_STATUS(plan && path, save((const Plan *)plan, path, diag));
}

static Status load(const char *path, Plan **plan, Diag *diag) {
    MappedFile file;
    TRY(file_map(path, &file, diag));
    Status status = plan_decode(file.bytes, file.size, path, plan_rebuilder, plan, diag);
    file_unmap(&file);
    return status;
}

f8_status f8_plan_load(const char *path, f8_plan **plan, f8_error *error) {
    RETURN_STATUS(path && plan, load(path, (Plan **)plan, diag));
}

const void *f8_plan_bytes(const f8_plan *plan, size_t *size) {
    if (size)
        *size = plan ? ((const Plan *)plan)->image_size : 0;
    return plan ? ((const Plan *)plan)->image : NULL;
}

f8_status f8_plan_load_bytes(const void *bytes, size_t size, f8_plan **plan, f8_error *error) {
    RETURN_STATUS(bytes && plan, plan_decode(bytes, size, "the buffer", plan_rebuilder, (Plan **)plan, diag));
}

void f8_plan_destroy(f8_plan *plan) {
    plan_destroy((Plan *)plan);
}

static Status describe(const Plan *plan, f8_plan_info *theirs, Diag *diag) {
    const int32_t *starts = plan_steady_variant(plan)->stage_start;
    f8_plan_info info = {
        .spec = plan->source.spec,
        .mode = mode_names[plan->options.mode],
        .target = target_names[plan->options.target],
        .recipe = recipe_names[plan->options.recipe],
        .tensor_count = (size_t)plan->tensors.count,
        .dim_count = (size_t)plan_given_dims(plan),
        .kernel_count = (size_t)(starts[STAGE_OPTIMIZE] - starts[STAGE_FORWARD]),
        .flops = plan_step_flops(plan),
        .workspace_bytes = plan_space_bytes(plan, SPACE_WORKSPACE),
        .saved_bytes = plan_space_bytes(plan, SPACE_SAVED),
        .prepared_bytes = plan_space_bytes(plan, SPACE_PREPARED),
        .tp = plan_ranks(plan, AXES_TP),
        .dp = plan_ranks(plan, AXES_DP),
        .optimizer = optimizer_names[plan->options.optimizer],
        .precision = plan_option(plan, "summary"),
        .context_limit = plan_context_limit(plan),
        .scales_span_tokens = plan_scales_span_tokens(plan),
        .unused_options = plan->unused_options.text,
        .weight_bytes = strtoll(plan_option(plan, "weight_bytes"), NULL, 10),
    };
    return write_sized(theirs, &info, sizeof info, diag);
}

f8_status f8_plan_describe(const f8_plan *plan, f8_plan_info *info, f8_error *error) {
    RETURN_STATUS(plan && info, describe((const Plan *)plan, info, diag));
}

_Static_assert((int)F8_READ_AHEAD == STAGE_PREPARE && (int)F8_READ_IN_BACKWARD == STAGE_BACKWARD, "they are stages");

static Status describe_tensor(const Plan *plan, size_t index, f8_tensor_info *theirs, Diag *diag) {
    if (index >= (size_t)plan->tensors.count)
        return FAIL(diag, ERR_ARGUMENT, "the plan has %d tensors, so none has the index %zu", plan->tensors.count,
                    index);
    const PlanTensor *tensor = &plan->tensors.items[index];
    f8_tensor_info info = {
        .name = plan_text(plan, tensor->name),
        .role = tensor->role,
        .dtype = tensor->dtype,
        .rank = tensor->rank,
        .frozen = tensor->frozen,
        .optional = tensor->role == ROLE_RESULT_GRAD && tensor->fill != FILL_NONE,
        .is_share = plan_tensor_divided(tensor) != 0,
        .split_axis = tensor->segment_count && !tensor->sliced ? tensor->split_axis : 0,
        .index_limit = tensor->index_use == INDEX_BELOW_LIMIT ? plan_extent_bound(plan, tensor->index_limit) : 0,
        .last_read = min64(tensor->last_stage, STAGE_BACKWARD),
        .has_holder = tensor->has_peers,
        .holder = tensor->holder};
    Tensor whole = plan_whole_type(plan, tensor);
    info.whole_count = tensor_count(&whole);
    for (int axis = 0; axis < tensor->rank; axis++) {
        info.varies[axis] = !poly_is_constant(&plan->extents.items[tensor->shape[axis]]);
        info.shape[axis] = plan_extent_bound(plan, tensor->shape[axis]);
    }
    return write_sized(theirs, &info, sizeof info, diag);
}

f8_status f8_plan_tensor(const f8_plan *plan, size_t index, f8_tensor_info *info, f8_error *error) {
    RETURN_STATUS(plan && info, describe_tensor((const Plan *)plan, index, info, diag));
}

static Status describe_dim(const Plan *plan, size_t index, const char **name, int64_t *bound, Diag *diag) {
    if (index >= (size_t)plan_given_dims(plan))
        return FAIL(diag, ERR_ARGUMENT, "the plan has %d dims, so none has the index %zu", plan_given_dims(plan),
                    index);
    *name = plan_text(plan, plan->dims.items[index].name);
    *bound = plan->dims.items[index].bound;
    return OK;
}

f8_status f8_plan_dim(const f8_plan *plan, size_t index, const char **name, int64_t *bound, f8_error *error) {
    RETURN_STATUS(plan && name && bound, describe_dim((const Plan *)plan, index, name, bound, diag));
}

static Status describe_term(const Plan *plan, size_t tensor, size_t axis, size_t index, int64_t *coefficient,
                            int32_t *powers, Diag *diag) {
    if (tensor >= (size_t)plan->tensors.count || axis >= (size_t)plan->tensors.items[tensor].rank)
        return FAIL(diag, ERR_ARGUMENT, "the plan has no tensor %zu with an axis %zu", tensor, axis);
    Term term =
        index < MAX_TERMS ? plan->extents.items[plan->tensors.items[tensor].shape[axis]].terms[index] : (Term){0};
    *coefficient = term.coefficient;
    for (int dim = 0; dim < plan_given_dims(plan); dim++)
        powers[dim] = term_power(&term, dim);
    return OK;
}

f8_status f8_plan_size_term(const f8_plan *plan, size_t tensor, size_t axis, size_t term, int64_t *coefficient,
                            int32_t *powers, f8_error *error) {
    RETURN_STATUS(plan && coefficient && powers,
                  describe_term((const Plan *)plan, tensor, axis, term, coefficient, powers, diag));
}

const char *f8_plan_option(const f8_plan *plan, const char *name, size_t index) {
    if (!plan || !name || !option_named(name))
        return NULL;
    for (const char *setting = ((const Plan *)plan)->source.options; *setting; setting += strlen(setting) + 1) {
        const char *value = setting_value(setting, name);
        if (value && *value && !index--)
            return value;
    }
    return NULL;
}

const char *f8_plan_memory(const f8_plan *handle, int32_t threads, size_t index, int64_t *bytes) {
    const Plan *plan = (const Plan *)handle;
    if (!plan || !bytes || index > PURPOSE_COUNT)
        return NULL;
    Footprint footprint = plan_footprint(plan);
    if (index == PURPOSE_COUNT) {
        *bytes = footprint.slack;
        return "rounding to huge pages";
    }
    *bytes = footprint.bytes[index];
    if (index == FOR_SCRATCH && !plan_architecture(plan))
        *bytes *= threads > 0 ? min64(threads, MAX_THREADS) : cpu_default_threads();
    return purpose_names[index];
}

static Status read_cluster(const f8_cluster *theirs, Cluster *cluster, Diag *diag) {
    f8_cluster c;
    TRY(read_sized(&c, sizeof c, theirs, diag));
    const double figures[] = {c.ranks_per_node, c.micro_batches,   c.link_speed, c.link_latency,
                              c.network_speed,  c.network_latency, c.efficiency, (double)c.memory_bytes};
    for (int i = 0; i < COUNT_OF(figures); i++)
        if (!(figures[i] >= 0 && figures[i] <= 0x1p62))
            return FAIL(diag, ERR_OPTION, "a figure of the cluster must be from 0 to 2^62, but one is %g", figures[i]);
    if (c.efficiency > 1)
        return FAIL(diag, ERR_OPTION, "the efficiency must be at most 1, but it is %g", c.efficiency);
    Network network = {
        c.ranks_per_node, {c.link_speed * 1e9, c.link_latency / 1e6}, {c.network_speed * 1e9, c.network_latency / 1e6}};
    *cluster = (Cluster){network, c.efficiency, c.memory_bytes, c.micro_batches};
    return OK;
}

static Status explain(const Plan *plan, const f8_cluster *stated, f8_explanation kind, char **text, Diag *diag) {
    Cluster cluster;
    TRY(read_cluster(stated, &cluster, diag));
    switch (kind) {
    case F8_EXPLAIN_TEXT:
    case F8_EXPLAIN_FULL_TEXT: return explain_text(plan, cluster, text, diag);
    case F8_EXPLAIN_JSON: return explain_json(plan, cluster, text, diag);
    }
    return FAIL(diag, ERR_ARGUMENT, "%d is not a kind of explanation", kind);
}

f8_status f8_plan_explain(const f8_plan *plan, f8_explanation kind, char **text, f8_error *error) {
    RETURN_STATUS(plan && text, explain((const Plan *)plan, NULL, kind, text, diag));
}

f8_status f8_plan_explain_on(const f8_plan *plan, const f8_cluster *cluster, f8_explanation kind, char **text,
                             f8_error *error) {
    RETURN_STATUS(plan && text, explain((const Plan *)plan, cluster, kind, text, diag));
}
