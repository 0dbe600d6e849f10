/* Training runs, their token files and their checkpoints. */
#include "tests/cli/failure.h"

#define SMALL "-D hidden=32 -D batch=2 -D seq=16 --target cpu "
#define TINY_LM "fuse8 train " SOURCE_DIR "/examples/tiny-lm.f8 --init --lr 0.01 " SMALL
#define TRAIN TINY_LM "--data text --token-type u8 "

static void write_data(void) {
    succeed("cp " SOURCE_DIR "/docs/language.md text");
}

TestSuite(train, .init = write_data, .fini = remove_scratch);

/* One cell of a run's log. */
static double logged(const char *folder, int step, int column) {
    return strtod(succeed(text_of("grep '^%d,' %s/log.csv | cut -d, -f%d", step, folder, column)).out, NULL);
}

static void expect_same_run(const char *a, const char *b) {
    expect_close_files(text_of("%s/checkpoint.safetensors", a), text_of("%s/checkpoint.safetensors", b), 0, a);
    cr_expect_str_eq(succeed(text_of("cut -d, -f1-8 %s/log.csv", a)).out,
                     succeed(text_of("cut -d, -f1-8 %s/log.csv", b)).out);
}

Test(train, the_loss_falls_and_the_weights_run) {
    Outcome outcome = succeed(TRAIN "--steps 60 --validation text -o run");
    EXPECT_HAS(outcome.err, "tokens/s");
    cr_expect_float_eq(logged("run", 0, 3), log(256), 0.1);
    cr_expect_lt(logged("run", 60, 3), 4);
    cr_expect_float_eq(logged("run", 3, 4), 0.01, 1e-9);
    cr_expect_float_eq(logged("run", 60, 4), 0.001, 1e-9);
    succeed(TRAIN "--steps 1 --validation text -o next --weights run/weights.safetensors --fp8-recipe none");
    cr_expect_float_eq(logged("next", 0, 3), logged("run", 60, 3), 0.05);
}

/* Its rate changes at every step, whatever the number of steps. */
#define OPEN_RUN TRAIN "--lr-schedule constant --warmup 1000 -D drop=0.1 --micro-batches 2 --threads 1 --save-every 11 "

/* The run is too long to end by itself, and gets the signal after its first checkpoint. */
static void expect_resumed(const char *signal, int status) {
    Outcome stopped =
        shell(text_of("env --default-signal " OPEN_RUN "--steps 1000000 -o broken & pid=$!; "
                      "while kill -0 $pid && ! test -e broken/checkpoint.safetensors; do sleep 0.01; done; "
                      "kill -%s $pid; wait $pid",
                      signal));
    cr_assert_eq(stopped.status, status, "%d: %s", stopped.status, stopped.err);
    long steps = strtol(succeed("wc -l < broken/log.csv").out, NULL, 10) + 15;
    expect_failure(OPEN_RUN "-o broken", 1, "give --resume");
    EXPECT_HAS(succeed(text_of(OPEN_RUN "--steps %ld -o broken --resume", steps)).err, "Resuming after step");
    succeed(text_of(OPEN_RUN "--steps %ld -o unbroken", steps));
    expect_same_run("unbroken", "broken");
    succeed("cmp unbroken/checkpoint.safetensors broken/checkpoint.safetensors");
}

Test(train, a_run_that_is_interrupted_resumes_bit_for_bit) {
    expect_resumed("INT", 130);
}

Test(train, a_run_whose_terminal_hangs_up_resumes_bit_for_bit) {
    expect_resumed("HUP", 129);
}

Test(train, a_run_that_is_killed_resumes_bit_for_bit) {
    expect_resumed("KILL", 137);
}

Test(train, a_plan_of_any_name_trains_as_its_spec) {
    succeed("fuse8 compile " SOURCE_DIR "/examples/tiny-lm.f8 " SMALL "--mode train --optimizer adamw -o plan");
    succeed("fuse8 train plan --init --lr 0.01 --data text --token-type u8 --steps 3 -o compiled");
    succeed(TRAIN "--steps 3 -o direct");
    expect_same_run("compiled", "direct");
}

Test(train, a_beta_of_zero_is_not_the_default) {
    succeed(TRAIN "--steps 3 -o default");
    succeed(TRAIN "--steps 3 -o zero --beta1 0 --beta2 0");
    succeed(TRAIN "--steps 3 -o tiny --beta1 1e-20 --beta2 1e-20");
    expect_same_run("zero", "tiny");
    cr_expect_neq(logged("zero", 3, 2), logged("default", 3, 2));
}

