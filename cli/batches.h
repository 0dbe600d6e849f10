/* Fills a model's inputs with the rows of a data set. A batch follows from its number alone, so a run can go on from
 * anywhere, and replicas need not talk. */
#ifndef FUSE8_CLI_BATCHES_H
#define FUSE8_CLI_BATCHES_H

#include "cli/dataset.h"

/* A model that shifts its ids itself has no labels. One that has positions and offsets takes several examples in a
 * row. The mask is 0 for padding. */
typedef enum InputKind { INPUT_IDS, INPUT_LABELS, INPUT_POSITIONS, INPUT_MASK, INPUT_OFFSETS, INPUT_KINDS } InputKind;

typedef struct BatchInput {
    const char *name; /* NULL if the model lacks it */
    f8_tensor tensor; /* at the dims' bounds */
    bool varies;      /* in its last axis */
} BatchInput;

typedef struct Batches {
    BatchInput inputs[INPUT_KINDS];
    int64_t sequences;
    RowFormat format;
    int32_t *ignored; /* the labels that do not count, rising and each once */
    size_t ignored_count;
    const char *loss;
} Batches;

/* Which rows a micro-batch has. Each of the replicas takes a batch's worth, from `first` on. */
typedef struct Selection {
    int64_t first;
    const uint64_t *seed; /* as for dataset_row */
    int replica, replicas;
    bool is_one_pass; /* the places past the data stay empty */
} Selection;

typedef struct BatchCounts {
    int64_t labels; /* that count, on this replica */
    int64_t tokens; /* of all replicas, without padding */
} BatchCounts;

/* Finds the model's inputs and its loss, and makes the inputs' tensors. Close them even if this fails. */
f8_status batches_open(Model *model, Words ignored_tokens, Batches *batches);
void batches_close(Batches *batches);

/* Also binds the inputs, with no more padding than their shapes need. If the file has changed, the last batch stays. */
f8_status batches_fill(Model *model, const Batches *batches, const Dataset *data, Selection selection,
                       BatchCounts *counts);

#endif
