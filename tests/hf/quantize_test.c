/* Writing an FP8 copy of a model folder. */
#include "hf/hf.h"
#include "runtime/tensors/fp8_layout.h"
#include "tests/cli/failure.h"

#define UP "model.layers.0.mlp.up_proj.weight"

static Run *run;

static void save_weights(void) {
    CHECK(f8_tensors_save(run->params, scratch_path("wide/model.safetensors"), error));
}

static void write_folder_of(int hidden, int ffn) {
    succeed("mkdir wide wide/onnx && echo words >blob && ln -s ../blob wide/tokenizer.json && "
            "touch wide/pytorch_model.bin wide/empty.txt");
    write_text("wide/config.json",
               text_of("{\"model_type\": \"llama\", \"vocab_size\": 31, \"hidden_size\": %d, "
                       "\"intermediate_size\": %d, \"num_hidden_layers\": 1, \"num_attention_heads\": 4, "
                       "\"max_position_embeddings\": 6, \"dtype\": \"bfloat16\", \"rms_norm_eps\": 1e-05}",
                       hidden, ffn));
    char *spec;
    CHECK(f8_import(scratch_path("wide"), &spec, error));
    run = run_open((Run){text_of("%s", spec), "none"});
    f8_text_destroy(spec);
    memset(tensor_in(run->params, UP).data, 0, (size_t)hidden * sizeof(uint16_t)); /* a row of zeros */
    save_weights();
    CHECK(f8_tensors_save(run->inputs, scratch_path("in"), error));
}

static void write_folder(void) {
    write_folder_of(136, 150);
}

static void write_folder_of_whole_blocks(void) {
    write_folder_of(128, 256);
}

static void clean_up(void) {
    run_close(run);
    remove_scratch();
}

TestSuite(quantize, .init = write_folder, .fini = clean_up);

static double logits_distance(const char *got, const char *want) {
    f8_tensor a = tensor_in(load_scratch(got), "logits"), b = tensor_in(load_scratch(want), "logits");
    return relative_distance(values_of(&a), values_of(&b), f8_tensor_count(&b));
}

typedef struct Case {
    const char *recipe, *rounding;
    int lines, depth;
    ScaleRule rule;
    const char *scale_type, *followed, *config;
} Case;

static void expect_cast(const Case *c, const f8_tensors *written) {
    enum { N = 150, K = 136 };
    const double *wide = values_named(run, UP);
    const uint8_t *codes = tensor_in(written, UP).data;
    const Tensor *stored = tensors_find((const Tensors *)written, UP "_scale"), scales = scale_as_float(stored);
    cr_assert_str_eq(tensor_type(stored).text, c->scale_type);
    float(*amaxes)[K] = kept(N * sizeof *amaxes);
    for (int i = 0; i < N * K; i++) {
        float *amax = &amaxes[i / K / c->lines][i % K / c->depth];
        *amax = fmaxf(*amax, fabsf((float)wide[i]));
    }
    int wrong = 0, stored_lines = c->depth == MX_BLOCK ? 1 : c->lines;
    for (int i = 0; i < N * K; i++) {
        float scale = encode_scale(c->rule, amaxes[i / K / c->lines][i % K / c->depth], 448);
        int64_t at = i / K / stored_lines * ceil_div(K, c->depth) + i % K / c->depth;
        wrong += codes[i] != dtype_encode(DTYPE_E4M3, (float)wide[i] * scale) ||
                 dtype_load(scales.dtype, scales.data, at) != 1 / scale;
    }
    cr_expect_eq(wrong, 0, "%s: %d are wrong", c->recipe, wrong);
}

