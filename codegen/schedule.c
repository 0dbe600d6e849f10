#include "codegen/schedule.h"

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

static Clock clock_of_producers(const Graph *g, const Launch *launches, const Clock *after, int index,
                                int stage_start) {
    Clock needed = clock_at(stage_start - 1);
    for (int n = 0; n < launches[index].nodes.count; n++)
        for (int i = 0; i < MAX_OPERANDS; i++) {
            int producer =
                node_at(g, graph_storage(g, node_at(g, launches[index].nodes.items[n])->operands[i]))->region - 1;
            if (producer >= stage_start && producer != index)
                advance(&needed, &after[producer]);
        }
    return needed;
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

Launch *schedule_regions(const Graph *g, int streams) {
    Launch *launches = NEW(g->arena, Launch, g->region_count);
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        if (node->region) {
            launches[node->region - 1].stage = node->stage;
            PUSH(g->arena, launches[node->region - 1].nodes, ref);
        }
    }

    Clock *after = NEW(g->arena, Clock, g->region_count), last = clock_at(NONE);
    for (int index = 0, stage_start = 0; index < g->region_count; index++) {
        Launch *launch = &launches[index];
        if (launch->stage != launches[stage_start].stage) {
            stage_start = index;
            last = clock_at(index - 1);
        }
        Clock needed = clock_of_producers(g, launches, after, index, stage_start);
        /* Weights do not wait for each other, so on several streams none could reuse another's large temporaries. */
        int stream = launch->stream = choose_stream(&needed, &last, launch->stage == STAGE_PREPARE ? 1 : streams);
        Clock known = last.ended[stream] >= stage_start ? after[last.ended[stream]] : clock_at(stage_start - 1);
        for (int s = 0; s < MAX_STREAMS; s++)
            launch->waits[s] = needed.ended[s] > known.ended[s] ? needed.ended[s] : NONE;
        advance(&known, &needed);
        known.ended[stream] = last.ended[stream] = launch->concurrent_until = index;
        after[index] = known;

        for (int s = 0; s < streams; s++)
            for (int other = known.ended[s] + 1; other <= last.ended[s]; other++)
                if (launches[other].stream == s)
                    launches[other].concurrent_until = index;
    }
    return launches;
}
