/* The tensors of a model folder: each is used as transformers would use it, or refused by name. */
#include "tests/support/support.h"

TestSuite(pretrained, .fini = remove_scratch);

#define TABLE "model.embed_tokens.weight"
#define HEAD "lm_head.weight"
#define TIED ", \"tie_word_embeddings\": true"
#define RUN "fuse8 run . --target cpu --input ids.safetensors --output out.safetensors"

static void write_config(const char *settings) {
    write_text("config.json", text_of("{\"model_type\": \"llama\", \"vocab_size\": 19, \"hidden_size\": 8, "
                                      "\"intermediate_size\": 12, \"num_hidden_layers\": 2, "
                                      "\"num_attention_heads\": 2, \"max_position_embeddings\": 4%s}",
                                      settings));
}

static f8_plan *compile_folder(const char *options) {
    f8_compile_options chosen = options_of(options);
    f8_plan *plan;
    CHECK(f8_compile(scratch_path(""), &chosen, &plan, error));
    return plan;
}

static f8_tensors *filled(const f8_plan *plan, f8_role role) {
    f8_tensors *tensors;
    CHECK(f8_tensors_create(&tensors, error));
    CHECK(f8_tensors_fill(tensors, plan, role, 1, error));
    return *(f8_tensors **)kept(sizeof(void *)) = tensors;
}

/* Random weights for a folder that has none yet, and ids for RUN. */
static f8_tensors *start_folder(const char *settings) {
    write_config(settings);
    f8_plan *plan = compile_folder("none");
    CHECK(f8_tensors_save(filled(plan, F8_INPUT), scratch_path("ids.safetensors"), error));
    f8_tensors *weights = filled(plan, F8_PARAM);
    f8_plan_destroy(plan);
    return weights;
}

/* A view in which names that start with `from` start with `to`, or with NULL are left out. */
static f8_tensors *renamed(const f8_tensors *tensors, const char *from, const char *to) {
    f8_tensors *view;
    CHECK(f8_tensors_create(&view, error));
    const char *name;
    for (size_t i = 0; (name = f8_tensors_name(tensors, i)); i++) {
        f8_tensor tensor = tensor_in(tensors, name);
        bool matches = !strncmp(name, from, strlen(from));
        if (!matches || to)
            CHECK(f8_tensors_put(view, matches ? text_of("%s%s", to, name + strlen(from)) : name, &tensor, error));
    }
    return *(f8_tensors **)kept(sizeof(void *)) = view;
}

static f8_tensors *with_copy(const f8_tensors *tensors, const char *name, const char *of) {
    f8_tensors *view = renamed(tensors, "", "");
    f8_tensor tensor = tensor_in(tensors, of);
    CHECK(f8_tensors_put(view, name, &tensor, error));
    return view;
}

static void store(const f8_tensors *weights) {
    CHECK(f8_tensors_save(weights, scratch_path("model.safetensors"), error));
}

/* A checksum of the logits. */
static const char *logits_of(const f8_tensors *weights) {
    if (weights)
        store(weights);
    Outcome outcome = succeed(RUN " && cksum out.safetensors");
    EXPECT_LACKS(outcome.err, "warning");
    return outcome.out;
}

static void expect_refusal(const char *command, const char *words) {
    Outcome outcome = shell(command);
    cr_expect_eq(outcome.status, 1, "%s: %s", command, outcome.err);
    EXPECT_HAS(outcome.err, words);
}

Test(pretrained, a_tied_table_is_found_under_each_of_its_names) {
    f8_tensors *weights = start_folder(TIED);
    const char *want = logits_of(weights);
    cr_expect_str_eq(logits_of(renamed(weights, TABLE, HEAD)), want);
    cr_expect_str_eq(logits_of(renamed(weights, "model.", "")), want);
    cr_expect_str_eq(logits_of(with_copy(weights, HEAD, TABLE)), want);
    EXPECT_HAS(succeed("fuse8 import .").out, "const tied_head = true");
}

