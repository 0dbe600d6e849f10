/* Chooses each linear's recipe and accumulation: the cheapest within a budget of error, or the most exact within one of
 * bytes.
 *
 * Every option of every linear has a price, in time or in bytes, and an estimated cost in error. Starting from the
 * cheapest, a ladder of moves takes the one that saves the most error for its price next. Estimates only order the
 * ladder: real runs then bisect it for the lowest rung that is within a budget of error. Bytes are known ahead, so
 * those are simply spent on the best move that still fits, and one run measures the outcome. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "audit/audit.h"

enum { MOST_RECIPES = 5, MOST_OPTIONS = 2 * MOST_RECIPES + 1 };

/* Of a GEMM with its casts, beside one in 16 bits: the inverses of published speed-ups on Hopper and Blackwell. FP4's
 * are assumed: Blackwell multiplies it twice as fast as MXFP8, and the casts remain. */
static const double prices[] = {
    [RECIPE_NONE] = 1,     [RECIPE_TENSORWISE] = 0.64, [RECIPE_ROWWISE] = 0.68, [RECIPE_BLOCKWISE] = 0.71,
    [RECIPE_MXFP8] = 0.70, [RECIPE_MXFP4] = 0.50,      [RECIPE_NVFP4] = 0.55};
#define PRECISE_SURCHARGE 1.04
#define COST_OF_NAN 1e30

typedef struct Option {
    Recipe recipe;
    bool is_fast;
    double price;
    double cast_cost, sum_cost; /* the second is the accumulator's */
} Option;

typedef struct Linear {
    const Site *site;
    double flops, input_amax;
    Option options[MOST_OPTIONS]; /* the first is the cheapest in time */
    int option_count, chosen;
} Linear;

typedef struct Move {
    Linear *linear;
    int to, order;
    double gain; /* of cost, for its price */
} Move;

typedef struct Search {
    Audit *audit;
    Recipe recipes[MOST_RECIPES];
    int recipe_count;
    bool has_fast_sums;
    Linear *linears; /* by the site of their Fprop; a settled one has no options */
    int linear_count;
    VEC(Move) ladder;
} Search;

/* A scale that is measured over a whole input would let one request change another's answer. */
static bool allows_tensorwise(const Audit *audit) {
    return plan_trains(audit->model.plan) || audit->model.plan->options.weights_only || audit->options.static_scales;
}

static bool is_fp4(Recipe recipe) {
    return 1 << recipe & FP4_RECIPE_BITS;
}

/* FP4 has several times FP8's error and is faster on few chips, so a budget of error takes it only if it was asked for.
 */
static bool allows_fp4(const Audit *audit, Recipe recipe) {
    if (audit->options.fp4)
        return audit->options.fp4 > 0;
    return audit->options.budget_bytes || audit->model.plan->options.recipe == recipe;
}

/* Of FP8, those that the target runs natively, or else rowwise. One with no FP8 GEMM stands for Hopper. */
static void list_recipes(Search *s) {
    const Target *target = target_at(s->audit->model.plan->options.target);
    unsigned modes = target->has_fp8_gemm ? target->scale_modes : TAKES_LINE_SCALES | TAKES_LARGE_BLOCKS;
    s->has_fast_sums = !(modes & TAKES_MX_BLOCKS) && !s->audit->model.plan->options.weights_only;
    for (Recipe recipe = RECIPE_MXFP4; recipe <= RECIPE_NVFP4; recipe++)
        if (allows_fp4(s->audit, recipe))
            s->recipes[s->recipe_count++] = recipe;
    if (allows_tensorwise(s->audit))
        s->recipes[s->recipe_count++] = RECIPE_TENSORWISE;
    if (modes & TAKES_LINE_SCALES ||
        (!allows_tensorwise(s->audit) && !(modes & (TAKES_LARGE_BLOCKS | TAKES_MX_BLOCKS))))
        s->recipes[s->recipe_count++] = RECIPE_ROWWISE;
    if (modes & (TAKES_LARGE_BLOCKS | TAKES_MX_BLOCKS))
        s->recipes[s->recipe_count++] = modes & TAKES_MX_BLOCKS ? RECIPE_MXFP8 : RECIPE_BLOCKWISE;
}

static void add_option(const Search *s, Linear *linear, Option option, double surcharge) {
    option.price = s->audit->options.budget_bytes ? (double)linear->site->weight_bytes[option.recipe]
                                                  : prices[option.recipe] * surcharge * linear->flops;
    linear->options[linear->option_count++] = option;
}

