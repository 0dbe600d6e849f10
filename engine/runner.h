/* Runs a batch through the serving interface of an instance's plan, and samples from its logits where they are. */
#ifndef FUSE8_ENGINE_RUNNER_H
#define FUSE8_ENGINE_RUNNER_H

#include "engine/schedule.h"
#include "runtime/instance/instance.h"

typedef enum ServingInput {
    INPUT_IDS,
    INPUT_POSITIONS,
    INPUT_OFFSETS,
    INPUT_PAGES,
    INPUT_LOGIT_ROWS,
    SERVING_INPUTS
} ServingInput;

/* All that the keys and values in a cache depend on, other than their tokens. */
typedef struct CacheVersion {
    uint64_t weights, fp8_state, contents;
} CacheVersion;

typedef struct Runner {
    Instance *instance;
    int inputs[SERVING_INPUTS], logits;             /* among the plan's tensors */
    int32_t most_tokens, most_sequences, most_rows; /* of a step */
    int32_t vocabulary, page_count, page_size, table_width;
    int32_t refill_after; /* as in PlanSlots */
    bool has_other_state; /* than paged caches, which all sequences would share */
    CacheVersion version; /* after the last step */

    int32_t *values[SERVING_INPUTS];
    SampleRow *rows;
    Sampled *sampled; /* for each row of the last batch */
    LogitEdit *edits;
    uint32_t *edit_places;
} Runner;

MUST_USE Status runner_create(Runner *runner, Instance *instance, Diag *diag);
void runner_destroy(Runner *runner); /* also after that has failed */

/* Whether the weights have changed since the last step, or anyone else has used the cache. */
MUST_USE Status runner_check_cache(Runner *runner, bool *is_stale, Diag *diag);

/* ERR_DATA means that some sequence of the batch has overflowed, or is not one that the model can take. */
MUST_USE Status runner_step(Runner *runner, const Batch *batch, Diag *diag);
MUST_USE Status runner_read_logits(Runner *runner, const float **logits, Diag *diag); /* of that step, on the host */

#endif
