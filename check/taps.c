#include "check/taps.h"

#include <string.h>

#include "compiler/source.h"
#include "compiler/variants.h"
#include "ir/build.h"
#include "ir/reference/reference.h"

#define TAP "tap."

void define_step(Graph *g, PassContext *cx, bool updates_params) {
    PassContext optimizing = *cx;
    optimizing.steady = updates_params; /* that variant alone has the stage */
    pass_cse(g, cx);
    if (has_adapter(cx))
        pass_lora(g, cx);
    pass_precision(g, cx);
    pass_head_norms(g, cx);
    pass_dce(g, cx);
    pass_freeze(g, cx);
    pass_differentiate(g, cx);
    pass_optimizer_step(g, &optimizing);
    pass_quantize(g, cx);
    pass_accumulate(g, cx);
    pass_dce(g, cx);
}

static bool is_tap(const char *name) {
    return name && !strncmp(name, TAP, strlen(TAP));
}

/* Codes and integers follow exactly from their operands, so a wrong one shows in whatever reads it. */
static bool needs_tap(const Node *node) {
    return dtype_is_wide(node->dtype) && !node_has_blocks(node) && node->stage != STAGE_UPDATE &&
           node->stage != STAGE_PREPARE && !has_trait(node, HAS_EFFECT) && node->op != OP_SPREAD &&
           node_class(node) != CLASS_SOURCE && node_class(node) != CLASS_VIEW;
}

void add_taps(Graph *g) {
    for (Ref ref = 1, count = g->nodes.count; ref < count; ref++) {
        Node node = *node_at(g, ref);
        g->cursor = (Cursor){node.loc, .stage = node.stage};
        if (needs_tap(&node))
            graph_add(g, (Node){OP_OUTPUT,
                                node.dtype,
                                {ref},
                                .attrs.role = node.stage == STAGE_FORWARD    ? ROLE_RESULT
                                              : node.stage == STAGE_OPTIMIZE ? ROLE_SETTING
                                                                             : ROLE_INPUT_GRAD,
                                .name = arena_format(g->arena, TAP "%d", ref)});
    }
    graph_reorder(g, NULL);
}

static Status add_variant(PlanBuilder *builder, const Graph *tapped, PassContext cx) {
    Graph *g = graph_clone(tapped);
    TRY(run_passes_after(g, &cx, "quantize"));
    return codegen_variant(builder, g, cx.target, (Guard){false, builder_extent(builder, cx.few_rows)});
}

Status compile_tapped(const Graph *g, PassContext cx, Extent varying_rows, const char *spec, Plan **plan) {
    PlanBuilder *builder = builder_for_target(g->sizes, cx.target);
    TRY(add_variant(builder, g, cx));
    cx.few_rows = varying_rows;
    if (varying_rows)
        TRY(add_variant(builder, g, cx));
    TRY(codegen_compile_modules(builder, cx.target, g->diag));
    return seal_with_source(builder, &(Spec){"tapped.f8", spec, .origins = (const char *[]){NULL}}, &cx, plan, g->diag);
}

static Status copy_tensor(Instance *instance, const PlanTensor *wanted, Tensors *snapshot, Diag *diag) {
    const char *name = plan_text(instance->plan, wanted->name);
    Tensor fetched;
    const Tensor *live = &fetched;
    if (wanted->role == ROLE_PARAM && !plan_trains_tensor(instance->plan, wanted))
        TRY(tensors_require(instance->weights->tensors, name, &live, diag));
    else
        TRY(instance_get(instance, name, &fetched, diag));
    Tensor copy = *live;
    TRY(tensors_allocate(snapshot, name, &copy, diag));
    if (tensor_count(live))
        memcpy(copy.data, live->data, (size_t)tensor_bytes(live));
    return OK;
}