Test(pretrained, a_stored_head_that_differs_is_not_tied) {
    f8_tensors *weights = start_folder("");
    const char *want = logits_of(weights);
    write_config(TIED);
    cr_expect_str_eq(logits_of(NULL), want);
    EXPECT_HAS(succeed("fuse8 quantize . -o narrow && fuse8 import narrow").out, "const tied_head = false");

    store(renamed(weights, HEAD, NULL));
    CHECK(f8_tensors_save(weights, scratch_path("both.safetensors"), error));
    expect_refusal("fuse8 compile . --target cpu -o tied.f8plan && fuse8 run tied.f8plan --weights both.safetensors "
                   "--input ids.safetensors --output out.safetensors",
                   "tie_word_embeddings");
}

Test(pretrained, given_weights_take_the_names_of_the_folder) {
    f8_tensors *weights = start_folder("");
    const char *want = logits_of(weights);
    CHECK(f8_tensors_save(renamed(weights, "model.", ""), scratch_path("bare.safetensors"), error));
    cr_assert_str_neq(logits_of(with_copy(weights, TABLE, HEAD)), want);
    cr_expect_str_eq(succeed(RUN " --weights bare.safetensors && cksum out.safetensors").out, want);
}

Test(pretrained, a_live_instance_refuses_an_added_tensor_that_it_would_not_use) {
    store(start_folder(TIED));
    f8_plan *plan = compile_folder("none");
    f8_tensor ids = tensor_in(filled(plan, F8_INPUT), "input_ids");
    const char *names[] = {"module." TABLE, HEAD}, *causes[] = {"has no param for", "ties the two"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        f8_tensors *set = load_scratch("");
        f8_weights *weights;
        f8_instance *instance;
        CHECK(f8_weights_create(set, &weights, error));
        CHECK(f8_instance_create(plan, weights, NULL, &instance, error));
        CHECK(f8_instance_bind(instance, "input_ids", &ids, error));
        CHECK(f8_forward(instance, NULL, error));
        f8_tensor zeros = tensor_in(set, TABLE);
        CHECK(f8_tensors_allocate(set, names[i], &zeros, error));
        CHECK_FAILS(f8_forward(instance, NULL, error), F8_ERROR_TENSOR, causes[i]);
        f8_instance_destroy(instance);
        f8_weights_destroy(weights);
    }
    f8_plan_destroy(plan);
}

Test(pretrained, a_live_instance_checks_each_folder_that_is_loaded) {
    store(start_folder(TIED));
    succeed("mkdir tied rope && mv config.json model.safetensors tied");
    store(start_folder(", \"rope_theta\": 50"));
    succeed("cp config.json model.safetensors rope");
    write_config("");
    f8_plan *plan = compile_folder("none");
    f8_tensors *set;
    f8_tensor ids = tensor_in(filled(plan, F8_INPUT), "input_ids");
    f8_weights *weights;
    f8_instance *instance;
    CHECK(f8_tensors_create(&set, error));
    CHECK(f8_tensors_load(set, scratch_path(""), error));
    CHECK(f8_weights_create(set, &weights, error));
    CHECK(f8_instance_create(plan, weights, NULL, &instance, error));
    CHECK(f8_instance_bind(instance, "input_ids", &ids, error));
    const char *folders[] = {"rope", "tied"}, *causes[] = {"theta", "ties the head"};
    for (int i = 0; i < 4; i++) {
        f8_error refusal;
        CHECK(f8_tensors_load(set, scratch_path(folders[i % 2]), error));
        if (i >= 2)
            f8_weights_changed(weights);
        for (int attempt = 0; attempt < 2; attempt++) {
            cr_assert_eq(f8_forward(instance, NULL, &refusal), F8_ERROR_TENSOR);
            EXPECT_HAS(refusal.message, causes[i % 2]);
        }
        f8_instance *second;
        cr_assert_eq(f8_instance_create(plan, weights, NULL, &second, &refusal), F8_ERROR_TENSOR);
        CHECK(f8_tensors_load(set, scratch_path(""), error));
        CHECK(f8_forward(instance, NULL, error));
    }
    f8_instance_destroy(instance);
    f8_weights_destroy(weights);
    f8_tensors_destroy(set);
    f8_plan_destroy(plan);
}

