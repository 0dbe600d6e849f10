/* A request: a sequence of tokens, the rules by which it grows, and how much of it is in the cache. */
#ifndef FUSE8_ENGINE_REQUEST_H
#define FUSE8_ENGINE_REQUEST_H

#include "base/diag.h"
#include "runtime/device/sample.h"
#include "runtime/instance/sampling.h"

/* The values of f8_finish. */
typedef enum Finish { FINISH_NONE, FINISH_END_TOKEN, FINISH_LENGTH, FINISH_CONTEXT, FINISH_ERROR } Finish;

typedef struct RequestOptions {
    const int32_t *prompt;
    size_t prompt_length;
    Sampling sampling;
    const uint32_t *mask;
    int32_t top_count; /* as in a SampleRow */
    bool scores_prompt, wants_logits;
} RequestOptions;

/* What the model allows a sequence. */
typedef struct Limits {
    int32_t vocabulary, page_size;
    int32_t max_length; /* of the tokens that it sees, so a sequence can end with one more */
} Limits;

typedef struct Request {
    uint64_t id;
    Limits limits;
    Sampling sampling; /* its lists are the copies below */
    int32_t *end_tokens, *bias_tokens;
    LogitBias *biases;
    uint32_t *mask; /* or NULL */
    int32_t top_count;
    bool scores_prompt, wants_logits;

    int32_t *tokens; /* with room for all that can follow, as has `pages` */
    int32_t prompt_length, length;
    int32_t next_output; /* the position of its token: `length`, unless the prompt is still being scored */

    int32_t *pages, page_count;
    int32_t cached;    /* the tokens whose keys and values are in those pages */
    int32_t reused;    /* of the prompt, that others had cached */
    int32_t indexed;   /* how many of the pages have been offered to others, or came from them */
    uint64_t prefix;   /* the name of what those hold */
    int64_t last_step; /* that it was part of */
    bool is_long;      /* past the scheduler's refill_after, as its cached tokens know */
    bool is_isolated;  /* it shares no step and no page, so an overflow would be its own */
} Request;

/* Copies what it is given. The prompt is within the limits. */
MUST_USE Status request_create(const RequestOptions *options, Limits limits, Request **request, Diag *diag);
void request_destroy(Request *request);

MUST_USE Status request_set_mask(Request *request, const uint32_t *mask, Diag *diag);
Draw request_next_draw(const Request *request);
Finish request_append(Request *request, int32_t token);

#endif
