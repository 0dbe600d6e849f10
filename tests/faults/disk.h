/* The linker sends the calls that change a disk through here, so that any of them can meet a full disk or a kill. */
#ifndef FUSE8_TESTS_FAULTS_DISK_H
#define FUSE8_TESTS_FAULTS_DISK_H

#include <stdbool.h>

typedef enum Mishap { DISK_FILLS, PROCESS_IS_KILLED } Mishap;

/* After so many more calls of this thread; a write gets half way first. The second says whether it came to that, and
 * calls it off. */
void disk_fail_after(long calls, Mishap mishap);
bool disk_has_failed(void);

void disk_refuse_nameless_files(bool refuses); /* as NFS does */

#endif
