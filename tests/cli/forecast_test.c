/* What train says of memory before it starts. */
#include "tests/cli/failure.h"

#define TRAIN                                                                                                     \
    "fuse8 train " SOURCE_DIR "/examples/tiny-lm.f8 --init --target cpu --threads 1 --data text --token-type u8 " \
    "--steps 1 -o run "

static void write_data(void) {
    succeed("cp " SOURCE_DIR "/docs/language.md text");
}

TestSuite(forecast, .init = write_data, .fini = remove_scratch);

/* The first figure, in GiB, on the line that has those words. */
static double figure_at(const char *text, const char *words) {
    const char *at = strstr(text, words);
    cr_assert(at, "'%s' is not in: %s", words, text);
    while (at > text && at[-1] != '\n')
        at--;
    char *unit;
    double figure = strtod(at + strcspn(at, "0123456789"), &unit);
    return strncmp(unit, " MiB", 4) ? figure : figure / 1024;
}

Test(forecast, a_run_says_what_it_needs) {
    const char *err = succeed(TRAIN "-D hidden=32 -D batch=2 -D seq=16").err;
    EXPECT_HAS(err, "that are available: ");
    EXPECT_HAS(err, "the program");
}

/* No machine has this much, so nothing can have been allocated. */
#define HUGE TRAIN "-D hidden=65536 -D depth=4 -D seq=8192 "

Test(forecast, a_run_that_cannot_fit_names_options_with_the_figures_that_they_give) {
    Outcome outcome = shell(HUGE "-D batch=16 --micro-batches 2");
    cr_expect_eq(outcome.status, 1);
    cr_expect_neq(shell("test -e run").status, 0);
    double whole = figure_at(outcome.err, "Memory: ");
    double smaller = figure_at(outcome.err, "with -D batch=1 --micro-batches 32\n");
    double both = figure_at(outcome.err, "with -D batch=1 --micro-batches 32 --recompute 'layers.*'");
    cr_expect(both < smaller && smaller < whole);

    outcome = shell(HUGE "-D batch=1");
    cr_expect_float_eq(figure_at(outcome.err, "Memory: "), smaller, 0.5);
    outcome = shell(text_of(HUGE "-D batch=16 --memory %.0fGiB", smaller + 1));
    EXPECT_HAS(outcome.err, "fits with -D batch=1 --micro-batches 16\n");
}
