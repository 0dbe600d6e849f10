/* The verifier, which runs after every pass. */
#ifndef FUSE8_IR_VERIFY_H
#define FUSE8_IR_VERIFY_H

#include "ir/graph.h"

/* Checks every law of the IR. A breach is a bug in the pass named by `after`, and gives ERR_INTERNAL. */
MUST_USE Status graph_verify(const Graph *g, const char *after);

#endif
