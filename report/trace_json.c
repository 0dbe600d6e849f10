/* A rank is a process. Its first thread shows the stages, and each stream is one more. Events are printed one at a
 * time, since a long trace as one tree would take a kilobyte for each. */
#include <stdlib.h>

#include "base/json.h"
#include "base/printout.h"
#include "report/explain.h"
#include "runtime/device/trace.h"

enum { DIGITS = 15 };

typedef struct Events {
    FILE *out;
    const Plan *plan;
    int rank;
    bool any, failed;
} Events;

static void print_event(Events *e, Json *event) {
    char *text = json_print(event, JSON_COMPACT);
    e->failed |= !text || fprintf(e->out, "%s\n%s", e->any ? "," : "", text) < 0;
    e->any = true;
    free(text);
    json_free(event);
}

/* Unique over all ranks. Track 0 is the stages', and the streams follow. */
static int thread_id(const Events *e, int track) {
    enum { IDS_A_RANK = 10 };
    return (e->rank + 1) * IDS_A_RANK + track;
}

static void print_name(Events *e, const char *kind, int track, Phrase name) {
    print_event(e, JSON_OBJECT({"ph", json_text("M")}, {"name", json_text(kind)}, {"pid", json_integer(e->rank + 1)},
                               {"tid", json_integer(thread_id(e, track))},
                               {"args", JSON_OBJECT({"name", json_text(name.text)})}));
}

/* Whole nanoseconds, so that a slice which starts as another ends is never taken to overlap it. */
static void print_slice(Events *e, int track, const char *name, const char *category, const Slice *slice, Json *args) {
    int64_t start = (int64_t)(slice->start * 1e9), end = (int64_t)(slice->end * 1e9);
    print_event(e, JSON_OBJECT({"ph", json_text("X")}, {"name", json_text(name)}, {"cat", json_text(category)},
                               {"pid", json_integer(e->rank + 1)}, {"tid", json_integer(thread_id(e, track))},
                               {"ts", json_real((double)start / 1e3, DIGITS)},
                               {"dur", json_real((double)(end - start) / 1e3, DIGITS)}, {"args", args}));
}

static void print_kernel(Events *e, const Slice *slice) {
    const PlanKernel *kernel = &e->plan->kernels.items[slice->kernel];
    PlanPlace place = plan_place(e->plan, kernel->line);
    Json *args = JSON_OBJECT({"kernel", json_integer(kernel_number(e->plan, kernel))},
                             {"layer", json_text(plan_text(e->plan, kernel->layer))}, {"file", json_text(place.file)},
                             {"line", json_integer(place.line)},
                             {"flops_at_bounds", json_real(kernel_flops(e->plan, kernel), DIGITS)});
    if (kernel->kind == KERNEL_GEMM)
        args = json_with(args, "linear", json_text(gemm_name(e->plan, &kernel->gemm).text));
    if (kernel->kind == KERNEL_COLLECTIVE)
        args = json_with(args, "sent_bytes_at_bounds", json_integer(kernel_sent_bytes(e->plan, kernel)));
    print_slice(e, kernel->stream + 1, kernel_title(e->plan, kernel).text,
                kernel->kind == KERNEL_COLLECTIVE ? "collective" : "kernel", slice, args);
}

/* The streams join at the end of a stage, so its slices lie together, but for results that trail into backward. */
static void print_rank(Events *e, const Slice *slices, int64_t count, int64_t dropped) {
    const PlanKernel *kernels = e->plan->kernels.items;
    print_name(e, "process_name", 0,
               phrase("rank %d%s", e->rank,
                      dropped ? phrase(" (no room for its last %lld kernels)", (long long)dropped).text : ""));
    print_name(e, "thread_name", 0, (Phrase){"stages"});
    bool named[MAX_STREAMS] = {0};
    for (int64_t first = 0, at = 0; first < count; first = at) {
        Slice whole = slices[first];
        Stage stage = kernels[whole.kernel].stage;
        for (; at < count && slices[at].call == whole.call && kernels[slices[at].kernel].stage <= (int32_t)stage;
             at++) {
            const PlanKernel *kernel = &kernels[slices[at].kernel];
            if (!named[kernel->stream])
                print_name(e, "thread_name", kernel->stream + 1, stream_title(kernel));
            named[kernel->stream] = true;
            print_kernel(e, &slices[at]);
            if (kernel->stage != (int32_t)stage)
                continue;
            whole.start = slices[at].start < whole.start ? slices[at].start : whole.start;
            whole.end = slices[at].end > whole.end ? slices[at].end : whole.end;
        }
        print_slice(e, 0, stage_names[stage], "stage", &whole, JSON_OBJECT({"call", json_integer(whole.call)}));
    }
}

static bool print_timeline(FILE *out, const void *subject) {
    const Timeline *timeline = subject;
    Events e = {out, timeline->plan};
    fputs("{\"traceEvents\": [", out);
    for (; e.rank < plan_ranks(e.plan, AXES_ALL) && !e.failed; e.rank++) {
        int64_t kept = min64(timeline->counts[e.rank], timeline->room);
        print_rank(&e, timeline->slices + e.rank * timeline->room, kept, timeline->counts[e.rank] - kept);
    }
    fputs("\n]}\n", out);
    return !e.failed;
}

Status timeline_json(const Timeline *timeline, char **text, Diag *diag) {
    return printout(print_timeline, timeline, text, diag);
}
