/* The public calls on weights, instances and their steps. */
#ifndef FUSE8_API_INSTANCE_H
#define FUSE8_API_INSTANCE_H

#include "api/boundary.h"
#include "runtime/instance/instance.h"

/* The first fails while another call is inside the instance. The second hands `status` on. */
MUST_USE Status enter_instance(const f8_instance *instance, const char *function, Diag *diag);
MUST_USE Status leave_instance(const f8_instance *instance, Status status);

/* RETURN_STATUS, for a public function that must have its argument `instance` to itself. */
#define RETURN_FROM_INSTANCE(given, work) \
    RETURN_STATUS(given, enter_instance(instance, __func__, diag) == OK ? leave_instance(instance, work) : diag->status)

/* instance_step, with the flags that the public `function` was given. */
MUST_USE Status step_with_flags(const char *function, Instance *instance, uint32_t flags, const Settings *settings,
                                Diag *diag);

MUST_USE Status take_events(Instance *instance, uint32_t *events, Diag *diag); /* as f8_wait */

/* An instance's threads by default. `communicator` may be NULL. */
int threads_of_rank(const Communicator *communicator);

#endif
