/* Picks the next token from its logits. */
#ifndef FUSE8_CLI_SAMPLE_H
#define FUSE8_CLI_SAMPLE_H

#include <stdint.h>

typedef struct Candidate {
    float weight;
    int32_t id;
} Candidate;

typedef struct Sampler {
    double temperature, top_p; /* 0 is greedy; 0 keeps all */
    uint64_t state;
    Candidate *candidates; /* room for the vocabulary, unless it is greedy */
} Sampler;

/* -1 if the logits hold a NaN, or the top one is infinite. */
int32_t sample(Sampler *sampler, const float *logits, int64_t count);

#endif
