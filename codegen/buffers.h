/* Decides which values of a fused graph reach memory, and where. */
#ifndef FUSE8_CODEGEN_BUFFERS_H
#define FUSE8_CODEGEN_BUFFERS_H

#include "codegen/codegen.h"
#include "codegen/memory.h"
#include "codegen/schedule.h"

/* A buffer that lies within another. */
typedef struct Nested {
    int32_t buffer, within;
} Nested;

typedef struct Buffers {
    PlanBuilder *plan;
    const Graph *g;
    const Target *target;
    const Schedule *schedule;
    int32_t *of_node;      /* the plan's buffer; NONE for a value that stays in registers */
    const Ref *used_by;    /* by node: see graph_spare_rows */
    VEC(Nested) nested;    /* until they are placed, their offsets count from the other's start */
    int32_t *span_of_node; /* for the first weight of a library's merged GEMM, and its scales: the buffer with all */
    Indices temporaries;   /* the buffers in the workspace */
    VEC(LiveRange) ranges; /* and when each is in use */
    int64_t bytes[SPACE_COUNT], first_amax[SPACE_COUNT], cleared[SPACE_COUNT]; /* see PlanVariant */
    int64_t before_backward;
    bool is_warm_up; /* the variant serves the first step of training, and few others */
} Buffers;

MUST_USE Status buffers_assign(Buffers *buffers, PlanBuilder *plan, const Graph *g, const Target *target,
                               const Schedule *schedule);

/* Looks through views. NONE for an operand that is left out. */
int32_t buffer_of(const Buffers *buffers, Ref ref);

/* The same for an operand of a library's GEMM, with any that are merged with it. */
int32_t span_of(const Buffers *buffers, const Node *gemm, int operand);

/* Whether the node is the first to write a param's gradient, and so adds to it when the step accumulates. */
bool starts_gradient(const Buffers *buffers, Ref ref);

/* Workspace that only the kernel of `node` uses. */
int32_t buffers_add_temporary(Buffers *buffers, const Node *node, DType dtype, int64_t elements);

/* How many runs of SUM_RUN_ROWS there can be in `rows`, if they are in the groups of `node`. */
int64_t count_runs(const Graph *g, const Node *node, Extent rows);

/* The rows that a collective moves of its operand or its result, whichever is larger, and what a row holds. Scales of
 * blocks that run down the columns have a row for each `step` of the matrix's. */
typedef struct Payload {
    int64_t most_rows;
    Extent width;
    int step;
} Payload;

Payload payload_of(const Graph *g, const Node *node);

/* Of a collective that works IN_SLICES: the rank's own. */
static inline const Node *slice_moved(const Graph *g, const Node *node) {
    return node->op == OP_GATHER_SLICES ? node_operand(g, node, 0) : node;
}

/* Gives the workspace buffers their offsets, once all are known. */
void buffers_place(Buffers *buffers);

/* index_uses.c. Tells the inputs whose integers the node reads what those must be. */
void note_index_uses(PlanBuilder *plan, const Graph *g, const Node *node);

#endif
