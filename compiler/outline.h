/* What a spec declares, which the front end alone can tell. */
#ifndef FUSE8_COMPILER_OUTLINE_H
#define FUSE8_COMPILER_OUTLINE_H

#include "frontend/spec.h"
#include "passes/passes.h"

/* The JSON that f8_outline gives, to be freed; NULL when out of memory. */
char *outline_spec(const Spec *spec, const Graph *forward, const PassContext *cx);

#endif
