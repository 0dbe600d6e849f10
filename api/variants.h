/* The schedules that a plan needs, each from a run of the passes. */
#ifndef FUSE8_API_VARIANTS_H
#define FUSE8_API_VARIANTS_H

#include "codegen/codegen.h"
#include "passes/passes.h"

MUST_USE Status build_variants(PlanBuilder *plan, const Graph *forward, PassContext cx);

#endif
