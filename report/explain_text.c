/* A plan as a report for people: its kernels by stage, the estimate, its memory and the remarks of the passes. */
#include <inttypes.h>
#include <math.h>

#include "base/precision.h"
#include "base/printout.h"
#include "report/explain.h"
#include "report/footprint.h"
#include "report/roofline.h"
#include "runtime/simd/kernel_sets.h"

enum { OPS_COLUMN = 60 };

typedef struct Subject {
    const Plan *plan;
    Cluster stated;
    Estimate estimate;
    ClusterEstimate on_cluster;
    char **text;
    Diag *diag;
} Subject;

static void print_choice(FILE *out, const Plan *plan, const PlanKernel *kernel) {
    fprintf(out, "%*sby %s", OPS_COLUMN, "", implementation_info[kernel->implementation].title);
    if (kernel_has_fallback(kernel))
        fprintf(out, ", or failing that by %s", implementation_info[kernel->fallback].title);
    Implementation refuser;
    Phrase reason;
    for (const char *list = plan_text(plan, kernel->refusals); next_refusal(&list, &refuser, &reason);)
        fprintf(out, "; not %s: %s", implementation_info[refuser].name, reason.text);
    fputc('\n', out);
}

static void print_kernel(FILE *out, const Plan *plan, const PlanKernel *kernel, const KernelEstimate *cost, int first) {
    fprintf(out, "%4d  %10s %12s %10s %-8s %-9s ", kernel_number(plan, kernel), bytes_text(cost->bytes).text,
            flops_text(cost->flops).text, seconds_text(cost->seconds).text, limit_names[cost->limit],
            plan_place_text(plan, kernel->line).text);
    for (const char *letter = plan_text(plan, kernel->ops); *letter; letter++)
        fprintf(out, *letter == ' ' ? " +%c" : "%c", *letter);
    if (kernel->kind == KERNEL_COLLECTIVE)
        fprintf(out, " of %s over (%s), sending %s", dtype_names[kernel_sent_type(plan, kernel)],
                mesh_axes_text(mesh_spanned(plan_mesh(plan), kernel->collective.over)).text,
                bytes_text(kernel_sent_bytes(plan, kernel)).text);
    if (kernel->chunk.count > 1)
        fprintf(out, "  [chunk %d of %d]", kernel->chunk.index + 1, kernel->chunk.count);
    if (kernel_is_idle_in_step(plan, kernel))
        fprintf(out, "  (only without backward)");
    if (kernel->stream)
        fprintf(out, "  (on stream %d)", kernel->stream);
    for (int s = 0; s < MAX_STREAMS; s++)
        if (kernel->waits[s] != NONE && plan->kernels.items[kernel->waits[s]].kind == KERNEL_COLLECTIVE)
            fprintf(out, "  (waits for %d)", kernel->waits[s] - first + 1);
    fputc('\n', out);
    if (kernel->kind == KERNEL_GEMM && kernel->chunk.index == 0)
        fprintf(out, "%*s%s of %s\n", OPS_COLUMN, "", gemm_role_names[kernel->gemm.role],
                gemm_text(plan, &kernel->gemm).text);
    if (kernel_reads_cache(kernel)) {
        Sequences s = attention_sequences(plan, kernel);
        fprintf(out, "%*sfor %.0f sequence%s with a context of %.0f tokens, %.0f of them new\n", OPS_COLUMN, "",
                s.count, s.count == 1 ? "" : "s", s.context, s.tokens);
    }
    if (kernel->implementation != BY_DEFAULT && kernel->chunk.index == 0)
        print_choice(out, plan, kernel);
}

static void print_stage(FILE *out, const Subject *s, const PlanVariant *variant, Stage stage, const char *title) {
    int first = variant->stage_start[stage], count = variant->stage_start[stage + 1] - first;
    if (count)
        fprintf(out, "\n%s: %d kernel%s\n%16s %12s %10s %s\n", title, count, count == 1 ? "" : "s", "bytes", "FLOPs",
                "estimate", "limit");
    for (int i = 0; i < count; i++)
        print_kernel(out, s->plan, &s->plan->kernels.items[first + i], &s->estimate.kernels[first + i], first);
}

static void print_kernels(FILE *out, const Subject *s) {
    const Plan *plan = s->plan;
    const PlanVariant *cold = plan_find_variant(plan, GUARD_COLD), *few = plan_find_variant(plan, GUARD_FEW_ROWS);
    for (Stage stage = 0; stage < STAGE_COUNT; stage++)
        print_stage(out, s, plan_steady_variant(plan), stage, stage_titles[stage]);
    if (few)
        print_stage(out, s, few, STAGE_FORWARD,
                    phrase("Forward, where %s <= %d", plan_extent_text(plan, few->guard.few_rows).text, FEW_ROWS).text);
    fprintf(out, "\nA step has %.3g GFLOP in GEMMs and attention.\n", plan_step_flops(plan) / 1e9);
    if (!plan_architecture(plan))
        fprintf(out, "On this machine it would run on the %s kernels, which sum %s %s.\n", kernel_set(0)->name,
                recipes_codes(precision_decode(plan_option(plan, "summary_facts")).recipes),
                kernel_set(0)->gemms[0]->sums_integers ? "as integers" : "in FP32");
    if (!cold)
        return;
    fprintf(out, "Delayed scales take the %s of the last %d amaxes, with a margin of %d.\n",
            amax_rule_names[plan->options.amax_compute_algo], plan->options.amax_history_len, plan->options.margin);
    fprintf(out, "Until every amax history has an entry, a step takes its amaxes first, in %d kernels.\n",
            cold->stage_start[STAGE_COUNT] - cold->stage_start[STAGE_FORWARD]);
}

