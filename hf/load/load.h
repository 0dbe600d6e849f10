/* hf/load/ is the part of hf/ that needs no compiler, and so is in the runtime-only library too: it reads a folder's
 * weights, how they are quantized, and its settings of generation. */
#ifndef FUSE8_HF_LOAD_LOAD_H
#define FUSE8_HF_LOAD_LOAD_H

#include "runtime/tensors/tensors.h"

/* `path` is a safetensors file, the .json index of a sharded checkpoint, or a model folder, whose tensors get the names
 * of its model's params. A bad file adds nothing to the set. */
MUST_USE Status load_weights(Tensors *tensors, const char *path, Diag *diag);

/* As f8_tensors_load_weights, f8_tensors_overlay and f8_folder_of_weights. The last is NULL when out of memory. */
MUST_USE Status load_given_weights(Tensors *tensors, const char *path, Diag *diag);
MUST_USE Status overlay_weights(Tensors *tensors, Tensors *given, Diag *diag);
char *folder_of_weights(const char *path, const char *model);

typedef enum Absence { ABSENCE_NONE, ABSENCE_OF_WEIGHTS, ABSENCE_OF_SAFETENSORS } Absence;

/* load_weights for a folder. If it fails for want of weights, or because they are all in another form, `absence` says
 * so.
 */
MUST_USE Status load_folder_weights(Tensors *tensors, const char *folder, Absence *absence, Diag *diag);

/* The most tokens that a model was made to see. */
typedef struct ContextLimit {
    int64_t tokens;  /* 0 if that is not known */
    const char *key; /* NULL if the config has none, and this is the family's default */
} ContextLimit;

ContextLimit context_limit_of(const Json *config);

MUST_USE Status refuse_adapter_as_model(const char *folder, Diag *diag);

#endif
