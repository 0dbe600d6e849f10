/* Opens a GPU for a plan, and is the back end's face. Every entry makes the context current, because a thread of the
 * caller's may have none, and puts the caller's back. */
#include <dlfcn.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "runtime/cuda/cuda.h"

enum { FIRST_BLAS_WITH_SCALE_MODES = 120900 };

#define IN_CONTEXT(work)                            \
    Cuda *cuda = (Cuda *)device;                    \
    CUDA(cuCtxPushCurrent_v2, cuda->context);       \
    Status status = (work);                         \
    cuda->driver.cuCtxPopCurrent_v2(&(Context){0}); \
    return status

static Status allocate(Cuda *cuda, int64_t bytes, const char *purpose, char **block, Diag *diag) {
    Address address;
    int result = cuda->driver.cuMemAlloc_v2(&address, (size_t)max64(bytes, 1));
    if (result == NO_DEVICE_MEMORY)
        return FAIL(diag, ERR_MEMORY, "%s is out of memory: %s needs %" PRId64 " bytes", cuda->gpu.name, purpose,
                    bytes);
    TRY(driver_status(&cuda->driver, result, "cuMemAlloc", diag));
    memcpy(block, &address, sizeof *block);
    return OK;
}

/* Checked beforehand, because an attempt would also break the caller's capture. */
static Status refuse_capture(Cuda *cuda, const char *action, Diag *diag) {
    int capturing;
    CUDA(cuStreamIsCapturing, cuda->stream, &capturing);
    if (capturing)
        return FAIL(
            diag, ERR_ORDER,
            "cannot %s while the stream is being captured; bind device buffers and call f8_instance_prepare first",
            action);
    return OK;
}

static Status allocate_outside_capture(Cuda *cuda, int64_t bytes, const char *purpose, char **block, Diag *diag) {
    TRY(refuse_capture(cuda, "allocate memory", diag));
    return allocate(cuda, bytes, purpose, block, diag);
}

static Status backend_allocate(Device *device, int64_t bytes, const char *purpose, char **block, Diag *diag) {
    IN_CONTEXT(allocate_outside_capture(cuda, bytes, purpose, block, diag));
}

/* A collective whose peer is gone never ends, so the stream is polled, and never waited for. */
Status cuda_synchronize(Cuda *cuda, Diag *diag) {
    enum { SPINS = 2000, PAUSE_NS = 50000 };
    Link *link = cuda->device.link;
    TRY(link_require_whole(link, diag));
    double deadline = link ? seconds_now() + link->timeout : 0;
    for (int64_t polls = 0; link && cuda->driver.cuStreamQuery(cuda->stream) == NOT_READY; polls++) {
        TRY(link->engine->check(link, diag));
        link->broken = seconds_now() > deadline;
        if (link->broken)
            return FAIL(diag, ERR_DEVICE, "the GPU has not finished within %g s: another rank has died or stalled",
                        link->timeout);
        if (polls > SPINS)
            nanosleep(&(struct timespec){0, PAUSE_NS}, NULL);
    }
    CUDA(cuStreamSynchronize, cuda->stream);
    return OK;
}

/* Graphs go first: NCCL waits for those that refer to it. Closing a broken link then ends the kernels that are stuck.
 */
static void leave_ranks(Cuda *cuda) {
    for (CachedGraph *graph = cuda->graphs; graph < cuda->graphs + CACHED_GRAPHS; graph++) {
        if (graph->executable)
            cuda->driver.cuGraphExecDestroy(graph->executable);
        graph->executable = NULL;
    }
    if (cuda->device.link)
        cuda->device.link->engine->close(cuda->device.link);
    cuda->device.link = NULL;
}

/* For a teardown, which must end whatever the other ranks do. */
static void drain(Cuda *cuda) {
    Diag ignored;
    diag_init(&ignored);
    if (cuda_synchronize(cuda, &ignored) != OK && cuda->device.link) {
        cuda->device.link->broken = cuda->has_lost_ranks = true;
        leave_ranks(cuda);
        cuda->driver.cuStreamSynchronize(cuda->stream);
    }
}

