/* runtime/cuda/ is the CUDA back end. A call is one graph launch on the caller's stream. The graph is captured on
 * private streams the first time that the call's buffers and size buckets are seen, and kept in a bounded cache: see
 * graph_cache.c. */
#ifndef FUSE8_RUNTIME_CUDA_CUDA_H
#define FUSE8_RUNTIME_CUDA_CUDA_H

#include "plan/cuda_abi.h"
#include "runtime/cuda/driver.h"
#include "runtime/device/collectives.h"

enum { CACHED_GRAPHS = 32, DEVICE_ALIGNMENT = 16 /* asked of the caller's buffers */ };

/* How much of their buckets the sequences of a call's attention fill, where that decides which graph cuDNN runs. */
typedef enum Fullness { BUCKETS_EMPTY, BUCKETS_PARTLY_FULL, BUCKETS_FULL } Fullness;

/* All that a graph has frozen and a later call can change, but for addresses. Has no padding. */
typedef struct GraphKey {
    int64_t buckets[MAX_DIMS];
    int32_t variant, first, last, accumulate, defer_reduction, repeats, results_trail, fullness;
} GraphKey;

typedef struct CachedGraph {
    Executable executable; /* NULL in a free entry */
    GraphKey key;
    char **addresses; /* of the tensors, and then of the spaces */
    uint64_t last_use;
} CachedGraph;

/* All that a library's way to run a kernel depends on, in any order. Kernels and buckets with equal keys share one. */
typedef struct ProblemKey {
    int64_t words[24];
} ProblemKey;

typedef struct Algorithm {
    BlasChoice choice;
    bool fast_accumulation;
    ProblemKey key;
    struct Algorithm *next;
} Algorithm;

typedef struct Optionals Optionals;

enum { MOST_GATHERED_BYTES = 256 << 10 };

/* Host memory that the device copies to and from while the host goes on. */
typedef struct Pinned {
    Control status;
    uint32_t has_empty_history;            /* the answer to a probe */
    char uploads[4 * MOST_GATHERED_BYTES]; /* those of all calls since the last wait */
} Pinned;

/* Both grow as calls need. */
typedef struct SampleMemory {
    char *pinned, *device;
    int64_t pinned_bytes, device_bytes;
} SampleMemory;

typedef struct Cuda {
    Device device;
    Driver driver;
    Gpu gpu;
    Context context;   /* the primary one, which PyTorch uses too */
    Stream stream;     /* the caller's */
    uint32_t disabled; /* as in DeviceOptions, with what the driver lacks */

    int lane_count;
    Stream lanes[MAX_STREAMS]; /* for capturing the plan's streams */
    Event joins[MAX_STREAMS];
    Event *done;  /* by kernel, for those that another stream waits for */
    Event *marks; /* once a call has been traced: the start and the end of each kernel, and the start of the call */
    Module *modules;
    Function *functions;
    KernelArguments *arguments;
    Transfer *transfers;
    bool has_lost_ranks; /* and has closed its link */

    BlasLibrary blas;
    Blas blas_handle;
    char *blas_betas;                      /* 0 and 1, for a GEMM whose alpha is on the device */
    char *blas_workspaces;                 /* one for each lane */
    Algorithm *known_algorithms;           /* a list, with one for each problem so far */
    Algorithm *(*algorithms)[MOST_MERGED]; /* by kernel and part, for the call that is being issued */
    Optionals *optionals;

    char *control;           /* a Control, on the device */
    int64_t dims[MAX_DIMS];  /* as the device has them; NONE if unknown */
    bool captured_by_caller; /* whose graph may set the dims at any time */
    int64_t input_room;      /* the bytes right before the Control, for gathered inputs */
    Pinned *pinned;
    int64_t uploaded; /* the bytes of its `uploads` that the device may have yet to read */
    SampleMemory sampling;

    CachedGraph graphs[CACHED_GRAPHS];
    char **addresses;                /* those of the call under way, and then those of each graph */
    uint64_t clock;                  /* for `last_use` */
    uint64_t updated[CACHED_GRAPHS]; /* checksums of the latest calls whose graphs an update took away */
    uint64_t update_count;

    Event probe;
    int (*push_range)(const char *), (*pop_range)(void); /* NVTX, if it is there */
} Cuda;

#define CUDA(name, ...) TRY(driver_status(&cuda->driver, cuda->driver.name(__VA_ARGS__), #name, diag))

#define CONTROL_FIELD(cuda, field) ((cuda)->control + offsetof(Control, field))

/* A call, with its dims rounded up to their buckets. */
typedef struct Issue {
    const Call *call;
    int64_t dims[MAX_DIMS], buckets[MAX_DIMS];
    const Event *marks; /* NULL unless the call is traced */
    char *control;      /* NULL but in a trial, which has its own */
    Fullness fullness;
} Issue;

static inline bool cuda_uses(const Cuda *cuda, Feature feature) {
    return !(cuda->disabled >> feature & 1);
}

Issue cuda_round_dims(const Cuda *cuda, const int64_t *dims); /* with no call */
int64_t bucket_size(const Cuda *cuda, const Issue *issue, Extent size);
int64_t true_size(const Cuda *cuda, const Issue *issue, Extent size);
Fullness cuda_attention_fullness(const Cuda *cuda, const Issue *issue); /* cudnn_attention.c */

