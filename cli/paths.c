/* What the command line's paths name, and the checks that no output takes the place of another or of an input. */
#include <string.h>
#include <sys/stat.h>

#include "cli/cli.h"

bool is_folder(const char *path) {
    struct stat info;
    return !stat(path, &info) && S_ISDIR(info.st_mode);
}

bool is_same_path(const char *a, const char *b) {
    struct stat left, right;
    return !stat(a, &left) && !stat(b, &right) && left.st_dev == right.st_dev && left.st_ino == right.st_ino;
}

static bool is_same_file(const char *a, const char *b) {
    struct stat left, right;
    return a && b && !stat(a, &left) && !stat(b, &right) && S_ISREG(left.st_mode) && left.st_dev == right.st_dev &&
           left.st_ino == right.st_ino;
}

static bool is_same_output(const char *a, const char *b) {
    return a && b && (!strcmp(a, b) || is_same_file(a, b));
}

/* Only the FP8 state is meant to be replaced by its successor. */
static const char *overwritten_input(const Arguments *arguments) {
    const char *outputs[] = {arguments->output, arguments->state_out, arguments->trace, arguments->html};

    const Words inputs[] = {{(const char **)&arguments->model, 1},
                            {(const char **)&arguments->compile.precision, 1},
                            arguments->weights,
                            arguments->inputs};
    for (size_t o = 0; o < sizeof outputs / sizeof *outputs; o++)
        for (size_t list = 0; list < sizeof inputs / sizeof *inputs; list++)
            for (size_t i = 0; i < inputs[list].count; i++)
                if (is_same_file(outputs[o], inputs[list].items[i]))
                    return outputs[o];
    if (is_same_file(arguments->trace, arguments->state_in))
        return arguments->trace;
    return is_same_file(arguments->output, arguments->state_in) ? arguments->output : NULL;
}

int check_outputs(const char *command, const Arguments *arguments) {
    if (is_same_output(arguments->trace, arguments->output) || is_same_output(arguments->trace, arguments->state_out))
        return usage_error(command, "--trace needs a file of its own, but %s is another output", arguments->trace);
    if (overwritten_input(arguments))
        return usage_error(command, "writing %s would destroy one of the command's own inputs",
                           overwritten_input(arguments));
    return EXIT_DONE;
}
