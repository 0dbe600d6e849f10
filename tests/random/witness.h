/* Holds a step against the reference evaluator without widening any tolerance for 16 or 8 bits.
 *
 * One last bit of a sum can flip a later rounding, a ReLU or the choice of an expert, and from there on two right
 * answers differ by any amount. A *witness* is a plan of the same program that also writes out every value. Each op is
 * then checked alone: the reference computes it from the witness's own operands, so no difference is ever carried on.
 * The real plan must give the witness's bits. */
#ifndef FUSE8_TESTS_RANDOM_WITNESS_H
#define FUSE8_TESTS_RANDOM_WITNESS_H

#include "tests/support/support.h"

/* Adds an output for each value of a graph from define_step. */
void add_taps(Graph *g);

/* It has only the cold schedule; on a GPU also one for when `varying_rows` are few. */
f8_plan *compile_witness(const Graph *g, PassContext cx, Extent varying_rows, const char *spec, const char *options);

/* A copy of all that a step can read or write, without the taps. */
f8_tensors *snapshot_of(const Run *run);

typedef struct Testimony {
    const char *objection; /* to the first wrong value; NULL if there is none */
    bool overflowed;       /* some ops had infinite or huge operands, and could not be judged */
} Testimony;

/* Judges the step that the run has just taken, from the snapshot `before`. Where the graph has no taps, there is only a
 * tolerance of 2^-16 on the outputs, so an objection then proves nothing. */
Testimony judge_step(const Graph *g, const Run *run, const f8_tensors *before);

#endif
