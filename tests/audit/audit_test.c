/* The audit's figures and verdicts, against faults that are planted and errors that are measured apart. */

#include "tests/cli/failure.h"

TestSuite(audit, .fini = remove_scratch);

static const char stack_spec[] =
    "const dtype = bf16\nconst quiet = 1.0\ndim tokens <= 96\n"
    "layer mlp(x, weight) -> y {\n"
    "  param gain: dtype[64] = 1\n  param up: dtype[128, 64]\n  param down: dtype[64, 64]\n"
    "  h = swiglu(linear(rmsnorm(x, gain), up))\n"
    "  y = x + linear(h, down) * weight\n}\n"
    "layer stack(x: dtype[tokens, 64]) -> y {\n  y = x\n  for i in 0..8 {\n"
    "    y = mlp(y, if i == 5 { quiet } else { 1.0 }, name = \"layers.{i}\")\n  }\n}\n";

static f8_audit *audit_of(const Run *run, f8_audit_options options) {
    options.size = sizeof options;
    options.threads = 1;
    f8_audit *audit;
    CHECK(f8_audit_create(run->plan, run->params, run->inputs, &options, &audit, error));
    return audit;
}

static Json *parsed(f8_audit *audit) {
    char *text;
    CHECK(f8_audit_report(audit, F8_EXPLAIN_JSON, &text, error));
    Json **report = kept(sizeof(Json *));
    *report = parsed_json(text);
    f8_text_destroy(text);
    f8_audit_destroy(audit);
    return *report;
}

static Json *report_of(const Run *run) {
    return parsed(audit_of(run, (f8_audit_options){.no_comparison = true}));
}

/* Keys and indices, separated by dots. */
static Json *field(Json *value, const char *path) {
    char *rest = text_of("%s", path);
    for (char *key; (key = strtok_r(rest, ".", &rest));) {
        size_t index = strtoul(key, NULL, 10);
        cr_assert(index < json_array_size(value) || json_has(value, key), "the report has no %s", path);
        value = json_is_array(value) ? json_at(value, index) : json_get(value, key);
    }
    return value;
}

static double number(Json *value, const char *path) {
    cr_assert(json_is_number(field(value, path)), "%s is not a number", path);
    return json_number_value(field(value, path));
}

#define EXPECT_WORD(report, path, word) cr_expect_str_eq(json_string_value(field(report, path)), word)

static void expect_near(double got, double want, double share, const char *what) {
    cr_expect(fabs(got - want) <= share * fabs(want), "%s is %g, and should be near %g", what, got, want);
}

static void set_one(Run *run, const char *name, int64_t index, double value) {
    double *values = values_named(run, name);
    values[index] = value;
    set_values(run, name, values);
}

Test(audit, an_outlier_and_an_underflowing_gradient_are_each_named_first) {
    Run *sound = run_open((Run){stack_spec, "train delayed"});
    Json *report = report_of(sound);
    cr_expect(!field(report, "first_bad.forward") && !field(report, "first_bad.backward"));
    cr_expect(!field(report, "first_nonfinite"));

    /* Layer 2 gets a channel that its weights ignore, and layer 5's gradient falls far below its history. */
    Run *run = run_open((Run){stack_spec, "train delayed"}),
        *faded = run_open((Run){stack_spec, "train delayed quiet=1e-10"});
    for (int i = 0; i < 2; i++) {
        set_one(i ? run : faded, "layers.2.gain", 7, 1e6);
        for (int row = 0; row < 128; row++)
            set_one(i ? run : faded, "layers.2.up", row * 64 + 7, 0);
    }
    run_step(run);
    f8_tensors *state;
    CHECK(f8_tensors_create(&state, error));
    CHECK(f8_instance_read_state(run->instance, state, error));
    report = parsed(audit_of(faded, (f8_audit_options){.state = state, .no_comparison = true}));
    EXPECT_WORD(report, "first_bad.forward.linear", "layers.2.up");
    EXPECT_WORD(report, "first_bad.forward.tensor", "input");
    EXPECT_WORD(report, "first_bad.forward.layer", "layers.2");
    cr_expect_eq(number(report, "first_bad.forward.line"), 8);
    EXPECT_WORD(report, "first_bad.backward.linear", "layers.5.down");
    EXPECT_WORD(report, "first_bad.backward.tensor", "grad_output");
    EXPECT_HAS(json_string_value(field(report, "first_bad.backward.why")), "underflows");
    cr_expect(number(report, "gemms.4.operands.0.share") > 0.8, "the outlier's cast is most of the error");
    cr_expect(json_is_true(field(report, "layers.2.forward.is_first_bad")) &&
              number(report, "layers.5.backward.most_underflow") > 0.5);
    f8_tensors_destroy(state);
    run_close(faded);
    run_close(run);
    run_close(sound);
}