static void backend_release(Device *device, char *block) {
    Cuda *cuda = (Cuda *)device;
    if (!block || cuda->driver.cuCtxPushCurrent_v2(cuda->context))
        return;
    drain(cuda);
    cuda->driver.cuMemFree_v2((Address)block);
    cuda->driver.cuCtxPopCurrent_v2(&(Context){0});
}

/* A copy from pinned memory is truly asynchronous, and the caller's may be pinned, so both directions wait. */
static Status copy(Cuda *cuda, void *to, const void *from, int64_t bytes, bool to_device, Diag *diag) {
    TRY(refuse_capture(cuda, "copy between host and device", diag));
    if (cuda->device.link) /* a copy of pageable memory waits for the stream by itself, with no limit */
        TRY(cuda_synchronize(cuda, diag));
    if (bytes && to_device)
        CUDA(cuMemcpyHtoDAsync_v2, (Address)to, from, (size_t)bytes, cuda->stream);
    else if (bytes)
        CUDA(cuMemcpyDtoHAsync_v2, to, (Address)from, (size_t)bytes, cuda->stream);
    CUDA(cuStreamSynchronize, cuda->stream);
    return OK;
}

static Status backend_write(Device *device, char *to, const void *from, int64_t bytes, Diag *diag) {
    IN_CONTEXT(copy(cuda, to, from, bytes, true, diag));
}

static Status backend_read(Device *device, void *to, const char *from, int64_t bytes, Diag *diag) {
    IN_CONTEXT(copy(cuda, to, from, bytes, false, diag));
}

/* By memsets, which carry their value with them. */
static Status set_words(Cuda *cuda, const char *to, const char *words, int count, Diag *diag) {
    for (size_t at = 0; at < (size_t)count * sizeof(unsigned); at += sizeof(unsigned)) {
        unsigned word;
        memcpy(&word, words + at, sizeof word);
        CUDA(cuMemsetD32Async, (Address)(to + at), word, 1, cuda->stream);
    }
    return OK;
}

static Status backend_set_words(Device *device, char *to, const void *words, int count, Diag *diag) {
    IN_CONTEXT(set_words(cuda, to, words, count, diag));
}

/* A capture cannot wait for work outside it, so there the order is the caller's to keep. */
static Status set_stream(Cuda *cuda, Stream stream, Diag *diag) {
    int was_capturing, is_capturing;
    CUDA(cuStreamIsCapturing, stream, &is_capturing);
    if (!is_capturing)
        CUDA(cuStreamIsCapturing, cuda->stream, &was_capturing);
    if (!is_capturing && !was_capturing) {
        CUDA(cuEventRecord, cuda->joins[0], cuda->stream);
        CUDA(cuStreamWaitEvent, stream, cuda->joins[0], 0);
    }
    cuda->stream = stream;
    return OK;
}

static Status backend_set_stream(Device *device, void *stream, Diag *diag) {
    IN_CONTEXT(stream == cuda->stream ? OK : set_stream(cuda, stream, diag));
}

static Status run_in_range(Cuda *cuda, const Call *call, Diag *diag) {
    static const char *const names[STAGE_COUNT] = {"fuse8 prepare", "fuse8 forward",
                                                   "fuse8 backward", [STAGE_OPTIMIZE] = "fuse8 optimize"};
    if (cuda->push_range)
        cuda->push_range(call->first == STAGE_FORWARD && call->last > STAGE_FORWARD ? "fuse8 step"
                                                                                    : names[call->first]);
    Status status = cuda_run(cuda, call, diag);
    if (cuda->push_range)
        cuda->pop_range();
    return status;
}

static Status backend_run(Device *device, const Call *call, Diag *diag) {
    IN_CONTEXT(run_in_range(cuda, call, diag));
}

static Status clear_status(Cuda *cuda, Diag *diag) {
    CUDA(cuMemsetD8Async, (Address)(cuda->control + offsetof(Control, fault)), 0,
         offsetof(Control, has_empty_history) - offsetof(Control, fault), cuda->stream);
    return OK;
}

