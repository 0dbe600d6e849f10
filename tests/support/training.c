/* Data for `fuse8 train`, and runs of it that are killed. */
#include <ctype.h>
#include <signal.h>
#include <time.h>

#include "tests/support/support.h"

const char *write_examples(const char *name, const char *text) {
    static const char source[] = "chats.jsonl";
    struct {
        char magic[8];
        uint32_t format, name_bytes;
        uint64_t examples, tokens, vocabulary;
    } header = {{'\x89', 'F', '8', 'D', '\r', '\n', '\x1A', '\n'}, 1, sizeof source};
    struct Entry {
        uint64_t end;
        uint32_t line, source;
    } *index = kept(strlen(text) * sizeof *index);
    uint32_t *tokens = kept(strlen(text) * sizeof *tokens);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at != '\n') {
            tokens[header.tokens++] = *at | (isupper(*at) ? 0 : 1U << 31);
            continue;
        }
        index[header.examples] = (struct Entry){header.tokens, (uint32_t)header.examples + 1};
        header.examples++;
    }
    const char *path = write_bytes(name, &header, sizeof header);
    FILE *file = fopen(path, "ab");
    cr_assert(file);
    fwrite(tokens, sizeof *tokens, header.tokens, file);
    fwrite(index, sizeof *index, header.examples, file);
    fwrite(source, 1, sizeof source, file);
    cr_assert_eq(fclose(file), 0);
    return path;
}

static void expect_same_as_unbroken(const char *story) {
    Outcome outcome =
        shell("for name in $(ls unbroken | grep -v log.csv); do diff -r unbroken/$name broken/$name || exit; "
              "done; cut -d, -f1-8 unbroken/log.csv > log && cut -d, -f1-8 broken/log.csv | diff log -");
    cr_assert_eq(outcome.status, 0, "%s: %s%s", story, outcome.out, outcome.err);
}

/* The time is a delay after the log has reached a step, so that it does not depend on the machine's speed. Gives
 * whether the kill came before the run's end. */
static bool run_until_killed(const char *job, long step, double delay) {
    Outcome outcome = shell(text_of(": > pids; %s & job=$!; "
                                    "while kill -0 $job && ! { test -s pids && grep -qs '^%ld,' broken/log.csv; }; "
                                    "do sleep 0.005; done 2>/dev/null; "
                                    "sleep %f; kill -0 $job && kill -KILL $(cat pids); wait $job",
                                    job, step, delay));
    cr_assert(!outcome.status || outcome.status == 128 + SIGKILL || !strstr(outcome.err, "fuse8: error") ||
                  strstr(outcome.err, "signal 9"),
              "%d: %s", outcome.status, outcome.err);
    return outcome.status;
}

void expect_resumes_after_kills(int ranks, const char *command, int kills) {
    enum { MOST_ROUNDS = 20 };
    const double longest_delay = 0.01;
    succeed_on(ranks, text_of("%s -o unbroken", command));
    long steps = strtol(succeed("tail -n 1 unbroken/log.csv").out, NULL, 10);
    write_text("resume", text_of("echo $$ >> pids; exec %s -o broken --resume\n", command));
    const char *job = ranks ? mpirun(text_of("-n %d sh resume", ranks)) : "sh resume", *story = "killed after step";
    unsigned short random[3] = {(unsigned short)time(NULL)};
    for (int round = 0; kills && round < MOST_ROUNDS; round++) {
        for (long step = 0; kills; kills--) {
            step += 1 + (long)(erand48(random) * (double)(steps - step) / kills);
            step = step < steps ? step : steps;
            story = text_of("%s %ld", story, step);
            if (!run_until_killed(job, step, erand48(random) * longest_delay))
                break;
        }
        succeed(job);
        expect_same_as_unbroken(story);
        succeed("rm -r broken");
    }
    cr_expect_eq(kills, 0, "the run keeps ending before it is killed; give it more steps");
}