Test(quantize, each_recipe_writes_its_own_codes_and_scales_and_runs) {
    static const Case cases[] = {
        {"tensorwise", "up", 150, 136, SCALE_EXACT, "f32[1]", "tensorwise", "\"tensor\""},
        {"rowwise", "up", 1, 136, SCALE_EXACT, "f32[150, 1]", "rowwise", "\"channel\""},
        {"blockwise", "floor", 128, 128, SCALE_POWER_OF_TWO, "f32[2, 2]", "blockwise", "block_structure"},
        {"mxfp8", "up", 1, 32, SCALE_MX_UP, "u8[150, 5]", "mxfp8", "mxfp8-quantized"},
        {"mxfp8", "floor", 1, 32, SCALE_MX_FLOOR, "u8[150, 5]", "mxfp8", "mxfp8-quantized"},
        {"mxfp8-32x32", "up", 32, 32, SCALE_MX_UP, "u8[150, 5]", "mxfp8", "mxfp8-quantized"},
    };
    succeed("fuse8 run wide --fp8-recipe none --input in -o want");
    for (const Case *c = cases; c < cases + COUNT_OF(cases); c++) {
        const char *command = "rm -rf q && fuse8 quantize wide -o q/ --fp8-recipe";
        EXPECT_HAS(succeed(text_of("%s %s --mx-rounding %s", command, c->recipe, c->rounding)).err, "7 weights in FP8");
        f8_tensors *written = load_scratch("q");
        expect_cast(c, written);
        cr_expect_eq(tensor_in(written, "lm_head.weight").dtype, F8_BF16);
        EXPECT_HAS(succeed("cat q/config.json").out, c->config);
        EXPECT_HAS(succeed("fuse8 compile q -o q.f8plan").err, text_of("recipe %s,", c->followed));
        Outcome ran = succeed("fuse8 run q --input in -o got && fuse8 run q.f8plan --weights q --input in -o again && "
                              "cmp got again");
        EXPECT_HAS(ran.err, text_of("precision: FP8 weights and inputs (%s, as stored) in 7 of 8", c->followed));
        EXPECT_LACKS(ran.err, "warning");
        cr_expect_lt(logits_distance("got", "want"), 0.15, "%s", c->recipe);
        succeed(text_of("fuse8 run wide --fp8-recipe %1$s --mx-rounding %2$s --input in -o cast && "
                        "fuse8 run q %3$s --mx-rounding %2$s --input in -o got && cmp got cast",
                        c->recipe, c->rounding, c->depth == LARGE_BLOCK ? "--fp8-recipe blockwise" : ""));
    }
}

static const char *run_into(const char *output, const char *model) {
    return succeed(text_of("fuse8 run %s --input in -o %s", model, output)).err;
}

Test(quantize, a_wide_folder_is_quantized_only_as_far_as_asked) {
    cr_expect_str_eq(run_into("got", "wide"), "fuse8: precision: bf16, with nothing quantized\n");
    run_into("want", "wide --fp8-recipe none");
    succeed("cmp got want");
    EXPECT_HAS(succeed("fuse8 generate wide --prompt 1 --generate 1").err, "bf16, with nothing quantized");
    EXPECT_HAS(succeed("fuse8 compile wide --mode train -o p").err, "recipe delayed");
    EXPECT_HAS(run_into("both", "wide --fp8-recipe rowwise"),
               "FP8 weights and inputs (rowwise) in 7 of 8 linears, and bf16");
    EXPECT_HAS(run_into("alone", "wide --weights-only"), "FP8 weights only (rowwise) in 7 of 8 linears");
    EXPECT_HAS(run_into("head", "wide --weights-only --quantize-head"), "in 8 of 8 linears");
    cr_expect(0 < logits_distance("alone", "want") &&
              logits_distance("alone", "want") < logits_distance("both", "want"));
    cr_expect_gt(logits_distance("head", "alone"), 0.01);
    expect_failure("fuse8 compile wide --quantize-head -o p", 2, "--quantize-head needs an FP8 recipe");
    expect_failure("fuse8 compile wide --weights-only --fp8-recipe none -o p", 2, "--weights-only needs");
    expect_failure("fuse8 compile wide --weights-only --mode train -o p", 2, "is for inference");
}

/* The stored head gives the bits of one that is cast as the plan starts. */
static void expect_stored_head(void) {
    for (const char *const *more = (const char *const[]){"--weights-only", "--fp8-recipe mxfp8", NULL}; *more; more++) {
        EXPECT_HAS(succeed(text_of("rm -rf q && fuse8 quantize wide -o q --quantize-head %s", *more)).err,
                   "8 weights in FP8");
        f8_tensors *written = load_scratch("q");
        cr_expect_eq(tensor_in(written, "lm_head.weight").dtype, F8_E4M3);
        cr_expect_eq(tensor_in(written, "model.embed_tokens.weight").dtype, F8_BF16);
        const char *config = succeed("tr -d ' \\n' <q/config.json").out;
        EXPECT_HAS(config, "\"tie_word_embeddings\":false");
        EXPECT_HAS(config, "\"ignore\":[]");
        EXPECT_HAS(run_into("got", "q"), "as stored) in 8 of 8");
        run_into("want", text_of("wide --quantize-head %s", *more));
        succeed("cmp got want");
    }
}

