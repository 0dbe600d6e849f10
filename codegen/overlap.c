/* Orders the launches of each stage by simulating it, with one stream that computes and one that communicates.
 *
 * A collective starts as soon as it can. Work that leads to one goes first, chunk by chunk, and the rest, such as a
 * Wgrad, fills the waits. The link's speed is not known here, so it is taken to be the one at which order matters most:
 * all of a stage's transfers take as long as all of its work. Where results trail, forward and backward count as one.
 */
#include <math.h>

#include "codegen/schedule.h"
#include "ir/shapes.h"

enum {
    WINDOW = 24,       /* in regions: how far a launch may move. What it makes or reads stays in memory that long */
    ELEMENT_COST = 10, /* of an op outside a GEMM, in the GEMM's multiply-adds */
    LATENCY_BYTES = 1 << 14 /* what a collective costs when it moves nothing */
};

typedef struct Simulation {
    const Launch *launches;
    int first, end;        /* of the stages that are weighed together */
    double *cost, *finish; /* by launch, as a fraction of the stage's time */
    bool *leads_to_collective;
    int32_t *place; /* in the new order; NONE until it has started */
    int next_place;
    double now, link_free;
} Simulation;

/* A sum that every rank gets is a scatter and a gather. */
static double bytes_moved(const Graph *g, const Node *node) {
    double bytes = (double)node_bytes(g, has_trait(node, TAKES_SHARD) ? node_at(g, node->operands[0]) : node);
    if (node_has_blocks(node))
        return bytes / node->attrs.blocking.block.depth;
    return node->op == OP_ALL_REDUCE ? 2 * bytes : bytes;
}

static double multiply_adds(const Graph *g, const Node *node) {
    double elements = (double)node_bytes(g, node) * 8 / number_format(node->dtype)->bits;
    if (node_class(node) == CLASS_CONTRACTION)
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

static void weigh(const Graph *g, Simulation *s) {
    double totals[2] = {0}; /* of the work, and of the transfers */
    for (int i = s->end - 1; i >= s->first; i--) {
        const Launch *launch = &s->launches[i];
        s->cost[i] = cost_of(g, launch);
        totals[launch->communicates] += s->cost[i];
        for (int d = 0; d < launch->producers.count && !launch->is_barrier; d++)
            s->leads_to_collective[launch->producers.items[d]] |= launch->communicates || s->leads_to_collective[i];
    }
    for (int i = s->first; i < s->end; i++)
        s->cost[i] /= totals[s->launches[i].communicates];
}

/* Negative while a producer is still to start. */
static double ready_at(const Simulation *s, int index) {
    const Indices *producers = &s->launches[index].producers;
    double time = 0;
    for (int d = 0; d < producers->count; d++) {
        if (s->place[producers->items[d]] == NONE)
            return -1;
        time = fmax(time, s->finish[producers->items[d]]);
    }
    return time;
}

static double earliest_start(const Simulation *s, int index) {
    return fmax(ready_at(s, index), s->now);
}

static void start(Simulation *s, int index) {
    double *clock = is_on_link(&s->launches[index]) ? &s->link_free : &s->now;
    *clock = fmax(*clock, earliest_start(s, index)) + s->cost[index];
    s->finish[index] = *clock;
    s->place[index] = s->next_place++;
}

static bool goes_before(const Simulation *s, int a, int b) {
    double a_start = earliest_start(s, a), b_start = earliest_start(s, b);
    if (a_start != b_start)
        return a_start < b_start;
    if (s->leads_to_collective[a] != s->leads_to_collective[b])
        return s->leads_to_collective[a];
    return s->launches[a].chunk < s->launches[b].chunk;
}

/* Such as gathering for a Wgrad what forward has saved. It could start at any time, so it takes an idle link, and
 * otherwise waits for its turn in the order of the regions. */
static bool is_prefetch(const Launch *launch) {
    int earlier_chunks = launch->chunk > 0 ? 1 : 0; /* among its producers */
    return launch->communicates && launch->producers.count == earlier_chunks;
}

static int choose_next(const Simulation *s, int oldest) {
    const Launch *first = &s->launches[oldest];
    int work = NONE, prefetch = NONE, transfer = NONE;
    for (int i = oldest; i < s->end && s->launches[i].stage == first->stage; i++) {
        if (s->launches[i].region >= first->region + WINDOW)
            break;
        if (s->place[i] != NONE || ready_at(s, i) < 0)
            continue;
        if (is_prefetch(&s->launches[i]))
            prefetch = prefetch == NONE ? i : prefetch;
        else if (!is_on_link(&s->launches[i]))
            work = work == NONE || goes_before(s, i, work) ? i : work;
        else if (transfer == NONE || s->launches[i].chunk < s->launches[transfer].chunk)
            transfer = i; /* so that a chunk's scales follow its codes, and not those of all chunks */
    }
    if (transfer != NONE)
        return prefetch != NONE && prefetch < transfer ? prefetch : transfer;
    if (prefetch == NONE || work == NONE)
        return work == NONE ? prefetch : work;
    return s->link_free < earliest_start(s, work) + s->cost[work] ? prefetch : work;
}

void order_for_overlap(const Graph *g, Schedule *schedule) {
    int count = schedule->launches.count;
    Simulation s = {schedule->launches.items, .cost = NEW(g->arena, double, count),
                    .finish = NEW(g->arena, double, count), .leads_to_collective = NEW(g->arena, bool, count),
                    .place = arena_indices(g->arena, count)};
    for (; s.first < count; s.first = s.end) {
        for (Stage last = s.launches[s.first].stage; s.end < count && s.launches[s.end].stage <= last; s.end++)
            last = s.launches[s.end].trails ? STAGE_BACKWARD : last;
        weigh(g, &s);
        s.now = s.link_free = 0;
        for (int oldest = s.first; oldest < s.end; oldest++)
            while (s.place[oldest] == NONE)
                start(&s, choose_next(&s, oldest));
    }
    Launch *ordered = NEW(g->arena, Launch, count);
    for (int i = 0; i < count; i++) {
        Launch *launch = &ordered[s.place[i]];
        *launch = s.launches[i];
        for (int d = 0; d < launch->producers.count; d++)
            launch->producers.items[d] = s.place[launch->producers.items[d]];
    }
    schedule->launches.items = ordered;
    schedule->launches.capacity = count;
}
