/* A GEMM with its prologue and epilogue, as one list of tasks with no barrier.
 *
 * The result is cut into bands of rows, and each band into tiles. A band's tasks are first the pieces of its prologue,
 * then its tiles. A tile waits only for its own band's prologue, whose rows are then still in cache, sums over all of
 * k, and runs the epilogue. No sum is ever split between threads.
 *
 * With groups or batches, a band lies within one, and takes its part of each operand. With merged linears, a tile lies
 * within one, and takes its weight. */
#include <math.h>
#include <string.h>

#include "runtime/cpu/launch.h"

enum {
    SMALLEST_SHARED_GEMM = 1 << 15, /* multiply-adds; less is not worth waking a thread */
    STREAMED_TASK_WEIGHTS = 1 << 20,
    STREAMED_FP4_TASK_WEIGHTS = 1 << 22,
    MICRO_TILE_COLUMNS = 64, /* the widest of any set of kernels */
};

typedef struct GemmTasks {
    const Job *job;
    const GemmKernel *kernel;
    const TileProgram *prologue, *epilogue;
    Groups tokens, bands; /* the second are of the result's rows */
    int64_t n, k;
    int64_t decoded_floats;
    int64_t band_rows, piece_rows;
    int64_t tile_columns;      /* of a task, which takes up to EPILOGUE_COLUMNS of them at a time */
    int64_t pieces, tiles;     /* of a band */
    _Atomic int32_t *finished; /* pieces, for each band */
} GemmTasks;

/* A thread's scratch has the sums, then the kernel's room, then the epilogue's. */
static int64_t sum_floats(int64_t rows) {
    return (min64(rows, GEMM_TILE_ROWS) + SPARE_ROWS) * GEMM_SUM_PITCH;
}

/* Some kernels keep whole rows of a, if there is room: in FP32 to stream a weight, or as integers. Each
 * LARGE_BLOCK of k is given a lane for each element and the padding of a span, which covers both. */
static int64_t decoded_floats(const Plan *plan, const PlanGemm *gemm) {
    enum { MOST_KEPT_FLOATS = 1 << 20 };
    int64_t m = min64(plan_extent_bound(plan, gemm->m), GEMM_TILE_ROWS),
            k = min64(plan_extent_bound(plan, gemm->k), MOST_KEPT_FLOATS);
    int64_t streamed = gemm->b_layout == LAYOUT_PANELS ? min64(m, STREAMED_ROWS) + SPARE_ROWS : 0;
    int64_t floats = max64(streamed, gemm->fast_accumulation ? m : 0) * ceil_div(max64(k, 0), LARGE_BLOCK) *
                     (LARGE_BLOCK + REGISTER_ALIGN);
    return GEMM_DECODED_FLOATS + min64(floats, MOST_KEPT_FLOATS);
}

int64_t gemm_scratch_floats(const Plan *plan, const PlanGemm *gemm) {
    return sum_floats(plan_extent_bound(plan, gemm->m)) + decoded_floats(plan, gemm) +
           plan->programs.items[gemm->epilogue].scratch_floats;
}

typedef struct Tiling {
    int64_t rows, columns;
} Tiling;

/* Of a task, in multiply-adds for each k. It also decodes its rows of a and its columns of b. */
static double work_of(const GemmTasks *tasks, Tiling task) {
    const GemmKernel *kernel = tasks->kernel;
    double column = kernel->decoding.column;
    if (kernel->sums_integers && tasks->job->kernel->gemm.b_layout == LAYOUT_PANELS)
        column /= 3; /* they are rounded already */
    return ((double)task.rows + column) * (double)(task.columns + kernel->decoding.row);
}

static int64_t next_narrower(int64_t columns, int64_t n) {
    if (columns <= EPILOGUE_COLUMNS)
        return columns - (columns > MICRO_TILE_COLUMNS ? MICRO_TILE_COLUMNS : PANEL_WIDTH);
    int64_t parts = ceil_div(n, columns);
    return max64(min64(round_up(ceil_div(n, parts + 1 + parts / 4), MICRO_TILE_COLUMNS), columns - MICRO_TILE_COLUMNS),
                 EPILOGUE_COLUMNS);
}

