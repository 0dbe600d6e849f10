/* Streams are assigned with vector clocks, so that a launch waits only for what it does not yet know to have ended. */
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

/* Collectives have the stream after the others. Weights do not wait for each other, so they are prepared on one: on
 * several, none could reuse another's large temporaries. */
static int stream_for(const Launch *launch, const Clock *needed, const Clock *last, int streams) {
    if (is_on_link(launch))
        return streams;
    return launch->stage == STAGE_PREPARE ? 0 : choose_stream(needed, last, streams);
}

/* What has been launched by `last`, and is not `known` to have ended, may run beside the launch `index`. */
static void note_concurrency(Launch *launches, int index, const Clock *known, const Clock *last, int streams) {
    launches[index].concurrent_until = index;
    for (int s = 0; s <= streams; s++)
        for (int other = known->ended[s] + 1; other <= last->ended[s]; other++)
            if (launches[other].stream == s)
                launches[other].concurrent_until = index;
}

/* What is known when the stage at `start` begins. The stream for collectives goes on into backward if the others have
 * waited for all on it that does not trail. */
static Clock join_streams(const Launch *launches, int start, const Clock *after, const Clock *last, int streams) {
    Clock joined = clock_at(start - 1);
    if (launches[start].stage != STAGE_BACKWARD)
        return joined;
    int first = start;
    while (first && launches[first - 1].stage == STAGE_FORWARD)
        first--;
    int32_t awaited = first - 1;
    for (int s = 0; s < streams; s++)
        if (last->ended[s] >= first)
            awaited = (int32_t)max64(awaited, after[last->ended[s]].ended[streams]);
    for (int index = awaited + 1; index < start; index++)
        if (launches[index].stream == streams && !launches[index].trails)
            return joined;
    if (awaited < last->ended[streams] && launches[last->ended[streams]].trails)
        joined.ended[streams] = awaited;
    return joined;
}

static void assign_streams(const Graph *g, Schedule *schedule, int streams) {
    Launch *launches = schedule->launches.items;
    int count = schedule->launches.count;
    Clock *after = NEW(g->arena, Clock, count); /* what is known once each launch has ended */
    Clock last = clock_at(NONE);                /* the latest launch on each stream */
    Clock joined = clock_at(NONE);              /* what is known when the stage begins */
    Clock far_behind = clock_at(NONE);          /* what lies more than MOST_LEAD back */
    for (int index = 0, stage_start = 0; index < count; index++) {
        Launch *launch = &launches[index];
        if (launch->stage != launches[stage_start].stage) {
            stage_start = index;
            joined = join_streams(launches, index, after, &last, streams);
            schedule->results_trail |= joined.ended[streams] < index - 1;
            last = clock_at(index - 1);
        }
        Clock needed = joined;
        for (int p = 0; p < launch->producers.count; p++)
            advance(&needed, &after[launch->producers.items[p]]);
        int stream = stream_for(launch, &needed, &last, streams);
        launch->stream = stream;
        if (streams > 1 && index - MOST_LEAD >= stage_start && !is_on_link(&launches[index - MOST_LEAD]))
            advance(&far_behind, &after[index - MOST_LEAD]);
        advance(&needed, &far_behind);

        Clock known = last.ended[stream] >= stage_start ? after[last.ended[stream]] : joined;
        for (int s = 0; s < MAX_STREAMS; s++)
            launch->waits[s] = needed.ended[s] > known.ended[s] ? needed.ended[s] : NONE;
        advance(&known, &needed);
        known.ended[stream] = last.ended[stream] = index;
        after[index] = known;
        note_concurrency(launches, index, &known, &last, streams);
    }
}

Schedule schedule_regions(const Graph *g, int streams) {
    Schedule schedule = {.lifetimes = NEW(g->arena, Lifetime, g->region_count + 1)};
    list_launches(g, &schedule);
    if (graph_ranks(g, AXES_ALL) > 1)
        order_for_overlap(g, &schedule);
    assign_streams(g, &schedule, streams);
    for (int index = schedule.launches.count - 1; index >= 0; index--) {
        const Launch *launch = &schedule.launches.items[index];
        Lifetime *lifetime = &schedule.lifetimes[launch->region];
        *lifetime = (Lifetime){index, (int32_t)max64(lifetime->last, launch->concurrent_until)};
    }
    return schedule;
}
