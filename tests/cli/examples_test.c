/* Training on example files, and the best checkpoint. python/tests/test_examples.py starts from text. */
#include "tests/cli/failure.h"

#define TRAIN "fuse8 train m --init --target cpu --threads 1 "
#define EXACT TRAIN "--fp8-recipe none "

static const char *random_examples(int count, int longest, unsigned short seed) {
    char *text = kept((size_t)count * (size_t)(longest + 1) + 1), *end = text;
    unsigned short random[3] = {seed};
    while (count--) {
        *end++ = 'Q';
        for (long left = 1 + nrand48(random) % (longest - 1); left; left--)
            *end++ = (char)('a' + nrand48(random) % 26);
        *end++ = '\n';
    }
    return text;
}

static void write_files(void) {
    succeed("mkdir m");
    write_text("m/config.json",
               "{\"model_type\": \"llama\", \"vocab_size\": 128, \"hidden_size\": 32, \"intermediate_size\": 32, "
               "\"num_hidden_layers\": 1, \"num_attention_heads\": 2, \"max_position_embeddings\": 600, "
               "\"attention_dropout\": 0.1, \"dtype\": \"float32\"}");
    write_examples("data", random_examples(12, 20, 1));
    write_examples("held-out", random_examples(9, 20, 2));
}

TestSuite(examples, .init = write_files, .fini = remove_scratch);

static double number_from(const char *command) {
    return strtod(succeed(command).out, NULL);
}

Test(examples, an_epoch_has_each_example_once_and_rows_are_nearly_full) {
    const char *text = random_examples(20000, 40, 3); /* more than are packed at a time */
    write_examples("many", text);
    write_text("lm.f8",
               "dim n <= 9999\ndim seq <= 64\n"
               "layer lm(ids: i32[1, seq], labels: i32[1, seq], positions: i32[1, seq], offsets: i32[n]) -> loss {\n"
               "  param table: f32[128, 1]\n"
               "  loss = cross_entropy(linear(embedding(ids, table), table), labels)\n}\n");
    Outcome outcome =
        succeed("fuse8 train lm.f8 --init --target cpu --threads 1 --fp8-recipe none --data many -D seq=1024 -o run");
    EXPECT_HAS(outcome.err, "They fill 100% of");
    cr_expect_eq(number_from("awk -F, '{ sum += $7 } END { print sum }' run/log.csv"),
                 (double)strlen(text) - 2 * 20000);
}

Test(examples, epochs_count_passes) {
    write_examples("four", "Qaaaa\nQbbbb\nQcccc\nQdddd\n");
    EXPECT_HAS(succeed(TRAIN "--data four -D seq=4 --epochs 2.5 -o run").err, "5 steps of up to 8 tokens, 2.5 passes");
    EXPECT_HAS(succeed(TRAIN "--data four -D seq=4 --epochs 4 -o run --resume").err,
               "8 steps of up to 8 tokens, 4 passes");
    EXPECT_HAS(succeed(TRAIN "--data four -D seq=4 --epochs 4 -o run --resume").err, "has already finished");
    expect_failure(TRAIN "--data four --epochs 1 --steps 2 -o other", 2, "not both");
}

Test(examples, validation_takes_each_example_once_however_they_are_packed) {
    succeed(EXACT "--data data --validation held-out --steps 1 -D seq=20 -D batch=1 -o narrow");
    succeed("printf abcdefghijklmnopqrstuvwxyzabcdefghijklmnopqrstuvwxyz > stream && " EXACT
            "--data stream --token-type u8 --validation held-out --steps 1 -D seq=31 -D batch=7 -o wide");
    double narrow = number_from("grep ^0, narrow/log.csv | cut -d, -f3");
    cr_expect_float_eq(narrow, log(128), 0.2);
    cr_expect_float_eq(number_from("grep ^0, wide/log.csv | cut -d, -f3"), narrow, 2e-6);
}

