/* Which files the commands read, and which they may replace. */
#include <unistd.h>

#include "tests/cli/failure.h"

#define TRAIN "fuse8 train --data tokens --token-type u16 --steps 1 -D batch=1 -D seq=8 --target cpu "

/* The folder `bare` has only a config, and `m` has weights too. */
static void write_folders(void) {
    succeed("mkdir bare m && head -c 4000 /dev/zero > tokens");
    write_text("bare/config.json", "{\"model_type\": \"llama\", \"vocab_size\": 97, \"hidden_size\": 32, "
                                   "\"intermediate_size\": 64, \"num_hidden_layers\": 1, \"num_attention_heads\": 4, "
                                   "\"num_key_value_heads\": 2, \"dtype\": \"bfloat16\"}");
    succeed_on(0, TRAIN "bare --init -o first && cp first/model/* m");
}

TestSuite(files, .init = write_folders, .fini = remove_scratch);

static void expect_weight_near(const char *folder, const char *original) {
    const char *name = "model.layers.0.mlp.up_proj.weight";
    f8_tensor got = tensor_in(load_scratch(folder), name), want = tensor_in(load_scratch(original), name);
    cr_expect_neq(got.dtype, F8_E4M3, "%s", folder);
    /* E4M3 has three bits of mantissa, so it is off by a sixteenth at most. */
    cr_expect_lt(relative_distance(values_of(&got), values_of(&want), f8_tensor_count(&want)), 1.0 / 16, "%s", folder);
}

Test(files, a_trained_folder_has_the_frozen_fp8_weights_that_it_trained_with) {
    succeed_on(0, "fuse8 quantize m -o fp8 && " TRAIN "bare --init --seed 1 -o other");
    succeed_on(0, TRAIN "bare --weights fp8 --freeze '*proj*' -o a");
    expect_weight_near("a/model", "m");
    succeed_on(0, TRAIN "other/model --weights fp8 --freeze '*proj*' -o b");
    expect_weight_near("b/model", "m");
    succeed_on(0, TRAIN "fp8 --freeze '*proj*' -o c");
    expect_weight_near("c/model", "m");
    succeed("! grep -l _scale [abc]/model/model.safetensors");
}

Test(files, no_output_takes_the_place_of_an_input_or_of_another_output) {
    static const struct {
        const char *command;
        int status;
        const char *words;
    } cases[] = {
        {"fuse8 compile m -o m/model.safetensors", 2, "would destroy"},
        {"fuse8 compile m --weights kept/model -o m/model.safetensors", 2, "would destroy"},
        {"fuse8 compile m -o m/tokenizer.json", 2, "would destroy"},
        {"fuse8 compile bare --weights m -o m/tokenizer.json", 2, "would destroy"},
        {"fuse8 explain m --html m/config.json", 2, "would destroy"},
        {"fuse8 run bare --weights m -o ./m/model.safetensors", 2, "would destroy"},
        {"fuse8 audit m --state-in first/checkpoint.safetensors --html first/checkpoint.safetensors", 2,
         "would destroy"},
        {"fuse8 run m --input in -o new --trace ./new", 2, "--trace needs a file of its own"},
        {"fuse8 audit m --budget 1 -o new --html m/../new", 2, "--html needs a file of its own"},
        {TRAIN "bare --weights kept/model -o kept", 1, "would overwrite the model"},
        {TRAIN "bare --weights kept/model/model.safetensors -o kept", 1, "would overwrite the model"},
    };
    succeed("echo {} | tee m/tokenizer.json > first/model/tokenizer.json && mkdir kept && cp -r m kept/model");
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Outcome outcome = shell(cases[i].command);
        cr_expect_eq(outcome.status, cases[i].status, "%s", cases[i].command);
        EXPECT_HAS(outcome.err, cases[i].words);
    }
    succeed("diff -r m first/model && diff -r kept/model first/model");
    succeed_on(0, "fuse8 compile m --target cpu -o m/plan && fuse8 compile m --target cpu -o m/plan");
}

