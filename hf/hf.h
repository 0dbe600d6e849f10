/* hf/ is all that fuse8 knows of Hugging Face model folders: what their config.json means, how their weights are named
 * and quantized, and how to write a copy. A family is data, in families/. load/ is the part that needs no compiler.
 *
 *   mapping, config, settings, import   from a config.json to a spec
 *   compile, stored                     from a spec and a checkpoint to a plan
 *   folder_match                        whether a plan is the model that a config describes
 *   adapter                             finds LoRA adapters among the weights, merges them, and writes them for peft
 *   hub_id                              whether a name is a path or an id on the hub
 *   quantize, export                    the calls below, which write a folder */
#ifndef FUSE8_HF_HF_H
#define FUSE8_HF_HF_H

#include "base/options.h"
#include "runtime/tensors/tensors.h"

extern const char *const stored_recipe_names[];

typedef struct QuantizeOptions {
    int recipe; /* among those names, or NONE */
    MxRounding mx_rounding;
    bool weights_only, quantize_head;
    int64_t shard_bytes;   /* 0 for the default */
    const char *precision; /* the path of a precision file, or NULL */
    const char *family;    /* the path of the user's own mapping, or NULL */
} QuantizeOptions;

/* Writes a copy of the folder in which the weights that its spec runs in FP8 are stored so. */
MUST_USE Status quantize_folder(const char *folder, const char *output, QuantizeOptions options, Diag *diag);

/* Writes a copy of the folder with these weights in place of its own. `plan` may be NULL, and counts only if it
 * was compiled for a family of the user's own. */
MUST_USE Status export_folder(const struct Plan *plan, const char *folder, const Tensors *weights, const char *output,
                              Diag *diag);

/* See f8_is_hub_id. */
bool is_hub_id(const char *text);

#endif
