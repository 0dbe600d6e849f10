/* Where a rank's shard of a param lies in the whole. If the plan slices the param, the shard here is the rank's slice.
 */
#ifndef FUSE8_RUNTIME_TENSORS_SHARDS_H
#define FUSE8_RUNTIME_TENSORS_SHARDS_H

#include "plan/plan_tensor.h"
#include "runtime/tensors/fp8_layout.h"

/* Whether `given` has the shape of the whole of a split tensor, and not that of a shard. An error if it has neither. */
MUST_USE Status shard_check(const Plan *plan, const PlanTensor *tensor, const Tensor *given, bool *is_whole,
                            Diag *diag);

/* `rank` counts all ranks, as a link's does. */
typedef struct Shard {
    const Plan *plan;
    const PlanTensor *tensor;
    int rank;
} Shard;

/* Copies the shard out of a whole tensor on the host, as `dtype`. If `quantized` has a scale and `dtype` is wider, it
 * is dequantized. Allocates nothing. */
MUST_USE Status shard_take(Shard shard, const Tensor *whole, const QuantizedWeight *quantized, DType dtype, char *to,
                           Diag *diag);

/* The other way, for `count` elements of the shard from `first` on, which `from` starts with. */
void shard_put(Shard shard, const char *from, int64_t first, int64_t count, const Tensor *whole);

/* Replaces each whole param that the plan splits by a copy of one rank's shard. */
MUST_USE Status tensors_shard(Tensors *tensors, const Plan *plan, int rank, Diag *diag);

#endif