#define SCALED ", \"rope_theta\": 100, \"rope_scaling\": {\"type\": \"linear\", \"factor\": 2}"

Test(pretrained, weights_from_the_folder_of_another_model_are_refused) {
    store(start_folder(SCALED));
    succeed("mkdir scaled && cp config.json model.safetensors scaled");
    write_config(", \"dtype\": \"bfloat16\", \"attention_dropout\": 0.5, \"num_key_value_heads\": 2");
    succeed("mkdir same bare mistral && for d in same bare mistral; do cp model.safetensors $d; done && "
            "cp config.json same && sed s/llama/mistral/ config.json > mistral/config.json");
    write_config("");
    succeed(RUN " --weights same --weights bare --weights scaled/model.safetensors");
    succeed(RUN " --weights scaled -D theta=7 -D rope_scaling=linear -D rope_factor=2");
    expect_refusal(RUN " --weights scaled --weights same",
                   "scaled describes another model: theta is 100.0 there and 10000.0 in the plan, rope_scaling is");
    expect_refusal("fuse8 compile . --target cpu --weights mistral -o p.f8plan", "model_type is mistral there");

    f8_plan *plan = compile_folder("none");
    f8_weights *weights;
    f8_instance *instance;
    CHECK(f8_weights_create(load_scratch("scaled"), &weights, error));
    CHECK_FAILS(f8_instance_create(plan, weights, NULL, &instance, error), F8_ERROR_TENSOR, "theta is 100.0 there");
    f8_weights_destroy(weights);
    f8_plan_destroy(plan);
}

#define TRAIN "fuse8 train m --target cpu --data text --token-type u8 --steps 1 -o run "

Test(pretrained, training_refuses_a_model_that_its_export_would_not_be) {
    store(start_folder(""));
    succeed("mkdir m && mv config.json model.safetensors m && printf '\\1\\2\\3%.0s' 1 2 3 4 5 6 7 8 > text");
    expect_refusal(TRAIN "-D theta=100.0", "theta is 10000.0 there and 100.0 by -D; set that in config.json");
    expect_refusal(TRAIN "-D depth=1", "depth is 2 there and 1 by -D");
    succeed("test ! -e run && " TRAIN "-D theta=5 -D theta=1e4 -D rope_scaling=default -D seq=3 -D dtype=bf16 "
            "-D attention_dropout=0.1 -D padding_row=1 && test -e run/model/config.json");
}

Test(pretrained, the_config_can_name_the_file_and_the_weights_their_type) {
    f8_tensors *weights = start_folder("");
    for (size_t i = 0; i < f8_tensors_count(weights); i++)
        CHECK(f8_tensors_convert(weights, f8_tensors_name(weights, i), F8_BF16, error));
    const char *want = logits_of(weights);
    EXPECT_HAS(succeed("fuse8 import . && mv model.safetensors tuned.safetensors").out, "const dtype = bf16");
    write_config(", \"transformers_weights\": \"tuned.safetensors\"");
    cr_expect_str_eq(logits_of(with_copy(weights, HEAD, TABLE)), want);
    CHECK(f8_export(scratch_path(""), weights, scratch_path("copy"), error));
    EXPECT_LACKS(read_file(scratch_path("copy/config.json"), NULL), "transformers_weights");
    write_config(", \"transformers_weights\": \"../tuned.safetensors\"");
    expect_refusal(RUN, "transformers_weights");
}

