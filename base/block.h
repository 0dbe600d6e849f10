/* Large blocks of memory for tensors. */
#ifndef FUSE8_BASE_BLOCK_H
#define FUSE8_BASE_BLOCK_H

#include "base/diag.h"

/* Zeroed and aligned to a cache line. Pages that are never touched cost no memory. `purpose` is for the message. */
MUST_USE Status block_create(int64_t bytes, const char *purpose, char **block, Diag *diag);
void block_destroy(void *block);

int64_t block_slack(int64_t bytes); /* what a block of that size takes beyond it, where the system has huge pages */

#endif
