/* Joining and leaving MPI, and waiting for it. A call that has no non-blocking form comes after a barrier that has, so
 * a rank that never arrives is an error. Only MPI_Init_thread can have nothing before it. */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): for sched_getaffinity
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "runtime/comm/mpi.h"

/* Each poll takes a core from the GEMM beside it. So a transfer that has lasted long is polled less often, which can
 * lengthen it by only a small part. Linux adds its timer slack, of about 50 microseconds. */
static void pause_between_polls(double waited) {
    const double shortest = 100e-6, longest = 1e-3, part = 1. / 16;
    nanosleep(&(struct timespec){0, (long)(1e9 * fmin(fmax(waited * part, shortest), longest))}, NULL);
}

static Status status_of(MpiGroup *group, int result, const char *call, Diag *diag) {
    if (!result)
        return OK;
    char reason[LONGEST_MPI_ERROR] = "";
    group->mpi.MPI_Error_string(result, reason, &(int){0});
    group->failed = true;
    return FAIL(diag, ERR_DEVICE, "%s failed: %s", call, reason);
}

#define CALL(name, ...) TRY(status_of(group, group->mpi.name(__VA_ARGS__), #name, diag))

Status mpi_await(MpiGroup *group, const char *call, int result, MpiRequest *request, const atomic_bool *awaited,
                 Diag *diag) {
    TRY(status_of(group, result, call, diag));
    for (double began = seconds_now();;) {
        int done;
        TRY(status_of(group, group->mpi.MPI_Test(request, &done, NULL), call, diag));
        if (done)
            return OK;
        double waited = seconds_now() - began;
        if (waited > group->timeout)
            break;
        if (awaited && atomic_load_explicit(awaited, memory_order_relaxed))
            sched_yield();
        else
            pause_between_polls(waited);
    }
    group->failed = true;
    return FAIL(diag, ERR_DEVICE, "%s did not finish within the time limit of %g s: another rank has stalled or died",
                call, group->timeout);
}

static bool is_finalized(const Mpi *mpi) {
    int finalized = true;
    mpi->MPI_Finalized(&finalized);
    return finalized;
}

bool mpi_is_usable(const MpiGroup *group) {
    return !group->failed && !is_finalized(&group->mpi);
}

Status mpi_check(const MpiGroup *group, Diag *diag) {
    if (group->failed)
        return FAIL(diag, ERR_DEVICE, "the ranks lost contact in an earlier call, and cannot go on");
    return is_finalized(&group->mpi) ? FAIL(diag, ERR_ORDER, "MPI has been finalized, and cannot start again") : OK;
}

static Status meet(MpiGroup *group, Diag *diag) {
    TRY(mpi_check(group, diag));
    MPI_AWAIT(group, NULL, MPI_Ibarrier, group->all);
    return OK;
}

Status mpi_split(MpiGroup *group, int color, MpiComm *part, Diag *diag) {
    TRY(meet(group, diag));
    CALL(MPI_Comm_split, group->all, color, group->rank, part);
    return OK;
}

Status mpi_max(MpiGroup *group, int32_t *values, int count, Diag *diag) {
    TRY(mpi_check(group, diag));
    memcpy(group->agreed, values, (size_t)count * sizeof *values);
    MPI_AWAIT(group, NULL, MPI_Iallreduce, IN_PLACE, group->agreed, count, group->mpi.int32, group->mpi.max,
              group->all);
    memcpy(values, group->agreed, (size_t)count * sizeof *values);
    return OK;
}

static Status start(MpiGroup *group, MpiComm callers, Diag *diag) {
    TRY(mpi_open(&group->mpi, diag));
    TRY(mpi_check(group, diag));
    int initialized;
    CALL(MPI_Initialized, &initialized);
    if (initialized)
        return OK;
    if (callers)
        return FAIL(diag, ERR_ORDER, "an MPI_Comm was given, but Open MPI is not initialized");
    if (group->mpi.MPI_Init_thread(NULL, NULL, THREADS_IN_TURN, &(int){0}))
        return FAIL(diag, ERR_DEVICE, "MPI_Init_thread failed");
    group->owns_mpi = true;
    return OK;
}