Test(pretrained, a_tensor_that_would_be_left_out_is_refused_unless_it_is_harmless) {
    f8_tensors *weights = start_folder("");
    const char *want = logits_of(weights), *any = "model.norm.weight";
    cr_expect_str_eq(logits_of(with_copy(weights, "model.layers.1.self_attn.rotary_emb.inv_freq", any)), want);
    succeed(RUN " -D depth=1");
    write_bytes("tokens", (const char[]){1, 2, 3, 4, 5, 6, 7, 8, 9}, 9);
    succeed("fuse8 train . --target cpu --data tokens --token-type u8 --steps 1 -o run && " RUN
            " --weights run/checkpoint.safetensors");

    f8_plan *plan = compile_folder("none");
    static const char *const strays[] = {"model.layers.0.self_attn.q_proj.bias", "model.norm.wieght",
                                         "model.layers.2.input_layernorm.weight", "score.weight"};
    for (int i = 0; i < COUNT_OF(strays); i++) {
        f8_weights *shared;
        f8_instance *instance;
        CHECK(f8_weights_create(with_copy(weights, strays[i], any), &shared, error));
        CHECK_FAILS(f8_instance_create(plan, shared, NULL, &instance, error), F8_ERROR_TENSOR, strays[i]);
        f8_weights_destroy(shared);
    }
    f8_plan_destroy(plan);
    write_text("adapter_config.json", "{}");
    expect_refusal(RUN, "adapter_config.json");
}

Test(pretrained, no_weight_of_a_checkpoint_is_drawn_at_random) {
    f8_tensors *weights = start_folder("");
    succeed(RUN " --init");
    write_text("pytorch_model.bin", "");
    expect_refusal(RUN " --init", "pytorch_model.bin");
    store(renamed(weights, HEAD, NULL));
    expect_refusal(RUN " --init", "no '" HEAD "'");
    store(renamed(weights, "", "module."));
    expect_refusal(RUN " --init", "'module.");
    store(renamed(weights, "model.norm.", "model.nrom."));
    expect_refusal("fuse8 import . > m.f8 && fuse8 run m.f8 --target cpu --init --weights model.safetensors "
                   "--input ids.safetensors --output out.safetensors",
                   "'model.norm.weight' would be drawn at random");
}

Test(pretrained, export_refuses_other_names_and_values_out_of_range) {
    f8_tensors *weights = start_folder(TIED ", \"dtype\": \"float16\"");
    const char *folder = scratch_path(""), *output = scratch_path("copy"), *gain = "model.norm.weight";
    CHECK_FAILS(f8_export(folder, renamed(weights, gain, NULL), output, error), F8_ERROR_TENSOR, gain);
    CHECK_FAILS(f8_export(folder, with_copy(weights, "extra", gain), output, error), F8_ERROR_TENSOR, "extra");
    store(weights);
    CHECK_FAILS(f8_export(folder, renamed(weights, gain, "_orig_mod.model.norm.weight"), output, error),
                F8_ERROR_TENSOR, "did you mean 'model.norm.weight'");
    CHECK(f8_tensors_convert(weights, gain, F8_F32, error));
    float *values = tensor_in(weights, gain).data;
    static const float bad[] = {7e4F, NAN};
    for (int i = 0; i < COUNT_OF(bad); i++) {
        values[3] = bad[i];
        CHECK_FAILS(f8_export(folder, weights, output, error), F8_ERROR_TENSOR, "too large for f16");
    }
    succeed("test ! -e copy");
    values[3] = 6e4F;
    CHECK(f8_export(folder, with_copy(weights, HEAD, TABLE), output, error));
}

Test(pretrained, export_starts_anew_only_if_the_folder_has_no_safetensors) {
    f8_tensors *weights = start_folder("");
    const char *folder = scratch_path(""), *output = scratch_path("copy");
    write_text("pytorch_model.bin", "");
    CHECK(f8_export(folder, weights, output, error));
    store(weights);
    succeed("sed -i '1s/\"F32\"/\"C64\"/' model.safetensors");
    CHECK_FAILS(f8_export(folder, weights, output, error), F8_ERROR_UNSUPPORTED, "dtype C64");
    store(weights);
    write_text("adapter_config.json", "{}");
    CHECK_FAILS(f8_export(folder, weights, output, error), F8_ERROR_UNSUPPORTED, "give the model that it adapts");
}

