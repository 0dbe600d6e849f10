/* Sizes that depend on run-time dims, as integer polynomials: `seqs + 1`, `batch * seq`. */
#ifndef FUSE8_BASE_POLYNOMIAL_H
#define FUSE8_BASE_POLYNOMIAL_H

#include "base/names.h"

enum { MAX_DIMS = 16, MAX_TERMS = 8 };

typedef struct Term {
    int64_t coefficient;
    uint64_t powers; /* four bits for each dim, holding 0 to 7 */
} Term;

/* Canonical, so that equal sizes have equal bytes: terms fall by `powers`, and the unused ones are zero. */
typedef struct Polynomial {
    Term terms[MAX_TERMS];
} Polynomial;

/* An index into the table of distinct polynomials that a graph or a plan holds. Equal sizes have equal indices. */
typedef int32_t Extent;
enum { EXTENT_ZERO, EXTENT_ONE };

int term_power(const Term *term, int dim);

Polynomial poly_constant(int64_t value);
Polynomial poly_dim(int dim);
bool poly_is_constant(const Polynomial *p); /* then its value is terms[0].coefficient */
uint32_t poly_dims(const Polynomial *p);    /* a bit for each dim that occurs */

/* Each returns false if the result overflows or needs too many terms. `result` may be an operand. */
MUST_USE bool poly_add(const Polynomial *a, const Polynomial *b, int64_t b_factor, Polynomial *result);
MUST_USE bool poly_multiply(const Polynomial *a, const Polynomial *b, Polynomial *result);
MUST_USE bool poly_divide(const Polynomial *a, const Polynomial *b, Polynomial *result); /* false unless exact */
MUST_USE bool poly_evaluate(const Polynomial *p, const int64_t *dims, int64_t *value);
MUST_USE bool poly_bound(const Polynomial *p, const int64_t *bounds, int64_t *value); /* for dims in 0..bound */

/* The one dim outside `known` that occurs, if it occurs only to the first power; otherwise NONE. */
int poly_solvable_dim(const Polynomial *p, uint32_t known);

Phrase poly_format(const Polynomial *p, const char *const *dim_names);

#endif
