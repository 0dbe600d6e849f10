/* A GEMM with its prologue and epilogue, as one list of tasks with no barrier.
 *
 * The result is cut into bands of rows, and each band into tiles. A band's tasks are first the pieces of its prologue,
 * then its tiles. A tile waits only for its own band's prologue, whose rows are then still in cache, sums over all of
 * k, and runs the epilogue. No sum is ever split between threads. */
#include <sched.h>

#include "runtime/cpu/launch.h"

enum {
    TILES_PER_THREAD = 4,
    SMALLEST_SHARED_GEMM = 1 << 15, /* multiply-adds; less is not worth waking a thread */
    SPINS_BEFORE_YIELD = 1000,
};

typedef struct GemmTasks {
    const Job *job;
    const TileProgram *prologue, *epilogue;
    GemmTile whole;
    int64_t band_rows, tile_columns, piece_rows;
    int64_t pieces, tiles;     /* of a band */
    _Atomic int32_t *finished; /* pieces, for each band */
} GemmTasks;

static int64_t sum_floats(int64_t rows) {
    return min64(rows, GEMM_TILE_ROWS) * GEMM_SUM_PITCH;
}

int64_t gemm_scratch_floats(const Plan *plan, const PlanGemm *gemm) {
    return sum_floats(plan_extent_bound(plan, gemm->m)) +
           max64(GEMM_DECODED_FLOATS, plan->programs.items[gemm->epilogue].scratch_floats);
}

/* Larger tiles decode less for each product, so they shrink only until every thread has a few. */
static void choose_tiles(GemmTasks *tasks, int threads) {
    int64_t m = tasks->whole.rows, n = tasks->whole.columns;
    int64_t bands = ceil_div(m, GEMM_TILE_ROWS), tiles = ceil_div(n, EPILOGUE_COLUMNS);
    bool is_shared = threads > 1 && (double)m * (double)n * (double)tasks->whole.depth >= SMALLEST_SHARED_GEMM;
    while (is_shared && bands * tiles < (int64_t)TILES_PER_THREAD * threads) {
        bool can_cut_rows = m / bands >= (int64_t)2 * GEMM_ROW_UNIT, can_cut_columns = n / tiles > PANEL_WIDTH;
        if (can_cut_rows && (m / bands >= n / tiles || !can_cut_columns))
            bands++;
        else if (can_cut_columns)
            tiles++;
        else
            break;
    }
    tasks->band_rows = min64(round_up(ceil_div(m, bands), GEMM_ROW_UNIT), m);
    tasks->tile_columns = round_up(ceil_div(max64(n, 1), max64(tiles, 1)), PANEL_WIDTH);
    tasks->tiles = ceil_div(n, tasks->tile_columns);
}

static void wait_for_prologue(const GemmTasks *tasks, int64_t band) {
    for (int64_t spins = 0; atomic_load_explicit(&tasks->finished[band], memory_order_acquire) < tasks->pieces; spins++)
        if (spins > SPINS_BEFORE_YIELD)
            sched_yield();
}

static void gemm_task(const void *context, int64_t index, float *scratch) {
    const GemmTasks *tasks = context;
    int64_t band = index / (tasks->pieces + tasks->tiles), place = index % (tasks->pieces + tasks->tiles);
    GemmTile tile = tasks->whole;
    tile.row = band * tasks->band_rows;
    tile.rows = min64(tasks->band_rows, tasks->whole.rows - tile.row);
    if (place < tasks->pieces) {
        int64_t skipped = place * tasks->piece_rows;
        if (skipped < tile.rows)
            program_run(tasks->job, tasks->prologue,
                        (Patch){tile.row + skipped, min64(tasks->piece_rows, tile.rows - skipped)}, scratch);
        atomic_fetch_add_explicit(&tasks->finished[band], 1, memory_order_release);
        return;
    }
    if (tasks->prologue)
        wait_for_prologue(tasks, band);
    tile.column = (place - tasks->pieces) * tasks->tile_columns;
    tile.columns = min64(tasks->tile_columns, tasks->whole.columns - tile.column);
    tile.sums = scratch;
    tile.decoded = scratch + sum_floats(tile.rows);
    tasks->job->cpu->simd->gemm(&tile);
    program_run(tasks->job, tasks->epilogue, (Patch){tile.row, tile.rows, tile.column, tile.columns, tile.sums},
                tile.decoded);
}

static GemmOperand operand(const Frame *frame, int32_t buffer, Layout layout, Extent outer) {
    return (GemmOperand){frame_address(frame, buffer), frame_dtype(frame, buffer), layout, frame->extents[outer]};
}

static void run_gemm(GemmTasks *tasks) {
    const Job *job = tasks->job;
    choose_tiles(tasks, job->cpu->threads);
    int64_t bands = ceil_div(tasks->whole.rows, tasks->band_rows);
    if (tasks->prologue) {
        tasks->piece_rows = program_task_rows(job, tasks->prologue);
        tasks->pieces = ceil_div(tasks->band_rows, tasks->piece_rows);
        tasks->finished = (_Atomic int32_t *)frame_address(job->frame, job->kernel->gemm.progress);
        for (int64_t band = 0; band < bands; band++)
            atomic_init(&tasks->finished[band], 0);
    }
    run_tasks(job->cpu, bands * (tasks->pieces + tasks->tiles), gemm_task, tasks);
}

void launch_gemm(const Job *job) {
    const Frame *frame = job->frame;
    const PlanGemm *gemm = &job->kernel->gemm;
    const TileProgram *programs = frame->plan->programs.items;
    GemmTasks tasks = {job, job->kernel->rows == NONE ? NULL : &programs[job->kernel->rows], &programs[gemm->epilogue]};
    tasks.whole = (GemmTile){operand(frame, gemm->a, gemm->a_layout, gemm->m),
                             operand(frame, gemm->b, gemm->b_layout, gemm->n), .depth = frame->extents[gemm->k],
                             .rows = frame->extents[gemm->m], .columns = frame->extents[gemm->n]};
    if (tasks.prologue)
        program_open(job, tasks.prologue);
    program_open(job, tasks.epilogue);
    if (tasks.whole.rows)
        run_gemm(&tasks);
    if (tasks.prologue)
        program_close(job, tasks.prologue);
    program_close(job, tasks.epilogue);
}
