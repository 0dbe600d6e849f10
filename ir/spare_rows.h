/* Which values have spare rows.
 *
 * A rank cannot know how many rows will reach its experts, so it has room for the most that can. The groups fill the
 * first rows, and their offsets say how many. The rest are spare: no kernel writes or reads them, so they cost memory
 * and no time. */
#ifndef FUSE8_IR_SPARE_ROWS_H
#define FUSE8_IR_SPARE_ROWS_H

#include "ir/graph.h"

/* Whether it is a matmul of the rank's own experts. */
static inline bool has_divided_experts(const Graph *g, const Node *matmul) {
    return node_operand(g, matmul, MATMUL_OFFSETS)->attrs.used_rows != EXTENT_ZERO;
}

static inline int32_t count_groups(const Graph *g, Ref offsets) {
    return (int32_t)extent_bound(g->sizes, node_at(g, offsets)->columns) - 1;
}

/* By node: the offsets past which the rows that it walks over are spare, or 0 if none is. */
Ref *graph_spare_rows(const Graph *g, Arena *arena);

#endif
