/* The checkpoint of a training run, and its trained model. Every rank reads, and only rank 0 writes. */
#ifndef FUSE8_CLI_TRAIN_FILES_H
#define FUSE8_CLI_TRAIN_FILES_H

#include "cli/train_folder.h"
#include "cli/train_record.h"

/* Before an export, an earlier model gets another name, so that a model beside a checkpoint of the last step is always
 * that checkpoint's. Params that may have diverged leave the earlier checkpoint under another name. */
typedef enum SaveKind { SAVE_ONLY, SAVE_IN_DOUBT, SAVE_BEFORE_EXPORT, SAVE_AS_BEST } SaveKind;

/* All are collective. The first puts the checkpoint into the instance; if there is none, `saved` stays. */
f8_status run_folder_resume(Model *model, const RunFolder *folder, RunRecord *saved);
f8_status run_folder_save(Model *model, RunFolder *folder, const RunRecord *record, SaveKind kind);
f8_status run_folder_export(Model *model, const Arguments *arguments, RunFolder *folder, bool is_of_best);

/* Reads a checkpoint's record, or also puts the rest into the instance. */
typedef enum ReadKind { READ_RECORD, READ_ALL } ReadKind;
f8_status checkpoint_read(Model *model, const char *path, ReadKind kind, RunRecord *record);

/* Says of the model's error that it is why the run cannot resume. */
f8_status fail_to_resume(Model *model, const char *checkpoint);

/* generate follows the config of --weights, while the export copies the model's. */
void warn_of_other_settings(const Model *model, const Arguments *arguments);

#endif
