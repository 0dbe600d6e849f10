/* Each test goes over the whole table of compile options, so a new row is tested as soon as it is written. */
#include "api/compile/compile.h"
#include "tests/cli/failure.h"

TestSuite(options, .fini = remove_scratch);

static const char spec[] = "const width = 32\n"
                           "layer inner(x: f32[4, width]) -> y {\n"
                           "  param w: f32[width, width]\n"
                           "  y = gelu(linear(x, w))\n"
                           "}\n"
                           "layer model(x: f32[4, width]) -> y {\n"
                           "  y = inner(inner(x, name = \"a\"), name = \"b\")\n"
                           "}\n";

static const char precision[] = "a.w blockwise\n";

/* A value other than the default. No row says what a list or a file holds, so this does. */
static const char *sample_of(const OptionInfo *option) {
    static const char *const known[][2] = {
        {"define", "width=64"}, {"freeze", "a.w"}, {"recompute", "a"}, {"target", "cpu"}};
    for (int i = 0; i < COUNT_OF(known); i++)
        if (!strcmp(option->name, known[i][0]))
            return known[i][1];
    Phrase usual = option_text(&default_options, option);
    int number = (int)strtol(usual.text, NULL, 10), word = 0;
    switch (option->type) {
    case OPTION_FLAG: return "1";
    case OPTION_INTEGER: return text_of("%d", number < option->most ? number + 1 : number - 1);
    case OPTION_WORD:
        while (!*option->words[word] || !strcmp(option->words[word], usual.text))
            word++;
        return option->words[word];
    case OPTION_LIST: return "*";
    case OPTION_PATH: return write_text("precision", precision);
    }
    return NULL;
}

static const char *value_in(const f8_plan *plan, const OptionInfo *option) {
    const Options *options = &((const Plan *)plan)->options;
    if (option->type == OPTION_LIST) {
        const Strings *list = OPTION_FIELD(const Strings, options, option);
        return list->count == 1 ? list->items[0] : text_of("%d values", list->count);
    }
    if (option->type == OPTION_PATH)
        return OPTION_FIELD(const SourceFile, options, option)->text;
    return text_of("%s", option_text(options, option).text);
}

static bool needs_rank(const char *name) {
    return !strcmp(name, "lora_alpha") || !strcmp(name, "lora_targets");
}

static f8_status compile_with(f8_compile_options options, const char *name, const char *value, f8_plan **plan,
                              f8_error *error) {
    options.settings = (f8_setting[]){{name, value}, {"lora_rank", "2"}};
    options.setting_count = 1 + needs_rank(name);
    return f8_compile_text(spec, "m.f8", &options, plan, error);
}

static void expect_same_plan(const f8_plan *a, const f8_plan *b, const char *what) {
    size_t a_size, b_size;
    const void *a_bytes = f8_plan_bytes(a, &a_size), *b_bytes = f8_plan_bytes(b, &b_size);
    cr_expect(a_size == b_size && !memcmp(a_bytes, b_bytes, a_size), "%s", what);
}

/* Some options are only for inference and some only for training, and some do nothing on one rank. */
static const char *compile_sample(const OptionInfo *option, f8_plan **plan) {
    f8_compile_options options = {sizeof options, .target = "cpu", .tp = 2};
    if (compile_with(options, option->name, sample_of(option), plan, NULL) == F8_OK)
        return "infer";
    options.mode = "train";
    CHECK(compile_with(options, option->name, sample_of(option), plan, error));
    return "train";
}

Test(options, each_is_stored_in_a_plan_and_restored) {
    for (const OptionInfo *option = option_table; option->name; option++) {
        f8_plan *made, *loaded;
        compile_sample(option, &made);
        CHECK(f8_plan_save(made, scratch_path("p"), error));
        CHECK(f8_plan_load(scratch_path("p"), &loaded, error));
        cr_expect_str_eq(value_in(loaded, option), option->type == OPTION_PATH ? precision : sample_of(option), "%s",
                         option->name);
        Plan *rebuilt;
        Diag diag;
        diag_init(&diag);
        cr_assert_eq(rebuild_plan(&((Plan *)loaded)->source, &rebuilt, &diag), OK, "%s", diag.message);
        expect_same_plan(made, (f8_plan *)rebuilt, option->name);
        plan_destroy(rebuilt);
        f8_plan_destroy(loaded);
        f8_plan_destroy(made);
    }
}

