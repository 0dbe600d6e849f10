/* A text of any length, printed into memory. */
#ifndef FUSE8_BASE_PRINTOUT_H
#define FUSE8_BASE_PRINTOUT_H

#include <stdio.h>

#include "base/diag.h"

/* `print` returns false if it ran out of memory. The caller frees `text`. */
MUST_USE Status printout(bool (*print)(FILE *out, const void *subject), const void *subject, char **text, Diag *diag);

#endif
