/* The forecast of a training run's memory. */
#ifndef FUSE8_CLI_FORECAST_H
#define FUSE8_CLI_FORECAST_H

#include "cli/cli.h"

/* Prints what the plan will need. If that is more than there is, fails and names the options that would need less.
 * It comes after the ranks have joined, and before an instance has allocated anything. */
f8_status forecast_memory(Model *model, const Arguments *arguments);

#endif
