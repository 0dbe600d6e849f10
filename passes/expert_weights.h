/* Gives each rank along ep only its own experts' params. */
#ifndef FUSE8_PASSES_EXPERT_WEIGHTS_H
#define FUSE8_PASSES_EXPERT_WEIGHTS_H

#include "passes/passes.h"

/* `is_dropped` marks the grouped matmuls that are being divided, and gains the params of other ranks. Gives the rank's
 * part of each weight and bias of those, by node. */
Ref *divide_expert_weights(Graph *g, PassContext *cx, bool *is_dropped);

void shard_by_experts(Graph *g, Node *param); /* along its first axis */

/* The rank's even part of the first axis of x; and from that part the whole, with zeros for the other ranks'. */
Ref build_own_experts(Graph *g, Ref x);
Ref build_among_experts(Graph *g, Ref own);

#endif
