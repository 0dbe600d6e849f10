/* The checksums of a training checkpoint. Each of the library's tensors has its own, so that a damaged one is named and
 * a caller can keep other tensors in the same set. */
#ifndef FUSE8_RUNTIME_TENSORS_CHECKSUMS_H
#define FUSE8_RUNTIME_TENSORS_CHECKSUMS_H

#include "runtime/tensors/tensors.h"

#define FORMAT_NAME "checkpoint.format"
#define CHECKSUMS_NAME "checkpoint.checksums"

enum { FORMAT_WITHOUT_CHECKSUMS = 1, CHECKPOINT_FORMAT };

bool checkpoint_has_checksums(const Tensors *tensors); /* by its format */

/* Adds or replaces the table of checksums, for those tensors of the set that `covers` accepts. */
typedef bool Covers(const void *context, const char *name);
MUST_USE Status checksums_add(Tensors *tensors, Covers *covers, const void *context, Diag *diag);
void checksums_update(Tensors *tensors, const NamedTensor *item); /* for one that had no data then */

/* That the set has the table, and that its tensors are as they were. Unless it must be whole, it may lack some. */
MUST_USE Status checksums_verify(const Tensors *tensors, bool must_be_whole, Diag *diag);

#endif
