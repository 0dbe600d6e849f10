/* What the kernels of the CPU back end share. */
#ifndef FUSE8_RUNTIME_CPU_LAUNCH_H
#define FUSE8_RUNTIME_CPU_LAUNCH_H

#include "runtime/cpu/cpu.h"

/* A kernel under way. */
typedef struct Job {
    const Cpu *cpu;
    Frame *frame;
    const PlanKernel *kernel;
} Job;

typedef void Task(const void *context, int64_t index, float *scratch);

/* Threads claim tasks in the order of their indices, so a task may wait for one with a lower index. */
void run_tasks(const Cpu *cpu, int64_t count, Task *task, const void *context);

/* The part of its tensors that one run of a tile program covers. */
typedef struct Patch {
    int64_t row, rows;       /* `row` is a multiple of SUM_RUN_ROWS if the program reduces columns */
    int64_t column, columns; /* only for an epilogue */
    const float *sums;       /* the GEMM's, in rows of GEMM_SUM_PITCH */
} Patch;

/* interpreter.c */
void program_run(const Job *job, const TileProgram *program, Patch patch, float *scratch);

/* rows.c. A program's reductions over rows are opened before any patch runs, and closed after the last. */
void program_open(const Job *job, const TileProgram *program);
void program_close(const Job *job, const TileProgram *program);
int64_t program_task_rows(const Job *job, const TileProgram *program); /* a power of two */
void launch_rows(const Job *job, const TileProgram *program);

void launch_gemm(const Job *job);
int64_t gemm_scratch_floats(const Plan *plan, const PlanGemm *gemm);
void launch_attention(const Job *job);
void launch_scatter(const Job *job);

#endif