Test(pretrained, weights_that_leave_little_of_the_folders_are_refused) {
    f8_tensors *weights = start_folder(""), *headless = renamed(weights, HEAD, NULL);
    store(weights);
    CHECK(f8_tensors_save(headless, scratch_path("tied.st"), error));
    CHECK(f8_tensors_save(renamed(weights, "model.layers.1.", NULL), scratch_path("shallow.st"), error));
    CHECK(f8_tensors_save(renamed(headless, TABLE, NULL), scratch_path("body.st"), error));
    CHECK(f8_tensors_save(renamed(weights, "model.", NULL), scratch_path("head.st"), error));
    expect_refusal(RUN " --weights tied.st", "replace 20 of the folder's 21, but not '" HEAD "'");
    expect_refusal(RUN " --weights shallow.st", "but not 'model.layers.1.");
    expect_refusal(RUN " --weights body.st", "nor 1 more");
    CHECK_FAILS(f8_export(scratch_path(""), headless, scratch_path("copy"), error), F8_ERROR_TENSOR, HEAD);
    succeed(RUN " --weights head.st && " RUN " --weights tied.st --weights head.st && " RUN
                " --weights . --weights tied.st && " RUN " --weights shallow.st -D depth=1");
}

Test(pretrained, a_checkpoint_runs_only_beside_the_frozen_weights_of_its_run) {
    store(start_folder(""));
    succeed("mkdir m && cp config.json model.safetensors m && printf '\\1\\2\\3%.0s' 1 2 3 4 5 6 7 8 > text && " TRAIN
            "--lr 0.1 && mv run first && " TRAIN "--weights first/model --freeze '*embed*' && mv run second");
    const char *words = "'" TABLE "' has other values";
    expect_refusal(RUN " --weights second/checkpoint.safetensors", words);
    expect_refusal(TRAIN "--weights second/checkpoint.safetensors", words);
    CHECK_FAILS(f8_export(scratch_path("m"), load_scratch("second/checkpoint.safetensors"), scratch_path("out"), error),
                F8_ERROR_TENSOR, words);
    succeed(RUN " --weights second/model && mv out.safetensors want && " RUN
                " --weights first/model --weights second/checkpoint.safetensors && cmp want out.safetensors && " RUN
                " --weights second/checkpoint.safetensors --weights first/checkpoint.safetensors");
}

Test(pretrained, an_export_from_another_fine_tune_is_kept) {
    f8_tensors *weights = start_folder("");
    store(weights);
    CHECK(f8_export(scratch_path(""), weights, scratch_path("copy"), error));
    CHECK(f8_export(scratch_path(""), weights, scratch_path("copy"), error));
    *(float *)tensor_in(weights, HEAD).data += 1;
    store(weights);
    CHECK_FAILS(f8_export(scratch_path(""), weights, scratch_path("copy"), error), F8_ERROR_IO, "move that away");
}

Test(pretrained, fused_experts_are_named_as_the_cause) {
    f8_tensors *weights = start_folder(""),
               *fused = renamed(weights, "model.layers.0.mlp.down_proj.weight", "model.layers.0.mlp.experts.down_proj");
    store(weights);
    CHECK_FAILS(f8_export(scratch_path(""), fused, scratch_path("copy"), error), F8_ERROR_TENSOR, "save_pretrained");
    store(fused);
    expect_refusal(RUN, "experts fused");
}

Test(pretrained, a_stored_plan_tells_of_fp8_weights) {
    store(start_folder(""));
    succeed("fuse8 quantize . -o narrow && fuse8 compile . --target cpu -o wide.f8plan && "
            "fuse8 compile . --target cpu --fp8-recipe tensorwise -o cast.f8plan");
    const char *run = "fuse8 run --weights narrow --input ids.safetensors --output out.safetensors";
    EXPECT_HAS(succeed(text_of("%s wide.f8plan", run)).err, "f32, with FP8 weights dequantized\n");
    EXPECT_HAS(succeed(text_of("%s cast.f8plan", run)).err, "14 of the weights came in FP8");
}

Test(pretrained, quantize_fills_the_working_directory) {
    store(start_folder(""));
    cr_expect_str_eq(succeed("mkdir -p here/staged.1-0.partial && cd here && fuse8 quantize .. -o . && ls -A").out,
                     "config.json\nmodel.safetensors\n");
    expect_refusal("fuse8 quantize . -o here", "not empty");
}
