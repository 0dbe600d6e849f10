/* The command's readers of training data, and its packing. An input's first byte chooses the type that is stated for a
 * raw file and the size of a row. The rest is the file. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/fuzz/fuzz.h"
#undef TRY /* the command has its own */
#include "cli/dataset.h"

/* These three stand in for the rest of the command. */
f8_status model_fail(Model *model, f8_status status, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(model->error.message, sizeof model->error.message, format, args);
    va_end(args);
    return status;
}

f8_status model_fail_memory(Model *model) {
    return model_fail(model, F8_ERROR_MEMORY, "out of memory");
}

void model_warn_of_long_sequences(UNUSED const Model *model) {}

static int64_t read_row(const Dataset *data, RowFormat format, int64_t row) {
    int64_t length = 0, count = row_example_count(data, row);
    for (int64_t index = 0; index < count; index++) {
        Example example = row_example(data, row, index);
        length += example.length;
        for (int64_t at = example.start; at <= example.start + example.length; at++)
            fuzz_require(at < data->file.count && (uint64_t)token_at(&data->file, at) < (uint64_t)format.vocabulary,
                         "a token out of range", "");
    }
    fuzz_require(length > 0 && length <= format.limits.tokens && count <= format.limits.examples, "a bad row", "");
    return length;
}

/* A shuffled pass has each row once, and the rows have each example once. */
static void read_pass(const Dataset *data, RowFormat format) {
    int64_t tokens = 0, row_sum = 0;
    for (int64_t place = 0; place < data->rows; place++) {
        int64_t row = dataset_row(data, place, &data->file.hash);
        row_sum += row - place;
        tokens += read_row(data, format, row);
    }
    fuzz_require(!row_sum, "a shuffle that repeats a row", "");
    fuzz_require(!dataset_has_examples(data) || tokens == data->file.count - data->file.examples.count,
                 "a packing that loses or repeats an example", "");
}

bool fuzz_tokens(Span input, const char *folder) {
    static const char *const types[] = {NULL, "u8", "u16", "u32", "i32", "i64"};
    if (!input.size)
        return false;
    int choice = *(const unsigned char *)input.bytes;
    RowFormat format = {{1 + choice / 8, 1 + choice % 4}, .vocabulary = 300, .has_labels = true};
    char *path = fuzz_write(folder, "data", (Span){(const char *)input.bytes + 1, input.size - 1});
    Model model = {0};
    Dataset data = {0};
    f8_status status = dataset_open(&model, path, types[choice % COUNT_OF(types)], format, &data);
    bool accepted = fuzz_accepted((Status)status, model.error.message);
    if (accepted)
        read_pass(&data, format);
    dataset_close(&data);
    free(path);
    return accepted;
}
