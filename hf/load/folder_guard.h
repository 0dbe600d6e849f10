/* The files that make up a model folder, which no output may replace even if the work at hand opens only some. */
#ifndef FUSE8_HF_LOAD_FOLDER_GUARD_H
#define FUSE8_HF_LOAD_FOLDER_GUARD_H

#include "base/diag.h"

#define CHAT_TEMPLATES "additional_chat_templates" /* a subfolder */

/* Adds all files to the thread's guards, but for empty ones and those that fuse8 derives from a model, such as plans.
 */
MUST_USE Status guard_model_folder(const char *folder, Diag *diag);

/* Both fail if the output would replace a file of a model, whether or not that was loaded. Tensors may replace any
 * tensors, as in a loop of checkpoints, while what is derived from a model, such as a plan, replaces none anywhere. */
MUST_USE Status check_output_of_tensors(const char *output, Diag *diag);
MUST_USE Status check_derived_output(const char *output, Diag *diag);

#endif
