/* How far an op that computes in FP32 may be from the reference evaluator, given the very same operands. */
#ifndef FUSE8_TESTS_RANDOM_SLACK_H
#define FUSE8_TESTS_RANDOM_SLACK_H

#include "ir/reference_ops.h"

/* For each element of the result, before it is rounded to its type. */
Matrix slack_of(const Eval *e, bool on_gpu);

double largest_of(Matrix m); /* magnitude; NaN if it has one */

#endif
