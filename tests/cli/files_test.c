/* Which files the commands read, and which they may replace. */
#include "tests/support/support.h"

#define TRAIN "fuse8 train --data tokens --steps 1 -D batch=1 -D seq=8 --target cpu "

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
        {"fuse8 explain m --html m/config.json", 2, "would destroy"},
        {"fuse8 run bare --weights m --input in -o ./m/model.safetensors", 2, "would destroy"},
        {"fuse8 audit m --state-in tokens --html tokens", 2, "would destroy"},
        {"fuse8 run m --input in -o new --trace ./new", 2, "--trace needs a file of its own"},
        {"fuse8 audit m --budget 1 -o new --html m/../new", 2, "--html needs a file of its own"},
        {TRAIN "bare --weights kept/model -o kept", 1, "would overwrite the model"},
        {TRAIN "bare --weights kept/model/model.safetensors -o kept", 1, "would overwrite the model"},
    };
    succeed("mkdir kept && cp -r m kept/model");
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Outcome outcome = shell(cases[i].command);
        cr_expect_eq(outcome.status, cases[i].status, "%s", cases[i].command);
        EXPECT_HAS(outcome.err, cases[i].words);
    }
    succeed("diff -r m first/model && diff -r kept/model first/model");
    succeed_on(0, "fuse8 compile m --target cpu -o m/plan && fuse8 compile m --target cpu -o m/plan");
}

Test(files, the_folders_end_token_holds_beside_other_weights) {
    const char *command =
        "fuse8 generate m --target cpu --prompt 1 --generate 4 --weights first/model/model.safetensors";
    long first = strtol(succeed_on(0, command).out, NULL, 10);
    write_text("m/generation_config.json", text_of("{\"eos_token_id\": %ld}", first));
    cr_expect_str_eq(succeed_on(0, command).out, text_of("%ld\n", first));
}

Test(files, a_model_after_two_dashes_can_have_any_name) {
    EXPECT_HAS(succeed("mv m ./-h && fuse8 import -- -h").out, "const hidden = 32");
}

Test(files, an_option_that_would_do_nothing_says_so) {
    Outcome outcome = shell(TRAIN "m -o out --validation-batches 2");
    cr_expect_eq(outcome.status, 2);
    EXPECT_HAS(outcome.err, "--validation-batches needs a token file");
    EXPECT_HAS(succeed("fuse8 explain m --target cpu --emit-cuda sources").err, "nothing to write");
}