/* Larger tasks decode less for each product, and smaller ones keep the threads even. */
static Tiling quickest_tiling(const GemmTasks *tasks, int64_t groups, int64_t m, int64_t unit, int threads) {
    const double straggle = 0.15; /* of a task, since threads never end together */
    const int64_t n = max64(tasks->n, 1), narrowest = tasks->kernel->is_guarded ? EPILOGUE_COLUMNS : PANEL_WIDTH;
    const int64_t widest = max64(tasks->kernel->keeps_rows ? round_up(n, MICRO_TILE_COLUMNS) : 0, EPILOGUE_COLUMNS);
    Tiling best = {unit, narrowest};
    double least = INFINITY;
    int64_t fewest_bands = ceil_div(m, GEMM_TILE_ROWS / unit * unit);
    for (int64_t bands = fewest_bands;
         bands < fewest_bands + 2 * (int64_t)threads && (bands == 1 || m > (bands - 1) * unit); bands += 1 + bands / 8)
        for (int64_t columns = widest; columns >= narrowest; columns = next_narrower(columns, n)) {
            Tiling task = {round_up(ceil_div(m, bands), unit), columns};
            int64_t rounds = ceil_div(groups * ceil_div(m, task.rows) * ceil_div(n, columns), threads);
            double time =
                ((double)rounds + straggle) * work_of(tasks, (Tiling){min64(task.rows, m), min64(columns, n)});
            if (time < least) {
                least = time;
                best = task;
            }
        }
    return best;
}

/* A few rows stream through the weight, so each thread should have long runs of it to itself. Each task decodes the
 * rows again, which weighs more beside FP4. */
static int64_t streamed_columns(int64_t n, int64_t k, DType dtype, int threads) {
    int64_t weights = dtype_is_fp4(dtype) ? STREAMED_FP4_TASK_WEIGHTS : STREAMED_TASK_WEIGHTS;
    int64_t tasks = round_up(ceil_div(n * k + 1, weights), threads), columns = ceil_div(n, tasks);
    return round_up(max64(columns, 1), columns > 4 * (int64_t)EPILOGUE_COLUMNS ? EPILOGUE_COLUMNS : PANEL_WIDTH);
}

static void choose_tiles(GemmTasks *tasks, int threads) {
    int64_t rows = used_rows(&tasks->bands), n = tasks->n, groups = min64(tasks->bands.count, rows),
            m = ceil_div(rows, groups);
    int64_t unit = tasks->prologue && tasks->prologue->block_rows > 1 ? tasks->prologue->block_rows : SUM_RUN_ROWS;
    int64_t tallest = GEMM_TILE_ROWS / unit * unit;
    threads = (double)rows * (double)n * (double)tasks->k >= SMALLEST_SHARED_GEMM ? threads : 1;
    Tiling tile = m <= STREAMED_ROWS && !tasks->kernel->is_guarded
                      ? (Tiling){unit, streamed_columns(n, tasks->k, tasks->job->kernel->gemm.b_type, threads)}
                      : quickest_tiling(tasks, groups, m, unit, threads);
    /* A group may be far larger than the mean, and each further band decodes its weights again. */
    tasks->band_rows = tasks->bands.offsets && ceil_div(m, tile.rows) <= ceil_div(m, tallest) ? tallest : tile.rows;
    tasks->tile_columns = tile.columns;
    tasks->tiles = ceil_div(n, tasks->tile_columns);
}

static void wait_for_prologue(const GemmTasks *tasks, int64_t band) {
    for (int64_t spins = 0; atomic_load_explicit(&tasks->finished[band], memory_order_acquire) < tasks->pieces; spins++)
        back_off(spins);
}

static void swap_rows(float *sums, int64_t one, int64_t other) {
    float kept[EPILOGUE_COLUMNS];
    memcpy(kept, sums + one * GEMM_SUM_PITCH, sizeof kept);
    memmove(sums + one * GEMM_SUM_PITCH, sums + other * GEMM_SUM_PITCH, sizeof kept);
    memcpy(sums + other * GEMM_SUM_PITCH, kept, sizeof kept);
}

/* The rows go to the top of the tile meanwhile, where they fill the micro-kernel's strips. */
static void sum_again_in_fp32(const KernelSet *set, GemmTile tile, const RowList *list) {
    for (int i = 0; i < list->count; i++)
        swap_rows(tile.sums, i, list->rows[i]);
    tile.only = list;
    fp32_gemm_kernel(set)->multiply(&tile);
    for (int i = list->count - 1; i >= 0; i--)
        swap_rows(tile.sums, i, list->rows[i]);
}

static void run_tile(const GemmTasks *tasks, const GemmTile *tile, Patch patch) {
    tile->doubtful->count = 0;
    if (patch.rows <= STREAMED_ROWS)
        program_prefetch(tasks->job, tasks->epilogue, patch);
    tasks->kernel->multiply(tile);
    if (tile->doubtful->count)
        sum_again_in_fp32(tasks->job->cores->set, *tile, tile->doubtful);
    if (tasks->job->kernel->gemm.is_batched) /* its epilogue knows nothing of them */
        patch.group = patch.group_row = 0;
    program_run(tasks->job, tasks->epilogue, patch, tile->decoded + tile->decoded_floats);
}

