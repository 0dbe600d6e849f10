/* runtime/cpu/ is the CPU back end. It runs a plan's kernels one after another, each on all threads. */
#ifndef FUSE8_RUNTIME_CPU_CPU_H
#define FUSE8_RUNTIME_CPU_CPU_H

#include "runtime/cpu/comm_thread.h"
#include "runtime/cpu/launch.h"
#include "runtime/device/collectives.h"

enum { MAX_THREADS = 1024 };

typedef struct Cpu {
    Device device;
    Cores cores;
    struct {
        char *block;
        int64_t floats; /* for each thread */
    } sample_scratch;
    bool met_nonfinite; /* since the last wait */
    int32_t alarm;
    int32_t fault, any_fault; /* see Device */
    struct {
        int64_t *extents;
        bool stages[MAX_VARIANTS][STAGE_COUNT];
    } checked; /* what is known to stay within its memory at these sizes */

    /* With several ranks. */
    CommThread *comm_thread;
    Cores comm_cores; /* that thread alone */
    Transfer *transfers;
    Frame *frame; /* during a call */
    int64_t dims[MAX_DIMS], *extents;
} Cpu;

int cpu_default_threads(void);
int64_t cpu_scratch_bytes(const Plan *plan); /* of one thread */

#endif
