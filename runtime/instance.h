/* An instance: a plan with its memory, its FP8 state and the caller's buffers. One thread uses it at a time. */
#ifndef FUSE8_RUNTIME_INSTANCE_H
#define FUSE8_RUNTIME_INSTANCE_H

#include "runtime/cpu/cpu.h"
#include "runtime/weights.h"

typedef struct Instance Instance;

/* What one forward call leaves for its backward. */
typedef struct Tape {
    const Instance *instance;
    char *saved;   /* SPACE_SAVED */
    char **inputs; /* by tensor index */
    int64_t dims[MAX_DIMS];
    int variant; /* NONE unless a backward is due */
    uint64_t weights_version, state_version;
} Tape;

typedef struct Binding {
    Tensor tensor;
    bool is_bound;
    char *own;   /* state, or what stands in while nothing is bound */
    Tensor last; /* its type as the last accepted call had it */
} Binding;

struct Instance {
    const Plan *plan;
    Weights *weights;
    Resident *resident;
    Cpu cpu;
    char *workspace;
    Tape *tape; /* for callers that bring none */
    uint64_t state_version;
    bool met_nonfinite; /* since the last wait */

    Binding *bindings; /* by tensor index */
    char **addresses;  /* the same, for the call under way */
    int64_t dims[MAX_DIMS];
    int64_t *extents; /* for those dims */
};

/* instance.c */
MUST_USE Status instance_create(const Plan *plan, Weights *weights, int threads, const char *kernels,
                                Instance **instance, Diag *diag);
void instance_destroy(Instance *instance);
MUST_USE Status tape_create(const Instance *instance, Tape **tape, Diag *diag);
void tape_destroy(Tape *tape);

/* bindings.c. A NULL tensor unbinds. */
MUST_USE Status instance_bind(Instance *instance, const char *name, const Tensor *tensor, Diag *diag);
MUST_USE Status instance_get(const Instance *instance, const char *name, Tensor *tensor, Diag *diag);
MUST_USE Status instance_set_dims(Instance *instance, const int64_t *dims, Diag *diag);
MUST_USE Status instance_infer_dims(Instance *instance, Diag *diag);               /* from the inputs */
MUST_USE Status instance_resolve(Instance *instance, TensorRole role, Diag *diag); /* checks sizes, sets addresses */

/* Whether a buffer of one role overlaps one of another, which a call writes while it reads the first. */
MUST_USE Status instance_check_overlap(const Instance *instance, TensorRole read, TensorRole written, Diag *diag);
void instance_note_shapes(Instance *instance, TensorRole role);

/* step.c. A NULL tape is the instance's own. */
MUST_USE Status instance_prepare(Instance *instance, Diag *diag);
MUST_USE Status instance_forward(Instance *instance, Tape *tape, Diag *diag);
MUST_USE Status instance_backward(Instance *instance, Tape *tape, bool accumulate, Diag *diag);
MUST_USE Status instance_step(Instance *instance, bool accumulate, Diag *diag);

/* state.c */
MUST_USE Status instance_read_state(const Instance *instance, Tensors *into, Diag *diag);
MUST_USE Status instance_write_state(Instance *instance, const Tensors *from, Diag *diag); /* NULL clears it */
bool instance_histories_filled(const Instance *instance);

#endif
