/* The suite that every back end must pass. It is built twice: for the CPU, and for whichever CUDA driver the loader
 * finds, simulated or real. */
#ifndef FUSE8_TESTS_CONFORMANCE_H
#define FUSE8_TESTS_CONFORMANCE_H

#include "tests/support/support.h"

Run *open_on_back_end(const char *spec, const char *options, const char *dims);

/* Gives the run a new plan, which is compiled for its params as they now are, and takes a step. */
void step_with_stored_params(Run *run, const char *words);

void skip_without_gpus(int count); /* the CPU and the simulator have enough for any test */

/* For a comparison of FP8 sums that does not go through expect_step_agrees. */
double with_fp8_sums(double tolerance, int64_t terms);

/* A fault in the data comes from the step on a CPU, and from the wait on a GPU. */
void expect_fault(Run *run, const char *words);

/* On the simulated device, a test that gives NVRTC much to do runs only under FUSE8_THOROUGH. */
void skip_unless_quick(bool is_quick);

#endif