Status take_snapshot(Instance *instance, Tensors *snapshot, Diag *diag) {
    const Plan *plan = instance->plan;
    for (const PlanTensor *wanted = plan->tensors.items; wanted < plan->tensors.items + plan->tensors.count; wanted++)
        if (!is_tap(plan_text(plan, wanted->name)))
            TRY(copy_tensor(instance, wanted, snapshot, diag));
    return OK;
}

typedef struct Checker {
    Instance *instance;
    const Tensors *before;
    Arithmetic arithmetic;
    Diag *diag;
    const char **taps; /* by node */
    bool has_taps;
    bool overflowed;
    int judged;
    StepCheck worst;
} Checker;

/* From the snapshot if one is given, and otherwise as it is now. A failure stays in the diag, and ends the checker. */
static Status fetch(const Checker *c, const Tensors *snapshot, const char *name, int64_t count, Tensor *tensor) {
    TRY(c->diag->status);
    const Tensor *found = tensor;
    TRY(snapshot ? tensors_require(snapshot, name, &found, c->diag) : instance_get(c->instance, name, tensor, c->diag));
    *tensor = *found;
    if (tensor_count(tensor) != count)
        return FAIL(c->diag, ERR_INTERNAL, "'%s' is %s, but the reference has %lld elements", name,
                    tensor_type(tensor).text, (long long)count);
    return OK;
}

/* The instance sets some inputs itself, and the optimizer's are written by the same step. */
static void read_source(void *context, const Node *node, double *values, int64_t count) {
    const Checker *c = context;
    Tensor tensor;
    if (fetch(c, node->op == OP_INPUT ? NULL : c->before, node->name, count, &tensor) == OK)
        for (int64_t i = 0; i < count; i++)
            values[i] = dtype_load(tensor.dtype, tensor.data, i);
}

/* Squares of larger ones overflow in FP32, and not in the reference. */
static bool has_tame_operands(const Eval *e) {
    const Node *node = e->node->op == OP_RESULT ? node_at(e->reference->graph, e->node->operands[0]) : e->node;
    for (int i = 0; i < MAX_OPERANDS; i++) {
        const Node *operand = node_at(e->reference->graph, node->operands[i]);
        Matrix values = {e->reference->values[node->operands[i]], 1, reference_count(e->reference, operand)};
        bool is_setting = operand->attrs.role == ROLE_SETTING; /* no clipping is an infinite norm */
        if (!is_setting && !(largest_of(values) < (operand->op == OP_SCALE ? INFINITY : 1e15)))
            return false;
    }
    return true;
}

/* Rounding is monotonic, so a right value lies between the roundings of the two ends of its slack. */
static bool is_within(DType dtype, double got, double want, double slack) {
    return fabs(got - want) <= slack || (isnan(got) && isnan(want)) || got == dtype_round(dtype, want) ||
           (dtype_round(dtype, want - slack) <= got && got <= dtype_round(dtype, want + slack));
}

/* How far from `want` the nearest number is that rounds to `got`. */
static double error_before_rounding(DType dtype, double got, double want) {
    if (!isfinite(got) || !isfinite(want))
        return is_within(dtype, got, want, 0) ? 0 : INFINITY;
    return fmax(fabs(got - want) - dtype_spacing(dtype, nextafter(got, want)) / 2, 0);
}

/* 1 where that is zero or not finite, so that errors are then absolute. */
static double root_mean_square(Matrix m) {
    double squares = 0;
    FOR_ELEMENTS(m, r, c)
        squares += *at(m, r, c) * *at(m, r, c);
    return isnormal(squares) ? sqrt(squares / (double)(m.rows * m.columns)) : 1;
}

bool check_is_worse(const StepCheck *a, const StepCheck *b) {
    return !b->disagrees && (a->disagrees || a->error * b->bound > b->error * a->bound || !b->bound);
}

