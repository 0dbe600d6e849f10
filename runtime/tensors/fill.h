/* Makes tensors for a plan: the first values of params, and valid random inputs. */
#ifndef FUSE8_RUNTIME_TENSORS_FILL_H
#define FUSE8_RUNTIME_TENSORS_FILL_H

#include "plan/plan_tensor.h"
#include "runtime/tensors/tensors.h"

void fill_constant(const Tensor *tensor, double value); /* of a tensor that holds zeros */

/* Adds, whole, each tensor of that role which the set lacks. Its values follow from the seed and its name alone.
 * The params of a model folder are drawn all together or not at all. */
MUST_USE Status tensors_fill(Tensors *tensors, const Plan *plan, TensorRole role, uint64_t seed, Diag *diag);

/* As f8_tensors_fill_adapter describes it. */
MUST_USE Status tensors_fill_adapter(Tensors *tensors, const Plan *plan, uint64_t seed, Diag *diag);

#endif
