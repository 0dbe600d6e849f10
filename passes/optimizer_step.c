/* Adds AdamW as a stage of its own, which runs once the gradients of all micro-batches are summed.
 *
 *     %w = param bf16         =>    %m = param f32                     the master
 *                                   %w = cast(%m) bf16                 fuses with the cast to FP8
 *     %dy = input loss.grad   =>    %dy * loss scale * labels / most labels
 *                                   optimize:  squares of all gradients -> progress -> moments and masters
 *
 * Nothing here waits for the host: a step that must be skipped writes back what it read. */

#include "base/training.h"
#include "ir/build.h"
#include "ir/varying.h"
#include "passes/passes.h"

typedef struct Optimizer {
    Graph *g;
    PassContext *cx;
    Indices masters;
    double most_labels, first_loss_scale;
} Optimizer;

static Ref add_numbers(Graph *g, Op op, TensorRole role, const char *name, int count) {
    return graph_add(
        g, (Node){op, DTYPE_F32, .shape = {1, {extent_of(g->sizes, count)}}, .attrs.role = role, .name = name});
}

/* Its value tells the runtime which loss scale a zero stands for. */
static Ref add_progress(const Optimizer *o) {
    Ref progress = add_numbers(o->g, OP_OPTIMIZER_STATE, ROLE_OPTIMIZER_STATE, PROGRESS_NAME, PROGRESS_COLUMNS);
    node_at(o->g, progress)->attrs.value = o->first_loss_scale;
    return progress;
}

/* Moves a node to a new place just before its own, and gives that, so that its readers can get something else. */
static Ref displace(Graph *g, Ref ref, DType dtype) {
    Node node = *node_at(g, ref);
    node.dtype = dtype;
    graph_cursor_at(g, ref);
    return graph_add(g, node);
}

static void rewrite(Graph *g, Ref ref, Op op, Ref a, Ref b) {
    Node *node = node_at(g, ref);
    node->op = op;
    node->operands[0] = a;
    node->operands[1] = b;
    node->attrs = (Attrs){0};
    node->name = NULL;
}

static void add_masters(Optimizer *o) {
    Graph *g = o->g;
    for (Ref ref = 1, count = g->nodes.count; ref < count; ref++) {
        const Node *node = node_at(g, ref);
        if (node->dtype == DTYPE_F16)
            o->first_loss_scale = FIRST_LOSS_SCALE;
        if (node->op != OP_PARAM || node->attrs.frozen || !dtype_is_float(node->dtype))
            continue;
        Ref master = node->dtype == DTYPE_F32 ? ref : displace(g, ref, DTYPE_F32);
        if (master != ref)
            rewrite(g, ref, OP_CAST, master, 0);
        PUSH(g->scratch, o->masters, master);
    }
}

static Ref find_loss(const Graph *g) {
    for (const Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++)
        if (node->op == OP_OUTPUT)
            return node_is_single(node) && dtype_is_float(node->dtype) ? node->operands[0] : 0;
    return 0;
}

/* The labels of the first mean cross-entropy that the loss depends on; 0 if there is none. */
static Ref find_counted(const Graph *g, Ref loss) {
    bool *feeds_loss = NEW(g->scratch, bool, g->nodes.count); /* the masters stand at the end */
    Ref counted = 0;
    feeds_loss[loss] = true;
    for (Ref ref = loss; ref > 0; ref--) {
        for (int i = 0; i < MAX_OPERANDS && feeds_loss[ref]; i++)
            feeds_loss[node_at(g, ref)->operands[i]] = true;
        counted = feeds_loss[ref] && node_at(g, ref)->op == OP_COUNTED ? ref : counted;
    }
    return counted;
}