static Status duplicate(MpiGroup *group, MpiComm parent, Diag *diag) {
    int joins_two_groups;
    CALL(MPI_Comm_test_inter, parent, &joins_two_groups);
    if (joins_two_groups)
        return FAIL(diag, ERR_ARGUMENT, "the MPI_Comm is an intercommunicator");
    MPI_AWAIT(group, NULL, MPI_Comm_idup, parent, &group->all);
    CALL(MPI_Comm_rank, group->all, &group->rank);
    CALL(MPI_Comm_size, group->all, &group->size);
    return OK;
}

/* The duplicate inherits the handler that its parent has meanwhile. */
static Status duplicate_without_aborts(MpiGroup *group, MpiComm parent, Diag *diag) {
    if (parent == group->mpi.no_comm)
        return FAIL(diag, ERR_ARGUMENT, "the MPI_Comm is MPI_COMM_NULL");
    MpiHandler callers;
    CALL(MPI_Comm_get_errhandler, parent, &callers);
    CALL(MPI_Comm_set_errhandler, parent, group->mpi.errors_return);
    Status status = duplicate(group, parent, diag);
    group->mpi.MPI_Comm_set_errhandler(parent, callers);
    group->mpi.MPI_Errhandler_free(&callers);
    return status;
}

/* A launcher may bind a rank to cores of its own, to a socket that it shares, or not at all. */
static Status count_sharers(MpiGroup *group, MpiComm machine, Diag *diag) {
    _Static_assert(MOST_AGREED <= CPU_SETSIZE, "each agreed word stands for a core of the set");
    cpu_set_t own;
    if (sched_getaffinity(0, sizeof own, &own))
        memset(&own, 0xFF, sizeof own);
    for (int core = 0; core < MOST_AGREED; core++)
        group->agreed[core] = CPU_ISSET(core, &own) != 0;
    MPI_AWAIT(group, NULL, MPI_Iallreduce, IN_PLACE, group->agreed, MOST_AGREED, group->mpi.int32, group->mpi.sum,
              machine);
    for (int core = 0; core < MOST_AGREED; core++)
        if (CPU_ISSET(core, &own))
            group->sharers = (int)max64(group->sharers, group->agreed[core]);
    return OK;
}

static Status join(MpiGroup *group, MpiComm callers, Diag *diag) {
    TRY(start(group, callers, diag));
    TRY(duplicate_without_aborts(group, callers ? callers : group->mpi.world, diag));
    MpiComm machine;
    TRY(meet(group, diag));
    CALL(MPI_Comm_split_type, group->all, SPLIT_BY_MACHINE, group->rank, group->mpi.no_info, &machine);
    CALL(MPI_Comm_rank, machine, &group->local_rank);
    TRY(count_sharers(group, machine, diag));
    CALL(MPI_Comm_free, &machine);
    return OK;
}

Status mpi_join(MpiComm callers, double timeout, MpiGroup **joined, Diag *diag) {
    MpiGroup *group = malloc(sizeof *group);
    if (!group)
        return FAIL_MEMORY(diag);
    *group = (MpiGroup){.sharers = 1, .timeout = timeout};
    Status status = join(group, callers, diag);
    if (status == OK)
        *joined = group;
    else
        mpi_leave(group);
    return status;
}

void mpi_leave(MpiGroup *group) {
    if (!group)
        return;
    Diag ignored;
    diag_init(&ignored);
    if (group->all && (group->owns_mpi ? meet(group, &ignored) : mpi_check(group, &ignored)) == OK) {
        group->mpi.MPI_Comm_free(&group->all);
        if (group->owns_mpi)
            group->mpi.MPI_Finalize();
    }
    if (!group->failed)
        free(group);
}
