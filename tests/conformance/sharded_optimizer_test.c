/* A run with --shard-optimizer ends where plain data parallelism does, and checkpoints pass between all divisions. */
#include "tests/conformance/conformance.h"

/* The table is tied and has rows that no ranks divide, the gain is too small to slice, and `fixed` is frozen. */
static const char model[] = "const dtype = f32\n"
                            "const width = 32\n"
                            "const ffn = 64\n"
                            "layer m(ids: i32[2, 9]) -> loss {\n"
                            "  param table: dtype[257, width] = normal(0.3)\n"
                            "  param gain: dtype[width] = 1\n"
                            "  param up: dtype[2 * ffn, width] = normal(0.3)\n"
                            "  param down: dtype[width, ffn] = normal(0.3)\n"
                            "  frozen param fixed: dtype[width, width] = normal(0.3)\n"
                            "  context, last = split(ids, [8, 1])\n"
                            "  first, labels = split(ids, [1, 8])\n"
                            "  h = swiglu(linear(rmsnorm(embedding(context, table), gain), up, parallel = column))\n"
                            "  h = linear(linear(h, down, parallel = row), fixed)\n"
                            "  loss = cross_entropy(linear(h, table), labels)\n"
                            "}\n";

#define TRAIN                                                                                          \
    "fuse8 train m.f8 --init --data m.f8 --token-type u8 --lr 0.01 --lr-schedule constant --warmup 0 " \
    "--clip 0.01 --threads 1 --target " BACK_END " "
#define EXACT "--fp8-recipe none "

static void train(int ranks, const char *options, const char *folder) {
    succeed_on(ranks, text_of(TRAIN "%s -o %s", options, folder));
}

static void expect_checkpoints_agree(const char *got, const char *want, double tolerance) {
    expect_close_files(text_of("%s/checkpoint.safetensors", got), text_of("%s/checkpoint.safetensors", want), tolerance,
                       got);
    expect_close_files(text_of("%s/weights.safetensors", got), text_of("%s/weights.safetensors", want), tolerance, got);
}

Test(conformance, a_sharded_run_resumes_under_other_divisions, .fini = remove_scratch) {
    skip_without_gpus(4);
    write_text("m.f8", model);
    train(0, EXACT "--steps 3 --micro-batches 4", "one");
    train(4, EXACT "--steps 1 --micro-batches 2 --tp 2 --dp 2 --shard-optimizer", "moved");
    train(0, EXACT "--steps 2 --micro-batches 4 --resume", "moved");
    train(4, EXACT "--steps 3 --dp 4 --shard-optimizer --resume", "moved");
    expect_checkpoints_agree("moved", "one", 1e-4);
}

/* Two terms have one sum, and without clipping nothing depends on the order of the norm's. */
static void expect_same_bits_when_sharded(const char *options) {
    skip_without_gpus(2);
    succeed("rm -rf plain sharded");
    train(2, text_of("--steps 2 --clip 0 --dp 2 %s", options), "plain");
    train(2, text_of("--steps 2 --clip 0 --dp 2 --shard-optimizer %s", options), "sharded");
    expect_close_files("sharded/weights.safetensors", "plain/weights.safetensors", 0, options);
    expect_checkpoints_agree("sharded", "plain", 1e-6);
}

Test(conformance, slices_are_cast_to_the_codes_of_the_whole, .fini = remove_scratch) {
    write_text("m.f8", model);
    const char *cases[] = {"--fp8-recipe delayed --moment-type bf16",
                           "--fp8-recipe mxfp8",
                           "--fp8-recipe tensorwise",
                           "--fp8-recipe rowwise -D ffn=33",
                           "--fp8-recipe blockwise -D ffn=128",
                           "--fp8-recipe mxfp8-32x32",
                           "--fp8-recipe nvfp4",
                           "--fp8-recipe delayed --zero-redundancy-weights",
                           "--fp8-recipe rowwise --zero-redundancy-weights --no-fuse"};
    for (int i = 0; i < (getenv("FUSE8_THOROUGH") ? COUNT_OF(cases) : 2); i++)
        expect_same_bits_when_sharded(text_of("-D dtype=bf16 %s", cases[i]));
}
