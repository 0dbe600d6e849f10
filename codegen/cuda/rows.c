/* One phase of a region as a kernel. Ops that share no value, such as the casts of different weights, are separate
 * parts, each on a row of the grid.
 *
 * Known weak spots: a norm reads its band twice, and at 8,192 tokens the resident bands outgrow an H100's L2. A cast by
 * blocks in both directions computes its input three times. NVFP4's training casts store their input, and the Hadamard
 * transform too. FP4 is converted in software, since the instruction is not part of a plain sm_100. */
#include "codegen/cuda/rows_module.h"

typedef struct Components {
    Indices *items; /* the nodes of each */
    int count;
} Components;

/* Disjoint sets of a region's nodes, by their places in its list. */
typedef struct Sets {
    int32_t *parents;
    Map first_to_touch; /* by value and part */
} Sets;

static int32_t root_of(Sets *sets, int32_t item) {
    while (sets->parents[item] != item) {
        sets->parents[item] = sets->parents[sets->parents[item]];
        item = sets->parents[item];
    }
    return item;
}

/* Joins a node to all others of its part that touch the value. */
static void touch(Arena *arena, Sets *sets, int32_t item, Ref value, int32_t part) {
    int32_t key[] = {value, part};
    int32_t *first = map_slot(arena, &sets->first_to_touch, key, sizeof key);
    if (*first == NONE)
        *first = item;
    int32_t joined = root_of(sets, *first), own = root_of(sets, item);
    sets->parents[own] = joined;
}

/* Nodes belong together if one reads the other, or if both walk the rows of the same tensor. */
static Sets join_nodes(const Graph *g, const Indices *nodes, Phase phase) {
    Sets sets = {NEW(g->scratch, int32_t, nodes->count)};
    for (int32_t n = 0; n < nodes->count; n++) {
        const Node *node = node_at(g, nodes->items[n]);
        sets.parents[n] = n;
        if (node->phase != phase)
            continue;
        touch(g->scratch, &sets, n, nodes->items[n], node->part);
        for (int i = 0; i < MAX_OPERANDS; i++) {
            Ref source = graph_storage(g, node->operands[i]);
            if (source && node_streams_operand(g, node, i) && !has_trait(node_at(g, source), IS_LITERAL))
                touch(g->scratch, &sets, n, source, node->part);
        }
    }
    return sets;
}

static Components find_components(const Graph *g, const Indices *nodes, Phase phase) {
    Sets sets = join_nodes(g, nodes, phase);
    Components components = {NEW(g->scratch, Indices, nodes->count)};
    int32_t *component_of = arena_indices(g->scratch, nodes->count);
    for (int32_t n = 0; n < nodes->count; n++) {
        int32_t *component = &component_of[root_of(&sets, n)];
        if (node_at(g, nodes->items[n])->phase != phase)
            continue;
        if (*component == NONE)
            *component = components.count++;
        PUSH(g->scratch, components.items[*component], nodes->items[n]);
    }
    return components;
}

/* Copies a reduction onto itself, where the load folds the partial results. */
static void build_closing(Body *body, const Closing *closing) {
    const Primitive *sink = &closing->sink;
    body_reset(body, extent_of(body->g->sizes, max64(closing->groups.count, 1)));
    Val total = body_load(body, sink->buffer, body->rows, sink->pitch);
    body_emit(body, (Primitive){.op = TILE_STORE, .operands = {total}, .buffer = sink->buffer, .pitch = sink->pitch});
}

static Parts build_parts(Body *body, const Indices *nodes, Phase phase, Closings *closings) {
    Arena *arena = body->g->scratch;
    Components components = find_components(body->g, nodes, phase);
    Closings closing = phase == PHASE_FINISH ? *closings : (Closings){0};
    Parts parts = {0};
    for (int i = 0; i < components.count; i++)
        if (body_build(body, &components.items[i], phase))
            PUSH(arena, parts, cuda_emit_part(body, &closing, closings, NULL));
    for (int i = 0; i < closing.count; i++) {
        build_closing(body, &closing.items[i]);
        PUSH(arena, parts, cuda_emit_part(body, &closing, closings, NULL));
    }
    return parts;
}

PlanLaunch cuda_emit_rows(Body *body, const Indices *nodes, Phase phase, Closings *closings, Text ops) {
    Parts parts = build_parts(body, nodes, phase, closings);
    return parts.count ? launch_of_parts(body->buffers, &parts, ops) : (PlanLaunch){NONE};
}
