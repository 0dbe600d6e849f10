/* The "quantization_config" of a Hugging Face config.json. The tensors themselves say how each weight is stored, so
 * reading it serves only to refuse what would be computed wrongly, and to know which scales must be there. */
#ifndef FUSE8_BASE_QUANTIZATION_H
#define FUSE8_BASE_QUANTIZATION_H

#include "base/diag.h"
#include "base/scaling.h"

struct json_t;

/* The scales that every FP8 weight is said to have. */
typedef struct Promised {
    bool scales, input_scales;
} Promised;

/* `config` is the whole of the file `path`. Sets `promised` even if it refuses the scheme. */
MUST_USE Status quantization_read(const struct json_t *config, const char *path, Promised *promised, Diag *diag);

/* For E4M3 weights and dynamic inputs in such blocks, in the form of compressed-tensors. Takes over `ignored`, the
 * names of the linears that stay wide. NULL when out of memory. */
struct json_t *quantization_describe(Block weights, Block inputs, struct json_t *ignored);

#endif
