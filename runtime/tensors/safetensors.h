/* The safetensors file format. */
#ifndef FUSE8_RUNTIME_TENSORS_SAFETENSORS_H
#define FUSE8_RUNTIME_TENSORS_SAFETENSORS_H

#include "runtime/tensors/tensors.h"

/* `path` is a file, or the .json index of a sharded checkpoint. The data stay in the mapped files, unless they are not
 * aligned there. After a failure the set may have some of the tensors. */
MUST_USE Status safetensors_load(Tensors *tensors, const char *path, Diag *diag);

/* By the file's start: the size of the header, which is small, and then the header. */
bool is_safetensors(const char *path);

/* Writes the file beside `path`, for file_commit to put in place. */
MUST_USE Status safetensors_stage(const Tensors *tensors, const char *path, StagedFile *staged, Diag *diag);

/* Makes those tensors of a set that have no data, when their turn comes. What it gives lasts until the next call. */
typedef struct TensorSource {
    Status (*make)(void *context, const NamedTensor *item, const void **data, Diag *diag);
    void *context;
    const NamedTensor *finished_last; /* or NULL: it changes as the others are made, and is written again after them */
} TensorSource;

/* The same, with a source, and a mark in the file's metadata: a short word, which needs no escape in JSON. Either may
 * be NULL. */
MUST_USE Status safetensors_stage_from(const Tensors *tensors, const TensorSource *source, const char *mark,
                                       const char *path, StagedFile *staged, Diag *diag);
bool safetensors_has_mark(const MappedFile *file, const char *mark);

#endif
