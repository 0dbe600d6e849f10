/* What the command line's paths name, and the checks that no output replaces another, an input or a model. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/cli.h"
#include "cli/train_folder.h"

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

/* A folder is read again, as late as the end of a training run, and by then a link may lead to another. Any other path
 * stays as it was given, for messages. */
static int resolve_folder(const char **path, const char *use, Words *resolved) {
    char *real = NULL;
    int status = EXIT_DONE;
    if (f8_is_hub_id(*path)) {
        status = python_ask((const char *[]){"fetch", *path, "--as", use, NULL}, &real);
    } else if (*path && is_folder(*path)) {
        f8_error error;
        status = f8_folder_resolve(*path, &real, &error) == F8_OK ? EXIT_DONE : report(&error);
    }
    if (real)
        *path = resolved->items[resolved->count++] = real;
    return status;
}

int resolve_folders(Arguments *arguments) {
    bool has_own_family = arguments->family || arguments_setting(arguments, "family", NULL);
    int status = resolve_folder(&arguments->model, has_own_family ? "weights" : "model", &arguments->resolved);
    for (size_t i = 0; status == EXIT_DONE && i < arguments->weights.count; i++)
        status = resolve_folder(&arguments->weights.items[i], "weights", &arguments->resolved);
    if (status == EXIT_DONE && arguments->adapter)
        status = resolve_folder(&arguments->adapter, "adapter", &arguments->resolved);
    return status;
}

static bool is_same_path(const char *a, const char *b) {
    struct stat left, right;
    return !stat(a, &left) && !stat(b, &right) && left.st_dev == right.st_dev && left.st_ino == right.st_ino;
}

static bool is_file(const char *path) {
    struct stat info;
    return path && !stat(path, &info) && S_ISREG(info.st_mode);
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
    return !strcmp(a, b) || (is_file(a) && is_same_path(a, b)) ||
           (!strcmp(a_name, b_name) && is_same_path(a_folder, b_folder));
}

int check_outputs_differ(const char *command, const Arguments *arguments) {
    if (is_same_output(arguments->trace, arguments->output) || is_same_output(arguments->trace, arguments->state_out))
        return usage_error(command, "--trace needs a file of its own, but %s is another output", arguments->trace);
    if (is_same_output(arguments->html, arguments->output))
        return usage_error(command, "--html needs a file of its own, but %s is another output", arguments->html);
    return EXIT_DONE; /* the library keeps --output and --state-out apart, since it writes them together */
}

static bool holds_model(const char *folder) {
    char path[PATH_MAX + sizeof "/config.json"], *config = NULL;
    snprintf(path, sizeof path, "%s/config.json", folder);
    bool has_type = is_file(path) && f8_json_read(path, &config, NULL) == F8_OK && strstr(config, "\"model_type\"");
    f8_text_destroy(config);
    return has_type;
}

static f8_status guard_neighbours(Model *model, const char *path) {
    char folder[PATH_MAX];
    split_path(path, folder);
    return holds_run(folder) || holds_model(folder) ? f8_file_guard_add(folder, &model->error) : F8_OK;
}

/* Tells an earlier output of the same kind by the names of its tensors. Such a file holds nothing that a step reads,
 * other than FP8 state. */
typedef bool NameTest(const Model *model, const char *name);

static bool is_result(const Model *model, const char *name) {
    return model_has_tensor(model, F8_RESULT, name) || model_has_tensor(model, F8_INPUT_GRAD, name) ||
           model_has_tensor(model, F8_PARAM_GRAD, name);
}

static bool is_state(const Model *model, const char *name) {
    (void)model;
    return strstr(name, ".amax_history") || !strcmp(name, "fp8.format");
}

static bool holds_only(const Model *model, const char *path, NameTest *test) {
    f8_tensors *old = NULL;
    bool passes = f8_tensors_create(&old, NULL) == F8_OK && f8_tensors_load(old, path, NULL) == F8_OK;
    for (size_t i = 0; passes && i < f8_tensors_count(old); i++)
        passes = test(model, f8_tensors_name(old, i));
    f8_tensors_destroy(old);
    return passes;
}

typedef struct Output {
    const char *path;
    NameTest *is_of_its_kind; /* NULL unless it holds tensors */
    bool is_input;
} Output;

static f8_status check_output(Model *model, Output output) {
    if (!output.path)
        return F8_OK;
    if (f8_file_guard_check(output.path, &model->error) == F8_OK)
        return output.is_of_its_kind ? F8_OK : f8_text_check_output(output.path, &model->error);
    if (output.is_of_its_kind && holds_only(model, output.path, output.is_of_its_kind)) {
        f8_file_guard_remove(output.path);
        return F8_OK;
    }
    if (output.is_input)
        return model->error.status = F8_ERROR_OPTION;
    return model_fail(model, F8_ERROR_OPTION,
                      "writing %s would destroy a file of a model or a training run; move it, or choose another name",
                      output.path);
}

/* The files of a model or a run are kept even from a command that was not given them. */
f8_status model_check_outputs(Model *model, const Arguments *arguments) {
    Output outputs[] = {{arguments->trace},
                        {arguments->html},
                        {arguments->output, arguments->is_audit ? NULL : is_result},
                        {arguments->state_out, is_state}};
    const Output *end = outputs + sizeof outputs / sizeof *outputs;
    for (Output *output = outputs; output < end; output++) {
        char real[PATH_MAX];
        if (!is_file(output->path) || !realpath(output->path, real))
            continue;
        output->is_input = f8_file_guard_check(real, NULL) != F8_OK;
        TRY(guard_neighbours(model, output->path));
        TRY(guard_neighbours(model, real));
    }
    for (const Output *output = outputs; output < end; output++)
        TRY(check_output(model, *output));
    return F8_OK;
}
