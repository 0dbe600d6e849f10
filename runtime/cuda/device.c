/* Opens a GPU for a plan, and is the back end's face. Every entry makes the context current, because a thread of the
 * caller's may have none, and puts the caller's back. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/cuda/cuda.h"

enum { FIRST_DRIVER_TO_CAPTURE_DEPENDENTS = 12030 };

/* The whole body of a function of `device` and `diag`. `work` sees them, and `cuda`. */
#define IN_CONTEXT(work)                            \
    Cuda *cuda = (Cuda *)device;                    \
    CUDA(cuCtxPushCurrent_v2, cuda->context);       \
    Status status = (work);                         \
    cuda->driver.cuCtxPopCurrent_v2(&(Context){0}); \
    return status

static Status allocate_outside_capture(Cuda *cuda, int64_t bytes, const char *purpose, char **block, Diag *diag) {
    TRY(cuda_refuse_capture(cuda, "allocate memory", diag));
    return cuda_allocate(cuda, bytes, purpose, block, diag);
}

static Status backend_allocate(Device *device, int64_t bytes, const char *purpose, char **block, Diag *diag) {
    IN_CONTEXT(allocate_outside_capture(cuda, bytes, purpose, block, diag));
}

static void backend_release(Device *device, char *block) {
    Cuda *cuda = (Cuda *)device;
    if (!block || cuda->driver.cuCtxPushCurrent_v2(cuda->context))
        return;
    cuda_release(cuda, block);
    cuda->driver.cuCtxPopCurrent_v2(&(Context){0});
}

/* A copy of pageable memory waits for the stream by itself, with no limit, so with other ranks the wait comes first. */
static Status before_copy(Cuda *cuda, Diag *diag) {
    TRY(cuda_refuse_capture(cuda, "copy between host and device", diag));
    return cuda->device.link ? cuda_synchronize(cuda, diag) : OK;
}

/* A copy of pinned memory is truly asynchronous, and the caller's may be pinned, so these two wait. */
static Status copy_in(Cuda *cuda, const char *to, const void *from, int64_t bytes, Diag *diag) {
    TRY(before_copy(cuda, diag));
    if (bytes)
        CUDA(cuMemcpyHtoDAsync_v2, (Address)to, from, (size_t)bytes, cuda->stream);
    CUDA(cuStreamSynchronize, cuda->stream);
    return OK;
}

static Status copy_out(Cuda *cuda, void *to, const char *from, int64_t bytes, Diag *diag) {
    TRY(before_copy(cuda, diag));
    if (bytes)
        CUDA(cuMemcpyDtoHAsync_v2, to, (Address)from, (size_t)bytes, cuda->stream);
    CUDA(cuStreamSynchronize, cuda->stream);
    return OK;
}

static Status backend_write(Device *device, char *to, const void *from, int64_t bytes, Diag *diag) {
    IN_CONTEXT(copy_in(cuda, to, from, bytes, diag));
}

static Status backend_read(Device *device, void *to, const char *from, int64_t bytes, Diag *diag) {
    IN_CONTEXT(copy_out(cuda, to, from, bytes, diag));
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
    int capturing;
    CUDA(cuStreamIsCapturing, stream, &capturing);
    if (!capturing)
        CUDA(cuStreamIsCapturing, cuda->stream, &capturing);
    if (!capturing)
        TRY(cuda_order(cuda, cuda->stream, cuda->joins[0], stream, diag));
    cuda->stream = stream;
    return OK;
}

static Status backend_set_stream(Device *device, void *stream, Diag *diag) {
    IN_CONTEXT(stream == cuda->stream ? OK : set_stream(cuda, stream, diag));
}

static const char *range_name(const Call *call) {
    switch (call->first) {
    case STAGE_PREPARE: return "fuse8 prepare";
    case STAGE_FORWARD: return call->last == STAGE_FORWARD ? "fuse8 forward" : "fuse8 step";
    case STAGE_OPTIMIZE: return "fuse8 optimize";
    case STAGE_BACKWARD:
    case STAGE_UPDATE:
    case STAGE_COUNT: break;
    }
    return "fuse8 backward";
}

static Status run_in_range(Cuda *cuda, const Call *call, Diag *diag) {
    if (cuda->push_range)
        cuda->push_range(range_name(call));
    Status status = cuda_run(cuda, call, diag);
    if (cuda->push_range)
        cuda->pop_range();
    return status;
}

static Status backend_run(Device *device, const Call *call, Diag *diag) {
    IN_CONTEXT(run_in_range(cuda, call, diag));
}

/* All from the fault up to the answer of a probe. */
static Status clear_status(Cuda *cuda, Diag *diag) {
    CUDA(cuMemsetD8Async, (Address)CONTROL_FIELD(cuda, fault), 0,
         offsetof(Control, has_empty_history) - offsetof(Control, fault), cuda->stream);
    return OK;
}

