/* The folder of a training run: whose it is, its lock and its log. Only rank 0 writes. */
#ifndef FUSE8_CLI_TRAIN_FOLDER_H
#define FUSE8_CLI_TRAIN_FOLDER_H

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

#include "cli/cli.h"

typedef struct RunFolder {
    char path[PATH_MAX], checkpoint[PATH_MAX], best[PATH_MAX], log_path[PATH_MAX], model[PATH_MAX], adapter[PATH_MAX];
    bool model_is_folder;
    struct stat source; /* the folder that the model is to be a copy of */
    DIR *listing;       /* these two hold the lock */
    FILE *log;
} RunFolder;

typedef struct LogEntry {
    int64_t step;
    double rate, loss_scale, tokens_per_s;
    bool is_validated;
    double validation_loss;
    const f8_progress *progress; /* NULL before the first step */
} LogEntry;

/* Makes the folder if need be, locks it, and refuses it unless the run may write there. Changes no file in it. Close it
 * even if this fails. */
f8_status run_folder_open(Model *model, const Arguments *arguments, RunFolder *folder);
void run_folder_close(RunFolder *folder);

/* Names the folder within the run's that takes token files, unless the run's is someone else's. It makes neither. */
f8_status run_folder_for_data(Model *model, const Arguments *arguments, char path[PATH_MAX]);

/* Before a write: if the folder that was locked has been moved, its paths become those that it has now. */
f8_status run_folder_follow(Model *model, RunFolder *folder);

/* Keeps the log up to that step. At step 0, that of an earlier run is kept under another name. */
f8_status run_folder_start_log(Model *model, RunFolder *folder, int64_t step);
f8_status run_folder_log(Model *model, const RunFolder *folder, LogEntry entry);

/* Gives the model and the adapter of an earlier end of the run other names, if there are any. */
f8_status run_folder_keep_model(Model *model, const RunFolder *folder);

bool holds_run(const char *folder);
bool is_present(const char *path);                       /* as a link is, whatever it leads to */
f8_status fail_to_write(Model *model, const char *path); /* with the reason in errno */

/* The first path of the form STEM-1ENDING, STEM-2ENDING and so on that the folder lacks. */
void run_folder_new_name(const RunFolder *folder, const char *stem, const char *ending, char name[PATH_MAX]);

#endif
