#include "plan/chunks.h"

int64_t launched_size(const Plan *plan, Extent extent, const int64_t *buckets) {
    const Polynomial *size = &plan->extents.items[extent];
    int64_t value;
    bool fits = plan_architecture(plan) ? poly_bound(size, buckets, &value) : poly_evaluate(size, buckets, &value);
    return fits ? max64(value, 0) : 0;
}

void derive_dims(const Plan *plan, int rank, int64_t *dims, int64_t *buckets) {
    for (int dim = plan_given_dims(plan); dim < plan->dims.count; dim++) {
        const PlanDim *rule = &plan->dims.items[dim];
        int ranks = plan_ranks(plan, rule->over), index = mesh_index(plan_mesh(plan), rule->over, rank);
        if (rule->kind == DIM_RANK) {
            buckets[dim] = dims[dim] = index;
        } else if (rule->kind == DIM_CHUNK_SHARD) {
            int64_t tokens = launched_size(plan, rule->tokens, buckets);
            buckets[dim] = dims[dim] = chunk_shard_rows(tokens, ranks, rule->chunks, rule->unit);
        } else if (rule->kind == DIM_SHARD) { /* its dim follows that of its chunks */
            int64_t tokens, chunk_shard = max64(dims[dim - 1], 1);
            if (!poly_evaluate(&plan->extents.items[rule->tokens], dims, &tokens))
                tokens = 0;
            buckets[dim] = rule->chunks * chunk_shard;
            dims[dim] = shard_rows(max64(tokens, 0), chunk_shard, index, ranks);
        }
    }
}

int plan_counted_labels(const Plan *plan) {
    for (const PlanDim *dim = plan->dims.items; dim < plan->dims.items + plan->dims.count; dim++)
        if (dim->kind == DIM_LOSS_CHUNK)
            return plan_find_tensor(plan, plan_text(plan, dim->labels));
    return NONE;
}

void derive_loss_dims(const Plan *plan, bool is_apart, int64_t ignored, int64_t *dims, int64_t *buckets) {
    for (int dim = plan_given_dims(plan); dim < plan->dims.count; dim++) {
        const PlanDim *rule = &plan->dims.items[dim];
        int64_t tokens;
        if (rule->kind == DIM_APART)
            buckets[dim] = dims[dim] = is_apart;
        if (rule->kind != DIM_LOSS_CHUNK)
            continue;
        if (!poly_evaluate(&plan->extents.items[rule->tokens], dims, &tokens))
            tokens = 0;
        buckets[dim] =
            max64(loss_chunk_rows(launched_size(plan, rule->tokens, buckets), rule->first_row, rule->bound), 1);
        dims[dim] = loss_chunk_rows(tokens - ignored, rule->first_row, rule->bound);
    }
}

Window chunk_window(const Plan *plan, const PlanChunk *chunk, const int64_t *buckets, int64_t rows) {
    if (!chunk->count)
        return (Window){0, rows};
    int64_t size = launched_size(plan, chunk->rows, buckets), first = chunk->index * size;
    return (Window){first, max64(min64(size, rows - first), 0)};
}

/* An all-reduce moves only its rows. The others move whole chunks, also where the tokens end within one. */
Window collective_window(const Plan *plan, const PlanKernel *kernel, const int64_t *buckets) {
    const PlanChunk *chunk = &kernel->chunk;
    int64_t rows = launched_size(plan, kernel->collective.rows, buckets);
    if (collective_is_all_reduce(kernel->collective.kind))
        return chunk_window(plan, chunk, buckets, rows);
    bool is_empty = chunk->count && chunk->index * launched_size(plan, chunk->chunk_tokens, buckets) >=
                                        launched_size(plan, chunk->tokens, buckets);
    return (Window){chunk->index * rows, is_empty ? 0 : rows};
}
