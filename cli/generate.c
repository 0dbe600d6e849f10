/* Continues a prompt of token ids. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"

typedef struct Ids {
    int32_t *items;
    size_t count, capacity;
} Ids;

typedef struct Generation {
    Ids prompt, ends;
    f8_generation_config *config;
    f8_generation_info folder;
    f8_engine_info engine;
} Generation;

static f8_status add_id(Model *model, Ids *ids, int32_t id) {
    if (ids->count == ids->capacity) {
        size_t capacity = 2 * ids->capacity + 64;
        int32_t *larger = realloc(ids->items, capacity * sizeof *larger);
        if (!larger)
            return model_fail_memory(model);
        *ids = (Ids){larger, ids->count, capacity};
    }
    ids->items[ids->count++] = id;
    return F8_OK;
}

/* From `*text`, or if that is NULL from standard input. */
static int next_letter(const char **text) {
    if (!*text)
        return getchar();
    return **text ? (unsigned char)*(*text)++ : EOF;
}

/* Windows' tools start a file with a byte-order mark. Gives the first letter after it. */
static int first_letter(const char **text) {
    int letter = next_letter(text);
    return letter == 0xEF && next_letter(text) == 0xBB && next_letter(text) == 0xBF ? next_letter(text) : letter;
}

static bool is_lfs_pointer(int letter, const char **rest) {
    const char *start = "version https://git-lfs";
    for (; *start && letter == *start; start++)
        letter = next_letter(rest);
    return !*start;
}

static f8_status refuse_letter(Model *model, const char *what, int letter, const char **rest) {
    if (is_lfs_pointer(letter, rest))
        return model_fail(model, F8_ERROR_DATA, "%s is a Git LFS pointer, not the data; fetch it with 'git lfs pull'",
                          what);
    if (!letter || letter >= 0xFE)
        return model_fail(model, F8_ERROR_DATA, "%s is saved as UTF-16, or is no text; save it as UTF-8", what);
    char shown[16];
    snprintf(shown, sizeof shown, letter > ' ' && letter <= '~' ? "'%c'" : "the byte 0x%02X", letter);
    return model_fail(model, F8_ERROR_DATA,
                      "%s must be token ids, separated by commas or spaces, but it has %s; for a prompt of text, "
                      "add --text",
                      what, shown);
}

/* Brackets count as space, so that a printed list can be pasted. `text` is NULL for standard input. */
static f8_status read_ids(Model *model, const char *text, const char *what, Ids *ids) {
    int64_t id = -1;
    for (int letter = first_letter(&text);; letter = next_letter(&text)) {
        if (letter >= '0' && letter <= '9') {
            id = (id < 0 ? 0 : id) * 10 + letter - '0';
            if (id > INT32_MAX)
                return model_fail(model, F8_ERROR_DATA, "%s has a token id past %d", what, INT32_MAX);
            continue;
        }
        if (letter != EOF && (!letter || !strchr(", []\t\r\n", letter)))
            return refuse_letter(model, what, letter, &text);
        if (id >= 0)
            TRY(add_id(model, ids, (int32_t)id));
        if (letter == EOF)
            break;
        id = -1;
    }
    return !text && ferror(stdin) ? model_fail(model, F8_ERROR_IO, "cannot read %s: %s", what, strerror(errno)) : F8_OK;
}

/* The last weights win, and so does their config. */
static f8_status load_config(Generation *g, Model *model, const Arguments *arguments) {
    size_t count = arguments->weights.count;
    char **paths = calloc(count + 1, sizeof *paths);
    if (!paths)
        return model_fail_memory(model);
    f8_status status = F8_OK;
    for (size_t i = 0; i < count && status == F8_OK; i++)
        status =
            f8_folder_of_weights(arguments->weights.items[count - 1 - i], arguments->model, &paths[i], &model->error);
    paths[count] = (char *)arguments->model;
    if (status == F8_OK)
        status = f8_generation_config_load((const char *const *)paths, count + 1, arguments->generating.config,
                                           &g->config, &model->error);
    for (size_t i = 0; i < count; i++)
        f8_text_destroy(paths[i]);
    free(paths);
    return status;
}

static double given_or(double given, double otherwise) {
    return given < 0 ? otherwise : given;
}

/* The folder's settings, with those of the command line in their place. */
static f8_status gather_sampling(Generation *g, Model *model, const Arguments *arguments, f8_sampling *sampling) {
    const Generating *given = &arguments->generating;
    TRY(f8_generation_config_sampling(g->config, sampling, &model->error));
    sampling->temperature = given_or(given->temperature, sampling->temperature);
    sampling->top_k = (int32_t)given_or(given->top_k, sampling->top_k);
    sampling->top_p = given_or(given->top_p, sampling->top_p);
    sampling->min_p = given_or(given->min_p, sampling->min_p);
    sampling->repetition_penalty = given_or(given->repetition_penalty, sampling->repetition_penalty);
    sampling->presence_penalty = given->presence_penalty;
    sampling->frequency_penalty = given->frequency_penalty;
    sampling->seed = arguments->seed;
    if (arguments->new_tokens || (!sampling->max_new_tokens && !sampling->max_length))
        sampling->max_new_tokens = arguments->new_tokens ? arguments->new_tokens : DEFAULT_NEW_TOKENS;
    const char *cut = given->top_p > 0 ? "--top-p" : given->top_k > 0 ? "--top-k" : given->min_p > 0 ? "--min-p" : NULL;
    if (cut && !sampling->temperature)
        return model_fail(model, F8_ERROR_OPTION, "%s needs a --temperature above 0", cut);
    if (!given->end_tokens.count)
        return F8_OK;
    bool has_none = false;
    for (size_t i = 0; i < given->end_tokens.count; i++)
        if (!strcmp(given->end_tokens.items[i], "none"))
            has_none = true;
        else
            TRY(read_ids(model, given->end_tokens.items[i], "--end-token", &g->ends));
    if (has_none && g->ends.count)
        return model_fail(model, F8_ERROR_OPTION, "--end-token is both none and %d", g->ends.items[0]);
    for (size_t i = 0; i < g->ends.count; i++)
        if (g->ends.items[i] >= g->engine.vocabulary)
            return model_fail(model, F8_ERROR_OPTION, "--end-token %d is not among the model's %lld tokens",
                              g->ends.items[i], (long long)g->engine.vocabulary);
    sampling->end_tokens = g->ends.items;
    sampling->end_token_count = g->ends.count;
    return F8_OK;
}

