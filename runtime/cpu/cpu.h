/* The CPU back end: runs a plan's kernels one after another, each on all threads. */
#ifndef FUSE8_RUNTIME_CPU_CPU_H
#define FUSE8_RUNTIME_CPU_CPU_H

#include "runtime/cpu/simd.h"
#include "runtime/frame.h"

enum { MAX_THREADS = 1024 };

typedef struct Cpu {
    const SimdKernels *simd;
    int threads;
    float *scratch; /* a part for each thread */
    int64_t scratch_floats;
} Cpu;

/* Zero threads means OpenMP's default, and a NULL name the best set of kernels. */
MUST_USE Status cpu_create(Cpu *cpu, const Plan *plan, int threads, const char *kernels, Diag *diag);
void cpu_destroy(Cpu *cpu);

int cpu_default_threads(void);
int64_t cpu_scratch_bytes(const Plan *plan); /* of one thread */

/* Allocates nothing. Stops after a kernel that leaves a fault in the frame. */
void cpu_run(const Cpu *cpu, Frame *frame, const PlanKernel *kernels, int count);

#endif