Test(quantize, a_head_is_stored_in_fp8_if_asked) {
    expect_stored_head();
}

/* The folder keeps an equal copy of the table at first, as some do, and then has none. */
Test(quantize, a_tied_head_becomes_a_weight_of_its_own) {
    succeed("sed -i 's/^{/{\"tie_word_embeddings\": true, /' wide/config.json");
    f8_tensor table = tensor_in(run->params, "model.embed_tokens.weight");
    CHECK(f8_tensors_put(run->params, "lm_head.weight", &table, error));
    save_weights();
    expect_stored_head();
    f8_tensors *loaded = load_scratch("wide");
    CHECK_FAILS(f8_tensors_get(loaded, "lm_head.weight", &table, error), F8_ERROR_TENSOR, "lm_head");
    CHECK(f8_tensors_save(loaded, scratch_path("wide/model.safetensors"), error));
    expect_stored_head();
}

/* The second shard of each row linear starts within one block, and ends within the next. */
Test(quantize, the_precision_line_counts_the_weights_that_ranks_cast_again) {
    succeed("fuse8 quantize wide -o q --fp8-recipe blockwise");
    f8_compile_options options = F8_COMPILE_OPTIONS_INIT;
    options.target = "cpu";
    options.tp = 2;
    f8_plan *plan;
    f8_plan_info info = F8_PLAN_INFO_INIT;
    CHECK(f8_compile(scratch_path("q"), &options, &plan, error));
    CHECK(f8_plan_describe(plan, &info, error));
    EXPECT_HAS(info.precision, "(blockwise, 5 as stored, 2 dequantized and cast again) in 7 of 8");
    f8_plan_destroy(plan);
}

Test(quantize, a_weights_only_checkpoint_keeps_wide_inputs) {
    succeed("fuse8 quantize wide -o alone --weights-only && fuse8 quantize wide -o both && fuse8 import wide >m.f8");
    run_into("want", "wide --weights-only");
    for (const char *const *model =
             (const char *const[]){"alone", "both --weights-only", "m.f8 --weights alone", "both --weights alone",
                                   "wide --weights alone/model.safetensors", NULL};
         *model; model++) {
        EXPECT_HAS(run_into("got", *model), "FP8 weights only (rowwise, as stored) in 7 of 8");
        succeed("cmp got want");
    }
    EXPECT_HAS(run_into("got", "alone --quantize-head"), "FP8 weights only (rowwise, 7 as stored) in 8 of 8");
    EXPECT_HAS(run_into("got", "alone --fp8-recipe rowwise"), "FP8 weights and inputs (rowwise) in 7 of 8");
    EXPECT_HAS(run_into("got", "alone --fp8-recipe none"), "bf16, with FP8 weights dequantized");
    EXPECT_HAS(run_into("got", "alone --weights both"), "FP8 weights and inputs (rowwise, as stored)");
    EXPECT_HAS(run_into("got", "both --weights wide"), "nothing quantized");
}

Test(quantize, a_plan_that_follows_a_checkpoint_refuses_one_that_casts_otherwise) {
    succeed("fuse8 quantize wide -o alone --weights-only && fuse8 quantize wide -o both");
    succeed("fuse8 compile alone -o alone.f8plan && fuse8 compile both -o both.f8plan");
    expect_failure("fuse8 run both.f8plan --weights alone --input in -o out", 1, "is none by the weights'");
    expect_failure("fuse8 run both.f8plan --weights alone/model.safetensors --input in -o out", 1, "and rowwise in");
    expect_failure("fuse8 run alone.f8plan --weights both --input in -o out", 1, "is rowwise by the weights'");
    succeed("fuse8 compile both --weights-only -o asked.f8plan && fuse8 compile both --fp8-recipe rowwise -o r.f8plan");
    succeed("for w in alone both; do for p in $w asked r; do "
            "fuse8 run $p.f8plan --weights $w --input in -o $p.$w || exit; done; done");
    succeed("cmp asked.both alone.alone && cmp asked.alone alone.alone && cmp r.alone r.both");
}