typedef struct Recipes {
    const Recipe *items;
    int count;
} Recipes;

static Recipes recipes_for(const Search *s, const Site *site) {
    static const Recipe of_hif8[] = {RECIPE_TENSORWISE};
    return site->asked_format == FORMAT_HIF8 ? (Recipes){of_hif8, 1} : (Recipes){s->recipes, s->recipe_count};
}

static bool has_fast_sums(const Search *s, Recipe recipe) {
    return s->has_fast_sums && (recipe == RECIPE_TENSORWISE || recipe == RECIPE_ROWWISE);
}

static bool wants_static_scales(const Audit *audit) {
    return audit->options.static_scales && !audit->model.plan->options.weights_only;
}

static bool takes_static_scale(const Audit *audit, Recipe recipe) {
    return wants_static_scales(audit) && (recipe == RECIPE_TENSORWISE || recipe == RECIPE_NVFP4);
}

static Status check_formats(const Search *s) {
    const Trial *subject = &s->audit->subject;
    for (const Site *site = subject->sites; site < subject->sites + s->linear_count; site++)
        if (!site->is_settled && site->asked_format == FORMAT_HIF8 && !allows_tensorwise(s->audit))
            return FAIL(s->audit->diag, ERR_OPTION,
                        "the format hif8 has one scale for a whole input, which would make an answer depend on its "
                        "batch, so a budget for inference needs static scales");
    return OK;
}

/* A checkpoint has no partial blocks of inputs, none of MX or FP4 at all, and a transposed weight only in FP8, beside a
 * wide input. Of experts that differ in their recipes, transformers reads only those that have no blocks and are not
 * transposed. */
static bool is_storable(const Audit *audit, const Site *site, Recipe recipe, int64_t depth) {
    bool weights_only = audit->model.plan->options.weights_only;
    if (site->is_transposed && (is_fp4(recipe) || !weights_only))
        return false;
    if (recipe == RECIPE_NVFP4 && !takes_static_scale(audit, recipe) && !weights_only)
        return false; /* its inputs need a stored scale */
    if (site->groups && (site->is_transposed || recipe_format(recipe, PART_WEIGHT)->block.depth))
        return false;
    int block = recipe_format(recipe, PART_INPUT)->block.depth;
    return !block || depth % block == 0 || (block == LARGE_BLOCK && weights_only);
}

/* Whether any of its GEMMs follows the linear's recipe, and that is free. */
static bool is_open(const Trial *subject, int fprop) {
    for (int i = fprop; i < subject->site_count; i++)
        if (subject->sites[i].fprop == fprop && !subject->sites[i].is_settled)
            return true;
    return false;
}

static void open_linear(const Search *s, int index) {
    const Audit *audit = s->audit;
    Linear *linear = &s->linears[index];
    const Site *site = linear->site = &audit->subject.sites[index];
    if (!is_open(&audit->subject, index))
        return;
    Tensor x = trial_tensor(&audit->twin, audit->twin.sites[index].operands[MATMUL_A].tensor);
    Tensor w = trial_tensor(&audit->twin, audit->twin.sites[index].operands[MATMUL_B].tensor);
    double depth = x.rank ? (double)max64(x.shape[x.rank - 1], 1) : 1;
    linear->flops =
        fmax(2 * (double)tensor_count(&x) * (double)tensor_count(&w) / depth / (double)max64(site->groups, 1), 1);
    linear->input_amax = ldexp(tensor_amax(audit->simd, &x), audit->model.plan->options.margin);
    Recipes recipes = recipes_for(s, site);
    for (const Recipe *recipe = recipes.items; recipe < recipes.items + recipes.count; recipe++) {
        if (takes_static_scale(audit, *recipe) && !(linear->input_amax > 0))
            continue; /* these data give it no scale */
        if (audit->options.storable && !is_storable(audit, site, *recipe, (int64_t)depth))
            continue;
        bool has_both = has_fast_sums(s, *recipe) && !audit->model.plan->options.no_fast_accum;
        add_option(s, linear, (Option){*recipe, .is_fast = has_both}, 1);
        if (has_both && !audit->options.storable && !audit->options.budget_bytes)
            add_option(s, linear, (Option){*recipe, .is_fast = false}, PRECISE_SURCHARGE);
    }
    add_option(s, linear, (Option){RECIPE_NONE}, 1);
    for (int i = 0; i < linear->option_count; i++)
        linear->chosen = linear->options[i].price < linear->options[linear->chosen].price ? i : linear->chosen;
}

