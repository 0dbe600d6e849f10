/* What there is to launch, and what each launch needs. */
#include "codegen/schedule.h"

typedef struct Lister {
    const Graph *g;
    Schedule *schedule;
    int32_t *first_launch; /* by region */
} Lister;

static void need(const Lister *l, Launch *launch, int32_t producer) {
    for (int p = 0; p < launch->producers.count; p++)
        if (launch->producers.items[p] == producer)
            return;
    PUSH(l->g->arena, launch->producers, producer);
}

static void need_whole_stage(const Lister *l, Launch *launch) {
    const Launch *launches = l->schedule->launches.items;
    for (int32_t earlier = l->schedule->launches.count - 1; earlier >= 0 && launches[earlier].stage == launch->stage;
         earlier--)
        PUSH(l->g->arena, launch->producers, earlier);
}

static void add_chunk(const Lister *l, Launch launch) {
    const Graph *g = l->g;
    if (launch.chunk)
        need(l, &launch, l->schedule->launches.count - 1);
    if (launch.is_barrier)
        need_whole_stage(l, &launch);
    for (int n = 0; n < launch.nodes.count; n++) {
        const Node *node = node_at(g, launch.nodes.items[n]);
        for (int i = 0; i < MAX_OPERANDS; i++) {
            const Node *from = operand_storage(g, node, i);
            if (!from->region || from->region == node->region || from->stage != node->stage)
                continue;
            bool follows = node->attrs.chunk && from->attrs.chunk && node_follows_chunks(g, node, i);
            int32_t first = l->first_launch[from->region];
            need(l, &launch, first + (follows ? launch.chunk : l->schedule->launches.items[first].chunks - 1));
        }
    }
    PUSH(g->arena, l->schedule->launches, launch);
}

/* Any kernel may raise a fault, and any may still read an amax that is about to be overwritten. A chunk of a loss
 * waits for the one before it, whose memory it takes. */
static bool is_barrier(const Node *node) {
    return (node->op == OP_SLICE_ROWS && node->attrs.index > 1) || node->op == OP_ANY_FAULT ||
           (node->op == OP_ALL_MAX && node->attrs.in_place);
}

/* The first chunk of each region, by its number. */
static Launch *gather_regions(const Graph *g) {
    Launch *regions = NEW(g->arena, Launch, g->region_count + 1);
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        Launch *region = &regions[node->region];
        region->stage = node->stage;
        region->region = node->region;
        region->communicates |= node_class(node) == CLASS_COLLECTIVE;
        region->is_barrier |= is_barrier(node);
        region->chunks = node->attrs.chunk ? sizes_find_sharding(g->sizes, node->attrs.chunk)->chunks
                                           : (int32_t)max64(region->chunks, 1);
        PUSH(g->arena, region->nodes, ref);
    }
    return regions;
}

/* Light work on what a collective has brought, such as adding a residual or copying to a result's tensor. */
static bool completes_collective(const Graph *g, const Launch *regions, const Launch *region) {
    bool reads_collective = false;
    for (int n = 0; n < region->nodes.count; n++) {
        const Node *node = node_at(g, region->nodes.items[n]);
        if (node->op != OP_OUTPUT && (node_class(node) != CLASS_POINTWISE || node->phase != PHASE_ROWS))
            return false;
        for (int i = 0; i < MAX_OPERANDS; i++)
            reads_collective |= regions[operand_storage(g, node, i)->region].communicates;
    }
    return reads_collective;
}

/* A region trails if all its readers do. Nothing can where forward ends in a barrier, as for faults. */
static void mark_trailing(const Graph *g, Launch *regions) {
    bool *is_awaited = NEW(g->arena, bool, g->region_count + 1);
    for (Launch *region = regions + g->region_count; region > regions; region--) {
        if (region->stage == STAGE_FORWARD && region->is_barrier)
            return;
        region->trails = region->stage == STAGE_FORWARD && !is_awaited[region->region] &&
                         (region->communicates || completes_collective(g, regions, region));
        for (int n = 0; n < region->nodes.count && !region->trails; n++)
            for (int i = 0; i < MAX_OPERANDS; i++) {
                const Node *node = node_at(g, region->nodes.items[n]);
                is_awaited[node_at(g, node->operands[i])->region] = true;
                is_awaited[operand_storage(g, node, i)->region] = true;
            }
    }
}

void list_launches(const Graph *g, Schedule *schedule) {
    Launch *regions = gather_regions(g);
    mark_trailing(g, regions);
    Lister l = {g, schedule, NEW(g->arena, int32_t, g->region_count + 1)};
    for (Launch *region = regions + 1; region <= regions + g->region_count; region++) {
        l.first_launch[region->region] = schedule->launches.count;
        for (; region->chunk < region->chunks; region->chunk++)
            add_chunk(&l, *region);
    }
}
