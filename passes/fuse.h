/* What the parts of the fuse pass share. */
#ifndef FUSE8_PASSES_FUSE_H
#define FUSE8_PASSES_FUSE_H

#include "passes/partition.h"
#include "passes/passes.h"

static inline bool works_by_rows(const Group *group) {
    return group && !group->core;
}

static inline bool is_head(const Group *group) {
    return group->position % 2;
}

/* fuse_gather.c */
void gather_heads(Partition *p);
void gather_weight_work(Partition *p);
void gather_optimizer_work(Partition *p);

/* fuse_remarks.c. For each value that passes between two ops, says that they share a kernel, or why they do not. */
void remark_on_fusion(const Partition *p, Remarks *remarks);

#endif