/* Each linear starts with its cheapest option. */
static Status open_search(Audit *audit, Search *s) {
    *s = (Search){audit};
    while (s->linear_count < audit->subject.site_count && audit->subject.sites[s->linear_count].role == GEMM_FPROP)
        s->linear_count++;
    s->linears = NEW(audit->arena, Linear, s->linear_count);
    TRY(check_formats(s));
    list_recipes(s);
    for (int i = 0; i < s->linear_count; i++)
        open_linear(s, i);
    return OK;
}

/* A NaN or an infinity becomes a cost that can be added and sorted. */
static double tamed(double cost) {
    return cost < COST_OF_NAN ? cost : COST_OF_NAN;
}

/* The accumulator's noise is priced like that of the casts, in proportion. */
static void add_effect(const Search *s, Option *option, const Site *site, const Effect *effect, double weight) {
    double sum_noise = option->is_fast && site->role == GEMM_FPROP ? effect->fast_noise : effect->precise_noise;
    option->cast_cost += tamed(weight * effect->cost);
    if (s->has_fast_sums && sum_noise > 0 && effect->noise > 0)
        option->sum_cost += tamed(weight * effect->cost * sum_noise / effect->noise);
}

/* In training, forward and backward have costs of different kinds, and weigh the same in all. */
static Status price_options(Search *s) {
    Audit *audit = s->audit;
    int count = audit->subject.site_count;
    Effect(*effects)[MOST_RECIPES] = arena_alloc(audit->arena, (size_t)count, sizeof *effects);
    Costs totals = {0};
    for (int i = 0; i < count; i++) {
        const Site *site = &audit->subject.sites[i];
        audit_progress(audit, "budget: each linear's options", i, count);
        if (!site->is_settled)
            TRY(try_recipes(audit, i, recipes_for(s, site).items, recipes_for(s, site).count, effects[i]));
        totals.in[direction_of(site)] += tamed(effects[i][0].cost);
    }
    for (int i = 0; i < count; i++) {
        const Site *site = &audit->subject.sites[i];
        Linear *linear = &s->linears[site->fprop];
        double total = totals.in[direction_of(site)];
        Recipes recipes = recipes_for(s, site);
        for (Option *option = linear->options; option < linear->options + linear->option_count; option++)
            for (int r = 0; r < recipes.count && total > 0; r++)
                if (recipes.items[r] == option->recipe)
                    add_effect(s, option, site, &effects[i][r], 1 / total);
    }
    return OK;
}

static double cost_of(const Option *option) {
    return option->cast_cost + option->sum_cost;
}

/* The lower convex hull of a linear's options, on which each move gains less than the last. It ends wide. */
static void add_moves(Search *s, Linear *linear) {
    double last_gain = INFINITY;
    for (const Option *from = linear->options; linear->option_count && from->recipe != RECIPE_NONE;) {
        Move best = {linear, .order = s->ladder.count, .gain = -INFINITY};
        for (int i = 0; i < linear->option_count; i++) {
            const Option *to = &linear->options[i];
            double gain = (cost_of(from) - cost_of(to)) / (to->price - from->price);
            if (to->price > from->price && gain >= best.gain)
                best = (Move){linear, i, best.order, gain};
        }
        last_gain = best.gain = fmin(best.gain, last_gain);
        PUSH(s->audit->arena, s->ladder, best);
        from = &linear->options[best.to];
    }
}

static int by_gain(const void *a, const void *b) {
    const Move *left = a, *right = b;
    return left->gain != right->gain ? (left->gain < right->gain) - (left->gain > right->gain)
                                     : left->order - right->order;
}

static void climb(Search *s, int rung) {
    for (int i = 0; i < s->linear_count; i++)
        s->linears[i].chosen = 0;
    for (int i = 0; i < rung; i++)
        s->ladder.items[i].linear->chosen = s->ladder.items[i].to;
}

static bool is_static(const Search *s, const Linear *linear) {
    return takes_static_scale(s->audit, linear->options[linear->chosen].recipe);
}

typedef VEC(char) Letters;

static void append(Arena *arena, Letters *letters, const char *text) {
    for (; *text; text++)
        PUSH(arena, *letters, *text);
}

