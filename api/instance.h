#ifndef FUSE8_API_INSTANCE_H
#define FUSE8_API_INSTANCE_H

#include "runtime/instance.h"

/* instance_step, with the flags of the public header. */
MUST_USE Status step_with_flags(Instance *instance, uint32_t flags, const Settings *settings, Diag *diag);

#endif
