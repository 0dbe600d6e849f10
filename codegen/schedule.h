/* Puts the regions of a fused graph on streams. Regions are numbered from 0 here, in the order of their launch. */
#ifndef FUSE8_CODEGEN_SCHEDULE_H
#define FUSE8_CODEGEN_SCHEDULE_H

#include "ir/graph.h"
#include "runtime/plan.h"

typedef struct Launch {
    Stage stage;
    Indices nodes; /* in order */
    int32_t stream;
    int32_t waits[MAX_STREAMS]; /* for each other stream, the launch to wait for, or NONE */

    /* Every launch after this index happens after this launch has ended. With one stream it is the launch's own. */
    int32_t concurrent_until;
} Launch;

/* Gives g->region_count launches. All streams join at the end of a stage. */
Launch *schedule_regions(const Graph *g, int streams);

#endif
