/* LoRA adapters among a model's weights, where the compiler is needed. load/adapter.h reads peft's. */
#ifndef FUSE8_HF_ADAPTER_H
#define FUSE8_HF_ADAPTER_H

#include "passes/lora_sites.h"
#include "passes/passes.h"
#include "runtime/tensors/tensors.h"

/* Tells the passes of the adapter that the weights hold, unless the options ask for one. */
MUST_USE Status adapter_find_given(const Graph *g, const Tensors *weights, PassContext *cx);

/* That of one site. */
typedef struct SiteAdapter {
    const LoraSite *site;
    const float *a, *b;
    int64_t groups, inputs, outputs, rank; /* `groups` is at least 1 */
    float scale;
} SiteAdapter;

typedef struct Adapted {
    const Graph *g; /* whose arena lasts as long as all of this */
    VEC(SiteAdapter) adapters;
    Map by_weight;
} Adapted;

/* Calls `use` with each adapter of the weights, all of which must be of the plan's model. */
typedef Status AdaptedUse(const Adapted *adapted, void *context);
MUST_USE Status with_adapted(const struct Plan *plan, const Tensors *weights, AdaptedUse *use, void *context,
                             Diag *diag);

/* adapter_merge.c. The second adds its adapter, if it has one, to the values of a weight that the first has passed. */
MUST_USE Status adapter_check_merge(const Adapted *adapted, const Tensors *weights);
MUST_USE Status adapter_merge(const Adapted *adapted, const char *name, DType dtype, char *values);

/* adapter_export.c: as f8_plan_export_adapter describes it. */
MUST_USE Status adapter_export(const struct Plan *plan, const char *folder, const Tensors *weights, const char *output,
                               Diag *diag);

#endif
