/* What a back end needs of MPI or NCCL. A link is one instance's own set of communicators, one for each
 * process group that it uses. */
#ifndef FUSE8_RUNTIME_DEVICE_LINK_H
#define FUSE8_RUNTIME_DEVICE_LINK_H

#include <stdatomic.h>

#include "base/diag.h"
#include "plan/plan.h"

typedef struct Communicator Communicator;
typedef struct Link Link;

/* `count` is of elements: those of one rank's shard for an all-gather or a reduce-scatter, and of one slot for an
 * all-to-all. A sum or a maximum may be in place. */
typedef struct Transfer {
    const char *from;
    char *to;
    int64_t count;
} Transfer;

/* Which rows of an all-to-all are used. Each rank has a slot of tokens. On the way out it offers that to every rank,
 * and gets one from each; on the way back it has a slot for each, and gets its own from each. A token's row is used
 * between its own rank and those that have its experts. A transport may move the others too, or leave them as they are.
 */
typedef struct Routes {
    const int32_t *experts; /* [ranks * rows, choices], the same on all ranks; on the device */
    int64_t rows, choices;
    int32_t held; /* the experts of each rank */
    bool returns;
} Routes;

/* Only a sum has several transfers, which then travel together. A maximum is of i32, which orders amaxes too. */
typedef struct Collective {
    CollectiveKind kind;
    MeshAxes over;
    DType dtype;
    const Transfer *transfers;
    int count;
    Routes routes;
} Collective;

typedef struct Transport {
    /* Makes the communicator of the rank's group over axes that all have several ranks, unless it has one. Collective
     * among all ranks, and never within a capture. */
    Status (*connect)(Link *, MeshAxes, Diag *);

    /* MPI returns when it is done, or with an error at the time limit. NCCL puts it on the stream, which may be
     * capturing. Every rank runs the same collectives in the same order, one thread at a time. */
    Status (*run)(Link *, const Collective *, void *stream, Diag *);
    Status (*check)(Link *, Diag *); /* whether something that is under way has failed */

    /* No CUDA Graph may still refer to the link. A broken one is aborted, which ends its kernels, with no wait. */
    void (*close)(Link *);
} Transport;

/* A transport's own struct starts with this. */
struct Link {
    const Transport *transport;
    int rank;
    Mesh mesh;
    double timeout;      /* in seconds */
    bool any_thread;     /* whether `run` may be called from another thread than the caller's */
    atomic_bool awaited; /* nothing else is running, so MPI may poll without pause */
    bool broken;         /* after a failure or a time-out */
};

static inline int link_ranks(const Link *link, MeshAxes over) {
    return mesh_size(link->mesh, over);
}

static inline int link_index(const Link *link, MeshAxes over) {
    return mesh_index(link->mesh, over, link->rank);
}

/* A group of one rank needs no communicator, and runs no collective. */
MUST_USE static inline Status link_connect(Link *link, MeshAxes over, Diag *diag) {
    return link_ranks(link, over) > 1 ? link->transport->connect(link, mesh_spanned(link->mesh, over), diag) : OK;
}

/* Collective. It is MPI's for a plan on the CPU, and NCCL's for one on a GPU, whose context must then be current.
 * `communicator` may be NULL, which is an error that says what to do. Only the group of all ranks is connected, so that
 * ranks with different meshes get far enough to find that out. */
MUST_USE Status link_open(Communicator *communicator, const Plan *plan, Link **link, Diag *diag);

MUST_USE Status link_require_whole(const Link *link, Diag *diag); /* that it is not broken. Accepts NULL */
MUST_USE Status fail_lost_ranks(Diag *diag);                      /* its error, for when the link is already closed */
MUST_USE Status fail_unconnected(MeshAxes over, Diag *diag);

double seconds_now(void); /* monotonic */

#endif
