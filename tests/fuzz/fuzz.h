/* What the fuzzers do with one input. A finding aborts. scripts/fuzz drives these with libFuzzer, and the tests replay
 * the inputs in regressions/. */
#ifndef FUSE8_TESTS_FUZZ_FUZZ_H
#define FUSE8_TESTS_FUZZ_FUZZ_H

#include "api/fuse8.h"
#include "base/file.h"

/* `folder` is for the files that a reader needs. Returns whether the reader accepted the input. */
typedef bool Fuzzer(Span input, const char *folder);

Fuzzer fuzz_spec, fuzz_ir, fuzz_plan, fuzz_safetensors, fuzz_config, fuzz_family, fuzz_adapter, fuzz_tokens,
    fuzz_engine;
Fuzzer *find_fuzzer(const char *reader); /* NULL if there is none */

/* ---- common.c */

void fuzz_require(bool holds, const char *what, const char *detail);

/* A refusal is fine if it says why, and blames the input. */
bool fuzz_accepted(Status status, const char *message);

char *fuzz_text(Span input);                                           /* to be freed */
char *fuzz_write(const char *folder, const char *name, Span contents); /* gives the path, to be freed */

/* For an input that holds several files: gives it up to its first zero byte, and leaves what follows that. */
Span fuzz_take_part(Span *input);

/* ---- spec.c */

bool fuzz_elaborate(Span spec); /* whether the front end accepts it */

/* ---- plan_mutate.c */

/* Changes one field or item of a plan file in place. False if it has changed nothing. */
bool mutate_plan(char *image, size_t size, uint64_t seed);

/* ---- exercise.c */

/* Explains the plan and, if it is small and for one CPU, takes steps at the dims' bounds and below them. Unless it
 * `may_be_damaged`, no step may call it so. */
void fuzz_exercise(const f8_plan *handle, bool may_be_damaged);

#endif
