#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/cpu/cpu.h"
#include "runtime/explain.h"

static Phrase bytes_text(int64_t bytes) {
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB"};
    double size = (double)bytes / 1024;
    int unit = 0;
    for (; size >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        size /= 1024;
    return bytes < 1024 ? phrase("%" PRId64 " B", bytes) : phrase("%.1f %s", size, units[unit]);
}

static void print_heading(FILE *out, const Plan *plan) {
    fprintf(out, "%s: %s on %s, recipe %s", plan_option(plan, "file"), plan_trains(plan) ? "training" : "inference",
            plan_option(plan, "target"), plan_option(plan, "recipe"));
    if (plan_team_size(plan, TEAM_ALL) > 1)
        fprintf(out, ", tp %d, dp %d", plan_team_size(plan, TEAM_TENSOR), plan_team_size(plan, TEAM_DATA));
    for (int dim = 0; dim < plan_given_dims(plan); dim++)
        fprintf(out, ", %s <= %" PRId64, plan_text(plan, plan->dims.items[dim].name), plan->dims.items[dim].bound);
    fputc('\n', out);
}

static void print_gemm(FILE *out, const Plan *plan, const PlanGemm *gemm) {
    fprintf(out, "%16s%s of %s: %s x %s, %s accumulation; m = %s, n = %s, k = %s%s\n", "", gemm_role_names[gemm->role],
            plan_text(plan, gemm->linear), dtype_names[gemm->a_type], dtype_names[gemm->b_type],
            gemm->fast_accumulation ? "fast" : "precise", plan_extent_text(plan, gemm->m).text,
            plan_extent_text(plan, gemm->n).text, plan_extent_text(plan, gemm->k).text,
            gemm->groups.count ? phrase(", in %d groups", gemm->groups.count).text : "");
}

static void print_kernel(FILE *out, const Plan *plan, const PlanKernel *kernel, int first) {
    fprintf(out, "%4d  line %-4d ", (int)(kernel - plan->kernels.items) - first + 1, kernel->line);
    for (const char *letter = plan_text(plan, kernel->ops); *letter; letter++)
        fprintf(out, *letter == ' ' ? " +%c" : "%c", *letter);
    if (kernel->kind == KERNEL_COLLECTIVE)
        fprintf(out, " of %s over the %s, sending %s", dtype_names[kernel_sent_type(plan, kernel)],
                kernel->collective.team == TEAM_ALL ? "world"
                                                    : phrase("%s team", team_names[kernel->collective.team]).text,
                bytes_text(kernel_sent_bytes(plan, kernel)).text);
    if (kernel->chunk.count > 1)
        fprintf(out, "  [chunk %d of %d]", kernel->chunk.index + 1, kernel->chunk.count);
    if (kernel->stream)
        fprintf(out, "  (on stream %d)", kernel->stream);
    for (int s = 0; s < MAX_STREAMS; s++)
        if (kernel->waits[s] != NONE && plan->kernels.items[kernel->waits[s]].kind == KERNEL_COLLECTIVE)
            fprintf(out, "  (waits for %d)", kernel->waits[s] - first + 1);
    fputc('\n', out);
    if (kernel->kind == KERNEL_GEMM && kernel->chunk.index == 0)
        print_gemm(out, plan, &kernel->gemm);
}

static void print_stage(FILE *out, const Plan *plan, const PlanVariant *variant, Stage stage, const char *title) {
    int first = variant->stage_start[stage], count = variant->stage_start[stage + 1] - first;
    if (count)
        fprintf(out, "\n%s: %d kernel%s\n", title, count, count == 1 ? "" : "s");
    for (int i = 0; i < count; i++)
        print_kernel(out, plan, &plan->kernels.items[first + i], first);
}

static void print_kernels(FILE *out, const Plan *plan) {
    static const char *const titles[STAGE_COUNT] = {"When the weights change", "Forward", "Backward", "State update",
                                                    "Optimizer"};
    const PlanVariant *cold = plan_find_variant(plan, true, false), *few = plan_find_variant(plan, false, true);
    for (Stage stage = 0; stage < STAGE_COUNT; stage++)
        print_stage(out, plan, plan_steady_variant(plan), stage, titles[stage]);
    if (few)
        print_stage(out, plan, few, STAGE_FORWARD,
                    phrase("Forward, where %s <= %d", plan_extent_text(plan, few->guard.few_rows).text, FEW_ROWS).text);
    fprintf(out, "\nA step has %.3g GFLOP in GEMMs and attention.%s\n", plan_step_flops(plan) / 1e9,
            plan_architecture(plan) ? "" : " The CPU sums in FP32, whichever accumulation is chosen.");
    if (!cold)
        return;
    fprintf(out, "Delayed scales take the %s of the last %s amaxes, with a margin of %s.\n",
            plan_option(plan, "amax_compute_algo"), plan_option(plan, "amax_history_len"), plan_option(plan, "margin"));
    fprintf(out, "Until every amax history has an entry, a step takes its amaxes first, in %d kernels.\n",
            cold->stage_start[STAGE_COUNT] - cold->stage_start[STAGE_FORWARD]);
}

static void print_memory(FILE *out, const Plan *plan) {
    fprintf(out, "\nMemory, at the dims' bounds\n");
    fprintf(out, "%12s  workspace\n", bytes_text(plan_space_bytes(plan, SPACE_WORKSPACE)).text);
    fprintf(out, "%12s  saved for backward, on each tape\n", bytes_text(plan_space_bytes(plan, SPACE_SAVED)).text);
    fprintf(out, "%12s  prepared weights\n", bytes_text(plan_space_bytes(plan, SPACE_PREPARED)).text);
    fprintf(out, "%12s  scratch of each thread\n", bytes_text(cpu_scratch_bytes(plan)).text);
}

static void print_remarks(FILE *out, const Plan *plan, bool applied) {
    const char *title = applied ? "\nWhat the passes did\n" : "\nWhat they did not do, and why\n";
    for (const PlanRemark *remark = plan->remarks.items; remark < plan->remarks.items + plan->remarks.count; remark++) {
        if (remark->applied != applied)
            continue;
        fprintf(out, "%s  %-13s %-9s %s%s\n", title, plan_text(plan, remark->pass),
                remark->line ? phrase("line %d", remark->line).text : "", plan_text(plan, remark->text),
                remark->count > 1 ? phrase(" (%d times)", remark->count).text : "");
        title = "";
    }
}

Status explain_text(const Plan *plan, char **text, Diag *diag) {
    size_t size;
    *text = NULL;
    FILE *out = open_memstream(text, &size);
    if (!out)
        return FAIL_MEMORY(diag);
    print_heading(out, plan);
    print_kernels(out, plan);
    print_memory(out, plan);
    print_remarks(out, plan, true);
    print_remarks(out, plan, false);
    bool failed = ferror(out);
    if (!fclose(out) && !failed && *text)
        return OK;
    free(*text);
    *text = NULL;
    return FAIL_MEMORY(diag);
}
