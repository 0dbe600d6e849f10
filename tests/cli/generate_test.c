/* Generating from a tiny model folder, and the sampler alone. */
#include "cli/sample.c" // NOLINT(bugprone-suspicious-include): the command is no library to link with

#include "tests/cli/failure.h"

#define GENERATE "fuse8 generate m --generate 12 "

static void write_model(void) {
    succeed("mkdir m");
    write_text("m/config.json", "{\"model_type\": \"llama\", \"vocab_size\": 97, \"hidden_size\": 32, "
                                "\"intermediate_size\": 64, \"num_hidden_layers\": 2, \"num_attention_heads\": 4, "
                                "\"num_key_value_heads\": 2, \"dtype\": \"float32\"}");
    char *spec;
    CHECK(f8_import(scratch_path("m"), &spec, error));
    Run *run = run_open((Run){text_of("%s", spec), "none"});
    f8_text_destroy(spec);
    CHECK(f8_tensors_save(run->params, scratch_path("m/model.safetensors"), error));
    run_close(run);
}

TestSuite(generate, .init = write_model, .fini = remove_scratch);

static const char *output(const char *command) {
    return succeed(command).out;
}

Test(generate, a_prompt_gives_the_same_tokens_however_it_arrives) {
    const char *want = output(GENERATE "--prompt 5,6,7,8,9");
    cr_expect_eq(count_words(want, " "), 11);
    cr_expect_str_eq(output("echo '[5, 6, 7, 8, 9]' | " GENERATE "-D tokens=2"), want);
    cr_expect_str_eq(output("fuse8 compile m --mode serve -o p.f8plan && "
                            "fuse8 generate p.f8plan --weights m --generate 12 --prompt 5,6,7,8,9"),
                     want);
}

Test(generate, two_ranks_share_the_cache) {
    cr_expect_str_eq(succeed_on(2, GENERATE "--prompt 5,6,7 --fp8-recipe none --tp 2").out,
                     output(GENERATE "--prompt 5,6,7 --fp8-recipe none"));
}

Test(generate, it_stops_at_the_folders_end_token_unless_told_otherwise) {
    const char *all = output(GENERATE "--prompt 1,2");
    long first = strtol(all, NULL, 10);
    write_text("m/generation_config.json", text_of("{\"eos_token_id\": [500, %ld]}", first));
    cr_expect_str_eq(output(GENERATE "--prompt 1,2"), text_of("%ld\n", first));
    cr_expect_str_eq(output(GENERATE "--prompt 1,2 --end-token none"), all);
}

Test(generate, a_seed_fixes_the_draws) {
    const char *drawn = output(GENERATE "--prompt 1 --temperature 2 --seed 1");
    cr_expect_str_eq(output(GENERATE "--prompt 1 --temperature 2 --seed 1"), drawn);
    cr_expect_str_neq(output(GENERATE "--prompt 1 --temperature 2 --seed 2"), drawn);
    cr_expect_str_eq(output(GENERATE "--prompt 1 --temperature 2 --top-p 1e-6"), output(GENERATE "--prompt 1"));
}

Test(generate, bad_input_is_named) {
    expect_failure(GENERATE "--prompt 97", 1, "the id 97 is out of range");
    expect_failure(GENERATE "--prompt hello", 1, "has no tokenizer");
    expect_failure(GENERATE "</dev/null", 1, "the prompt is empty");
    expect_failure(GENERATE "--prompt 1,2,3,4,5,6 -D max_length=16", 1, "the cache is full: 17 tokens");
    expect_failure(GENERATE "--prompt 1 --mode infer", 1, "--mode serve");
    expect_failure(GENERATE "--prompt 1 --temperature 1 --top-p 2", 2, "--top-p needs a number above 0 and up to 1");
}

Test(generate, bench_reports_tokens_a_second) {
    EXPECT_HAS(output("fuse8 bench m --prompt 9 --generate 3 --json"), "\"decode_tokens_per_s\": ");
    EXPECT_HAS(output("fuse8 bench m --prompt 9 --generate 30 --sequences 5 --json"), "\"sequences\": 5");
    expect_failure("fuse8 bench m --sequences 5", 1, "need -D cache_tokens=3200");
}

Test(generate, the_batching_example_gives_each_request_its_own_tokens) {
    const char *longest = "1";
    for (int i = 0; i < 150; i++)
        longest = text_of("%s,%d", longest, i % 90);
    const char *prompts[] = {"1,2,3", longest, "9", longest, longest, "4,4", longest}, *command = "batching m 12";
    for (int i = 0; i < COUNT_OF(prompts); i++)
        command = text_of("%s %s", command, prompts[i]);
    const char *all = output(command);
    for (int i = 0; i < COUNT_OF(prompts); i++)
        EXPECT_HAS(all, text_of("%d: %s", i + 1, output(text_of(GENERATE "--prompt %s", prompts[i]))));
}

Test(sample, draws_follow_the_temperature_within_the_nucleus) {
    enum { DRAWS = 20000 };
    const float logits[] = {2 * logf(0.1F), 2 * logf(0.5F), -INFINITY, 2 * logf(0.15F), 2 * logf(0.25F)};
    Candidate candidates[COUNT_OF(logits)];
    Sampler sampler = {2, 0.8, 7, candidates};
    int counts[COUNT_OF(logits)] = {0};
    for (int i = 0; i < DRAWS; i++)
        counts[sample(&sampler, logits, COUNT_OF(logits))]++;
    cr_expect(counts[0] == 0 && counts[2] == 0);
    cr_expect_float_eq((double)counts[1] / DRAWS, 0.5 / 0.9, 0.015);
    cr_expect_float_eq((double)counts[3] / DRAWS, 0.15 / 0.9, 0.015);
    cr_expect_eq(sample(&sampler, (float[]){0, NAN}, 2), -1);
}
