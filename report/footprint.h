/* The memory that an instance needs at the dims' bounds, by purpose, with one tape and one thread. */
#ifndef FUSE8_REPORT_FOOTPRINT_H
#define FUSE8_REPORT_FOOTPRINT_H

#include "plan/plan.h"

typedef enum Purpose {
    FOR_PARAMS,
    FOR_GRADIENTS,
    FOR_OPTIMIZER,
    FOR_FP8_STATE,
    FOR_CACHES,
    FOR_INPUTS_AND_RESULTS,
    FOR_SAVED,
    FOR_WORKSPACE,
    FOR_PREPARED,
    FOR_SCRATCH,
    PURPOSE_COUNT
} Purpose;

typedef struct Footprint {
    int64_t bytes[PURPOSE_COUNT], total;
    int64_t slack; /* not in the total: on the CPU, what the tensors leave of their huge pages */
} Footprint;

Footprint plan_footprint(const Plan *plan);

extern const char *const purpose_keys[PURPOSE_COUNT];  /* for JSON */
extern const char *const purpose_names[PURPOSE_COUNT]; /* for a line that has several */
const char *purpose_title(const Plan *plan, Purpose purpose);

#endif
