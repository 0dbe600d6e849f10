/* runtime/device/ is the interface between an instance and the hardware that runs its plan, with what both back ends
 * share: faults, traces and collectives. */
#ifndef FUSE8_RUNTIME_DEVICE_DEVICE_H
#define FUSE8_RUNTIME_DEVICE_DEVICE_H

#include "runtime/device/fault.h"
#include "runtime/device/link.h"
#include "runtime/device/sample.h"
#include "runtime/device/trace.h"

/* What else of a GPU can be switched off, to time a step without it or to rule it out as the cause of a fault. */
typedef enum Feature {
    FEATURE_DEPENDENT_LAUNCH = IMPLEMENTATION_COUNT,
    FEATURE_GRAPH_UPDATE,
    FEATURE_INPUT_GATHERING,
    FEATURE_END
} Feature;

typedef struct DeviceOptions {
    int threads;                /* CPU: 0 means OpenMP's default */
    const char *cpu_kernels;    /* CPU: NULL means the best */
    int ordinal;                /* CUDA: which GPU */
    void *stream;               /* CUDA: the caller's */
    Communicator *communicator; /* for a plan of several ranks */
    uint32_t disabled;          /* CUDA: a bit for each optional Implementation or Feature that is not to be used */
} DeviceOptions;

/* An input in host memory, and the place that the back end has given it. */
typedef struct Upload {
    char *to;
    const void *from;
    int64_t bytes;
} Upload;

/* Some stages of one variant, on given buffers. Addresses are the device's. */
typedef struct Call {
    int variant;
    Stage first, last;
    bool accumulate;      /* add to the gradients of params */
    bool defer_reduction; /* more micro-batches are to come, so the replicas keep their gradients apart */
    bool results_trail;   /* backward starts while they are still on their way; see PlanVariant */
    bool rehearse;        /* only get ready, so that the same call is quick later */
    bool is_functional;   /* the FP8 state is the caller's */
    bool repeats;         /* a backward has run on this tape before */
    bool one_kernel;      /* of those stages, only `kernel`, after the ones before it */
    int kernel;
    const int64_t *dims, *extents;
    char *const *tensors;
    char *spaces[SPACE_COUNT];
    const Upload *uploads; /* these come first, and the call is done with the host's bytes when it returns */
    int upload_count;
    char *const *stand_ins; /* only in a trial: by buffer, an address to take in place of its own, or NULL */
} Call;

/* The values of f8_outcome, where each is described. */
typedef enum LibraryOutcome {
    OUTCOME_TRUSTED,
    OUTCOME_DISABLED,
    OUTCOME_ABSENT,
    OUTCOME_REFUSED,
    OUTCOME_DISAGREED,
    OUTCOME_UNTRIED
} LibraryOutcome;

/* What became of an optional library, for one problem. */
typedef struct LibraryVerdict {
    LibraryOutcome outcome;
    Phrase dims, reason;
} LibraryVerdict;

typedef struct LibraryChoice {
    int kernel;
    const LibraryVerdict *verdict; /* lives as long as the device */
} LibraryChoice;

/* A back end's own struct starts with this. Its work is ordered, but may finish after a call returns. */
typedef struct Device Device;

typedef struct Backend {
    bool uses_host_memory;
    void (*close)(Device *);
    Status (*allocate)(Device *, int64_t bytes, const char *purpose, char **block, Diag *);
    void (*release)(Device *, char *block); /* accepts NULL */

    /* Both are done with the host's bytes when they return. */
    Status (*write)(Device *, char *to, const void *from, int64_t bytes, Diag *);
    Status (*read)(Device *, void *to, const char *from, int64_t bytes, Diag *);
    /* Writes a few words of 32 bits, in order with the steps and without waiting for them. */
    Status (*set_words)(Device *, char *to, const void *words, int count, Diag *);
    /* With memory of its own: a place for an input that a call can upload, or NULL if there is no room. Ask for all
     * inputs in order, with `taken` 0 at first. The places depend on the dims, and the next call takes them again. */
    char *(*place_input)(Device *, const int64_t *dims, int tensor, int64_t *taken);
    Status (*set_stream)(Device *, void *stream, Diag *);

    /* A fault in the data is reported once, by one of these two. `wait` sets the flag if a cast has met an infinity or
     * a NaN since the last wait, and otherwise leaves it. */
    Status (*run)(Device *, const Call *, Diag *);
    Status (*wait)(Device *, bool *met_nonfinite, Diag *);

    /* Follows the steps so far, and has its results when it returns. A fault of theirs is still left to `wait`. */
    Status (*sample)(Device *, const SampleCall *, Diag *);

    /* Whether every amax history is known to have an entry, without waiting. "No" is always safe. */
    bool (*histories_filled)(Device *, char *const *tensors);

    Status (*connect)(Device *, MeshAxes, Diag *); /* link_connect, with the device current */

    /* Runs a collective on the device's memory outside any step, and waits for it up to the time limit. */
    Status (*exchange)(Device *, const Collective *, Diag *);
} Backend;

struct Device {
    const Backend *backend;
    const Plan *plan;
    const void *prepares_for; /* CPU: the set of kernels, whose packed weights no other can read */
    Link *link;               /* NULL for a plan of one rank. The back end opens and closes it */
    bool known_filled;        /* histories only ever fill, until the caller writes them */
    bool probing;             /* the back end has asked the device, and the answer still counts */
    char *alarm;    /* a word for the optimizer: a fault or a non-finite cast sets it, and the instance clears it */
    Transfer fault; /* with a link: from the word that is set by a fault on this rank, to that for any rank */
    Trace *trace;   /* NULL unless one is under way */

    LibraryChoice *choices; /* all that calls have met, in that order */
    int choice_count;
};

MUST_USE Status cpu_open(const Plan *plan, const DeviceOptions *options, Device **device, Diag *diag);
MUST_USE Status cuda_open(const Plan *plan, const DeviceOptions *options, Device **device, Diag *diag);

static inline bool call_is_apart(const Call *call) { /* see DIM_APART */
    return call->first > STAGE_FORWARD || call->last < STAGE_BACKWARD;
}

static inline int device_rank(const Device *device) {
    return device->link ? device->link->rank : 0;
}

/* Whether this rank has memory for the tensor. */
static inline bool device_holds(const Device *device, int tensor) {
    return plan_rank_holds(device->plan, device_rank(device), &device->plan->tensors.items[tensor]);
}

static inline char *call_address(const Plan *plan, const Call *call, int32_t index) {
    if (call->stand_ins && call->stand_ins[index])
        return call->stand_ins[index];
    const PlanBuffer *buffer = &plan->buffers.items[index];
    return buffer->space == SPACE_TENSOR ? call->tensors[buffer->offset] : call->spaces[buffer->space] + buffer->offset;
}

#endif