Test(audit, a_gradient_that_f16_loses_before_any_cast_is_named) {
    Run *run = run_open((Run){stack_spec, "train none dtype=f16 quiet=1e-9"});
    Json *report = report_of(run);
    cr_expect(!field(report, "first_bad.forward"));
    EXPECT_WORD(report, "first_bad.backward.linear", "layers.5.down");
    EXPECT_HAS(json_string_value(field(report, "first_bad.backward.why")), "before any cast");
    run_close(run);
}

Test(audit, the_first_nan_or_inf_is_traced_to_its_op) {
    const char *spec = "const dtype = f16\nlayer f(x: dtype[16, 32]) -> y {\n  param w: dtype[32, 32]\n"
                       "  h = exp(x)\n  y = linear(h, w)\n}\n";
    Run *run = run_open((Run){spec, "train tensorwise"});
    set_one(run, "x", 40, 20); /* the cast saturates the infinity, so the result hides it */
    Json *report = report_of(run);
    EXPECT_WORD(report, "first_nonfinite.value", "inf");
    EXPECT_WORD(report, "first_nonfinite.op", "exp");
    cr_expect(number(report, "first_nonfinite.line") == 4 && json_is_false(field(report, "first_nonfinite.in_twin")));
    set_one(run, "x", 40, 0);
    set_one(run, "y.grad", 3, NAN);
    report = report_of(run);
    EXPECT_WORD(report, "first_nonfinite.name", "y.grad");
    EXPECT_WORD(report, "first_nonfinite.stage", "backward");
    cr_expect(json_is_true(field(report, "first_nonfinite.in_twin")));
    f8_audit *audit;
    CHECK_FAILS(f8_audit_create(run->plan, run->params, run->inputs,
                                &(f8_audit_options){sizeof(f8_audit_options), .budget = 1}, &audit, error),
                F8_ERROR_DATA, "even in FP32");
    run_close(run);
}

static double error_against(const Run *run, const Run *exact, const char *name) {
    f8_tensor tensor = tensor_of(run, name);
    return relative_distance(values_of(&tensor), values_named(exact, name), f8_tensor_count(&tensor));
}

/* A lone linear in FP32 has no error but that of its GEMMs, which the audit's own casts must then repeat. */
Test(audit, each_gemm_has_the_noise_that_the_plan_gives_it) {
    static const char *const recipes[] = {
        "delayed",   "tensorwise hif8", "rowwise",
        "blockwise", "mxfp8 floor",     "mxfp8-32x32",
        "mxfp4",     "nvfp4",           "nvfp4 dgrad_recipe:delayed wgrad_recipe:mxfp8"};
    for (int i = 0; i < 2 * COUNT_OF(recipes); i++) {
        const char *spec = i % 2 ? grouped_spec : linear_spec,
                   *options = text_of("train %s k=200 n=140", recipes[i / 2]);
        Run *run = run_open((Run){spec, options}), *exact = run_open((Run){spec, "train none k=200 n=140"});
        scale_values(run, "bias", 0);
        scale_values(exact, "bias", 0);
        Json *report = report_of(run);
        run_step(run);
        run_step(exact);
        static const char *const products[] = {"y", "x.grad", "weight.grad"};
        for (int role = 0; role < GEMM_ROLE_COUNT; role++) {
            bool has_other_draws = role != GEMM_FPROP && !strcmp(recipes[i / 2], "nvfp4");
            expect_near(pow(10, number(report, text_of("gemms.%d.snr_db", role)) / -20),
                        error_against(run, exact, products[role]), has_other_draws ? 0.03 : 1e-3, options);
        }
        cr_expect(!field(report, "first_bad.forward") && !field(report, "first_bad.backward"), "%s", options);
        expect_near(number(report, "error.results"), error_against(run, exact, "y"), 1e-5, options);
        run_close(run);
        run_close(exact);
    }
}

