/* The inputs of a language model from the text of --text, which the Python package tokenizes. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"

/* Windows of the same length, one after another. With labels, each has one token more than the model sees. */
typedef struct Windows {
    int64_t count, length;
    const char *ids; /* in decimal */
} Windows;

bool has_tokenizer(const char *folder) {
    char path[PATH_MAX + sizeof "/tokenizer.json"];
    snprintf(path, sizeof path, "%s/tokenizer.json", folder);
    return !access(path, F_OK);
}

/* As for the package's commands, that of a folder of weights comes before the model's. */
const char *find_tokenizer(const Arguments *arguments) {
    if (arguments->tokenizer)
        return arguments->tokenizer;
    for (size_t i = arguments->weights.count; i; i--)
        if (has_tokenizer(arguments->weights.items[i - 1]))
            return arguments->weights.items[i - 1];
    return is_folder(arguments->model) ? arguments->model : NULL;
}

int check_text_options(const char *command, const Arguments *arguments) {
    if (!arguments->text && (arguments->tokenizer || arguments->text_format))
        return usage_error(command, "--tokenizer and --text-format are for --text");
    if (arguments->text && !find_tokenizer(arguments))
        return usage_error(command, "--text needs a tokenizer: give its folder with --tokenizer");
    return EXIT_DONE;
}

static bool find_input(const Model *model, const char *name, f8_tensor_info *info) {
    for (size_t i = 0; f8_plan_tensor(model->plan, i, info, NULL) == F8_OK; i++)
        if (info->role == F8_INPUT && !strcmp(info->name, name))
            return true;
    return false;
}

static f8_status ask_for_windows(Model *model, const Arguments *arguments, Windows most, char **answer) {
    char count[32], length[32];
    snprintf(count, sizeof count, "%lld", (long long)most.count);
    snprintf(length, sizeof length, "%lld", (long long)most.length);
    const char *words[] = {"windows", "--",   find_tokenizer(arguments), arguments->text,
                           count,     length, arguments->text_format,    NULL};
    if (python_ask(words, answer) != EXIT_DONE)
        return model_fail(model, F8_ERROR_DATA, "cannot make tokens of %s", arguments->text);
    return F8_OK;
}

static f8_status add_inputs(Model *model, Windows windows, int32_t rank, bool has_labels) {
    int64_t seen = windows.length - has_labels;
    f8_tensor ids = {NULL, F8_I32, rank, {windows.count}};
    ids.shape[rank - 1] = seen;
    f8_tensor labels = ids;
    TRY(f8_tensors_allocate(model->inputs, "input_ids", &ids, &model->error));
    if (has_labels)
        TRY(f8_tensors_allocate(model->inputs, "labels", &labels, &model->error));
    char *rest = (char *)windows.ids;
    for (int64_t row = 0; row < windows.count; row++)
        for (int64_t at = 0; at < windows.length; at++) {
            int32_t id = (int32_t)strtol(rest, &rest, 10);
            if (at < seen)
                ((int32_t *)ids.data)[row * seen + at] = id;
            if (has_labels && at)
                ((int32_t *)labels.data)[row * seen + at - 1] = id;
        }
    fprintf(stderr, "fuse8: the data are the text's first %lld x %lld tokens\n", (long long)windows.count,
            (long long)seen);
    return F8_OK;
}

static f8_status check_fills(Model *model, const f8_tensor_info *ids, Windows got, Windows most, bool has_labels) {
    bool has_rows = got.count == most.count || (got.count > 0 && got.count < most.count && ids->varies[0]);
    bool has_length = got.length == most.length ||
                      (got.length > has_labels && got.length < most.length && ids->varies[ids->rank - 1]);
    if (has_rows && has_length)
        return F8_OK;
    return model_fail(model, F8_ERROR_DATA, "the text is too short for the model's input of %lld x %lld tokens",
                      (long long)most.count, (long long)(most.length - has_labels));
}

f8_status model_read_text(Model *model, const Arguments *arguments) {
    f8_tensor_info ids = F8_TENSOR_INFO_INIT;
    if (!find_input(model, "input_ids", &ids) || ids.rank < 1 || ids.rank > 2)
        return model_fail(model, F8_ERROR_OPTION,
                          "--text needs a model whose input_ids are [batch, seq] or [seq]; give its data with --input");
    bool has_labels = model_has_tensor(model, F8_INPUT, "labels");
    for (int i = 0; i <= has_labels; i++)
        if (f8_tensors_get(model->inputs, i ? "labels" : "input_ids", &(f8_tensor){0}, NULL) == F8_OK)
            return model_fail(model, F8_ERROR_OPTION, "both --text and --input give '%s'", i ? "labels" : "input_ids");

    Windows most = {ids.rank == 2 ? ids.shape[0] : 1, ids.shape[ids.rank - 1] + has_labels}, got;
    char *answer, *rest;
    TRY(ask_for_windows(model, arguments, most, &answer));
    got.count = strtoll(answer, &rest, 10);
    got.length = strtoll(rest, &rest, 10);
    got.ids = rest;
    f8_status status = check_fills(model, &ids, got, most, has_labels);
    if (status == F8_OK)
        status = add_inputs(model, got, ids.rank, has_labels);
    free(answer);
    return status;
}
