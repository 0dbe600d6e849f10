/* The data of a run as rows of a batch: the windows of a stream of tokens, or whole examples that are packed. */
#ifndef FUSE8_CLI_DATASET_H
#define FUSE8_CLI_DATASET_H

#include "cli/packing.h"

/* What a model takes. */
typedef struct RowFormat {
    RowLimits limits;
    int64_t vocabulary;
    int64_t positions; /* that it has learned, or 0 for any */
    bool has_labels;
} RowFormat;

typedef struct Dataset {
    TokenFile file;
    Packing packing; /* of an example file */
    int64_t rows, window;
} Dataset;

/* Names the first example that the model cannot take. Close the data set even if this fails. */
f8_status dataset_open(Model *model, const char *path, const char *raw_type, RowFormat format, Dataset *data);
void dataset_close(Dataset *data);
bool dataset_has_examples(const Dataset *data);
void dataset_release_pages(const Dataset *data);

/* For people: how examples were packed, and whether a sequence passes the length that the model was made for. */
void dataset_introduce(const Dataset *data, RowFormat format);
void dataset_warn_of_length(const Model *model, const Dataset *data);

/* The row that comes at that place of a run. With a seed, each pass over the data is shuffled anew. */
int64_t dataset_row(const Dataset *data, int64_t place, const uint64_t *seed);

/* A window counts as one example. */
int64_t row_example_count(const Dataset *data, int64_t row);
Example row_example(const Dataset *data, int64_t row, int64_t index);

#endif
