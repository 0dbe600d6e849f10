/* A plan as JSON. */
#include <string.h>

#include "base/json.h"
#include "report/explain.h"
#include "report/footprint.h"
#include "report/roofline.h"
#include "runtime/cpu/cpu.h"

enum { DIGITS = 15 };

static Json *microseconds(double seconds) {
    return json_real(seconds * 1e6, DIGITS);
}

static Json *with_place(Json *object, const Plan *plan, int32_t line) {
    PlanPlace place = plan_place(plan, line);
    return json_with(json_with(object, "file", json_text(place.file)), "line", json_integer(place.line));
}

static Json *describe_linear(const Plan *plan, const PlanGemm *gemm) {
    return JSON_OBJECT(
        {"role", json_text(gemm_role_names[gemm->role])},
        {"formats", JSON_ARRAY(json_text(dtype_names[gemm->a_type]), json_text(dtype_names[gemm->b_type]))},
        {"fast_accum", json_boolean(gemm->fast_accumulation)}, {"linear", json_text(plan_text(plan, gemm->linear))},
        {"m", json_text(plan_extent_text(plan, gemm->m).text)}, {"n", json_text(plan_extent_text(plan, gemm->n).text)},
        {"k", json_text(plan_extent_text(plan, gemm->k).text)},
        {"groups", json_integer((int)max64(gemm->groups.count, 1))},
        {"batches", json_text(plan_extent_text(plan, gemm->batches).text)});
}

static Json *describe_gemm(const Plan *plan, const PlanGemm *gemm) {
    Json *linears = json_empty_array();
    for (int i = 0; i < gemm_linears(gemm); i++) {
        PlanGemm linear = gemm_of_linear(gemm, i);
        linears = json_append(linears, describe_linear(plan, &linear));
    }
    return linears;
}

static const char *provider_of(const Plan *plan, const PlanKernel *kernel) {
    if (kernel->kind == KERNEL_COLLECTIVE)
        return plan_architecture(plan) ? "nccl" : "mpi";
    if (!plan_architecture(plan))
        return kernel->kind == KERNEL_GEMM ? choose_gemm_kernel(kernel_set(0), &kernel->gemm)->name : best_simd()->name;
    return kernel_uses_library(kernel) ? implementation_info[kernel->implementation].library : "generated";
}

static Json *describe_choice(const Plan *plan, const PlanKernel *kernel) {
    Json *refusals = json_empty_object();
    Implementation refuser;
    Phrase reason;
    for (const char *list = plan_text(plan, kernel->refusals); next_refusal(&list, &refuser, &reason);)
        refusals = json_with(refusals, implementation_info[refuser].name, json_text(reason.text));
    return JSON_OBJECT(
        {"name", json_text(implementation_info[kernel->implementation].name)},
        {"fallback", json_text(kernel_has_fallback(kernel) ? implementation_info[kernel->fallback].name : NULL)},
        {"why_not", refusals});
}

static Json *describe_axes(MeshAxes spanned) {
    Json *axes = json_empty_array();
    while (spanned)
        axes = json_append(axes, json_text(mesh_take_name(&spanned)));
    return axes;
}

static Json *describe_collective(const Plan *plan, const PlanKernel *kernel) {
    MeshAxes over = kernel->collective.over;
    Json *axes = describe_axes(mesh_spanned(plan_mesh(plan), over));
    const char *team = !(over & AXES_TP) ? "data" : over == AXES_TP ? "tensor" : "all";
    return JSON_OBJECT({"kind", json_text(collective_names[kernel->collective.kind])}, {"axes", axes},
                       {"team", json_text(team)}, {"type", json_text(dtype_names[kernel_sent_type(plan, kernel)])},
                       {"sent_bytes", json_integer(kernel_sent_bytes(plan, kernel))});
}

static Json *describe_kernel(const Plan *plan, const PlanKernel *kernel, const KernelEstimate *cost) {
    Json *ops = json_empty_array();
    for (const char *op = plan_text(plan, kernel->ops); *op;) {
        size_t length = strcspn(op, " ");
        ops = json_append(ops, json_text(phrase("%.*s", (int)length, op).text));
        op += length + (op[length] == ' ');
    }
    Json *object = JSON_OBJECT(
        {"ops", ops}, {"stream", json_integer(kernel->stream)}, {"stage", json_text(stage_names[kernel->stage])},
        {"layer", json_text(plan_text(plan, kernel->layer))}, {"flops", json_real(cost->flops, DIGITS)},
        {"bytes", json_integer(cost->bytes)},
        {"estimate", JSON_OBJECT({"us", microseconds(cost->seconds)}, {"limit", json_text(limit_names[cost->limit])})});
    object = with_place(object, plan, kernel->line);
    object = json_with(object, "implementation", json_text(provider_of(plan, kernel)));
    if (kernel->implementation != BY_DEFAULT)
        object = json_with(object, "choice", describe_choice(plan, kernel));
    if (kernel_reads_cache(kernel))
        object = json_with(object, "context", json_real(attention_sequences(plan, kernel).context, DIGITS));
    if (kernel_is_idle_in_step(plan, kernel))
        object = json_with(object, "only_without_backward", json_boolean(true));
    if (kernel->chunk.count)
        object = json_with(object, "chunk",
                           JSON_ARRAY(json_integer(kernel->chunk.index), json_integer(kernel->chunk.count)));
    if (kernel->kind == KERNEL_COLLECTIVE)
        return json_with(object, "collective", describe_collective(plan, kernel));
    return kernel->kind == KERNEL_GEMM ? json_with(object, "gemms", describe_gemm(plan, &kernel->gemm)) : object;
}

