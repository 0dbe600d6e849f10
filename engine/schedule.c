#include "engine/schedule.h"

#include <stdlib.h>
#include <string.h>

/* ---- The queue */

void scheduler_destroy(Scheduler *s) {
    for (int64_t i = 0; i < s->count; i++)
        request_destroy(s->queue[i]);
    free(s->queue);
    pages_destroy(&s->pages);
}

Status scheduler_add(Scheduler *s, Request *request, Diag *diag) {
    if (s->count == s->capacity) {
        int64_t capacity = 2 * s->capacity + 16;
        Request **larger = realloc(s->queue, (size_t)capacity * sizeof(Request *));
        if (!larger)
            return FAIL_MEMORY(diag);
        s->queue = larger;
        s->capacity = capacity;
    }
    s->queue[s->count++] = request;
    return OK;
}

static int compare_ids(const void *id, const void *entry) {
    uint64_t wanted = *(const uint64_t *)id, found = (*(Request *const *)entry)->id;
    return (wanted > found) - (wanted < found);
}

static Request **entry_of(const Scheduler *s, uint64_t id) {
    return s->count ? bsearch(&id, s->queue, (size_t)s->count, sizeof(Request *), compare_ids) : NULL;
}

Request *scheduler_find(const Scheduler *s, uint64_t id) {
    Request **entry = entry_of(s, id);
    return entry ? *entry : NULL;
}

void scheduler_remove(Scheduler *s, Request *request) {
    int64_t index = entry_of(s, request->id) - s->queue;
    memmove(s->queue + index, s->queue + index + 1, (size_t)(--s->count - index) * sizeof(Request *));
    s->running -= index < s->running;
    scheduler_restart(s, request);
    request_destroy(request);
}

/* ---- Pages */

/* The last page goes first, and so is the first to be evicted: it is of no use without those before it. */
void scheduler_restart(Scheduler *s, Request *request) {
    while (request->page_count)
        pages_release(&s->pages, request->pages[--request->page_count]);
    request->cached = request->indexed = 0;
    request->prefix = request->is_long ? EMPTY_LONG_PREFIX : EMPTY_PREFIX;
    if (request->length == request->prompt_length)
        request->reused = 0;
}

void scheduler_restart_all(Scheduler *s) {
    pages_forget(&s->pages);
    for (int64_t i = 0; i < s->running; i++)
        scheduler_restart(s, s->queue[i]);
}

static bool is_alone(const Scheduler *s, const Request *r) {
    return s->scales_span_tokens || r->is_isolated;
}

static bool shares_pages(const Scheduler *s, const Request *r) {
    return s->reuses_prefixes && !is_alone(s, r);
}

static const int32_t *tokens_to_index(const Scheduler *s, const Request *r) {
    return r->tokens + (int64_t)r->indexed * s->pages.size;
}

/* Skips what others have cached by now, but never a token whose logits are wanted. */
static void reuse_pages(Scheduler *s, Request *r) {
    int32_t size = s->pages.size;
    while (r->indexed == r->cached / size && r->indexed < (r->next_output - 1) / size) {
        int32_t page = pages_reuse(&s->pages, &r->prefix, tokens_to_index(s, r));
        if (page == NONE)
            return;
        if (r->indexed < r->page_count)
            pages_release(&s->pages, r->pages[r->indexed]);
        else
            r->page_count++;
        r->pages[r->indexed++] = page;
        if (r->length == r->prompt_length)
            r->reused += r->indexed * size - r->cached;
        r->cached = r->indexed * size;
    }
}

/* If even the pages of all later requests are not enough, it gives up its own too. */
static bool find_pages(Scheduler *s, int64_t index) {
    Request *r = s->queue[index];
    if (s->refill_after && r->length > s->refill_after && !r->is_long) {
        r->is_long = true;
        scheduler_restart(s, r);
    }
    if (shares_pages(s, r))
        reuse_pages(s, r);
    int64_t missing = ceil_div(r->length, s->pages.size) - r->page_count;
    while (missing > s->pages.unused_count && s->running > index) {
        scheduler_restart(s, s->queue[--s->running]);
        s->preemptions++;
        if (s->running == index)
            return false;
    }
    if (missing > s->pages.unused_count) {
        scheduler_restart(s, r);
        return false;
    }
    for (; missing; missing--)
        r->pages[r->page_count++] = pages_take(&s->pages);
    s->running = max64(s->running, index + 1);
    return true;
}

/* ---- Steps */

/* Where tokens share scales, a request that starts again must repeat its first steps to get its first keys. */
static int64_t longest_chunk(const Scheduler *s, const Request *r) {
    if (!s->scales_span_tokens)
        return r->length - r->cached;
    if (r->cached >= r->prompt_length)
        return 1;
    return min64(r->prompt_length - r->cached, r->scores_prompt ? s->step_rows : s->step_tokens);
}

static void add_chunk(const Scheduler *s, Batch *batch, Request *r) {
    int64_t without_logits = r->next_output - 1 - r->cached;
    int64_t count = min64(longest_chunk(s, r), s->step_tokens - batch->tokens);
    count = min64(count, without_logits + s->step_rows - batch->rows);
    if (!count)
        return;
    Chunk chunk = {r, (int32_t)count, (int32_t)max64(count - without_logits, 0)};
    batch->chunks[batch->count++] = chunk;
    batch->tokens += chunk.count;
    batch->rows += chunk.rows;
    r->last_step = s->steps;
}

/* Of those that must run alone, the place of the one that has waited longest; or NONE. */
static int64_t next_alone(const Scheduler *s) {
    int64_t next = NONE;
    for (int64_t i = 0; i < s->running; i++)
        if (is_alone(s, s->queue[i]) && (next == NONE || s->queue[i]->last_step < s->queue[next]->last_step))
            next = i;
    return next;
}

static bool is_decoding(const Request *r) {
    return r->cached == r->length - 1;
}

void scheduler_plan(Scheduler *s, Batch *batch) {
    *batch = (Batch){batch->chunks};
    for (int64_t i = 0; i < min64(s->count, s->max_running); i++)
        if (!find_pages(s, i))
            break;
    s->steps += s->running > 0;
    int64_t alone = next_alone(s);
    if (alone != NONE) {
        add_chunk(s, batch, s->queue[alone]);
        return;
    }
    /* Each stream gets its token, and prompts what is left of the step. */
    for (int64_t i = 0; i < s->running; i++)
        if (is_decoding(s->queue[i]))
            add_chunk(s, batch, s->queue[i]);
    for (int64_t i = 0; i < s->running; i++)
        if (!is_decoding(s->queue[i]))
            add_chunk(s, batch, s->queue[i]);
}

void scheduler_commit(Scheduler *s, Chunk chunk) {
    Request *r = chunk.request;
    r->cached += chunk.count;
    for (; shares_pages(s, r) && r->indexed < r->cached / s->pages.size; r->indexed++)
        pages_offer(&s->pages, &r->prefix, tokens_to_index(s, r), r->pages[r->indexed]);
}
