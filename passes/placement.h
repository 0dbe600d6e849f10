/* Where each value of a forward graph lies when the model is sharded over tp. */
#ifndef FUSE8_PASSES_PLACEMENT_H
#define FUSE8_PASSES_PLACEMENT_H

#include "passes/passes.h"

typedef enum Placement {
    PLACED_WHOLE,   /* on every rank */
    PLACED_COLUMNS, /* each rank has its part of each segment of the last axis */
    PLACED_TOKENS,  /* each rank has its shard of the rows */
    PLACED_HEADS,   /* each rank has its part of an axis before the last, as of the heads that a reshape has made */
} Placement;

typedef struct Placements {
    Placement *of;     /* by node */
    int32_t *segments; /* the same, for those placed by columns */
    int32_t *axes;     /* the same, for those placed by heads */
} Placements;

static inline int tp_of(const Graph *g) {
    return graph_ranks(g, AXES_TP);
}

/* Reports what cannot be split, and then gives false. */
bool place_values(Graph *g, const PassContext *cx, Placements *placements);

/* One segment, of the node's whole width; 0, with a report at `loc`, if that cannot be split. */
int32_t place_one_segment(Graph *g, const Node *node, Loc loc);

/* How the tokens are sharded. NULL, with a report at the cursor, if the graph has no room for the dims that takes. */
const TokenSharding *shard_tokens(Graph *g, const PassContext *cx, Extent tokens);

/* Whether it is paged attention over one head that no column linear made. Each rank then keeps the whole cache. */
bool shares_cache(const Graph *g, const Placement *of, const Node *node);

#endif
