#include "report/network.h"

#include <math.h>

#include "plan/costs.h"

/* Every group waits for the slowest. Where a group's size does not divide a node's, a later one straddles an edge. */
int count_nodes(const Network *network, const Plan *plan, MeshAxes over) {
    Mesh mesh = plan_mesh(plan);
    int most = 1, size = mesh_size(mesh, over), last = mesh_size(mesh, AXES_ALL) - 1;
    const int samples[] = {0, (int)min64(network->ranks_per_node - 1, last), last};
    for (int s = 0; s < COUNT_OF(samples); s++) {
        int nodes = 1;
        for (int i = 1; i < size; i++)
            nodes += mesh_member(mesh, over, samples[s], i) / network->ranks_per_node !=
                     mesh_member(mesh, over, samples[s], i - 1) / network->ranks_per_node;
        most = (int)max64(most, nodes);
    }
    return most;
}

typedef struct Group {
    double ranks, nodes;
} Group;

/* There is a ring for each rank of a node, which leaves the node by that rank's port. */
static double ring_seconds(const Network *network, Group group, double bytes, int laps) {
    double ports = floor(group.ranks / group.nodes);
    double rate = fmin(group.ranks > group.nodes ? network->within.rate : INFINITY,
                       group.nodes > 1 ? ports * network->between.rate : INFINITY);
    double lap = (group.ranks - group.nodes) * network->within.latency + (group.nodes - 1) * network->between.latency;
    return laps * lap + bytes / rate;
}

/* Each rank sends to all others at once, and as much to each. */
static double direct_seconds(const Network *network, Group group, double bytes) {
    double near = (group.ranks / group.nodes - 1) / (group.ranks - 1);
    return (group.nodes > 1 ? network->between : network->within).latency +
           bytes * fmax(near / network->within.rate, (1 - near) / network->between.rate);
}

double collective_seconds(const Network *network, const Plan *plan, const PlanKernel *kernel) {
    MeshAxes over = kernel->collective.over;
    Group group = {plan_ranks(plan, over), count_nodes(network, plan, over)};
    double bytes = (double)kernel_sent_bytes(plan, kernel);
    if (group.ranks == 1)
        return 0;
    switch ((CollectiveKind)kernel->collective.kind) {
    case COLLECTIVE_ALL_GATHER:
    case COLLECTIVE_REDUCE_SCATTER: return ring_seconds(network, group, bytes, 1);
    case COLLECTIVE_ALL_REDUCE:
    case COLLECTIVE_ALL_MAX: return ring_seconds(network, group, bytes, 2);
    case COLLECTIVE_ALL_TO_ALL:
    case COLLECTIVE_KIND_COUNT: break;
    }
    return direct_seconds(network, group, bytes);
}
