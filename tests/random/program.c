/* The frame of a random program: its dims, layers, results and options. */
#include "base/training.h"
#include "tests/random/writer.h"

typedef struct Draft {
    Writer writer;
    const char *head; /* the dims */
    const char *options;
    Program program;
    int dim_count, call_count;
} Draft;

static const char *listed(const char *list, const char *item) {
    return text_of("%s%s%s", list, *list ? ", " : "", item);
}

static void add_option(Draft *d, const char *option) {
    if (*option)
        d->options = text_of("%s %s", d->options, option);
}

/* The first step is mostly the larger, so that the second meets what it has left in memory. */
static Axis draw_leading_axis(Draft *d, const char *name, int most) {
    Writer *w = &d->writer;
    int bound = draw_size(w, most), dim = d->dim_count;
    if (one_in(w, 4))
        return fixed_axis(bound);
    d->head = text_of("%sdim %s <= %d\n", d->head, name, bound);
    for (int step = 0; step < PROGRAM_STEPS; step++)
        d->program.dims[step][dim] = one_in(w, step ? 8 : 2) ? bound : one_in(w, 16) ? 0 : draw_size(w, bound);
    d->dim_count++;
    return (Axis){name, bound, true};
}

static void write_first_input(Draft *d) {
    Writer *w = &d->writer;
    Axes axes = {0};
    if (one_in(w, 3))
        axes = with_last_axis(axes, draw_leading_axis(d, "batch", 4));
    if (!one_in(w, 16))
        axes = with_last_axis(axes, draw_leading_axis(d, "tokens", w->most_elements / 24 / axes_bound(axes)));
    axes = with_last_axis(axes, fixed_axis(draw_shardable(w, (int)min64(w->most_elements / axes_bound(axes), 600))));
    add_input(w, "x", draw_dtype(w), axes);
}

static void write_ops(Draft *d, int count);

/* The layer takes what it reads from outside, and gives all that it makes. */
static void write_call(Draft *d, int count) {
    Writer *w = &d->writer;
    const char *outer = w->body, *name = text_of("call%d", d->call_count++), *taken = "", *given = "";
    int first = w->count, opened = w->clock;
    w->body = "";
    write_ops(d, count);
    for (int i = 0; i < w->count; i++)
        if (w->values[i].is_private)
            continue;
        else if (i >= first && w->values[i].origin != ORIGIN_INPUT)
            given = listed(given, w->values[i].name);
        else if (w->values[i].last_read > opened)
            taken = listed(taken, w->values[i].name);
    w->layers = text_of("%slayer %s(%s) -> (%s) {\n%s}\n", w->layers, name, taken, given, w->body);
    w->body = outer;
    const char *recompute = perhaps(w, 2, ", recompute = true");
    if (w->trains && one_in(w, 4) && d->call_count < 6)
        add_option(d, text_of("recompute:*%s", name));
    write_line(w, "%s = %s(%s%s%s)", given, name, taken, recompute, draw_precision(w));
}

static void write_ops(Draft *d, int count) {
    while (count > 0) {
        int inside = one_in(&d->writer, 6) ? 1 + draw(&d->writer, count) : 0;
        if (inside)
            write_call(d, inside);
        else
            write_op(&d->writer);
        count -= inside ? inside : 1;
    }
}

/* Whatever nothing reads, from the last one back; and a few that something does, even inputs, params and results. */
static const char *write_results(Writer *w) {
    const char *results = "";
    int count = 0;
    for (int i = w->count - 1; i >= 0; i--) {
        Variable *value = &w->values[i];
        for (bool wanted = !value->last_read && value->origin == ORIGIN_COMPUTED;
             wanted || (!value->is_private && one_in(w, 25)); wanted = false) {
            const char *name = text_of("y%d", count++);
            write_line(w, "%s = %s", name, value->name);
            results = listed(results, name);
        }
    }
    return results;
}

static void choose_training(Draft *d, bool has_adapter) {
    Writer *w = &d->writer;
    int trained = has_adapter, frozen = 0;
    for (const Variable *value = w->values; value < w->values + w->count; value++)
        if (value->origin == ORIGIN_PARAM && frozen < 3 && one_in(w, 10)) {
            add_option(d, text_of("freeze:*%s", value->name));
            frozen++;
        } else {
            trained += value->origin == ORIGIN_PARAM;
        }
    if (!trained || !one_in(w, d->program.dp > 1 ? 2 : 4))
        return;
    add_option(d, text_of("adamw%s", perhaps(w, 3, " moment_type:bf16")));
    if (d->program.dp > 1 && !one_in(w, 4))
        d->program.layout = text_of("%s shard_optimizer", d->program.layout);
}

static const char *draw_recipe(Writer *w) {
    if (w->has_fp4 && !one_in(w, 4))
        return ONE_OF(w, "nvfp4", "mxfp4");
    return ONE_OF(w, "none", "delayed", "tensorwise", "rowwise", "blockwise", "mxfp8", "mxfp8-32x32");
}