/* Dividing by the most labels that there can be keeps the gradients as large as those of a mean. */
static void weigh_micro_batch(Optimizer *o) {
    Graph *g = o->g;
    Ref loss = find_loss(g), counted = find_counted(g, loss), first_seed = 1;
    int count = g->nodes.count;
    while (first_seed < count && node_at(g, first_seed)->stage != STAGE_BACKWARD)
        first_seed++;
    g->cursor = (Cursor){node_at(g, loss)->loc, "weigh", STAGE_FORWARD};
    Ref labels = counted ? build_sum_to(g, counted, (Shape){0}, DTYPE_F32) : build_constant(g, 1);
    o->most_labels = counted ? (double)max64(extent_bound(g->sizes, node_at(g, counted)->rows), 1) : 1;

    g->cursor.stage = STAGE_BACKWARD;
    g->cursor.before = first_seed;
    Ref factor = build_binary(g, OP_DIV, DTYPE_F32, labels, build_constant(g, o->most_labels));
    if (o->first_loss_scale != 1) {
        Ref stored = build_slice(g, add_progress(o), extent_of(g->sizes, PROGRESS_LOSS_SCALE), EXTENT_ONE);
        Ref scale = build_binary(g, OP_POSITIVE_OR, DTYPE_F32, stored, build_constant(g, o->first_loss_scale));
        factor = build_reshape(g, build_binary(g, OP_MUL, DTYPE_F32, factor, scale), (Shape){0});
    }
    Ref mean = loss ? build_reshape(g, loss, (Shape){0}) : build_constant(g, 0);
    Ref totals[TOTAL_COLUMNS] = {
        [TOTAL_LABELS] = labels, [TOTAL_LOSS] = build_binary(g, OP_MUL, DTYPE_F32, labels, mean)};
    graph_add(g, (Node){OP_OUTPUT,
                        DTYPE_F32,
                        {build_concat(g, totals, TOTAL_COLUMNS, DTYPE_F32)},
                        .attrs = {.role = ROLE_PARAM_GRAD, .partial = mesh_spanned(g->sizes->mesh, AXES_DP)},
                        .name = TOTALS_NAME});

    for (Ref ref = first_seed; ref < count; ref++)
        if (node_at(g, ref)->attrs.role == ROLE_RESULT_GRAD) {
            Attrs *attrs = &node_at(g, ref)->attrs;
            attrs->value = attrs->value != 0; /* the totals count the replicas */
            rewrite(g, ref, OP_MUL, displace(g, ref, node_at(g, ref)->dtype), factor);
        }
}

static Ref add_twin(Graph *g, Ref master, Op op, TensorRole role, const char *ending, DType dtype) {
    Node param = *node_at(g, master);
    Attrs attrs = sharded_like(&param);
    attrs.role = role;
    return graph_add(g, (Node){op, dtype, {0}, param.shape, attrs, arena_format(g->arena, "%s%s", param.name, ending)});
}

static Ref plus(Graph *g, Ref total, Ref term) {
    return total ? build_binary(g, OP_ADD, DTYPE_F32, total, term) : term;
}

/* The ranks' sum covers what several have alike too, as a share of it, so that all get the same bits, and clip alike.
 */
static Ref sum_squares(const Optimizer *o, const Ref *gradients) {
    Graph *g = o->g;
    Ref *sums = NEW(g->scratch, Ref, o->masters.count), by_axes[AXES_SETS] = {0}, own = 0;
    for (int i = 0; i < o->masters.count; i++) {
        g->cursor.loc = node_at(g, o->masters.items[i])->loc;
        sums[i] =
            build_sum_to(g, build_binary(g, OP_MUL, DTYPE_F32, gradients[i], gradients[i]), (Shape){0}, DTYPE_F32);
    }
    MeshAxes over = AXES_TP;
    for (int i = 0; i < o->masters.count; i++) {
        MeshAxes divided = tensor_varies_over(node_at(g, gradients[i]));
        by_axes[divided] = plus(g, by_axes[divided], build_unary(g, OP_SETTLED, DTYPE_F32, sums[i]));
        over |= divided;
    }
    for (MeshAxes divided = AXES_ALL; divided >= 0; divided--) {
        Ref term = by_axes[divided];
        int copies = graph_ranks(g, over & ~divided);
        if (term)
            own = plus(g, own, copies > 1 ? build_binary(g, OP_DIV, DTYPE_F32, term, build_constant(g, copies)) : term);
    }
    if (graph_ranks(g, over) == 1)
        return own;
    g->cursor.label = NULL;
    return build_over(g, OP_ALL_REDUCE, own, mesh_spanned(g->sizes->mesh, over));
}

static Ref read_alarm(const Optimizer *o) {
    Graph *g = o->g;
    g->cursor.label = "progress";
    Attrs attrs = {.role = ROLE_SETTING, .partial = mesh_spanned(g->sizes->mesh, AXES_ALL)};
    Ref alarm = build_cast(g, graph_add(g, (Node){OP_INPUT, DTYPE_I32, .attrs = attrs, .name = ALARM_NAME}), DTYPE_F32);
    g->cursor.label = NULL;
    return attrs.partial ? build_over(g, OP_ALL_MAX, alarm, AXES_ALL) : alarm;
}

