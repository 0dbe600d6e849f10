#include "tests/support/support.h"

TestSuite(families, .fini = remove_scratch);

static const char *const types[] = {"llama", "mistral", "mixtral", "qwen2", "qwen3", "gpt2"};

/* The settings have ' for ", to be readable. */
static const char *folder_of(const char *type, const char *settings) {
    const char *sizes = strcmp(type, "gpt2") != 0
                            ? "'hidden_size': 24, 'intermediate_size': 40, 'num_hidden_layers': 2, "
                              "'num_attention_heads': 4, 'num_key_value_heads': 2, 'max_position_embeddings': 16"
                            : "'n_embd': 24, 'n_layer': 2, 'n_head': 4, 'n_positions': 16";
    char *text =
        text_of("{'model_type': '%s', 'vocab_size': 31, %s%s%s}", type, sizes, *settings ? ", " : "", settings);
    for (char *quote; (quote = strchr(text, '\''));)
        *quote = '"';
    write_text("config.json", text);
    return scratch_path("");
}

static const char *spec_of(const char *type, const char *settings) {
    char *spec;
    CHECK(f8_import(folder_of(type, settings), &spec, error));
    const char *copy = text_of("%s", spec);
    f8_text_destroy(spec);
    return copy;
}

#define LLAMA3 "'rope_type': 'llama3', 'factor': 8, 'low_freq_factor': 1, 'high_freq_factor': 4"

Test(families, each_gives_one_spec_that_agrees_with_the_reference) {
    for (int i = 0; i < COUNT_OF(types); i++) {
        bool has_window = strcmp(types[i], "llama") != 0 && strcmp(types[i], "gpt2") != 0;
        const char *spec =
            spec_of(types[i], text_of("'head_dim': 8, 'sliding_window': %s, 'rope_scaling': {" LLAMA3 "}",
                                      has_window ? "4" : "null"));
        EXPECT_LACKS(spec, "import \"");
        Run *run = run_open((Run){spec, "train none", "batch=2 seq=9"});
        expect_step_agrees(run, 1e-3);
        run_close(run);
        EXPECT_HAS(explain_spec(spec, ""), "weight: f32 x f32");
    }
}