/* A blank, or a `#` that would start a comment, cannot be written, and `?` matches it. */
static void append_name(Arena *arena, Letters *letters, const char *name, int width) {
    int end = letters->count + width;
    for (const char *at = name; *at; at++)
        PUSH(arena, *letters, strchr(" \t\r\n", *at) || (at == name && *at == '#') ? '?' : *at);
    do
        PUSH(arena, *letters, ' ');
    while (letters->count < end);
}

static const char *write_choices(const Search *s, const char *heading) {
    Arena *arena = s->audit->arena;
    Letters text = {0};
    int width = 0;
    for (int i = 0; i < s->linear_count; i++)
        width = (int)max64(width, (int64_t)strlen(s->linears[i].site->linear) + 2);
    append(arena, &text, heading);
    if (s->audit->model.plan->options.precision.text)
        append(arena, &text, arena_format(arena, "%s\n", s->audit->model.plan->options.precision.text));
    for (const Linear *linear = s->linears; linear < s->linears + s->linear_count; linear++) {
        if (!linear->option_count)
            continue;
        const Option *option = &linear->options[linear->chosen];
        append_name(arena, &text, linear->site->linear, width);
        append(arena, &text, recipe_names[option->recipe]);
        if (has_fast_sums(s, option->recipe) && !option->is_fast && !s->audit->options.storable)
            append(arena, &text, " accumulate=precise");
        if (is_static(s, linear))
            append(arena, &text, phrase(" input_amax=%.9g", (float)fmin(linear->input_amax, FLT_MAX)).text);
        append(arena, &text, "\n");
    }
    PUSH(arena, text, '\0');
    return text.items;
}

/* An audit sums in FP32, so the accumulator's share is added to what a run measures. */
static Status measure_choices(const Search *s, double *error) {
    Audit *audit = s->audit;
    TRY(audit_try(audit, &audit->other, (Setup){TRIAL_OUTCOME, .precision = write_choices(s, "")}));
    double casts = 0, sums = 0;
    for (const Linear *linear = s->linears; linear < s->linears + s->linear_count; linear++) {
        casts += linear->options[linear->chosen].cast_cost;
        sums += linear->options[linear->chosen].sum_cost;
    }
    Costs costs = trial_costs(audit, &audit->other);
    Direction direction = last_direction(&audit->model);
    *error = error_of_cost(audit, costs.in[direction] * (1 + noise_share(sums, casts)), direction);
    return OK;
}

static Status measure_rung(Search *s, int rung, double *error) {
    climb(s, rung);
    return measure_choices(s, error);
}

static Status bisect(Search *s, int *rung, double *error) {
    Audit *audit = s->audit;
    double budget = audit->options.budget;
    int runs = 2 + (int)ceil(log2(s->ladder.count + 1)), done = 0, too_low = 0;
    audit_progress(audit, "budget: runs", done++, runs);
    *rung = 0;
    TRY(measure_rung(s, *rung, error));
    if (budget == 0 || *error <= budget)
        return OK;
    audit_progress(audit, "budget: runs", done++, runs);
    *rung = s->ladder.count;
    TRY(measure_rung(s, *rung, error));
    if (!(*error <= budget))
        return FAIL(
            audit->diag, ERR_DATA,
            "the budget of %g cannot be met: with every linear that it may choose left wide, the error is still %.3g",
            budget, *error);
    while (*rung - too_low > 1) {
        int middle = (too_low + *rung) / 2;
        double found;
        audit_progress(audit, "budget: runs", done++, runs);
        TRY(measure_rung(s, middle, &found));
        if (found <= budget) {
            *rung = middle;
            *error = found;
        } else {
            too_low = middle;
        }
    }
    return OK;
}

static Status meet_error(Search *s, double *error) {
    for (int i = 0; i < s->linear_count; i++)
        add_moves(s, &s->linears[i]);
    if (s->ladder.count)
        qsort(s->ladder.items, (size_t)s->ladder.count, sizeof(Move), by_gain);
    int rung;
    TRY(bisect(s, &rung, error));
    climb(s, rung);
    return OK;
}

/* As the plan with these choices reports them. */
static Status weigh_choices(const Search *s, int64_t *bytes) {
    Audit *audit = s->audit;
    TRY(trial_compile(&audit->other, audit->arena, &audit->model,
                      (Setup){TRIAL_OUTCOME, .precision = write_choices(s, "")}, audit->diag));
    *bytes = strtoll(plan_option(audit->other.plan, "weight_bytes"), NULL, 10);
    return OK;
}