Test(audit, nvfp4_infers_with_a_global_scale_for_each_row_or_a_static_one) {
    const char *cases[] = {"nvfp4", text_of("precision:%s", write_text("static", "weight nvfp4 input_amax=1.5"))};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Run *run = run_open((Run){linear_spec, cases[i]}), *exact = run_open((Run){linear_spec, "none"});
        scale_values(run, "bias", 0);
        scale_values(exact, "bias", 0);
        Json *report = report_of(run);
        run_step(run);
        run_step(exact);
        expect_near(pow(10, number(report, "gemms.0.snr_db") / -20), error_against(run, exact, "y"), 1e-4, cases[i]);
        EXPECT_WORD(report, "gemms.0.operands.0.format", "e2m1");
        run_close(run);
        run_close(exact);
    }
}

static void store_in_fp8(f8_tensors *weights, const char *name, const char *scale_name, int64_t scale_count) {
    f8_tensor codes = {NULL, F8_E4M3, 2, {32, 32}}, scales = {NULL, F8_F32, scale_count > 1 ? 2 : 0, {scale_count, 1}};
    CHECK(f8_tensors_allocate(weights, name, &codes, error));
    CHECK(f8_tensors_allocate(weights, scale_name, &scales, error));
    for (int i = 0; i < 32 * 32; i++)
        ((uint8_t *)codes.data)[i] = (uint8_t)(i * 37 % 101 + i % 3 / 2 * 128);
    for (int64_t i = 0; i < scale_count; i++)
        ((float *)scales.data)[i] = 0.013F * (float)(i + 1);
}

Test(audit, a_checkpoint_is_audited_as_its_plan_runs_it) {
    write_text("m.f8", "layer m(x: f32[8, 32]) -> y {\n  param a.weight: f32[32, 32]\n  param b.weight: f32[32, 32]\n"
                       "  param c.weight: f32[32, 32]\n  y = linear(x, a.weight) + linear(x, b.weight) + "
                       "linear(x, c.weight)\n}\n");
    f8_tensors *weights, *inputs;
    f8_plan *plan;
    CHECK(f8_tensors_create(&weights, error));
    CHECK(f8_tensors_create(&inputs, error));
    store_in_fp8(weights, "a.weight", "a.weight_scale", 32);
    store_in_fp8(weights, "b.weight", "b.weight_scale", 1);
    float input_scale = 0.002F, wide[32 * 32] = {1, 2};
    CHECK(f8_tensors_put(weights, "b.input_scale", &(f8_tensor){&input_scale, F8_F32}, error));
    CHECK(f8_tensors_put(weights, "c.weight", &(f8_tensor){wide, F8_F32, 2, {32, 32}}, error));
    CHECK(f8_tensors_save(weights, scratch_path("w"), error));
    CHECK(f8_compile(scratch_path("m.f8"), &(f8_compile_options){sizeof(f8_compile_options), .target = "cpu"}, &plan,
                     error));
    CHECK(f8_tensors_fill(inputs, plan, F8_INPUT, 0, error));
    CHECK(f8_tensors_save(inputs, scratch_path("in"), error));
    f8_plan_destroy(plan);
    f8_tensors_destroy(inputs);
    f8_tensors_destroy(weights);

#define STORED " m.f8 --target cpu --weights w --input in "
    succeed("fuse8 run" FP32_SUMS STORED "-o got && fuse8 run" STORED "--fp8-recipe none -o want");
    f8_tensor got = tensor_in(load_scratch("got"), "y"), want = tensor_in(load_scratch("want"), "y");
    Json *report = parsed_json(succeed("fuse8 audit" STORED "--json").out);
    expect_near(number(report, "error.results"), relative_distance(values_of(&got), values_of(&want), 8L * 32), 1e-4,
                "the error");
    EXPECT_WORD(report, "gemms.0.recipe", "rowwise");
    EXPECT_WORD(report, "gemms.1.recipe", "tensorwise");
    EXPECT_WORD(report, "gemms.2.recipe", "none");
    cr_expect_lt(number(report, "gemms.1.snr_db"), number(report, "gemms.0.snr_db") - 10, "the static scale clips");
    json_free(report);
}

