#include "engine/engine.h"

#include <stdlib.h>

#include "engine/runner.h"

struct Engine {
    Runner runner;
    Scheduler scheduler;
    Limits limits;
    Batch batch;
    Output *outputs; /* with room for each row of a step, and for a failure of each request in it */
    size_t output_count;
    uint64_t last_id;
    EngineTotals totals; /* but those that the scheduler counts */
};

static Status start(Engine *e, Instance *instance, EngineOptions options, Diag *diag) {
    const Runner *runner = &e->runner;
    if (options.step_tokens < 0)
        return FAIL(diag, ERR_OPTION, "a step cannot have %lld tokens", (long long)options.step_tokens);
    TRY(runner_create(&e->runner, instance, diag));
    int64_t step_tokens = min64(options.step_tokens ? options.step_tokens : INT64_MAX, runner->most_tokens);
    e->scheduler = (Scheduler){.max_running = (int32_t)min64(runner->most_sequences, step_tokens),
                               .step_tokens = (int32_t)step_tokens,
                               .step_rows = runner->most_rows,
                               .refill_after = runner->refill_after,
                               .reuses_prefixes = options.reuses_prefixes && !runner->has_other_state,
                               .scales_span_tokens = plan_scales_span_tokens(instance->plan)};
    int64_t room = min64(min64(runner->table_width, runner->page_count) * runner->page_size, INT32_MAX - 1);
    int64_t max_length = instance->context_limit ? min64(instance->context_limit, room) : room;
    e->limits = (Limits){runner->vocabulary, runner->page_size, (int32_t)max_length};
    e->batch.chunks = calloc((size_t)runner->most_sequences, sizeof *e->batch.chunks);
    e->outputs = calloc((size_t)runner->most_rows + (size_t)runner->most_sequences, sizeof *e->outputs);
    if (!e->batch.chunks || !e->outputs)
        return FAIL_MEMORY(diag);
    return pages_create(&e->scheduler.pages, runner->page_count, runner->page_size, diag);
}

Status engine_create(Instance *instance, EngineOptions options, Engine **engine, Diag *diag) {
    Engine *e = calloc(1, sizeof *e);
    if (!e)
        return FAIL_MEMORY(diag);
    Status status = start(e, instance, options, diag);
    if (status == OK)
        *engine = e;
    else
        engine_destroy(e);
    return status;
}

void engine_destroy(Engine *engine) {
    if (!engine)
        return;
    scheduler_destroy(&engine->scheduler);
    runner_destroy(&engine->runner);
    free(engine->outputs);
    free(engine->batch.chunks);
    free(engine);
}

Instance *engine_instance(const Engine *engine) {
    return engine->runner.instance;
}

EngineInfo engine_describe(const Engine *engine) {
    const Scheduler *s = &engine->scheduler;
    EngineInfo info = {.vocabulary = engine->limits.vocabulary,
                       .max_length = engine->limits.max_length,
                       .max_running = s->max_running,
                       .page_size = s->pages.size,
                       .pages = s->pages.count,
                       .used_pages = s->pages.count - s->pages.unused_count,
                       .running = s->running,
                       .waiting = s->count - s->running,
                       .totals = engine->totals};
    info.totals.steps = s->steps;
    info.totals.preemptions = s->preemptions;
    return info;
}

/* ---- Requests */

static Phrase why_too_long(const Engine *e, size_t length) {
    if (e->limits.max_length == e->runner.instance->context_limit)
        return phrase("the context is full: %zu tokens pass the model's limit of %d (max_position_embeddings); "
                      "see context_limit or --context-limit",
                      length, e->limits.max_length);
    return phrase("the cache is full: %zu tokens do not fit in its %d; raise the define %s", length,
                  e->limits.max_length, e->runner.page_count < e->runner.table_width ? "cache_tokens" : "max_length");
}

Status engine_submit(Engine *engine, const RequestOptions *options, uint64_t *id, Diag *diag) {
    if (!options->prompt_length)
        return FAIL(diag, ERR_DATA, "the prompt is empty");
    if (options->prompt_length > (size_t)engine->limits.max_length)
        return FAIL(diag, ERR_DATA, "%s", why_too_long(engine, options->prompt_length).text);
    if (engine->runner.has_other_state && engine->last_id)
        return FAIL(diag, ERR_UNSUPPORTED,
                    "the model has a state that is no paged cache, which would carry one request into the next");
    Request *request;
    TRY(request_create(options, engine->limits, &request, diag));
    request->id = engine->last_id + 1;
    Status status = scheduler_add(&engine->scheduler, request, diag);
    if (status == OK)
        *id = ++engine->last_id;
    else
        request_destroy(request);
    return status;
}