/* The columns from the patch's up to `end`. */
static void run_tiles(const GemmTasks *tasks, Patch patch, int64_t end, float *scratch) {
    const Job *job = tasks->job;
    const PlanGemm *gemm = &job->kernel->gemm;
    RowList doubtful;
    bool holds_rows = false;
    GemmTile tile = {
        .a = group_operand(job, tasks->tokens, patch.group, gemm_side_a(gemm)),
        .depth = tasks->k,
        .row = patch.row - patch.group_row,
        .rows = patch.rows,
        .sums = scratch,
        .decoded = scratch + sum_floats(patch.rows),
        .decoded_floats = tasks->decoded_floats,
        .is_one_of_several = end - patch.column > EPILOGUE_COLUMNS || gemm->merged_count,
        .holds_rows = &holds_rows,
        .doubtful = &doubtful,
    };
    if (gemm->role == GEMM_WGRAD)
        tile.depth = group_start(&tasks->tokens, patch.group + 1) - group_start(&tasks->tokens, patch.group);
    patch.sums = tile.sums;
    int64_t first = 0;
    for (int i = 0; i < gemm_linears(gemm); i++) {
        PlanGemm linear = gemm_of_linear(gemm, i);
        int64_t next = first + job->frame->extents[linear.n];
        tile.b = group_operand(job, tasks->tokens, patch.group, gemm_side_b(&linear));
        for (int64_t last = min64(end, next); patch.column < last; patch.column += patch.columns) {
            tile.column = patch.column - first;
            tile.columns = patch.columns = min64(EPILOGUE_COLUMNS, last - patch.column);
            if (gemm->column_scales != NONE)
                tile.column_scales = (const float *)frame_address(job->frame, gemm->column_scales) +
                                     patch.group * tasks->n + patch.column;
            run_tile(tasks, &tile, patch);
        }
        first = next;
    }
}

static void gemm_task(const void *context, int64_t index, float *scratch) {
    const GemmTasks *tasks = context;
    int64_t band = index / (tasks->pieces + tasks->tiles), place = index % (tasks->pieces + tasks->tiles);
    Patch patch = find_run(&tasks->bands, band, tasks->band_rows);
    if (!patch.rows)
        return;
    if (place < tasks->pieces) {
        patch.row += place * tasks->piece_rows;
        patch.rows = min64(tasks->piece_rows, patch.rows - place * tasks->piece_rows);
        if (patch.rows > 0 && tasks->bands.rows <= STREAMED_ROWS)
            program_prefetch(tasks->job, tasks->prologue, patch);
        if (patch.rows > 0)
            program_run(tasks->job, tasks->prologue, patch, scratch);
        atomic_fetch_add_explicit(&tasks->finished[band], 1, memory_order_release);
        return;
    }
    if (tasks->prologue)
        wait_for_prologue(tasks, band);
    patch.column = (place - tasks->pieces) * tasks->tile_columns;
    run_tiles(tasks, patch, patch.column + tasks->tile_columns, scratch);
}

static void run_gemm(GemmTasks *tasks) {
    const Job *job = tasks->job;
    choose_tiles(tasks, job->cores->threads);
    int64_t bands = count_runs(&tasks->bands, tasks->band_rows);
    if (tasks->prologue) {
        tasks->piece_rows = program_task_rows(job, tasks->prologue);
        tasks->pieces = ceil_div(min64(tasks->band_rows, tasks->bands.rows), tasks->piece_rows);
        tasks->finished = (_Atomic int32_t *)frame_address(job->frame, job->kernel->gemm.progress);
        for (int64_t band = 0; band < bands; band++)
            atomic_init(&tasks->finished[band], 0);
    }
    run_tasks(job->cores, bands * (tasks->pieces + tasks->tiles), gemm_task, tasks);
}

void launch_gemm(const Job *job) {
    const Frame *frame = job->frame;
    const PlanGemm *gemm = &job->kernel->gemm;
    const TileProgram *programs = frame->plan->programs.items, *epilogue = &programs[gemm->epilogue];
    GemmTasks tasks = {
        .job = job,
        .kernel = choose_gemm_kernel(job->cores->set, gemm),
        .prologue = job->kernel->rows == NONE ? NULL : &programs[job->kernel->rows],
        .epilogue = epilogue,
        .tokens = groups_of(frame, gemm->groups, frame->extents[gemm_tokens(gemm)]),
        .bands = launched_groups(job, epilogue),
        .n = frame->extents[gemm->n],
        .k = frame->extents[gemm->k],
        .decoded_floats = decoded_floats(frame->plan, gemm),
    };
    if (gemm->is_batched)
        tasks.bands.count = frame->extents[gemm->batches];
    if (tasks.prologue)
        program_open(job, tasks.prologue);
    program_open(job, tasks.epilogue);
    if (used_rows(&tasks.bands))
        run_gemm(&tasks);
    if (tasks.prologue)
        program_close(job, tasks.prologue);
    program_close(job, tasks.epilogue);
}
