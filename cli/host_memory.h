/* The host's memory, as Linux tells of it. */
#ifndef FUSE8_CLI_HOST_MEMORY_H
#define FUSE8_CLI_HOST_MEMORY_H

#include <stdint.h>

int64_t resident_bytes(void); /* of this process, without the files that it has mapped */

/* What this process may hold in all, without swap: its even part among so many. */
int64_t host_memory_of_rank(int64_t ranks);

#endif
