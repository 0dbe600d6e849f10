/* Places buffers in one block of memory, so that those which are never in use together share bytes. */
#ifndef FUSE8_CODEGEN_MEMORY_H
#define FUSE8_CODEGEN_MEMORY_H

#include "base/arena.h"

typedef struct LiveRange {
    int64_t bytes;
    int32_t first, last; /* launches, both included: the first that writes it, and the last that may overlap a use */
    int64_t offset;      /* the answer */
} LiveRange;

/* Returns the size of the block. */
int64_t place_ranges(Arena *arena, LiveRange *ranges, int count, int launch_count, int64_t alignment);

#endif
