#include "cli/sample.h"

#include <math.h>
#include <stdlib.h>

#include "cli/random.h"

static int32_t most_likely(const float *logits, int64_t count) {
    int32_t best = 0;
    float top = -INFINITY;
    for (int32_t id = 0; id < count; id++) {
        if (logits[id] <= top)
            continue;
        if (isnan(logits[id]))
            return -1;
        best = id;
        top = logits[id];
    }
    return isfinite(top) ? best : -1;
}

static int by_falling_weight(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    return a->weight != b->weight ? (a->weight < b->weight) - (a->weight > b->weight) : a->id - b->id;
}

/* Moves the fewest candidates that hold `share` of the total to the front, and returns their count. The light ones,
 * which together hold less than the rest, cannot be among them and are not sorted. */
static int64_t keep_nucleus(Candidate *candidates, int64_t count, double share, double *total) {
    int64_t heavy = 0, kept = 0;
    for (int64_t i = 0; i < count; i++)
        if (candidates[i].weight >= *total * (1 - share) / (double)count)
            candidates[heavy++] = candidates[i];
    qsort(candidates, (size_t)heavy, sizeof *candidates, by_falling_weight);
    double wanted = *total * share;
    for (*total = 0; kept < heavy && *total < wanted; kept++)
        *total += candidates[kept].weight;
    return kept;
}

int32_t sample(Sampler *sampler, const float *logits, int64_t count) {
    int32_t best = most_likely(logits, count);
    if (best < 0 || sampler->temperature == 0)
        return best;
    Candidate *candidates = sampler->candidates;
    double total = 0;
    for (int32_t id = 0; id < count; id++) {
        candidates[id] = (Candidate){(float)exp((logits[id] - logits[best]) / sampler->temperature), id};
        total += candidates[id].weight;
    }
    if (sampler->top_p > 0 && sampler->top_p < 1)
        count = keep_nucleus(candidates, count, sampler->top_p, &total);
    double left = total * (double)(next_random(&sampler->state) >> 11) * 0x1p-53;
    for (int64_t i = 0; i < count; i++) {
        left -= candidates[i].weight;
        if (left < 0)
            return candidates[i].id;
    }
    return best;
}
