/* Makes tensors for a plan: the first values of params, and valid random inputs. */
#ifndef FUSE8_RUNTIME_FILL_H
#define FUSE8_RUNTIME_FILL_H

#include "runtime/plan.h"
#include "runtime/tensors.h"

/* The type of one of the plan's tensors, with no data, for the given sizes; NULL means the dims' bounds. */
Tensor plan_tensor_at(const Plan *plan, const PlanTensor *tensor, const int64_t *extents);

void fill_constant(const Tensor *tensor, double value); /* of a tensor that holds zeros */

/* Adds, whole, each tensor of that role which the set lacks. The values depend on the seed and the tensor's name alone.
 */
MUST_USE Status tensors_fill(Tensors *tensors, const Plan *plan, TensorRole role, uint64_t seed, Diag *diag);

#endif