/* The step goes by the moments before they are rounded. */
static void update_param(const Optimizer *o, Ref master, Ref gradient, Ref progress, Ref settings) {
    static const char *const endings[] = {FIRST_MOMENT_ENDING, SECOND_MOMENT_ENDING};
    Graph *g = o->g;
    DType dtype = o->cx->options.moment_type == MOMENTS_BF16 ? DTYPE_BF16 : DTYPE_F32;
    g->cursor = (Cursor){node_at(g, master)->loc, "adamw", STAGE_OPTIMIZE};
    Ref stored[3] = {[2] = master}, next[3];
    for (int i = 0; i < 2; i++) {
        stored[i] = add_twin(g, master, OP_OPTIMIZER_STATE, ROLE_OPTIMIZER_STATE, endings[i], dtype);
        next[i] =
            graph_add(g, (Node){OP_MOMENT, DTYPE_F32, {stored[i], gradient, progress, settings}, .attrs.power = i + 1});
    }
    next[2] = graph_add(g, (Node){OP_ADAMW, DTYPE_F32, {master, next[0], next[1], progress, settings}});
    for (int i = 0; i < 2 && dtype != DTYPE_F32; i++)
        next[i] = graph_add(g, (Node){OP_ROUND_MOMENT, dtype, {next[i], stored[i], progress}});
    for (int i = 0; i < COUNT_OF(next); i++)
        graph_add(g, (Node){OP_ASSIGN, node_at(g, stored[i])->dtype, {stored[i], next[i]}});
}

static void add_stage(const Optimizer *o) {
    Graph *g = o->g;
    g->cursor = (Cursor){.label = "gradient_norm", STAGE_OPTIMIZE};
    Ref *gradients = NEW(g->scratch, Ref, o->masters.count);
    for (int i = 0; i < o->masters.count; i++)
        gradients[i] = add_twin(g, o->masters.items[i], OP_INPUT, ROLE_PARAM_GRAD, ".grad", DTYPE_F32);
    Node judge = {OP_PROGRESS, DTYPE_F32, .attrs = {.value = o->most_labels, .scale = o->first_loss_scale}};
    judge.operands[JUDGED_SQUARES] = sum_squares(o, gradients);
    judge.operands[JUDGED_ALARM] = read_alarm(o);
    judge.operands[JUDGED_PROGRESS] = add_progress(o);
    judge.operands[JUDGED_SETTINGS] = add_numbers(g, OP_INPUT, ROLE_SETTING, SETTINGS_NAME, SETTING_COLUMNS);
    judge.operands[JUDGED_TOTALS] = add_numbers(g, OP_INPUT, ROLE_PARAM_GRAD, TOTALS_NAME, TOTAL_COLUMNS);
    Ref progress = graph_add(g, judge);
    /* Each new column needs several old ones, so none may be overwritten by the kernel that computes them. */
    g->cursor.label = "progress";
    graph_add(g, (Node){OP_ASSIGN,
                        DTYPE_F32,
                        {judge.operands[JUDGED_PROGRESS], build_unary(g, OP_SETTLED, DTYPE_F32, progress)}});
    for (int i = 0; i < o->masters.count; i++)
        update_param(o, o->masters.items[i], gradients[i], progress, judge.operands[JUDGED_SETTINGS]);
}

void pass_optimizer_step(Graph *g, PassContext *cx) {
    if (!cx->options.optimizer)
        return;
    Optimizer o = {g, cx, .first_loss_scale = 1};
    add_masters(&o);
    if (!o.masters.count) {
        diag_report(g->diag, ERR_OPTION, "there is nothing to optimize: the model has no param that is not frozen");
        return;
    }
    weigh_micro_batch(&o);
    if (cx->steady) /* the first variant's stage serves them all */
        add_stage(&o);
    remark_applied(&cx->remarks, (Loc){0}, "AdamW trains %d params, as FP32 masters%s", o.masters.count,
                   o.first_loss_scale != 1 ? ", with a loss scale for f16" : "");
    graph_reorder(g, NULL);
}
