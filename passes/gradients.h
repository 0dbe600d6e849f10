/* The gradient rule of each op. */
#ifndef FUSE8_PASSES_GRADIENTS_H
#define FUSE8_PASSES_GRADIENTS_H

#include "ir/graph.h"

/* One forward node, on the way back. */
typedef struct Pullback {
    Graph *g;
    Ref y, dy;
    Node node;                  /* a copy of y's, because adding a node can move the others */
    bool wanted[MAX_OPERANDS];  /* whose gradient is needed */
    DType dtype[MAX_OPERANDS];  /* and in which type */
    Ref gradient[MAX_OPERANDS]; /* set by the rule, for the wanted operands */
} Pullback;

/* A rule reads its op's operands and recomputes the rest, so that nothing else has to be saved for backward. Only
 * attention also reads its result. NULL where gradients do not pass. */
extern void (*const gradient_rules[OP_COUNT])(Pullback *);

#endif
