#include "runtime/comm/nccl.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

#include "runtime/comm/nccl_library.h"

struct Nccl {
    NcclLibrary api;
    NcclComm all;
    _Atomic(NcclComm) child; /* NCCL's own thread writes it, perhaps after we have stopped waiting */
    int version, rank, size, device;
    double timeout;
    bool borrowed, splitting;
    atomic_bool broken; /* some rank is lost, so none is waited for again */
};

typedef struct NcclLink {
    Link link;
    Nccl *nccl;
    NcclComm groups[AXES_SETS]; /* by mesh_spanned; NULL until connected */
    NcclComm owned[AXES_SETS];  /* the same without gaps */
    int owned_count;
} NcclLink;

/* ---- Waiting */

static void pause_since(double start) {
    enum { NAP_NANOSECONDS = 200000 };
    const double eager_seconds = 1e-3;
    if (seconds_now() - start < eager_seconds)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
}

static int state_of(const Nccl *nccl, NcclComm comm) {
    int state = 0, result = nccl->api.ncclCommGetAsyncError(comm, &state);
    return result ? result : state;
}

/* The outcome of a call that returned `result`: still NCCL_IN_PROGRESS at the time limit. Success is polled too, as
 * some versions return it from a call that is under way. */
static int settle(const Nccl *nccl, NcclComm comm, int result, double start) {
    if (result && result != NCCL_IN_PROGRESS)
        return result;
    for (;;) {
        int state = state_of(nccl, comm);
        if (state != NCCL_IN_PROGRESS || seconds_now() - start >= nccl->timeout)
            return state;
        pause_since(start);
    }
}

static Status status_of(Nccl *nccl, int result, const char *call, Diag *diag) {
    if (!result)
        return OK;
    nccl->broken = true;
    if (result == NCCL_IN_PROGRESS)
        return FAIL(diag, ERR_DEVICE, "%s did not finish within %g s on rank %d: another rank has died or stalled",
                    call, nccl->timeout, nccl->rank);
    return FAIL(diag, ERR_DEVICE, "%s failed on rank %d with NCCL error %d (%s): %s", call, nccl->rank, result,
                nccl->api.ncclGetErrorString(result),
                result == NCCL_BAD_USAGE ? "two ranks may share a GPU, or another rank has died or stalled"
                                         : "most likely another rank has died or stalled");
}

typedef struct Abort {
    const Nccl *nccl;
    NcclComm comm;
    pthread_t thread;
    bool has_thread;
} Abort;

static void *abort_one(void *argument) {
    const Abort *job = argument;
    job->nccl->api.ncclCommAbort(job->comm); /* which makes its device current */
    return NULL;
}

static void abort_on_threads(const Nccl *nccl, const NcclComm *comms, int count) {
    Abort jobs[AXES_SETS];
    for (int i = 0; i < count; i++) {
        jobs[i] = (Abort){nccl, comms[i]};
        jobs[i].has_thread = i < count - 1 && !pthread_create(&jobs[i].thread, NULL, abort_one, &jobs[i]);
    }
    for (int i = 0; i < count; i++)
        if (!jobs[i].has_thread)
            abort_one(&jobs[i]);
    for (int i = 0; i < count; i++)
        if (jobs[i].has_thread)
            pthread_join(jobs[i].thread, NULL);
}

/* All at once: each abort waits for the GPU, which a kernel of the next communicator may be holding. Before 2.22 an
 * abort does so even within a group. */
static void abort_all(const Nccl *nccl, const NcclComm *comms, int count) {
    enum { FIRST_WITH_GROUPED_ABORT = 22200 };
    if (nccl->version < FIRST_WITH_GROUPED_ABORT) {
        abort_on_threads(nccl, comms, count);
        return;
    }
    nccl->api.ncclGroupStart();
    for (int i = 0; i < count; i++)
        nccl->api.ncclCommAbort(comms[i]);
    nccl->api.ncclGroupEnd();
}

static bool finalize_all(const Nccl *nccl, const NcclComm *comms, int count) {
    double start = seconds_now();
    for (int i = 0; i < count; i++)
        if (state_of(nccl, comms[i]) || settle(nccl, comms[i], nccl->api.ncclCommFinalize(comms[i]), start))
            return false;
    return true;
}

static void release(const Nccl *nccl, const NcclComm *comms, int count) {
    if (nccl->broken || !finalize_all(nccl, comms, count))
        abort_all(nccl, comms, count);
    else
        for (int i = 0; i < count; i++)
            nccl->api.ncclCommDestroy(comms[i]);
}

/* ---- The communicator of all ranks */

Status nccl_make_id(NcclId *id, Diag *diag) {
    NcclLibrary api;
    TRY(nccl_library_open(&api, diag));
    int result = api.ncclGetUniqueId(id);
    return result ? FAIL(diag, ERR_DEVICE, "ncclGetUniqueId failed with NCCL error %d (%s)", result,
                         api.ncclGetErrorString(result))
                  : OK;
}

