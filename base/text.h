/* The checks that every reader of a text file makes before its own. */
#ifndef FUSE8_BASE_TEXT_H
#define FUSE8_BASE_TEXT_H

#include "base/file.h"

bool span_starts_with(Span contents, const char *start, size_t size);
#define STARTS_WITH(contents, literal) span_starts_with(contents, literal, sizeof(literal) - 1)

/* Refuses the small file that a clone without Git LFS has in place of a large one. */
MUST_USE Status refuse_lfs_pointer(const char *path, Span contents, Diag *diag);

/* Leaves out a byte-order mark. Refuses UTF-16, UTF-32 and a Git LFS pointer by name. */
MUST_USE Status text_open(const char *path, Span *contents, Diag *diag);

#endif
