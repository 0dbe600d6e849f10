/* The kinds of op that are made of linears: MLPs, experts and heads. */
#include "tests/random/writer.h"

const char *draw_precision(Writer *w) {
    if (w->is_all_f32)
        return "";
    const char *recipe = ONE_OF(w, "none", "delayed", "tensorwise", "rowwise", "blockwise", "mxfp8", "\"mxfp8-32x32\"");
    recipe = w->has_fp4 && one_in(w, 3) ? ONE_OF(w, "nvfp4", "mxfp4") : recipe;
    const char *format = !strcmp(recipe, "tensorwise") && one_in(w, 2) ? "hif8" : ONE_OF(w, "e4m3", "hybrid");
    const char *own = perhaps(w, 5, text_of(", recipe = %s, format = %s", recipe, format));
    return text_of("%s%s", own, perhaps(w, 8, ", accumulate = precise"));
}

static const char *draw_weight(Writer *w, Axis outputs, Axis inputs) {
    if (one_in(w, 8))
        return text_of("transpose(%s)", draw_partner(w, matrix_of(inputs, outputs)));
    return draw_partner(w, matrix_of(outputs, inputs));
}

static const char *draw_parallel(Writer *w, Axis outputs, Axis inputs) {
    if (w->tp == 1 || one_in(w, 8))
        return "";
    bool by_columns = one_in(w, 2);
    Axis split = by_columns ? outputs : inputs;
    if (split.varies || split.bound % w->tp)
        return "";
    w->is_sharded = true;
    return text_of(", parallel = %s", by_columns ? "column" : "row");
}

Variable *project(Writer *w, Variable *x, Axis width) {
    const char *weight = draw_weight(w, width, last_axis(x->axes));
    const char *bias = one_in(w, 3) ? draw_partner(w, vector_of(width)) : "none";
    const char *parallel = draw_parallel(w, width, last_axis(x->axes));
    return assign(w, x->dtype, with_columns(x->axes, width), "linear(%s, %s, %s%s%s)", use(w, x), weight, bias,
                  parallel, draw_precision(w));
}

void write_sharded_linear(Writer *w) {
    Variable *x = draw_operand(w);
    x = x->axes.rank ? x : w->values;
    Axis width = fixed_axis(w->tp * (1 + draw(w, 8)));
    const char *weight = draw_weight(w, width, last_axis(x->axes));
    assign(w, x->dtype, with_columns(x->axes, width), "linear(%s, %s, parallel = column%s)", use(w, x), weight,
           draw_precision(w));
}

/* Now and then against its own rows, as attention's scores are. */
bool write_linear(Writer *w, Variable *x) {
    if (x->axes.rank == 2 && fits(w, vector_of(x->axes.items[0]), x->axes.items[0].bound) && one_in(w, 12))
        return project(w, x, x->axes.items[0]);
    return x->axes.rank && project(w, x, draw_width(w, x));
}

/* Alike, and of widths that can be merged. */
bool write_sibling_linears(Writer *w, Variable *x) {
    int64_t unit = one_in(w, 2) ? 32 : 128;
    if (!x->axes.rank || !fits(w, with_columns(x->axes, fixed_axis(2 * unit)), 1))
        return false;
    const char *options = text_of("%s%s", draw_parallel(w, fixed_axis(unit), last_axis(x->axes)), draw_precision(w));
    bool has_bias = one_in(w, 3);
    for (int left = 2 + draw(w, 3); left; left--) {
        Axis width = fixed_axis(unit * (1 + draw(w, 2)));
        const char *weight = draw_weight(w, width, last_axis(x->axes));
        const char *bias = has_bias ? draw_partner(w, vector_of(width)) : "none";
        Variable *y =
            assign(w, x->dtype, with_columns(x->axes, width), "linear(%s, %s, %s%s)", use(w, x), weight, bias, options);
        if (!one_in(w, 4))
            assign(w, y->dtype, y->axes, "-%s", use(w, y));
    }
    return true;
}

