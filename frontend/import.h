/* The spec for a Hugging Face model folder: a bundled one, with its consts set from config.json. */
#ifndef FUSE8_FRONTEND_IMPORT_H
#define FUSE8_FRONTEND_IMPORT_H

#include "base/quantization.h"

/* Tells whether the weights have a tensor, since config.json does not say how a checkpoint spells its names. */
typedef struct WeightProbe {
    Status (*has)(const void *context, const char *name, bool *found, Diag *diag); /* NULL: they have none */
    const void *context;
} WeightProbe;

/* The caller frees `text`, which imports nothing. A setting that changes the arithmetic and has no const is refused by
 * name. `entry` is a bundled spec whose entry takes the place of the family's, or NULL. */
MUST_USE Status import_folder(const char *folder, WeightProbe probe, const char *entry, char **text, Promised *promised,
                              Diag *diag);

#endif
