/* runtime/instance/ runs steps, on either back end. An instance is a plan with its device, memory, FP8 state and the
 * caller's buffers. One thread uses it at a time.
 *
 * Where the device has memory of its own, a buffer that the caller binds in host memory is *staged*: copied to the
 * device before a call, or back after it. */
#ifndef FUSE8_RUNTIME_INSTANCE_INSTANCE_H
#define FUSE8_RUNTIME_INSTANCE_INSTANCE_H

#include "base/training.h"
#include "plan/plan_tensor.h"
#include "runtime/instance/weights.h"

/* How much of each page of the caches the present weights have written. */
typedef struct FreshSlots {
    uint64_t generation; /* of the resident, at the last step; 0 while whatever the caches hold is trusted */
    bool is_counting;
    int64_t page_count, size; /* of the largest cache; and times the kernels that place tokens */
    int32_t *counts, *next;   /* before the step under way, and after it. The first owns all three */
    int32_t *lengths;         /* by page, under refill_after: 0, or the PAGE_ mark of the sequence that wrote it */
} FreshSlots;

/* What a table holds beyond the pages that a step touches, where a model goes by the sequence's whole length. */
enum { PAGE_UNUSED = -1, PAGE_TO_COME = -2 };

typedef struct Instance Instance;

/* What one forward call leaves for its backward. */
typedef struct Tape {
    Instance *instance;
    char *saved;   /* SPACE_SAVED */
    char **inputs; /* by tensor index */
    char **staged; /* the same: copies of inputs, which the next forward on another tape must not overwrite */
    int64_t dims[MAX_DIMS];
    int variant;                        /* NONE unless a backward is due */
    uint64_t generation, state_version; /* of the resident, and of the instance */
} Tape;

typedef struct Binding {
    Tensor tensor;
    bool is_bound;
    bool is_gathered; /* a staged input that the call itself uploads, with the others */
    char *own;        /* on the device: state, or what stands in for a buffer that is not bound there */
    char *mirror;     /* a copy of that for the caller to read, where the device's memory is not the host's */
    Tensor last;      /* its type as the last accepted call had it */
} Binding;

typedef struct Occupied {
    uintptr_t start, end;
    int tensor;
} Occupied;

struct Instance {
    const Plan *plan;
    Weights *weights;
    Resident *resident;
    Device *device;
    char *workspace;
    Tape *tape;            /* for callers that bring none */
    atomic_bool is_in_use; /* by a public call */
    uint64_t state_version;
    bool met_nonfinite; /* since the last wait, beyond what the device still holds */

    Binding *bindings;     /* by tensor index */
    char **addresses;      /* the same, for the call under way */
    char **call_addresses; /* and for a functional call, which leaves those alone */
    Occupied *occupied;    /* room to check them all for overlap */
    Upload *uploads;       /* and to list those that are gathered */
    int64_t dims[MAX_DIMS];
    int64_t *extents; /* for those dims */
    FreshSlots fresh;
    uint64_t cache_version; /* counts what can change a layer's state: steps, and binding it */
    int64_t context_limit;  /* of a sequence in a paged cache; 0 for none */

    uint64_t seed, draws;                                /* of dropout */
    int dropout_key, dropout_active, settings, progress; /* tensors, or NONE */
    bool has_micro_batch; /* a training forward has run since the last update, so the alarm counts */
    bool has_gradients;   /* and a backward, which has summed them over the replicas */
    bool has_new_amaxes;  /* that the optimizer may yet take back */
    bool skips_dropout;
    bool is_prepared_for_calls; /* by a functional call, and not from the weights */
};

typedef struct Settings {
    float values[SETTING_COLUMNS];
} Settings;

typedef struct StepFlags {
    bool accumulate, defer_reduction; /* as in a Call */
    bool same_inputs;                 /* staged inputs need no new copy */
} StepFlags;

/* As f8_call describes it. */
typedef struct FunctionalCall {
    const int64_t *dims;
    char *const *tensors;
    char *tape, *workspace;
    int32_t *receipt;
    uint64_t seed;
    bool dropout, weights_changed, histories_filled;
} FunctionalCall;

/* instance.c */
MUST_USE Status instance_create(const Plan *plan, Weights *weights, const DeviceOptions *options, Instance **instance,
                                Diag *diag);
void instance_destroy(Instance *instance);
MUST_USE Status instance_allocate(Instance *instance, int index, char **block, Diag *diag); /* for a tensor, if NULL */
MUST_USE Status instance_allocate_spaces(Instance *instance, Diag *diag); /* its workspace and tape, if it has none */
MUST_USE Status tape_create(Instance *instance, Tape **tape, Diag *diag);
void tape_destroy(Tape *tape);

/* bindings.c. A NULL tensor unbinds. */
MUST_USE Status instance_bind(Instance *instance, const char *name, const Tensor *tensor, Diag *diag);
MUST_USE Status instance_get(Instance *instance, const char *name, Tensor *tensor, Diag *diag);
MUST_USE Status instance_shape(Instance *instance, const char *name, Tensor *tensor, Diag *diag);
MUST_USE Status instance_set_dims(Instance *instance, const int64_t *dims, Diag *diag);
MUST_USE Status instance_infer_dims(Instance *instance, Diag *diag); /* from the inputs */

