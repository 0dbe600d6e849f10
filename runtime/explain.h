/* Describes a plan: its kernels, its memory, and what each pass did or declined to do. */
#ifndef FUSE8_RUNTIME_EXPLAIN_H
#define FUSE8_RUNTIME_EXPLAIN_H

#include "base/diag.h"
#include "runtime/plan.h"

/* The caller frees `text`. */
MUST_USE Status explain_text(const Plan *plan, char **text, Diag *diag);
MUST_USE Status explain_json(const Plan *plan, char **text, Diag *diag);

/* The schedule that a long run settles on. */
const PlanVariant *plan_steady_variant(const Plan *plan);

/* Of the GEMMs and attention of one step at the dims' bounds, counting only the pairs that attention's mask leaves, and
 * nothing that backward recomputes. */
double plan_step_flops(const Plan *plan);
double kernel_flops(const Plan *plan, const PlanKernel *kernel);

/* The sizes of the buffers that a kernel reads or writes, each counted once, at the dims' bounds. `seen` is scratch,
 * with an element for each buffer, and starts as zeros for the first kernel. */
int64_t kernel_bytes(const Plan *plan, const PlanKernel *kernel, const PlanKernel **seen);

/* For a collective: what one rank sends, at the dims' bounds, if a sum goes as a scatter and a gather. */
int64_t kernel_sent_bytes(const Plan *plan, const PlanKernel *kernel);
DType kernel_sent_type(const Plan *plan, const PlanKernel *kernel);

#endif
