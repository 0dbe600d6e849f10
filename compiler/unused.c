#include "compiler/unused.h"

#include <string.h>

typedef struct Traits {
    bool has_experts, has_histories, has_transients, has_shards, has_offsets, sends_tokens;
} Traits;

static Traits find_traits(const Graph *g, const Plan *plan) {
    Traits traits = {0};
    for (const Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++)
        traits.has_experts |= node->op == OP_MATMUL && node->attrs.groups;
    for (const PlanTensor *tensor = plan->tensors.items; tensor < plan->tensors.items + plan->tensors.count; tensor++) {
        traits.has_histories |= tensor->role == ROLE_STATE;
        traits.has_transients |= tensor->transient;
        traits.has_offsets |= tensor->index_use == INDEX_OFFSETS_TO_LIMIT;
        traits.has_shards |= (tensor->sharded & AXES_TP) != 0;
    }
    for (const PlanKernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++)
        traits.sends_tokens |= kernel->kind == KERNEL_COLLECTIVE && kernel->collective.kind == COLLECTIVE_ALL_TO_ALL;
    return traits;
}

static void note(Phrase *list, const char *flag) {
    phrase_append(list, "%s%s", *list->text ? ", " : "", flag);
}

static void note_observers(Phrase *list, const Observers *observers, const Plan *plan) {
    if (!observers->dump != !observers->dump_after)
        note(list, observers->dump ? "dump" : "dump_after");
    if (observers->emit && !plan->modules.count)
        note(list, "--emit-cuda");
}

Phrase list_unused_options(const Options *given, const char *const *unread_defines, const Graph *forward,
                           const PassContext *cx, const Plan *plan) {
    const PrecisionFacts precision = precision_decode(plan_option(plan, "summary_facts"));
    Traits traits = find_traits(forward, plan);
    int32_t recipes = precision_recipes(&precision);
    bool has_fp8 = precision.recipes, in_backward = recipes & ~precision.recipes;
    bool casts = precision.with_inputs || precision.as_stored < precision.without_inputs || in_backward;
    bool has_mx = recipes & (1 << RECIPE_MXFP8 | 1 << RECIPE_MXFP8_32X32 | 1 << RECIPE_MXFP4);
    const struct {
        const char *name;
        bool applies;
    } rows[] = {
        {"recipe", given->recipe == RECIPE_NONE || recipes & 1 << given->recipe},
        {"fprop_recipe", given->fprop_recipe == RECIPE_NONE || recipes & 1 << given->fprop_recipe},
        {"dgrad_recipe", is_training(cx) && (given->dgrad_recipe == RECIPE_NONE || recipes & 1 << given->dgrad_recipe)},
        {"wgrad_recipe", is_training(cx) && (given->wgrad_recipe == RECIPE_NONE || recipes & 1 << given->wgrad_recipe)},
        {"no_fp8_wgrad", is_training(cx) && (recipes || cx->options.recipe != RECIPE_NONE)},
        {"format", casts && recipes & ~FP4_RECIPE_BITS},
        {"amax_compute_algo", traits.has_histories},
        {"amax_history_len", traits.has_histories},
        {"margin", traits.has_histories},
        {"no_fast_accum", has_fp8},
        {"strict", given->target != TARGET_CPU},
        {"mx_rounding", has_mx && casts},
        {"no_use_gmm_fp8", traits.has_experts && (recipes || cx->options.recipe != RECIPE_NONE)},
        {"zero_redundancy_weights", recipes || traits.has_transients},
        {"functional", given->optimizer == OPTIMIZER_NONE && given->tp * given->dp * given->ep == 1},
        {"weights_only", has_fp8},
        {"quantize_head", precision.has_fp8_head},
        {"tp", traits.has_shards},
        {"sequence_parallel", traits.has_shards},
        {"overlap_chunks", traits.has_shards || traits.sends_tokens},
        {"ep", traits.sends_tokens},
        {"loss_chunks", given->loss_chunks == 1 || forward->sizes->loss_chunks.count},
        {"packed", traits.has_offsets && given->optimizer != OPTIMIZER_NONE},
        {"moment_type", given->optimizer != OPTIMIZER_NONE},
        {"shard_optimizer", shards_optimizer(cx)},
        {"health", casts},
    };
    Phrase list = {""};
    for (const char *const *name = unread_defines; *name; name++)
        note(&list, phrase("-D %s", *name).text);
    for (int i = 0; i < COUNT_OF(rows); i++) {
        const OptionInfo *option = option_named(rows[i].name);
        if (!rows[i].applies &&
            strcmp(option_text(given, option).text, option_text(&default_options, option).text) != 0)
            note(&list, option->flag);
    }
    if (given->family.name && !cx->naming.count)
        note(&list, option_named("family")->flag);
    note_observers(&list, &cx->observers, plan);
    return list;
}
