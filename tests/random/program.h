/* Random valid programs. The seed and the size class decide all: the spec, its options, and the dims of its steps. */
#ifndef FUSE8_TESTS_RANDOM_PROGRAM_H
#define FUSE8_TESTS_RANDOM_PROGRAM_H

#include "tests/support/support.h"

enum { PROGRAM_STEPS = 2, MOST_CACHED_TOKENS = 40 /* of a sequence, before a step's own */ };

typedef struct Program {
    const char *spec, *options;
    const char *layout; /* the further options that divide its work, among ranks or into chunks */
    int dp;
    bool is_all_f32; /* only a program with a layout is, on purpose */
    bool has_fp4;
    int64_t dims[PROGRAM_STEPS][MAX_DIMS];
} Program;

/* A brief program has about a third of the ops, for a back end on which each kernel takes long to compile. With
 * NO_LAYOUT for `ranks`, a program is not divided at all. */
enum { NO_LAYOUT };
Program random_program(uint64_t seed, bool is_brief, int ranks);

/* Params, or one step's inputs and result gradients, for a plan of any target. */
f8_tensors *random_params(const f8_plan *plan, uint64_t seed);
f8_tensors *random_inputs(const f8_plan *plan, const int64_t *dims, uint64_t seed);

/* From 0 up to, and without, `count`. */
int random_below(uint64_t *state, int count);

#endif
