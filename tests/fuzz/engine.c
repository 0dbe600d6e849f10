/* The engine, under any order of calls with any settings. The input is read as a list of calls, a byte for each choice.
 */
#include <math.h>

#include "tests/fuzz/fuzz.h"

enum { VOCABULARY = 13, MOST_CALLS = 60, MOST_LISTED = 20, MOST_STEPS = 2000 };

typedef struct Session {
    Span input; /* what is left of it */
    f8_engine *engine;
    uint64_t open[MOST_CALLS]; /* by submission: its id until it finishes, and then 0 */
    int submitted;
    f8_error error;
} Session;

static int take(Session *s, int count) {
    if (!s->input.size)
        return 0;
    const unsigned char *bytes = s->input.bytes;
    s->input = (Span){bytes + 1, s->input.size - 1};
    return *bytes % count;
}

static double take_number(Session *s) {
    static const double numbers[] = {0,     0,    0,     1,     0.5,      2,         -1, 1e-320,
                                     1e-40, 1e38, -1e38, 1e308, INFINITY, -INFINITY, NAN};
    return numbers[take(s, COUNT_OF(numbers))];
}

static int32_t take_integer(Session *s) {
    int choice = take(s, 32);
    return choice < 29 ? choice : (int32_t[]){-1, INT32_MIN, INT32_MAX}[choice - 29];
}

static int32_t take_token(Session *s) {
    int choice = take(s, 256);
    return choice < 255 ? choice % VOCABULARY : take_integer(s);
}

static size_t take_tokens(Session *s, int32_t *tokens, int most) {
    int count = take(s, most + 1);
    for (int i = 0; i < count; i++)
        tokens[i] = take_token(s);
    return (size_t)count;
}

static const uint32_t *take_mask(Session *s, uint32_t *mask) {
    *mask = (uint32_t)take(s, 256) * 0x01010101U;
    return take(s, 2) ? mask : NULL;
}

static bool passed(Session *s, f8_status status) {
    return fuzz_accepted((Status)status, s->error.message);
}

static void submit(Session *s) {
    int32_t prompt[MOST_LISTED], ends[2], biased[3];
    uint32_t mask;
    f8_logit_bias bias = {biased};
    f8_sampling sampling = {sizeof sampling, &bias, .end_tokens = ends};
    f8_request request = {sizeof request, prompt, take_tokens(s, prompt, MOST_LISTED), &sampling};
    double *numbers[] = {&sampling.repetition_penalty,
                         &sampling.presence_penalty,
                         &sampling.frequency_penalty,
                         &sampling.top_p,
                         &sampling.min_p,
                         &sampling.temperature};
    int32_t *integers[] = {
        &sampling.no_repeat_ngram_size, &sampling.top_k,      &sampling.min_new_tokens, &sampling.max_new_tokens,
        &sampling.min_length,           &sampling.max_length, &request.top_logprobs,    &request.logprobs,
        &request.score_prompt,          &request.logits};
    for (int i = 0; i < COUNT_OF(numbers); i++)
        *numbers[i] = take_number(s);
    for (int i = 0; i < COUNT_OF(integers); i++)
        *integers[i] = take_integer(s);
    bias.token_count = take_tokens(s, biased, COUNT_OF(biased));
    bias.bias = take_number(s);
    sampling.bias_count = (size_t)take(s, 2);
    sampling.end_token_count = take_tokens(s, ends, COUNT_OF(ends));
    request.mask = take_mask(s, &mask);
    s->submitted += passed(s, f8_engine_submit(s->engine, &request, &s->open[s->submitted], &s->error));
}

static void step(Session *s) {
    fuzz_require(f8_engine_step(s->engine, &s->error) == F8_OK, "a step fails", s->error.message);
    f8_output output = F8_OUTPUT_INIT;
    for (size_t i = 0; f8_engine_output(s->engine, i, &output); i++) {
        int owner = 0;
        while (owner < s->submitted && s->open[owner] != output.request)
            owner++;
        fuzz_require(owner < s->submitted, "an output of no open request", "");
        fuzz_require(output.finish == F8_FINISH_ERROR || (output.token >= 0 && output.token < VOCABULARY),
                     "a token out of range", "");
        s->open[owner] = output.finish ? 0 : output.request;
    }
}

static void make_call(Session *s, f8_weights *weights) {
    uint32_t mask;
    uint64_t *id = &s->open[take(s, s->submitted + 1) % MOST_CALLS];
    switch (take(s, 8)) {
    case 0:
    case 1: submit(s); break;
    case 2: *id = passed(s, f8_engine_cancel(s->engine, *id, &s->error)) ? 0 : *id; break;
    case 3: passed(s, f8_engine_set_mask(s->engine, *id, take_mask(s, &mask), &s->error)); break;
    case 4: f8_weights_changed(weights); break;
    default: step(s);
    }
}

static void drain(Session *s) {
    f8_engine_info info = F8_ENGINE_INFO_INIT;
    for (int steps = 0; f8_engine_describe(s->engine, &info, NULL) == F8_OK && info.running + info.waiting; steps++) {
        fuzz_require(steps < MOST_STEPS, "no progress", "");
        step(s);
    }
    fuzz_require(!info.used_pages, "pages that no request holds", "");
    for (int i = 0; i < s->submitted; i++)
        fuzz_require(!s->open[i], "a request that is lost", "");
}

typedef struct Served {
    f8_plan *plan;
    f8_tensors *params;
} Served;

static const Served *served_model(void) {
    static Served served;
    static const char *const defines[] = {"dtype=f32", "vocab=13",   "hidden=4",    "ffn=4",          "depth=1",
                                          "heads=1",   "kv_heads=1", "head_size=4", "page_size=2",    "max_length=16",
                                          "tokens=5",  "seqs=3",     "wanted=4",    "cache_tokens=20"};
    f8_compile_options options = {sizeof options, .target = "cpu", .recipe = "none", .defines = defines,
                                  .define_count = COUNT_OF(defines)};
    f8_error error;
    fuzz_require(served.plan || (f8_compile_text("import \"fuse8:llama.f8\"\nimport \"fuse8:serving.f8\"\n",
                                                 "served.f8", &options, &served.plan, &error) == F8_OK &&
                                 f8_tensors_create(&served.params, &error) == F8_OK &&
                                 f8_tensors_fill(served.params, served.plan, F8_PARAM, 1, &error) == F8_OK),
                 "no model", error.message);
    return &served;
}

bool fuzz_engine(Span input, UNUSED const char *folder) {
    const Served *served = served_model();
    Session s = {input};
    f8_weights *weights = NULL;
    f8_instance *instance = NULL;
    f8_engine_options options = {sizeof options, take_integer(&s)};
    options.no_prefix_reuse = take(&s, 2);
    if (passed(&s, f8_weights_create(served->params, &weights, &s.error)) &&
        passed(&s, f8_instance_create(served->plan, weights,
                                      &(f8_instance_options){sizeof(f8_instance_options), .threads = 1}, &instance,
                                      &s.error)) &&
        passed(&s, f8_engine_create(instance, &options, &s.engine, &s.error))) {
        for (int calls = 0; calls < MOST_CALLS && s.input.size; calls++)
            make_call(&s, weights);
        drain(&s);
    }
    f8_engine_destroy(s.engine);
    f8_instance_destroy(instance);
    f8_weights_destroy(weights);
    return s.submitted;
}
