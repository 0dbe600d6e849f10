#include "cli/dataset.h"

#include <inttypes.h>
#include <stdio.h>

#include "cli/random.h"

static f8_status open_windows(Model *model, RowFormat format, Dataset *data) {
    data->window = format.limits.tokens;
    data->rows = (data->file.count - 1) / data->window;
    if (data->rows)
        return F8_OK;
    return model_fail(model, F8_ERROR_DATA,
                      "the token file %s has %" PRId64 " tokens, and one sequence takes %" PRId64
                      "; -D can lower the model's length",
                      data->file.path, data->file.count, data->window + 1);
}

/* Gives how many there are. */
static int64_t find_longer_examples(const TokenFile *file, int64_t limit, Example *first) {
    int64_t count = 0;
    for (int64_t index = 0; file->examples.longest > limit && index < file->examples.count; index++) {
        Example example = example_at(file, index);
        if (example.length > limit && !count++)
            *first = example;
        token_file_pass(file, index);
    }
    return count;
}

static f8_status refuse_long_examples(Model *model, const TokenFile *file, RowFormat format) {
    bool lacks_positions = format.positions && file->examples.longest > format.positions;
    int64_t limit = lacks_positions ? format.positions : format.limits.tokens;
    Example first = {0};
    int64_t count = find_longer_examples(file, limit, &first);
    if (!count)
        return F8_OK;
    char others[64] = "", remedy[96] = "";
    if (count > 1)
        snprintf(others, sizeof others, "; %" PRId64 " examples are too long", count);
    if (!lacks_positions)
        snprintf(remedy, sizeof remedy, ", or raise the model's length, as with -D seq=%" PRId64,
                 file->examples.longest);
    return model_fail(model, F8_ERROR_DATA,
                      "%s:%" PRIu32 ": the example needs a sequence of %" PRId64 " tokens, and the model %s %" PRId64
                      "%s. Examples are never cut, so shorten or remove %s%s",
                      example_source(file, first), first.line, first.length,
                      lacks_positions ? "has learned positions for" : "takes", limit, others, count > 1 ? "them" : "it",
                      remedy);
}

static f8_status open_examples(Model *model, RowFormat format, Dataset *data) {
    if (!format.has_labels)
        return model_fail(model, F8_ERROR_UNSUPPORTED,
                          "%s holds examples, which need a model that takes its labels as an input", data->file.path);
    TRY(refuse_long_examples(model, &data->file, format));
    TRY(packing_open(model, &data->file, format.limits, &data->packing));
    data->rows = data->packing.rows;
    return F8_OK;
}

f8_status dataset_open(Model *model, const char *path, const char *raw_type, RowFormat format, Dataset *data) {
    TRY(token_file_open(model, path, raw_type, format.vocabulary, &data->file));
    return dataset_has_examples(data) ? open_examples(model, format, data) : open_windows(model, format, data);
}

void dataset_close(Dataset *data) {
    packing_close(&data->packing);
    token_file_close(&data->file);
}

bool dataset_has_examples(const Dataset *data) {
    return data->file.examples.count;
}

void dataset_release_pages(const Dataset *data) {
    packing_release_pages(&data->packing);
    token_file_release_pages(&data->file);
}

void dataset_introduce(const Dataset *data, RowFormat format) {
    const TokenFile *file = &data->file;
    if (!dataset_has_examples(data))
        return;
    int64_t tokens = file->count - file->examples.count;
    fprintf(stderr, "%" PRId64 " examples have %" PRId64 " tokens, of which %" PRId64 " count in the loss. ",
            file->examples.count, tokens, file->examples.learned);
    if (format.limits.examples == 1)
        fprintf(stderr, "Each gets a sequence to itself, since the model takes no offsets for more\n");
    else
        fprintf(stderr, "They fill %.0f%% of %" PRId64 " sequences of %" PRId64 "\n",
                100 * (double)tokens / (double)data->rows / (double)format.limits.tokens, data->rows,
                format.limits.tokens);
}

void dataset_warn_of_length(const Model *model, const Dataset *data) {
    int64_t limit = model->info.context_limit;
    Example first = {0};
    if (!dataset_has_examples(data))
        model_warn_of_long_sequences(model);
    else if (limit && !model->place.rank && find_longer_examples(&data->file, limit, &first))
        fprintf(stderr,
                "fuse8: warning: %s:%" PRIu32 " is the first example to pass the model's limit of %" PRId64
                " tokens (max_position_embeddings)\n",
                example_source(&data->file, first), first.line, limit);
}

/* A Feistel network permutes a range of an even number of bits. Walking on until it lands below `count` makes that a
 * permutation of fewer, with no table. */
static int64_t shuffled(int64_t index, int64_t count, uint64_t key) {
    enum { ROUNDS = 4 };
    int half = 1;
    while ((count - 1) >> 2 * half)
        half++;
    uint64_t mask = ((uint64_t)1 << half) - 1, place = (uint64_t)index;
    do {
        for (uint64_t round = 0; round < ROUNDS; round++)
            place = (place & mask) << half | ((place >> half ^ mix(mix(key + round) + (place & mask))) & mask);
    } while (place >= (uint64_t)count);
    return (int64_t)place;
}

int64_t dataset_row(const Dataset *data, int64_t place, const uint64_t *seed) {
    int64_t row = place % data->rows, pass = place / data->rows;
    return seed ? shuffled(row, data->rows, mix(mix(*seed) + (uint64_t)pass + 1)) : row;
}

int64_t row_example_count(const Dataset *data, int64_t row) {
    return dataset_has_examples(data) ? data->packing.starts[row + 1] - data->packing.starts[row] : 1;
}

Example row_example(const Dataset *data, int64_t row, int64_t index) {
    if (!dataset_has_examples(data))
        return (Example){row * data->window, data->window};
    return example_at(&data->file, data->packing.order[data->packing.starts[row] + index]);
}
