/* The plan's tensors, whose sizes are polynomials, as tensors with sizes that are numbers. They have no data. */
#ifndef FUSE8_PLAN_PLAN_TENSOR_H
#define FUSE8_PLAN_PLAN_TENSOR_H

#include "base/tensor.h"
#include "plan/plan.h"

/* As one rank has it. `extents` has the value of each size; NULL means at the dims' bounds. */
Tensor plan_tensor_at(const Plan *plan, const PlanTensor *tensor, const int64_t *extents);

/* With all ranks' shards put together, at the dims' bounds. */
Tensor plan_whole_type(const Plan *plan, const PlanTensor *tensor);
Tensor plan_unsliced_type(const Plan *plan, const PlanTensor *tensor); /* the shard, of which it may have a slice */

/* The axes along which ranks have different parts of it. */
static inline MeshAxes plan_tensor_divided(const PlanTensor *tensor) {
    return tensor->sharded | tensor->sliced;
}

#endif
