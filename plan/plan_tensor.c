#include "plan/plan_tensor.h"

Tensor plan_tensor_at(const Plan *plan, const PlanTensor *tensor, const int64_t *extents) {
    Tensor type = {NULL, tensor->dtype, tensor->rank};
    for (int axis = 0; axis < tensor->rank; axis++)
        type.shape[axis] = extents ? extents[tensor->shape[axis]] : plan_extent_bound(plan, tensor->shape[axis]);
    return type;
}

Tensor plan_unsliced_type(const Plan *plan, const PlanTensor *tensor) {
    if (!tensor->sliced)
        return plan_tensor_at(plan, tensor, NULL);
    Tensor type = {NULL, tensor->dtype, tensor->unsliced_rank};
    for (int axis = 0; axis < type.rank; axis++)
        type.shape[axis] = plan_extent_bound(plan, tensor->unsliced_shape[axis]);
    return type;
}

Tensor plan_whole_type(const Plan *plan, const PlanTensor *tensor) {
    Tensor type = plan_unsliced_type(plan, tensor);
    if (tensor->segment_count)
        type.shape[tensor->split_axis] *= plan_ranks(plan, tensor->sharded);
    return type;
}