Test(examples, padding_has_no_part_in_a_load_balancing_loss) {
    succeed("sed -i 's/\"llama\"/\"mixtral\", \"num_local_experts\": 4, \"output_router_logits\": true, "
            "\"router_aux_loss_coef\": 1, \"num_key_value_heads\": 2/; s/0[.]1,/0,/' m/config.json");
    write_examples("two", "Qabcd\nQefgh\n");
    succeed(EXACT "--data two --validation two --steps 1 -D seq=8 -D batch=1 -o full");
    succeed(EXACT "--data two --validation two --steps 1 -D seq=8 -D batch=3 -o padded");
    cr_expect_float_eq(number_from("grep ^0, padded/log.csv | cut -d, -f3"),
                       number_from("grep ^0, full/log.csv | cut -d, -f3"), 2e-6);
}

Test(examples, a_folder_gets_a_length_that_fits_and_a_longer_example_is_named) {
    write_examples("long", text_of("Qab\n%0571d\nQcd\n%0650d\n", 0, 0));
    Outcome fitted = succeed(TRAIN "--data long --steps 1 -o run");
    EXPECT_HAS(fitted.err, "1 steps of up to 704 tokens");
    EXPECT_HAS(fitted.err, "warning: chats.jsonl:4 is the first example to pass the model's limit of 600");
    expect_failure(
        TRAIN "--data data --validation long -D seq=512 -o other", 1,
        "chats.jsonl:2: the example needs a sequence of 570 tokens, and the model takes 512; 2 examples are too long");
    succeed("mkdir g");
    write_text("g/config.json", "{\"model_type\": \"gpt2\", \"vocab_size\": 128, \"n_embd\": 8, \"n_layer\": 1, "
                                "\"n_head\": 1, \"n_positions\": 600}");
    expect_failure(
        "fuse8 train g --init --target cpu --data long -o other", 1,
        "chats.jsonl:4: the example needs a sequence of 649 tokens, and the model has learned positions for 600");
    succeed("! test -e other");
}

Test(examples, a_damaged_file_is_refused) {
    enum { TOKENS = 40, INDEX = TOKENS + 4 * 7, NAMES = INDEX + 2 * 16, SIZE = NAMES + sizeof "chats.jsonl" };
    static const struct {
        int at, value, size;
        const char *words;
    } cases[] = {
        {8, 2, SIZE, "has the format 2, and this release reads 1"},
        {8, 1, 20, "is truncated, within its header"},
        {8, 1, 4, "is truncated or damaged"},
        {8, 1, SIZE - 1, "it has 111 bytes, and its header says 112"},
        {16, 0, SIZE, "a count that is out of range"},
        {31, 0x40, SIZE, "a count that is out of range"},
        {INDEX, 1, SIZE, "entry 0 of its index is out of range"},
        {INDEX + 7, 0xFF, SIZE, "entry 0 of its index is out of range"},
        {INDEX + 16, 2, SIZE, "entry 1 of its index is out of range"},
        {INDEX + 16, 6, SIZE, "its last example ends before its tokens do"},
        {INDEX + 28, 12, SIZE, "entry 1 of its index is out of range"},
        {SIZE - 1, 'x', SIZE, "its names do not end in a zero byte"},
        {TOKENS + 4 * 3, 128, SIZE, "chats.jsonl:2: the example has the id 128, and the model's vocabulary has 128"},
    };
    const char *path = write_examples("sound", "Qab\nQcde\n");
    for (int i = 0; i < COUNT_OF(cases); i++) {
        char *bytes = read_file(path, NULL);
        bytes[cases[i].at] = (char)cases[i].value;
        write_bytes("bad.f8data", bytes, (size_t)cases[i].size);
        expect_failure(TRAIN "--data bad.f8data -o run", 1, cases[i].words);
    }
    expect_failure("fuse8 train " SOURCE_DIR "/examples/tiny-lm.f8 --init --target cpu -D seq=2 --data sound -o run", 1,
                   "chats.jsonl:2");
}

