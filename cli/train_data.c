#include "cli/train_data.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cli/token_file.h"
#include "cli/train_folder.h"

/* Every bundled family has batches of two sequences of the first. An example past the second is more likely a mistake
 * than worth its memory. */
enum { DEFAULT_LENGTH = 512, LONGEST_BY_DEFAULT = 4096, LENGTH_MULTIPLE = 64 };

/* Token files have a zero byte early on, in their header or in a small id. */
static bool is_text_file(const char *path) {
    struct stat info;
    FILE *file = !stat(path, &info) && S_ISREG(info.st_mode) ? fopen(path, "rbe") : NULL;
    if (!file)
        return false;
    char start[1 << 16];
    size_t size = fread(start, 1, sizeof start, file);
    fclose(file);
    return size && !memchr(start, 0, size);
}

/* Each rank asks, and the package lets the first of them do the work. */
static int prepare_file(const Arguments *arguments, DataPaths *paths, char **made) {
    const char *tokenizer = find_tokenizer(arguments);
    bool can_tokenize = arguments->tokenizer || (tokenizer && has_tokenizer(tokenizer));
    paths->tokens = paths->given;
    if (!paths->given || arguments->training.token_type || !can_tokenize || !is_text_file(paths->given))
        return EXIT_DONE;
    Model reporter = {0};
    char folder[PATH_MAX];
    if (run_folder_for_data(&reporter, arguments, folder) != F8_OK)
        return report(&reporter.error);
    int status = python_ask(
        (const char *[]){"prepare", "--", tokenizer, paths->given, folder, arguments->text_format, NULL}, made);
    paths->tokens = *made;
    return status;
}

static bool is_defined(const Arguments *arguments, const char *start) {
    for (size_t i = 0; i < arguments->compile.setting_count; i++) {
        f8_setting setting = arguments->compile.settings[i];
        if (!strcmp(setting.name, "define") && !strncmp(setting.value, start, strlen(start)))
            return true;
    }
    return false;
}

/* Longer rows come one at a time, so that a step grows no more than it must. */
static int fit_folder(Arguments *arguments, PreparedData *prepared, int64_t longest) {
    enum { MOST_ADDED = 3 };
    size_t count = arguments->compile.setting_count;
    f8_setting *settings = prepared->settings = calloc(count + MOST_ADDED, sizeof *settings);
    if (!settings)
        return report(&(f8_error){F8_ERROR_MEMORY, "out of memory"});
    memcpy(settings, arguments->compile.settings, count * sizeof *settings);
    settings[count++] = (f8_setting){"packed", "1"};
    if (longest > DEFAULT_LENGTH && !is_defined(arguments, "seq=")) {
        int64_t length = (longest + LENGTH_MULTIPLE - 1) / LENGTH_MULTIPLE * LENGTH_MULTIPLE;
        snprintf(prepared->length, sizeof prepared->length, "seq=%" PRId64,
                 length < LONGEST_BY_DEFAULT ? length : LONGEST_BY_DEFAULT);
        settings[count++] = (f8_setting){"define", prepared->length};
        if (!is_defined(arguments, "batch="))
            settings[count++] = (f8_setting){"define", "batch=1"};
    }
    arguments->compile.settings = settings;
    arguments->compile.setting_count = count;
    return EXIT_DONE;
}

int prepare_data(Arguments *arguments, PreparedData *prepared) {
    Training *o = &arguments->training;
    int status = prepare_file(arguments, &o->data, &prepared->data);
    if (status == EXIT_DONE)
        status = prepare_file(arguments, &o->validation, &prepared->validation);
    if (status != EXIT_DONE)
        return status;
    bool has_text = prepared->data || prepared->validation;
    int64_t data = token_file_longest_example(o->data.tokens);
    int64_t validation = o->validation.tokens ? token_file_longest_example(o->validation.tokens) : 0;
    bool has_examples = data || validation;
    warn_of_unused(arguments->tokenizer && !has_text && !has_examples, "--tokenizer", "the data are read as tokens");
    warn_of_unused(arguments->text_format && !has_text, "--text-format", "the data are read as tokens");
    if (!has_examples || !is_folder(arguments->model))
        return EXIT_DONE;
    return fit_folder(arguments, prepared, data > validation ? data : validation);
}

void prepared_data_destroy(PreparedData *prepared) {
    free(prepared->data);
    free(prepared->validation);
    free(prepared->settings);
}