Test(files, a_model_and_a_run_keep_their_files_of_any_name_and_outputs_beside_them_are_written_again) {
    f8_tensors *inputs;
    CHECK(f8_tensors_create(&inputs, error));
    CHECK(f8_tensors_allocate(inputs, "input_ids", &(f8_tensor){NULL, F8_I32, 2, {1, 4}}, error));
    CHECK(f8_tensors_save(inputs, scratch_path("in"), error));
    f8_tensors_destroy(inputs);
    succeed("echo mine > m/tekken.dat && cp m/model.safetensors m/ema && ln -s first/log.csv link && "
            "mkdir before && cp -r m first before");
#define RUN_M "fuse8 run m --target cpu --input in "
    static const char *const refused[] = {RUN_M "-o first/checkpoint.safetensors",
                                          RUN_M "-o out --state-out first/checkpoint.safetensors",
                                          RUN_M "-o out --trace link",
                                          RUN_M "-o m/ema",
                                          "fuse8 compile m -o first/model/model.safetensors",
                                          "fuse8 explain m --html m/tekken.dat"};
    for (int i = 0; i < COUNT_OF(refused); i++)
        expect_failure(refused[i], 2, "would destroy");
    succeed("diff -r m before/m && diff -r first before/first");
    succeed("for in in m m first first; do " RUN_M "-o $in/out --state-out $in/state --trace $in/trace && "
            "fuse8 audit m --input in --budget 1 --no-comparison -o $in/precision --html $in/page || exit 1; done");
}

static void save_vector(const char *file, const char *name) {
    f8_tensors *set;
    CHECK(f8_tensors_create(&set, error));
    CHECK(f8_tensors_allocate(set, name, &(f8_tensor){NULL, F8_F32, 2, {16, 16}}, error));
    CHECK(f8_tensors_save(set, scratch_path(file), error));
    f8_tensors_destroy(set);
}

static void write_small_model(void) {
    succeed("mkdir s");
    write_text("s/part.f8", "layer part(x, w) -> y { y = linear(x, w) }\n");
    write_text("s/m.f8", "import \"part.f8\"\nlayer m(x: f32[16, 16]) -> loss {\n  param w: f32[16, 16]\n"
                         "  loss = reshape(sum(sum(part(x, w)), 0), [])\n}\n");
    write_text("s/index.json", "{\"weight_map\": {\"w\": \"any name\"}}");
    write_text("s/precision", "w rowwise\n");
    save_vector("s/any name", "w");
    save_vector("s/in", "x");
}

#define RUN "fuse8 run s/m.f8 --target cpu --weights s/index.json --input s/in "

Test(files, whatever_was_opened_is_kept_under_any_name_or_link) {
    write_small_model();
    succeed("cp -r s before && ln -s s/part.f8 soft && ln s/in hard && ln -s s other");
    static const char *const commands[] = {
        RUN "-o s/part.f8",
        RUN "-o 's/any name'",
        RUN "-o soft",
        RUN "-o hard",
        RUN "-o out --trace other/index.json",
        RUN "-o out --state-out 's/any name'",
        RUN "-o out --state-in s/in --state-out s/in",
        RUN "--precision s/precision -o other/precision",
        "fuse8 run s/m.f8 --target cpu --init --input /dev/stdin -o s/in < s/in",
        "fuse8 compile s/m.f8 --target cpu -o soft",
        "fuse8 explain s/m.f8 --target cpu --html soft",
        "fuse8 bench s/m.f8 --target cpu --trace soft",
        "fuse8 audit s/m.f8 --init --budget 1 -o soft",
    };
    for (int i = 0; i < COUNT_OF(commands); i++)
        expect_failure(commands[i], 2, "would destroy the input");
    succeed("diff -r s before && ! test -e out");
}

Test(files, an_output_to_a_redirected_stream_keeps_what_the_file_has) {
    write_small_model();
    succeed(RUN "-o out && (echo before && cat out && echo after) >want");
    succeed("(echo before && " RUN "-o /dev/stdout && echo after) >got && cmp got want");
    succeed("echo before >got && " RUN "-o /dev/fd/3 3>>got && echo after >>got && cmp got want");
    expect_failure(RUN "-o /dev/stdout >>s/in", 2, "would destroy the input");
}

