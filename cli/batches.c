#include "cli/batches.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { IGNORED_LABEL = -100, PADDING_ID = 0 };

static f8_status refuse_model(Model *model) {
    return model_fail(model, F8_ERROR_UNSUPPORTED,
                      "train needs a model whose first result is a scalar loss, and whose inputs are ids and labels of "
                      "i32[batch, seq], perhaps with positions, token_mask and offsets, or only ids of "
                      "i32[batch, seq + 1]; examples/tiny-lm.f8 is one");
}

/* The ids and the labels can have any names. */
static InputKind kind_of(const Batches *batches, const char *name) {
    if (!strcmp(name, "positions"))
        return INPUT_POSITIONS;
    if (!strcmp(name, "token_mask"))
        return INPUT_MASK;
    if (!strcmp(name, "offsets"))
        return INPUT_OFFSETS;
    return !batches->inputs[INPUT_IDS].name && strcmp(name, "labels") != 0 ? INPUT_IDS : INPUT_LABELS;
}

static int64_t length_of(const BatchInput *input) {
    return input->tensor.shape[input->tensor.rank - 1];
}

static f8_status take_input(Model *model, const f8_tensor_info *info, Batches *batches) {
    InputKind kind = kind_of(batches, info->name);
    BatchInput *input = &batches->inputs[kind];
    f8_tensor tensor = {NULL, info->dtype, info->rank};
    memcpy(tensor.shape, info->shape, sizeof tensor.shape);
    if (info->dtype != F8_I32 || !info->rank || !f8_tensor_count(&tensor) || input->name)
        return refuse_model(model);
    TRY(f8_tensors_allocate(model->inputs, info->name, &tensor, &model->error));
    *input = (BatchInput){info->name, tensor, info->varies[info->rank - 1]};
    if (kind == INPUT_POSITIONS)
        batches->format.positions = info->index_limit;
    else if (kind != INPUT_OFFSETS && info->index_limit && info->index_limit < batches->format.vocabulary)
        batches->format.vocabulary = info->index_limit;
    return F8_OK;
}

static f8_status find_format(Model *model, Batches *batches) {
    const BatchInput *inputs = batches->inputs, *ids = &inputs[INPUT_IDS], *offsets = &inputs[INPUT_OFFSETS];
    if (!ids->name)
        return refuse_model(model);
    for (const BatchInput *input = ids + 1; input < offsets; input++)
        if (input->name &&
            (length_of(input) != length_of(ids) || f8_tensor_count(&input->tensor) != f8_tensor_count(&ids->tensor)))
            return refuse_model(model);
    batches->sequences = f8_tensor_count(&ids->tensor) / length_of(ids);
    batches->format.has_labels = inputs[INPUT_LABELS].name;
    batches->format.limits = (RowLimits){length_of(ids) - !batches->format.has_labels, 1};
    if (!batches->format.limits.tokens || (inputs[INPUT_POSITIONS].name && !batches->format.has_labels))
        return refuse_model(model);
    if (!offsets->name)
        return F8_OK;
    if (!inputs[INPUT_POSITIONS].name || offsets->tensor.rank != 1)
        return refuse_model(model);
    batches->format.limits.examples = (length_of(offsets) - 1) / batches->sequences - 1; /* one is for padding */
    if (batches->format.limits.examples > 0)
        return F8_OK;
    return model_fail(model, F8_ERROR_UNSUPPORTED,
                      "the model takes %" PRId64 " offsets, and an example and padding in each row need %" PRId64,
                      length_of(offsets), 2 * batches->sequences + 1);
}

static int compare_ids(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static bool is_ignored(const Batches *batches, int32_t id) {
    return batches->ignored_count && bsearch(&id, batches->ignored, batches->ignored_count, sizeof id, compare_ids);
}

static f8_status take_ignored(Model *model, Words tokens, Batches *batches) {
    if (tokens.count && !batches->format.has_labels)
        return model_fail(model, F8_ERROR_OPTION, "--ignore-token needs a model that takes its labels as an input");
    if (!(batches->ignored = calloc(tokens.count + 1, sizeof *batches->ignored)))
        return model_fail_memory(model);
    for (size_t i = 0; i < tokens.count; i++) {
        int32_t id = (int32_t)strtol(tokens.items[i], NULL, 10);
        if (id >= batches->format.vocabulary)
            return model_fail(model, F8_ERROR_OPTION,
                              "--ignore-token is %" PRId32 ", and the model's vocabulary has %" PRId64, id,
                              batches->format.vocabulary);
        if (!is_ignored(batches, id))
            batches->ignored[batches->ignored_count++] = id;
        qsort(batches->ignored, batches->ignored_count, sizeof id, compare_ids);
    }
    return F8_OK;
}

f8_status batches_open(Model *model, Words ignored_tokens, Batches *batches) {
    *batches = (Batches){.format.vocabulary = INT32_MAX};
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; f8_plan_tensor(model->plan, i, &info, NULL) == F8_OK; i++) {
        if (info.role == F8_INPUT)
            TRY(take_input(model, &info, batches));
        if (info.role != F8_RESULT || batches->loss)
            continue;
        batches->loss = info.name;
        for (int axis = 0; axis < info.rank; axis++)
            if (info.shape[axis] != 1)
                return refuse_model(model);
    }
    TRY(find_format(model, batches));
    return take_ignored(model, ignored_tokens, batches);
}

