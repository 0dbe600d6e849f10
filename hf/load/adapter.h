/* Reads an adapter that peft has saved, as the tensors that base/lora.h describes. */
#ifndef FUSE8_HF_LOAD_ADAPTER_H
#define FUSE8_HF_LOAD_ADAPTER_H

#include "runtime/tensors/tensors.h"

/* transformers 5 holds a layer's experts in two parameters of this module, the first of which has both the gates and
 * the ups. peft wraps the module once for each parameter that it adapts, the first innermost. For E experts its A is [E
 * * rank, in], and its B is [out, rank * E], in which neighbouring columns belong to different experts. */
#define FUSED_EXPERTS ".experts"
#define FUSED_GATE_UP "gate_up_proj"
#define FUSED_DOWN "down_proj"
#define FUSED_BLOCK "mlp" /* in which they lie, whatever a checkpoint calls it */
#define WRAPPED ".base_layer"

/* As f8_tensors_load_adapter describes it. */
MUST_USE Status load_adapter(Tensors *model, const char *folder, Diag *diag);

#endif
