#include "codegen/schedule.h"

/* In launches: how far one stream may run ahead of another. Whatever lies between them cannot share memory. */
enum { MOST_LEAD = 16 };

/* For each stream, the last launch that is known to have ended. */
typedef struct Clock {
    int32_t ended[MAX_STREAMS];
} Clock;

static void advance(Clock *clock, const Clock *other) {
    for (int s = 0; s < MAX_STREAMS; s++)
        clock->ended[s] = (int32_t)max64(clock->ended[s], other->ended[s]);
}

static Clock clock_at(int32_t launch) {
    Clock clock;
    for (int s = 0; s < MAX_STREAMS; s++)
        clock.ended[s] = launch;
    return clock;
}

/* A stream on which the launch would wait for nothing more than it must; failing that, the one idle for longest. */
static int choose_stream(const Clock *needed, const Clock *last, int streams) {
    int oldest = 0;
    for (int s = 0; s < streams; s++) {
        if (last->ended[s] <= needed->ended[s])
            return s;
        oldest = last->ended[s] < last->ended[oldest] ? s : oldest;
    }
    return oldest;
}

static void assign_streams(const Graph *g, Launch *launches, int count, int streams) {
    Clock *after = NEW(g->arena, Clock, count), last = clock_at(NONE), far_behind = last;
    for (int index = 0, stage_start = 0; index < count; index++) {
        Launch *launch = &launches[index];
        if (launch->stage != launches[stage_start].stage) {
            stage_start = index;
            last = clock_at(index - 1);
        }
        Clock needed = clock_at(stage_start - 1);
        for (int p = 0; p < launch->producers.count; p++)
            advance(&needed, &after[launch->producers.items[p]]);
        /* Weights do not wait for each other, so on several streams none could reuse another's large temporaries. */
        int stream = launch->stream = launch->communicates
                                          ? streams
                                          : choose_stream(&needed, &last, launch->stage == STAGE_PREPARE ? 1 : streams);
        if (streams > 1 && index - MOST_LEAD >= stage_start && !launches[index - MOST_LEAD].communicates)
            advance(&far_behind, &after[index - MOST_LEAD]);
        advance(&needed, &far_behind);
        Clock known = last.ended[stream] >= stage_start ? after[last.ended[stream]] : clock_at(stage_start - 1);
        for (int s = 0; s < MAX_STREAMS; s++)
            launch->waits[s] = needed.ended[s] > known.ended[s] ? needed.ended[s] : NONE;
        advance(&known, &needed);
        known.ended[stream] = last.ended[stream] = launch->concurrent_until = index;
        after[index] = known;

        for (int s = 0; s <= streams; s++)
            for (int other = known.ended[s] + 1; other <= last.ended[s]; other++)
                if (launches[other].stream == s)
                    launches[other].concurrent_until = index;
    }
}

Schedule schedule_regions(const Graph *g, int streams, int tp, int dp) {
    Schedule schedule = {.lifetimes = NEW(g->arena, Lifetime, g->region_count + 1)};
    list_launches(g, tp, dp, &schedule);
    if (tp * dp > 1)
        order_for_overlap(g, &schedule);
    assign_streams(g, schedule.launches.items, schedule.launches.count, streams);
    for (int index = schedule.launches.count - 1; index >= 0; index--) {
        const Launch *launch = &schedule.launches.items[index];
        Lifetime *lifetime = &schedule.lifetimes[launch->region];
        if (launch->kind == LAUNCH_REGION)
            *lifetime = (Lifetime){index, (int32_t)max64(lifetime->last, launch->concurrent_until)};
    }
    return schedule;
}
