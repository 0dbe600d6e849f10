/* Gives the linears what the options and a precision file ask for, as if the spec had.
 *
 *     layers.*.weight      rowwise     wgrad_recipe=none
 *     layers.3.up.weight   tensorwise  accumulate=precise  input_amax=12.5    # the last line that matches wins
 *
 * A glob passes over a linear whose recipe the spec sets, such as an output head. Its full name overrides the spec. */
#include <float.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "passes/recipes.h"

static const char blanks[] = " \t\r";

typedef struct Rule {
    const char *pattern;
    int line;
    int32_t recipe, format, accumulate, gemm_recipes[GEMM_ROLE_COUNT];
    double input_amax;
} Rule;

#define REFUSE(...) \
    FAIL(g->diag, ERR_FORMAT, "%s:%d: %s", cx->options.precision.name, rule->line, phrase(__VA_ARGS__).text)

/* NULL at the end of the line, or at a comment. */
static const char *next_word(Arena *arena, const char **rest) {
    const char *word = *rest + strspn(*rest, blanks);
    size_t length = *word == '#' ? 0 : strcspn(word, " \t\r\n");
    *rest = word + length;
    return length ? arena_string(arena, word, length) : NULL;
}

static Status read_word(const Graph *g, const PassContext *cx, const Rule *rule, const char *what, const char *word,
                        const char *const *names, int32_t *index) {
    *index = names_find(names, word);
    return *index != NONE ? OK : REFUSE("the %s must be %s, but it is '%.60s'", what, names_list(names).text, word);
}

static Status read_setting(const Graph *g, const PassContext *cx, Rule *rule, const char *word) {
    const char *format = setting_value(word, "format"), *accumulate = setting_value(word, "accumulate"),
               *amax = setting_value(word, "input_amax");
    for (GemmRole role = 0; role < GEMM_ROLE_COUNT; role++) {
        const char *recipe = setting_value(word, gemm_recipe_keys[role]);
        if (recipe)
            return read_word(g, cx, rule, gemm_recipe_keys[role], recipe, recipe_names, &rule->gemm_recipes[role]);
    }
    if (format)
        return read_word(g, cx, rule, "format", format, format_names, &rule->format);
    if (accumulate)
        return read_word(g, cx, rule, "accumulation", accumulate, accumulate_names, &rule->accumulate);
    if (!amax)
        return REFUSE("after the recipe can come format=, accumulate=, input_amax=, fprop_recipe=, dgrad_recipe= and "
                      "wgrad_recipe=, but not '%.60s'",
                      word);
    char *end;
    rule->input_amax = strtod(amax, &end);
    if (*end || !(rule->input_amax <= FLT_MAX && (float)rule->input_amax > 0))
        return REFUSE("input_amax must be a finite number above 0, but it is '%.60s'", amax);
    if (rule->recipe != RECIPE_TENSORWISE && rule->recipe != RECIPE_NVFP4)
        return REFUSE("input_amax gives one scale to a tensor, so it needs the recipe tensorwise or nvfp4");
    return is_training(cx) ? REFUSE("input_amax is a static scale, which is only for inference") : OK;
}

static Status read_rule(const Graph *g, const PassContext *cx, Rule *rule, const char *rest) {
    const char *word = next_word(g->arena, &rest);
    if (!word)
        return REFUSE("a recipe must follow '%.120s'", rule->pattern);
    TRY(read_word(g, cx, rule, "recipe", word, recipe_names, &rule->recipe));
    while ((word = next_word(g->arena, &rest)))
        TRY(read_setting(g, cx, rule, word));
    return OK;
}

typedef struct Linear {
    Node *node;
    Attrs of_spec;
} Linear;

static Status apply_rule(const Graph *g, const PassContext *cx, const Rule *rule, const Linear *linears, int count) {
    bool is_glob = strpbrk(rule->pattern, "*?[\\"), is_used = false;
    for (const Linear *linear = linears; linear < linears + count; linear++) {
        bool is_named = !strcmp(rule->pattern, linear->node->name);
        if (!is_named && (!is_glob || fnmatch(rule->pattern, linear->node->name, 0)))
            continue;
        is_used = true;
        if (!is_named && linear->of_spec.recipe)
            continue;
        Attrs *attrs = &linear->node->attrs;
        attrs->recipe = rule->recipe;
        attrs->format = rule->format ? rule->format : linear->of_spec.format;
        attrs->accumulate = rule->accumulate ? rule->accumulate : linear->of_spec.accumulate;
        attrs->value = rule->input_amax;
        for (GemmRole role = 0; role < GEMM_ROLE_COUNT; role++) {
            bool overrides = rule->gemm_recipes[role] || rule->recipe == RECIPE_NONE;
            attrs->gemm_recipes[role] = overrides ? rule->gemm_recipes[role] : linear->of_spec.gemm_recipes[role];
        }
        if (rule->input_amax > 0 && linear_recipe(cx, linear->node) != (Recipe)rule->recipe)
            return REFUSE("input_amax is for the recipe %s, but the fprop_recipe of '%.100s' is %s",
                          recipe_names[rule->recipe], linear->node->name,
                          recipe_names[linear_recipe(cx, linear->node)]);
    }
    if (is_used)
        return OK;
    Guess guess = {rule->pattern};
    for (int i = 0; i < count; i++)
        guess_consider(&guess, linears[i].node->name);
    return REFUSE("no linear matches '%.100s'%s", rule->pattern,
                  guess.best || !count
                      ? guess_hint(&guess).text
                      : phrase("; a linear has its weight's name, such as '%s'", linears->node->name).text);
}

/* A head is a linear that leads to no other. A router does, by way of the experts that it chooses. */
static void release_heads(Graph *g) {
    bool *leads_to_linear = NEW(g->arena, bool, g->nodes.count);
    for (Ref ref = g->nodes.count - 1; ref > 0; ref--) {
        Node *node = node_at(g, ref);
        bool is_linear = node->op == OP_MATMUL && !node->attrs.is_lora;
        node->attrs.is_head = is_linear && !leads_to_linear[ref] && node->attrs.recipe == RECIPE_NONE;
        if (node->attrs.is_head)
            node->attrs.recipe = RECIPE_UNSET;
        for (int i = 0; i < MAX_OPERANDS; i++)
            leads_to_linear[node->operands[i]] |= is_linear || leads_to_linear[ref];
    }
}

static void release_stored(Graph *g, const PassContext *cx) {
    Map released = {0};
    for (int i = 0; i < cx->stored_count; i++)
        if (cx->stored[i].is_followed)
            *map_name_slot(g->arena, &released, cx->stored[i].name) = i;
    for (Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++)
        if (node->op == OP_MATMUL && map_find_name(&released, node->name) != NONE)
            node->attrs.recipe = RECIPE_UNSET;
}

void pass_precision(Graph *g, PassContext *cx) {
    if (cx->options.quantize_head)
        release_heads(g);
    release_stored(g, cx);
    if (!cx->options.precision.text)
        return;
    VEC(Linear) linears = {0};
    for (Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++)
        if (node->op == OP_MATMUL && !node->attrs.is_lora)
            PUSH(g->arena, linears, (Linear){node, node->attrs});
    const char *rest = cx->options.precision.text;
    for (int line = 1; *rest; line++) {
        Rule rule = {next_word(g->arena, &rest), line};
        if (rule.pattern &&
            (read_rule(g, cx, &rule, rest) != OK || apply_rule(g, cx, &rule, linears.items, linears.count) != OK))
            return;
        rest += strcspn(rest, "\n");
        rest += *rest == '\n';
    }
}
