#include "runtime/device/collectives.h"

#include "plan/plan_tensor.h"

int plan_most_transfers(const Plan *plan) {
    int64_t most = 1;
    for (const PlanKernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++)
        if (kernel->kind == KERNEL_COLLECTIVE)
            most = max64(most, kernel->collective.gradient_count);
    return (int)most;
}

static Transfer transfer_of(const Plan *plan, const Call *call, const PlanKernel *kernel, const int64_t *buckets) {
    const PlanCollective *c = &kernel->collective;
    int ranks = plan_ranks(plan, c->over);
    int64_t width = launched_size(plan, c->width, buckets),
            row_bytes = width * dtype_size(plan->buffers.items[c->to].dtype);
    Window own = collective_window(plan, kernel, buckets);
    if (!own.rows)
        return (Transfer){0};
    int64_t skipped = own.first / c->step * row_bytes;
    return (Transfer){call_address(plan, call, c->from) + skipped * (c->kind == COLLECTIVE_REDUCE_SCATTER ? ranks : 1),
                      call_address(plan, call, c->to) + skipped * (c->kind == COLLECTIVE_ALL_GATHER ? ranks : 1),
                      own.rows / c->step * width};
}

static Status run_all_to_all(Device *device, const Call *call, const PlanCollective *c, const int64_t *buckets,
                             void *stream, Diag *diag) {
    const Plan *plan = device->plan;
    DType dtype = plan->buffers.items[c->to].dtype;
    int64_t rows = launched_size(plan, c->rows, buckets), width = launched_size(plan, c->width, buckets);
    Transfer slots = {call_address(plan, call, c->from) + dtype_bytes(dtype, c->routes.first_row * width),
                      call_address(plan, call, c->to), rows * width};
    Routes routes = {(const int32_t *)call_address(plan, call, c->routes.experts), rows, c->routes.choices,
                     c->routes.held, c->routes.returns};
    Collective collective = {c->kind, c->over, dtype, &slots, 1, routes};
    return slots.count ? device->link->transport->run(device->link, &collective, stream, diag) : OK;
}

static DType type_moved(const Plan *plan, const PlanCollective *c) {
    if (c->kind == COLLECTIVE_ALL_MAX)
        return DTYPE_I32;
    return c->moves == MOVES_GRADIENTS ? DTYPE_F32 : (DType)plan->buffers.items[c->to].dtype;
}

Status run_collective(Device *device, const Call *call, const PlanKernel *kernel, const int64_t *buckets,
                      Transfer *transfers, void *stream, Diag *diag) {
    const Plan *plan = device->plan;
    const PlanCollective *c = &kernel->collective;
    if (c->kind == COLLECTIVE_ALL_TO_ALL)
        return run_all_to_all(device, call, c, buckets, stream, diag);
    Collective collective = {c->kind, c->over, type_moved(plan, c), transfers};
    for (int i = 0; i < c->gradient_count && !call->defer_reduction; i++) {
        int32_t buffer = plan->arguments.items[c->first_gradient + i];
        char *gradient = call_address(plan, call, buffer);
        transfers[collective.count++] =
            (Transfer){gradient, gradient, plan->buffers.items[buffer].bytes / (int64_t)sizeof(float)};
    }
    if (c->moves != MOVES_GRADIENTS) {
        *transfers = c->moves == MOVES_FAULT ? device->fault : transfer_of(plan, call, kernel, buckets);
        collective.count = transfers->count > 0;
    }
    return collective.count ? device->link->transport->run(device->link, &collective, stream, diag) : OK;
}

/* ---- Connecting */

