/* The part of the quantize pass that writes the amax histories. */
#ifndef FUSE8_PASSES_HISTORIES_H
#define FUSE8_PASSES_HISTORIES_H

#include "passes/passes.h"

Ref record_amax(Graph *g, Ref history, Ref amax); /* gives the node that pushes it */

/* With --ep, every rank still has the histories of all experts. So they take the same schedule, and their FP8 state is
 * that of one device. A rank measures only its own experts, a chunk at a time, and records zeros for the rest. */
typedef struct ExpertRecord {
    Ref history;
    Indices amaxes; /* a column for each chunk */
} ExpertRecord;

typedef struct ExpertRecords {
    VEC(ExpertRecord) list;
    Map by_history;
} ExpertRecords;

void note_expert_amax(Graph *g, ExpertRecords *records, Ref history, Ref amax);
void record_expert_amaxes(Graph *g, const ExpertRecords *records); /* once all are noted */

/* For a graph whose update stage records its amaxes. Leaves it to be reordered. */
void protect_histories(Graph *g, const PassContext *cx);

#endif