Status engine_set_mask(Engine *engine, uint64_t id, const uint32_t *mask, Diag *diag) {
    Request *request = scheduler_find(&engine->scheduler, id);
    return request ? request_set_mask(request, mask, diag) : OK;
}

void engine_cancel(Engine *engine, uint64_t id) {
    Request *request = scheduler_find(&engine->scheduler, id);
    if (request)
        scheduler_remove(&engine->scheduler, request);
}

/* ---- Steps */

static Output *add_output(Engine *e, const Request *r) {
    Output *output = &e->outputs[e->output_count++];
    *output = (Output){r->id, r->next_output, r->reused, .top_count = NONE, .sampled.token = NONE};
    return output;
}

static void fail_request(Engine *e, Request *r, Phrase message) {
    Output *output = add_output(e, r);
    output->finish = FINISH_ERROR;
    output->message = message;
    scheduler_remove(&e->scheduler, r);
}

/* The overflow may be that of another request in the step. It may also be that of one whose pages this has reused,
 * since an infinity can spoil the keys of earlier tokens in its step. So only a request that overflows alone fails. */
static void handle_overflow(Engine *e, Request *r, Phrase message) {
    pages_forget(&e->scheduler.pages);
    if (r->is_isolated || e->runner.has_other_state) {
        fail_request(e, r, message);
    } else {
        scheduler_restart(&e->scheduler, r);
        r->is_isolated = true;
    }
}

static void add_token(Engine *e, Request *r, const Sampled *sampled, const float *logits) {
    Output *output = add_output(e, r);
    output->is_prompt = r->next_output++ < r->length;
    output->top_count = r->top_count;
    output->sampled = *sampled;
    output->logits = logits;
    if (output->is_prompt)
        return;
    if (r->length == r->prompt_length) {
        e->totals.prompt_tokens += r->prompt_length;
        e->totals.reused_tokens += r->reused;
    }
    e->totals.generated_tokens++;
    r->is_isolated = false;
    output->finish = request_append(r, sampled->token);
    if (output->finish == FINISH_CONTEXT)
        output->message = why_too_long(e, (size_t)r->length);
    if (output->finish != FINISH_NONE)
        scheduler_remove(&e->scheduler, r);
}

/* `logits` are those of the whole step, if any request wants them. */
static void finish_chunk(Engine *e, Chunk chunk, int64_t first_row, const float *logits) {
    Request *r = chunk.request;
    const Sampled *sampled = e->runner.sampled + first_row;
    for (int32_t i = 0; i < chunk.rows; i++)
        if (sampled[i].token == SAMPLE_NOT_FINITE) {
            handle_overflow(e, r, phrase("the logits after %d tokens are not finite", r->next_output + i));
            return;
        }
    scheduler_commit(&e->scheduler, chunk);
    for (int32_t i = 0; i < chunk.rows; i++) /* only the last can end the request */
        if (sampled[i].token == SAMPLE_ALL_RULED_OUT)
            fail_request(e, r, phrase("every token is ruled out after %d tokens", r->length));
        else
            add_token(e, r, &sampled[i], r->wants_logits ? logits + (first_row + i) * e->limits.vocabulary : NULL);
}

static Status finish_batch(Engine *e, Diag *diag) {
    const Chunk *chunks = e->batch.chunks;
    const float *logits = NULL;
    for (int32_t i = 0; i < e->batch.count && !logits; i++)
        if (chunks[i].rows && chunks[i].request->wants_logits)
            TRY(runner_read_logits(&e->runner, &logits, diag));
    for (int32_t i = 0, row = 0; i < e->batch.count; row += chunks[i++].rows)
        finish_chunk(e, chunks[i], row, logits);
    return OK;
}

Status engine_step(Engine *engine, Diag *diag) {
    engine->output_count = 0;
    if (!engine->scheduler.count)
        return OK;
    bool is_stale;
    TRY(runner_check_cache(&engine->runner, &is_stale, diag));
    if (is_stale)
        scheduler_restart_all(&engine->scheduler);
    scheduler_plan(&engine->scheduler, &engine->batch);

    Diag attempt;
    diag_init(&attempt);
    Status status = runner_step(&engine->runner, &engine->batch, &attempt);
    if (status == OK)
        return finish_batch(engine, diag);
    if (status != ERR_DATA)
        return FAIL(diag, status, "%s", attempt.message);
    for (int32_t i = 0; i < engine->batch.count; i++)
        handle_overflow(engine, engine->batch.chunks[i].request, phrase("%s", attempt.message));
    return OK;
}

const Output *engine_output(const Engine *engine, size_t index) {
    return index < engine->output_count ? &engine->outputs[index] : NULL;
}
