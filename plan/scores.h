/* The sizes of attention's scores, and of what is broadcast to them, for attention without offsets. */
#ifndef FUSE8_PLAN_SCORES_H
#define FUSE8_PLAN_SCORES_H

#include "plan/plan.h"

typedef struct ScoreSizes {
    int64_t of[SCORE_RANK]; /* by ScoreAxis */
} ScoreSizes;

static inline ScoreSizes attention_score_sizes(const PlanAttention *a, const int64_t *extents) {
    int64_t queries = extents[a->length], keys = extents[a->key_length];
    int64_t batch = queries ? extents[a->rows] / queries : extents[a->key_rows] / max64(keys, 1);
    return (ScoreSizes){{batch, a->heads, queries, keys}};
}

/* Of a tensor that has only these axes and the keys, and is broadcast along the others. */
static inline ScoreSizes score_sizes_along(ScoreSizes sizes, int axes) {
    for (int axis = 0; axis < SCORE_KEYS; axis++)
        sizes.of[axis] = axes >> axis & 1 ? sizes.of[axis] : 1;
    return sizes;
}

/* A key whose bias lies further than this below a query's top bias has no weight, and is skipped. That covers the
 * lowest finite number beside any ordinary one, and to make up for it a score would have to be as large itself. */
static inline float bias_range(DType dtype) {
    return (float)(dtype_largest(dtype) / 2);
}

/* Those along which the mask, the bias or the top bias can differ. `causal` gives the last the axis of queries. */
static inline int term_axes(const PlanAttention *a) {
    return a->mask_axes | a->bias_axes | (a->buffers[SLOT_BIAS] != NONE) << SCORE_QUERIES;
}

static inline ScoreSizes top_bias_sizes(const PlanAttention *a, ScoreSizes sizes) {
    sizes.of[SCORE_KEYS] = 1;
    return score_sizes_along(sizes, term_axes(a));
}

/* The squares of scores, as far as those can tell them apart. */
enum { SCORE_TILE = 64 };

static inline ScoreSizes score_tiles(const PlanAttention *a, ScoreSizes sizes) {
    for (int axis = SCORE_QUERIES; axis <= SCORE_KEYS; axis++)
        sizes.of[axis] = ceil_div(sizes.of[axis], SCORE_TILE);
    return score_sizes_along(sizes, term_axes(a));
}

/* Stops at more than any buffer holds. */
static inline int64_t count_scores(ScoreSizes sizes) {
    int64_t count = 1;
    for (int axis = 0; axis < SCORE_RANK; axis++)
        if (__builtin_mul_overflow(count, sizes.of[axis], &count) || count > 2 * MAX_PLAN_BYTES)
            count = 2 * MAX_PLAN_BYTES;
    return count;
}

#endif