static f8_plan *compile_for(const char *model, const char *weights, const char *weights_only) {
    f8_compile_options options = {sizeof options, .target = "cpu", .weights = load_scratch(weights),
                                  .settings = &(f8_setting){"weights_only", weights_only}, .setting_count = 1};
    f8_plan *plan;
    CHECK(f8_compile(scratch_path(model), &options, &plan, error));
    return plan;
}

Test(quantize, an_instance_of_a_folder_or_a_spec_refuses_it_too_unless_weights_only_were_asked_for) {
    succeed("fuse8 quantize wide -o alone --weights-only && fuse8 quantize wide -o both && fuse8 import wide >m.f8");
    for (const char *const *model = (const char *const[]){"wide", "m.f8", NULL}; *model; model++) {
        f8_plan *follower = compile_for(*model, "alone", "0"), *asked = compile_for(*model, "alone", "1");
        f8_tensors *params = load_scratch("alone");
        f8_weights *weights;
        f8_instance *instance;
        CHECK(f8_weights_create(params, &weights, error));
        CHECK(f8_instance_create(follower, weights, NULL, &instance, error));
        CHECK_FAILS(f8_plan_check_weights(follower, params, load_scratch("both"), error), F8_ERROR_TENSOR,
                    "is rowwise by");
        CHECK(f8_instance_prepare(instance, error));
        CHECK(f8_tensors_load(params, scratch_path("both"), error));
        CHECK_FAILS(f8_instance_prepare(instance, error), F8_ERROR_TENSOR, "is rowwise by the weights'");
        CHECK(f8_plan_check_weights(asked, params, NULL, error));
        f8_instance_destroy(instance);
        f8_weights_destroy(weights);
        f8_plan_destroy(follower);
        f8_plan_destroy(asked);
    }
    write_text("own.f8", "layer up(x) -> y {\n  param weight: bf16[150, 136]\n"
                         "  y = linear(x, weight, recipe = \"rowwise\")\n}\n"
                         "layer f(x: bf16[2, 136]) -> y { y = up(x, name = \"model.layers.0.mlp.up_proj\") }\n");
    f8_plan *own = compile_for("own.f8", "alone", "0");
    CHECK(f8_plan_check_weights(own, load_scratch("both"), NULL, error));
    f8_plan_destroy(own);
}

Test(quantize, casts_the_weight_as_rounded_to_the_models_type) {
    succeed("fuse8 quantize wide -o first");
    CHECK(f8_tensors_convert(run->params, UP, F8_F32, error));
    scale_values(run, UP, 1 + 0x1p-12);
    save_weights();
    succeed("fuse8 quantize wide -o second");
    expect_same_bits(load_scratch("first"), load_scratch("second"), "a weight that is stored wider than the model");
}

Test(quantize, shards_hold_the_same_tensors_and_small_files_are_copied) {
    CHECK(f8_tensors_allocate(run->params, "extra", &(f8_tensor){NULL, F8_I64, 1, {3}}, error));
    save_weights();
    succeed("mkdir whole");
    CHECK(f8_quantize(scratch_path("wide"), scratch_path("whole"), NULL, error));
    cr_expect_str_eq(succeed("ls whole; test ! -L whole/tokenizer.json && cat whole/tokenizer.json").out,
                     "config.json\nempty.txt\nmodel.safetensors\ntokenizer.json\nwords\n");
    EXPECT_HAS(succeed("tr -d ' \\n' <whole/config.json").out, "\"ignore\":[\"lm_head\"]");
    f8_quantize_options options = F8_QUANTIZE_OPTIONS_INIT;
    options.shard_bytes = 50000;
    CHECK(f8_quantize(scratch_path("wide"), scratch_path("parts"), &options, error));
    EXPECT_HAS(succeed("ls parts").out, "model-00002-of-0000");
    expect_same_bits(load_scratch("whole"), load_scratch("parts"), "shards");
    expect_failure("fuse8 run parts --input in -o out", 1, "the weights have 'extra'");
}

