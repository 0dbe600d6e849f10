/* Weights that are laid over those of a model folder, and replace the ones of the same names. */
#ifndef FUSE8_RUNTIME_TENSORS_OVERLAY_H
#define FUSE8_RUNTIME_TENSORS_OVERLAY_H

#include "plan/plan.h"
#include "runtime/tensors/tensors.h"

/* Refuses weights that look like a whole model, and yet leave some of the folder's own in use. With no plan, all of
 * those count as in use. */
MUST_USE Status overlay_check(const Plan *plan, const Tensors *own, const Tensors *given, Diag *diag);

MUST_USE Status overlay_check_merged(const Plan *plan, const Tensors *tensors, Diag *diag); /* for a set with both */

/* Whether this is a scale of `own` that goes with its weight, as it does unless codes that bring none replace that. */
bool overlay_outdates(const Tensors *own, const Tensors *given, const char *name);

#endif