/* These two need no GPU. */
int cuda_count_lanes(const Plan *plan);
int64_t cuda_scratch_bytes(const Plan *plan); /* cuBLASLt's workspaces, on the chip that the plan is for */

/* All below need the context to be current. */

/* objects.c. Destroy them whether creating them fails or not. */
MUST_USE Status cuda_create_objects(Cuda *cuda, Diag *diag);
void cuda_destroy_objects(Cuda *cuda);
MUST_USE Status cuda_allocate(Cuda *cuda, int64_t bytes, const char *purpose, char **block, Diag *diag);
void cuda_release(Cuda *cuda, char *block); /* once the work so far has ended */

/* Checked beforehand, because an attempt at `action` would also break the caller's capture. */
MUST_USE Status cuda_refuse_capture(Cuda *cuda, const char *action, Diag *diag);

/* ranks.c. All but cuda_exchange also serve a plan of one rank. */
MUST_USE Status cuda_join_ranks(Cuda *cuda, Communicator *communicator, Diag *diag);
void cuda_leave_ranks(Cuda *cuda);                                /* and destroys the graphs */
MUST_USE Status cuda_require_ranks(const Cuda *cuda, Diag *diag); /* fails once one is lost */
MUST_USE Status cuda_exchange(Cuda *cuda, const Collective *collective, Diag *diag);

/* Waits for the caller's stream. With other ranks it gives up at the time limit, or when one of them fails. */
MUST_USE Status cuda_synchronize(Cuda *cuda, Diag *diag);

/* The same for a teardown, which must end whatever the other ranks do. It leaves them if they are lost. */
void cuda_drain(Cuda *cuda);

/* graph.c */
MUST_USE Status cuda_run(Cuda *cuda, const Call *call, Diag *diag);
MUST_USE Status cuda_record(Cuda *cuda, const Issue *issue, Recording *recording, Diag *diag); /* destroy it, if any */

/* inputs.c. The first two need no context. */
int64_t cuda_input_room(const Cuda *cuda);
char *cuda_place_input(Device *device, const int64_t *dims, int tensor, int64_t *taken);
MUST_USE Status cuda_send_inputs(Cuda *cuda, const Issue *issue, Diag *diag); /* the call's uploads, and its dims */

/* sample.c */
MUST_USE Status cuda_sample(Cuda *cuda, const SampleCall *call, Diag *diag);

/* graph_cache.c */
MUST_USE Status cuda_find_graph(Cuda *cuda, const Issue *issue, Executable *executable, Diag *diag);
void cuda_destroy_graphs(Cuda *cuda);

/* issue.c. Puts the call's work on `origin` and the other lanes, all of which have joined it again at the end. */
MUST_USE Status cuda_issue(Cuda *cuda, const Issue *issue, Stream origin, Diag *diag);

/* Settles how a library is to run the kernel, if it has one. Must come before each time that the kernel is issued, and
 * outside the instance's own captures. */
MUST_USE Status cuda_choose(Cuda *cuda, const Issue *issue, int kernel, Diag *diag);

/* One of the kernel's generated launches, as an ordinary one. */
MUST_USE Status cuda_launch(Cuda *cuda, const Issue *issue, const PlanKernel *kernel, const PlanLaunch *launch,
                            Stream stream, Diag *diag);

/* The call's one kernel, on the caller's stream. */
MUST_USE Status cuda_issue_one(Cuda *cuda, const Issue *issue, Diag *diag);

/* What comes on `later` from now on waits for what is on `earlier`. */
MUST_USE Status cuda_order(Cuda *cuda, Stream earlier, Event event, Stream later, Diag *diag);

/* timing.c. Runs the call without a graph, waits for it, and adds its kernels to the trace. */
MUST_USE Status cuda_issue_timed(Cuda *cuda, Issue issue, Diag *diag);
void cuda_destroy_marks(Cuda *cuda);

/* gemm.c. Opens cuBLASLt only if the plan has a GEMM for it. */
MUST_USE Status cuda_create_blas(Cuda *cuda, Diag *diag);
MUST_USE Status cuda_issue_gemm(Cuda *cuda, const Issue *issue, int kernel, Stream stream, Diag *diag);

/* algorithms.c. Unless it `may_try`, new sizes take the heuristic's word, and a new alignment asks it nothing. */
MUST_USE Status cuda_choose_algorithm(Cuda *cuda, const Issue *issue, int kernel, bool may_try, Diag *diag);
void cuda_forget_algorithms(Cuda *cuda);

/* optional.c. Unless it `may_try`, a problem that has had no trial goes to the generated kernel. */
MUST_USE Status cuda_create_optionals(Cuda *cuda, uint32_t disabled, Diag *diag);
void cuda_destroy_optionals(Cuda *cuda);
MUST_USE Status cuda_choose_optional(Cuda *cuda, const Issue *issue, int kernel, bool may_try, Diag *diag);
MUST_USE Status cuda_issue_optional(Cuda *cuda, const Issue *issue, int kernel, Stream stream, Diag *diag);

#endif
