/* Spreads a tile program over the threads, and completes its reductions over rows. */
#include "runtime/cpu/launch.h"

enum {
    TASKS_PER_THREAD = 4,  /* so that a thread that is held up does not hold up the rest */
    TASK_WORK = 16 * 1024, /* in elements through a primitive; less is not worth waking a thread */
    CLOSED_COLUMNS = 1024,
};

static const TileInstr *first_instr(const Job *job, const TileProgram *program) {
    return job->frame->plan->instrs.items + program->first;
}

#define FOR_INSTRS(job, program) \
    for (const TileInstr *instr = first_instr(job, program), *end = instr + (program)->count; instr < end; instr++)

static bool reduces_columns(const TileInstr *instr) {
    return instr->op == TILE_COLUMN_SUM || instr->op == TILE_COLUMN_AMAX;
}

void program_open(const Job *job, const TileProgram *program) {
    FOR_INSTRS(job, program)
        if (instr->op == TILE_AMAX)
            atomic_init((_Atomic int32_t *)frame_address(job->frame, instr->buffer), 0);
}

typedef struct Closing {
    const Job *job;
    const TileInstr *instr;
    int64_t runs, width;
} Closing;

static void close_columns(const void *context, int64_t index, float *scratch) {
    (void)scratch;
    const Closing *closing = context;
    const Frame *frame = closing->job->frame;
    const SimdKernels *simd = closing->job->cpu->simd;
    int64_t column = index * CLOSED_COLUMNS, count = min64(CLOSED_COLUMNS, closing->width - column);
    const float *partials = (const float *)frame_address(frame, closing->instr->helper);
    float totals[CLOSED_COLUMNS] = {0};
    for (int64_t run = 0; run < closing->runs; run++)
        (closing->instr->op == TILE_COLUMN_SUM ? simd->add_into : simd->amax_into)(
            totals, partials + run * closing->width + column, count);
    DType dtype = frame_dtype(frame, closing->instr->buffer);
    simd->encode(frame_address(frame, closing->instr->buffer) + column * dtype_size(dtype), totals, dtype, count);
}

void program_close(const Job *job, const TileProgram *program) {
    const int64_t *extents = job->frame->extents;
    FOR_INSTRS(job, program)
        if (reduces_columns(instr)) {
            Closing closing = {job, instr, ceil_div(extents[program->rows], SUM_RUN_ROWS), extents[instr->pitch]};
            run_tasks(job->cpu, ceil_div(closing.width, CLOSED_COLUMNS), close_columns, &closing);
        }
}

int64_t program_task_rows(const Job *job, const TileProgram *program) {
    const Frame *frame = job->frame;
    int64_t rows = program->tile_rows, row_work = 0;
    FOR_INSTRS(job, program) {
        row_work +=
            frame->extents[instr->result == NONE ? instr->pitch : frame->plan->registers.items[instr->result].width];
        if (reduces_columns(instr) || instr->op == TILE_TRANSPOSE)
            rows = max64(rows, SUM_RUN_ROWS);
    }
    int64_t wanted =
        min64(frame->extents[program->rows] / ((int64_t)TASKS_PER_THREAD * job->cpu->threads), TRANSPOSE_ROWS);
    while (2 * rows <= wanted || rows * max64(row_work, 1) < TASK_WORK)
        rows *= 2;
    return rows;
}

typedef struct RowTasks {
    const Job *job;
    const TileProgram *program;
    int64_t rows, task_rows;
} RowTasks;

static void row_task(const void *context, int64_t index, float *scratch) {
    const RowTasks *tasks = context;
    int64_t row = index * tasks->task_rows;
    program_run(tasks->job, tasks->program, (Patch){row, min64(tasks->task_rows, tasks->rows - row)}, scratch);
}

void launch_rows(const Job *job, const TileProgram *program) {
    RowTasks tasks = {job, program, job->frame->extents[program->rows], program_task_rows(job, program)};
    program_open(job, program);
    run_tasks(job->cpu, ceil_div(tasks.rows, tasks.task_rows), row_task, &tasks);
    program_close(job, program);
}
