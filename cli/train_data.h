/* What comes before a run's model is compiled: the Python package makes token files of its text, and a model folder is
 * fitted to its examples. */
#ifndef FUSE8_CLI_TRAIN_DATA_H
#define FUSE8_CLI_TRAIN_DATA_H

#include "cli/cli.h"

typedef struct PreparedData {
    char *data, *validation; /* the paths of the token files that were made; NULL where one was given */
    f8_setting *settings;
    char length[32];
} PreparedData;

/* Points the arguments at what it prepares, so that must outlive them. Gives an exit status. */
int prepare_data(Arguments *arguments, PreparedData *prepared);
void prepared_data_destroy(PreparedData *prepared);

#endif
