#include "tests/random/witness.h"

#include "api/options.h"
#include "api/variants.h"
#include "runtime/instance.h"
#include "runtime/plan_file.h"
#include "tests/random/slack.h"

#define TAP "tap."

static bool is_tap(const char *name) {
    return name && !strncmp(name, TAP, strlen(TAP));
}

/* Codes and integers follow exactly from their operands, so a wrong one shows in whatever reads it. */
static bool needs_tap(const Node *node) {
    return node->dtype < DTYPE_I32 && !node_has_blocks(node) && node->stage != STAGE_UPDATE && node->op != OP_OUTPUT &&
           node->op != OP_ASSIGN && node->op != OP_STORE_ROWS && node->op != OP_SPREAD &&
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

f8_plan *compile_witness(const Graph *g, PassContext cx, Extent varying_rows, const char *spec, const char *options) {
    PlanBuilder *builder = builder_create(g->sizes);
    builder->tp = builder->dp = 1;
    f8_compile_options parsed = options_of(options);
    Status status = add_variant(builder, g, cx);
    cx.few_rows = varying_rows;
    status = status || !varying_rows ? status : add_variant(builder, g, cx);
    status = status ? status : codegen_compile_modules(builder, cx.target, g->diag);
    cr_assert_eq(status, OK, "the witness: %s", g->diag->message);
    Plan draft = builder_draft(
             builder, (PlanSource){spec, options_to_text(g->arena, &parsed, &cx,
                                                         &(Spec){"witness.f8", .origins = (const char *[]){NULL}})}),
         *plan;
    cr_assert_eq(plan_seal(&draft, &plan, g->diag), OK, "the witness: %s", g->diag->message);
    return (f8_plan *)plan;
}

f8_tensors *snapshot_of(const Run *run) {
    f8_tensors *snapshot;
    CHECK(f8_tensors_create(&snapshot, error));
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; f8_plan_tensor(run->plan, i, &info, NULL) == F8_OK; i++) {
        f8_tensor live;
        if (is_tap(info.name))
            continue;
        if (f8_instance_get(run->instance, info.name, &live, NULL) != F8_OK)
            live = tensor_in(run->params, info.name);
        f8_tensor copy = live;
        CHECK(f8_tensors_allocate(snapshot, info.name, &copy, error));
        if (f8_tensor_count(&live))
            memcpy(copy.data, live.data, (size_t)f8_tensor_count(&live) * f8_dtype_size(live.dtype));
    }
    return snapshot;
}

typedef struct Hearing {
    const Run *run;
    const f8_tensors *before;
    const char **taps; /* by node */
    bool has_taps;
    Testimony testimony;
} Hearing;

static f8_tensor tensor_after(const Hearing *h, const char *name) {
    f8_tensor tensor;
    CHECK(f8_instance_get(h->run->instance, name, &tensor, error));
    return tensor;
}

/* The instance sets some inputs itself, and the optimizer's are written by the same step. */
static void read_source(void *context, const Node *node, double *values, int64_t count) {
    const Hearing *h = context;
    f8_tensor tensor = node->op == OP_INPUT ? tensor_after(h, node->name) : tensor_in(h->before, node->name);
    cr_assert_eq(f8_tensor_count(&tensor), count, "%s", node->name);
    for (int64_t i = 0; i < count; i++)
        values[i] = dtype_load((DType)tensor.dtype, tensor.data, i);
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

/* Without `slacks`, every element has `slack`. The back end's values then replace the reference's. */
static void compare(Hearing *h, const Eval *e, const char *name, bool judges, const double *slacks, double slack) {
    f8_tensor tensor = tensor_after(h, name);
    int64_t count = e->out.rows * e->out.columns;
    cr_assert_eq(f8_tensor_count(&tensor), count, "%s", name);
    for (int64_t i = 0; i < count; i++) {
        double got = dtype_load((DType)tensor.dtype, tensor.data, i), want = e->out.data[i],
               room = slacks ? slacks[i] : slack;
        if (judges && !h->testimony.objection && !is_within(e->node->dtype, got, want, room))
            h->testimony.objection = text_of(
                "%s, the %s %s from line %d: element %lld of %lld x %lld is %.9g, and must be %.9g +- %.2g", name,
                op_names[e->node->op], node_type_text(e->reference->graph, e->node).text, e->node->loc.line,
                (long long)i, (long long)e->out.rows, (long long)e->out.columns, got, want, room);
        e->out.data[i] = got;
    }
}

static void watch(void *context, const Eval *e) {
    Hearing *h = context;
    const Graph *g = e->reference->graph;
    const char *tap = h->taps[e->node - g->nodes.items];
    if (tap) {
        bool is_tame = has_tame_operands(e), on_gpu = plan_architecture((const Plan *)h->run->plan);
        Matrix slacks = is_tame ? slack_of(e, on_gpu) : (Matrix){0};
        is_tame = is_tame && isfinite(largest_of(slacks));
        h->testimony.overflowed |= !is_tame;
        compare(h, e, tap, is_tame, slacks.data, 0);
    } else if (e->node->op == OP_ASSIGN || e->node->op == OP_STORE_ROWS ||
               (e->node->op == OP_OUTPUT && !is_tap(e->node->name))) {
        const char *name = e->node->name ? e->node->name : node_at(g, e->node->operands[0])->name;
        double largest = largest_of(e->out);
        compare(h, e, name, true, NULL, h->has_taps || !isfinite(largest) ? 0 : 0x1p-16 * largest);
    }
}

Testimony judge_step(const Graph *g, const Run *run, const f8_tensors *before) {
    Hearing h = {run, before, NEW(g->arena, const char *, g->nodes.count)};
    for (const Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++)
        if (node->op == OP_OUTPUT && is_tap(node->name)) {
            h.taps[node->operands[0]] = node->name;
            h.has_taps = true;
        }
    Reference reference = {g, .read = read_source, .context = &h, .watch = watch};
    memcpy(reference.dims, ((const Instance *)run->instance)->dims, sizeof reference.dims);
    cr_assert_eq(reference_run(&reference), OK, "%s", g->diag->message);
    return h.testimony;
}
