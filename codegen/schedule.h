/* Turns the regions of a fused graph into launches, orders those, and puts them on streams. */
#ifndef FUSE8_CODEGEN_SCHEDULE_H
#define FUSE8_CODEGEN_SCHEDULE_H

#include "ir/graph.h"
#include "plan/plan.h"

/* A region, or one chunk of it. */
typedef struct Launch {
    Stage stage;
    int32_t region;
    int32_t chunk, chunks;
    bool communicates;
    bool is_barrier;   /* it needs all launches that come before it in its stage, whatever its operands */
    bool trails;       /* it only delivers a result of forward, so no other work need wait for it */
    Indices nodes;     /* in order */
    Indices producers; /* the earlier launches of its stage that it needs */

    int32_t stream;
    int32_t waits[MAX_STREAMS]; /* for each other stream, the launch to wait for, or NONE */

    /* Every launch after this index happens after this launch has ended. With one stream it is the launch's own. */
    int32_t concurrent_until;
} Launch;

static inline bool is_on_link(const Launch *launch) {
    return launch->communicates || launch->trails;
}

/* From a region's first launch, to the last that may run beside any of its own. */
typedef struct Lifetime {
    int32_t first, last;
} Lifetime;

typedef struct Schedule {
    VEC(Launch) launches;
    Lifetime *lifetimes; /* by region */
    bool results_trail;  /* see PlanVariant */
} Schedule;

/* Collectives, and launches that trail, get a stream of their own, after the others. All streams join at the end of a
 * stage, but for that one if the results trail. */
Schedule schedule_regions(const Graph *g, int streams);

/* launches.c. In the order of the regions. */
void list_launches(const Graph *g, Schedule *schedule);

/* overlap.c. Orders them so that there is work to do while each collective is under way. */
void order_for_overlap(const Graph *g, Schedule *schedule);

#endif