static void expect_refused(const char *command, int status, const char *words) {
    const char *before = succeed("find . | sort").out;
    expect_failure(command, status, words);
    cr_expect_str_eq(succeed("find . | sort").out, before);
}

Test(quantize, a_failure_leaves_nothing_behind) {
    succeed("fuse8 quantize wide -o q");
    expect_refused("fuse8 quantize wide", 2, "needs a folder to write");
    expect_refused("fuse8 quantize wide -o new --fp8-recipe delayed", 2, "but it is 'delayed'");
    expect_refused("fuse8 quantize wide -o new --fp8-recipe mxfp4", 1, "its last block would be partial");
    expect_refused("fuse8 quantize wide -o q", 1, "not empty");
    expect_refused("fuse8 quantize wide -o ./wide/", 1, "the model's own folder");
    expect_refused("fuse8 quantize wide -o blob", 1, "Not a directory");
    expect_refused("fuse8 quantize wide -o wide/config.json/new", 1, "cannot write wide/config.json/new");
    expect_refused("fuse8 quantize q -o new", 1, "already quantized");
    expect_refused("ulimit -f 20; fuse8 quantize wide -o new", 1, "File too large");
    succeed("cp wide/config.json q");
    expect_refused("fuse8 quantize q -o new", 1, "already FP8");
    f8_tensor weight = tensor_in(run->params, UP);
    dtype_store(DTYPE_BF16, weight.data, 2000, NAN);
    save_weights();
    expect_refused("fuse8 quantize wide -o new", 1, "'" UP "' holds an infinity or a NaN");
    succeed("rm blob");
    expect_refused("fuse8 quantize wide -o new", 1, "tokenizer.json");
}

/* The config is a pipe for its first reader, who gets it only once the link leads to a folder with nothing in it. */
static const char *link_that_moves(void) {
    succeed("mkdir -p other && ln -sfn wide link && mv wide/config.json config && mkfifo wide/config.json");
    succeed("timeout 60 sh -c 'exec 3>wide/config.json; ln -sfn other link; mv config wide/config.json; "
            "cat wide/config.json >&3' >/dev/null 2>&1 &");
    return scratch_path("link");
}

Test(quantize, a_link_to_the_folder_is_followed_once) {
    succeed("fuse8 quantize wide -o want");
    CHECK(f8_quantize(link_that_moves(), scratch_path("got"), NULL, error));
    succeed("test $(readlink link) = other && diff -r got want");
    CHECK(f8_export(link_that_moves(), run->params, scratch_path("copy"), error));
    succeed("test $(readlink link) = other && cmp copy/tokenizer.json blob");
}

static int64_t bytes_of_checkpoint(const char *folder) {
    f8_tensors *tensors = load_scratch(folder);
    int64_t bytes = 0;
    for (size_t i = 0; i < f8_tensors_count(tensors); i++) {
        f8_tensor tensor = tensor_in(tensors, f8_tensors_name(tensors, i));
        bytes += f8_tensor_count(&tensor) * (int64_t)f8_dtype_size(tensor.dtype);
    }
    return bytes;
}

static int64_t weight_bytes_of(const char *folder, const char *options) {
    succeed(text_of("fuse8 compile %s %s -o sized.f8plan", folder, options));
    f8_plan *plan;
    f8_plan_info info = F8_PLAN_INFO_INIT;
    CHECK(f8_plan_load(scratch_path("sized.f8plan"), &plan, error));
    CHECK(f8_plan_describe(plan, &info, error));
    f8_plan_destroy(plan);
    return info.weight_bytes;
}

/* ---- Precision files */

TestSuite(quantize_precision, .init = write_folder_of_whole_blocks, .fini = clean_up);

Test(quantize_precision, a_plan_knows_the_size_of_its_checkpoint) {
    cr_expect_eq(weight_bytes_of("wide", ""), bytes_of_checkpoint("wide"));
    for (const char *const *recipe = stored_recipe_names; *recipe; recipe++) {
        const char *options = text_of("--fp8-recipe %s --quantize-head", *recipe);
        succeed(text_of("rm -rf q && fuse8 quantize wide -o q %s", options));
        cr_expect_eq(weight_bytes_of("wide", options), bytes_of_checkpoint("q"), "%s", *recipe);
        cr_expect_eq(weight_bytes_of("q", ""), bytes_of_checkpoint("q"), "%s", *recipe);
    }
}