Phrase decimal_size(int64_t bytes) {
    static const char *const units[] = {"kB", "MB", "GB", "TB"};
    int64_t step = 10;
    int unit = 0;
    for (; bytes >= step * 100000 && unit + 1 < COUNT_OF(units); unit++)
        step *= 1000;
    return phrase("%.2f %s", (double)ceil_div(bytes, step) / 100, units[unit]);
}

/* From the cheapest choices. */
static Status find_spare_bytes(const Search *s, int64_t *spare) {
    int64_t budget = s->audit->options.budget_bytes, least;
    TRY(weigh_choices(s, &least));
    *spare = budget - least;
    return *spare >= 0 ? OK
                       : FAIL(s->audit->diag, ERR_DATA,
                              "the budget of %" PRId64 " bytes cannot be met: with each linear that it may choose at "
                              "its smallest, the weights still take %s (%" PRId64 " bytes)",
                              budget, decimal_size(least).text, least);
}

Status check_budget_of_bytes(Audit *audit) {
    Search s;
    TRY(open_search(audit, &s));
    return find_spare_bytes(&s, &(int64_t){0});
}

/* The move that saves the most error for each byte, among those that fit. Where the data show no error, a wider option
 * is still the safer one. */
static Move best_move_within(const Search *s, double spare) {
    Move best = {.gain = -1};
    for (Linear *linear = s->linears; linear < s->linears + s->linear_count; linear++)
        for (int i = 0; i < linear->option_count; i++) {
            const Option *from = &linear->options[linear->chosen], *to = &linear->options[i];
            double saved = cost_of(from) - cost_of(to), extra = to->price - from->price, gain = saved / fmax(extra, 1);
            if (extra <= spare && (saved > 0 || (saved == 0 && extra > 0)) && gain > best.gain)
                best = (Move){linear, i, .gain = gain};
        }
    return best;
}

static Status meet_bytes(Search *s, double *error) {
    int64_t spare;
    TRY(find_spare_bytes(s, &spare));
    for (Move move; (move = best_move_within(s, (double)spare)).linear; move.linear->chosen = move.to)
        spare -= (int64_t)(move.linear->options[move.to].price - move.linear->options[move.linear->chosen].price);
    audit_progress(s->audit, "budget: runs", 0, 1);
    return measure_choices(s, error);
}

static void count_choices(const Search *s, Selection *selection) {
    double all = 0, fp8 = 0, fp4 = 0;
    for (const Linear *linear = s->linears; linear < s->linears + s->linear_count; linear++) {
        const Option *option = &linear->options[linear->chosen];
        if (!linear->option_count)
            continue;
        all += linear->flops;
        if (option->recipe != RECIPE_NONE)
            *(is_fp4(option->recipe) ? &fp4 : &fp8) += linear->flops;
        selection->linears[option->recipe]++;
        selection->static_linears += is_static(s, linear);
        selection->fast_linears += option->is_fast;
    }
    selection->fp8_share = noise_share(fp8, all);
    selection->fp4_share = noise_share(fp4, all);
    selection->had_fp4 = is_fp4(s->recipes[0]);
}

Phrase shares_of_flops(const Selection *selection) {
    Phrase text = phrase("%.1f%% of these linears' FLOPs in FP8", 100 * selection->fp8_share);
    if (selection->had_fp4)
        phrase_append(&text, " and %.1f%% in FP4", 100 * selection->fp4_share);
    return text;
}

Status choose_precision(Audit *audit) {
    if (!audit->twin_is_finite)
        return FAIL(audit->diag, ERR_DATA,
                    "no precision can be chosen on these inputs: even in FP32 they give a NaN or an infinity; an audit "
                    "without a budget finds the first");
    Search s;
    Selection *selection = &audit->selection;
    TRY(open_search(audit, &s));
    TRY(price_options(&s));
    TRY((audit->options.budget_bytes ? meet_bytes : meet_error)(&s, &selection->error));
    TRY(weigh_choices(&s, &selection->weight_bytes));
    count_choices(&s, selection);
    selection->text = write_choices(&s, phrase("# For --precision%s. On the audited data, the %s is %.3g, with %s.\n",
                                               audit->model.plan->options.weights_only ? " and --weights-only" : "",
                                               error_name(audit, last_direction(&audit->model)), selection->error,
                                               shares_of_flops(selection).text)
                                            .text);
    return OK;
}
