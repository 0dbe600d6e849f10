/* The ops that pick a rank's part of a tensor, or put the ranks' parts together, as primitives. The rank is a dim. */
#include "codegen/lowering.h"

LOWERING(take_rows) {
    Sizes *sizes = b->g->sizes;
    const TokenSharding *sharding = sizes_find_sharding(sizes, node->rows);
    Extent start =
        extent_mul(sizes, sizes->ranks[node->attrs.over], extent_mul(sizes, sharding->chunk_shard, node->columns));
    StridedAxis axes[] = {{.stride = sharding->chunk}, {sharding->chunk_shard, EXTENT_ONE}};
    return (Unrounded){
        load_strided(b, buffer_of(b->buffers, node->operands[0]), node->columns, start, axes, COUNT_OF(axes))};
}

LOWERING(take_columns) {
    Sizes *sizes = b->g->sizes;
    Indices segments = sizes_segments(sizes, node->attrs.segments), parts = {0};
    Val x = OPERAND(0);
    for (int s = 0, start = 0; s < segments.count; s++) {
        Extent shard = extent_of(sizes, segments.items[s] / graph_ranks(b->g, node->attrs.over));
        PUSH(b->g->scratch, parts,
             slice(b, x,
                   extent_add(sizes, extent_of(sizes, start), extent_mul(sizes, sizes->ranks[node->attrs.over], shard)),
                   shard));
        start += segments.items[s];
    }
    return (Unrounded){concat_all(b, parts.items, parts.count)};
}

LOWERING(join_columns) {
    Sizes *sizes = b->g->sizes;
    const Node *stack = node_at(b->g, node->operands[0]);
    Extent stride = extent_mul(sizes, stack->attrs.size, stack->columns);
    Indices segments = sizes_segments(sizes, node->attrs.segments), parts = {0};
    for (int s = 0, start = 0; s < segments.count; s++) {
        int shard = segments.items[s] / graph_ranks(b->g, node->attrs.over);
        for (int rank = 0; rank < graph_ranks(b->g, node->attrs.over); rank++) {
            Primitive load = {.op = TILE_LOAD,
                              .width = extent_of(sizes, shard),
                              .buffer = buffer_of(b->buffers, node->operands[0]),
                              .pitch = stack->columns};
            load.start = extent_add(sizes, extent_of(sizes, start), extent_mul(sizes, extent_of(sizes, rank), stride));
            PUSH(b->g->scratch, parts, body_emit(b, load));
        }
        start += shard;
    }
    return (Unrounded){concat_all(b, parts.items, parts.count)};
}
