/* Tells the passes which of a model's params a checkpoint holds in FP8. */
#ifndef FUSE8_API_STORED_H
#define FUSE8_API_STORED_H

#include "passes/passes.h"
#include "runtime/checkpoint.h"

/* Checks how the graph's params are stored. For inference it also sets `stored` and, unless one was given, the recipe.
 * The names point into the checkpoint. */
MUST_USE Status stored_from_checkpoint(const Graph *g, const Checkpoint *checkpoint, bool recipe_given,
                                       PassContext *cx);

Tensor param_type(const Graph *g, const Node *param); /* with no data */

#endif
