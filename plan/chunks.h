/* The sizes that follow from a rank's place in the mesh, and the rows that a chunk covers. */
#ifndef FUSE8_PLAN_CHUNKS_H
#define FUSE8_PLAN_CHUNKS_H

#include "plan/plan.h"

/* A GPU's kernels are launched for a whole bucket, so there a size is its bound over that. */
int64_t launched_size(const Plan *plan, Extent extent, const int64_t *buckets);

/* Sets the dims that no input gives, in both arrays, which may be one. `buckets` has the sizes that the kernels are
 * launched for. Chunks follow from those, so they stay the same over a bucket, and the same on every rank. */
void derive_dims(const Plan *plan, int rank, int64_t *dims, int64_t *buckets);

/* The same for the chunks of a loss, after that. `ignored` counts such labels in the input that the second names, which
 * is NONE if the chunks have all tokens. */
void derive_loss_dims(const Plan *plan, bool is_apart, int64_t ignored, int64_t *dims, int64_t *buckets);
int plan_counted_labels(const Plan *plan);

typedef struct Window {
    int64_t first, rows;
} Window;

/* The rows of its chunk that a kernel works on, out of `rows`, when the dims are at `buckets`. */
Window chunk_window(const Plan *plan, const PlanChunk *chunk, const int64_t *buckets, int64_t rows);

/* The same for a collective that moves rows. Unless it is an all-reduce, they are of one rank's shard. */
Window collective_window(const Plan *plan, const PlanKernel *kernel, const int64_t *buckets);

#endif
