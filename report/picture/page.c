/* The page around the sections. */
#include <string.h>

#include "report/footprint.h"
#include "report/picture/picture.h"

extern const char embedded_page_css[], embedded_page_js[];

const char *const hue_names[HUE_COUNT] = {"gemm", "attention", "cast", "collective", "other"};

Hue kernel_hue(const Picture *p, const PlanKernel *kernel) {
    const char *ops = plan_text(p->plan, kernel->ops);
    switch ((KernelKind)kernel->kind) {
    case KERNEL_GEMM: return HUE_GEMM;
    case KERNEL_ATTENTION:
    case KERNEL_ATTENTION_GRAD: return HUE_ATTENTION;
    case KERNEL_COLLECTIVE: return HUE_COLLECTIVE;
    case KERNEL_ROWS:
    case KERNEL_SCATTER:
    case KERNEL_SORT:
    case KERNEL_PACK:
    case KERNEL_CACHE_SLOTS: break;
    }
    return strstr(ops, "quantize") || strstr(ops, "amax") || strstr(ops, "scale") ? HUE_CAST : HUE_OTHER;
}

/* A kernel without a region goes with the one before it. */
static Status fold_kernels(Picture *p) {
    p->hiding_kernel = arena_indices(p->g->arena, p->plan->kernels.count);
    for (int i = 0; i < p->starts[STAGE_COUNT]; i++) {
        const PlanKernel *kernel = &p->plan->kernels.items[i];
        if (kernel->region < 0 || kernel->region > p->g->region_count)
            return fail_stale(p->g->diag);
        bool follows = !kernel->region && i > p->starts[kernel->stage];
        p->hiding_kernel[i] = follows ? p->hiding_kernel[i - 1] : p->folding.hiding_region[kernel->region];
    }
    return OK;
}

static void draw_tile(Markup *html, Phrase figure, const char *meaning) {
    markup_print(html, "<div><b>%s</b>%s</div>", figure.text, meaning);
}

static void draw_heading(const Picture *p, const char *title) {
    const Plan *plan = p->plan;
    markup_print(p->html,
                 "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\"><meta name=\"viewport\" "
                 "content=\"width=device-width\">\n"
                 "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src "
                 "'unsafe-inline'; script-src 'unsafe-inline'\">\n"
                 "<title>%s - fuse8</title>\n<style>\n",
                 title);
    markup_include(p->html, embedded_page_css);
    markup_print(p->html, "</style></head>\n<body><header><h1>%s</h1><p>%s</p>\n<div class=\"tiles\">", title,
                 settings_text(plan).text);
    draw_tile(p->html, phrase("%d", p->starts[STAGE_OPTIMIZE] - p->starts[STAGE_FORWARD]), "kernels a step");
    draw_tile(p->html, flops_text(plan_step_flops(plan)), "in GEMMs and attention");
    draw_tile(p->html, seconds_text(p->estimate.step_seconds), "a step, by a roofline estimate");
    draw_tile(p->html, bytes_text(plan_footprint(plan).total), "of memory");
    markup_print(p->html, "</div></header>\n<nav><a href=\"#graph\">Graph</a><a href=\"#schedule\">Schedule</a><a "
                          "href=\"#memory\">Memory</a>"
                          "<a href=\"#error\">Error by layer</a><a href=\"#remarks\">Remarks</a></nav>\n");
}

typedef enum RemarkKind { REMARKS_APPLIED, REMARKS_MISSED } RemarkKind;

static void draw_remarks(const Picture *p, RemarkKind kind) {
    bool applied = kind == REMARKS_APPLIED;
    const Plan *plan = p->plan;
    markup_print(p->html, "<details><summary>%s</summary><table>\n",
                 applied ? "What the passes did" : "What they did not do, and why");
    for (const PlanRemark *remark = plan->remarks.items; remark < plan->remarks.items + plan->remarks.count; remark++)
        if (remark->applied == applied)
            markup_print(p->html, "<tr><td>%s<td class=\"place\">%s<td>%s <small>%s</small>\n",
                         plan_text(plan, remark->pass), plan_place_text(plan, remark->line).text,
                         plan_text(plan, remark->text),
                         remark->count > 1 ? phrase("%d times", remark->count).text : "");
    markup_print(p->html, "</table></details>\n");
}

/* Whoever has measured errors wants those first. */
Status draw_page(const Plan *plan, const char *title, const Graph *written, const Graph *fused,
                 const ErrorTable *errors, const char **html) {
    Markup page = {fused->arena};
    Picture p = {plan,
                 plan_steady_variant(plan)->stage_start,
                 fused,
                 fold_layers(written, fused),
                 estimate_plan(fused->arena, plan, &machine_of(plan)->network),
                 .html = &page};
    TRY(fold_kernels(&p));
    draw_heading(&p, title);
    if (errors->row_count)
        draw_errors(&page, errors);
    TRY(draw_graphs(&p));
    draw_schedule(&p);
    draw_memory(&p);
    if (!errors->row_count)
        draw_errors(&page, errors);
    markup_print(&page, "<section id=\"remarks\"><h2>Remarks</h2>\n");
    draw_remarks(&p, REMARKS_APPLIED);
    draw_remarks(&p, REMARKS_MISSED);
    markup_print(&page, "</section>\n<footer hidden></footer>\n<script>\n");
    markup_include(&page, embedded_page_js);
    markup_print(&page, "</script></body></html>\n");
    *html = markup_finish(&page);
    return OK;
}