Test(files, fp8_state_is_replaced_by_its_successor_and_a_part_of_one_is_reported) {
    write_small_model();
    succeed(RUN "--mode train -o out --state-out state");
    EXPECT_LACKS(succeed(RUN "--mode train -o out --state-in state --state-out ./state").err, "warning");
    expect_failure(RUN "--mode train -o state --state-in state", 2, "would destroy");
    succeed("sed -i 's/w.fp8.input/v.fp8.input/' state");
    EXPECT_HAS(succeed(RUN "--mode train -o out --state-in state").err,
               "lacks 1 of the model's 3 amax histories, such as 'w.fp8.input.amax_history'");
}

Test(files, a_guard_holds_in_the_library_until_it_is_destroyed) {
    const char *config = write_text("notes.json", "{}"), *tokens = scratch_path("tokens");
    f8_file_guard *guard;
    char *text;
    CHECK(f8_file_guard_create(&guard, error));
    CHECK(f8_json_read(config, &text, error));
    CHECK_FAILS(f8_text_save("", config, error), F8_ERROR_IO, "would destroy");
    CHECK(f8_file_guard_add(tokens, error));
    CHECK_FAILS(f8_file_guard_check(scratch_path("m/../tokens"), error), F8_ERROR_IO, "would destroy");
    f8_file_guard_remove(tokens);
    CHECK(f8_text_save("", tokens, error));
    f8_file_guard_destroy(guard);
    CHECK(f8_text_save(text, config, error));
    f8_text_destroy(text);
}

Test(files, text_replaces_no_file_of_a_model_even_without_a_guard) {
    succeed("ln -s m/config.json link && cp m/model.safetensors copy");
    for (const char *const *name = (const char *const[]){"m/config.json", "link", "copy", NULL}; *name; name++)
        CHECK_FAILS(f8_text_save("notes", scratch_path(*name), error), F8_ERROR_IO, "would destroy");
    for (int time = 0; time < 2; time++)
        CHECK(f8_text_save("{\"traceEvents\": []}", scratch_path("m/trace.json"), error));
}

Test(files, text_over_tensors_is_refused_before_the_work) {
    write_small_model();
    succeed("cp m/model.safetensors copy");
    static const char *const commands[] = {"bench s/m.f8 --steps 1 --trace", "explain s/m.f8 --html",
                                           "audit s/m.f8 --init --html", "audit s/m.f8 --init --budget 1 -o"};
    for (int i = 0; i < COUNT_OF(commands); i++) {
        Outcome outcome = shell(text_of("fuse8 %s copy --target cpu", commands[i]));
        cr_expect(outcome.status == 1 && !*outcome.out, "%s: %s", commands[i], outcome.out);
        EXPECT_HAS(outcome.err, "would destroy its tensors");
    }
    succeed("cmp m/model.safetensors copy");
}

Test(files, an_export_does_not_reach_its_source_through_a_link) {
    succeed("mkdir out && ln -s ../m/config.json out/config.json");
    CHECK_FAILS(f8_export(scratch_path("m"), load_scratch("first/model"), scratch_path("out"), error), F8_ERROR_IO,
                "would destroy");
}

Test(files, an_export_replaces_an_earlier_one_and_nothing_of_another_model) {
    write_text("m/tokenizer.json", "{}");
    f8_tensors *weights = load_scratch("m");
    const char *folder = scratch_path("m"), *out = scratch_path("out");
    static const char *const others[][2] = {
        {"cp first/checkpoint.safetensors out/model.safetensors", "model.safetensors"},
        {"cp first/model/* out", "model.safetensors"}, /* an export of a folder with no tokenizer */
        {"echo {} > out/model.safetensors.index.json", "index.json"},
        {"echo {} > out/config.json", "config.json"},
        {"echo {} > out/generation_config.json", "generation_config.json"},
        {"echo [] > out/tokenizer.json", "tokenizer.json"},
        {"echo {} > out/chat_template.json", "chat_template.json"},
        {"mkdir out/additional_chat_templates", "additional_chat_templates"},
    };
    for (int i = 0; i < COUNT_OF(others); i++) {
        succeed(text_of("mkdir out && %s && cp -r out before", others[i][0]));
        CHECK_FAILS(f8_export(folder, weights, out, error), F8_ERROR_IO, others[i][1]);
        succeed("diff -r before out && rm -r before out");
    }
    static const char *const changes[] = {"mkdir out && echo x > out/notes", "rm out/model.safetensors",
                                          "echo {} > out/tokenizer_config.json"};
    for (int i = 0; i < COUNT_OF(changes); i++) {
        succeed(changes[i]);
        CHECK(f8_export(folder, weights, out, error));
    }
    succeed("test -e out/notes && test -e out/tokenizer_config.json");
}