static Status take_status(Cuda *cuda, bool *met_nonfinite, Diag *diag) {
    Control control;
    TRY(refuse_capture(cuda, "wait", diag));
    TRY(copy(cuda, &control, cuda->control, sizeof control, false, diag));
    if (control.fault || control.any_fault || control.met_nonfinite)
        TRY(clear_status(cuda, diag));
    *met_nonfinite |= control.met_nonfinite != 0;
    FaultKind kind = control.fault || !control.any_fault ? (FaultKind)control.fault : FAULT_ELSEWHERE;
    return fault_status(cuda->device.plan, &(Fault){kind, control.fault_line, control.fault_value, control.fault_limit},
                        diag);
}

static Status backend_wait(Device *device, bool *met_nonfinite, Diag *diag) {
    IN_CONTEXT(take_status(cuda, met_nonfinite, diag));
}

static Status exchange(Cuda *cuda, const Collective *collective, Diag *diag) {
    TRY(refuse_capture(cuda, "wait for the other ranks", diag));
    TRY(link_require_whole(cuda->has_lost_ranks ? &(Link){.broken = true} : cuda->device.link, diag));
    TRY(cuda->device.link->engine->run(cuda->device.link, collective, cuda->stream, diag));
    return cuda_synchronize(cuda, diag);
}

static Status backend_exchange(Device *device, const Collective *collective, Diag *diag) {
    IN_CONTEXT(exchange(cuda, collective, diag));
}

/* Ranks must change their schedule in the same step, so they wait for the answer. */
static bool probe_has_ended(Cuda *cuda) {
    Diag ignored;
    diag_init(&ignored);
    return cuda->device.link ? cuda_synchronize(cuda, &ignored) == OK : !cuda->driver.cuEventQuery(cuda->probe);
}

/* Asking about an event is forbidden while a capture is under way in the strictest mode. */
static bool backend_histories_filled(Device *device, char *const *tensors) {
    (void)tensors;
    Cuda *cuda = (Cuda *)device;
    if (!device->probing || cuda->driver.cuCtxPushCurrent_v2(cuda->context))
        return false;
    int capturing;
    bool filled = !cuda->driver.cuStreamIsCapturing(cuda->stream, &capturing) && !capturing && probe_has_ended(cuda);
    cuda->driver.cuCtxPopCurrent_v2(&(Context){0});
    device->probing = !filled;
    return filled && !*cuda->has_empty_history;
}

static void destroy_objects(Cuda *cuda) {
    const Driver *driver = &cuda->driver;
    const Plan *plan = cuda->device.plan;
    drain(cuda);
    leave_ranks(cuda);
#define DESTROY(function, object) ((object) ? driver->function(object) : 0)

    cuda_destroy_marks(cuda);
    for (int i = 0; i < plan->kernels.count; i++)
        DESTROY(cuEventDestroy_v2, cuda->done[i]);
    for (int s = 0; s < MAX_STREAMS; s++) {
        DESTROY(cuEventDestroy_v2, cuda->joins[s]);
        DESTROY(cuStreamDestroy_v2, cuda->lanes[s]);
    }
    for (int i = 0; i < plan->modules.count; i++)
        DESTROY(cuModuleUnload, cuda->modules[i]);
    DESTROY(cuEventDestroy_v2, cuda->probe);
    DESTROY(cuMemFreeHost, cuda->has_empty_history);
    DESTROY(cuMemFree_v2, (Address)cuda->control);
    DESTROY(cuMemFree_v2, (Address)cuda->blas_workspaces);
    if (cuda->blas_handle)
        cuda->blas.cublasLtDestroy(cuda->blas_handle);
}

static void backend_close(Device *device) {
    Cuda *cuda = (Cuda *)device;
    if (cuda->context && !cuda->driver.cuCtxPushCurrent_v2(cuda->context)) {
        destroy_objects(cuda);
        cuda->driver.cuCtxPopCurrent_v2(&(Context){0});
    }
    if (cuda->context)
        cuda->driver.cuDevicePrimaryCtxRelease_v2(cuda->gpu.handle);
    free(cuda->graphs[0].tensors);
    free(cuda->algorithms);
    free(cuda->arguments);
    free(cuda->transfers);
    free(cuda->functions);
    free(cuda->modules);
    free(cuda->done);
    free(cuda);
}