Test(examples, resuming_names_a_file_whose_marks_or_bounds_have_changed) {
    write_examples("marked", "QQab\nQcd\n");
    succeed(TRAIN "--data marked --steps 1 -o run");
    char *bytes = read_file(scratch_path("marked"), NULL);
    write_examples("bounded", "QQa\nbQcd\n");
    bytes[40 + 4 + 3] = '\x80';
    write_bytes("marked", bytes, 40 + 7 * 4 + 2 * 16 + sizeof "chats.jsonl");
    expect_failure(TRAIN "--data marked --steps 2 -o run --resume", 1, "and marked is now 2 examples of 7 tokens");
    expect_failure(TRAIN "--data bounded --steps 2 -o run --resume", 1, "and bounded is now 2 examples of 7 tokens");
}

/* It learns which letters come at all, and then learns its few examples by heart. */
#define OVERFIT TRAIN "--data data -D seq=32 --lr 0.01 --lr-schedule constant --warmup 0 "
#define KEEP_BEST OVERFIT "--validation held-out --validate-every 2 --keep-best "

Test(examples, the_model_is_that_of_the_best_checkpoint) {
    succeed(KEEP_BEST "--steps 30 -o run && rm -r run/model");
    Outcome outcome = succeed(KEEP_BEST "--steps 40 -o run --resume");
    int best = (int)number_from("awk -F, 'NR > 2 && $3' run/log.csv | sort -t, -g -k3 | head -n 1");
    cr_assert(best > 2 && best < 30, "%d", best);
    EXPECT_HAS(outcome.err, text_of("The model of step %d, which had the lowest validation loss", best));
    succeed(
        text_of(OVERFIT "--steps %d -o short && cmp short/model/model.safetensors run/model/model.safetensors", best));
    EXPECT_HAS(succeed(OVERFIT "--validation data --keep-best --steps 41 -o run --resume").err,
               "on other validation data is kept as run/best-1.safetensors");
    succeed("rm -r run/model* run/checkpoint.safetensors");
    expect_failure(KEEP_BEST "--steps 1 -o run --weights run/best.safetensors", 1, "run/best.safetensors");
    EXPECT_HAS(succeed(KEEP_BEST "--steps 1 -o run").err, "of an earlier run is kept as run/best-2.safetensors");
    expect_failure(OVERFIT "--keep-best -o other", 2, "--keep-best needs data to validate on");
}

Test(examples, a_best_model_that_is_worse_than_the_first_gets_a_warning) {
    write_examples("digits", "Q0123\nQ4567\n");
    EXPECT_HAS(succeed(TRAIN "--data data -D seq=32 --lr 0.3 --validation digits --keep-best --steps 3 -o worse").err,
               "warning: the validation loss was lower before training");
    cr_expect_null(strstr(succeed(OVERFIT "--validation data --keep-best --steps 3 -o better").err, "warning"));
}

Test(examples, a_run_that_is_killed_at_random_resumes_bit_for_bit) {
    expect_resumes_after_kills(0, KEEP_BEST "--steps 40 --save-every 3", 4);
}

Test(examples, so_does_one_of_several_ranks) {
    expect_resumes_after_kills(2, KEEP_BEST "--steps 30 --save-every 3 --dp 2", 1);
}

Test(examples, so_does_one_of_an_adapter) {
    expect_resumes_after_kills(0, KEEP_BEST "--steps 40 --save-every 3 --lora-rank 4", 4);
}

Test(examples, so_does_one_with_a_sharded_optimizer_and_bf16_moments) {
    expect_resumes_after_kills(2, OVERFIT "--steps 30 --save-every 3 --dp 2 --shard-optimizer --moment-type bf16",
                               getenv("FUSE8_THOROUGH") ? 8 : 1);
}
