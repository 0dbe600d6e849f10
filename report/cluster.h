/* An estimate of a whole step on a cluster: its micro-batches and its optimizer, with kernels that reach only a share
 * of the roofline, and how much of each kind of collective they hide. Nothing here is measured. */
#ifndef FUSE8_REPORT_CLUSTER_H
#define FUSE8_REPORT_CLUSTER_H

#include "report/roofline.h"

/* As a caller states it, a zero stands for the default. */
typedef struct Cluster {
    Network network;
    double efficiency;
    int64_t memory_bytes; /* of a rank; by default 0 for the CPU, which is not known */
    int micro_batches;
} Cluster;

/* The collectives of one kind over one set of axes, in a whole step. */
typedef struct Traffic {
    CollectiveKind kind;
    MeshAxes over;
    int nodes;
    int64_t launches;
    double sent_bytes, seconds, exposed_seconds;
} Traffic;

typedef struct ClusterEstimate {
    Cluster cluster;
    bool is_of_interest; /* the plan has several ranks, or the caller has stated something */
    double seconds, exposed_seconds;
    double tokens, flops; /* of a step, for each rank; FLOPs as plan_step_flops counts them */
    VEC(Traffic) traffic;
} ClusterEstimate;

Cluster settle_cluster(const Plan *plan, Cluster stated);

/* `roofline` is for the settled cluster's network. */
ClusterEstimate estimate_on_cluster(Arena *arena, const Plan *plan, Cluster stated, const Estimate *roofline);

#endif
