/* Puts the kernels of a call on streams, captured or not, with an event for each dependency between two. */
#include "runtime/cuda/cuda.h"

int64_t bucket_size(const Cuda *cuda, const Issue *issue, Extent size) {
    int64_t value;
    return poly_bound(&cuda->device.plan->extents.items[size], issue->buckets, &value) ? value : 0;
}

int64_t true_size(const Cuda *cuda, const Issue *issue, Extent size) {
    int64_t value;
    return poly_evaluate(&cuda->device.plan->extents.items[size], issue->dims, &value) ? value : 0;
}

/* An SM needs two blocks, so that one's loads cover the other's barriers. */
static int64_t count_blocks(const Cuda *cuda, const Issue *issue, const PlanGrid *grid) {
    int64_t bands =
        ceil_div(bucket_size(cuda, issue, grid->rows), grid->band_rows) + bucket_size(cuda, issue, grid->extra_bands);
    int64_t to_fill = (2 * (int64_t)cuda->gpu.multiprocessors + bands / 2) / max64(bands, 1);
    return bands * max64(grid->band_blocks, min64(to_fill, grid->most_band_blocks));
}

Status cuda_choose(Cuda *cuda, const Issue *issue, int index, Diag *diag) {
    const PlanKernel *kernel = &cuda->device.plan->kernels.items[index];
    if (!kernel_uses_library(kernel))
        return OK;
    int capturing;
    CUDA(cuStreamIsCapturing, cuda->stream, &capturing);
    bool may_try = !capturing && !issue->call->one_kernel; /* between those, the workspace is in use */
    return (kernel_has_fallback(kernel) ? cuda_choose_optional : cuda_choose_algorithm)(cuda, issue, index, may_try,
                                                                                        diag);
}

/* A dependent launch starts while the kernel before it runs, and waits for that one's end itself. Each does, so that
 * end implies those of all before. Until then it may overlap the whole chain, back to its ordinary first launch. */
typedef struct Chaining {
    bool is_dependent, has_dependent;
} Chaining;

/* The one before or after it on its stream, within its stage; NULL if there is none. */
static const PlanKernel *neighbour(const Plan *plan, const Call *call, const PlanKernel *kernel, int direction) {
    const int32_t *stage = plan->variants.items[call->variant].stage_start + kernel->stage;
    for (ptrdiff_t i = kernel - plan->kernels.items + direction; i >= stage[0] && i < stage[1]; i += direction)
        if (plan->kernels.items[i].stream == kernel->stream)
            return &plan->kernels.items[i];
    return NULL;
}

static bool can_be_chained(const Plan *plan, const PlanKernel *kernel) {
    return kernel && !kernel_uses_library(kernel) && kernel->launch.module != NONE &&
           plan->modules.items[kernel->launch.module].waits;
}

/* Only generated kernels, with no other edge into the second. So nothing is assumed of a library's kernels, and all
 * copies, memsets and earlier stages have ended before a chain starts. */
static bool are_chained(const Plan *plan, const PlanKernel *first, const PlanKernel *second) {
    if (!can_be_chained(plan, first) || !can_be_chained(plan, second))
        return false;
    for (int s = 0; s < MAX_STREAMS; s++)
        if (second->waits[s] != NONE)
            return false;
    return true;
}

/* A trace times each kernel alone. */
static Chaining chaining_of(const Cuda *cuda, const Issue *issue, const PlanKernel *kernel) {
    const Plan *plan = cuda->device.plan;
    if (!cuda_uses(cuda, FEATURE_DEPENDENT_LAUNCH) || issue->marks || issue->call->one_kernel)
        return (Chaining){0};
    return (Chaining){are_chained(plan, neighbour(plan, issue->call, kernel, -1), kernel),
                      are_chained(plan, kernel, neighbour(plan, issue->call, kernel, 1))};
}

static Status launch_chained(Cuda *cuda, const Issue *issue, const PlanKernel *kernel, const PlanLaunch *launch,
                             Chaining chaining, Stream stream, Diag *diag) {
    const Plan *plan = cuda->device.plan;
    KernelArguments *arguments = cuda->arguments;
    arguments->control = issue->control ? issue->control : cuda->control;
    arguments->accumulate = issue->call->accumulate;
    arguments->chunk = kernel->chunk.index;
    arguments->has_dependent = chaining.has_dependent;
    arguments->first_part = launch->first_part;
    for (int dim = 0; dim < MAX_DIMS; dim++)
        arguments->buckets[dim] = (int32_t)issue->buckets[dim];
    for (int i = 0; i < launch->argument_count; i++) {
        int32_t buffer = plan->arguments.items[launch->first_argument + i];
        arguments->buffers[i] = buffer == NONE ? NULL : call_address(plan, issue->call, buffer);
    }
    int64_t blocks = 1;
    for (int i = 0; i < launch->grid_count; i++) {
        const PlanGrid *grid = &plan->grids.items[launch->first_grid + i];
        blocks = max64(blocks, count_blocks(cuda, issue, grid));
    }
    if (blocks > INT32_MAX)
        return FAIL(diag, ERR_UNSUPPORTED, "a kernel needs more than the limit of %d blocks", INT32_MAX);
    LaunchConfig config = {.grid = {(unsigned)blocks, (unsigned)launch->grid_count, 1},
                           .block = {(unsigned)plan->modules.items[launch->module].threads, 1, 1},
                           .stream = stream,
                           .attributes = &(LaunchAttribute){LAUNCH_DEPENDENT, .value = true},
                           .attribute_count = chaining.is_dependent};
    CUDA(cuLaunchKernelEx, &config, cuda->functions[launch->module], (void *[]){arguments}, NULL);
    return OK;
}