static Status join(Nccl *nccl, const NcclId *id, Diag *diag) {
    NcclConfig config = nccl_config();
    double start = seconds_now();
    int result = nccl->api.ncclCommInitRankConfig(&nccl->all, nccl->size, *id, nccl->rank, &config);
    return status_of(nccl, settle(nccl, nccl->all, result, start), "ncclCommInitRankConfig", diag);
}

#define ASK(name, answer) TRY(status_of(nccl, nccl->api.name(nccl->all, answer), #name, diag))

static Status set_up(Nccl *nccl, const NcclId *id, Diag *diag) {
    TRY(nccl_library_open(&nccl->api, diag));
    TRY(status_of(nccl, nccl->api.ncclGetVersion(&nccl->version), "ncclGetVersion", diag));
    if (id)
        TRY(join(nccl, id, diag));
    else
        TRY(status_of(nccl, settle(nccl, nccl->all, 0, seconds_now()), "the caller's last NCCL call", diag));
    ASK(ncclCommUserRank, &nccl->rank);
    ASK(ncclCommCount, &nccl->size);
    ASK(ncclCommCuDevice, &nccl->device);
    return OK;
}

static Status make(const Nccl *settings, const NcclId *id, Nccl **nccl, Diag *diag) {
    *nccl = malloc(sizeof **nccl);
    if (!*nccl)
        return FAIL_MEMORY(diag);
    **nccl = *settings;
    Status status = set_up(*nccl, id, diag);
    if (status != OK) {
        nccl_destroy(*nccl);
        *nccl = NULL;
    }
    return status;
}

Status nccl_create(const NcclId *id, int rank, int size, double timeout, Nccl **nccl, Diag *diag) {
    return make(&(Nccl){.rank = rank, .size = size, .timeout = timeout}, id, nccl, diag);
}

Status nccl_borrow(void *callers, double timeout, Nccl **nccl, Diag *diag) {
    return make(&(Nccl){.all = callers, .timeout = timeout, .borrowed = true}, NULL, nccl, diag);
}

void nccl_describe(const Nccl *nccl, int *rank, int *size, int *device) {
    *rank = nccl->rank;
    *size = nccl->size;
    *device = nccl->device;
}

void nccl_destroy(Nccl *nccl) {
    if (!nccl)
        return;
    /* Only the caller may abort its communicator. Until it does, a split that we gave up on can write `child`. */
    if (nccl->borrowed && nccl->splitting && state_of(nccl, nccl->all) == NCCL_IN_PROGRESS)
        return;
    if (nccl->all && !nccl->borrowed)
        release(nccl, &nccl->all, 1);
    NcclComm late = nccl->child;
    if (late)
        abort_all(nccl, &late, 1);
    free(nccl);
}

/* ---- Links */

static Status link_status(NcclLink *self, int result, const char *call, Diag *diag) {
    self->link.broken |= result != 0;
    return status_of(self->nccl, result, call, diag);
}

static Status refuse_broken(Diag *diag) {
    return FAIL(diag, ERR_DEVICE, "an earlier NCCL call failed: another rank has died or stalled");
}

/* Codes are never summed, so they travel as bytes. */
static int type_of(DType dtype) {
    static const int types[] = {
        [DTYPE_F32] = NCCL_F32, [DTYPE_BF16] = NCCL_BF16, [DTYPE_F16] = NCCL_F16, [DTYPE_I32] = NCCL_I32};
    return dtype_is_arithmetic(dtype) ? types[dtype] : NCCL_BYTE;
}

static bool has_failed(int result) {
    return result && result != NCCL_IN_PROGRESS;
}

/* Whole slots: a graph's sizes are fixed when it is captured, and only the device knows which rows are used. */
static int enqueue_slots(const NcclLink *self, const Collective *collective, Transfer slots, NcclComm comm,
                         void *stream) {
    const NcclLibrary *api = &self->nccl->api;
    size_t bytes = (size_t)dtype_bytes(collective->dtype, slots.count);
    int result = 0;
    for (int peer = 0; peer < link_ranks(&self->link, collective->over) && !has_failed(result); peer++) {
        size_t place = (size_t)peer * bytes;
        result =
            api->ncclSend(slots.from + (collective->routes.returns ? place : 0), bytes, NCCL_BYTE, peer, comm, stream);
        if (!has_failed(result))
            result = api->ncclRecv(slots.to + place, bytes, NCCL_BYTE, peer, comm, stream);
    }
    return result;
}

static int enqueue(const NcclLink *self, const Collective *collective, Transfer transfer, NcclComm comm, void *stream) {
    const NcclLibrary *api = &self->nccl->api;
    int type = type_of(collective->dtype), op = collective->kind == COLLECTIVE_ALL_MAX ? NCCL_MAX : NCCL_SUM;
    size_t count = (size_t)(type == NCCL_BYTE ? dtype_bytes(collective->dtype, transfer.count) : transfer.count);
    switch (collective->kind) {
    case COLLECTIVE_ALL_GATHER: return api->ncclAllGather(transfer.from, transfer.to, count, type, comm, stream);
    case COLLECTIVE_REDUCE_SCATTER:
        return api->ncclReduceScatter(transfer.from, transfer.to, count, type, op, comm, stream);
    case COLLECTIVE_ALL_TO_ALL: return enqueue_slots(self, collective, transfer, comm, stream);
    case COLLECTIVE_ALL_REDUCE:
    case COLLECTIVE_ALL_MAX:
    case COLLECTIVE_KIND_COUNT: break;
    }
    return api->ncclAllReduce(transfer.from, transfer.to, count, type, op, comm, stream);
}

