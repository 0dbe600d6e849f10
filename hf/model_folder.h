/* The files of a Hugging Face model folder other than its weights, for the calls that write a copy. */
#ifndef FUSE8_HF_MODEL_FOLDER_H
#define FUSE8_HF_MODEL_FOLDER_H

#include "base/folder.h"
#include "base/json.h"

/* What, besides the config and the weights, decides a model's answers. Ends with NULL. */
extern const char *const needed_companions[];

MUST_USE Status model_folder_check_apart(const char *folder, const char *output, Diag *diag);

/* The config of a copy, whose weights are under the usual names. The caller owns `config`, which is NULL after a
 * failure. */
MUST_USE Status model_folder_read_config(const char *folder, Json **config, Diag *diag);
MUST_USE Status model_folder_write_json(const char *folder, const char *name, const Json *object, Diag *diag);

/* Copies the tokenizer and the like, and not the config. The old weights in another format would contradict the new. */
MUST_USE Status model_folder_copy_companions(const char *folder, const char *output, Diag *diag);
MUST_USE Status model_folder_visit_companions(const char *folder, const char *output, FileVisitor *visit, Diag *diag);

bool name_ends_with(const char *name, const char *ending);

/* Only the companions that are named chat templates. */
MUST_USE Status model_folder_visit_templates(const char *folder, const char *output, FileVisitor *visit, Diag *diag);

#endif
