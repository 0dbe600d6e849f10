/* What the reference loops see. */
#ifndef FUSE8_IR_REFERENCE_OPS_H
#define FUSE8_IR_REFERENCE_OPS_H

#include <math.h>

#include "ir/reference/values.h"

typedef struct Matrix {
    double *data; /* NULL for an operand that is left out */
    int64_t rows, columns;
} Matrix;

typedef struct Eval {
    const Reference *reference;
    const Node *node;
    const Attrs *attrs;
    Matrix out, in[MAX_OPERANDS]; /* `out` starts as zeros */
    double **further;             /* results from 1 on: set by the op that has them, and read by `result` */
    const char *fault;            /* set when the data are out of range */
    int rank;                     /* the place of `reference` among those of the run */
} Eval;

/* Broadcasts a single row or column. */
static inline double *at(Matrix m, int64_t row, int64_t column) {
    return &m.data[(m.rows == 1 ? 0 : row) * m.columns + (m.columns == 1 ? 0 : column)];
}

/* The same numbers as the rows that a norm works on: with `inner`, one for each head. */
static inline Matrix normed_rows(const Eval *e, Matrix m) {
    int64_t size = reference_size(e->reference, e->attrs->inner);
    return size ? (Matrix){m.data, m.rows * m.columns / size, size} : m;
}

#define FOR_ROWS(m, r) for (int64_t r = 0; (r) < (m).rows; (r)++)
#define FOR_COLUMNS(m, c) for (int64_t c = 0; (c) < (m).columns; (c)++)
#define FOR_ELEMENTS(m, r, c) \
    FOR_ROWS(m, r)            \
        FOR_COLUMNS(m, c)

Matrix reference_value(const Reference *reference, Ref ref);
Matrix reference_matrix(const Eval *e, int64_t rows, int64_t columns);

/* The rows of one group, among `rows` that the node divides. A node with no groups has one. */
typedef struct Rows {
    int64_t first, end;
} Rows;

Rows reference_group(const Eval *e, int64_t rows, int64_t group);

const char *reference_check_offsets(Matrix offsets, int64_t rows); /* of packed sequences; the fault, or NULL */

/* A NaN is the largest magnitude. */
static inline double raised_amax(double amax, double x) {
    return isnan(x) || fabs(x) > amax ? fabs(x) : amax;
}

#define FOR_GROUPS(e, g) for (int64_t g = 0; (g) < max64((e)->attrs->groups, 1); (g)++)

#define OP(id, spelling, class, required, most, whole, shape, reference, ...) void ref_##reference(Eval *e);
#include "ir/ops.def"

/* A matmul's loop, with a function of each decoded row and column in place of their dot product. */
typedef double ElementOfProduct(const Eval *e, const double *a, const double *b, int64_t count, double bias);
void reference_products(Eval *e, ElementOfProduct *element);

#endif