static Status create_lanes(Cuda *cuda, Diag *diag) {
    const Plan *plan = cuda->device.plan;
    cuda->lane_count = 1;
    for (const PlanKernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++) {
        cuda->lane_count = (int)max64(cuda->lane_count, kernel->stream + 1);
        for (int s = 0; s < MAX_STREAMS; s++)
            if (kernel->waits[s] != NONE && !cuda->done[kernel->waits[s]])
                CUDA(cuEventCreate, &cuda->done[kernel->waits[s]], EVENT_UNTIMED);
    }
    for (int s = 0; s < cuda->lane_count; s++) {
        CUDA(cuStreamCreate, &cuda->lanes[s], STREAM_NON_BLOCKING);
        CUDA(cuEventCreate, &cuda->joins[s], EVENT_UNTIMED);
    }
    return OK;
}

/* The sizes that the cuBLAS manual advises. */
static int64_t blas_workspace_bytes(const Plan *plan) {
    return plan_architecture(plan) >= 90 ? 32 << 20 : 4 << 20;
}

int64_t cuda_scratch_bytes(const Plan *plan) {
    int64_t lanes = 1;
    bool has_library_gemm = false;
    for (const PlanKernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++) {
        lanes = max64(lanes, kernel->stream + 1);
        has_library_gemm |= kernel_is_librarys(kernel);
    }
    return has_library_gemm ? lanes * blas_workspace_bytes(plan) : 0;
}

static Status create_blas(Cuda *cuda, Diag *diag) {
    TRY(blas_open(&cuda->blas, diag));
    const Plan *plan = cuda->device.plan;
    size_t version = cuda->blas.cublasLtGetVersion();
    for (const PlanKernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++)
        if (kernel_is_librarys(kernel) && gemm_has_scale_modes(&kernel->gemm) && version < FIRST_BLAS_WITH_SCALE_MODES)
            return FAIL(diag, ERR_UNSUPPORTED,
                        "%s on this GPU needs cuBLASLt 12.9, and this is %zu.%zu; update it, or use another recipe",
                        kernel->gemm.row_scales ? "rowwise" : "a recipe with blocks", version / 10000,
                        version / 100 % 100);
    int result = cuda->blas.cublasLtCreate(&cuda->blas_handle);
    if (result)
        return FAIL(diag, ERR_DEVICE, "cublasLtCreate failed with cuBLAS status %d", result);
    cuda->blas_workspace_bytes = blas_workspace_bytes(plan);
    return allocate(cuda, cuda_scratch_bytes(plan), "cuBLASLt's workspace", &cuda->blas_workspaces, diag);
}

static Status create_objects(Cuda *cuda, Diag *diag) {
    const Plan *plan = cuda->device.plan;
    TRY(refuse_capture(cuda, "create an instance", diag));
    for (int i = 0; i < plan->modules.count; i++) {
        CUDA(cuModuleLoadData, &cuda->modules[i], plan->code.items + plan->modules.items[i].image);
        CUDA(cuModuleGetFunction, &cuda->functions[i], cuda->modules[i], plan_text(plan, plan->modules.items[i].name));
    }
    TRY(create_lanes(cuda, diag));
    CUDA(cuEventCreate, &cuda->probe, EVENT_UNTIMED);
    CUDA(cuMemAllocHost_v2, (void **)&cuda->has_empty_history, sizeof(uint32_t));
    TRY(allocate(cuda, sizeof(Control), "the status word", &cuda->control, diag));
    cuda->device.alarm = cuda->control + offsetof(Control, alarm);
    CUDA(cuMemsetD8Async, (Address)cuda->control, 0, sizeof(Control), cuda->stream);
    for (int i = 0; i < plan->kernels.count; i++)
        if (kernel_is_librarys(&plan->kernels.items[i]))
            return create_blas(cuda, diag);
    return OK;
}

/* NCCL connects peers on first use, which must not be within a capture. A word from each rank does that. */
static Status connect_teams(Cuda *cuda, char *words, Diag *diag) {
    for (Team team = 0; team < TEAM_COUNT; team++)
        for (CollectiveKind kind = 0; kind <= COLLECTIVE_SUM && cuda->device.link->sizes[team] > 1; kind++) {
            Transfer transfer = {words, words + cuda->device.link->sizes[TEAM_ALL] * sizeof(float), 1};
            TRY(exchange(cuda, &(Collective){kind, team, DTYPE_F32, &transfer, 1}, diag));
        }
    return OK;
}

