/* The nodes of a graph, divided into groups that run one after another. Groups merge only where an order survives.
 * Which of them should merge is the business of fuse.c. */
#ifndef FUSE8_PASSES_PARTITION_H
#define FUSE8_PASSES_PARTITION_H

#include "base/target.h"
#include "ir/graph.h"

/* How a kernel must cut its rows into bands. */
typedef struct Banding {
    bool is_fixed; /* if not, any groups will do */
    int32_t groups;
    Ref offsets;
    int32_t rows; /* of a band; 0 if any number will do */
    Ref used_by;  /* the offsets that say which of its rows are spare; 0 if none is */
} Banding;

typedef struct Group {
    int64_t position; /* every producer's is lower */
    Stage stage;
    Extent rows;
    Ref core;        /* its GEMM, attention or scatter; 0 if it works only row by row */
    Indices members; /* empty once it has merged into another */
    Banding banding;
    bool checks_data, writes_cache;
} Group;

typedef struct Partition {
    Graph *g;
    const Target *target;
    Group **group_of; /* NULL for a node that does no work */
    Indices *users;   /* of each node, through any views */
} Partition;

/* A group for each op. */
Partition partition_create(Graph *g, const Target *target);

/* The group that makes an operand of `node`, or NULL. */
Group *partition_producer(const Partition *p, const Node *node, int operand);

/* Whether `later` can run at the position of `earlier`, and `earlier` at the position of `later`. */
bool partition_can_hoist(const Partition *p, const Group *earlier, const Group *later);
bool partition_can_sink(const Partition *p, const Group *earlier, const Group *later);

/* Whether all that `later` reads from the given phase of `earlier` can be handed over row by row. */
bool partition_streams(const Partition *p, const Group *earlier, Phase phase, const Group *later);

/* Whether one way of cutting the rows serves both. */
bool partition_bands_agree(const Group *a, const Group *b);

/* Nothing is cached after bad data, so an earlier kernel must have checked all rows. */
static inline bool partition_caches_unchecked(const Group *a, const Group *b) {
    return (a->checks_data || b->checks_data) && (a->writes_cache || b->writes_cache);
}

/* Moves the members of `from` into the given phase of `into`. With PHASE_COUNT, each keeps its own, and they stay a
 * separate part. */
void partition_merge(Partition *p, Group *into, Group *from, Phase phase);

/* Numbers the groups in order, and writes the numbers to the nodes. */
void partition_finish(Partition *p);

#endif
