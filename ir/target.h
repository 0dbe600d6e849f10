/* What the passes and the scheduler need to know of the hardware. */
#ifndef FUSE8_IR_TARGET_H
#define FUSE8_IR_TARGET_H

#include "base/terms.h"

typedef struct Target {
    const char *name;
    int architecture;    /* 90 for sm_90; 0 for the CPU */
    int streams;         /* how many kernels can run side by side */
    Layout fp8_a, fp8_b; /* how its GEMM wants FP8 operands; wider ones may lie either way */
    bool has_fp8_gemm;
    bool has_row_scales; /* whether that GEMM takes a scale for each row of its operands */
    bool packs_weights;  /* whether its GEMM reads LAYOUT_PANELS */

    /* Its GEMMs come from a library, so they take no prologue or epilogue, and a launch is dear enough that
     * independent work is worth gathering into one. */
    bool has_library_gemm;
} Target;

#endif