Test(train, ranks_follow_the_run_of_one_and_share_its_checkpoints) {
#define EXACT TRAIN "--steps 4 -D dtype=f32 --fp8-recipe none --lr-schedule constant "
    succeed(EXACT "--micro-batches 2 --ignore-token 32 -o one");
    succeed_on(2, EXACT "--dp 2 --ignore-token 32 -o replicas");
    expect_close_files("replicas/weights.safetensors", "one/weights.safetensors", 1e-4, "--dp 2");
    cr_expect_float_eq(logged("replicas", 4, 2), logged("one", 4, 2), 1e-5);

    succeed(EXACT "-D drop=0.2 -o whole");
    succeed(EXACT "-D drop=0.2 -o shared --steps 1");
    succeed_on(2, EXACT "-D drop=0.2 -o shared --resume --tp 2 --sequence-parallel --recompute 'layers.*'");
    expect_close_files("shared/checkpoint.safetensors", "whole/checkpoint.safetensors", 1e-4, "--tp 2");
}

static void write_npy(const char *name, const char *type, const char *shape, const void *data, size_t bytes) {
    char file[4096] = "\x93NUMPY\x01\x00\x76";
    snprintf(file + 10, 119, "%-117s\n",
             text_of("{'descr': '%s', 'fortran_order': False, 'shape': (%s), }", type, shape));
    memcpy(file + 128, data, bytes);
    write_bytes(name, file, 128 + bytes);
}

Test(train, every_form_of_token_file_gives_the_same_run) {
    int64_t wide[100];
    uint16_t words[100];
    uint8_t big_endian[400] = {0};
    for (int i = 0; i < 100; i++)
        wide[i] = words[i] = big_endian[4 * i + 3] = (uint8_t)(i * 37);
    write_bytes("raw.bin", words, sizeof words);
    write_npy("wide.npy", "<i8", "100,", wide, sizeof wide);
    write_npy("rows.npy", ">u4", "4, 25", big_endian, sizeof big_endian);
    EXPECT_HAS(succeed(TINY_LM "--data raw.bin --token-type u16 -o raw").err, "3 steps of 32 tokens, 1 passes");
    succeed(TINY_LM "--data wide.npy -o wide && " TINY_LM "--data rows.npy -o rows");
    EXPECT_HAS(succeed(TINY_LM "--data wide.npy --token-type u32 -o stated").err, "--token-type u32 is not used");
    EXPECT_LACKS(succeed(TINY_LM "--data wide.npy --validation raw.bin --token-type u16 -o mixed").err, "warning");
    expect_same_run("raw", "wide");
    expect_same_run("raw", "rows");
}