static void print_estimate(FILE *out, const Plan *plan, const Estimate *estimate) {
    fprintf(out, "\nRoofline estimate, not a measurement, for %s\n", machine_text(estimate->machine).text);
    fprintf(out, "%12s  a step, at the dims' bounds\n", seconds_text(estimate->step_seconds).text);
    if (plan_optimizes(plan))
        fprintf(out, "%12s  the optimizer\n", seconds_text(estimate->stage_seconds[STAGE_OPTIMIZE]).text);
    for (int i = 0; i < estimate->slow_linears.count; i++)
        fprintf(out, "%s  %-9s %s\n", i ? "" : "By that estimate FP8 will not pay in time at these shapes\n",
                plan_place_text(plan, estimate->slow_linears.items[i].line).text,
                slow_linear_text(plan, &estimate->slow_linears.items[i]).text);
}

static void print_memory(FILE *out, const Plan *plan) {
    Footprint footprint = plan_footprint(plan);
    fprintf(out, "\nMemory%s, at the dims' bounds\n", plan_ranks(plan, AXES_ALL) > 1 ? " of one rank" : "");
    for (Purpose purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        if (footprint.bytes[purpose])
            fprintf(out, "%12s  %s\n", bytes_text(footprint.bytes[purpose]).text, purpose_title(plan, purpose));
    fprintf(out, "%12s  in all\n", bytes_text(footprint.total).text);
}

static Phrase hop_text(Hop hop) {
    return phrase("%g GB/s and %g us a hop", hop.rate / 1e9, hop.latency * 1e6);
}

static void print_traffic(FILE *out, const ClusterEstimate *e) {
    if (e->traffic.count)
        fprintf(out, "  %-28s %5s %9s %11s %10s %10s\n", "collectives of a step", "nodes", "launches", "sent", "time",
                "exposed");
    for (int i = 0; i < e->traffic.count; i++) {
        const Traffic *t = &e->traffic.items[i];
        fprintf(out, "  %-28s %5d %9" PRId64 " %11s %10s %10s\n",
                phrase("%s over (%s)", collective_names[t->kind], mesh_axes_text(t->over).text).text, t->nodes,
                t->launches, bytes_text((int64_t)fmin(t->sent_bytes, 0x1p62)).text, seconds_text(t->seconds).text,
                seconds_text(t->exposed_seconds).text);
    }
}

static void print_cluster(FILE *out, const Plan *plan, const ClusterEstimate *e) {
    const Cluster *c = &e->cluster;
    int ranks = plan_ranks(plan, AXES_ALL);
    int64_t memory = plan_footprint(plan).total;
    fprintf(
        out,
        "\nCluster estimate, not a measurement: %d rank%s, up to %d on a node, with kernels at %g%% of the roofline\n",
        ranks, ranks == 1 ? "" : "s", c->network.ranks_per_node, 100 * c->efficiency);
    if (ranks > 1)
        fprintf(out, "Each rank has %s within a node, and %s between nodes\n", hop_text(c->network.within).text,
                hop_text(c->network.between).text);
    fprintf(out, "%12s  a step of %d micro-batch%s%s: %.0f tokens/s and %s/s on each rank\n",
            seconds_text(e->seconds).text, c->micro_batches, c->micro_batches == 1 ? "" : "es",
            plan_optimizes(plan) ? " and the optimizer" : "", e->tokens / e->seconds,
            flops_text(e->flops / e->seconds).text);
    if (ranks > 1)
        fprintf(out, "%12s  of that is communication that no kernel hides\n", seconds_text(e->exposed_seconds).text);
    if (c->memory_bytes)
        fprintf(out, "%12s  of memory on each rank, which %s in %s\n", bytes_text(memory).text,
                memory <= c->memory_bytes ? "fits" : "does not fit", bytes_text(c->memory_bytes).text);
    print_traffic(out, e);
}

typedef enum Outcome { MISSED, APPLIED } Outcome; /* the values of a remark's `applied` */

static void print_remarks(FILE *out, const Plan *plan, Outcome outcome, const char *title) {
    for (const PlanRemark *remark = plan->remarks.items; remark < plan->remarks.items + plan->remarks.count; remark++) {
        if (remark->applied != (int32_t)outcome)
            continue;
        fprintf(out, "%s  %-13s %-9s %s%s\n", title, plan_text(plan, remark->pass),
                plan_place_text(plan, remark->line).text, plan_text(plan, remark->text),
                remark->count > 1 ? phrase(" (%d times)", remark->count).text : "");
        title = "";
    }
}

static bool print_explanation(FILE *out, const void *subject) {
    const Subject *s = subject;
    fprintf(out, "%s: %s\n", plan_option(s->plan, "file"), settings_text(s->plan).text);
    print_kernels(out, s);
    print_estimate(out, s->plan, &s->estimate);
    print_memory(out, s->plan);
    if (s->on_cluster.is_of_interest && s->on_cluster.seconds > 0)
        print_cluster(out, s->plan, &s->on_cluster);
    print_remarks(out, s->plan, APPLIED, "\nWhat the passes did\n");
    print_remarks(out, s->plan, MISSED, "\nWhat they did not do, and why\n");
    return true;
}

static Status explain_in_arena(Arena *arena, void *subject) {
    Subject *s = subject;
    Network network = settle_cluster(s->plan, s->stated).network;
    s->estimate = estimate_plan(arena, s->plan, &network);
    s->on_cluster = estimate_on_cluster(arena, s->plan, s->stated, &s->estimate);
    return printout(print_explanation, s, s->text, s->diag);
}

Status explain_text(const Plan *plan, Cluster stated, char **text, Diag *diag) {
    return arena_run(explain_in_arena, &(Subject){plan, stated, .text = text, diag}, diag);
}