Status cuda_launch(Cuda *cuda, const Issue *issue, const PlanKernel *kernel, const PlanLaunch *launch, Stream stream,
                   Diag *diag) {
    return launch_chained(cuda, issue, kernel, launch, (Chaining){0}, stream, diag);
}

static Status issue_unmarked(Cuda *cuda, const Issue *issue, int index, Stream stream, Diag *diag) {
    const PlanKernel *kernel = &cuda->device.plan->kernels.items[index];
    if (kernel->kind == KERNEL_COLLECTIVE)
        return run_collective(&cuda->device, issue->call, kernel, issue->buckets, cuda->transfers, stream, diag);
    if (kernel_has_fallback(kernel))
        return cuda_issue_optional(cuda, issue, index, stream, diag);
    if (kernel->implementation == BY_CUBLASLT)
        return cuda_issue_gemm(cuda, issue, index, stream, diag);
    return launch_chained(cuda, issue, kernel, &kernel->launch, chaining_of(cuda, issue, kernel), stream, diag);
}

static Status issue_work(Cuda *cuda, const Issue *issue, int index, Stream stream, Diag *diag) {
    const Event *marks = issue->marks ? issue->marks + 2 * (ptrdiff_t)index : NULL;
    if (marks)
        CUDA(cuEventRecord, marks[0], stream);
    TRY(issue_unmarked(cuda, issue, index, stream, diag));
    if (marks)
        CUDA(cuEventRecord, marks[1], stream);
    return OK;
}

static Status clear_amaxes(Cuda *cuda, const Call *call, Stage stage, Stream stream, Diag *diag) {
    const PlanVariant *variant = &cuda->device.plan->variants.items[call->variant];
    Space space = stage == STAGE_PREPARE ? SPACE_PREPARED : SPACE_SAVED;
    int64_t kept = call->repeats ? variant->before_backward : 0;
    if ((stage <= STAGE_FORWARD || call->repeats) && variant->cleared[space] > kept)
        CUDA(cuMemsetD8Async, (Address)(call->spaces[space] + variant->first_amax[space] + kept), 0,
             (size_t)(variant->cleared[space] - kept), stream);
    return OK;
}

Status cuda_issue_one(Cuda *cuda, const Issue *issue, Diag *diag) {
    const Call *call = issue->call;
    if (call->kernel == cuda->device.plan->variants.items[call->variant].stage_start[call->first])
        TRY(clear_amaxes(cuda, call, call->first, cuda->stream, diag));
    TRY(cuda_choose(cuda, issue, call->kernel, diag));
    return issue_work(cuda, issue, call->kernel, cuda->stream, diag);
}

static Status issue_kernel(Cuda *cuda, const Issue *issue, int index, const Stream *streams, Diag *diag) {
    const PlanKernel *kernel = &cuda->device.plan->kernels.items[index];
    Stream stream = streams[kernel->stream];
    for (int s = 0; s < MAX_STREAMS; s++)
        if (kernel->waits[s] != NONE)
            CUDA(cuStreamWaitEvent, stream, cuda->done[kernel->waits[s]], 0);
    TRY(issue_work(cuda, issue, index, stream, diag));
    if (cuda->done[index])
        CUDA(cuEventRecord, cuda->done[index], stream);
    return OK;
}

Status cuda_order(Cuda *cuda, Stream earlier, Event event, Stream later, Diag *diag) {
    CUDA(cuEventRecord, event, earlier);
    CUDA(cuStreamWaitEvent, later, event, 0);
    return OK;
}

static Status issue_stage(Cuda *cuda, const Issue *issue, Stage stage, const Stream *streams, Diag *diag) {
    const PlanVariant *variant = &cuda->device.plan->variants.items[issue->call->variant];
    Status status = clear_amaxes(cuda, issue->call, stage, streams[0], diag);
    for (int s = 1; s < cuda->lane_count && status == OK; s++)
        status = cuda_order(cuda, streams[0], cuda->joins[0], streams[s], diag);
    for (int index = variant->stage_start[stage]; index < variant->stage_start[stage + 1] && status == OK; index++)
        status = issue_kernel(cuda, issue, index, streams, diag);
    /* Also after a failure, or the caller could not end a capture of their own. */
    Diag ignored;
    diag_init(&ignored);
    bool leaves_last = status == OK && stage == STAGE_FORWARD && issue->call->results_trail; /* the collectives' */
    for (int s = 1; s < cuda->lane_count - leaves_last; s++) {
        Status joined = cuda_order(cuda, streams[s], cuda->joins[s], streams[0], status == OK ? diag : &ignored);
        status = status == OK ? joined : status;
    }
    return status;
}

Status cuda_issue(Cuda *cuda, const Issue *issue, Stream origin, Diag *diag) {
    Stream streams[MAX_STREAMS] = {origin};
    for (int s = 1; s < cuda->lane_count; s++)
        streams[s] = cuda->lanes[s];
    for (Stage stage = issue->call->first; stage <= issue->call->last; stage++)
        TRY(issue_stage(cuda, issue, stage, streams, diag));
    return OK;
}
