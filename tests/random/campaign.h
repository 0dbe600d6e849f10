/* What the tests of random programs share. FUSE8_SEEDS=FIRST:COUNT chooses other seeds than the usual few, and
 * scripts/campaign runs thousands. */
#ifndef FUSE8_TESTS_RANDOM_CAMPAIGN_H
#define FUSE8_TESTS_RANDOM_CAMPAIGN_H

#include "tests/conformance/conformance.h"
#include "tests/random/program.h"

/* `try_seed` asserts, and gives a remark for the line that reports its seed as passed. It gives NULL for a program that
 * the compiler has rightly refused. That is no pass: a further seed takes its place, and many such fail the test. */
void try_seeds(uint64_t usual_count, const char *(*try_seed)(uint64_t seed));

/* Makes the seed's program, which is printed if its test fails or crashes, and chooses the simulated chip. */
Program begin_program(uint64_t seed, int ranks);
void name_failed_program(void); /* a suite's .fini */

f8_plan *compile_with_layout(const Program *program, const char *more_options); /* NULL if it is rightly refused */

bool on_gpu(void);
void lower_loss_scale(const Run *run);
void bind_all(Run *run, f8_tensors *inputs);

/* Any NaN stands for any other. */
void expect_twin_bits(const f8_tensors *subject, const f8_tensors *twin, int step, const char *who);

#endif