Test(files, an_export_keeps_a_trained_model_and_what_was_edited) {
    f8_tensors *weights = load_scratch("m");
    const char *folder = scratch_path("m"), *out = scratch_path("out");
    CHECK_FAILS(f8_export(folder, weights, scratch_path("first/model"), error), F8_ERROR_IO, "model.safetensors");
    succeed("mkdir out m/additional_chat_templates && echo mine > out/README.md && cd m && "
            "echo {} | tee README.md generation_config.json additional_chat_templates/tools.jinja");
    CHECK_FAILS(f8_export(folder, weights, out, error), F8_ERROR_IO, "README.md");
    succeed("grep mine out/README.md && cd out && mkdir additional_chat_templates && "
            "mv README.md additional_chat_templates/default.jinja");
    CHECK_FAILS(f8_export(folder, weights, out, error), F8_ERROR_IO, "default.jinja");
    succeed("rm -r out/*");
    static const char *const edited[] = {"README.md", "config.json", "generation_config.json",
                                         "additional_chat_templates/tools.jinja"};
    for (int i = 0; i < COUNT_OF(edited); i++) {
        CHECK(f8_export(folder, weights, out, error));
        succeed(text_of("echo mine > out/%s", edited[i]));
        CHECK_FAILS(f8_export(folder, weights, out, error), F8_ERROR_IO, "move that away");
        succeed(text_of("grep mine out/%s && rm out/%s", edited[i], edited[i]));
    }
}

Test(files, params_that_were_trained_as_another_model_are_not_exported) {
    const char *defines[] = {"theta=10000", "theta=5"}, *folder = scratch_path("m");
    for (int i = 0; i < COUNT_OF(defines); i++) {
        f8_compile_options options = {sizeof options,       .mode = "train",        .target = "cpu",
                                      .optimizer = "adamw", .defines = &defines[i], .define_count = 1};
        f8_plan *plan;
        f8_tensors *trained;
        f8_weights *weights;
        f8_instance *instance;
        CHECK(f8_compile(folder, &options, &plan, error));
        CHECK(f8_weights_create(load_scratch("m"), &weights, error));
        CHECK(f8_instance_create(plan, weights, NULL, &instance, error));
        CHECK(f8_tensors_create(&trained, error));
        CHECK(f8_instance_gather(instance, "model.norm.weight", NULL, trained, error));
        f8_instance_destroy(instance);
        f8_weights_destroy(weights);
        f8_plan_destroy(plan);
        if (i)
            CHECK_FAILS(f8_export(folder, trained, scratch_path("out"), error), F8_ERROR_UNSUPPORTED, "5 by -D");
        else
            CHECK(f8_export(folder, trained, scratch_path("out"), error));
        f8_tensors_destroy(trained);
    }
}

Test(files, a_nan_that_no_step_would_meet_is_refused_before_the_first) {
    f8_tensors *weights = load_scratch("m");
    f8_tensor table = tensor_in(weights, "model.embed_tokens.weight");
    ((uint16_t *)table.data)[f8_tensor_count(&table) - 1] = 0x7fc0;
    CHECK(f8_tensors_save(weights, scratch_path("m/model.safetensors"), error));
    expect_failure(TRAIN "m -o run", 1, "the starting weight 'model.embed_tokens.weight' holds nan");
    expect_failure(TRAIN "m -o run --freeze '*embed*'", 1, "the starting weight");
    succeed("! test -e run");
}

Test(files, the_folders_end_token_holds_beside_other_weights) {
    const char *command =
        "fuse8 generate m --target cpu --prompt 1 --generate 4 --weights first/model/model.safetensors";
    long first = strtol(succeed_on(0, command).out, NULL, 10);
    write_text("m/generation_config.json", text_of("{\"eos_token_id\": %ld}", first));
    cr_expect_str_eq(succeed_on(0, command).out, text_of("%ld\n", first));
}

Test(files, a_checkpoint_serves_as_the_weights_of_a_folder) {
    succeed(TRAIN "m --weights first/checkpoint.safetensors -o next");
}