Test(audit, shares_count_what_underflows_and_saturates) {
    const char *file = write_text("static", "weight tensorwise input_amax=1");
    Run *run = run_open((Run){linear_spec, text_of("precision:%s k=100 tokens=10", file)});
    double x[1000] = {0};
    for (int i = 0; i < 500; i++)
        x[i] = i < 20 ? 2 : i < 120 ? 1e-7 : 0.5;
    set_values(run, "x", x);
    Json *input = field(report_of(run), "gemms.0.operands.0");
    cr_expect(number(input, "amax") == 2 && number(input, "saturated") == 0.02 && number(input, "underflow") == 0.2);
    expect_near(number(input, "snr_db"), 10 * log10((20 * 4 + 380 * 0.25) / 20), 1e-5, "the SNR");
    run_close(run);
}

Test(audit, an_own_error_is_what_the_linear_alone_does_to_the_result) {
    Run *run = run_open((Run){stack_spec, "tensorwise dtype=f32"}),
        *exact = run_open((Run){stack_spec, "none dtype=f32"});
    Json *report = report_of(run);
    run_step(exact);
    for (int site = 0; site < 16; site += 5) {
        Json *gemm = field(report, text_of("gemms.%d", site));
        const char *file = write_text("alone", text_of("%s tensorwise", json_string_value(field(gemm, "linear"))));
        Run *alone = run_open((Run){stack_spec, text_of("none dtype=f32 precision:%s", file)});
        run_step(alone);
        expect_near(number(gemm, "own_error"), error_against(alone, exact, "y"), 0.2, "an own error");
        run_close(alone);
    }
    run_close(exact);
    run_close(run);
}

/* Attention mixes the tokens, and E5M2 makes the error of the gradients mostly backward's own. */
Test(audit, the_estimates_add_up_to_the_measured_errors) {
    Run *run = run_open((Run){language_model_spec, "train tensorwise"}),
        *block = run_open((Run){block_spec, "rowwise"});
    Json *report = report_of(run);
    double share = number(report, "estimated_error.gradients") / number(report, "error.gradients");
    cr_expect(share > 0.5 && share < 1, "backward's casts explain %g of the gradients' error", share);
    report = parsed(audit_of(block, (f8_audit_options){.measure = "kl"}));
    expect_near(number(report, "estimated_error.results"), number(report, "error.results"), 0.3, "the KL divergence");
    cr_expect_eq(json_array_size(field(report, "recipes")), 8);
    cr_expect_eq(number(report, "recipes.0.error.results"), 0, "FP32 without FP8 is the twin itself");
    EXPECT_WORD(report, "recipes.2.recipe", "rowwise");
    cr_expect_eq(number(report, "recipes.2.error.results"), number(report, "error.results"));
    run_close(block);
    run_close(run);
}

Test(audit, experts_keep_their_routing_while_sensitivities_are_found) {
    Run *run = run_open((Run){experts_spec, "train tensorwise"});
    Json *report = report_of(run);
    expect_near(number(report, "estimated_error.results"), number(report, "error.results"), 0.2, "the results' error");
    expect_near(number(report, "estimated_error.gradients"), number(report, "error.gradients"), 0.4, "the gradients'");
    run_close(run);
}

