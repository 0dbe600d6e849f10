#include "report/explain_words.h"

#include <inttypes.h>
#include <string.h>

const char *const stage_titles[STAGE_COUNT] = {"When the weights change", "Forward", "Backward", "State update",
                                               "Optimizer"};

Phrase bytes_text(int64_t bytes) {
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB"};
    double size = (double)bytes / 1024;
    int unit = 0;
    for (; size >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        size /= 1024;
    return bytes < 1024 ? phrase("%" PRId64 " B", bytes) : phrase("%.1f %s", size, units[unit]);
}

Phrase flops_text(double flops) {
    static const char prefixes[] = "kMGTP";
    int unit = 0;
    for (flops /= 1e3; flops >= 1e3 && prefixes[unit + 1]; unit++)
        flops /= 1e3;
    return flops > 0 ? phrase("%.1f %cFLOP", flops, prefixes[unit]) : (Phrase){"-"};
}

Phrase seconds_text(double seconds) {
    if (seconds < 1e-3)
        return phrase("%.1f us", seconds * 1e6);
    return seconds < 1 ? phrase("%.2f ms", seconds * 1e3) : phrase("%.2f s", seconds);
}

Phrase settings_text(const Plan *plan) {
    Phrase text = phrase("%s on %s, recipe %s", plan_trains(plan) ? "training" : "inference",
                         target_names[plan->options.target], recipe_names[plan->options.recipe]);
    const Recipe apart[] = {plan->options.fprop_recipe, plan->options.dgrad_recipe, plan->options.wgrad_recipe};
    for (GemmRole role = 0; role < GEMM_ROLE_COUNT && plan_trains(plan); role++)
        if (apart[role])
            phrase_append(&text, ", %s %s", gemm_role_names[role], recipe_names[apart[role]]);
    if (plan_ranks(plan, AXES_ALL) > 1)
        phrase_append(&text, ", %s", mesh_text(plan_mesh(plan)).text);
    for (const PlanDim *dim = plan->dims.items; dim < plan->dims.items + plan_given_dims(plan); dim++)
        phrase_append(&text, ", %s <= %" PRId64, plan_text(plan, dim->name), dim->bound);
    return text;
}

int kernel_number(const Plan *plan, const PlanKernel *kernel) {
    int index = (int)(kernel - plan->kernels.items);
    const PlanVariant *variant = plan->variants.items;
    while (variant + 1 < plan->variants.items + plan->variants.count && index >= variant->stage_start[STAGE_COUNT])
        variant++;
    return index - variant->stage_start[kernel->stage] + 1;
}

Phrase kernel_title(const Plan *plan, const PlanKernel *kernel) {
    Phrase title = kernel->kind == KERNEL_GEMM ? phrase("%s: ", gemm_role_names[kernel->gemm.role]) : (Phrase){""};
    for (const char *letter = plan_text(plan, kernel->ops); *letter; letter++)
        phrase_append(&title, *letter == ' ' ? " +%c" : "%c", *letter);
    if (kernel->chunk.count > 1)
        phrase_append(&title, " [chunk %d of %d]", kernel->chunk.index + 1, kernel->chunk.count);
    return title;
}

Phrase gemm_name(const Plan *plan, const PlanGemm *gemm) {
    Phrase name = {""};
    for (int i = 0; i < gemm_linears(gemm); i++)
        phrase_append(&name, "%s%s", i ? " + " : "", plan_text(plan, gemm_of_linear(gemm, i).linear));
    return name;
}

Phrase gemm_text(const Plan *plan, const PlanGemm *gemm) {
    Phrase repeats = gemm->is_batched     ? phrase(", %s times", plan_extent_text(plan, gemm->batches).text)
                     : gemm->groups.count ? phrase(", in %d groups", gemm->groups.count)
                                          : (Phrase){""};
    return phrase("%s: %s x %s, %s accumulation; m = %s, n = %s, k = %s%s", gemm_name(plan, gemm).text,
                  dtype_names[gemm->a_type], dtype_names[gemm->b_type], gemm->fast_accumulation ? "fast" : "precise",
                  plan_extent_text(plan, gemm->m).text, plan_extent_text(plan, gemm->n).text,
                  plan_extent_text(plan, gemm->k).text, repeats.text);
}

Phrase stream_title(const PlanKernel *kernel) {
    return kernel->kind == KERNEL_COLLECTIVE ? (Phrase){"collectives"} : phrase("stream %d", kernel->stream);
}

bool next_refusal(const char **list, Implementation *refuser, Phrase *reason) {
    const char *line = *list, *end = strchr(line, '\n'), *space = strchr(line, ' ');
    if (!end || !space || space > end)
        return false;
    *refuser = implementation_named(line, (size_t)(space - line));
    *reason = phrase("%.*s", (int)(end - space - 1), space + 1);
    *list = end + 1;
    return true;
}
