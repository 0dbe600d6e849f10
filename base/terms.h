/* The vocabulary that the compiler and the runtime share. Plan files store these values: only append. */
#ifndef FUSE8_BASE_TERMS_H
#define FUSE8_BASE_TERMS_H

#include "base/common.h"

enum {
    MAX_RANK = 8,
    PANEL_WIDTH = 32, /* a packed weight lies in panels of so many columns, whatever the instruction set */
    IGNORED_LABEL = -100,
    PAD_MULTIPLE = 16, /* what a library's FP8 GEMM asks of its sizes, unless it takes block scales */
    NO_ROW = -1,       /* in place of a row or an expert that lies on another rank, or on none */
    MAX_GROUPS = 4096,
    MOST_MERGED = 3, /* linears in one GEMM: q, k and v */
    FEW_ROWS = 8,    /* up to which a GPU's GEMM is a generated kernel, with its prologue inside */
};

/* No tensor is larger, so byte counts and their sums stay far inside int64_t. */
#define MAX_ELEMENTS ((int64_t)1 << 42)

/* The entry points of a plan, in the order in which they run. */
typedef enum Stage {
    STAGE_PREPARE, /* depends on weights alone: runs when they change */
    STAGE_FORWARD,
    STAGE_BACKWARD,
    STAGE_UPDATE,   /* writes state, once every reader has run */
    STAGE_OPTIMIZE, /* writes params, once the gradients of all micro-batches are there */
    STAGE_COUNT
} Stage;

typedef enum TensorRole {
    ROLE_INPUT,
    ROLE_PARAM,
    ROLE_RESULT,
    ROLE_RESULT_GRAD,
    ROLE_INPUT_GRAD,
    ROLE_PARAM_GRAD,
    ROLE_STATE,       /* of FP8 scaling */
    ROLE_LAYER_STATE, /* declared by the spec */
    ROLE_OPTIMIZER_STATE,
    ROLE_SETTING, /* numbers that the runtime sets for a call, or keeps for itself */
    ROLE_HEALTH,  /* the counters of a cast */

    ROLE_COUNT
} TensorRole;

/* Whether the instance keeps such a tensor itself, with no buffer of the caller's. */
static inline bool role_is_instances(TensorRole role) {
    return role == ROLE_STATE || role == ROLE_OPTIMIZER_STATE || role == ROLE_SETTING || role == ROLE_HEALTH;
}

#define CACHE_SCALES_ENDING ".scales" /* after the name of an FP8 cache */

enum { MAX_CACHED_TOKENS = 1 << 30 }; /* so that kernels can count positions in 32 bits */

/* What a tensor holds when the caller supplies nothing. */
typedef enum Fill { FILL_NONE, FILL_CONSTANT, FILL_NORMAL, FILL_UNIFORM, FILL_COUNT } Fill;

typedef enum GemmRole { GEMM_FPROP, GEMM_DGRAD, GEMM_WGRAD, GEMM_ROLE_COUNT } GemmRole;

/* How a GEMM operand of `outer` rows or columns, summed over k, lies in memory. */
typedef enum Layout {
    LAYOUT_K_INNER, /* [outer, k] */
    LAYOUT_K_OUTER, /* [k, outer] */
    LAYOUT_PANELS,  /* [outer / PANEL_WIDTH, packed_depth * PANEL_WIDTH], in a form that the CPU's kernel chooses */
    LAYOUT_COUNT
} Layout;

static inline int64_t padded_size(int64_t size, int multiple) {
    return round_up(max64(size, 1), multiple);
}

/* The rows of a matrix can be divided into groups, one for each expert, and each group into runs of `unit` rows. This
 * numbers a group's first run so that no two groups share a number, from nothing but the row that it starts at. With
 * `group` the count of groups and `start` that of rows, it bounds the numbers. */
static inline int64_t first_run(int64_t group, int64_t start, int64_t unit) {
    return start / unit + group;
}

/* Where a group starts in a copy that is transposed or packed: there each is padded, to start on a panel. */
static inline int64_t padded_start(int64_t group, int64_t start) {
    return first_run(group, start, PANEL_WIDTH) * PANEL_WIDTH;
}

/* Which sizes of a GEMM run padded. */
enum { PADDED_M = 1, PADDED_N = 2, PADDED_K = 4 };

/* Spellings, indexed by value and ended by NULL. */
extern const char *const stage_names[];
extern const char *const role_names[];
extern const char *const fill_names[];
extern const char *const gemm_role_names[];
extern const char *const layout_names[];

/* The axes of attention's scores. */
typedef enum ScoreAxis { SCORE_BATCH, SCORE_HEADS, SCORE_QUERIES, SCORE_KEYS, SCORE_RANK } ScoreAxis;
enum { ALL_SCORE_AXES = (1 << SCORE_RANK) - 1 };

#endif
