
#include "api/compile/compile.h"
#include "tests/support/support.h"

static int32_t *number_named(f8_compile_options *options, const char *word) {
    switch (*word) {
    case 'm': return &options->margin;
    case 't': return &options->tp;
    case 'd': return &options->dp;
    case 'c': return &options->overlap_chunks;
    default: return &options->amax_history_len;
    }
}

static bool is_flag(const char *word) {
    const OptionInfo *option = option_table;
    while (option->name && strcmp(option->name, word) != 0)
        option++;
    return option->name && option->type == OPTION_FLAG;
}

f8_compile_options options_of(const char *words) {
    f8_compile_options options = F8_COMPILE_OPTIONS_INIT;
    const char **defines = kept(32 * sizeof *defines);
    const char **frozen = kept(8 * sizeof *frozen), **recomputed = kept(8 * sizeof *recomputed);
    f8_setting *settings = kept(16 * sizeof *settings);
    options.settings = settings;
    options.defines = defines;
    options.freeze = frozen;
    options.recompute = recomputed;
    options.target = "cpu";
    char *rest = text_of("%s", words ? words : "");
    for (char *word; (word = strtok_r(rest, " ", &rest));)
        if (strchr(word, '='))
            defines[options.define_count++] = word;
        else if (!strcmp(word, "train"))
            options.mode = word;
        else if (!strcmp(word, "cpu") || !strcmp(word, "cuda") || !strncmp(word, "sm_", 3))
            options.target = word;
        else if (!strcmp(word, "adamw"))
            options.optimizer = word;
        else if (!strncmp(word, "freeze:", 7))
            frozen[options.freeze_count++] = word + 7;
        else if (!strncmp(word, "recompute:", 10))
            recomputed[options.recompute_count++] = word + 10;
        else if (!strncmp(word, "precision:", 10))
            options.precision = word + 10;
        else if (strstr(word, "_recipe:") || strstr(word, "_type:") || !strncmp(word, "loss_chunks:", 12) ||
                 !strncmp(word, "lora_", 5) || !strncmp(word, "ep:", 3))
            settings[options.setting_count++] =
                (f8_setting){text_of("%.*s", (int)strcspn(word, ":"), word), strchr(word, ':') + 1};
        else if (is_flag(word))
            settings[options.setting_count++] = (f8_setting){word, "1"};
        else if (!strcmp(word, "zero_redundancy"))
            options.zero_redundancy_weights = true;
        else if (!strcmp(word, "floor"))
            options.mx_rounding = word;
        else if (!strcmp(word, "most_recent"))
            options.amax_compute_algo = word;
        else if (!strcmp(word, "sequence"))
            options.sequence_parallel = true;
        else if (strchr(word, ':'))
            *number_named(&options, word) = (int32_t)strtol(strchr(word, ':') + 1, NULL, 10);
        else if (names_find(format_names, word) != NONE)
            options.format = word;
        else
            options.recipe = word;
    return options;
}

f8_plan *compile_spec(const char *spec, const char *options) {
    f8_compile_options parsed = options_of(options);
    f8_plan *plan;
    CHECK(f8_compile_text(spec, "test.f8", &parsed, &plan, error));
    return plan;
}

f8_plan_info figures_of(const char *spec, const char *options) {
    f8_plan *plan = compile_spec(spec, options);
    f8_plan_info info = F8_PLAN_INFO_INIT;
    CHECK(f8_plan_describe(plan, &info, error));
    f8_plan_destroy(plan);
    return info;
}

typedef struct GraphJob {
    CompileRequest request;
    GraphTest *test;
    void *context;
    Diag diag;
} GraphJob;

static Status run_graph_job(Arena *arena, void *context) {
    GraphJob *job = context;
    Compilation c;
    TRY(compilation_start(&c, arena, &job->request, &job->diag));
    c.cx.remarks = (Remarks){arena, "test"};
    job->test(c.forward, &c.cx, job->context);
    return OK;
}

void with_graph(const char *spec, const char *options, GraphTest *test, void *context) {
    GraphJob job = {{"test.f8", {spec, strlen(spec)}}, test, context};
    f8_compile_options given = options_of(options);
    Status status = read_compile_options(&given, &job.request, &job.diag);
    if (status == OK)
        status = arena_run(run_graph_job, &job, &job.diag);
    options_free(&job.request.options);
    cr_assert_eq(status, OK, "%s", job.diag.message);
}

static void keep_dump(void *context, const char *pass, const char *ir) {
    (void)pass;
    *(const char **)context = text_of("%s", ir);
}

const char *dump_after(const char *pass, const char *spec, const char *options) {
    const char *ir = "";
    f8_compile_options parsed = options_of(options);
    parsed.dump_after = pass;
    parsed.dump = keep_dump;
    parsed.dump_context = &ir;
    f8_plan *plan;
    CHECK(f8_compile_text(spec, "test.f8", &parsed, &plan, error));
    f8_plan_destroy(plan);
    return ir;
}

static const char *explain_as(const char *spec, const char *options, f8_explanation kind) {
    f8_plan *plan = compile_spec(spec, options);
    char *text;
    CHECK(f8_plan_explain(plan, kind, &text, error));
    const char *copy = text_of("%s", text);
    f8_text_destroy(text);
    f8_plan_destroy(plan);
    return copy;
}

const char *explain_spec(const char *spec, const char *options) {
    return explain_as(spec, options, F8_EXPLAIN_TEXT);
}

int count_words(const char *text, const char *words) {
    int count = 0;
    for (const char *at = strstr(text, words); at; at = strstr(at + 1, words))
        count++;
    return count;
}

const char *kernels_of(const char *spec, const char *options, const char *list) {
    Json *root = parsed_json(explain_as(spec, options, F8_EXPLAIN_JSON));
    const Json *kernels = json_get(root, list ? list : "kernels");
    cr_assert(json_is_array(kernels));
    const char *text = "";
    for (size_t k = 0; k < json_array_size(kernels); k++) {
        const Json *kernel = json_at(kernels, k), *ops = json_get(kernel, "ops");
        for (size_t i = 0; i < json_array_size(ops); i++)
            text = text_of("%s%s%s", text, i ? " " : "", json_string_value(json_at(ops, i)));
        const char *role = json_string_value(json_get(json_at(json_get(kernel, "gemms"), 0), "role"));
        text = role ? text_of("%s (%s)\n", text, role) : text_of("%s\n", text);
    }
    json_free(root);
    return text;
}
