/* From a tensor of the weights to a param of a plan: finding, checking, converting and sharding it. */
#ifndef FUSE8_RUNTIME_INSTANCE_PARAMS_H
#define FUSE8_RUNTIME_INSTANCE_PARAMS_H

#include <pthread.h>

#include "base/precision.h"
#include "runtime/device/device.h"
#include "runtime/tensors/fp8_layout.h"
#include "runtime/tensors/frozen.h"

/* The weights as one plan reads them. Its instances share one, unless FP8 state makes each one's casts its own, they
 * train them, or other ranks take part in making them. */
typedef struct Resident {
    const Plan *plan;
    const void *prepared_for; /* see Device */
    int ordinal;              /* of its device; NONE if it is not shared */
    char **params;            /* by the plan's tensor index */
    char **converted;         /* on the device: copies of those that are not there in the plan's type, by param_place */
    char *prepared;           /* SPACE_PREPARED */

    pthread_mutex_t lock;  /* held while any of this is brought up to date */
    uint64_t version;      /* of the weights, at the last look that found all params */
    uint64_t changes;      /* of their set, at the last look */
    uint64_t folders;      /* likewise */
    uint64_t configs;      /* likewise */
    uint64_t generation;   /* rises whenever any param is looked up again */
    Checkpoint checkpoint; /* that version */
    bool is_prepared;      /* whether the prepare stages have run on that version */
    bool met_nonfinite;    /* in those */

    const void **files; /* the mappings that hold its params, but for those that a training run has copied */
    int file_count;
    FrozenRow *frozen; /* by tensor index: for checkpoints, taken as a whole param is read from its file; else zeros */

    int users;
    struct Resident *next;
} Resident;

/* That the checkpoint has a tensor which can become the param of that index. */
MUST_USE Status param_check_source(const Checkpoint *checkpoint, const Plan *plan, int index, Diag *diag);

/* Sets the resident's address of the param: the tensor's own where it can be read in place, or else that of a copy. */
MUST_USE Status param_resolve(Resident *resident, Device *device, int index, Diag *diag);

/* Of the plan's wide params, those that these weights have as codes. */
GivenCodes params_count_dequantized(const Plan *plan, const Tensors *tensors);

/* Puts a tensor of the host, whole or a shard, in the device's memory as the plan wants it. */
MUST_USE Status device_write_shard(Device *device, const PlanTensor *wanted, const Tensor *given, char *to, Diag *diag);

#endif