/* Gives the config, without its white space. */
static const char *expect_runs_as_the_original(const char *options) {
    succeed(text_of("rm -rf q && fuse8 quantize wide -o q --precision p %s", options));
    EXPECT_LACKS(run_into("got", "q"), "dequantized");
    run_into("want", text_of("wide --precision p %s", options));
    cr_expect_eq(shell("cmp got want").status, 0, "with '%s'", options);
    return succeed("tr -d ' \\n' <q/config.json").out;
}

Test(quantize_precision, each_linear_is_stored_as_the_file_says) {
    write_text("p", "*q_proj* tensorwise input_amax=2.7\n*k_proj* tensorwise format=hybrid accumulate=fast\n"
                    "*v_proj* none\n*gate_proj* blockwise\n*up_proj* mxfp8-32x32\n*down_proj* rowwise\n");
    const char *config = expect_runs_as_the_original("");
    EXPECT_HAS(config, "\"format\":\"mixed-precision\"");
    EXPECT_HAS(config, "\"targets\":[\"model.layers.0.mlp.up_proj\"],\"format\":\"mxfp8-quantized\"");
    EXPECT_HAS(config, "self_attn.v_proj\",\"model.layers.0.self_attn.o_proj\",\"lm_head\"]");
    cr_expect_eq(count_words(config, "\"targets\""), 5);
    f8_tensor scale = tensor_in(load_scratch("q"), "model.layers.0.self_attn.q_proj.input_scale");
    cr_expect_eq(values_of(&scale)[0], 1 / (448 / 2.7F));

    EXPECT_LACKS(expect_runs_as_the_original("--fp8-recipe mxfp8"), "o_proj\",\"lm_head\"]");
    config = expect_runs_as_the_original("--weights-only --quantize-head");
    cr_expect_eq(count_words(config, "\"input_activations\":null"), count_words(config, "\"targets\""));
    EXPECT_HAS(config, "\"ignore\":[\"model.layers.0.self_attn.v_proj\"]");
}

static double audited(const char *arguments, const char *part, const char *figure) {
    Json *report =
        parsed_json(succeed(text_of("fuse8 audit %s --input in --no-comparison --threads 1 --json", arguments)).out);
    double number = json_number_value(json_get(json_get(report, part), figure));
    json_free(report);
    return number;
}

Test(quantize_precision, what_a_budget_of_bytes_chooses_is_stored_at_its_size) {
    const char *choice = "wide --budget-bytes 130kB --storable -o p";
    double bytes = audited(text_of("%s --weights-only", choice), "precision", "weight_bytes");
    expect_runs_as_the_original("--weights-only");
    cr_expect(bytes <= 130000 && bytes == (double)bytes_of_checkpoint("q"), "%g", bytes);
    audited(choice, "precision", "weight_bytes");
    expect_runs_as_the_original("");
    cr_expect_gt(audited(text_of("%s --static-scales", choice), "precision", "fp4_share"), 0);
    EXPECT_HAS(succeed("cat p").out, " nvfp4 input_amax=");
    expect_runs_as_the_original("");
    double measured = audited("q", "error", "results"), estimated = audited("q", "estimated_error", "results");
    cr_expect(estimated > measured / 2 && estimated < 2 * measured, "%g against %g", estimated, measured);
}

