/* The queue of requests, and the choice of each step's tokens.
 *
 * Requests are served in the order in which they came. The first few are *running*: each has the pages for all its
 * tokens. One that needs another page takes it from the latest, which is *preempted*: it waits again, and later
 * recomputes what it cannot reuse. A sequence always fits in the cache alone, so the first one never waits. */
#ifndef FUSE8_ENGINE_SCHEDULE_H
#define FUSE8_ENGINE_SCHEDULE_H

#include "engine/pages.h"
#include "engine/request.h"

/* A request's tokens in one step: `count` from those that are cached on, of which the last `rows` get logits. */
typedef struct Chunk {
    Request *request;
    int32_t count, rows;
} Chunk;

typedef struct Batch {
    Chunk *chunks; /* with room for all that can run */
    int32_t count, tokens, rows;
} Batch;

typedef struct Scheduler {
    int32_t max_running, step_tokens, step_rows; /* the first is at most the others */
    int32_t refill_after;                        /* unless 0, a request that grows past it starts again */
    bool reuses_prefixes;
    bool scales_span_tokens; /* so a request has its steps to itself, and always the same ones */

    Pages pages;
    Request **queue; /* by rising id */
    int64_t count, capacity, running;
    int64_t steps, preemptions;
} Scheduler;

void scheduler_destroy(Scheduler *s); /* with its pages and requests */

MUST_USE Status scheduler_add(Scheduler *s, Request *request, Diag *diag); /* owns it from then on, if it succeeds */
Request *scheduler_find(const Scheduler *s, uint64_t id);                  /* or NULL */
void scheduler_remove(Scheduler *s, Request *request);                     /* and destroys it */

void scheduler_restart(Scheduler *s, Request *request); /* it gives up what it has cached, and keeps its place */
void scheduler_restart_all(Scheduler *s);               /* and no prefix is remembered */

/* Fills the batch, which is empty only if the queue is. Its chunks are cached only once they are committed. */
void scheduler_plan(Scheduler *s, Batch *batch);
void scheduler_commit(Scheduler *s, Chunk chunk);

#endif
