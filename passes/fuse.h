/* What the two halves of the fuse pass share. */
#ifndef FUSE8_PASSES_FUSE_H
#define FUSE8_PASSES_FUSE_H

#include "passes/partition.h"
#include "passes/passes.h"

/* For each value that passes between two ops, says that they share a kernel, or why they do not. */
void remark_on_fusion(const Partition *p, Remarks *remarks);

#endif
