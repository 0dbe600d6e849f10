/* What `fuse8 train` adds to a checkpoint: how far the run is, and the settings that it had. */
#ifndef FUSE8_CLI_TRAIN_RECORD_H
#define FUSE8_CLI_TRAIN_RECORD_H

#include "cli/batches.h"

typedef struct Position {
    int64_t step, window; /* how many of each are done */
} Position;

enum { LONGEST_SETTING = 256, MOST_COMPILE_OPTIONS = 64 };

typedef enum Setting {
    /* With a change to one of these, the position or the trained params would mean something else. */
    SETTING_DATA,
    SETTING_LENGTH,
    SETTING_SEED,
    SETTING_IGNORED_TOKEN,
    SETTING_FROZEN,
    /* A run can go on with others of these. */
    SETTING_STEPS,
    FIRST_FREE_SETTING = SETTING_STEPS,
    SETTING_SEQUENCES,
    SETTING_RATE,
    SETTING_FINAL_RATE,
    SETTING_SCHEDULE,
    SETTING_WARMUP,
    SETTING_DECAY,
    SETTING_BETA1,
    SETTING_BETA2,
    SETTING_EPSILON,
    SETTING_CLIP,
    SETTING_SPEC,
    SETTING_BASE,
    /* Only the best checkpoint has these. */
    SETTING_VALIDATION,
    SETTING_VALIDATION_LOSS,
    FIRST_COMPILE_OPTION, /* and the others follow, in the order of f8_option_describe */
    SETTING_COUNT = FIRST_COMPILE_OPTION + MOST_COMPILE_OPTIONS
} Setting;

typedef struct RunRecord {
    Position position;
    char settings[SETTING_COUNT][LONGEST_SETTING]; /* as text; empty if a checkpoint lacks one, or if it is not kept */
} RunRecord;

/* Fills in the settings of this run. */
void run_record_describe(RunRecord *record, const Model *model, const Arguments *arguments, const Batches *batches,
                         const Dataset *data, int64_t steps);
int64_t run_record_steps(const RunRecord *record); /* that the run was to take; 0 if that is not known */

/* Fails, or for the free settings warns, with the name and both values of each that differs. */
f8_status run_record_compare(Model *model, const RunRecord *saved, const RunRecord *now, const char *data_path);

/* For a checkpoint that does not fit the plan. Fails with the first option that differs among those that decide which
 * params are trained, and otherwise leaves the model's error alone. */
f8_status run_record_compare_trained(Model *model, const RunRecord *saved);

f8_status run_record_store(Model *model, const RunRecord *record, f8_tensors *checkpoint);
f8_status run_record_load(Model *model, const f8_tensors *checkpoint, RunRecord *record);

#endif
