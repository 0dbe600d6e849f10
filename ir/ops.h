/* What ops.def says of each op. */
#ifndef FUSE8_IR_OPS_H
#define FUSE8_IR_OPS_H

#include "base/terms.h"

typedef enum Op {
    OP_NONE,
#define OP(id, ...) OP_##id,
#include "ir/ops.def"
    OP_COUNT
} Op;

/* Fusion looks at an op's class, never at the op. */
typedef enum OpClass {
    CLASS_SOURCE,      /* is already there: no work */
    CLASS_VIEW,        /* its operand's bytes under another shape: no work */
    CLASS_PROJECTION,  /* written by its operand's kernel */
    CLASS_POINTWISE,   /* an element needs the same element of each operand, or a broadcast one */
    CLASS_ROW,         /* a row needs the same whole row of each operand */
    CLASS_COLUMN,      /* reduces over rows, so it is complete only after the last of them */
    CLASS_LAYOUT,      /* gives rows other places, so it is complete only after the last of them */
    CLASS_CONTRACTION, /* a GEMM */
    CLASS_ATTENTION,
    CLASS_SCATTER,
    CLASS_COLLECTIVE,
} OpClass;

/* Code that treats several ops alike asks for a trait, and never lists them. An op with none is treated with care: it
 * reads whole tensors among ranks, and nothing is assumed of its values. */
typedef enum OpTrait {
    IS_FUNCTION = 1 << 0,  /* it has a row in pointwise.def */
    IS_NORM = 1 << 1,      /* norm_grad can be its gradient */
    IS_LITERAL = 1 << 2,   /* a number that each reader makes for itself */
    IS_INTERFACE = 1 << 3, /* the caller gives it, so it stays in the plan even if nothing reads it */
    IS_DECLARED = 1 << 4,  /* a tensor that the spec declares, and that lasts from step to step */
    IS_WRITABLE = 1 << 5,  /* assign can overwrite it */
    HAS_EFFECT = 1 << 6,   /* it writes what outlasts the step, so it is never dead */
    IN_PLACE = 1 << 7,     /* its result lies in its first operand's buffer */

    /* FP8 */
    MAY_BE_CODES = 1 << 8,   /* its result can be FP8, as that of any view, layout or cast by blocks can */
    QUANTIZES = 1 << 9,      /* it casts to FP8 */
    SERVES_CAST = 1 << 10,   /* it reads a cast's input row by row, only for that cast */
    PASSES_SCALE = 1 << 11,  /* it may stand between an amax and its cast */
    SPREADS_SCALE = 1 << 12, /* it takes a scale to every row of a tensor, where the small work on scales ends */

    /* Indices and gradients */
    CHECKS_INDICES = 1 << 13,  /* bad integers can make it fail the step. codegen/index_uses.c says which are good */
    ROUTES = 1 << 14,          /* it divides rows into groups, and its readers rely on which op it is */
    SELECTS_COLUMNS = 1 << 15, /* its result is some of its operand's columns, unchanged */
    CUTS_GRADIENT = 1 << 16,   /* its result can change with the params, yet no gradient tells of that */

    /* Scheduling */
    NEVER_HOISTED = 1 << 17,  /* it depends on the step, reports to it, or is cheaper to redo than to keep */
    NEVER_CHUNKED = 1 << 18,  /* it cannot run on a window of its rows */
    READS_OWN_ROWS = 1 << 19, /* its operands lie whole in memory, but a row reads only its own row of them */

    /* Among ranks. Pointwise ops keep both tokens and columns by their class, and attention keeps columns. */
    KEEPS_TOKENS = 1 << 20,   /* it can work on a rank's shard of the rows */
    KEEPS_COLUMNS = 1 << 21,  /* it can work on a rank's shard of the columns: see align_operands in placement.c */
    REGROUPS_HEADS = 1 << 22, /* it can work on a rank's heads, and changes the columns of each */
    TAKES_SHARD = 1 << 23,    /* each rank gets another part of the result */
    IN_SHARDS = 1 << 24,      /* a collective between the ranks' shards of the tokens and all of them */
    CAN_OVERLAP = 1 << 25,    /* a collective that can go in chunks, beside a GEMM */

    /* Moves and masks */
    COPIES_ROWS = 1 << 26,   /* its rows are rows of its first operand, unchanged, from other places */
    IS_INLINED = 1 << 27,    /* it is only a way to load its operand, so each reader that can gets a copy */
    IS_COMPARISON = 1 << 28, /* it gives 1 or 0 */

    IN_SLICES = 1 << 30, /* a collective between the replicas' slices of a weight, or of its gradient, and all of it */
} OpTrait;