Test(audit, the_gradient_of_a_computed_weight_is_followed_to_its_param) {
    Run *run = run_open((Run){"layer f(x: f32[48, 64]) -> y {\n  param w: f32[64, 64]\n  y = linear(x, w * 50) / 50\n}",
                              "train tensorwise"});
    Json *report = report_of(run);
    expect_near(number(report, "estimated_error.gradients"), number(report, "error.gradients"), 0.15, "the estimate");
    run_close(run);
}

Test(audit, fast_sums_cost_more_on_a_long_axis) {
    Run *run = run_open((Run){linear_spec, "train tensorwise k=2048 n=32 tokens=32"});
    Json *report = report_of(run);
    cr_expect(json_is_true(field(report, "gemms.0.fast_accum")) && json_is_false(field(report, "gemms.1.fast_accum")));
    cr_expect(number(report, "gemms.0.precise_accum_snr_db") > number(report, "gemms.0.fast_accum_snr_db") + 10);
    cr_expect_eq(number(report, "gemms.1.precise_accum_snr_db"), number(report, "gemms.1.fast_accum_snr_db"));
    run_close(run);
}

Test(audit, a_budget_for_inference_measures_no_scale_over_a_batch) {
    const char *cases[][2] = {{"cpu", " rowwise\n"}, {"weights_only", " tensorwise\n"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Run *run = run_open((Run){stack_spec, text_of("%s dtype=f32", cases[i][0])});
        f8_audit *audit = audit_of(run, (f8_audit_options){.budget = 10, .no_comparison = true});
        CHECK(f8_audit_save_precision(audit, scratch_path("chosen"), error));
        const char *text = read_file(scratch_path("chosen"), NULL);
        cr_expect_eq(count_words(text, cases[i][1]), count_words(text, "layers."), "%s", text);
        EXPECT_HAS(text, "layers.");
        f8_audit_destroy(audit);
        run_close(run);
    }
}

Test(audit, a_budget_spends_on_the_linear_that_needs_it) {
    Run *run = run_open((Run){stack_spec, "tensorwise dtype=f32"}),
        *exact = run_open((Run){stack_spec, "none dtype=f32"});
    scale_values(run, "layers.6.down", 30);
    scale_values(exact, "layers.6.down", 30);
    double all = number(report_of(run), "error.results");
    f8_audit *audit =
        audit_of(run, (f8_audit_options){.budget = 0.9 * all, .static_scales = true, .no_comparison = true});
    CHECK(f8_audit_save_precision(audit, scratch_path("chosen"), error));
    Json *report = parsed(audit);
    cr_expect(number(report, "precision.fp8_share") > 0.6 && number(report, "precision.fp8_share") < 1);
    const char *text = read_file(scratch_path("chosen"), NULL);
    EXPECT_HAS(text, "layers.7.down  tensorwise");
    EXPECT_HAS(text, " input_amax=");
    EXPECT_HAS(text, "layers.6.up    none\n");

    Run *chosen = run_open((Run){stack_spec, text_of("dtype=f32 precision:%s", scratch_path("chosen"))});
    scale_values(chosen, "layers.6.down", 30);
    run_step(chosen);
    run_step(exact);
    cr_expect(error_against(chosen, exact, "y") <= 0.9 * all);
    expect_near(number(report, "precision.error"), error_against(chosen, exact, "y"), 0.01, "the reported error");
    run_close(chosen);
    run_close(exact);
    run_close(run);
}

static Json *choice_of(const Run *run, f8_audit_options options) {
    options.no_comparison = true;
    return field(parsed(audit_of(run, options)), "precision");
}

Test(audit, a_budget_of_error_takes_fp4_only_if_asked) {
    Run *run = run_open((Run){stack_spec, "rowwise tokens=16"}),
        *narrow = run_open((Run){stack_spec, "nvfp4 tokens=16"});
    cr_expect_eq(number(choice_of(run, (f8_audit_options){.budget = 10}), "linears.rowwise"), 16);
    cr_expect_eq(number(choice_of(run, (f8_audit_options){.budget = 10, .fp4 = 1}), "linears.mxfp4"), 16);
    cr_expect_eq(number(choice_of(narrow, (f8_audit_options){.budget = 10}), "linears.nvfp4"), 16);
    cr_expect_eq(number(choice_of(narrow, (f8_audit_options){.budget = 10, .fp4 = -1}), "fp4_share"), 0);
    double between = number(report_of(narrow), "error.results") / 2;
    Json *mixed = choice_of(narrow, (f8_audit_options){.budget = between});
    cr_expect(number(mixed, "error") <= between && number(mixed, "fp4_share") > 0 && number(mixed, "fp8_share") > 0);
    run_close(narrow);
    run_close(run);
}

static int64_t weight_bytes_under(const char *options) {
    return figures_of(stack_spec, options).weight_bytes;
}

Test(audit, a_budget_of_bytes_is_spent_where_the_error_is) {
    Run *run = run_open((Run){stack_spec, "none tokens=16"});
    scale_values(run, "layers.6.down", 30);
    const int64_t least = weight_bytes_under("mxfp4"), most = weight_bytes_under("none"),
                  smallest_move = (int64_t)64 * 64;
    const int64_t budgets[] = {least, least * 5 / 4, weight_bytes_under("rowwise"), most};
    double last_error = INFINITY;
    for (int i = 0; i < COUNT_OF(budgets); i++) {
        Json *choice = choice_of(run, (f8_audit_options){.budget_bytes = budgets[i]});
        const char *text = json_string_value(field(choice, "file"));
        int64_t bytes = weight_bytes_under(text_of("precision:%s", write_text("chosen", text)));
        cr_expect(bytes <= budgets[i] && bytes > budgets[i] - 2 * smallest_move, "%s", text);
        cr_expect_eq(number(choice, "weight_bytes"), bytes);
        cr_expect_lt(number(choice, "error"), last_error);
        last_error = number(choice, "error");
        EXPECT_LACKS(text, "tensorwise");
        if (i == 2)
            cr_expect(strstr(text, "layers.6.up    none\n") && number(choice, "fp4_share") > 0, "%s", text);
    }
    f8_audit *audit;
    f8_audit_options options = {sizeof options, .threads = 1, .budget_bytes = least - 1};
    CHECK_FAILS(f8_audit_create(run->plan, run->params, run->inputs, &options, &audit, error), F8_ERROR_DATA,
                text_of("(%lld bytes)", (long long)least));
    run_close(run);
}

static const char *text_of_report(const f8_audit *audit, f8_explanation kind) {
    char *text;
    CHECK(f8_audit_report(audit, kind, &text, error));
    const char *copy = text_of("%s", text);
    f8_text_destroy(text);
    return copy;
}

Test(audit, the_text_starts_with_the_conclusion_and_has_the_worst_rows) {
    Run *run = run_open((Run){stack_spec, "tensorwise"});
    set_one(run, "layers.2.gain", 7, 1e6);
    for (int row = 0; row < 128; row++)
        set_one(run, "layers.2.up", row * 64 + 7, 0);
    f8_audit *audit = audit_of(run, (f8_audit_options){0});
    const char *brief = text_of_report(audit, F8_EXPLAIN_TEXT), *full = text_of_report(audit, F8_EXPLAIN_FULL_TEXT);
    Json *report = parsed(audit);
    const char *conclusion = json_string_value(field(report, "conclusion"));
    cr_expect(strstr(brief, conclusion) == brief && strstr(full, conclusion) == full);
    cr_expect_eq(count_words(conclusion, "\n"), 7, "%s", conclusion);
    EXPECT_HAS(conclusion, text_of("the results is %.3g.\n", number(report, "error.results")));
    EXPECT_HAS(conclusion, json_string_value(field(report, "findings")));
    EXPECT_HAS(conclusion, "Costliest in forward: layers.2.up, with 9");
    EXPECT_HAS(conclusion, "Recipes, best first: none ");
    EXPECT_HAS(conclusion, text_of(", tensorwise %.3g, mxfp4 ", number(report, "error.results")));
    EXPECT_HAS(conclusion, "keep layers.2.up out of FP8");
    cr_expect(count_words(brief, "\nfprop ") == 5 && count_words(full, "\nfprop ") == 16);
    EXPECT_HAS(brief, "\nfprop layers.2.up ");
    EXPECT_HAS(brief, "11 of the 16 GEMMs are left out, 0 of them with a bad tensor");
    EXPECT_LACKS(full, "left out");
    run_close(run);

    run = run_open((Run){stack_spec, "none"});
    EXPECT_HAS(json_string_value(field(report_of(run), "conclusion")), "What to do: give a recipe to audit");
    run_close(run);
}

Test(audit, a_page_folds_a_long_table) {
    write_text("m.f8", stack_spec);
    succeed("sed -i 's/0\\.\\.8/0..20/' m.f8 && fuse8 audit m.f8 --init --target cpu --threads 1 -D tokens=8 "
            "--no-comparison --html page.html");
    char *page = text_of("%s", read_file(scratch_path("page.html"), NULL)), *all = strstr(page, "All 20 rows");
    cr_assert(all && strstr(page, "What to do: ") < strstr(page, "<table>"));
    *all = '\0';
    int shown = count_words(page, "<td>layers.");
    cr_expect(shown >= 4 && shown <= 12, "%d rows are shown", shown);
    cr_expect_geq(count_words(all + 1, "<td class=\"figure\""), 20 * 3);
}

Test(audit, the_command_reports_chooses_and_refuses) {
    write_text("m.f8", stack_spec);
    Outcome outcome =
        succeed("fuse8 compile m.f8 --mode train --target cpu -o m.f8plan && "
                "fuse8 audit m.f8plan --init --threads 1 --budget 0.005 -o chosen --html page.html --all-rows && "
                "fuse8 explain m.f8 --target cpu --mode train --precision chosen");
    EXPECT_HAS(outcome.err, "the data are random");
    EXPECT_HAS(read_file(scratch_path("page.html"), NULL), "<td>layers.7<td class=\"place\">m.f8:8");
    for (const char *const *words =
             (const char *const[]){"wgrad layers.0.up", "m.f8:8", "mxfp8-32x32", "First to go bad in backward: none",
                                   "Linears chosen:", "the precision file asks", NULL};
         *words; words++)
        EXPECT_HAS(outcome.out, *words);
    static const struct {
        const char *options, *words;
        int status;
    } cases[] = {
        {"--init --budget 1e-9 -o never", "cannot be met", 1},
        {"--init --budget 0 -o never", "above 0", 2},
        {"--init --budget-bytes 0.05MB -o never", "50000 bytes cannot be met", 1},
        {"--init --budget-bytes 64KiB --no-fp4 -o never", "65536 bytes cannot be met", 1},
        {"--init --budget-bytes 12XB -o never", "such as 120MB", 2},
        {"--init --budget-bytes 1GB --budget 1 -o never", "either", 2},
        {"--init --budget-bytes 1GB --mode train -o never", "only for inference", 2},
        {"--init --fp4", "so they need one", 2},
        {"--init --budget 0.1", "give it with -o", 2},
        {"--init --storable", "so it needs one", 2},
        {"--init -o never", "needs --budget", 2},
        {"--init --mode train --static-scales -o never", "only for inference", 2},
        {"--init --measure snr", "relative or kl", 2},
        {"--precision chosen --budget 1 -o chosen", "would destroy", 2},
        {"", "the weights have no", 1},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_failure(text_of("fuse8 audit m.f8 --target cpu --threads 1 --no-comparison %s", cases[i].options),
                       cases[i].status, cases[i].words);
    cr_expect_neq(shell("test -e never").status, 0);
}
