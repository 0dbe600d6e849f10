/* Times a language model on one sequence: a random prompt, and then greedy tokens. */
#include <stdio.h>
#include <stdlib.h>

#include "cli/sequence.h"

enum { DEFAULT_PROMPT = 512, DEFAULT_NEW_TOKENS = 128, DEFAULT_ROUNDS = 3 };

typedef struct Rounds {
    int32_t count, prompt_tokens, new_tokens;
    int32_t *prompt;
    double *prefill_ms, *decode_ms; /* the first of each only warms up */
} Rounds;

static f8_status time_round(Sequence *s, const Rounds *rounds, int round) {
    s->length = 0;
    double start = now_ms();
    TRY(sequence_feed(s, rounds->prompt, rounds->prompt_tokens));
    rounds->prefill_ms[round] = now_ms() - start;
    start = now_ms();
    for (int32_t i = 0; i < rounds->new_tokens; i++) {
        int32_t id = sample(&(Sampler){0}, s->logits, s->vocabulary);
        TRY(sequence_feed(s, &(int32_t){id < 0 ? 0 : id}, 1));
    }
    rounds->decode_ms[round] = (now_ms() - start) / rounds->new_tokens;
    return F8_OK;
}

static void print_rates(const Model *model, const Arguments *arguments, const Rounds *rounds) {
    double prefill = rounds->prompt_tokens * 1e3 / sort_for_median(rounds->prefill_ms + 1, rounds->count);
    double token_ms = sort_for_median(rounds->decode_ms + 1, rounds->count);
    char device[DEVICE_TEXT];
    describe_device(model, arguments, device);
    if (arguments->json)
        printf("{\"prefill_tokens_per_s\": %.2f, \"decode_tokens_per_s\": %.2f, \"median_ms\": %.4f, \"prompt\": %d, "
               "\"generate\": %d, \"steps\": %d, \"compile_ms\": %.3f, \"recipe\": \"%s\", \"target\": \"%s\", "
               "\"device\": \"%s\", \"tp\": %d}\n",
               prefill, 1e3 / token_ms, token_ms, rounds->prompt_tokens, rounds->new_tokens, rounds->count,
               model->compile_ms, model->info.recipe, model->info.target, device, model->info.tp);
    else
        printf("one sequence on %s (%s), recipe %s; medians of %d rounds\n"
               "compile  %.1f ms\n"
               "prefill  %.1f tokens/s, over %d\n"
               "decode   %.1f tokens/s, over %d more\n",
               model->info.target, device, model->info.recipe, rounds->count, model->compile_ms, prefill,
               rounds->prompt_tokens, 1e3 / token_ms, rounds->new_tokens);
}

static f8_status time_rounds(Sequence *s, Model *model, const Arguments *arguments, Rounds *rounds) {
    TRY(sequence_open(s, model, arguments, true));
    TRY(sequence_need_room(s, (int64_t)rounds->prompt_tokens + rounds->new_tokens));
    rounds->prompt = calloc((size_t)rounds->prompt_tokens, sizeof *rounds->prompt);
    rounds->prefill_ms = calloc((size_t)rounds->count + 1, sizeof(double));
    rounds->decode_ms = calloc((size_t)rounds->count + 1, sizeof(double));
    if (!rounds->prompt || !rounds->prefill_ms || !rounds->decode_ms)
        return model_fail(model, F8_ERROR_MEMORY, "out of memory");
    uint64_t state = arguments->seed;
    for (int32_t i = 0; i < rounds->prompt_tokens; i++)
        rounds->prompt[i] = (int32_t)(next_random(&state) % (uint64_t)s->vocabulary);
    for (int round = 0; round <= rounds->count; round++)
        TRY(time_round(s, rounds, round));
    if (!model->place.rank)
        print_rates(model, arguments, rounds);
    TRY(model_start_trace(model, arguments));
    if (arguments->trace)
        TRY(time_round(s, rounds, 0));
    TRY(model_finish_trace(model, arguments));
    return model_save_trace(model, arguments);
}

static f8_status time_tokens(Model *model, const Arguments *arguments) {
    Rounds rounds = {arguments->steps ? arguments->steps : DEFAULT_ROUNDS,
                     arguments->prompt_tokens ? arguments->prompt_tokens : DEFAULT_PROMPT,
                     arguments->new_tokens ? arguments->new_tokens : DEFAULT_NEW_TOKENS};
    Sequence sequence;
    f8_status status = time_rounds(&sequence, model, arguments, &rounds);
    sequence_close(&sequence);
    free(rounds.decode_ms);
    free(rounds.prefill_ms);
    free(rounds.prompt);
    return status;
}

int bench_tokens(const Arguments *arguments) {
    Arguments serving = for_serving(arguments);
    return with_model(&serving, WEIGHTS_OR_INIT, time_tokens);
}
