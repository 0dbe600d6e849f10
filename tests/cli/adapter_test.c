/* Training an adapter on a model folder, and what the commands do with one. python/tests hold it against peft. */
#include "tests/cli/failure.h"

#define OPTIONS " --data tokens --token-type u8 -D batch=2 -D seq=16 --target cpu --threads 1 --lr 0.02 "
#define TRAIN "fuse8 train m" OPTIONS
#define ADAPT TRAIN "--lora-rank 4 "
#define RUN " --target cpu -D batch=2 -D seq=16 --input in "

static void write_family(const char *family, const char *more) {
    succeed("mkdir -p m && cp " SOURCE_DIR "/docs/language.md tokens");
    write_text("m/config.json",
               text_of("{\"model_type\": \"%s\", \"vocab_size\": 256, \"hidden_size\": 64, "
                       "\"intermediate_size\": 64, \"num_hidden_layers\": 1, \"num_attention_heads\": 4, "
                       "\"num_key_value_heads\": 2, \"dtype\": \"float32\"%s}",
                       family, more));
    char *spec;
    CHECK(f8_import(scratch_path("m"), &spec, error));
    Run *run = run_open((Run){text_of("%s", spec), "none batch=2 seq=16"});
    f8_text_destroy(spec);
    CHECK(f8_tensors_save(run->params, scratch_path("m/model.safetensors"), error));
    CHECK(f8_tensors_save(run->inputs, scratch_path("in"), error));
    run_close(run);
}

static void write_model(void) {
    write_family("mixtral", ", \"num_local_experts\": 2");
}

TestSuite(adapter, .init = write_model, .fini = remove_scratch);

static double logged(const char *folder, int step, int column) {
    return strtod(succeed(text_of("grep '^%d,' %s/log.csv | cut -d, -f%d", step, folder, column)).out, NULL);
}

Test(adapter, the_adapter_the_checkpoint_and_the_merged_model_are_one_model) {
    succeed(ADAPT "--lora-alpha 6 --steps 30 --validation tokens --recipe none -o run");
    cr_expect_lt(logged("run", 30, 3), logged("run", 0, 3) - 0.5);
    succeed("fuse8 run run/model" RUN "-o merged && fuse8 run m --adapter run/adapter" RUN "-o adapted");
    expect_close_files("adapted", "merged", 1e-4, "--adapter");
    succeed("fuse8 run m --weights run/checkpoint.safetensors --lora-rank 4 --lora-alpha 6" RUN "-o resumed");
    expect_close_files("resumed", "adapted", 0, "the checkpoint");
    expect_failure("fuse8 run m --weights run/checkpoint.safetensors" RUN "-o x", 1,
                   "give the --lora options of its run");
    expect_failure("fuse8 run m --weights run/checkpoint.safetensors --lora-rank 4" RUN "-o x", 1, "lora_scale");
    cr_expect_str_eq(succeed("fuse8 generate m --adapter run/adapter --prompt 1,2,3 --generate 8").out,
                     succeed("fuse8 generate run/model --prompt 1,2,3 --generate 8").out);

    succeed(TRAIN "--adapter run/adapter --steps 1 --validation tokens --recipe none -o further");
    cr_expect_float_eq(logged("further", 0, 3), logged("run", 30, 3), 1e-6);
    succeed("cmp further/adapter/adapter_config.json run/adapter/adapter_config.json");
    expect_failure(ADAPT "--adapter run/adapter -o x", 2, "--adapter brings its own ranks");
    expect_failure(TRAIN "--adapter run/adapter --resume -o run", 1, "would overwrite the model that it starts from");
    expect_failure("fuse8 run m --adapter m" RUN "-o x", 1, "not a folder with peft's adapter_config.json");
}

Test(adapter, a_finished_adapter_is_never_replaced) {
    succeed(ADAPT "--steps 2 -o run && cp -r run/adapter first");
    succeed(ADAPT "--steps 3 -o run --resume && diff -r first run/adapter-1 && ! diff -r first run/adapter");
    succeed("mv run/model last && " ADAPT "--steps 3 -o run --resume && diff -r last run/model");
    succeed("diff -r run/adapter run/adapter-2 && rm -r run/model run/checkpoint.safetensors");
    expect_failure(ADAPT "-o run", 1, "run/adapter is a finished model");
}

