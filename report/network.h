/* The time of a collective, by the alpha-beta model: a latency for each hop, and then its bytes at the rate of the
 * slowest link that its process group crosses. Neighbouring ranks share a node. */
#ifndef FUSE8_REPORT_NETWORK_H
#define FUSE8_REPORT_NETWORK_H

#include "plan/plan.h"

typedef struct Hop {
    double rate;    /* the bytes a second that one rank can send */
    double latency; /* in seconds */
} Hop;

typedef struct Network {
    int ranks_per_node;
    Hop within, between; /* of nodes. Each rank has a port of its own to the others */
} Network;

int count_nodes(const Network *network, const Plan *plan, MeshAxes over); /* of the process group that spans most */
double collective_seconds(const Network *network, const Plan *plan, const PlanKernel *kernel);

#endif
