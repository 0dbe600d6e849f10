/* What the passes and the scheduler need to know of the hardware. */
#ifndef FUSE8_IR_TARGET_H
#define FUSE8_IR_TARGET_H

#include "base/terms.h"

typedef struct Target {
    const char *name;
    Layout fp8_a, fp8_b; /* how its GEMM wants FP8 operands; wider ones may lie either way */
    bool packs_weights;  /* whether its GEMM reads LAYOUT_PANELS */
    int streams;         /* how many kernels can run side by side */
} Target;

#endif
