/* The way to the commands of the Python package. */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): for program_invocation_name
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/cli.h"

#define NEEDS_PACKAGE "this needs fuse8's Python package; in fuse8's source folder, run: pip install '.[serve]'"

/* With -m, any fuse8 in the working directory would be imported in place of the package. */
static const char start_package[] = "import sys\n"
                                    "sys.path[:] = filter(None, sys.path)\n"
                                    "try:\n"
                                    "    from fuse8._commands import main\n"
                                    "except ImportError as e:\n"
                                    "    sys.exit(\"fuse8: error: " NEEDS_PACKAGE " (%s: %s)\" % (sys.executable, e))\n"
                                    "main()";

/* A wheel puts this script beside the command, and whatever installs it writes its own interpreter into the script. */
static bool has_script_beside(const char *command, char path[PATH_MAX]) {
    static const char name[] = "/fuse8-python";
    if (!strchr(command, '/') || !realpath(command, path) || strlen(path) + sizeof name > PATH_MAX)
        return false;
    memcpy(strrchr(path, '/'), name, sizeof name);
    return !access(path, X_OK);
}

/* auditwheel moves the command away, and leaves in its place a launcher whose path is then the first argument. */
static bool find_script(char path[PATH_MAX]) {
    return has_script_beside("/proc/self/exe", path) || has_script_beside(program_invocation_name, path);
}

int python_exec(const char *const *words) {
    size_t count = 0;
    while (words[count])
        count++;
    const char **line = calloc(count + 4, sizeof *line), **end = line;
    if (!line)
        return report(&(f8_error){F8_ERROR_MEMORY, "out of memory"});
    const char *named = getenv("FUSE8_PYTHON");
    bool is_named = named && *named;
    char script[PATH_MAX];
    if (!is_named && find_script(script)) {
        *end++ = script;
    } else {
        *end++ = is_named ? named : "python3";
        *end++ = "-c";
        *end++ = start_package;
    }
    memcpy(end, words, count * sizeof *words);
    execvp(*line, (char *const *)line);
    fprintf(stderr, "fuse8: error: %s (cannot run %s: %s)\n",
            is_named ? "FUSE8_PYTHON must name a Python interpreter" : NEEDS_PACKAGE, *line, strerror(errno));
    free(line);
    return EXIT_FAILED;
}

static int fail_to_ask(const char *reason) {
    fprintf(stderr, "fuse8: error: cannot get an answer from Python: %s\n", reason);
    return EXIT_FAILED;
}

static void answer_into(const int ends[2], const char *const *words) {
    prctl(PR_SET_PDEATHSIG, SIGTERM); /* so that a download ends with the command */
    dup2(ends[1], STDOUT_FILENO);
    close(ends[0]);
    close(ends[1]);
    _exit(python_exec(words));
}

/* Closes the descriptor. Gives NULL unless there is a whole line. */
static char *read_line(int descriptor) {
    FILE *file = fdopen(descriptor, "r");
    if (!file) {
        close(descriptor);
        return NULL;
    }
    char *line = NULL;
    ssize_t length = getline(&line, &(size_t){0}, file);
    fclose(file);
    if (length > 0 && line[length - 1] == '\n') {
        line[length - 1] = '\0';
        return line;
    }
    free(line);
    return NULL;
}

int python_ask(const char *const *words, char **answer) {
    *answer = NULL;
    int ends[2], outcome = 0;
    if (pipe(ends))
        return fail_to_ask(strerror(errno));
    pid_t child = fork();
    if (!child)
        answer_into(ends, words);
    int status = child < 0 ? fail_to_ask(strerror(errno)) : EXIT_DONE;
    close(ends[1]);
    char *line = read_line(ends[0]);
    if (child > 0)
        waitpid(child, &outcome, 0);
    if (status == EXIT_DONE)
        status = WIFSIGNALED(outcome) ? fail_to_ask(strsignal(WTERMSIG(outcome))) : WEXITSTATUS(outcome);
    if (status == EXIT_DONE && !line)
        status = fail_to_ask("it printed none");
    if (status == EXIT_DONE)
        *answer = line;
    else
        free(line);
    return status;
}
