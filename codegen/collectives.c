/* The kernel of a region of collectives: of one, or of a bucket of them that work in place. */
#include "codegen/kernels.h"

static void move_rows(const Buffers *buffers, Ref ref, PlanCollective *collective) {
    const Node *node = node_at(buffers->g, ref);
    Payload payload = payload_of(buffers->g, node);
    Extent rows = node->op == OP_STACK_RANKS ? node->attrs.size : node->rows;
    if (has_trait(node, IN_SHARDS))
        rows = sizes_find_sharding(buffers->g->sizes, rows)->chunk_shard;
    if (has_trait(node, IN_SLICES))
        rows = slice_moved(buffers->g, node)->rows;
    collective->from = buffer_of(buffers, node->operands[0]);
    collective->to = buffer_of(buffers, ref);
    collective->rows = builder_extent(buffers->plan, rows);
    collective->width = builder_extent(buffers->plan, payload.width);
    collective->step = payload.step;
}

static void move_tokens(const Buffers *buffers, Ref ref, PlanCollective *collective) {
    const Graph *g = buffers->g;
    const Node *node = node_at(g, ref);
    move_rows(buffers, ref, collective);
    collective->rows = builder_extent(buffers->plan, node->attrs.size);
    collective->routes = (PlanRoutes){
        .experts = buffer_of(buffers, node->operands[SENT_ROUTES]),
        .choices = (int32_t)extent_bound(g->sizes, node_operand(g, node, SENT_ROUTES)->columns),
        .held = (int32_t)extent_bound(g->sizes, node->attrs.inner),
        .returns = node->op == OP_RETURN_SLOTS,
        .first_row = node->op == OP_RETURN_SLOTS ? 0 : (int32_t)extent_bound(g->sizes, node->attrs.start),
    };
}

static void move_gradients(const Buffers *buffers, const Indices *sums, PlanCollective *collective) {
    PlanBuilder *plan = buffers->plan;
    collective->moves = MOVES_GRADIENTS;
    collective->first_gradient = plan->arguments.count;
    collective->gradient_count = sums->count;
    for (int n = 0; n < sums->count; n++)
        PUSH(plan->arena, plan->arguments, buffer_of(buffers, sums->items[n]));
}

/* All amaxes of a space lie side by side, so they travel as one row. Those that are not in the bucket have had their
 * last reader by then. */
static void move_amaxes(const Buffers *buffers, Ref first, PlanCollective *collective) {
    PlanBuilder *plan = buffers->plan;
    Space space = plan->buffers.items[buffer_of(buffers, first)].space;
    int64_t bytes = buffers->cleared[space];
    collective->from = collective->to = plan->buffers.count;
    PUSH(plan->arena, plan->buffers, (PlanBuffer){buffers->first_amax[space], bytes, space, DTYPE_F32});
    collective->rows = EXTENT_ONE;
    collective->width = builder_extent(plan, extent_of(plan->sizes, bytes / (int64_t)sizeof(float)));
}

PlanCollective describe_collective(const Buffers *buffers, const Launch *launch, CollectiveKind kind) {
    Ref first = launch->nodes.items[0];
    const Node *node = node_at(buffers->g, first);
    PlanCollective collective = {kind, node->attrs.over, MOVES_ROWS, .from = NONE, .to = NONE, .step = 1};
    if (node->op == OP_ANY_FAULT)
        collective.moves = MOVES_FAULT;
    else if (kind == COLLECTIVE_ALL_TO_ALL)
        move_tokens(buffers, first, &collective);
    else if (node->attrs.deferred)
        move_gradients(buffers, &launch->nodes, &collective);
    else if (node->attrs.in_place)
        move_amaxes(buffers, first, &collective);
    else
        move_rows(buffers, first, &collective);
    return collective;
}