Test(quantize_precision, fp4_and_fp8_mix_and_a_calibrated_nvfp4_input_is_cast) {
    write_text("p", "*q_proj* nvfp4");
    expect_refused("fuse8 quantize wide -o new --precision p", 1, "nvfp4 with neither an input_amax nor");
    write_text("p", "*q_proj* nvfp4 input_amax=2.625\n*up_proj* mxfp4\n*down_proj* rowwise\n");
    const char *config = expect_runs_as_the_original("");
    EXPECT_HAS(config, "\"dynamic\":\"local\"");
    EXPECT_HAS(config, "\"format\":\"mxfp4-pack-quantized\"");
    f8_tensor scale = tensor_in(load_scratch("q"), "model.layers.0.self_attn.q_proj.input_global_scale");
    cr_expect_eq(values_of(&scale)[0], 1024);
    EXPECT_HAS(succeed("fuse8 quantize wide -o alone --fp8-recipe nvfp4").err, "7 weights in FP4");
    EXPECT_HAS(run_into("got", "alone"), "FP4 weights only (nvfp4, as stored) in 7 of 8");
    EXPECT_HAS(run_into("got", "alone --fp8-recipe none"), "with FP4 weights dequantized");
    run_into("got", "alone --fp8-recipe nvfp4");
    run_into("want", "wide --fp8-recipe nvfp4");
    succeed("cmp got want");
}

/* With such an amax, the reciprocal of the stored scale is not the scale that it came from, and many inputs tie. */
Test(quantize_precision, a_static_scale_gives_the_same_bits) {
    int tried = 0;
    for (int sixteenths = 16; sixteenths < 128 && tried < 4; sixteenths++) {
        float amax = (float)sixteenths / 16, scale = 448 / amax, stored = 1 / scale;
        if (1 / stored == scale)
            continue;
        tried++;
        write_text("p", text_of("* tensorwise input_amax=%g", amax));
        EXPECT_HAS(expect_runs_as_the_original(""), "\"targets\":[\"Linear\"]");
    }
    cr_expect_eq(tried, 4);
}

Test(quantize_precision, a_tied_head_that_the_file_names_becomes_a_weight_of_its_own) {
    succeed("sed -i 's/^{/{\"tie_word_embeddings\": true, /' wide/config.json");
    f8_tensor table = tensor_in(run->params, "model.embed_tokens.weight");
    CHECK(f8_tensors_put(run->params, "lm_head.weight", &table, error));
    save_weights();
    write_text("p", "* rowwise");
    EXPECT_HAS(expect_runs_as_the_original(""), "\"tie_word_embeddings\":true");
    write_text("p", "model.embed_tokens.weight tensorwise input_amax=3");
    EXPECT_HAS(expect_runs_as_the_original(""), "\"tie_word_embeddings\":false");
}

Test(quantize, what_a_checkpoint_cannot_express_is_refused_by_name) {
    static const char *const cases[][2] = {
        {UP " delayed", "how '" UP "' is to run: the recipe delayed"},
        {UP " tensorwise format=hif8", "format=hif8; change that in p"},
        {UP " rowwise accumulate=precise", "accumulate=precise"},
        {UP " blockwise", "blockwise with 136 inputs, which are no multiple of 128"},
        {UP " mxfp8", "no multiple of 32"},
        {"* none", "nothing to write"},
        {"\nup rowwise", "p:2: no linear matches 'up'"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        write_text("p", cases[i][0]);
        expect_refused("fuse8 quantize wide -o new --precision p", 1, cases[i][1]);
    }
    expect_refused("fuse8 quantize wide -o new --precision absent", 1, "absent");
    write_text("p", UP " blockwise");
    expect_runs_as_the_original("--weights-only");
}

Test(quantize, a_rounding_of_mx_scales_is_noticed_where_there_are_none) {
    EXPECT_HAS(succeed("fuse8 quantize wide -o a --mx-rounding floor").err, "--mx-rounding has no effect");
    EXPECT_LACKS(succeed("fuse8 quantize wide -o b --mx-rounding floor --fp8-recipe mxfp8").err, "warning");
}

Test(quantize, what_a_storable_budget_chooses_is_stored) {
    const char *audit = "fuse8 audit wide --input in --fp8-recipe rowwise --no-comparison --threads 1";
    Json *report = parsed_json(succeed(text_of("%s --json", audit)).out);
    double all = json_number_value(json_get(json_get(report, "error"), "results"));
    json_free(report);
    for (int is_static = 0; is_static < 2; is_static++) {
        Outcome chosen =
            succeed(text_of("%s --budget %g --storable %s -o p", audit, 0.6 * all, is_static ? "--static-scales" : ""));
        EXPECT_HAS(chosen.out, "of 'fuse8 quantize'");
        EXPECT_HAS(succeed("cat p").out, " none\n");
        expect_runs_as_the_original("");
    }
}
