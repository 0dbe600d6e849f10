/* Sampling, as a back end does it: from rows of logits on the device to a few numbers on the host. It knows nothing of
 * sequences. What their rules and their tokens so far do to a row arrives as edits.
 *
 * The back ends round differently, so a draw within about a millionth of a token's edge can fall to either side. */
#ifndef FUSE8_RUNTIME_DEVICE_SAMPLE_H
#define FUSE8_RUNTIME_DEVICE_SAMPLE_H

#include <float.h>
#include <math.h>

#include "base/common.h"

enum { MOST_TOP_TOKENS = 20 };

/* Makes a token's score of its logit: adds the bias; divides by the factor, or multiplies if the sum is negative; and
 * subtracts the penalty. A score stays within FP32, but for a bias of -INFINITY, which rules the token out. */
typedef struct LogitEdit {
    int32_t token;
    float bias, factor, penalty;
} LogitEdit;

/* As in transformers: the temperature, and then top-k, top-p and min-p. Top-k keeps all that tie with its last. Top-p
 * keeps the fewest that hold its share of what top-k left, and of equals the lowest ids. */
typedef struct Draw {
    double temperature;  /* 0 takes the highest score, and of equals the lowest id */
    double top_p, min_p; /* these two and top_k cut nothing at 0 */
    double uniform;      /* in [0, 1): where the draw falls among the tokens that are left, in the order of their ids */
    int32_t top_k;
} Draw;

/* A token weighs exp((its score - the highest) / 2 * this). Halves, because the whole difference can overflow. */
static inline float weight_scale(double temperature) {
    return (float)fmin(2 / temperature, FLT_MAX);
}

/* How far below the highest score min-p lets a token's lie. */
static inline double min_p_margin(const Draw *draw) {
    return draw->min_p > 0 ? -draw->temperature * log(draw->min_p) : (double)INFINITY;
}

typedef struct SampleRow {
    int32_t given;          /* a token to take in place of a draw, or NONE */
    int32_t top_count;      /* of the likeliest tokens to list; NONE if no log-probability is wanted at all */
    const LogitEdit *edits; /* at most one for each token, in any order */
    int32_t edit_count;
    const uint32_t *mask; /* NULL, or a bit for each token that is allowed */
    Draw draw;
} SampleRow;

/* Whether its scores differ from its logits. A given token is taken whatever the edits and the mask say. */
static inline bool row_is_edited(const SampleRow *row) {
    return row->given == NONE && (row->edit_count || row->mask);
}

enum { SAMPLE_NOT_FINITE = -1, SAMPLE_ALL_RULED_OUT = -2 };

/* Log-probabilities are those of the logits, before any edit, mask or temperature. A list that is longer than the
 * vocabulary ends in NONE and -INFINITY. */
typedef struct Sampled {
    int32_t token; /* or one of the two above, with nothing else set. The first is for any logit of the row */
    float logprob;
    int32_t top_tokens[MOST_TOP_TOKENS]; /* from the likeliest down, and of equals the lowest id first */
    float top_logprobs[MOST_TOP_TOKENS];
} Sampled;

typedef struct SampleCall {
    const float *logits; /* on the device: [count, vocabulary] */
    int32_t count, vocabulary;
    const SampleRow *rows; /* these, and all that they point to, are on the host */
    Sampled *results;
} SampleCall;

#endif
