/* The folder of a training run: its checkpoint, its log and the trained model. Only rank 0 writes. */
#ifndef FUSE8_CLI_TRAIN_FILES_H
#define FUSE8_CLI_TRAIN_FILES_H

#include <limits.h>
#include <stdio.h>

#include "cli/cli.h"

typedef struct Position {
    int64_t step, window; /* how many of each are done */
} Position;

typedef struct RunFolder {
    const char *path;
    char checkpoint[PATH_MAX], log_path[PATH_MAX], model[PATH_MAX];
    bool model_is_folder;
    FILE *log;
} RunFolder;

typedef struct LogEntry {
    int64_t step;
    double rate, loss_scale, tokens_per_s;
    bool is_validated;
    double validation_loss;
    const f8_progress *progress; /* NULL before the first step */
} LogEntry;

/* Resumes, if that is asked for and there is a checkpoint; otherwise `position` stays. */
f8_status run_folder_open(Model *model, const Arguments *arguments, RunFolder *folder, Position *position);
void run_folder_close(RunFolder *folder);
f8_status run_folder_log(Model *model, const RunFolder *folder, LogEntry entry);

/* Both are collective. */
f8_status run_folder_save(Model *model, const RunFolder *folder, Position position);
f8_status run_folder_export(Model *model, const Arguments *arguments, const RunFolder *folder);

#endif