/* As tensor parallelism is meant to be used, so that sequences are split and transfers have kernels to overlap. */
bool write_mlp(Writer *w, Variable *x) {
    if (!has_fixed_row(x))
        return false;
    Axis inner = draw_width(w, x), outer = last_axis(x->axes);
    bool is_split = w->tp > 1 && inner.bound % w->tp == 0;
    w->is_sharded |= is_split;
    const char *up = draw_weight(w, inner, outer);
    Variable *h = assign(w, x->dtype, with_columns(x->axes, inner), "silu(linear(%s, %s%s%s))", use(w, x), up,
                         is_split ? ", parallel = column" : "", draw_precision(w));
    const char *down = draw_weight(w, outer, inner);
    return assign(w, x->dtype, x->axes, "%s + linear(%s, %s%s%s)", x->name, use(w, h), down,
                  is_split ? ", parallel = row" : "", draw_precision(w));
}

void write_adapted_linear(Writer *w, const char *result) {
    Variable *x = draw_operand(w);
    if (!has_fixed_row(x) || !columns_of(x)) {
        Axes axes = matrix_of(fixed_axis(3), fixed_axis(8));
        x = add_input(w, "x", draw_dtype(w), axes);
    }
    Variable *weight = add_param(w, matrix_of(fixed_axis(draw_size(w, 40)), last_axis(x->axes)), ORIGIN_PARAM);
    write_line(w, "%s = linear(%s, %s)", result, use(w, x), use(w, weight));
}

/* ---- Experts */

/* A rank has the inputs of only one replica. */
static const char *draw_of_experts(Writer *w, Axes axes) {
    if (w->ep == 1)
        return draw_partner(w, axes);
    return use(w, add_param(w, axes, one_in(w, 5) ? ORIGIN_FROZEN : ORIGIN_PARAM));
}

/* One tensor, or a param for each expert, as most checkpoints have them. */
static const char *draw_expert_weights(Writer *w, Axis groups, Axis outputs, Axis inputs) {
    if (one_in(w, 6))
        return text_of("transpose(%s)", draw_of_experts(w, with_last_axis(matrix_of(groups, inputs), outputs)));
    if (!one_in(w, 3) || w->count > MOST_VALUES / 2)
        return draw_of_experts(w, with_last_axis(matrix_of(groups, outputs), inputs));
    const char *list = "", *stem = text_of("e%d", w->count), *shape = axes_text(matrix_of(outputs, inputs));
    const char *type = dtype_names[draw_dtype(w)];
    w->layers = text_of("%slayer %s() -> weight {\n  param weight: %s%s\n}\n", w->layers, stem, type, shape);
    for (int i = 0; i < groups.bound; i++)
        list = text_of("%s%s%s(name = \"%s.%d\")", list, i ? ", " : "", stem, stem, i);
    return text_of("stack([%s])", list);
}

static Variable *multiply_groups(Writer *w, Variable *x, const char *counts, Axis groups) {
    Axis width = draw_width(w, x);
    const char *weight = draw_expert_weights(w, groups, width, last_axis(x->axes));
    const char *bias = one_in(w, 3) ? draw_of_experts(w, matrix_of(groups, width)) : "none";
    return assign(w, x->dtype, with_columns(x->axes, width), "grouped_linear(%s, %s, %s, %s%s)", use(w, x), weight,
                  counts, bias, draw_precision(w));
}

bool write_grouped_linear(Writer *w, Variable *x) {
    if (!has_fixed_row(x))
        return false;
    Axis groups = fixed_axis(1 + draw(w, 4));
    return multiply_groups(w, x, use(w, add_input(w, "counts", DTYPE_I32, vector_of(groups))), groups);
}

static const char *draw_router(Writer *w, Axis experts, int choices) {
    const char *options = perhaps(w, 2, ", normalize = false");
    options = text_of("%s%s", options, perhaps(w, 3, ", score = \"sigmoid\""));
    if (one_in(w, 4))
        options = text_of("%s, bias = %s", options, draw_partner(w, vector_of(experts)));
    if (experts.bound % 2 == 0 && experts.bound >= 2 * max64(choices, 2) && one_in(w, 2))
        options = text_of("%s, groups = 2, top_groups = 1", options);
    return options;
}

