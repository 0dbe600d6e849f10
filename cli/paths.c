/* What the command line's paths name, and the checks that no output takes the place of another or of an input. */
#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/cli.h"

bool is_folder(const char *path) {
    struct stat info;
    return !stat(path, &info) && S_ISDIR(info.st_mode);
}

/* Only a regular file is looked into, since a pipe can be read but once. */
bool is_plan(const char *path) {
    const char *extension = strrchr(path, '.');
    if (extension && !strcmp(extension, ".f8plan"))
        return true;
    struct stat info;
    f8_plan *plan = NULL;
    bool loads = !stat(path, &info) && S_ISREG(info.st_mode) && f8_plan_load(path, &plan, NULL) == F8_OK;
    f8_plan_destroy(plan);
    return loads;
}

bool is_same_path(const char *a, const char *b) {
    struct stat left, right;
    return !stat(a, &left) && !stat(b, &right) && left.st_dev == right.st_dev && left.st_ino == right.st_ino;
}

/* A device or a pipe may be both read and written. */
static bool is_same_file(const char *a, const char *b) {
    struct stat info;
    return a && b && !stat(a, &info) && S_ISREG(info.st_mode) && is_same_path(a, b);
}

/* Gives the last part of a path, and puts the rest in `folder`. */
static const char *split_path(const char *path, char folder[PATH_MAX]) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    snprintf(folder, PATH_MAX, "%.*s.", (int)(name - path), path);
    return name;
}

/* They need not exist yet. */
static bool is_same_output(const char *a, const char *b) {
    if (!a || !b)
        return false;
    char a_folder[PATH_MAX], b_folder[PATH_MAX];
    const char *a_name = split_path(a, a_folder), *b_name = split_path(b, b_folder);
    return !strcmp(a, b) || is_same_file(a, b) || (!strcmp(a_name, b_name) && is_same_path(a_folder, b_folder));
}

static bool is_model_file(const char *name) {
    static const char *const globs[] = {"config.json", "model.safetensors", "model.safetensors.index.json",
                                        "model-*-of-*.safetensors", NULL};
    for (const char *const *glob = globs; *glob; glob++)
        if (!fnmatch(*glob, name, 0))
            return true;
    return false;
}

/* Whether `input` is that file, or a model folder that reads it. */
static bool reads_file(const char *input, const char *file) {
    DIR *listing = opendir(input);
    if (!listing)
        return is_same_file(file, input);
    bool found = false;
    for (const struct dirent *entry = readdir(listing); entry && !found; entry = readdir(listing)) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", input, entry->d_name);
        found = is_model_file(entry->d_name) && is_same_file(file, path);
    }
    closedir(listing);
    return found;
}

static bool any_reads_file(Words inputs, const char *file) {
    for (size_t i = 0; i < inputs.count; i++)
        if (reads_file(inputs.items[i], file))
            return true;
    return false;
}

bool is_input(const Arguments *arguments, const char *file) {
    return file && (reads_file(arguments->model, file) || is_same_file(file, arguments->compile.precision) ||
                    any_reads_file(arguments->weights, file) || any_reads_file(arguments->inputs, file));
}

/* Only the FP8 state is meant to be replaced by its successor. */
static const char *overwritten_input(const Arguments *arguments) {
    const char *outputs[] = {arguments->output, arguments->trace, arguments->html};
    for (size_t i = 0; i < sizeof outputs / sizeof *outputs; i++)
        if (is_input(arguments, outputs[i]) || is_same_file(outputs[i], arguments->state_in))
            return outputs[i];
    return is_input(arguments, arguments->state_out) ? arguments->state_out : NULL;
}

/* The library itself keeps --output and --state-out apart, since it writes them together. */
int check_outputs(const char *command, const Arguments *arguments) {
    if (is_same_output(arguments->trace, arguments->output) || is_same_output(arguments->trace, arguments->state_out))
        return usage_error(command, "--trace needs a file of its own, but %s is another output", arguments->trace);
    if (is_same_output(arguments->html, arguments->output))
        return usage_error(command, "--html needs a file of its own, but %s is another output", arguments->html);
    const char *overwritten = overwritten_input(arguments);
    if (overwritten)
        return usage_error(command, "writing %s would destroy one of the command's own inputs", overwritten);
    return EXIT_DONE;
}
