/* The public calls on weights, instances and their steps. */
#ifndef FUSE8_API_INSTANCE_H
#define FUSE8_API_INSTANCE_H

#include "runtime/instance.h"

/* instance_step, with the flags that the public `function` was given. */
MUST_USE Status step_with_flags(const char *function, Instance *instance, uint32_t flags, const Settings *settings,
                                Diag *diag);

#endif
