/* Lets a Dgrad read the codes that its Fprop reads, so that a frozen weight is kept once, and the gradient is that of
 * the very function that forward computed. */
#ifndef FUSE8_PASSES_SHARED_WEIGHT_H
#define FUSE8_PASSES_SHARED_WEIGHT_H

#include "passes/passes.h"

/* As Fprop takes them. */
typedef struct WeightCodes {
    Ref codes, scale, global;
} WeightCodes;

void give_codes_to_dgrad(Graph *g, PassContext *cx, Ref dgrad, WeightCodes weight);

#endif