typedef struct OpInfo {
    OpClass class;
    int required_operands, max_operands;
    unsigned whole_operands; /* a bit for each */
    unsigned traits;
} OpInfo;

extern const OpInfo op_info[OP_COUNT];
extern const char *const op_names[]; /* ends with NULL */

/* Whether it has any of these. */
static inline bool op_has(Op op, unsigned traits) {
    return op_info[op].traits & traits;
}

/* Operand positions of the ops that have many. */
enum { MATMUL_A, MATMUL_B, MATMUL_BIAS, MATMUL_A_SCALE, MATMUL_B_SCALE, MATMUL_OFFSETS };
enum { MATMUL_MERGED = MATMUL_OFFSETS + 1, MATMUL_A_GLOBAL = MATMUL_MERGED + 2 * (MOST_MERGED - 1) };
enum { MATMUL_B_GLOBAL = MATMUL_A_GLOBAL + 1, MATMUL_OPERANDS };
enum { BLOCKS_X, BLOCKS_OFFSETS, BLOCKS_GLOBAL, BLOCKS_KEY };                     /* quantize_blocks */
enum { ROUTED_X, ROUTED_PLACES, ROUTED_SOURCES, ROUTED_WEIGHTS, ROUTED_OFFSETS }; /* dispatch and combine */
enum { SENT_X, SENT_ROUTES, SENT_EXPERTS };                                       /* send_tokens and return_tokens */
enum { SORT_SOURCES = 1, SORT_COUNTS };                                           /* results */
enum { SLOTTED_POSITIONS, SLOTTED_PAGES, SLOTTED_OFFSETS };                       /* cache_slots */
enum { STORED_STATE, STORED_SLOTS, STORED_ROWS };                                 /* store_rows */
enum { PAGED_Q, PAGED_CACHE, PAGED_SLOTS, PAGED_POSITIONS, PAGED_PAGES, PAGED_OFFSETS, PAGED_SCALES, PAGED_SINKS };
enum { DROPPED_X, DROPPED_KEYS, DROPPED_COLUMNS, DROPPED_RATE };
enum { JUDGED_PROGRESS, JUDGED_SETTINGS, JUDGED_TOTALS, JUDGED_SQUARES, JUDGED_ALARM }; /* progress */
enum { ATTEND_Q, ATTEND_K, ATTEND_V, ATTEND_OFFSETS, ATTEND_Y, ATTEND_LSE, ATTEND_DY, ATTEND_SEEDS };
enum { ATTEND_MASK = ATTEND_SEEDS + 1, ATTEND_BIAS, ATTEND_SINKS, ATTEND_OPERANDS };
enum { ATTENDED_BIAS_TERMS = 3, ATTENDED_SINK_TERMS }; /* results of attention_grad */
enum { MOST_FURTHER_RESULTS = ATTENDED_SINK_TERMS };

static inline bool goes_with_rows_of_a(int operand) {
    return operand == MATMUL_A || operand == MATMUL_A_SCALE || operand == MATMUL_A_GLOBAL;
}

/* Where a matmul has the weight of each of its linears, and the scales of that weight's blocks. */
static inline int weight_operand(int linear) {
    return linear ? MATMUL_MERGED + 2 * (linear - 1) : MATMUL_B;
}

static inline int weight_scale_operand(int linear) {
    return linear ? weight_operand(linear) + 1 : MATMUL_B_SCALE;
}

#endif
