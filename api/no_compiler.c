/* Takes the place of compile.c in the library that only runs plans. */
#include "api/boundary.h"

PlanRebuilder *const plan_rebuilder = NULL;