static void choose_recipe(Draft *d) {
    Writer *w = &d->writer;
    const char *recipe = draw_recipe(w);
    bool is_hif8 = !strcmp(recipe, "tensorwise") && one_in(w, 2);
    bool has_hif8 = is_hif8 || strstr(w->body, "hif8") || strstr(w->layers, "hif8"); /* which takes no other recipe */
    add_option(d, text_of("%s%s", recipe, is_hif8 ? " hif8" : ""));
    for (GemmRole role = 0; role < GEMM_ROLE_COUNT && w->trains && !has_hif8; role++)
        if (one_in(w, 10))
            add_option(d, text_of("%s_recipe:%s", gemm_role_names[role], draw_recipe(w)));
    add_option(d, strcmp(recipe, "none") ? perhaps(w, 4, "quantize_head") : "");
    add_option(d, is_hif8 ? "" : ONE_OF(w, "", "", "e4m3", "hybrid"));
    add_option(d, ONE_OF(w, "history:1", "history:3", "history:3", "history:20"));
    static const char *const rare[] = {"floor",         "most_recent",    "margin:2",
                                       "no_fast_accum", "no_use_gmm_fp8", "zero_redundancy"};
    for (int i = 0; i < COUNT_OF(rare); i++)
        add_option(d, perhaps(w, 8, rare[i]));
    if (!w->trains && strstr(d->options, "e4m3") && !strstr(d->options, "none"))
        add_option(d, "weights_only");
}

/* Replicas differ from separate runs only in training, or where they share experts. */
static void choose_layout(Draft *d, int ranks) {
    Writer *w = &d->writer;
    int dp = draw_divisor(w, ranks), chunks = 1 + draw(w, one_in(w, 2) ? 3 : 8);
    w->ep = one_in(w, 2) ? draw_divisor(w, dp) : 1;
    dp = w->trains || w->ep > 1 ? dp : 1;
    w->tp = ranks / dp;
    d->program.dp = dp;
    d->program.layout = text_of("tp:%d dp:%d ep:%d chunks:%d%s", w->tp, dp, w->ep, chunks, perhaps(w, 2, " sequence"));
    d->program.is_all_f32 = w->is_all_f32 = one_in(w, 2);
    if (w->is_all_f32) {
        w->dtype = DTYPE_F32;
        w->mixing = 0;
    }
}

/* For what the options need, and the ops have not drawn. */
static void write_required(Draft *d, OpWriter *write) {
    Writer *w = &d->writer;
    if (write(w, draw_operand(w)) || write(w, w->values))
        return;
    write(w, add_input(w, "x", draw_dtype(w), matrix_of(fixed_axis(5), fixed_axis(8))));
}

Program random_program(uint64_t seed, bool is_brief, int ranks) {
    Draft *d = kept(sizeof *d);
    Writer *w = &d->writer;
    w->random = (uint64_t)hash_pair((int32_t)seed, (int32_t)(seed >> 32)) << 32 ^ seed;
    d->head = w->layers = w->inputs = w->body = d->program.layout = "";
    w->trains = !one_in(w, 3);
    d->options = w->trains ? "train" : "";
    w->dtype = one_in(w, 2) ? DTYPE_F32 : one_in(w, 3) ? DTYPE_F16 : DTYPE_BF16;
    w->mixing = one_in(w, 4) ? 3 : 0;
    w->most_elements = one_in(w, 40) && !is_brief ? 40000 : one_in(w, 4) ? 6000 : 1000;
    w->most_elements *= ranks > 1 && w->most_elements == 1000 && one_in(w, 2) ? 3 : 1; /* enough to be sliced */
    w->tp = w->ep = 1;
    if (ranks != NO_LAYOUT)
        choose_layout(d, ranks);
    d->program.has_fp4 = w->has_fp4 =
        !w->is_all_f32 && (ranks == NO_LAYOUT || !is_brief) && one_in(w, 5); /* see ranks_test.c */
    write_first_input(d);
    write_ops(d, 1 + draw(w, is_brief ? 4 : 12));
    if (w->tp > 1 && !w->is_sharded)
        write_sharded_linear(w);
    if (w->ep > 1 && !w->routers)
        write_required(d, write_experts);
    if (ranks == 1 || (ranks != NO_LAYOUT && one_in(w, 3))) {
        write_required(d, write_head);
        d->program.layout = text_of("%s loss_chunks:%d", d->program.layout, 2 + draw(w, MOST_LOSS_CHUNKS - 1));
    }
    const char *results = write_results(w);
    if (w->routers == 1 && one_in(w, 3)) {
        write_line(w, "balance = load_balancing_loss(0.5)");
        results = listed(results, "balance");
    }
    bool has_adapter = one_in(w, 4);
    if (has_adapter) {
        write_adapted_linear(w, "adapted");
        results = listed(results, "adapted");
        add_option(d, text_of("lora_rank:%d", draw_size(w, 20)));
        add_option(d, perhaps(w, 2, "lora_alpha:3"));
    }
    if (w->is_all_f32)
        add_option(d, "none");
    else
        choose_recipe(d);
    if (w->trains)
        choose_training(d, has_adapter);
    d->program.spec = text_of("%s%slayer entry(%s) -> (%s) {\n%s}\n", d->head, w->layers, w->inputs, results, w->body);
    d->program.options = d->options;
    return d->program;
}
