/* The places in a front end's graph that a LoRA adapter can change. */
#ifndef FUSE8_PASSES_LORA_SITES_H
#define FUSE8_PASSES_LORA_SITES_H

#include "base/lora.h"
#include "ir/graph.h"

/* A param, or the params of a stack, as linears or as lookups read it. */
typedef struct LoraSite {
    const char *stem;
    LoraKind kind;
    Indices params;  /* in the order of the stack */
    Indices readers; /* matmuls or embeddings. None for a matrix that only other ops read */
    Extent inputs, outputs;
    int32_t groups;
    bool is_transposed; /* each matrix is stored as [inputs, outputs] */
    bool is_kept_wide;  /* by the spec, as heads and routers are */
    bool is_shared;     /* something else reads the params too */
} LoraSite;

typedef VEC(LoraSite) LoraSites;

LoraSites lora_find_sites(const Graph *g, Arena *arena);

#endif
