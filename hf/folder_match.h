/* Whether a model folder's plan is the model that a config.json describes. Weights of the right shapes do not say so.
 */
#ifndef FUSE8_HF_FOLDER_MATCH_H
#define FUSE8_HF_FOLDER_MATCH_H

#include "plan/plan.h"
#include "runtime/tensors/tensors.h"

/* Compares the plan with the configs of the last folder and the last quantized weights that the set has loaded. */
MUST_USE Status match_origin(const Plan *plan, const Tensors *weights, Diag *diag);

/* The same for a folder, if it has a config. For an export, what -D has changed counts as a difference. `weights` stand
 * for the folder's own, unless they are NULL. */
MUST_USE Status match_folder(const Plan *plan, const char *folder, const Tensors *weights, bool is_for_export,
                             Diag *diag);

#endif
