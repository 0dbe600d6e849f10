/* What the kernels of the CPU back end share. */
#ifndef FUSE8_RUNTIME_CPU_LAUNCH_H
#define FUSE8_RUNTIME_CPU_LAUNCH_H

#include "runtime/cpu/frame.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/simd/kernel_sets.h"

enum { TASKS_PER_THREAD = 4 }; /* so that a thread that is held up does not hold up the rest */

/* What kernels run on. */
typedef struct Cores {
    const KernelSet *set;
    const SimdKernels *simd; /* that set's */
    int threads;
    float *scratch; /* a part for each thread */
    int64_t scratch_floats;
    ThreadPool *pool; /* during a call */
} Cores;

/* A kernel under way. */
typedef struct Job {
    const Cores *cores;
    Frame *frame;
    const PlanKernel *kernel;
} Job;

/* Threads claim tasks in the order of their indices, so a task may wait for one with a lower index. */
static inline void run_tasks(const Cores *cores, int64_t count, Task *task, const void *context) {
    if (count > 1 && cores->threads > 1)
        pool_for(cores->pool, count, task, context, cores->scratch);
    else
        for (int64_t index = 0; index < count; index++)
            task(context, index, cores->scratch);
}

/* The part of its tensors that one run of a tile program covers. */
typedef struct Patch {
    int64_t row, rows;        /* within its group, `row` starts a run of a column sum and a block of a cast */
    int64_t group, group_row; /* its number and its first row; zeros where there are no groups */
    int64_t column, columns;  /* only for an epilogue */
    const float *sums;        /* the GEMM's, in rows of GEMM_SUM_PITCH */
} Patch;

/* Where rows have no groups, they are one. */
typedef struct Groups {
    const int32_t *offsets; /* NULL if they are even */
    int64_t count, rows;
    int64_t skipped; /* of a chunk, which has no groups: the rows before its own */
} Groups;

static inline Groups groups_of(const Frame *frame, Grouping grouping, int64_t rows) {
    return (Groups){grouping.count ? frame_integers(frame, grouping.offsets) : NULL, max64(grouping.count, 1), rows};
}

static inline int64_t group_start(const Groups *groups, int64_t group) {
    return groups->offsets ? groups->offsets[group] : groups->rows / groups->count * group;
}

static inline int64_t used_rows(const Groups *groups) {
    return groups->offsets ? groups->offsets[groups->count] : groups->rows;
}

/* Runs of up to `unit` rows, none of which spans two groups, are numbered by first_run. Some numbers have no rows. */
static inline int64_t count_runs(const Groups *groups, int64_t unit) {
    return groups->count == 1 ? ceil_div(used_rows(groups), unit) : first_run(groups->count, used_rows(groups), unit);
}

Groups launched_groups(const Job *job, const TileProgram *program); /* within the kernel's chunk */
Patch find_run(const Groups *groups, int64_t index, int64_t unit);

/* interpreter.c */
void program_run(const Job *job, const TileProgram *program, Patch patch, float *scratch);

/* Starts to fetch what a patch of few rows will load. Such a patch is over before the hardware's prefetcher notices it.
 */
void program_prefetch(const Job *job, const TileProgram *program, Patch patch);

/* rows.c. A program's reductions over rows are opened before its first patch, and closed after the last chunk's. */
void program_open(const Job *job, const TileProgram *program);
void program_close(const Job *job, const TileProgram *program);
int64_t program_task_rows(const Job *job, const TileProgram *program); /* a power of two */
void launch_rows(const Job *job, const TileProgram *program);

/* What a TILE_CAST_BLOCKS reads. */
typedef struct CastInput {
    const char *data;
    DType dtype;
    int64_t pitch;
    const float *globals; /* NULL if there are none; otherwise `global_pitch` apart, from row to row */
    int64_t global_pitch;
    const float *key; /* NULL, or the bits of an i32 */
} CastInput;

/* blocks.c */
void cast_blocks(const Job *job, const TileProgram *program, const TileInstr *instr, Patch rows, CastInput input,
                 float *scratch);
void transform_rows(const Job *job, const TileInstr *instr, int64_t row, int64_t rows); /* up to HADAMARD_SIZE */

/* The first page that a token at `position`, or any later one, attends to. A window of 0 has no end. */
static inline int64_t first_page_seen(int64_t position, int64_t window, int64_t page_size) {
    return window ? max64(position - window + 1, 0) / page_size : 0;
}

bool indices_fit(const Job *job); /* or raises a fault */

/* operands.c. One group's part of an operand of the job's GEMM. */
GemmOperand group_operand(const Job *job, Groups tokens, int64_t group, GemmSide side);

void launch_pack(const Job *job);
void launch_gemm(const Job *job);
int64_t gemm_scratch_floats(const Plan *plan, const PlanGemm *gemm);
void launch_attention(const Job *job);
int64_t decoding_scratch_floats(const PlanAttention *plan);
bool offsets_fit(const Job *job, const int32_t *offsets, int64_t count, int64_t rows); /* or raises the fault */
void launch_cache_slots(const Job *job);
void launch_scatter(const Job *job);
void launch_sort(const Job *job);

#endif
