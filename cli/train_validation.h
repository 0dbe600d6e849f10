/* The validation loss of a training run, and the checkpoint that has had the lowest. */
#ifndef FUSE8_CLI_TRAIN_VALIDATION_H
#define FUSE8_CLI_TRAIN_VALIDATION_H

#include "cli/train_files.h"

typedef struct Validation {
    Dataset data; /* has no rows if the run does not validate */
    int64_t batches;
    char description[LONGEST_SETTING]; /* losses can be compared only if this is the same */
    /* Only rank 0 knows these, which are of the file of the best checkpoint. The step is 0 while there is none. */
    int64_t best_step;
    double best_loss;
} Validation;

/* Close its data even if this fails. */
f8_status validation_open(Model *model, const Training *options, const Batches *batches, Validation *validation);

/* These two take the same batches on every replica. The first takes the one that is bound. */
f8_status evaluate_batch(Model *model, const Batches *batches, double *loss);
f8_status validate(Model *model, const Batches *batches, const Validation *validation, LogEntry *entry);

/* Goes on from the best checkpoint that the folder has. One of an earlier run, or of other data, gets another name. */
f8_status best_open(Model *model, const RunFolder *folder, const RunRecord *run, Validation *validation);

/* Both are collective. The second puts the best checkpoint into the instance, if there is one. */
f8_status best_offer(Model *model, RunFolder *folder, const RunRecord *run, LogEntry entry, Validation *validation);
f8_status best_restore(Model *model, const RunFolder *folder, const Validation *validation);

#endif
