#include "report/playback.h"

#include <math.h>

#include "base/target.h"

static double end_of(const Played *played) {
    return played->start + played->seconds;
}

/* The chip is idle from `since` to `until`. Collectives run in order, so those under way are the last before `end`. */
static void expose(const Plan *plan, Played *times, int first, int end, double since, double until) {
    for (int i = end - 1; i >= first && until > since; i--) {
        if (plan->kernels.items[i].kind != KERNEL_COLLECTIVE)
            continue;
        times[i].exposed += fmax(fmin(end_of(&times[i]), until) - fmax(times[i].start, since), 0);
        until = fmin(until, times[i].start);
    }
}

/* When each is next free. */
typedef struct Clocks {
    double chip, link;
} Clocks;

/* Kernels on two streams share one chip, so at its peak rates they take turns. Only the collectives' stream works
 * beside them. A CPU hands each launch to that only when it comes to it. */
static void play_launch(const Plan *plan, Played *times, int first, int index, Clocks *clocks) {
    const PlanKernel *kernel = &plan->kernels.items[index];
    bool is_on_link = kernel->stream == target_at(plan->options.target)->streams;
    double start = is_on_link ? fmax(clocks->link, plan_architecture(plan) ? 0 : clocks->chip) : clocks->chip;
    for (const int32_t *awaited = kernel->waits; awaited < kernel->waits + MAX_STREAMS; awaited++)
        if (*awaited >= first)
            start = fmax(start, end_of(&times[*awaited]));
    times[index] = (Played){times[index].seconds, start};
    if (!is_on_link)
        expose(plan, times, first, index, clocks->chip, start);
    *(is_on_link ? &clocks->link : &clocks->chip) = end_of(&times[index]);
}

double play_stages(const Plan *plan, Stage first, Stage last, Played *times) {
    const PlanVariant *variant = plan_steady_variant(plan);
    const int32_t *starts = variant->stage_start;
    Clocks clocks = {0};
    for (Stage stage = first; stage <= last; stage++) {
        for (int i = starts[stage]; i < starts[stage + 1]; i++)
            play_launch(plan, times, starts[first], i, &clocks);
        clocks.link = fmax(clocks.link, clocks.chip);
        if (stage == STAGE_FORWARD && stage < last && variant->results_trail)
            continue;
        expose(plan, times, starts[first], starts[stage + 1], clocks.chip, clocks.link);
        clocks.chip = clocks.link;
    }
    return clocks.chip;
}
