/* What the tests of the command share. */
#ifndef FUSE8_TESTS_CLI_FAILURE_H
#define FUSE8_TESTS_CLI_FAILURE_H

#include "tests/support/support.h"

/* The shell command ends with that status, or for NONE with any but 0, and its messages hold the words. */
static inline void expect_failure(const char *command, int status, const char *words) {
    Outcome outcome = shell(command);
    cr_expect(status == NONE ? outcome.status != 0 : outcome.status == status, "%s gave status %d: %s", command,
              outcome.status, outcome.err);
    EXPECT_HAS(outcome.err, words);
}

#endif