Test(train, bad_input_is_refused_by_name_before_the_first_step) {
    int32_t ids[40] = {[33] = 256};
    write_text("empty.bin", "");
    write_text("odd.bin", "\1\2\3");
    write_text("stub.npy", "\x93NU");
    write_npy("cut.npy", "<i4", "41,", ids, sizeof ids);
    write_npy("two.npy", "<i4", "20,", ids, sizeof ids);
    write_npy("beyond.npy", "<i4", "40,", ids, sizeof ids);
    write_npy("short.npy", "<i4", "16,", ids, 16 * sizeof *ids);
    write_npy("floats.npy", "<f4", "40,", ids, sizeof ids);
    static const char *const cases[][2] = {
        {"empty.bin", "empty.bin is empty"},
        {"odd.bin --token-type u16", "odd.bin is truncated"},
        {"stub.npy", "stub.npy is truncated"},
        {"cut.npy", "cut.npy is truncated: it has 40 of its 41 tokens"},
        {"two.npy", "two.npy has more than its array of 20 tokens"},
        {"beyond.npy", "beyond.npy has the id 256 at position 33, and the model's vocabulary has 256"},
        {"short.npy", "short.npy has 16 tokens, and one sequence takes 17"},
        {"floats.npy", "floats.npy holds '<f4'"},
        {"absent", "cannot read absent"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_failure(text_of(TINY_LM "-o run --data %s", cases[i][0]), 1, cases[i][1]);
    expect_failure("fuse8 train " SOURCE_DIR "/examples/mlp.f8 --target cpu --data text -o run", 1,
                   "whose first result is a scalar loss");
    expect_failure(TINY_LM "-o run", 2, "--data");
    expect_failure(TRAIN "-o run --lr 0", 2, "--lr must be above 0");
    expect_failure(TRAIN "-o run --lr 1e-60", 2, "--lr must be above 0");
    expect_failure(TRAIN "-o run --min-lr 0.1", 2, "--min-lr is above the peak");
    expect_failure(TRAIN "-o run --ignore-token 256", 2, "--ignore-token is 256, and the model's vocabulary has 256");
    cr_expect_neq(shell("test -e run").status, 0);

    succeed(TRAIN "--steps 1 -o run && cp run/log.csv log");
    expect_failure(TRAIN "-o run --resume -D hidden=64", 1,
                   "run/checkpoint.safetensors: the checkpoint is of another model: its 'table' is f32[256, 32]");
    succeed("cmp log run/log.csv");
}

Test(train, the_type_of_the_data_is_never_guessed) {
    int32_t ids[40];
    for (int i = 0; i < COUNT_OF(ids); i++)
        ids[i] = 1 + i;
    write_bytes("ids.bin", ids, sizeof ids);
    write_text("pointer.npy", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n");
    succeed("cp pointer.npy pointer.bin && yes '{\"text\": \"größe\"}' | head -50 > records && "
            "iconv -f UTF-8 -t UTF-16 records > wide && gzip -k text && mkdir m");
    write_text("m/config.json", "{\"model_type\": \"gpt2\", \"vocab_size\": 65536, \"n_embd\": 8, \"n_layer\": 1, "
                                "\"n_head\": 1}");
    expect_failure(TINY_LM "-o run --data ids.bin", 2, "state the type of its ids: --token-type");
    uint16_t narrow[200];
    for (int i = 0; i < COUNT_OF(narrow); i++)
        narrow[i] = (uint16_t)(1 + i % 20);
    write_bytes("u16.bin", narrow, sizeof narrow);
    expect_failure(TINY_LM "-o run --data u16.bin", 2, "state the type of its ids: --token-type");
    static const char *const cases[][2] = {
        {"u16.bin --token-type u8", "has a wider type"},
        {"ids.bin --token-type u16", "has a wider type"},
        {"text", "--token-type u8 trains this model on its bytes"},
        {"pointer.npy", "Git LFS pointer"},
        {"pointer.bin --token-type u8", "Git LFS pointer"},
        {"text --token-type u8 --validation pointer.bin", "Git LFS pointer"},
        {"text.gz --token-type u8", "compressed with gzip"},
        {"pickled --token-type u16", "is a Python pickle"},
        {"headed --token-type u16", "is llm.c's, with a header"},
    };
    write_bytes("pickled", "\x80\x04\x95\x07\0\0\0\0\0\0\0]\x94K\x01\x61.", 18);
    write_bytes("headed", (int32_t[300]){20240520, 1, 88}, 300 * sizeof(int32_t));
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_failure(text_of(TINY_LM "-o run --data %s", cases[i][0]), 1, cases[i][1]);
    for (const char *const *data = (const char *const[]){"records", "records --token-type u16",
                                                         "records --token-type u8", "wide --token-type u16", NULL};
         *data; data++)
        expect_failure(text_of("fuse8 train m --init --target cpu -D seq=8 -o run --data %s", *data), 1,
                       "holds text or JSON, not token ids");
    static const char *const texts[][3] = {{"два слова", "16LE", "u16"},
                                           {"два слова", "16BE", "u16"},
                                           {"два слова", "32LE", "u32"},
                                           {"没有空格的文字😀", "16LE", "u16"},
                                           {"\033[31mred\033[0m.", "8", "u16"}};
    for (int i = 0; i < COUNT_OF(texts); i++)
        expect_failure(text_of("yes '%s' | head -40 | iconv -f UTF-8 -t UTF-%s > bare && fuse8 train m --init "
                               "--target cpu -D seq=8 -o run --data bare --token-type %s",
                               texts[i][0], texts[i][1], texts[i][2]),
                       1, "holds text or JSON");
    expect_failure(
        "yes 'a b' | head -999 > cut && truncate -s +256 cut && fuse8 train m --init --target cpu -D seq=8 -o run "
        "--data cut --token-type u16",
        1, "holds text or JSON");
    succeed(TINY_LM
            "-o quiet --data ids.bin --token-type i32 >&- 2>&-; test -s quiet/log.csv && ! grep -v , quiet/log.csv");
    succeed("! test -e run && " TINY_LM "-o run --data ids.bin --token-type i32");
    succeed("yes 'a b' | head -20 | iconv -t UTF-16LE > bytes && " TINY_LM "-o other --data bytes --token-type u16");
}

Test(train, a_type_that_is_too_narrow_is_refused_and_the_right_one_is_taken) {
    static const struct {
        int vocabulary, size;
        const char *narrow, *right;
    } cases[] = {{300, 2, "u8", "u16"}, {5000, 2, "u8", "u16"}, {65700, 4, "u16", "u32"}, {70000, 4, "u16", "u32"}};
    write_text("lm.f8", "const vocab = 1\nlayer lm(ids: i32[1, 8], labels: i32[1, 8]) -> loss {\n"
                        "  param table: f32[vocab, 4]\n"
                        "  loss = cross_entropy(linear(embedding(ids, table), table), labels)\n}\n");
    for (int i = 0; i < COUNT_OF(cases); i++) {
        char bytes[1000 * 4];
        for (int32_t at = 0; at < 1000; at++)
            memcpy(bytes + (size_t)at * cases[i].size, &(int32_t){at * 7919 % cases[i].vocabulary}, cases[i].size);
        write_bytes("ids", bytes, (size_t)1000 * cases[i].size);
        const char *train = text_of("fuse8 train lm.f8 --init --target cpu --fp8-recipe none --steps 1 --data ids "
                                    "-D vocab=%d -o run%d --token-type",
                                    cases[i].vocabulary, i);
        expect_failure(text_of("%s %s", train, cases[i].narrow), 1, "has a wider type");
        succeed(text_of("%s %s", train, cases[i].right));
    }
}

Test(train, long_sequences_and_other_generation_settings_are_warned_of) {
    succeed("mkdir m");
    write_text("m/config.json",
               "{\"model_type\": \"llama\", \"vocab_size\": 256, \"hidden_size\": 32, \"intermediate_size\": 64, "
               "\"num_hidden_layers\": 1, \"num_attention_heads\": 2, \"max_position_embeddings\": 8}");
    write_text("m/generation_config.json", "{\"eos_token_id\": 2}");
#define ONE_STEP "fuse8 train m --target cpu --data text --token-type u8 --steps 1 -D batch=1 "
    EXPECT_LACKS(succeed(ONE_STEP "--init -D seq=8 -o first").err, "warning");
    Outcome longer = succeed(ONE_STEP "--weights first/model -D seq=9 -o longer");
    EXPECT_HAS(longer.err, "warning: sequences of 9 tokens pass the model's limit of 8");
    EXPECT_LACKS(longer.err, "generation");
    write_text("first/model/generation_config.json", "{\"eos_token_id\": 3}");
    write_text("first/model/chat_template.jinja", "{{ messages }}");
    EXPECT_HAS(succeed(ONE_STEP "--weights first/model -D seq=8 -o chat").err,
               "not the chat_template.jinja of first/model");
    EXPECT_HAS(succeed(ONE_STEP "--weights first/model -D seq=8 -o other").err,
               "not the generation_config.json of first/model");
}

/* The run waits at a full pipe for its progress lines, so the change comes between its start and its end. */
static const char *train_during(const char *model, const char *change) {
    return text_of("{ fuse8 train %s --init --target cpu --threads 1 --data text --token-type u8 -D batch=1 -D seq=2 "
                   "--validation text --validation-batches 1 --validate-every 1 --steps 1200 --save-every 1200 -o run "
                   "2>&1; echo $? > status; } | { until test -s run/log.csv || test -s status; do sleep 0.01; done; "
                   "%s; tail -n 1 >&2; }; exit $(cat status)",
                   model, change);
}

Test(train, the_trained_model_never_gets_the_files_of_another_folder) {
    succeed("mkdir m");
    write_text("m/config.json", "{\"model_type\": \"llama\", \"vocab_size\": 256, \"hidden_size\": 8, "
                                "\"intermediate_size\": 8, \"num_hidden_layers\": 1, \"num_attention_heads\": 1}");
    succeed("cp -r m other && echo {} > m/tokenizer.json && echo [] > other/tokenizer.json && ln -s m latest");
    succeed(train_during("latest", "ln -sfn other latest"));
    succeed("cmp m/tokenizer.json run/model/tokenizer.json && rm -r run status");
    expect_failure(train_during("m", "mv m old && mv other m"), 1, "another folder has taken the place of m");
    succeed("test -s run/checkpoint.safetensors && ! test -e run/model");
}

Test(train, a_folder_is_fine_tuned_into_a_folder_that_is_served) {
    succeed("mkdir m");
    write_text("m/config.json",
               "{\"model_type\": \"llama\", \"vocab_size\": 256, \"hidden_size\": 32, \"intermediate_size\": 64, "
               "\"num_hidden_layers\": 1, \"num_attention_heads\": 2, \"dtype\": \"bfloat16\"}");
    write_text("m/tokenizer.json", "{}");
    write_text("abc", "abcdabcdabcdabcdabcdabcdabcdabcdabcd");
#define FOLDER_OPTIONS " --target cpu -D seq=16 --data abc --token-type u8 --lr 0.02 "
    succeed("fuse8 train m --init --steps 1 -o first" FOLDER_OPTIONS "&& fuse8 quantize first/model -o a/b/fp8");
    succeed("fuse8 train a/b/fp8 --steps 40 --freeze '*mlp*' -o run" FOLDER_OPTIONS
            "&& cmp m/tokenizer.json run/model/tokenizer.json");
    Outcome outcome = succeed("fuse8 generate run/model --target cpu --prompt 97,98 --generate 4");
    cr_expect_str_eq(outcome.out, "99 100 97 98\n");
    EXPECT_LACKS(outcome.err, "warning");
    EXPECT_LACKS(read_file(scratch_path("run/model/config.json"), NULL), "quantization");
    cr_expect_eq(tensor_in(load_scratch("run/model"), "model.layers.0.mlp.up_proj.weight").dtype, F8_BF16);
}
