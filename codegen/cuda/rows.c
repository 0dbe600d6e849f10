/* One phase of a region as a kernel. Ops that share no value, such as the casts of different weights, are separate
 * parts, each on a row of the grid, and parts that are alike share their code. */
#include <string.h>

#include "codegen/cuda/source.h"

enum { ROW_THREADS = 256 };

typedef VEC(Part) Parts;
typedef VEC(Indices) Components;

static int32_t root_of(Indices *parents, int32_t item) {
    while (parents->items[item] != item)
        item = parents->items[item] = parents->items[parents->items[item]];
    return item;
}

/* Nodes belong together if one reads the other, or if both walk the rows of the same tensor. */
static Components find_components(const Graph *g, const Indices *nodes, Phase phase) {
    Map first_touch = {0};
    Indices parents = {0};
    for (int32_t n = 0; n < nodes->count; n++) {
        PUSH(g->arena, parents, n);
        const Node *node = node_at(g, nodes->items[n]);
        for (int i = NONE; i < MAX_OPERANDS && node->phase == phase; i++) {
            Ref touched = i == NONE ? nodes->items[n] : graph_storage(g, node->operands[i]);
            if (i != NONE && (!touched || !node_streams_operand(g, node, i) || node_at(g, touched)->op == OP_CONSTANT ||
                              node_at(g, touched)->op == OP_SIZE))
                continue;
            int32_t key[] = {touched, node->part}, *first = map_slot(g->arena, &first_touch, key, sizeof key);
            *first = *first == NONE ? n : *first;
            int32_t joined = root_of(&parents, *first);
            parents.items[root_of(&parents, n)] = joined;
        }
    }
    Components components = {0};
    int32_t *component_of = arena_indices(g->arena, nodes->count);
    for (int32_t n = 0; n < nodes->count; n++) {
        int32_t *component = &component_of[root_of(&parents, n)];
        if (node_at(g, nodes->items[n])->phase != phase)
            continue;
        if (*component == NONE) {
            *component = components.count;
            PUSH(g->arena, components, (Indices){0});
        }
        PUSH(g->arena, components.items[*component], nodes->items[n]);
    }
    return components;
}

static Parts build_parts(Body *body, const Indices *nodes, Phase phase, Closings *closings) {
    Arena *arena = body->g->arena;
    Components components = find_components(body->g, nodes, phase);
    Closings closing = phase == PHASE_FINISH ? *closings : (Closings){0};
    Parts parts = {0};
    for (int i = 0; i < components.count; i++)
        if (body_build(body, &components.items[i], phase))
            PUSH(arena, parts, cuda_emit_part(body, &closing, closings, NULL));
    for (const Closing *open = closing.items; open && open < closing.items + closing.count; open++) {
        body_reset(body, extent_of(body->g->sizes, max64(open->groups.count, 1)));
        Val total = body_load(body, open->sink.buffer, body->rows, open->sink.pitch);
        body_emit(
            body,
            (Primitive){.op = TILE_STORE, .operands = {total}, .buffer = open->sink.buffer, .pitch = open->sink.pitch});
        PUSH(arena, parts, cuda_emit_part(body, &closing, closings, NULL));
    }
    return parts;
}

/* Declares the struct of one part, and gives a row of the grid to it and to each later one that is alike. */
static void add_alike(KernelDraft *draft, Parts *parts, int first, Source *declarations, Source *statements) {
    const char *members = parts->items[first].members;
    int first_row = draft->grids.count, first_argument = draft->arguments.count;
    for (Part *part = parts->items + first; part < parts->items + parts->count; part++) {
        if (!part->members || strcmp(part->members, members) != 0)
            continue;
        part->members = NULL;
        PUSH(declarations->arena, draft->grids, part->grid);
        for (int i = 0; i < part->arguments.count; i++)
            PUSH(declarations->arena, draft->arguments, part->arguments.items[i]);
    }
    source_append(declarations, phrase("\nstruct Part%d {\n", first_row).text);
    source_append(declarations, members);
    source_append(declarations, "};\n");
    source_line(statements, "%sif (part < %d)", first_row ? "else " : "", draft->grids.count);
    source_line(statements, "    run_part<Part%d>(Frame{args, %d + (part - %d) * %d}, numbers, scratch);", first_row,
                first_argument, first_row, parts->items[first].arguments.count);
}

PlanLaunch cuda_emit_rows(Body *body, const Indices *nodes, Phase phase, Closings *closings, Text ops) {
    PlanBuilder *plan = body->buffers->plan;
    Parts parts = build_parts(body, nodes, phase, closings);
    if (!parts.count)
        return (PlanLaunch){NONE};
    int64_t number_floats = 1, scratch_bytes = 0;
    for (int i = 0; i < parts.count; i++) {
        number_floats = max64(number_floats, parts.items[i].number_floats);
        scratch_bytes = max64(scratch_bytes, parts.items[i].scratch_bytes);
    }
    Source declarations = {plan->arena}, statements = {plan->arena, .depth = 1};
    source_append(&declarations, SKELETON("rows"));
    for (int i = 0; i < parts.count; i++)
        if (strstr(parts.items[i].members, "ScaleTable")) {
            source_append(&declarations, SKELETON("blocks"));
            break;
        }
    source_line(&statements, "__shared__ float numbers[%d];", (int)number_floats);
    source_line(&statements, "__shared__ uint4 tile[%d];", (int)(scratch_bytes / 16));
    source_line(&statements, "char *scratch = (char *)tile;");
    source_line(&statements, "const int part = blockIdx.y;");

    KernelDraft draft = {plan->strings.items + ops, ROW_THREADS};
    for (int i = 0; i < parts.count; i++)
        if (parts.items[i].members)
            add_alike(&draft, &parts, i, &declarations, &statements);
    draft.declarations = declarations.text.items;
    draft.statements = statements.text.items;
    return cuda_finish_kernel(body->buffers, &draft);
}
