/* What kernels cost in arithmetic, memory traffic and communication, counted from the plan. */
#ifndef FUSE8_PLAN_COSTS_H
#define FUSE8_PLAN_COSTS_H

#include "plan/plan.h"

/* Of the GEMMs and attention of one step at the dims' bounds, counting only the pairs that `causal` and `window`
 * leave, and nothing that backward recomputes. */
double plan_step_flops(const Plan *plan);

/* What one of the plan's kernels does, with all that it recomputes. */
double gemm_used_share(const Plan *plan, const PlanGemm *gemm); /* of its tokens; less than 1 if some are spare */
double kernel_flops(const Plan *plan, const PlanKernel *kernel);

/* Whether it belongs to forward's chunks of a loss, which have rows only in a call without backward. */
bool kernel_is_idle_in_step(const Plan *plan, const PlanKernel *kernel);

static inline bool kernel_reads_cache(const PlanKernel *kernel) {
    return kernel->kind == KERNEL_ATTENTION && kernel->attention.page_size && kernel->attention.goal == ATTEND_FOR_Y;
}

/* What a kernel of attention is charged for. Each sequence's context ends with its tokens of this step. */
typedef struct Sequences {
    double count, tokens, context;
} Sequences;

Sequences attention_sequences(const Plan *plan, const PlanKernel *kernel);

static inline int64_t chunks_of(const PlanKernel *kernel) {
    return max64(kernel->chunk.count, 1);
}

/* Is called at least once for each buffer that the kernel reads or writes. */
typedef void BufferVisitor(void *context, int32_t buffer);
void kernel_visit_buffers(const Plan *plan, const PlanKernel *kernel, BufferVisitor *visit, void *context);

/* The sizes of those buffers, each counted once, at the dims' bounds; of a table or a cache, only the rows that it
 * takes or stores. `seen` is scratch, with a NULL for each buffer. */
int64_t kernel_bytes(const Plan *plan, const PlanKernel *kernel, const PlanKernel **seen);

/* For a collective: what one rank sends, at the dims' bounds, if a sum goes as a scatter and a gather. */
int64_t kernel_sent_bytes(const Plan *plan, const PlanKernel *kernel);
DType kernel_sent_type(const Plan *plan, const PlanKernel *kernel);

#endif