void batches_close(Batches *batches) {
    free(batches->ignored);
}

typedef struct Filler {
    const Batches *batches;
    const Dataset *data;
    Selection selection;
    int64_t length, offset_count; /* the last axes of this batch */
    int64_t tokens, examples;     /* that are in it so far */
    int64_t row_end;
    BatchCounts counts;
} Filler;

/* Of a replica's sequence; negative if that stays empty. */
static int64_t row_of(const Filler *f, int replica, int64_t sequence) {
    int64_t place = f->selection.first + replica * f->batches->sequences + sequence;
    return f->selection.is_one_pass && place >= f->data->rows ? -1 : dataset_row(f->data, place, f->selection.seed);
}

static int64_t examples_in(const Filler *f, int64_t row) {
    return row < 0 ? 0 : row_example_count(f->data, row);
}

/* All replicas get the same shapes, since on GPUs they must capture their graphs together. */
static void choose_shapes(Filler *f) {
    int64_t longest = 1, most = 0;
    for (int replica = 0; replica < f->selection.replicas; replica++) {
        int64_t examples = f->batches->sequences; /* for the padding of each */
        for (int64_t sequence = 0; sequence < f->batches->sequences; sequence++) {
            int64_t row = row_of(f, replica, sequence), tokens = 0;
            for (int64_t index = 0; index < examples_in(f, row); index++)
                tokens += row_example(f->data, row, index).length;
            examples += examples_in(f, row);
            longest = tokens > longest ? tokens : longest;
            f->counts.tokens += tokens;
        }
        most = examples > most ? examples : most;
    }
    const BatchInput *ids = &f->batches->inputs[INPUT_IDS], *offsets = &f->batches->inputs[INPUT_OFFSETS];
    f->length = ids->varies && dataset_has_examples(f->data) && longest < length_of(ids) ? longest : length_of(ids);
    f->offset_count = !offsets->name ? 0 : offsets->varies ? most + 1 : length_of(offsets);
}

static void put(const Filler *f, InputKind kind, int64_t at, int64_t value) {
    int32_t *elements = f->batches->inputs[kind].tensor.data;
    if (elements)
        elements[at] = (int32_t)value;
}

static void add_token(Filler *f, int64_t id, int64_t label, int64_t position) {
    if (f->tokens == f->row_end) /* as it can be only if the file is being written to */
        return;
    put(f, INPUT_IDS, f->tokens, id);
    put(f, INPUT_LABELS, f->tokens, label);
    put(f, INPUT_MASK, f->tokens, 1);
    put(f, INPUT_POSITIONS, f->tokens++, position);
}

static void add_padding(Filler *f) {
    add_token(f, PADDING_ID, IGNORED_LABEL, 0);
    put(f, INPUT_MASK, f->tokens - 1, 0);
}

static void add_example(Filler *f, Example example) {
    const TokenFile *file = &f->data->file;
    for (int64_t i = 0, at = example.start; i < example.length; i++, at++) {
        int32_t next = (int32_t)token_at(file, at + 1);
        bool counts = token_is_learned(file, at + 1) && !is_ignored(f->batches, next);
        add_token(f, token_at(file, at), counts ? next : IGNORED_LABEL, i);
        f->counts.labels += counts;
    }
    if (!f->batches->format.has_labels)
        add_token(f, token_at(file, example.start + example.length), IGNORED_LABEL, example.length);
    put(f, INPUT_OFFSETS, ++f->examples, f->tokens);
}

static void add_row(Filler *f, int64_t row) {
    f->row_end = f->tokens + f->length;
    for (int64_t index = 0; index < examples_in(f, row); index++)
        add_example(f, row_example(f->data, row, index));
    while (f->tokens < f->row_end)
        add_padding(f);
    put(f, INPUT_OFFSETS, ++f->examples, f->tokens);
}

static f8_status bind_inputs(Model *model, const Filler *f) {
    for (InputKind kind = 0; kind < INPUT_KINDS; kind++) {
        BatchInput input = f->batches->inputs[kind];
        if (!input.name)
            continue;
        input.tensor.shape[input.tensor.rank - 1] = kind == INPUT_OFFSETS ? f->offset_count : f->length;
        TRY(f8_instance_bind(model->instance, input.name, &input.tensor, &model->error));
    }
    return F8_OK;
}

f8_status batches_fill(Model *model, const Batches *batches, const Dataset *data, Selection selection,
                       BatchCounts *counts) {
    *counts = (BatchCounts){0};
    if (token_file_has_changed(&data->file))
        return F8_OK;
    Filler f = {batches, data, selection};
    choose_shapes(&f);
    put(&f, INPUT_OFFSETS, 0, 0);
    for (int64_t sequence = 0; sequence < batches->sequences; sequence++)
        add_row(&f, row_of(&f, selection.replica, sequence));
    while (++f.examples < f.offset_count)
        put(&f, INPUT_OFFSETS, f.examples, f.tokens);
    dataset_release_pages(data);
    *counts = f.counts;
    return bind_inputs(model, &f);
}