Test(families, each_setting_of_training_changes_the_gradients) {
    static const char *const cases[][3] = {
        {"llama", "attention_dropout=0.5", "model.layers.0.self_attn.v_proj.weight.grad"},
        {"qwen3", "padding_row=0", "model.embed_tokens.weight.grad"},
        {"gpt2", "embedding_dropout=0", "transformer.wpe.weight.grad"},
        {"gpt2", "residual_dropout=0", "transformer.wpe.weight.grad"},
        {"mixtral", "router_jitter=0.5", "model.layers.0.block_sparse_moe.gate.weight.grad"},
        {"mixtral", "router_aux_loss_coef=1", "model.layers.0.block_sparse_moe.gate.weight.grad"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *spec = text_of("%s\nimport \"fuse8:training.f8\"", spec_of(cases[i][0], ""));
        const double *gradients[2];
        int64_t count = 0;
        for (int is_set = 0; is_set < 2; is_set++) {
            Run *run = run_open((Run){spec, text_of("train none batch=1 seq=4 %s", is_set ? cases[i][1] : "")});
            set_values(run, "input_ids", (const double[]){3, 0, 5, 1});
            run_step(run);
            f8_tensor gradient = tensor_of(run, cases[i][2]);
            gradients[is_set] = values_of(&gradient);
            count = f8_tensor_count(&gradient);
            run_close(run);
        }
        cr_expect_gt(relative_distance(gradients[1], gradients[0], count), 0.01, "%s", cases[i][1]);
    }
}

Test(families, each_can_be_imported_for_packed_tokens) {
    for (int i = 0; i < COUNT_OF(types); i++)
        f8_plan_destroy(compile_spec(
            text_of("import \"fuse8:%s.f8\"\ndim tokens <= 64\ndim seqs <= 4\n"
                    "layer packed(ids: i32[tokens], positions: i32[tokens], offsets: i32[seqs + 1]) -> logits {\n"
                    "  logits = language_model(ids, [positions, offsets, none], none, name = \"\")\n}",
                    types[i]),
            "depth=1"));
}

Test(families, settings_reach_the_consts) {
    static const char *const cases[][3] = {
        {"llama", "'rope_scaling': {" LLAMA3 ", 'original_max_position_embeddings': 8}", "rope_context = 8.0 "},
        {"llama", "'rope_parameters': {" LLAMA3 "}", "rope_context = 16.0 "},
        {"llama", "'rope_scaling': {'type': 'linear', 'factor': 2}", "rope_scaling = \"linear\""},
        {"llama",
         "'rope_scaling': {'type': 'linear', 'factor': 2}, 'rope_theta': 50, "
         "'rope_parameters': {'rope_type': 'linear', 'factor': 2.0, 'rope_theta': 50}",
         "rope_factor = 2.0 "},
        {"llama", "'rope_scaling': {'type': 'linear', 'factor': 2}, 'rope_parameters': {'rope_theta': 1e4}",
         "rope_factor = 2.0 "},
        {"llama", "'rope_theta': 7, 'rope_parameters': {'rope_theta': 50}, 'rope_scaling': {}", "theta = 50.0\n"},
        {"llama", "'rope_type': 'linear', 'factor': 2", "rope_scaling = \"default\""},
        {"llama", "'a': Infinity, 'b': [-Infinity, NaN], 'c': 1000000000000000019884624838656, 'NaN': '\\\\'",
         "vocab = 31"},
        {"llama", "'auto_map': {'AutoModel': 'own.Model'}, 'use_cache': true, 'rope_interleaved': false", "vocab = 31"},
        {"gpt2", "'num_attention_heads': 2, 'num_hidden_layers': 1, 'max_position_embeddings': 9",
         "depth = 1\nconst heads = 2\nconst context = 9 "},
        {"llama", "'pad_token_id': -1", "padding_row = 30 "},
        {"phi3", "'vocab_size': 32064", "padding_row = 32000 "},
        {"qwen2", "'pad_token_id': 31, 'attention_dropout': 0.5", "attention_dropout = 0.5\n"},
        {"gpt2", "'embd_pdrop': 0.25", "embedding_dropout = 0.25\nconst residual_dropout = 0.1\n"},
        {"mixtral", "'router_aux_loss_coef': 0.5", "router_aux_loss_coef = 0.0 "},
        {"mixtral", "'output_router_logits': true, 'router_jitter_noise': 0.1", "router_aux_loss_coef = 0.001 "},
        {"llama", "'sliding_window': 16", "layer llama("},
        {"gpt2", "'sliding_window': 4, 'layer_types': ['full_attention', 'full_attention']", "layer gpt2("},
        {"mistral", "", "const window = 4096 "},
        {"mistral", "'sliding_window': null, 'head_dim': null", "const window = 0 "},
        {"mixtral", "",
         "const eps = 1e-05\nconst theta = 1000000.0\nconst experts = 8\nconst top_k = 2\nconst window = 0 "},
        {"qwen2", "'sliding_window': 8, 'max_window_layers': 0", "const window = 0 "},
        {"qwen2", "'use_sliding_window': true, 'sliding_window': 8", "const window = 8 "},
        {"qwen2", "'use_sliding_window': true, 'max_window_layers': 1", "const full_layers = 1 "},
        {"qwen3", "'use_sliding_window': true, 'layer_types': ['full_attention', 'sliding_attention']",
         "const full_layers = 1 "},
        {"mixtral", "'attention_bias': true, 'mlp_bias': true", "layer mixtral("},
        {"qwen3", "'mlp_bias': true, 'max_position_embeddings': 2147483648", "dim seq <= 512"},
        {"llama", "'rope_scaling': {" LLAMA3 ", 'original_max_position_embeddings': 16.0}", "rope_context = 16.0 "},
        {"qwen3", "", "const head_size = 128\n"},
        {"gpt2", "'n_inner': null", "const ffn = 96\n"},
        {"gpt2", "'activation_function': 'relu', 'pruned_heads': {}", "const activation = \"relu\""},
        {"gpt2", "'tie_word_embeddings': false", "const tied_head = false\n"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *spec = spec_of(cases[i][0], cases[i][1]);
        EXPECT_HAS(spec, cases[i][2]);
        f8_plan_destroy(compile_spec(spec, ""));
    }
    const char *windowed = spec_of("qwen2", "'use_sliding_window': true, 'max_window_layers': 1, 'sliding_window': 5");
    cr_expect_eq(count_words(dump_after("frontend", windowed, ""), "window=5"), 1);
}

Test(families, what_is_unsupported_or_wrong_is_refused_by_name) {
    static const struct {
        const char *type, *settings;
        f8_status status;
        const char *words;
    } cases[] = {
        {"qwen2", "'rope_scaling': {'rope_type': 'dynamic'}", F8_ERROR_UNSUPPORTED, "dynamic"},
        {"llama", "'rope_scaling': {'type': 'longrope', 'short_factor': [1], 'long_factor': [2]}", F8_ERROR_FORMAT,
         "for each pair"},
        {"phi3", "'rope_scaling': {'long_mscale': 1.2}", F8_ERROR_UNSUPPORTED, "long_mscale"},
        {"phi3", "'partial_rotary_factor': 1.5", F8_ERROR_FORMAT, "partial_rotary_factor"},
        {"qwen3_moe", "'use_sliding_window': true, 'layer_types': ['full_attention', 'sliding_attention']",
         F8_ERROR_UNSUPPORTED, "every layer"},
        {"gemma2", "'use_bidirectional_attention': true", F8_ERROR_UNSUPPORTED, "use_bidirectional_attention"},
        {"gemma2", "'sliding_window': null", F8_ERROR_FORMAT, "sliding_window"},
        {"gemma3_text", "'attn_logit_softcapping': 50", F8_ERROR_UNSUPPORTED, "attn_logit_softcapping"},
        {"gemma3_text", "'rope_scaling': {'type': 'linear', 'factor': 8}", F8_ERROR_UNSUPPORTED, "rope_type"},
        {"gemma3_text", "'rope_parameters': {'rope_theta': 50}", F8_ERROR_UNSUPPORTED, "full_attention"},
        {"gemma3", "'text_config': {'final_logit_softcapping': 30}", F8_ERROR_UNSUPPORTED, "final_logit_softcapping"},
        {"gpt_oss", "'swiglu_limit': 10", F8_ERROR_UNSUPPORTED, "swiglu_limit"},
        {"deepseek_v3", "'scoring_func': 'softmax'", F8_ERROR_UNSUPPORTED, "scoring_func"},
        {"deepseek_v3", "'num_key_value_heads': 1", F8_ERROR_FORMAT, "must equal"},
        {"qwen2", "'dual_chunk_attention_config': {'chunk_size': 8}", F8_ERROR_UNSUPPORTED, "dual_chunk"},
        {"qwen3", "'layer_types': ['sliding_attention', 'full_attention']", F8_ERROR_FORMAT, "no window is in use"},
        {"qwen3", "'layer_types': ['full_attention', 'linear_attention']", F8_ERROR_UNSUPPORTED, "linear_attention"},
        {"qwen3", "'layer_types': ['full_attention']", F8_ERROR_FORMAT, "layer_types"},
        {"qwen3", "'rope_parameters': {'full_attention': {}}", F8_ERROR_UNSUPPORTED, "rope_parameters"},
        {"mistral", "'partial_rotary_factor': 0.5", F8_ERROR_UNSUPPORTED, "partial_rotary_factor"},
        {"mistral", "'sliding_window': 2147483648", F8_ERROR_FORMAT, "past the limit of 2147483647"},
        {"llama", "'max_position_embeddings': 0", F8_ERROR_FORMAT, "must be a positive integer"},
        {"mixtral", "'num_experts_per_tok': 9", F8_ERROR_FORMAT, "num_experts_per_tok"},
        {"llama", "'rope_scaling': {'rope_type': 'llama3', 'factor': 8}", F8_ERROR_FORMAT, "low_freq_factor"},
        {"llama", "'rope_scaling': 'linear'", F8_ERROR_FORMAT, "rope_scaling"},
        {"llama", "'rope_scaling': {'type': 'linear', 'factor': 2}, 'rope_parameters': {'rope_theta': 50}",
         F8_ERROR_FORMAT, "disagree on \"rope_theta\""},
        {"llama", "'rope_scaling': {'type': 'default'}, 'rope_parameters': {" LLAMA3 "}", F8_ERROR_FORMAT, "disagree"},
        {"llama", "'rms_norm_eps': Infinity", F8_ERROR_FORMAT, "rms_norm_eps"},
        {"llama", "'sliding_window': 15", F8_ERROR_UNSUPPORTED, "sliding_window"},
        {"llama", "'layer_types': ['full_attention', 'sliding_attention']", F8_ERROR_UNSUPPORTED, "layer_types"},
        {"gpt2", "'sliding_window': 4", F8_ERROR_UNSUPPORTED, "sliding_window"},
        {"gpt2", "'configuration_files': ['config.4.0.0.json']", F8_ERROR_UNSUPPORTED, "configuration_files"},
        {"llama", "'rope_interleaved': true", F8_ERROR_UNSUPPORTED, "rope_interleaved"},
        {"llama", "'is_causal': null", F8_ERROR_UNSUPPORTED, "is_causal"},
        {"qwen3", "'per_layer_config': {'1': {'intermediate_size': 8}}", F8_ERROR_UNSUPPORTED, "per_layer_config"},
        {"qwen2", "'auto_map': {'AutoModelForCausalLM': 'own.Model'}, 'scale_emb': 12", F8_ERROR_UNSUPPORTED,
         "scale_emb"},
        {"mixtral", "'sliding_window': 3, 'layer_types': ['full_attention', 'sliding_attention']", F8_ERROR_UNSUPPORTED,
         "layer_types"},
        {"gpt2", "'add_cross_attention': true", F8_ERROR_UNSUPPORTED, "add_cross_attention"},
        {"gpt2", "'activation_function': 'mish'", F8_ERROR_UNSUPPORTED, "mish"},
    };
    char *spec;
    for (int i = 0; i < COUNT_OF(cases); i++)
        CHECK_FAILS(f8_import(folder_of(cases[i].type, cases[i].settings), &spec, error), cases[i].status,
                    cases[i].words);
}

Test(families, experts_are_stacked_ahead_of_the_steps_and_routed_outside_fp8) {
    const char *spec = spec_of("mixtral", "");
    EXPECT_LACKS(kernels_of(spec, "", "kernels"), "stack");
    EXPECT_LACKS(kernels_of(spec, "", "prepare_kernels"), "stack");
    EXPECT_HAS(explain_spec(spec, ""), "params of a stack are laid side by side");
    EXPECT_HAS(explain_spec(spec, ""), "block_sparse_moe.gate.weight: f32 x f32");
}

Test(families, a_mixtral_of_256_experts_is_within_the_limits) {
    f8_plan_destroy(compile_spec("import \"fuse8:mixtral.f8\"", "experts=256"));
}

static void save_model(const char *spec, const char *options, const char *stray) {
    Run *run = run_open((Run){spec, options, "batch=1 seq=5"});
    f8_tensor any = tensor_in(run->inputs, "input_ids");
    if (stray)
        CHECK(f8_tensors_put(run->params, stray, &any, error));
    CHECK(f8_tensors_save(run->params, scratch_path("model.safetensors"), error));
    CHECK(f8_tensors_save(run->inputs, scratch_path("in.safetensors"), error));
    run_close(run);
}

Test(families, gpt2_runs_with_either_prefix_and_skips_stored_masks) {
    const char *spec = spec_of("gpt2", "");
    for (int bare = 0; bare < 2; bare++) {
        save_model(spec, bare ? "prefix=" : "", bare ? "h.0.attn.bias" : "transformer.h.1.attn.masked_bias");
        Outcome outcome = shell("fuse8 run . --target cpu --input in.safetensors --output out.safetensors");
        cr_expect(outcome.status == 0 && !strstr(outcome.err, "warning"), "%s", outcome.err);
        EXPECT_HAS(spec_of("gpt2", ""), bare ? "const prefix = \"\"" : "const prefix = \"transformer\"");
    }
}

Test(families, each_keeps_the_codes_that_quantize_writes) {
    for (int i = 0; i < COUNT_OF(types); i++) {
        save_model(spec_of(types[i], ""), "", NULL);
        Outcome outcome = shell(text_of("fuse8 quantize . -o %s && fuse8 explain %s --target cpu", types[i], types[i]));
        EXPECT_HAS(outcome.out, "keeps the checkpoint's codes");
        EXPECT_LACKS(outcome.out, "dequantized");
    }
}
