/* Tile programs: how the CPU runs a fused region with no compiler at run time.
 *
 * A program is a straight line of vector primitives over FP32 registers. A register holds a few rows, so that the whole
 * line runs in cache before the next rows are touched. An i32 travels through a register as its bits.
 *
 * Plan files store these structs as they are. Any change needs a new PLAN_BODY_VERSION. */
#ifndef FUSE8_RUNTIME_TILE_H
#define FUSE8_RUNTIME_TILE_H

#include "base/polynomial.h"

enum {
    /* A column sum adds each run of this many rows in order, then the runs in order. So its bits depend on neither
     * threads nor tiles. */
    SUM_RUN_ROWS = 16,
    TRANSPOSE_ROWS = 64,    /* rows transposed together: a cache line of FP8 */
    EPILOGUE_COLUMNS = 256, /* the widest tile that a GEMM hands to its epilogue */
    REGISTER_ALIGN = 16,    /* rows of a register are padded to the widest vector, so primitives need no tails */
    TILE_OPERANDS = 3,
};

/* a, b and c are the operands. */
typedef enum TileOp {
    /* Element by element. An operand of one row or one column is broadcast. */
    TILE_COPY,
    TILE_ADD,
    TILE_SUB,
    TILE_MUL,
    TILE_DIV,
    TILE_NEG,
    TILE_LESS, /* 1 if a < b, else 0 */
    TILE_LESS_EQUAL,
    TILE_SELECT, /* b if a is not 0, else c */
    TILE_EXP,
    TILE_LOG,
    TILE_SQRT,
    TILE_TANH,
    TILE_SIGMOID,
    TILE_NORMAL_CDF,
    TILE_ROUND_BF16,
    TILE_ROUND_F16,
    TILE_TO_FLOAT,
    TILE_TO_INT,
    TILE_LAST_MAP = TILE_TO_INT,

    TILE_CONSTANT,      /* `value` */
    TILE_SIZE,          /* `count` */
    TILE_POSITIONS,     /* the row's index modulo `count`, as an i32 */
    TILE_LOAD,          /* from column `start` of `buffer`, whose rows are `pitch` long */
    TILE_LOAD_REPEATED, /* the same, with each run of `inner` rows `count` times over */
    TILE_GATHER,        /* row a of `buffer`, which has `count` rows */
    TILE_PRODUCT,       /* the GEMM's raw sums */

    TILE_ROW_SUM, /* of a, or of a * b */
    TILE_ROW_MAX,
    TILE_ROW_AMAX,
    TILE_SLICE, /* from column `start` */
    TILE_CONCAT,
    TILE_ROPE_TABLE, /* for positions a and the base `value` */
    TILE_ROTATE,     /* a by the table b, in the direction `value`, which is 1 or -1 */
    TILE_PICK,       /* column b of a; 0 for the ignored label */
    TILE_ONE_HOT,

    /* These write `buffer`, and have no result. For FP8, what is written is a * b. */
    TILE_STORE,
    TILE_FIRST_SINK = TILE_STORE,
    TILE_STORE_GRADIENT, /* adds to the buffer when the step accumulates */
    TILE_TRANSPOSE,      /* each group of `count` rows. Reads the stored copy in `helper`, or stages one at `staging` */
    TILE_COLUMN_SUM,     /* `helper` holds a row for each run */
    TILE_COLUMN_AMAX,
    TILE_AMAX,
} TileOp;

typedef struct TileRegister {
    int64_t offset; /* in floats, within the thread's scratch */
    int64_t stride; /* between rows: 1 if the width is EXTENT_ONE, and 0 if all rows are the same */
    Extent width;
    int32_t unused;
} TileRegister;

typedef struct TileInstr {
    double value;
    int64_t staging; /* in floats, within the thread's scratch */
    int32_t op;
    int32_t result, operands[TILE_OPERANDS]; /* registers, or NONE */
    int32_t buffer, helper;                  /* buffers, or NONE */
    Extent pitch, start, count, inner;
    int32_t line; /* of the spec, for an instruction that can meet bad data */
} TileInstr;

typedef struct TileProgram {
    int64_t scratch_floats;
    int32_t first, count; /* instructions */
    int32_t shared_count; /* the first ones, whose result is the same for all rows */
    int32_t tile_rows;
    Extent rows;
    Extent window; /* in an epilogue, the GEMM's columns, of which a run sees only some; otherwise NONE */
} TileProgram;

#endif