Test(options, each_is_a_flag_of_the_command) {
    const char *help = succeed("fuse8 compile --help").out;
    write_text("m.f8", spec);
    for (const OptionInfo *option = option_table; option->name; option++) {
        EXPECT_HAS(help, text_of("  %s %s", option->flag, option->operand ? option->operand : ""));
        EXPECT_HAS(help, option->help);
        f8_plan *want, *got;
        const char *mode = compile_sample(option, &want);
        succeed(text_of("fuse8 compile m.f8 -o p --target cpu --tp 2 --mode %s %s %s %s", mode,
                        needs_rank(option->name) ? "--lora-rank 2" : "", option->flag,
                        option->type == OPTION_FLAG ? "" : text_of("'%s'", sample_of(option))));
        CHECK(f8_plan_load(scratch_path("p"), &got, error));
        expect_same_plan(got, want, option->flag);
        f8_plan_destroy(got);
        f8_plan_destroy(want);
    }
    EXPECT_HAS(help, "infer (default), train or serve");
    EXPECT_HAS(help, "from 1 to 1048576 (default: 1024)");
}

static void expect_refused(const char *name, const char *value) {
    CHECK_FAILS(compile_with(options_of(""), name, value, &(f8_plan *){NULL}, error), F8_ERROR_OPTION,
                text_of("the option %s must be", name));
}

Test(options, each_refuses_a_bad_value_by_name) {
    for (const OptionInfo *option = option_table; option->name; option++) {
        if (option->type == OPTION_LIST || option->type == OPTION_PATH)
            continue;
        expect_refused(option->name, "");
        expect_refused(option->name, "1x");
        expect_refused(option->name, " 1");
        expect_refused(option->name, "99999999999999999999");
        expect_refused(option->name, text_of("%lld", option->least - 1LL));
        expect_refused(option->name, text_of("%lld", option->most + 1LL));
    }
    f8_plan *plan;
    CHECK_FAILS(compile_with(options_of(""), "no_fues", "1", &plan, error), F8_ERROR_OPTION, "did you mean 'no_fuse'?");
    CHECK_FAILS(compile_with(options_of(""), "no_fuse", NULL, &plan, error), F8_ERROR_ARGUMENT, "setting 0");
    write_text("m.f8", spec);
    expect_failure("fuse8 compile m.f8 -o p --fp8-margin 65", 2, "margin must be a whole number from 0 to 64");
}

Test(options, names_and_flags_differ) {
    /* A plan's other settings share the names' space. */
    static const char *const taken[] = {"file",
                                        "origin",
                                        "summary",
                                        "scales_span_tokens",
                                        "context_limit",
                                        "follows_checkpoint",
                                        "stored_weights",
                                        "summary_facts",
                                        "follows_input_casts",
                                        NULL};
    for (const OptionInfo *option = option_table; option->name; option++) {
        cr_expect_eq(names_find(taken, option->name), NONE, "%s", option->name);
        for (const OptionInfo *other = option + 1; other->name; other++)
            cr_expect_str_neq(option->flag, other->flag);
    }
}

Test(options, a_setting_comes_after_the_fields) {
    f8_plan *plan;
    CHECK(compile_with(options_of("no_fuse"), "no_fuse", "false", &plan, error));
    cr_expect_not(((Plan *)plan)->options.no_fuse);
    f8_plan_destroy(plan);
    CHECK(compile_with(options_of("width=8"), "define", "width=16", &plan, error));
    cr_expect_eq(((Plan *)plan)->options.define.count, 2);
    cr_expect_str_eq(options_defined(&((Plan *)plan)->options, "width"), "16");
    CHECK(f8_plan_save(plan, scratch_path("p"), error));
    f8_plan_destroy(plan);
    f8_compile_options options = {sizeof options, .settings = &(f8_setting){"strict", "1"}, .setting_count = 1};
    CHECK_FAILS(f8_compile(scratch_path("p"), &options, &plan, error), F8_ERROR_OPTION, "already compiled");
}

Test(options, a_plan_with_a_bad_value_is_refused) {
    f8_plan *plan = compile_spec(spec, "margin:9");
    size_t size;
    const void *bytes = f8_plan_bytes(plan, &size);
    char *image = memcpy(kept(size), bytes, size), *setting = image + sizeof(PlanHeader);
    while (strcmp(setting, "margin=9") != 0)
        setting += strlen(setting) + 1;
    setting[strlen("margin=")] = 'x';
    ((PlanHeader *)image)->checksum = plan_checksum(image, size);
    CHECK_FAILS(f8_plan_load_bytes(image, size, &(f8_plan *){NULL}, error), F8_ERROR_FORMAT, "the option margin");
    f8_plan_destroy(plan);
}