static int enqueue_group(const NcclLink *self, const Collective *collective, NcclComm comm, void *stream) {
    const NcclLibrary *api = &self->nccl->api;
    int result = api->ncclGroupStart();
    if (result)
        return result;
    for (int i = 0; i < collective->count && !has_failed(result); i++)
        if (collective->transfers[i].count)
            result = enqueue(self, collective, collective->transfers[i], comm, stream);
    int ended = api->ncclGroupEnd();
    return has_failed(result) ? result : ended;
}

static Status run(Link *link, const Collective *collective, void *stream, Diag *diag) {
    static const char *const calls[] = {
        [COLLECTIVE_ALL_GATHER] = "ncclAllGather",         [COLLECTIVE_REDUCE_SCATTER] = "ncclReduceScatter",
        [COLLECTIVE_ALL_REDUCE] = "ncclAllReduce",         [COLLECTIVE_ALL_MAX] = "ncclAllReduce",
        [COLLECTIVE_ALL_TO_ALL] = "ncclSend and ncclRecv",
    };
    NcclLink *self = (NcclLink *)link;
    MeshAxes over = mesh_spanned(link->mesh, collective->over);
    NcclComm comm = self->groups[over];
    if (link->broken)
        return refuse_broken(diag);
    bool only_moves = collective->kind == COLLECTIVE_ALL_GATHER || collective->kind == COLLECTIVE_ALL_TO_ALL;
    if (!only_moves && type_of(collective->dtype) == NCCL_BYTE)
        return FAIL(diag, ERR_INTERNAL, "what travels as bytes cannot be reduced");
    if (!comm)
        return fail_unconnected(over, diag);
    double start = seconds_now();
    int result = enqueue_group(self, collective, comm, stream);
    return link_status(self, settle(self->nccl, comm, result, start), calls[collective->kind], diag);
}

static Status check(Link *link, Diag *diag) {
    NcclLink *self = (NcclLink *)link;
    if (link->broken)
        return refuse_broken(diag);
    for (int i = 0; i < self->owned_count; i++) {
        int state = state_of(self->nccl, self->owned[i]);
        TRY(link_status(self, state == NCCL_IN_PROGRESS ? 0 : state, "a collective (ncclCommGetAsyncError)", diag));
    }
    return OK;
}

static void close_link(Link *link) {
    NcclLink *self = (NcclLink *)link;
    if (link->broken)
        self->nccl->broken = true;
    release(self->nccl, self->owned, self->owned_count);
    free(self);
}

/* The child is there only once the parent has settled, and must then settle too. */
static Status split(Link *link, MeshAxes over, Diag *diag) {
    NcclLink *self = (NcclLink *)link;
    Nccl *nccl = self->nccl;
    if (self->groups[over])
        return OK;
    int color = mesh_group(link->mesh, over, link->rank);
    NcclConfig config = nccl_config();
    double start = seconds_now();
    nccl->splitting = true;
    int result = nccl->api.ncclCommSplit(nccl->all, color, nccl->rank, (NcclComm *)&nccl->child, &config);
    result = settle(nccl, nccl->all, result, start);
    while (!result && !nccl->child) {
        if (seconds_now() - start >= nccl->timeout)
            return link_status(self, NCCL_IN_PROGRESS, "ncclCommSplit", diag);
        pause_since(start);
        result = settle(nccl, nccl->all, 0, start);
    }
    TRY(link_status(self, result, "ncclCommSplit", diag));
    nccl->splitting = false;
    self->groups[over] = self->owned[self->owned_count++] = atomic_exchange(&nccl->child, NULL);
    return link_status(self, settle(nccl, self->groups[over], 0, start), "ncclCommSplit", diag);
}

static const Transport transport = {split, run, check, close_link};

Status nccl_link(Nccl *nccl, Mesh mesh, Link **link, Diag *diag) {
    *link = NULL;
    if (mesh_size(mesh, AXES_ALL) != nccl->size)
        return FAIL(diag, ERR_ARGUMENT, "the plan is for %s, but the communicator has %d ranks", mesh_text(mesh).text,
                    nccl->size);
    if (nccl->broken)
        return refuse_broken(diag);
    NcclLink *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(diag);
    *self = (NcclLink){
        .link =
            {.transport = &transport, .rank = nccl->rank, .mesh = mesh, .timeout = nccl->timeout, .any_thread = true},
        .nccl = nccl,
    };
    Status status = link_connect(&self->link, AXES_ALL, diag);
    if (status == OK)
        *link = &self->link;
    else
        close_link(&self->link);
    return status;
}
