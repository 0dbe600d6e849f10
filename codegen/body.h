/* The body of one phase of a region: its ops as a straight line of primitives, each value assigned once. It says what
 * happens to a row, and nothing of tiles, threads or registers. */
#ifndef FUSE8_CODEGEN_BODY_H
#define FUSE8_CODEGEN_BODY_H

#include "codegen/buffers.h"

/* The index of a primitive. Zero is none. */
typedef int32_t Val;

/* Has no padding, since it is hashed as bytes. */
typedef struct Primitive {
    double value;
    int32_t op; /* TileOp. plan/primitives.def says what the other fields then mean */
    Val operands[TILE_OPERANDS];
    Extent width;
    int32_t shared; /* the same for all rows */
    int32_t buffer, helper;
    Extent pitch, start, count, inner;
    int32_t line;
    int32_t padded; /* the buffer is, to this multiple, so `pitch` or `count` gives its rows' true length */
    int32_t by_group;
    int32_t sizes; /* a list, as sizes_intern_segments numbers it */
    BlockCast cast;
} Primitive;

/* Whether it writes a buffer, and has no value. */
static inline bool is_sink(const Primitive *p) {
    return primitive_has(p->op, IS_SINK);
}

static inline bool loads_rows(const Primitive *p) {
    return primitive_has(p->op, LOADS_ROWS);
}

static inline bool folds_row(const Primitive *p) {
    return primitive_has(p->op, FOLDS_ROW);
}

/* A node's value before it is rounded to its type. For FP8 that is the product of the two. */
typedef struct Unrounded {
    Val value, scale;
} Unrounded;

typedef struct Body {
    Buffers *buffers;
    const Graph *g;
    Stage stage;
    Extent rows;
    Extent window; /* in an epilogue, the GEMM's columns; otherwise NONE */
    Grouping groups;
    Extent chunk; /* the rows of one launch, or EXTENT_ZERO for all */
    Arena *arena; /* for tables, and holds only the primitives */
    VEC(Primitive) primitives;
    Indices known;     /* a hash table of those, so that what two ops both need is computed once */
    Unrounded *values; /* by node */
} Body;

/* Lowers those of `nodes` that are in `phase`, reusing the memory of the last body. False if there are none. */
bool body_build(Body *body, const Indices *nodes, Phase phase);

/* Starts an empty body. */
void body_reset(Body *body, Extent rows);

/* Gives the earlier value if there is an equal primitive. The primitives may move. */
Val body_emit(Body *body, Primitive primitive);
Val body_constant(Body *body, double value);

/* Element by element; the result is as wide and as varied as its operands. */
Val body_map(Body *body, TileOp op, Val a, Val b, Val c);

/* `rows` says whether the buffer has a row for each of the body's, or one for all. */
Val body_load(Body *body, int32_t buffer, Extent rows, Extent width);

/* The row of the buffer that belongs to the group. */
Val body_load_by_group(Body *body, int32_t buffer, Extent width);

Grouping grouping_of(const Buffers *buffers, const Node *node);

/* Operand `index` of `node`, from a register or from memory. The second gives it rounded to its type. */
Unrounded body_unrounded_operand(Body *body, const Node *node, int index);
Val body_operand(Body *body, const Node *node, int index);

/* Each gives a node's unrounded value, or nothing if it has written the node's buffer itself. See lowering.h. */
typedef Unrounded Lowering(Body *body, Ref ref, const Node *node);
extern Lowering *const lowerings[OP_COUNT];

#endif
