/* The vocabulary that the compiler and the runtime share. Plan files store these values: only append. */
#ifndef FUSE8_BASE_TERMS_H
#define FUSE8_BASE_TERMS_H

#include "base/common.h"

enum {
    MAX_RANK = 8,
    PANEL_WIDTH = 32, /* a packed weight is [ceil(out / 32), in, 32], whatever the instruction set */
    IGNORED_LABEL = -100,
    PAD_MULTIPLE = 16, /* a padded size is a positive multiple of this, at or above its bucket */
};

/* No tensor is larger, so byte counts and their sums stay far inside int64_t. */
#define MAX_ELEMENTS ((int64_t)1 << 42)

/* The entry points of a plan, in the order in which they run. */
typedef enum Stage {
    STAGE_PREPARE, /* depends on weights alone: runs when they change */
    STAGE_FORWARD,
    STAGE_BACKWARD,
    STAGE_UPDATE, /* writes state, once every reader has run */
    STAGE_COUNT
} Stage;

typedef enum TensorRole {
    ROLE_INPUT,
    ROLE_PARAM,
    ROLE_RESULT,
    ROLE_RESULT_GRAD,
    ROLE_INPUT_GRAD,
    ROLE_PARAM_GRAD,
    ROLE_STATE,
    ROLE_COUNT
} TensorRole;

/* What a tensor holds when the caller supplies nothing. */
typedef enum Fill { FILL_NONE, FILL_CONSTANT, FILL_NORMAL, FILL_COUNT } Fill;

typedef enum GemmRole { GEMM_FPROP, GEMM_DGRAD, GEMM_WGRAD, GEMM_ROLE_COUNT } GemmRole;

/* How a GEMM operand of `outer` rows or columns, summed over k, lies in memory. */
typedef enum Layout {
    LAYOUT_K_INNER, /* [outer, k] */
    LAYOUT_K_OUTER, /* [k, outer] */
    LAYOUT_PANELS,  /* [outer / PANEL_WIDTH, k, PANEL_WIDTH] */
    LAYOUT_COUNT
} Layout;

static inline int64_t padded_size(int64_t size) {
    return round_up(max64(size, 1), PAD_MULTIPLE);
}

/* Which sizes of a GEMM run padded. */
enum { PADDED_M = 1, PADDED_N = 2, PADDED_K = 4 };

/* Spellings, indexed by value and ended by NULL. */
extern const char *const stage_names[];
extern const char *const role_names[];
extern const char *const fill_names[];
extern const char *const gemm_role_names[];
extern const char *const layout_names[];

#endif
