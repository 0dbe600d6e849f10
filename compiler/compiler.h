/* compiler/ is the pipeline from the text of a spec to a plan: the front end, then the passes and codegen for each
 * variant. It reads no tensors and looks at no device, so its callers settle both. */
#ifndef FUSE8_COMPILER_COMPILER_H
#define FUSE8_COMPILER_COMPILER_H

#include "base/file.h"
#include "frontend/frontend.h"
#include "passes/passes.h"
#include "plan/plan.h"

typedef struct CompileRequest {
    const char *file; /* for messages, and where relative imports start */
    Span spec;
    Options options; /* with a target that target_at knows */
    Observers observers;
} CompileRequest;

MUST_USE Status compile_spec_text(const CompileRequest *request, Plan **plan, Diag *diag);

/* The same in two halves, for a caller that looks at the graph or tells the passes more, as of stored weights. All of a
 * compilation lives in the arena. */
typedef struct Compilation {
    Spec spec;
    Graph *forward;
    PassContext cx;
    Options given; /* before they were settled */
} Compilation;

MUST_USE Status compilation_start(Compilation *c, Arena *arena, const CompileRequest *request, Diag *diag);
MUST_USE Status compilation_finish(const Compilation *c, Plan **plan);

/* The first half again, for a plan, which holds no graph. */
MUST_USE Status compilation_resume(Compilation *c, Arena *arena, const Plan *plan, Diag *diag);

MUST_USE Status rebuild_plan(const PlanSource *source, Plan **plan, Diag *diag); /* a PlanRebuilder */

#endif
