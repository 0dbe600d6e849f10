/* Orders the launches of each stage by playing it through, with one stream that computes and one that communicates.
 *
 * A collective starts as soon as it can. Work that leads to one goes first, chunk by chunk, and the rest, such as a
 * Wgrad, fills the waits. The link's speed is not known here, so it is taken to be the one at which order matters most:
 * all of a stage's transfers take as long as all of its work. */
#include <math.h>

#include "codegen/schedule.h"
#include "ir/shapes.h"

enum {
    REACH = 24,        /* in regions: how far a launch may move. What it makes or reads stays in memory that long */
    ELEMENT_COST = 10, /* of an op outside a GEMM, in the GEMM's multiply-adds */
    LATENCY_BYTES = 1 << 14 /* what a collective costs when it moves nothing */
};

typedef struct Player {
    const Launch *launches;
    int first, end;        /* of the stage */
    double *cost, *finish; /* by launch, as a share of the stage's time */
    bool *leads_to_collective;
    int32_t *place; /* in the new order; NONE until it is played */
    int next_place;
    double now, link_free;
} Player;

/* A sum that every rank gets is a scatter and a gather. */
static double bytes_moved(const Graph *g, const Node *node) {
    double bytes = (double)node_bytes(g, node->op == OP_REDUCE_SCATTER ? node_at(g, node->operands[0]) : node);
    if (node_has_blocks(node))
        return bytes / node->attrs.blocking.block.depth;
    return node->op == OP_ALL_REDUCE ? 2 * bytes : bytes;
}

static double multiply_adds(const Graph *g, const Node *node) {
    double elements = (double)node_bytes(g, node) / dtype_size(node->dtype);
    if (node->op == OP_MATMUL)
        return elements * (double)extent_bound(g->sizes, gemm_shape(g, node).k);
    if (node_class(node) == CLASS_ATTENTION)
        return elements * (double)extent_bound(g->sizes, node->shape.axes[node->shape.rank - 2]);
    return elements * ELEMENT_COST;
}

/* Never zero. */
static double cost_of(const Graph *g, const Launch *launch) {
    double cost = 0;
    for (int n = 0; n < launch->nodes.count; n++) {
        const Node *node = node_at(g, launch->nodes.items[n]);
        cost += launch->communicates ? bytes_moved(g, node) : multiply_adds(g, node);
    }
    return cost / launch->chunks + (launch->communicates ? LATENCY_BYTES : 1);
}

static void weigh(const Graph *g, Player *p) {
    double totals[2] = {0}; /* of the work, and of the transfers */
    for (int i = p->end - 1; i >= p->first; i--) {
        const Launch *launch = &p->launches[i];
        p->cost[i] = cost_of(g, launch);
        totals[launch->communicates] += p->cost[i];
        for (int d = 0; d < launch->producers.count; d++)
            p->leads_to_collective[launch->producers.items[d]] |= launch->communicates || p->leads_to_collective[i];
    }
    for (int i = p->first; i < p->end; i++)
        p->cost[i] /= totals[p->launches[i].communicates];
}

/* Negative while a producer is still to be played. */
static double ready_at(const Player *p, int index) {
    const Indices *producers = &p->launches[index].producers;
    double time = 0;
    for (int d = 0; d < producers->count; d++) {
        if (p->place[producers->items[d]] == NONE)
            return -1;
        time = fmax(time, p->finish[producers->items[d]]);
    }
    return time;
}

static double earliest_start(const Player *p, int index) {
    return fmax(ready_at(p, index), p->now);
}

static void play(Player *p, int index) {
    double *clock = p->launches[index].communicates ? &p->link_free : &p->now;
    *clock = fmax(*clock, earliest_start(p, index)) + p->cost[index];
    p->finish[index] = *clock;
    p->place[index] = p->next_place++;
}

static bool goes_before(const Player *p, int a, int b) {
    double a_start = earliest_start(p, a), b_start = earliest_start(p, b);
    if (a_start != b_start)
        return a_start < b_start;
    if (p->leads_to_collective[a] != p->leads_to_collective[b])
        return p->leads_to_collective[a];
    return p->launches[a].chunk < p->launches[b].chunk;
}

/* Such as gathering for a Wgrad what forward has saved. It could start at any time, so it takes only an idle link. */
static bool is_prefetch(const Launch *launch) {
    int earlier_chunks = launch->chunk > 0 ? 1 : 0; /* among its producers */
    return launch->communicates && launch->producers.count == earlier_chunks;
}

static int choose_next(const Player *p, int oldest) {
    int work = NONE, prefetch = NONE;
    for (int i = oldest; i < p->end && p->launches[i].region < p->launches[oldest].region + REACH; i++) {
        if (p->place[i] != NONE || ready_at(p, i) < 0)
            continue;
        if (is_prefetch(&p->launches[i]))
            prefetch = prefetch == NONE ? i : prefetch;
        else if (p->launches[i].communicates)
            return i;
        else if (work == NONE || goes_before(p, i, work))
            work = i;
    }
    if (prefetch == NONE || work == NONE)
        return work == NONE ? prefetch : work;
    return p->link_free < earliest_start(p, work) + p->cost[work] ? prefetch : work;
}

void order_for_overlap(const Graph *g, Schedule *schedule) {
    int count = schedule->launches.count;
    Player p = {schedule->launches.items, .cost = NEW(g->arena, double, count), .finish = NEW(g->arena, double, count),
                .leads_to_collective = NEW(g->arena, bool, count), .place = arena_indices(g->arena, count)};
    for (; p.first < count; p.first = p.end) {
        while (p.end < count && p.launches[p.end].stage == p.launches[p.first].stage)
            p.end++;
        weigh(g, &p);
        p.now = p.link_free = 0;
        for (int oldest = p.first; oldest < p.end; oldest++)
            while (p.place[oldest] == NONE)
                play(&p, choose_next(&p, oldest));
    }
    Launch *ordered = NEW(g->arena, Launch, count);
    for (int i = 0; i < count; i++) {
        Launch *launch = &ordered[p.place[i]];
        *launch = p.launches[i];
        for (int d = 0; d < launch->producers.count; d++)
            launch->producers.items[d] = p.place[launch->producers.items[d]];
    }
    schedule->launches.items = ordered;
    schedule->launches.capacity = count;
}