bool write_experts(Writer *w, Variable *x) {
    Axis groups = fixed_axis(w->ep * (1 + draw(w, w->ep > 1 ? 3 : 6)));
    Axis choices = fixed_axis(1 + draw(w, (int)min64(groups.bound, 3)));
    if (!has_fixed_row(x) || !fits(w, x->axes, w->ep > 1 ? 1 : choices.bound))
        return false;
    const char *logits = use(w, project(w, x, groups)), *router = draw_router(w, groups, choices.bound);
    Axis routed = choices;
    for (int i = 0; i < x->axes.rank - 1; i++)
        routed = join_axes(routed, '*', x->axes.items[i]);
    Variable *weights = add_variable(w, x->dtype, with_columns(x->axes, choices));
    Variable *experts = add_variable(w, DTYPE_I32, weights->axes);
    int first_inner = w->count;
    Variable *counts = add_variable(w, DTYPE_I32, vector_of(groups));
    Variable *rows = add_variable(w, x->dtype, matrix_of(routed, last_axis(x->axes)));
    write_line(w, "%s, %s = route(%s, k = %s%s)", weights->name, experts->name, logits, choices.text, router);
    write_line(w, "%s, %s = dispatch(%s, %s, groups = %s)", rows->name, counts->name, x->name, use(w, experts),
               groups.text);
    counts->is_private = rows->is_private = w->ep > 1;
    for (int left = 1 + draw(w, 2); left; left--) {
        rows = multiply_groups(w, rows, use(w, counts), groups);
        if (one_in(w, 2))
            rows = assign(w, x->dtype, rows->axes,
                          ONE_OF(w, "silu(%s)", "softmax(%s)", routed.bound > 1 ? "dropout(%s, 0.1)" : "-%s"),
                          use(w, rows));
        for (Variable *inner = w->values + first_inner; inner < w->values + w->count; inner++)
            inner->is_private = w->ep > 1 && inner->origin == ORIGIN_COMPUTED;
    }
    w->routers++;
    return assign(w, x->dtype, with_columns(x->axes, last_axis(rows->axes)), "combine(%s, %s, %s)", use(w, rows),
                  experts->name, use(w, weights));
}

/* ---- Losses */

bool write_cross_entropy(Writer *w, Variable *x) {
    if (!has_fixed_row(x) || !columns_of(x))
        return false;
    const char *labels = use(w, add_input(w, "labels", DTYPE_I32, leading_axes(x->axes)));
    return assign(w, DTYPE_F32, (Axes){0}, "cross_entropy(%s, %s%s)", use(w, x), labels,
                  perhaps(w, 4, ", reduction = \"sum\""));
}

/* A language model's, with whatever else may be made of its logits. */
bool write_head(Writer *w, Variable *x) {
    if (!has_fixed_row(x))
        return false;
    Axis classes = one_in(w, 6) ? last_axis(x->axes) : draw_width(w, x);
    Variable *logits = project(w, x, classes);
    if (one_in(w, 3))
        logits =
            assign(w, x->dtype, logits->axes,
                   ONE_OF(w, "3 * tanh(%s / 3)", "%s * 0.5", "log_softmax(%s)", "dropout(%s, 0.1)"), use(w, logits));
    if (!write_cross_entropy(w, logits))
        return true;
    Variable *loss = &w->values[w->count - 1];
    if (one_in(w, 5) && x->axes.rank == 2) /* as a z-loss */
        assign(w, DTYPE_F32, loss->axes, "%s + reshape(mean(mean(pow(cast(%s, f32), 2)), 0), []) / 8", use(w, loss),
               logits->name);
    else if (one_in(w, 4))
        assign(w, DTYPE_F32, loss->axes, "%s * 2 + 1", use(w, loss));
    return true;
}
