/* Weights that instances share, and what each plan derives from them. */
#ifndef FUSE8_RUNTIME_INSTANCE_WEIGHTS_H
#define FUSE8_RUNTIME_INSTANCE_WEIGHTS_H

#include <stdatomic.h>

#include "runtime/instance/params.h"

typedef struct Weights {
    const Tensors *tensors; /* borrowed */
    _Atomic uint64_t version;
    pthread_mutex_t lock; /* of the list */
    Resident *residents;
    Status (*check_origin)(const Plan *, const Tensors *, Diag *); /* for each folder that is loaded; may be NULL */
} Weights;

MUST_USE Status weights_create(const Tensors *tensors, Weights **weights, Diag *diag);
void weights_destroy(Weights *weights);
void weights_changed(Weights *weights);

/* What a refresh would refuse, other than a missing param or the set's configs, without a copy of any tensor. */
MUST_USE Status weights_check(const Plan *plan, const Tensors *tensors, Diag *diag);

/* Finds or makes the one for this plan and ordinal; with NONE, always makes one. */
MUST_USE Status resident_acquire(Weights *weights, Device *device, int ordinal, Resident **resident, Diag *diag);
void resident_release(Weights *weights, Resident *resident, Device *device);

/* Looks the params up again if the weights have changed, and otherwise those that were replaced in the set. The caller
 * holds the resident's lock. */
MUST_USE Status resident_refresh(const Weights *weights, Resident *resident, Device *device, Diag *diag);

/* After a refresh, under the same lock: that the files behind the params have not changed. */
MUST_USE Status resident_check_files(const Resident *resident, Diag *diag);

/* A transient param is there only while the prepare kernels that read it run. Fetching one drops any that are not
 * wanted. */
MUST_USE Status resident_fetch_transients(Resident *resident, Device *device, const int32_t *wanted, int count,
                                          Diag *diag);
void resident_drop_transients(Resident *resident, Device *device, const int32_t *kept, int count);

/* Gives back the pages of those of the params that were read in their files. */
void resident_evict_params(const Resident *resident, const Device *device, const int32_t *read, int count);

#endif
