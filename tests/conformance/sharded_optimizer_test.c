/* A run with --shard-optimizer ends where plain data parallelism does, and checkpoints pass between all divisions. */
#include <math.h>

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

/* In f16 the first steps overflow. `row` has too few rows for the ranks, and `long` a length that they do not divide.
 */
Test(conformance, slices_of_any_shape_skip_steps_together, .fini = remove_scratch) {
    skip_without_gpus(3);
    write_text("m.f8", "layer m(ids: i32[1, 3]) -> loss {\n"
                       "  param table: f16[256, 8] = normal(1)\n"
                       "  param row: f32[1, 65537] = normal(0.01)\n  param long: f32[65537] = normal(0.01)\n"
                       "  context, last = split(ids, [2, 1])\n  first, labels = split(ids, [1, 2])\n"
                       "  logits = linear(embedding(context, table), table)\n"
                       "  loss = cross_entropy(logits, labels) + sum(reshape(row, [-1]) * long)\n"
                       "}\n");
    if (strcmp(BACK_END, "cpu") != 0 && !getenv("FUSE8_THOROUGH"))
        cr_skip_test("the simulated device takes long for such rows");
    train(3, EXACT "--steps 6 --weight-decay 1 --dp 3", "plain");
    train(3, EXACT "--steps 6 --weight-decay 1 --dp 3 --shard-optimizer", "sharded");
    expect_checkpoints_agree("sharded", "plain", 1e-4);
    const float *progress = tensor_in(load_scratch("sharded/checkpoint.safetensors"), "optimizer.progress").data;
    cr_expect(progress[0] > 0 && progress[1] > 0, "%g steps were applied, and %g skipped", progress[0], progress[1]);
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
                           "--fp8-recipe blockwise -D ffn=128",
                           "--fp8-recipe mxfp8",
                           "--fp8-recipe tensorwise",
                           "--fp8-recipe rowwise -D ffn=33",
                           "--fp8-recipe mxfp8-32x32",
                           "--fp8-recipe nvfp4",
                           "--fp8-recipe delayed --zero-redundancy-weights",
                           "--fp8-recipe rowwise --zero-redundancy-weights --no-fuse"};
    int usual = strcmp(BACK_END, "cpu") != 0 ? 1 : 3;
    for (int i = 0; i < (getenv("FUSE8_THOROUGH") ? COUNT_OF(cases) : usual); i++)
        expect_same_bits_when_sharded(text_of("-D dtype=bf16 %s", cases[i]));
}

/* ---- Moments in BF16 */

static const char constant_gradient[] = "layer m(x: f32[32, 64]) -> loss {\n"
                                        "  param w: f32[32, 64]\n"
                                        "  loss = sum(reshape(w * x, [-1]))\n"
                                        "}\n";

static f8_tensors *checkpoint_of(const Run *run) {
    f8_tensors *checkpoint;
    CHECK(f8_tensors_create(&checkpoint, error));
    CHECK(f8_instance_read_checkpoint(run->instance, checkpoint, error));
    return checkpoint;
}

/* The mean of the second moment, as a share of the gradient's square. */
static double second_moment_after(const Run *run, int steps, double beta2) {
    for (int step = 0; step < steps; step++)
        CHECK(f8_train_step(run->instance, 0, 0.01,
                            &(f8_optimizer_options){sizeof(f8_optimizer_options), .beta2 = beta2}, error));
    f8_tensors *checkpoint = checkpoint_of(run);
    f8_tensor moment = tensor_in(checkpoint, "w.adamw.exp_avg_sq"), x = tensor_in(run->inputs, "x");
    const double *moments = values_of(&moment), *gradient = values_of(&x);
    double sum = 0;
    for (int64_t i = 0; i < f8_tensor_count(&x); i++)
        sum += moments[i] / (gradient[i] * gradient[i]);
    f8_tensors_destroy(checkpoint);
    return sum / (double)f8_tensor_count(&x);
}

static void resume_from(const Run *to, const Run *from, f8_dtype stored) {
    f8_tensors *checkpoint = checkpoint_of(from);
    cr_expect_eq(tensor_in(checkpoint, "w.adamw.exp_avg").dtype, stored);
    CHECK(f8_instance_write_checkpoint(to->instance, checkpoint, error));
    f8_tensors_destroy(checkpoint);
}

/* Each step adds a thousandth of the moment, which rounding to the nearest BF16 would drop. */
Test(conformance, bf16_moments_keep_small_updates_and_resume_as_f32) {
    enum { STEPS = 20 };
    Run *wide = open_on_back_end(constant_gradient, "train none adamw", NULL);
    Run *narrow = open_on_back_end(constant_gradient, "train none adamw moment_type:bf16", NULL);
    second_moment_after(wide, 1, 0.5);
    resume_from(narrow, wide, F8_F32);
    double start = second_moment_after(narrow, 0, 0), end = second_moment_after(narrow, STEPS, 0.999);
    cr_expect_float_eq(start, 0.5, 1e-4);
    cr_expect_float_eq(end - start, 0.5 * (1 - pow(0.999, STEPS)), 1e-3);
    resume_from(wide, narrow, F8_BF16);
    cr_expect(second_moment_after(wide, 0, 0) == end);
    run_close(narrow);
    run_close(wide);
}