Test(adapter, a_run_that_is_killed_resumes_bit_for_bit) {
#define OPEN_RUN ADAPT "--lr-schedule constant --warmup 1000 --save-every 3 "
    shell(OPEN_RUN "--steps 1000000 -o broken & pid=$!; "
                   "while kill -0 $pid && ! test -e broken/checkpoint.safetensors; do sleep 0.01; done; "
                   "kill -KILL $pid; wait $pid");
    long steps = strtol(succeed("wc -l < broken/log.csv").out, NULL, 10) + 5;
    EXPECT_HAS(succeed(text_of(OPEN_RUN "--steps %ld -o broken --resume", steps)).err, "Resuming after step");
    succeed(text_of(OPEN_RUN "--steps %ld -o unbroken --recompute 'model.layers.*'", steps));
    succeed("diff -r unbroken/adapter broken/adapter && diff -r unbroken/model broken/model");
    const f8_tensors *checkpoint = load_scratch("broken/checkpoint.safetensors");
    const char *name;
    for (size_t i = 0; (name = f8_tensors_name(checkpoint, i)); i++)
        cr_expect(strncmp(name, "model.", strlen("model.")) != 0 || strstr(name, ".lora_"), "%s", name);
}

Test(adapter, resuming_names_an_option_that_has_changed) {
    succeed(ADAPT "--steps 1 -o run");
    expect_failure(TRAIN "--steps 2 -o run --resume", 1, "--lora-rank was 4, and is now 0");
    expect_failure(ADAPT "--lora-alpha 8 --steps 2 -o run --resume", 1, "--lora-alpha was 0, and is now 8");
    expect_failure(ADAPT "--lora-targets '*.q_proj' --steps 2 -o run --resume", 1,
                   "--lora-targets was not given, and is now *.q_proj");
    expect_failure("fuse8 train run/adapter" OPTIONS "-o other", 1, "give the model that it adapts");
}

Test(adapter, ranks_train_as_one_does) {
#define EXACT ADAPT "--steps 3 --recipe none --epsilon 1e-4 "
    succeed(EXACT "--micro-batches 2 -o one");
    succeed_on(4, EXACT "--dp 2 --tp 2 --sequence-parallel -o four");
    expect_close_files("four/adapter/adapter_model.safetensors", "one/adapter/adapter_model.safetensors", 1e-3,
                       "ranks");
}

/* A checkpoint of the weights alone computes what its dequantized copy does, which an export rounds to BF16. */
Test(adapter, a_quantized_checkpoint_keeps_its_codes) {
    const char *const recipes[] = {"rowwise", "blockwise", "mxfp4", "nvfp4"};
    f8_tensors *none;
    CHECK(f8_tensors_create(&none, error));
    for (int i = 0; i < COUNT_OF(recipes); i++) {
        if (!strcmp(recipes[i], "nvfp4")) /* in which transformers cannot read experts */
            write_family("llama", "");
        succeed(text_of("rm -rf q qi wide a b c && fuse8 quantize m --recipe %s --weights-only -o q && "
                        "fuse8 quantize m --recipe %s -o qi",
                        recipes[i], recipes[i]));
        CHECK(f8_export(scratch_path("q"), none, scratch_path("wide"), error));
        succeed("fuse8 train wide" OPTIONS "--lora-rank 4 --recipe none -D dtype=f32 --steps 1 -o a");
        succeed("fuse8 train q" OPTIONS "--lora-rank 4 --steps 1 -o b");
        succeed("fuse8 train qi" OPTIONS "--lora-rank 4 --steps 1 -o c");
        cr_expect_float_eq(logged("b", 1, 5) / logged("a", 1, 5), 1, 0.01, "%s", recipes[i]);
        cr_expect_float_eq(logged("c", 1, 5) / logged("a", 1, 5), 1, 0.2, "%s", recipes[i]);
        succeed("fuse8 train qi" OPTIONS "--lora-rank 4 --steps 2 -o c --resume");
        succeed("fuse8 run q --adapter b/adapter" RUN "-o adapted && fuse8 run b/model -D dtype=f32" RUN "-o merged");
        expect_close_files("adapted", "merged", 0.03, recipes[i]);
        const char *ir =
            succeed("fuse8 compile qi --mode train --lora-rank 4 --target cpu --dump-after adopt -o p").err;
        cr_expect_null(strstr(ir, "q_proj.weight\" frozen=1 : f32"));
        EXPECT_HAS(ir, "q_proj.weight_scale");
    }
    f8_tensors_destroy(none);
}

Test(adapter, a_head_that_is_stored_quantized_gives_the_same_step_in_chunks) {
    succeed("fuse8 quantize m --quantize-head -o q");
    succeed("fuse8 train q" OPTIONS "--lora-rank 4 --steps 1 --loss-chunks 1 -o whole");
    succeed("fuse8 train q" OPTIONS "--lora-rank 4 --steps 1 --loss-chunks 3 -o chunked");
    cr_expect_float_eq(logged("chunked", 1, 2) / logged("whole", 1, 2), 1, 1e-6, "the loss");
    cr_expect_float_eq(logged("chunked", 1, 5) / logged("whole", 1, 5), 1, 1e-6, "the gradient's norm");
}
