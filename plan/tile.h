/* Tile programs: how the CPU runs a fused region with no compiler at run time.
 *
 * A program is a straight line of vector primitives over FP32 registers. A register holds a few rows, so that the whole
 * line runs in cache before the next rows are touched. An i32 travels through a register as its bits. Primitives that
 * pass over rows of one width together form a fused loop, within which values stay out of their registers.
 *
 * Plan files store these structs as they are. Any change needs a new PLAN_BODY_VERSION. */
#ifndef FUSE8_PLAN_TILE_H
#define FUSE8_PLAN_TILE_H

#include "base/polynomial.h"
#include "base/scaling.h"

enum {
    /* A column sum adds each run of this many rows in order, then the runs in order. So its bits depend on neither
     * threads nor tiles. */
    SUM_RUN_ROWS = 16,
    TRANSPOSE_ROWS = 128,   /* rows transposed together: two cache lines of FP8 */
    EPILOGUE_COLUMNS = 256, /* the widest tile that a GEMM hands to its epilogue */
    REGISTER_ALIGN = 16,    /* rows of a register are padded to the widest vector, so primitives need no tails */
    TILE_OPERANDS = 3,
    LONGEST_LOOP = 32, /* instructions */
};

typedef enum TileOp {
#define PRIMITIVE(id, ...) TILE_##id,
#include "plan/primitives.def"
} TileOp;

enum {
    TILE_OP_COUNT = 0
#define PRIMITIVE(...) +1 /* NOLINT(bugprone-macro-parentheses) */
#include "plan/primitives.def"
};

typedef enum FoldKind { FOLD_NONE, FOLD_SUM, FOLD_MAX, FOLD_AMAX, FOLD_COUNT } FoldKind;

typedef enum PrimitiveTrait {
    IS_MAP = 1 << 0,        /* so its result can take an operand's register */
    IS_SINK = 1 << 1,       /* it writes a buffer, and has no value */
    LOADS_ROWS = 1 << 2,    /* it reads one row of memory for each of its own */
    COPIES_MEMORY = 1 << 3, /* its values are a buffer's, so are already rounded to that type */
    FOLDS_ROW = 1 << 4,     /* to one number, which on a GPU takes a warp */
    FOLDS_COLUMNS = 1 << 5, /* to one row, by way of partial results in `helper` */
    SPANS_ROWS = 1 << 6,    /* it is cheap only if a task or a band has many rows */
    BRANCHES = 1 << 7,      /* on a GPU, and no load moves past a branch */
    ONE_LANE = 1 << 8,      /* on a GPU each element is a long loop, which does better with a lane to itself */
    IN_LOOPS = 1 << 9,      /* on the CPU it can be part of a fused loop. This follows from its row */
} PrimitiveTrait;

typedef struct PrimitiveInfo {
    int operands, buffers;
    FoldKind fold;
    unsigned traits;
} PrimitiveInfo;

extern const PrimitiveInfo primitive_info[TILE_OP_COUNT];

/* Whether it has any of these. */
static inline bool primitive_has(TileOp op, unsigned traits) {
    return primitive_info[op].traits & traits;
}

static inline bool reduces_columns(TileOp op) {
    return primitive_has(op, FOLDS_COLUMNS);
}

/* Has no padding. */
typedef struct BlockCast {
    Blocking blocking;
    int32_t rule;   /* ScaleRule */
    int32_t scales; /* a buffer */
    int32_t source; /* the type of what is cast */
    int32_t transposed;
} BlockCast;

/* Whether it needs more than the row at hand. */
static inline bool cast_waits(const BlockCast *cast) {
    return cast->transposed || blocking_rows(cast->blocking) > 1;
}

/* How rows are divided. A reduction over rows has a result for each group, and no block spans two. */
typedef struct Grouping {
    int32_t count;   /* 0 if they are not */
    int32_t offsets; /* a buffer with the first row of each group, and then their end, past which rows are spare; NONE
                        if the groups are even */
} Grouping;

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
    int32_t first_size, size_count; /* a further list of sizes, among the plan's arguments */
    int32_t line;                   /* of the spec, for an instruction that can meet bad data */
    int32_t by_group; /* a load takes the row with the number of the group; a transposed copy has each group padded */
    int16_t loop_length; /* of the fused loop that it starts; otherwise 0 */
    int16_t is_kept;     /* in a loop: something outside it reads the result */
    BlockCast cast;
} TileInstr;

/* What the sizes of the two loads are. */
enum { AXIS_LENGTH, AXIS_STRIDE, SIZES_OF_AXIS, MOST_STRIDED_AXES = 8 };
enum { PLACED_PERIOD, PLACED_FIRST, PLACED_ROWS, PLACED_SIZES };

/* The register whose rows an instruction of a loop passes over. */
static inline int32_t loop_register(const TileInstr *instr) {
    return primitive_has(instr->op, IS_SINK | FOLDS_ROW) ? instr->operands[0] : instr->result;
}

typedef struct TileProgram {
    int64_t scratch_floats;
    int32_t first, count; /* instructions */
    int32_t shared_count; /* the first ones, whose result is the same for all rows */
    int32_t tile_rows;
    int32_t block_rows; /* of its tallest cast by blocks, or 1 */
    int32_t unused;
    Grouping groups;
    Extent rows;
    Extent window; /* in an epilogue, the GEMM's columns, of which a run sees only some; otherwise NONE */
} TileProgram;

/* A cast by blocks takes this many columns at a time. Its scratch has their rows in FP32 and as codes, then three rows
 * for amaxes and scales, and one in which the global scale and the key wait. */
enum { CAST_COLUMNS = 256 };

static inline int64_t cast_scratch_floats(int64_t block_rows) {
    int64_t rows = max64(block_rows, TRANSPOSE_ROWS);
    return (rows + rows / 4 + 4) * CAST_COLUMNS;
}

#endif