/* Outside a step, a sharded tensor is gathered over its own axes, peers over ep, and the replicas' results over dp. */
Status connect_groups(Device *device, Diag *diag) {
    const Plan *plan = device->plan;
    bool is_used[AXES_SETS] = {[AXES_DP] = true, [AXES_EP] = true};
    for (int i = 0; i < plan->tensors.count; i++)
        is_used[plan_tensor_divided(&plan->tensors.items[i])] = true;
    for (int i = 0; i < plan->kernels.count; i++)
        if (plan->kernels.items[i].kind == KERNEL_COLLECTIVE)
            is_used[plan->kernels.items[i].collective.over] = true;
    for (MeshAxes over = 0; over < AXES_SETS; over++)
        if (is_used[over])
            TRY(device->backend->connect(device, over, diag));
    return OK;
}

typedef int64_t Largest[AXES_SETS][COLLECTIVE_KIND_COUNT][DTYPE_COUNT]; /* in bytes, of all ranks' shards */

/* NCCL gathers any type as bytes, and may take the sums of a group as one. */
static void note_collective(const Plan *plan, const PlanCollective *c, Largest largest) {
    int64_t bytes = c->moves == MOVES_FAULT ? sizeof(int32_t) : 0;
    for (int i = 0; i < c->gradient_count; i++)
        bytes += plan->buffers.items[plan->arguments.items[c->first_gradient + i]].bytes;
    if (c->moves == MOVES_ROWS)
        bytes = max64(plan->buffers.items[c->from].bytes, plan->buffers.items[c->to].bytes);
    if (c->kind == COLLECTIVE_ALL_TO_ALL) /* it cannot work in place */
        bytes *= 2;
    DType dtype = c->kind == COLLECTIVE_ALL_GATHER || c->kind == COLLECTIVE_ALL_TO_ALL ? DTYPE_U8 : type_moved(plan, c);
    int64_t *most = &largest[mesh_spanned(plan_mesh(plan), c->over)][c->kind][dtype];
    *most = max64(*most, bytes);
}

/* In place. */
static Status run_at_each_size(Device *device, Collective collective, char *scratch, int64_t bytes, Diag *diag) {
    int64_t size = dtype_size(collective.dtype);
    int parts = collective_is_all_reduce(collective.kind) ? 1 : link_ranks(device->link, collective.over);
    for (int64_t count = bytes / size / parts; count; count /= 2) {
        char *own = scratch + (parts > 1 ? link_index(device->link, collective.over) * count * size : 0);
        collective.transfers = &(Transfer){collective.kind == COLLECTIVE_ALL_GATHER ? own : scratch,
                                           collective.kind == COLLECTIVE_ALL_GATHER ? scratch : own, count};
        TRY(device->backend->exchange(device, &collective, diag));
    }
    return OK;
}

static Status send_at_each_size(Device *device, Collective collective, char *scratch, int64_t bytes, Diag *diag) {
    for (int64_t count = bytes / 2 / link_ranks(device->link, collective.over); count; count /= 2) {
        collective.transfers = &(Transfer){scratch, scratch + bytes / 2, count};
        TRY(device->backend->exchange(device, &collective, diag));
    }
    return OK;
}

static Status warm_up(Device *device, Collective collective, int64_t bytes, Diag *diag) {
    char *scratch;
    TRY(device->backend->allocate(device, bytes, "connecting the ranks", &scratch, diag));
    Status status = (collective.kind == COLLECTIVE_ALL_TO_ALL ? send_at_each_size : run_at_each_size)(
        device, collective, scratch, bytes, diag);
    device->backend->release(device, scratch);
    return status;
}

Status warm_up_collectives(Device *device, Diag *diag) {
    const Plan *plan = device->plan;
    Largest largest = {0};
    for (int i = 0; i < plan->kernels.count; i++)
        if (plan->kernels.items[i].kind == KERNEL_COLLECTIVE)
            note_collective(plan, &plan->kernels.items[i].collective, largest);
    for (MeshAxes over = 0; over < AXES_SETS; over++)
        for (CollectiveKind kind = 0; kind < COLLECTIVE_KIND_COUNT; kind++)
            for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++)
                if (largest[over][kind][dtype])
                    TRY(warm_up(device, (Collective){kind, over, dtype, .count = 1}, largest[over][kind][dtype], diag));
    return OK;
}