static Status take_status(Cuda *cuda, bool *met_nonfinite, Diag *diag) {
    TRY(cuda_refuse_capture(cuda, "wait", diag));
    TRY(link_require_whole(cuda->device.link, diag));
    CUDA(cuMemcpyDtoHAsync_v2, &cuda->pinned->status, (Address)cuda->control, sizeof(Control), cuda->stream);
    TRY(cuda_synchronize(cuda, diag));
    Control control = cuda->pinned->status;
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

static Status backend_sample(Device *device, const SampleCall *call, Diag *diag) {
    IN_CONTEXT(cuda_sample(cuda, call, diag));
}

static Status backend_connect(Device *device, MeshAxes over, Diag *diag) {
    IN_CONTEXT(link_connect(cuda->device.link, over, diag));
}

static Status backend_exchange(Device *device, const Collective *collective, Diag *diag) {
    IN_CONTEXT(cuda_exchange(cuda, collective, diag));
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
    bool has_answer =
        !cuda->driver.cuStreamIsCapturing(cuda->stream, &capturing) && !capturing && probe_has_ended(cuda);
    cuda->driver.cuCtxPopCurrent_v2(&(Context){0});
    device->probing = !has_answer;
    return has_answer && !cuda->pinned->has_empty_history;
}

/* Nobody could act on a failure here. If the context cannot be made current, its objects stay until it ends. */
static void backend_close(Device *device) {
    Cuda *cuda = (Cuda *)device;
    if (cuda->context && !cuda->driver.cuCtxPushCurrent_v2(cuda->context)) {
        cuda_destroy_objects(cuda);
        cuda->driver.cuCtxPopCurrent_v2(&(Context){0});
    }
    if (cuda->context)
        cuda->driver.cuDevicePrimaryCtxRelease_v2(cuda->gpu.handle);
    free(cuda->addresses);
    free(cuda->marks);
    cuda_forget_algorithms(cuda);
    free(cuda->algorithms);
    free(cuda->optionals);
    free(device->choices);
    free(cuda->arguments);
    free(cuda->transfers);
    free(cuda->functions);
    free(cuda->modules);
    free(cuda->done);
    free(cuda);
}

static Status create_and_join(Cuda *cuda, Communicator *communicator, Diag *diag) {
    TRY(cuda_create_objects(cuda, diag));
    return cuda_join_ranks(cuda, communicator, diag);
}

static Status create_in_context(Device *device, Communicator *communicator, Diag *diag) {
    IN_CONTEXT(create_and_join(cuda, communicator, diag));
}

static void find_nvtx(Cuda *cuda) {
    void *library = dlopen("libnvtx3interop.so.1", RTLD_NOW);
    if (!library)
        library = dlopen("libnvToolsExt.so.1", RTLD_NOW);
    if (!library)
        return;
    void *push = dlsym(library, "nvtxRangePushA"), *pop = dlsym(library, "nvtxRangePop");
    if (push && pop) {
        memcpy(&cuda->push_range, &push, sizeof push);
        memcpy(&cuda->pop_range, &pop, sizeof pop);
    }
}

/* A spare entry keeps a table from being empty, and so from being NULL. */
static Status allocate_tables(Cuda *cuda, Diag *diag) {
    const Plan *plan = cuda->device.plan;
    size_t kernels = (size_t)plan->kernels.count + 1, modules = (size_t)plan->modules.count + 1;
    cuda->addresses = calloc((CACHED_GRAPHS + 1) * ((size_t)plan->tensors.count + SPACE_COUNT), sizeof(char *));
    cuda->done = calloc(kernels, sizeof(Event));
    cuda->algorithms = calloc(kernels, sizeof *cuda->algorithms);
    cuda->modules = calloc(modules, sizeof(Module));
    cuda->functions = calloc(modules, sizeof(Function));
    cuda->arguments = calloc(1, sizeof(KernelArguments));
    cuda->transfers = calloc((size_t)plan_most_transfers(plan), sizeof(Transfer));
    if (!cuda->addresses || !cuda->transfers || !cuda->done || !cuda->algorithms || !cuda->modules ||
        !cuda->functions || !cuda->arguments)
        return FAIL_MEMORY(diag);
    for (ptrdiff_t i = 0; i < CACHED_GRAPHS; i++)
        cuda->graphs[i].addresses = cuda->addresses + (i + 1) * (plan->tensors.count + SPACE_COUNT);
    return OK;
}

static Status open_gpu(Cuda *cuda, const DeviceOptions *options, Diag *diag) {
    const Plan *plan = cuda->device.plan;
    TRY(allocate_tables(cuda, diag));
    TRY(cuda_create_optionals(cuda, options->disabled, diag));
    TRY(driver_open(&cuda->driver, options->ordinal, &cuda->gpu, diag));
    if (!architecture_runs_on(plan_architecture(plan), cuda->gpu.architecture))
        return FAIL(diag, ERR_DEVICE, "the plan is for sm_%d, and %s is sm_%d; compile it with --target cuda",
                    plan_architecture(plan), cuda->gpu.name, cuda->gpu.architecture);
    CUDA(cuDevicePrimaryCtxRetain, &cuda->context, cuda->gpu.handle);
    cuda->disabled = options->disabled;
    if (cuda->gpu.driver_version < FIRST_DRIVER_TO_CAPTURE_DEPENDENTS)
        cuda->disabled |= 1U << FEATURE_DEPENDENT_LAUNCH;
    find_nvtx(cuda);
    return create_in_context(&cuda->device, options->communicator, diag);
}

Status cuda_open(const Plan *plan, const DeviceOptions *options, Device **device, Diag *diag) {
    static const Backend backend = {
        .close = backend_close,
        .allocate = backend_allocate,
        .release = backend_release,
        .write = backend_write,
        .read = backend_read,
        .set_words = backend_set_words,
        .place_input = cuda_place_input,
        .set_stream = backend_set_stream,
        .run = backend_run,
        .wait = backend_wait,
        .sample = backend_sample,
        .histories_filled = backend_histories_filled,
        .connect = backend_connect,
        .exchange = backend_exchange,
    };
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
