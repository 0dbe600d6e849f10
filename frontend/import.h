/* The spec for a Hugging Face model folder: a bundled one, with its consts set from config.json. */
#ifndef FUSE8_FRONTEND_IMPORT_H
#define FUSE8_FRONTEND_IMPORT_H

#include "base/quantization.h"

/* The caller frees `text`. A setting that changes the arithmetic and has no const is refused by name. */
MUST_USE Status import_folder(const char *folder, char **text, Promised *promised, Diag *diag);

#endif
