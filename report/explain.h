/* report/ describes plans and runs to people and to tools. This header explains a plan: its kernels, its memory, and
 * what each pass did or declined to do. */
#ifndef FUSE8_REPORT_EXPLAIN_H
#define FUSE8_REPORT_EXPLAIN_H

#include "base/diag.h"
#include "report/cluster.h"
#include "report/explain_words.h"

/* The caller frees `text`. */
MUST_USE Status explain_text(const Plan *plan, Cluster stated, char **text, Diag *diag);
MUST_USE Status explain_json(const Plan *plan, Cluster stated, char **text, Diag *diag);

#endif