static void warn_of_unfollowed(bool is_unfollowed, const char *keys, const char *option) {
    if (is_unfollowed)
        fprintf(stderr,
                "fuse8: warning: the folder's %s is not followed by default; give %s or --generation-config all\n",
                keys, option);
}

static void warn_of_folder(const Generation *g, const Arguments *arguments, const f8_sampling *sampling) {
    const Generating *given = &arguments->generating;
    const f8_generation_info *folder = &g->folder;
    if (!folder->was_found && arguments->weights.count && !(given->config && !strcmp(given->config, "none")))
        fprintf(stderr, "fuse8: warning: no folder's end tokens or generation settings are followed; give the "
                        "model's folder as the first --weights, or --generation-config none\n");
    warn_of_unfollowed(folder->unfollowed_temperature && given->temperature < 0, "do_sample", "--temperature");
    warn_of_unfollowed(folder->unfollowed_top_p && given->top_p < 0 && sampling->temperature, "top_p", "--top-p");
    warn_of_unfollowed(folder->unfollowed_length && !arguments->new_tokens, "max_new_tokens or max_length",
                       "--generate");
}

static void warn_of_unused_options(const Generation *g, const Model *model, const Arguments *arguments,
                                   const f8_sampling *sampling) {
    const Generating *given = &arguments->generating;
    bool takes_likeliest = !sampling->temperature || sampling->top_k == 1;
    warn_of_unused(arguments->seed && takes_likeliest && !arguments->init, "--seed", "the likeliest token is taken");
    warn_of_unused(given->temperature > 0 && sampling->top_k == 1, "--temperature", "top-k leaves one token");
    warn_of_unused(given->config && strcmp(given->config, "none") != 0 && !g->folder.was_found, "--generation-config",
                   "there is no folder with a config");
    warn_of_unused(arguments_setting(arguments, "health", NULL), "--health", "only C and Python read the counters");
    if (given->context_limit > g->engine.max_length && !model->place.rank)
        fprintf(stderr,
                "fuse8: warning: --context-limit is above the %lld tokens that the cache holds; raise -D max_length\n",
                (long long)g->engine.max_length);
}

static f8_status submit_prompt(Generation *g, Model *model, const Arguments *arguments) {
    f8_sampling sampling = F8_SAMPLING_INIT;
    TRY(gather_sampling(g, model, arguments, &sampling));
    if (!model->place.rank)
        warn_of_folder(g, arguments, &sampling);
    warn_of_unused_options(g, model, arguments, &sampling);
    uint64_t id;
    f8_request request = {sizeof request, g->prompt.items, g->prompt.count, &sampling};
    return f8_engine_submit(model->engine, &request, &id, &model->error);
}

static f8_status print_tokens(Model *model) {
    f8_output output = F8_OUTPUT_INIT;
    while (output.finish == F8_FINISH_NONE && !fflush(stdout)) {
        TRY(f8_engine_step(model->engine, &model->error));
        if (f8_engine_output(model->engine, 0, &output) && output.finish != F8_FINISH_ERROR && !model->place.rank)
            printf("%d%c", output.token, output.finish == F8_FINISH_NONE ? ' ' : '\n');
    }
    bool has_failed = output.finish == F8_FINISH_CONTEXT || output.finish == F8_FINISH_ERROR;
    return !fflush(stdout) && has_failed ? model_fail(model, F8_ERROR_DATA, "%s", output.message) : F8_OK;
}

static f8_status run_generation(Generation *g, Model *model, const Arguments *arguments) {
    if (!arguments->generating.prompt && model->info.tp > 1)
        return model_fail(model, F8_ERROR_OPTION, "several ranks cannot share standard input; give --prompt");
    TRY(load_config(g, model, arguments)); /* before the wait for standard input */
    TRY(read_ids(model, arguments->generating.prompt, "the prompt", &g->prompt));
    if (!g->prompt.count)
        return model_fail(model, F8_ERROR_DATA,
                          "the prompt is empty; give token ids with --prompt or on standard input");
    TRY(f8_generation_config_describe(g->config, &g->folder, &model->error));
    int32_t limit = arguments->generating.context_limit;
    model->context_limit = limit > 0 ? limit : g->folder.context_limit;
    TRY(model_start_engine(model, arguments, &g->engine));
    TRY(submit_prompt(g, model, arguments));
    return print_tokens(model);
}

static f8_status generate(Model *model, const Arguments *arguments) {
    Generation g = {.folder = F8_GENERATION_INFO_INIT, .engine = F8_ENGINE_INFO_INIT};
    f8_status status = run_generation(&g, model, arguments);
    f8_generation_config_destroy(g.config);
    free(g.ends.items);
    free(g.prompt.items);
    return status;
}

int command_generate(const Arguments *arguments) {
    Arguments serving = for_serving(arguments);
    return with_model(&serving, WEIGHTS_REQUIRED, generate);
}