static Phrase describe_element(const Eval *e, int64_t index, double got, double slack) {
    const Node *node = e->node;
    return phrase("the %s %s%s%s%s from line %d: element %lld of %lld x %lld is %.9g, and must be %.9g +- %.2g",
                  node->op == OP_MATMUL ? gemm_role_names[node->attrs.gemm] : op_names[node->op],
                  node_type_text(e->reference->graph, node).text, node->name ? " of '" : "",
                  node->name ? node->name : "", node->name ? "'" : "", node->loc.line, (long long)index,
                  (long long)e->out.rows, (long long)e->out.columns, got, e->out.data[index], slack);
}

static void judge_tensor(Checker *checker, const Eval *e, const Tensor *tensor, Matrix slacks) {
    double size = root_mean_square(e->out);
    checker->judged++;
    FOR_ELEMENTS(e->out, r, c) {
        int64_t index = r * e->out.columns + c;
        double got = dtype_load(tensor->dtype, tensor->data, index), want = *at(e->out, r, c),
               slack = *at(slacks, r, c);
        if (got == want)
            continue;
        StepCheck found = {.disagrees = !is_within(e->node->dtype, got, want, slack),
                           .error = error_before_rounding(e->node->dtype, got, want) / size,
                           .bound = slack / size};
        if ((found.disagrees || slack) && check_is_worse(&found, &checker->worst)) {
            found.value = describe_element(e, index, got, slack);
            checker->worst = found;
        }
    }
}

/* Without slacks there is no judgement. The back end's values then replace the reference's. */
static void compare(Checker *c, const Eval *e, const char *name, Matrix slacks) {
    Tensor tensor;
    int64_t count = e->out.rows * e->out.columns;
    if (fetch(c, NULL, name, count, &tensor) != OK)
        return;
    if (slacks.data)
        judge_tensor(c, e, &tensor, slacks);
    for (int64_t i = 0; i < count; i++)
        e->out.data[i] = dtype_load(tensor.dtype, tensor.data, i);
}

/* The optimizer writes each history once more, and only that can be seen. */
static bool is_written_again(const Graph *g, const Node *node) {
    return node->op == OP_ASSIGN && node_at(g, node->operands[1])->op == OP_PUSH_AMAX &&
           node_at(g, g->nodes.count - 1)->stage == STAGE_OPTIMIZE;
}

static void watch(void *context, const Eval *e) {
    Checker *c = context;
    const Graph *g = e->reference->graph;
    const char *tap = c->taps[e->node - g->nodes.items];
    if (tap) {
        bool is_tame = has_tame_operands(e);
        Matrix slacks = is_tame ? slack_of(e, c->arithmetic) : (Matrix){0};
        is_tame = is_tame && isfinite(largest_of(slacks));
        c->overflowed |= !is_tame;
        compare(c, e, tap, is_tame ? slacks : (Matrix){0});
    } else if (has_trait(e->node, HAS_EFFECT) && !is_written_again(g, e->node) && !is_tap(e->node->name)) {
        const char *name = e->node->name ? e->node->name : node_at(g, e->node->operands[0])->name;
        double largest = largest_of(e->out), slack = c->has_taps || !isfinite(largest) ? 0 : 0x1p-16 * largest;
        compare(c, e, name, (Matrix){&slack, 1, 1});
    }
}

Status check_step(const Graph *g, Instance *instance, const Tensors *before, Arithmetic arithmetic, StepCheck *result) {
    Checker c = {instance, before, arithmetic, g->diag, NEW(g->arena, const char *, g->nodes.count)};
    for (const Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++)
        if (node->op == OP_OUTPUT && is_tap(node->name)) {
            c.taps[node->operands[0]] = node->name;
            c.has_taps = true;
        }
    Reference reference = {g, .read = read_source, .context = &c, .watch = watch};
    memcpy(reference.dims, instance->dims, sizeof reference.dims);
    TRY(reference_run(&reference));
    *result = c.worst;
    result->overflowed = c.overflowed;
    result->judged = c.judged;
    return g->diag->status;
}