static Status create_and_join(Cuda *cuda, Communicator *communicator, Diag *diag) {
    TRY(create_objects(cuda, diag));
    int64_t ranks = plan_team_size(cuda->device.plan, TEAM_ALL);
    if (ranks == 1)
        return OK;
    TRY(link_open(communicator, cuda->device.plan, &cuda->device.link, diag));
    char *words;
    TRY(allocate(cuda, 2 * ranks * (int64_t)sizeof(float), "meeting the other ranks", &words, diag));
    Status status = connect_teams(cuda, words, diag);
    backend_release(&cuda->device, words);
    return status;
}

static Status create_in_context(Device *device, Communicator *communicator, Diag *diag) {
    IN_CONTEXT(create_and_join(cuda, communicator, diag));
}

static void find_nvtx(Cuda *cuda) {
    void *library = dlopen("libnvtx3interop.so.1", RTLD_NOW);
    library = library ? library : dlopen("libnvToolsExt.so.1", RTLD_NOW);
    void *push = library ? dlsym(library, "nvtxRangePushA") : NULL,
         *pop = library ? dlsym(library, "nvtxRangePop") : NULL;
    if (push && pop) {
        memcpy(&cuda->push_range, &push, sizeof push);
        memcpy(&cuda->pop_range, &pop, sizeof pop);
    }
}

static Status open_gpu(Cuda *cuda, const DeviceOptions *options, Diag *diag) {
    const Plan *plan = cuda->device.plan;
    size_t kernels = (size_t)plan->kernels.count + 1, modules = (size_t)plan->modules.count + 1;
    char **addresses = cuda->graphs[0].tensors = calloc(CACHED_GRAPHS * (size_t)plan->tensors.count, sizeof(char *));
    cuda->done = calloc(kernels, sizeof(Event));
    cuda->algorithms = calloc(kernels, sizeof(Algorithm));
    cuda->modules = calloc(modules, sizeof(Module));
    cuda->functions = calloc(modules, sizeof(Function));
    cuda->arguments = calloc(1, sizeof(KernelArguments));
    cuda->transfers = calloc((size_t)plan_most_transfers(plan), sizeof(Transfer));
    if (!addresses || !cuda->transfers || !cuda->done || !cuda->algorithms || !cuda->modules || !cuda->functions ||
        !cuda->arguments)
        return FAIL_MEMORY(diag);
    for (ptrdiff_t i = 0; i < CACHED_GRAPHS; i++)
        cuda->graphs[i].tensors = addresses + i * plan->tensors.count;

    TRY(driver_open(&cuda->driver, options->ordinal, &cuda->gpu, diag));
    if (!architecture_runs_on(plan_architecture(plan), cuda->gpu.architecture))
        return FAIL(diag, ERR_DEVICE, "the plan is for sm_%d, and %s is sm_%d; compile it with --target cuda",
                    plan_architecture(plan), cuda->gpu.name, cuda->gpu.architecture);
    CUDA(cuDevicePrimaryCtxRetain, &cuda->context, cuda->gpu.handle);
    find_nvtx(cuda);
    return create_in_context(&cuda->device, options->communicator, diag);
}

Status cuda_open(const Plan *plan, const DeviceOptions *options, Device **device, Diag *diag) {
    static const Backend backend = {false,         backend_close, backend_allocate,         backend_release,
                                    backend_write, backend_read,  backend_set_words,        backend_set_stream,
                                    backend_run,   backend_wait,  backend_histories_filled, backend_exchange};
    Cuda *cuda = calloc(1, sizeof *cuda);
    if (!cuda)
        return FAIL_MEMORY(diag);
    cuda->device = (Device){&backend, plan};
    cuda->stream = options->stream;
    Status status = open_gpu(cuda, options, diag);
    if (status == OK)
        *device = &cuda->device;
    else
        backend_close(&cuda->device);
    return status;
}