/* Checks the sizes of one role's buffers, and sets their addresses. */
MUST_USE Status instance_resolve(Instance *instance, Tape *tape, TensorRole role, Diag *diag);
MUST_USE Status instance_check_caches(const Instance *instance, Diag *diag); /* that none is bound without its scales */
int64_t instance_bytes_now(const Instance *instance, int index);             /* of a tensor, at the dims of the call */
void instance_note_shapes(Instance *instance, TensorRole role);              /* for instance_get */

typedef enum CopyDirection { TO_DEVICE, TO_HOST } CopyDirection;
MUST_USE Status instance_copy_staged(Instance *instance, TensorRole role, CopyDirection direction, Diag *diag);
void instance_list_uploads(Instance *instance, Call *call); /* the gathered inputs, which that leaves out */

/* aliasing.c. That no buffer of one role overlaps one of another, which a call writes while it reads the first. */
MUST_USE Status instance_check_overlap(const Instance *instance, TensorRole read, TensorRole written, Diag *diag);

/* step.c. A NULL tape is the instance's own. */
MUST_USE Status instance_prepare(Instance *instance, Diag *diag);
MUST_USE Status instance_forward(Instance *instance, Tape *tape, Diag *diag);
MUST_USE Status instance_backward(Instance *instance, Tape *tape, StepFlags flags, Diag *diag);
MUST_USE Status instance_evaluate(Instance *instance, Tape *tape, Diag *diag);
/* With settings, the optimizer follows. */
MUST_USE Status instance_step(Instance *instance, StepFlags flags, const Settings *settings, Diag *diag);
MUST_USE Status instance_optimize(Instance *instance, const Settings *settings, Diag *diag);
MUST_USE Status instance_find_params(Instance *instance, Diag *diag);     /* again, if the weights have changed */
MUST_USE Status instance_refresh_weights(Instance *instance, Diag *diag); /* that, and then the prepare stages */
MUST_USE Status instance_restart_params(Instance *instance,
                                        Diag *diag); /* the trained ones, if the weights have changed */
MUST_USE Status instance_wait(Instance *instance, bool *met_nonfinite, Diag *diag);

Stage instance_last_forward_stage(const Instance *instance);
int instance_choose_variant(const Instance *instance, bool is_cold); /* at its dims */

/* functional.c */
bool takes_functional_calls(const Plan *plan);
MUST_USE Status instance_call_forward(Instance *instance, const FunctionalCall *call, Diag *diag);
MUST_USE Status instance_call_backward(Instance *instance, const FunctionalCall *call, Diag *diag);

/* training.c */
/* Of dropout, for the next forward. A step that skips them still counts, since stochastic rounding draws too. */
typedef enum Masks { MASKS_OFF, MASKS_SKIPPED, MASKS_NEW } Masks;
MUST_USE Status instance_require_optimizer(const Instance *instance, Diag *diag);
MUST_USE Status instance_set_masks(Instance *instance, Masks masks, Diag *diag);
MUST_USE Status instance_read_progress(Instance *instance, float progress[PROGRESS_COLUMNS], Diag *diag);

/* checkpoint.c */
MUST_USE Status instance_read_checkpoint(Instance *instance, Tensors *into, Diag *diag);
MUST_USE Status instance_save_checkpoint(Instance *instance, const Tensors *extras, bool only_params, const char *path,
                                         Diag *diag);
MUST_USE Status instance_write_checkpoint(Instance *instance, const Tensors *from, Diag *diag);
MUST_USE Status checkpoint_verify(const Tensors *tensors, Diag *diag); /* as for f8_checkpoint_verify */

/* gather.c. All are collective. `own` and `into` may be NULL, as for f8_instance_gather. */
MUST_USE Status instance_compare_plans(Instance *instance, Diag *diag);
MUST_USE Status instance_agree(Instance *instance, int32_t *value, Diag *diag);
MUST_USE Status instance_gather(Instance *instance, const char *name, const Tensor *own, Tensors *into, Diag *diag);

/* Gives a new block, also on failure, with the bytes of each rank of the process group in turn. */
MUST_USE Status gather_bytes(Device *device, MeshAxes over, const void *from, int64_t bytes, char **gathered,
                             Diag *diag);

/* trace.c. Both are collective. `text` may be NULL. */
MUST_USE Status instance_start_trace(Instance *instance, size_t capacity, Diag *diag);
MUST_USE Status instance_finish_trace(Instance *instance, char **text, Diag *diag);

/* state.c */
MUST_USE Status instance_read_state(const Instance *instance, Tensors *into, Diag *diag);
MUST_USE Status instance_write_state(Instance *instance, const Tensors *from, Diag *diag); /* NULL clears it */

/* ---- sequences.c */

MUST_USE Status fresh_slots_create(Instance *instance, Diag *diag);
MUST_USE Status sequences_check(Instance *instance, Diag *diag); /* before a forward */
void fresh_slots_commit(FreshSlots *fresh);                      /* after it */
void fresh_slots_trust(FreshSlots *fresh);                       /* when the caller binds a cache */

#endif
