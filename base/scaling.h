/* How a scale follows from an amax, and which elements share it. These define the bits that every kernel must match.
 * Plan files store these values: only append. */
#ifndef FUSE8_BASE_SCALING_H
#define FUSE8_BASE_SCALING_H

#include "base/common.h"

enum { MX_BLOCK = 32, LARGE_BLOCK = 128 };

typedef enum ScaleRule {
    SCALE_EXACT,        /* target / amax; 1 if amax is zero or not finite */
    SCALE_POWER_OF_TWO, /* that, rounded down */
    SCALE_MX_UP,        /* the largest power of two that takes amax to the target or below */
    SCALE_MX_FLOOR,     /* the one that gives amax the target's exponent, which can clip it by an eighth */
} ScaleRule;

/* The elements of a GEMM operand that share a scale: `depth` along the summed axis, of each of `lines` across it. Zero
 * stands for all of them. */
typedef struct Block {
    int32_t lines, depth;
} Block;

/* How the decode scales of an operand's blocks lie in memory. `step` counts blocks along the summed axis. */
typedef enum ScaleLayout {
    SCALES_BY_LINE,  /* [step][line]: a block of several lines repeats its scale */
    SCALES_BY_TILE,  /* [line / 128][step], with the steps rounded up to 4 */
    SCALES_SWIZZLED, /* cuBLASLt's tiles of 128 lines by 4 steps of MX_BLOCK: a deeper block repeats its scale */
    SCALES_BY_ROW,   /* [line][step], so that the scales of some rows lie together and can be gathered */
} ScaleLayout;

/* How a matrix is divided into blocks, each with a scale. Has no padding. */
typedef struct Blocking {
    Block block;    /* its depth is 0 where there are no blocks */
    int32_t down;   /* whether the summed axis runs down the columns, and not along the rows */
    int32_t layout; /* ScaleLayout */
} Blocking;

static inline int blocking_rows(Blocking blocking) {
    return blocking.down ? blocking.block.depth : blocking.block.lines;
}

static inline int blocking_columns(Blocking blocking) {
    return blocking.down ? blocking.block.lines : blocking.block.depth;
}

extern const char *const scale_rule_names[];
extern const char *const scale_layout_names[];

/* What multiplies the values before their cast. Its reciprocal decodes them. An MX scale is NaN where E8M0's is. */
float encode_scale(ScaleRule rule, float amax, float target);

#endif
