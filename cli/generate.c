/* Continues a prompt of token ids. */
#include <jansson.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/sequence.h"

typedef struct Ids {
    int32_t *items;
    size_t count, capacity;
} Ids;

typedef struct Generation {
    Sequence sequence;
    Ids prompt, ends;
    Sampler sampler;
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

/* Brackets count as space, so that a printed list can be pasted. `text` is NULL for standard input. */
static f8_status read_ids(Model *model, const char *text, const char *what, Ids *ids) {
    int64_t id = -1;
    for (int letter = ' '; letter != EOF;) {
        letter = next_letter(&text);
        if (letter >= '0' && letter <= '9') {
            id = (id < 0 ? 0 : id) * 10 + letter - '0';
            if (id > INT32_MAX)
                return model_fail(model, F8_ERROR_DATA, "%s has a token id past %d", what, INT32_MAX);
            continue;
        }
        if (letter != EOF && (!letter || !strchr(", []\t\r\n", letter)))
            return model_fail(model, F8_ERROR_DATA,
                              "%s must be token ids, separated by commas or spaces; fuse8 has no tokenizer", what);
        if (id >= 0)
            TRY(add_id(model, ids, (int32_t)id));
        id = -1;
    }
    return F8_OK;
}

static f8_status read_end_tokens_of(Model *model, const char *folder, const char *file, Ids *ends) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, file);
    if (access(path, F_OK))
        return F8_OK;
    char *text;
    TRY(f8_json_read(path, &text, &model->error));
    json_t *root = json_loads(text, 0, NULL), *value = json_object_get(root, "eos_token_id");
    f8_text_destroy(text);
    f8_status status = root ? F8_OK : model_fail_memory(model);
    for (size_t i = 0; status == F8_OK && i < (json_is_array(value) ? json_array_size(value) : 1); i++) {
        const json_t *id = json_is_array(value) ? json_array_get(value, i) : value;
        if (json_is_integer(id))
            status = add_id(model, ends, (int32_t)json_integer_value(id));
    }
    json_decref(root);
    return status;
}

/* Unless some are known by now. `path` may be no folder, and then has none. */
static f8_status read_end_tokens_in(Model *model, const char *path, Ids *ends) {
    if (!ends->count)
        TRY(read_end_tokens_of(model, path, "generation_config.json", ends));
    return ends->count ? F8_OK : read_end_tokens_of(model, path, "config.json", ends);
}

static f8_status read_end_tokens(Model *model, const Arguments *arguments, Ids *ends) {
    if (arguments->end_tokens)
        return strcmp(arguments->end_tokens, "none") ? read_ids(model, arguments->end_tokens, "--end-token", ends)
                                                     : F8_OK;
    for (size_t i = 0; i < arguments->weights.count; i++)
        TRY(read_end_tokens_in(model, arguments->weights.items[i], ends));
    return read_end_tokens_in(model, arguments->model, ends);
}

static bool has_id(const Ids *ids, int32_t id) {
    for (size_t i = 0; i < ids->count; i++)
        if (ids->items[i] == id)
            return true;
    return false;
}

static f8_status continue_prompt(Generation *g, int32_t most) {
    Sequence *s = &g->sequence;
    Model *model = s->model;
    TRY(sequence_feed(s, g->prompt.items, (int64_t)g->prompt.count));
    for (int32_t count = 1;; count++) {
        int32_t id = sample(&g->sampler, s->logits, s->vocabulary);
        if (model->communicator) /* their logits may differ in the last bit */
            TRY(f8_instance_agree(model->instance, &id, &model->error));
        if (id < 0)
            return model_fail(model, F8_ERROR_DATA, "the logits after %d tokens are not finite", s->length);
        bool is_last = count == most || has_id(&g->ends, id);
        if (!model->place.rank)
            printf("%d%c", id, is_last ? '\n' : ' ');
        if (fflush(stdout) || is_last)
            return F8_OK;
        TRY(sequence_feed(s, &id, 1));
    }
}

static f8_status run_generation(Generation *g, Model *model, const Arguments *arguments) {
    if (!arguments->prompt && model->info.tp > 1)
        return model_fail(model, F8_ERROR_OPTION, "several ranks cannot share standard input; give --prompt");
    TRY(read_ids(model, arguments->prompt, "the prompt", &g->prompt));
    if (!g->prompt.count)
        return model_fail(model, F8_ERROR_DATA,
                          "the prompt is empty; give token ids with --prompt or on standard input");
    TRY(read_end_tokens(model, arguments, &g->ends));
    TRY(sequence_open(&g->sequence, model, arguments));
    g->sampler.candidates = calloc((size_t)g->sequence.vocabulary, sizeof *g->sampler.candidates);
    if (!g->sampler.candidates)
        return model_fail_memory(model);
    return continue_prompt(g, arguments->new_tokens ? arguments->new_tokens : DEFAULT_NEW_TOKENS);
}

static f8_status generate(Model *model, const Arguments *arguments) {
    Generation g = {.sampler = {arguments->temperature, arguments->top_p, arguments->seed}};
    f8_status status = run_generation(&g, model, arguments);
    sequence_close(&g.sequence);
    free(g.sampler.candidates);
    free(g.ends.items);
    free(g.prompt.items);
    return status;
}

int command_generate(const Arguments *arguments) {
    if (arguments->top_p && !arguments->temperature)
        return usage_error("generate", "--top-p needs a --temperature above 0");
    Arguments serving = for_serving(arguments);
    return with_model(&serving, WEIGHTS_REQUIRED, generate);
}