static Json *describe_kernels(const Plan *plan, const Estimate *estimate, const PlanVariant *variant, Stage first,
                              Stage end) {
    Json *kernels = json_empty_array();
    for (int i = variant->stage_start[first]; kernels && i < variant->stage_start[end]; i++)
        kernels = json_append(kernels, describe_kernel(plan, &plan->kernels.items[i], &estimate->kernels[i]));
    return kernels;
}

static Json *describe_memory(const Plan *plan) {
    Footprint footprint = plan_footprint(plan);
    Json *memory = json_empty_object();
    for (Purpose purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        memory = json_with(memory, purpose_keys[purpose], json_integer(footprint.bytes[purpose]));
    return json_with(memory, "total", json_integer(footprint.total));
}

static Json *describe_estimate(const Plan *plan, const Estimate *estimate) {
    Json *list = json_empty_array();
    for (int i = 0; i < estimate->slow_linears.count; i++) {
        const SlowLinear *slow = &estimate->slow_linears.items[i];
        Json *item =
            JSON_OBJECT({"linear", json_text(plan_text(plan, slow->linear))}, {"count", json_integer(slow->count)},
                        {"fp8_us", microseconds(slow->fp8_seconds)}, {"wide_us", microseconds(slow->wide_seconds)});
        list = json_append(list, with_place(item, plan, slow->line));
    }
    return JSON_OBJECT(
        {"machine", json_text(machine_text(estimate->machine).text)}, {"step_us", microseconds(estimate->step_seconds)},
        {"optimizer_us", microseconds(estimate->stage_seconds[STAGE_OPTIMIZE])}, {"fp8_will_not_pay", list});
}

static Json *describe_traffic(const ClusterEstimate *e) {
    Json *list = json_empty_array();
    for (int i = 0; i < e->traffic.count; i++) {
        const Traffic *t = &e->traffic.items[i];
        list = json_append(
            list, JSON_OBJECT({"kind", json_text(collective_names[t->kind])}, {"axes", describe_axes(t->over)},
                              {"nodes", json_integer(t->nodes)}, {"launches", json_integer(t->launches)},
                              {"sent_bytes", json_real(t->sent_bytes, DIGITS)}, {"us", microseconds(t->seconds)},
                              {"exposed_us", microseconds(t->exposed_seconds)}));
    }
    return list;
}

static Json *describe_cluster(const Plan *plan, const ClusterEstimate *e) {
    const Cluster *c = &e->cluster;
    const Network *n = &c->network;
    Json *stated = JSON_OBJECT(
        {"ranks_per_node", json_integer(n->ranks_per_node)}, {"micro_batches", json_integer(c->micro_batches)},
        {"link_speed", json_real(n->within.rate / 1e9, DIGITS)}, {"link_latency", microseconds(n->within.latency)},
        {"network_speed", json_real(n->between.rate / 1e9, DIGITS)},
        {"network_latency", microseconds(n->between.latency)}, {"efficiency", json_real(c->efficiency, DIGITS)},
        {"memory_bytes", json_integer(c->memory_bytes)});
    Json *fits = c->memory_bytes ? json_boolean(plan_footprint(plan).total <= c->memory_bytes) : json_null();
    return JSON_OBJECT({"assumes", stated}, {"step_us", microseconds(e->seconds)},
                       {"exposed_us", microseconds(e->exposed_seconds)},
                       {"tokens_per_s", json_real(e->tokens / e->seconds, DIGITS)},
                       {"flops_per_s", json_real(e->flops / e->seconds, DIGITS)}, {"fits", fits},
                       {"collectives", describe_traffic(e)});
}

static Json *describe_dims(const Plan *plan) {
    Json *dims = json_empty_object();
    for (const PlanDim *dim = plan->dims.items; dim < plan->dims.items + plan_given_dims(plan); dim++)
        dims = json_with(dims, plan_text(plan, dim->name), json_integer(dim->bound));
    return dims;
}

/* Without the lines that describe each weight of a checkpoint, which can be thousands. */
static Json *describe_options(const Plan *plan) {
    Json *options = json_empty_array();
    for (const char *option = plan->source.options; *option; option += strlen(option) + 1)
        if (strncmp(option, "stored.", strlen("stored.")) != 0)
            options = json_append(options, json_text(option));
    return options;
}

static Json *describe_tensors(const Plan *plan) {
    Json *tensors = json_empty_array();
    for (const PlanTensor *tensor = plan->tensors.items; tensor < plan->tensors.items + plan->tensors.count; tensor++)
        tensors = json_append(tensors, JSON_OBJECT({"name", json_text(plan_text(plan, tensor->name))},
                                                   {"role", json_text(role_names[tensor->role])},
                                                   {"type", json_text(plan_tensor_type(plan, tensor).text)}));
    return tensors;
}

static Json *describe_remarks(const Plan *plan) {
    Json *remarks = json_empty_array();
    for (const PlanRemark *remark = plan->remarks.items; remark < plan->remarks.items + plan->remarks.count; remark++)
        remarks = json_append(remarks, with_place(JSON_OBJECT({"pass", json_text(plan_text(plan, remark->pass))},
                                                              {"applied", json_boolean(remark->applied)},
                                                              {"text", json_text(plan_text(plan, remark->text))},
                                                              {"count", json_integer(remark->count)}),
                                                  plan, remark->line));
    return remarks;
}

static Json *describe_plan(const Plan *plan, const Estimate *estimate, const ClusterEstimate *on_cluster) {
    const PlanVariant *steady = plan_steady_variant(plan);
    Json *root = JSON_OBJECT({"mode", json_text(mode_names[plan->options.mode])},
                             {"target", json_text(target_names[plan->options.target])},
                             {"recipe", json_text(recipe_names[plan->options.recipe])});
    root = json_with(root, "options", describe_options(plan));
    root = json_with(root, "dims", describe_dims(plan));
    root = json_with(root, "workspace_bytes", json_integer(plan_space_bytes(plan, SPACE_WORKSPACE)));
    root = json_with(root, "saved_bytes", json_integer(plan_space_bytes(plan, SPACE_SAVED)));
    root = json_with(root, "prepared_bytes", json_integer(plan_space_bytes(plan, SPACE_PREPARED)));
    root = json_with(root, "thread_scratch_bytes", json_integer(cpu_scratch_bytes(plan)));
    root = json_with(root, "memory", describe_memory(plan));
    root = json_with(root, "estimate", describe_estimate(plan, estimate));
    root = json_with(root, "cluster", describe_cluster(plan, on_cluster));
    root = json_with(root, "kernels", describe_kernels(plan, estimate, steady, STAGE_FORWARD, STAGE_OPTIMIZE));
    root = json_with(root, "prepare_kernels", describe_kernels(plan, estimate, steady, STAGE_PREPARE, STAGE_FORWARD));
    if (plan_optimizes(plan))
        root =
            json_with(root, "optimizer_kernels", describe_kernels(plan, estimate, steady, STAGE_OPTIMIZE, STAGE_COUNT));
    const PlanVariant *cold = plan_find_variant(plan, GUARD_COLD), *few = plan_find_variant(plan, GUARD_FEW_ROWS);
    if (cold)
        root = json_with(root, "cold_kernels", describe_kernels(plan, estimate, cold, STAGE_FORWARD, STAGE_OPTIMIZE));
    if (few)
        root =
            json_with(root, "few_rows_kernels", describe_kernels(plan, estimate, few, STAGE_FORWARD, STAGE_OPTIMIZE));
    root = json_with(root, "tensors", describe_tensors(plan));
    return json_with(root, "remarks", describe_remarks(plan));
}

typedef struct Request {
    const Plan *plan;
    Cluster stated;
    char **text;
    Diag *diag;
} Request;

static Status explain_in_arena(Arena *arena, void *request) {
    const Request *r = request;
    Network network = settle_cluster(r->plan, r->stated).network;
    Estimate estimate = estimate_plan(arena, r->plan, &network);
    ClusterEstimate on_cluster = estimate_on_cluster(arena, r->plan, r->stated, &estimate);
    Json *root = describe_plan(r->plan, &estimate, &on_cluster);
    *r->text = json_print(root, JSON_INDENTED);
    json_free(root);
    return *r->text ? OK : FAIL_MEMORY(r->diag);
}

Status explain_json(const Plan *plan, Cluster stated, char **text, Diag *diag) {
    return arena_run(explain_in_arena, &(Request){plan, stated, text, diag}, diag);
}
