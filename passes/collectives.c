/* Makes each collective one that MPI and NCCL can run as it stands. They move whole chunks, which may reach past the
 * last row, so they read only buffers of the plan's own; and a gather lays the ranks' parts one after another.
 *
 *     %y = gather_columns(%x)    =>    %s = stack_ranks(%x)
 *                                      %y = join_columns(%s)
 *
 *     %y = return_tokens(%x)     =>    %s = return_slots(%x)
 *                                      %y = sum_slots(%s)
 */
#include "ir/build.h"
#include "passes/placement.h"

static void stack_and_join(Graph *g, const PassContext *cx, Ref ref) {
    Node node = *node_at(g, ref);
    Attrs attrs = {.over = node.attrs.over, .size = node.rows};
    if (!extent_is_constant(g->sizes, node.rows)) {
        const TokenSharding *sharding = shard_tokens(g, cx, node.rows);
        if (!sharding)
            return;
        attrs.size = extent_mul(g->sizes, sharding->chunk, extent_of(g->sizes, sharding->chunks));
    }
    g->cursor.label = "all_gather";
    Ref stack = graph_add(g, (Node){OP_STACK_RANKS, node.dtype, {node.operands[0]}, .attrs = attrs});
    g->cursor.label = NULL;
    node.attrs.size = node.rows;
    Ref joined = graph_add(g, (Node){OP_JOIN_COLUMNS, node.dtype, {stack}, .attrs = node.attrs});
    graph_replace(g, ref, joined);
}

static void return_and_sum(Graph *g, Ref ref) {
    Node node = *node_at(g, ref);
    const Ref *from = node.operands;
    Ref slots =
        graph_add(g, (Node){OP_RETURN_SLOTS, node.dtype, {from[SENT_X], from[SENT_ROUTES]}, .attrs = node.attrs});
    g->cursor.label = NULL;
    graph_replace(g, ref,
                  graph_add(g, (Node){OP_SUM_SLOTS, node.dtype, {slots, from[SENT_EXPERTS]}, .attrs = node.attrs}));
}

void pass_stage_collectives(Graph *g, PassContext *cx) {
    for (Ref ref = 1, count = g->nodes.count; ref < count; ref++) {
        Node node = *node_at(g, ref);
        if (node_class(&node) != CLASS_COLLECTIVE)
            continue;
        graph_cursor_at(g, ref);
        if (!node_does_work(node_at(g, graph_storage(g, node.operands[0])))) {
            g->cursor.label = "copy";
            Ref copy = build_unary(g, OP_CAST, node.dtype, node.operands[0]);
            node_at(g, ref)->operands[0] = copy;
        }
        if (node.op == OP_GATHER_COLUMNS)
            stack_and_join(g, cx, ref);
        else if (node.op == OP_RETURN_TOKENS)
            return_and_sum(g, ref);
        else if (node.op == OP_ALL_REDUCE && extent_bound(g->sizes, node.rows) > MX_BLOCK)
            shard_tokens(g, cx, node.rows); /* for its chunks */
    }
    graph_reorder(g, NULL);
}