Test(files, a_pointer_of_git_lfs_is_named_and_not_copied) {
    write_text("m/tokenizer.json", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n");
    expect_failure("fuse8 quantize m -o fp8", 1, "m/tokenizer.json is a Git LFS pointer");
    expect_failure("fuse8 generate m --target cpu < m/tokenizer.json", 1, "the prompt is a Git LFS pointer");
    expect_failure("fuse8 compile m --precision m/tokenizer.json -o plan", 1, "Git LFS pointer");
    expect_failure(TRAIN "m -o run", 1, "m/tokenizer.json is a Git LFS pointer");
    succeed("mv m/tokenizer.json m/logo.png && " TRAIN "m -o run --resume && test -e run/model/config.json");
}

Test(files, a_model_after_two_dashes_can_have_any_name) {
    EXPECT_HAS(succeed("mv m ./-h && fuse8 import -- -h").out, "const hidden = 32");
}

Test(files, an_option_that_would_do_nothing_says_so) {
    Outcome outcome = shell(TRAIN "m -o out --validation-batches 2");
    cr_expect_eq(outcome.status, 2);
    EXPECT_HAS(outcome.err, "--validation-batches needs data to validate on");
    EXPECT_HAS(succeed("fuse8 explain m --target cpu --emit-cuda sources").err, "without --emit-cuda\n");
    write_text("c.f8", "const a = 1\nconst b = a\nconst c = 2\nconst d = c\nconst e = 3\nconst f = e\n"
                       "layer g(x: f32[2]) -> y { y = x * b * d }\n");
    EXPECT_HAS(succeed("fuse8 compile c.f8 --target cpu -o p -D a=2 -D c=3 -D d=4 -D e=5 --sequence-parallel").err,
               "the plan does the same without -D c, -D e, --sequence-parallel\n");
    const char *compile = "fuse8 compile m --target cpu -o p --fp8-margin 1 --no-fast-accum --fp8-recipe";
    EXPECT_HAS(succeed(text_of("%s rowwise", compile)).err, "without --fp8-margin\n");
    cr_expect_null(strstr(succeed(text_of("%s delayed", compile)).err, "warning"));
}

Test(files, each_option_that_has_no_effect_is_named) {
    write_text("plain.f8", "layer g(x: f32[2]) -> y { y = x * 2 }\n");
    write_text("one.f8", "layer g(x: f32[2, 32]) -> y {\n  param w: f32[32, 32]\n  y = linear(x, w)\n}\n");
    succeed("fuse8 quantize m -o alone --weights-only");
    static const char *const cases[][2] = {
        {"plain.f8 --fp8-recipe mxfp8 --zero-redundancy-weights --health",
         "--fp8-recipe, --zero-redundancy-weights, --health"},
        {"one.f8 --tp 2 --functional", "--functional, --tp"},
        {"plain.f8 --weights-only", "--weights-only"},
        {"one.f8 --quantize-head --no-use-gmm-fp8 --zero-redundancy-weights --health",
         "--no-use-gmm-fp8, --quantize-head"},
        {"m --weights-only --quantize-head --no-use-gmm-fp8", "--no-use-gmm-fp8"},
        {"alone --fp8-format e4m3", "--fp8-format"}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        EXPECT_HAS(succeed(text_of("fuse8 compile --target cpu -o p %s", cases[i][0])).err,
                   text_of("the same without %s\n", cases[i][1]));
    const char *err = succeed(TRAIN "m -o run --lr-schedule constant --min-lr 0 --warmup 1 --timeout 5 --health "
                                    "--validation tokens --validate-every 2 --validation-batches 1")
                          .err;
    static const char *const flags[] = {"--min-lr", "--warmup", "--timeout", "--health", "--validate-every"};
    for (int i = 0; i < COUNT_OF(flags); i++)
        EXPECT_HAS(err, text_of("%s has no effect", flags[i]));

    f8_plan *plan;
    f8_plan_info info = F8_PLAN_INFO_INIT;
    f8_compile_options options = {sizeof options, .target = "cpu", .dump_after = "all"};
    CHECK(f8_compile(scratch_path("one.f8"), &options, &plan, error));
    CHECK(f8_plan_describe(plan, &info, error));
    cr_expect_str_eq(info.unused_options, "dump_after");
    f8_plan_destroy(plan);
}

Test(files, the_seed_of_a_run_decides_its_dropout) {
    write_text("drop.f8", "layer g() -> y {\n  param w: f32[4, 64] = 1\n  y = dropout(w, 0.5)\n}\n");
    f8_tensors *inputs;
    CHECK(f8_tensors_create(&inputs, error));
    static float ones[4 * 64];
    for (int i = 0; i < COUNT_OF(ones); i++)
        ones[i] = 1;
    CHECK(f8_tensors_put(inputs, "y.grad", &(f8_tensor){ones, F8_F32, 2, {4, 64}}, error));
    CHECK(f8_tensors_put(inputs, "w", &(f8_tensor){ones, F8_F32, 2, {4, 64}}, error));
    CHECK(f8_tensors_save(inputs, scratch_path("in"), error));
    f8_tensors_destroy(inputs);
    const char *run = "fuse8 run drop.f8 --target cpu --weights in --input in";
    for (int seed = 0; seed < 3; seed++)
        EXPECT_LACKS(succeed(text_of("%s --mode train --seed %d -o %d", run, seed / 2, seed)).err, "no effect");
    succeed("cmp 0 1 && ! cmp 0 2");
    EXPECT_HAS(succeed(text_of("%s --seed 1 -o out", run)).err, "--seed has no effect");
}

Test(files, an_output_that_is_not_finite_is_named) {
    write_text("ids.f8", "const dtype = f32\nconst by = 1\nlayer f(x: dtype[2, 3]) -> y { y = x / by }\n");
    f8_tensors *inputs;
    CHECK(f8_tensors_create(&inputs, error));
    float x[] = {1, 2, 3, 4, 5, 6e4F};
    CHECK(f8_tensors_put(inputs, "x", &(f8_tensor){x, F8_F32, 2, {2, 3}}, error));
    CHECK(f8_tensors_save(inputs, scratch_path("x"), error));
    f8_tensors_destroy(inputs);
    for (const char *const *type = (const char *const[]){"f32", "bf16", "f16", NULL}; *type; type++) {
        const char *run = text_of("fuse8 run ids.f8 --target cpu --input x -o y -D dtype=%s", *type);
        cr_expect_null(strstr(succeed(run).err, "warning"));
        EXPECT_HAS(succeed(text_of("%s -D by=1e-34", run)).err, "the output 'y' holds an infinity or a NaN");
    }
}

Test(files, a_copy_has_the_named_chat_templates_and_no_other_subfolder) {
    succeed("mkdir m/original m/additional_chat_templates && echo x > m/additional_chat_templates/tools.jinja && "
            "cp -r m fp8.1-0.partial && fuse8 quantize m -o fp8 && " TRAIN "m -o run");
    succeed("for copy in fp8 run/model; do diff -r m/additional_chat_templates $copy/additional_chat_templates && "
            "! test -e $copy/original || exit 1; done; ! test -e fp8.1-0.partial");
}

static void expect_forward_after(const char *command, f8_status wanted) {
    f8_plan *plan;
    f8_tensors *borrowed;
    f8_weights *weights;
    f8_instance *instance;
    succeed("cp 's/any name' w && cp s/in x && touch -d yesterday w x");
    f8_tensor w = tensor_in(load_scratch("w"), "w"), x = tensor_in(load_scratch("x"), "x");
    CHECK(f8_compile(scratch_path("s/m.f8"), &(f8_compile_options){sizeof(f8_compile_options), .target = "cpu"}, &plan,
                     error));
    CHECK(f8_tensors_create(&borrowed, error));
    CHECK(f8_tensors_put(borrowed, "w", &w, error));
    CHECK(f8_weights_create(borrowed, &weights, error));
    CHECK(f8_instance_create(plan, weights, NULL, &instance, error));
    CHECK(f8_instance_bind(instance, "x", &x, error));
    CHECK(f8_forward(instance, NULL, error));
    succeed(command);
    f8_error failure;
    cr_expect_eq(f8_forward(instance, NULL, &failure), wanted, "%s", command);
    if (wanted != F8_OK)
        EXPECT_HAS(failure.message, "was changed after its tensors were loaded");

    w = tensor_in(load_scratch("s/any name"), "w"), x = tensor_in(load_scratch("s/in"), "x");
    CHECK(f8_tensors_put(borrowed, "w", &w, error));
    CHECK(f8_instance_bind(instance, "x", &x, error));
    CHECK(f8_forward(instance, NULL, error));
    f8_instance_destroy(instance);
    f8_weights_destroy(weights);
    f8_tensors_destroy(borrowed);
    f8_plan_destroy(plan);
}

Test(files, a_mapped_file_may_be_replaced_but_not_changed) {
    write_small_model();
    expect_forward_after("cp s/in w", F8_ERROR_IO);
    expect_forward_after(": > w", F8_ERROR_IO);
    expect_forward_after(": > x", F8_ERROR_IO);
    expect_forward_after("cp s/in new && mv new w", F8_OK);
    expect_forward_after("chmod 600 w && ln w link && rm x", F8_OK);

    f8_tensors *loaded = load_scratch("first/model");
    succeed(": > first/model/model.safetensors");
    CHECK_FAILS(f8_tensors_save(loaded, scratch_path("new"), error), F8_ERROR_IO, "was changed");
    CHECK_FAILS(f8_export(scratch_path("m"), loaded, scratch_path("new"), error), F8_ERROR_IO, "was changed");
}

Test(files, a_plan_is_not_saved_over_what_it_was_compiled_from) {
    write_small_model();
    f8_compile_options options = {sizeof options, .target = "cpu"};
    static const struct {
        const char *model, *weights, *output;
    } cases[] = {{"m", NULL, "m/config.json"},
                 {"m", NULL, "m/model.safetensors"},
                 {"s/m.f8", NULL, "s/part.f8"},
                 {"s/m.f8", "s/index.json", "s/any name"}};
    f8_plan *plan;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        options.weights = cases[i].weights ? load_scratch(cases[i].weights) : NULL;
        cr_assert_eq(chdir(scratch_path("")), 0);
        CHECK(f8_compile(cases[i].model, &options, &plan, error));
        cr_assert_eq(chdir("/"), 0);
        CHECK_FAILS(f8_plan_save(plan, scratch_path(cases[i].output), error), F8_ERROR_IO, "would destroy");
        CHECK(f8_plan_save(plan, scratch_path("plan"), error));
        f8_plan_destroy(plan);
    }
    CHECK(f8_compile(scratch_path("plan"), NULL, &plan, error));
    CHECK(f8_plan_save(plan, scratch_path("plan"), error));
    f8_plan_destroy(plan);
}

Test(files, tensors_are_saved_to_the_file_that_they_came_from) {
    f8_tensors *loaded = load_scratch("m");
    for (int i = 0; i < 2; i++)
        CHECK(f8_tensors_save(loaded, scratch_path("m/model.safetensors"), error));
    expect_weight_near("m", "first/model");
}

Test(files, no_save_replaces_a_file_of_a_model_even_if_it_was_not_loaded) {
    write_text("index.json", "{\"weight_map\": {\"model.norm.weight\": \"loose\"}}");
    succeed(
        "ln -s m/config.json alias && cp m/model.safetensors loose && echo {} > blob && ln -s ../blob m/vocab.json && "
        "mkdir m/additional_chat_templates other && echo x | tee m/additional_chat_templates/a other/old && "
        "cp blob other/config.json && cp -r m before");
    f8_tensors *tensors = load_scratch("index.json");
    f8_plan *plan;
    CHECK(f8_compile(scratch_path("bare"), &(f8_compile_options){sizeof(f8_compile_options), .target = "cpu"}, &plan,
                     error));
    static const char *const kept_files[] = {"m/config.json", "alias", "m/vocab.json", "m/additional_chat_templates/a"};
    for (int i = 0; i < COUNT_OF(kept_files); i++) {
        CHECK_FAILS(f8_tensors_save(tensors, scratch_path(kept_files[i]), error), F8_ERROR_IO, "would destroy");
        CHECK_FAILS(f8_plan_save(plan, scratch_path(kept_files[i]), error), F8_ERROR_IO, "would destroy");
    }
    CHECK_FAILS(f8_tensors_save(tensors, scratch_path("index.json"), error), F8_ERROR_IO, "would destroy");
    CHECK_FAILS(f8_plan_save(plan, scratch_path("loose"), error), F8_ERROR_IO, "would destroy its tensors");
    CHECK(f8_plan_save(plan, scratch_path("other/old"), error));
    f8_plan_destroy(plan);
    succeed("diff -r m before");
}
