/* Runs a call: as a graph, into the caller's capture, or kernel by kernel. */
#include "runtime/cuda/cuda.h"

/* Rounds up to three significant bits: four graphs for each doubling, and at most a quarter more work in a GEMM. */
static int64_t bucket_of(int64_t dim, int64_t bound) {
    int64_t step = 1;
    while (dim > 8 * step)
        step *= 2;
    return min64(round_up(max64(dim, 1), step), bound);
}

Issue cuda_round_dims(const Cuda *cuda, const int64_t *dims) {
    const Plan *plan = cuda->device.plan;
    Issue issue = {0};
    for (int dim = 0; dim < plan->dims.count; dim++) {
        issue.dims[dim] = dims[dim];
        issue.buckets[dim] = bucket_of(dims[dim], plan->dims.items[dim].bound);
    }
    if (cuda->device.link)
        derive_dims(plan, cuda->device.link->rank, issue.dims, issue.buckets);
    return issue;
}

static Status choose_algorithms(Cuda *cuda, const Issue *issue, Diag *diag) {
    const Plan *plan = cuda->device.plan;
    const int32_t *starts = plan->variants.items[issue->call->variant].stage_start;
    for (int index = starts[issue->call->first]; index < starts[issue->call->last + 1]; index++)
        TRY(cuda_choose(cuda, issue, index, diag));
    return OK;
}

Status cuda_record(Cuda *cuda, const Issue *issue, Recording *recording, Diag *diag) {
    TRY(choose_algorithms(cuda, issue, diag));
    CUDA(cuStreamBeginCapture_v2, cuda->lanes[0], CAPTURE_RELAXED); /* cuBLASLt may set up on a first use */
    Status status = cuda_issue(cuda, issue, cuda->lanes[0], diag);
    int result = cuda->driver.cuStreamEndCapture(cuda->lanes[0], recording);
    return status == OK ? driver_status(&cuda->driver, result, "cuStreamEndCapture", diag) : status;
}

/* The optimizer can take back what the update stage has recorded. */
static bool may_fill_histories(const Device *device, const Call *call) {
    const Plan *plan = device->plan;
    if (device->known_filled || call->is_functional || !plan_trains(plan) || !plan_find_variant(plan, GUARD_COLD))
        return false;
    return plan_optimizes(plan) ? call->last == STAGE_OPTIMIZE
                                : call->last == STAGE_UPDATE && plan->variants.items[call->variant].guard.cold;
}

/* Until every history is known to have an entry, the stage that writes them last is asked. A later step looks at the
 * answer, if it has come by then. */
static Status launch_and_probe(Cuda *cuda, const Issue *issue, Executable executable, Diag *diag) {
    const Call *call = issue->call;
    bool probes = !cuda->device.probing && may_fill_histories(&cuda->device, call);
    Address answer = (Address)CONTROL_FIELD(cuda, has_empty_history);
    if (probes)
        CUDA(cuMemsetD32Async, answer, 0, 1, cuda->stream);
    if (executable)
        CUDA(cuGraphLaunch, executable, cuda->stream);
    else
        TRY(cuda_issue_timed(cuda, *issue, diag));
    if (!probes)
        return OK;
    CUDA(cuMemcpyDtoHAsync_v2, &cuda->pinned->has_empty_history, answer, sizeof(uint32_t), cuda->stream);
    CUDA(cuEventRecord, cuda->probe, cuda->stream);
    cuda->device.probing = true;
    return OK;
}

/* A graph cannot be launched into a capture, so the work goes in directly. After a rehearsal for the same sizes,
 * choosing the algorithms asks the library nothing, as a capture requires. */
static Status run_into_capture(Cuda *cuda, const Issue *issue, Diag *diag) {
    TRY(choose_algorithms(cuda, issue, diag));
    return issue->call->rehearse ? OK : cuda_issue(cuda, issue, cuda->stream, diag);
}

/* A rehearsal chooses the algorithms even if its graph is cached, since a capture of the caller's may follow. */
static Status run_as_graph(Cuda *cuda, const Issue *issue, Diag *diag) {
    Executable executable = NULL; /* a traced call has none */
    if (issue->call->rehearse || cuda->device.trace)
        TRY(choose_algorithms(cuda, issue, diag));
    if (!cuda->device.trace)
        TRY(cuda_find_graph(cuda, issue, &executable, diag));
    return issue->call->rehearse ? OK : launch_and_probe(cuda, issue, executable, diag);
}

Status cuda_run(Cuda *cuda, const Call *call, Diag *diag) {
    TRY(cuda_require_ranks(cuda, diag));
    Issue issue = cuda_round_dims(cuda, call->dims);
    derive_loss_dims(cuda->device.plan, call_is_apart(call), 0, issue.dims, issue.buckets);
    issue.call = call;
    issue.fullness = cuda_attention_fullness(cuda, &issue);
    int capturing;
    CUDA(cuStreamIsCapturing, cuda->stream, &capturing);
    if (!call->rehearse) {
        cuda->captured_by_caller |= capturing != 0;
        TRY(cuda_send_inputs(cuda, &issue, diag));
    }
    if (call->one_kernel)
        return cuda->device.trace ? cuda_issue_timed(cuda, issue, diag) : cuda_issue_one(cuda, &issue, diag);
    return capturing ? run_into_capture(cuda, &issue, diag) : run_as_graph(cuda, &issue, diag);
}
