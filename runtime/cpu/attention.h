/* What attention.c shares with decoding.c, which takes the sequences of a paged cache that have only a few queries. */
#ifndef FUSE8_RUNTIME_CPU_ATTENTION_H
#define FUSE8_RUNTIME_CPU_ATTENTION_H

#include "plan/scores.h"
#include "runtime/cpu/launch.h"

typedef struct Batch {
    const Job *job;
    const int32_t *offsets; /* NULL if all sequences are `length` long */
    int64_t sequences, length, key_length;
    int64_t fold; /* see AttentionBlock */
} Batch;

static inline int64_t sequence_start(const Batch *batch, int64_t sequence) {
    return batch->offsets ? batch->offsets[sequence] : sequence * batch->length;
}

/* The same sequences, with their keys in place of their queries. */
static inline Batch batch_of_keys(Batch batch) {
    batch.length = batch.key_length;
    return batch;
}

/* Pairs of a token and one of the heads that are folded together. */
static inline int64_t count_queries(const Batch *batch, int64_t sequence) {
    return (sequence_start(batch, sequence + 1) - sequence_start(batch, sequence)) * batch->fold;
}

/* From query `first` on. The sequence must have it. */
AttentionBlock attention_block(const Batch *batch, int64_t sequence, int64_t first, float *scratch);

/* decoding.c */
bool is_decoding(const Batch *batch, int64_t sequence);
void attend_for_decoding(const Batch *batch);

#endif
