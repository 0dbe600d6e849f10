/* The shape rules of the ops. */
#ifndef FUSE8_IR_SHAPES_H
#define FUSE8_IR_SHAPES_H

#include "ir/graph.h"

/* Checks a node against its operands, and sets its shape, rows and columns. On failure, reports at the node's
 * position in the words of the language. */
MUST_USE bool infer_shape(const Graph *g, Node *node);

/* The sizes of a matmul, whatever the layouts of its operands. */
typedef struct GemmShape {
    Extent m, n, k;
} GemmShape;

GemmShape gemm_shape(const Graph *g, const Node *matmul);

#endif
