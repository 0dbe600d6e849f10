/* LoRA: the function that it gives, its gradients under each recipe, and that the frozen weights are kept once. */
#include "tests/conformance/conformance.h"

/* Two linears of one input, a transposed weight, stacked experts, and a head. */
static const char spec[] = "dim tokens <= 32\n"
                           "layer expert() -> w {\n"
                           "  param weight: f32[32, 64]\n"
                           "  w = weight\n"
                           "}\n"
                           "layer model(x: f32[tokens, 32], counts: i32[2]) -> y {\n"
                           "  param gate.weight: f32[64, 32]\n"
                           "  param up.weight: f32[64, 32]\n"
                           "  param mix.weight: f32[64, 64]\n"
                           "  param head.weight: f32[8, 32]\n"
                           "  h = silu(linear(x, gate.weight, parallel = column)) * "
                           "linear(x, up.weight, parallel = column)\n"
                           "  h = linear(h, transpose(mix.weight), parallel = row)\n"
                           "  h = grouped_linear(h, stack([expert(name = \"e.0\"), expert(name = \"e.1\")]), counts)\n"
                           "  y = linear(h, head.weight, recipe = none)\n"
                           "}\n";

#define ADAPTED "lora_rank:4 lora_alpha:2 "

TestSuite(lora, .fini = remove_scratch);

/* B is far from its first value, with which the gradient of A is zero. */
static Run *open_adapted(const char *options) {
    Run *run = open_on_back_end(spec, text_of(ADAPTED "%s", options), NULL);
    const char *name;
    for (size_t i = 0; (name = f8_tensors_name(run->params, i)); i++) {
        f8_tensor param = tensor_of(run, name);
        double *values = values_of(&param);
        for (int64_t at = 0; at < f8_tensor_count(&param); at++)
            values[at] = strstr(name, "lora_B") ? sin((double)(at * at)) / 8 : strstr(name, "scale") ? 0.5 : values[at];
        set_values(run, name, values);
    }
    return run;
}

static void merge_into(Run *plain, const Run *adapted, const char *weight, const char *stem, int group) {
    f8_tensor a = tensor_of(adapted, text_of("%s.lora_A.weight", stem)),
              b = tensor_of(adapted, text_of("%s.lora_B.weight", stem));
    int64_t inputs = a.shape[a.rank - 1], outputs = b.shape[b.rank - 2], rank = b.shape[b.rank - 1];
    const double *left = values_of(&b) + group * outputs * rank, *right = values_of(&a) + group * rank * inputs;
    double *values = values_named(adapted, weight);
    for (int64_t row = 0; row < outputs; row++)
        for (int64_t column = 0; column < inputs; column++)
            for (int64_t k = 0; k < rank; k++)
                values[strcmp(stem, "mix") ? row * inputs + column : column * outputs + row] +=
                    0.5 * left[row * rank + k] * right[k * inputs + column];
    set_values(plain, weight, values);
}

static double distance_of(const Run *got, const Run *want, const char *name) {
    f8_tensor tensor = tensor_of(want, name);
    return relative_distance(values_named(got, name), values_of(&tensor), f8_tensor_count(&tensor));
}

Test(lora, the_model_is_that_of_the_merged_weights) {
    Run *adapted = open_adapted("none"), *plain = open_on_back_end(spec, "none", NULL);
    set_values(plain, "head.weight", values_named(adapted, "head.weight"));
    merge_into(plain, adapted, "gate.weight", "gate", 0);
    merge_into(plain, adapted, "up.weight", "up", 0);
    merge_into(plain, adapted, "mix.weight", "mix", 0);
    merge_into(plain, adapted, "e.0.weight", "e", 0);
    merge_into(plain, adapted, "e.1.weight", "e", 1);
    run_step(adapted);
    run_step(plain);
    cr_expect_lt(distance_of(adapted, plain, "y"), on_real_gpu() ? 2e-3 : 1e-5); /* which may multiply in TF32 */
    run_close(plain);
    run_close(adapted);
}

/* A cast is off by up to 4% in E4M3, 7% in E5M2 and 15% in FP4, and a gradient passes a dozen, whose errors add as
 * squares. A scale that was lost or misplaced would be off by far more. */
Test(lora, a_quantized_base_gives_the_gradients_of_the_wide_one) {
    static const struct {
        const char *recipe;
        double tolerance;
    } cases[] = {{"rowwise", 0.14},   {"nvfp4", 0.5},  {"delayed", 0.2}, {"tensorwise", 0.2},
                 {"blockwise", 0.14}, {"mxfp8", 0.14}, {"mxfp4", 0.5}};
    Run *wide = open_adapted("train none");
    run_step(wide);
    int count = !strcmp(BACK_END, "cpu") || getenv("FUSE8_THOROUGH") ? COUNT_OF(cases) : 2;
    for (int i = 0; i < count; i++) {
        Run *run = open_adapted(text_of("train %s", cases[i].recipe));
        run_step(run);
        const char *name;
        for (size_t at = 0; (name = f8_tensors_name(run->params, at)); at++)
            if (strstr(name, "lora_A") || strstr(name, "lora_B"))
                cr_expect_lt(distance_of(run, wide, text_of("%s.grad", name)), cases[i].tolerance, "%s, %s: %g", name,
                             cases[i].recipe, distance_of(run, wide, text_of("%s.grad", name)));
        cr_expect_lt(distance_of(run, wide, "x.grad"), cases[i].tolerance, "%s", cases[i].recipe);
        run_close(run);
    }
    run_close(wide);
}

Test(lora, ranks_give_the_gradients_of_one) {
    skip_without_gpus(2);
    write_text("m.f8", spec);
    Run *run = open_adapted("train none");
    CHECK(f8_tensors_save(run->params, scratch_path("w"), error));
    CHECK(f8_tensors_save(run->inputs, scratch_path("in"), error));
    run_close(run);
#define RUN "fuse8 run m.f8 --target " BACK_END " --mode train --recipe none --weights w --input in "
    succeed_on(0, RUN "-o one");
    succeed_on(2, RUN "-o split --tp 2 --sequence-parallel");
    expect_close_files("split", "one", on_real_gpu() ? 2e-3 : 1e-5, "--tp 2");
}

/* The head is square, so that its scales would fit either operand. */
Test(lora, a_quantized_head_keeps_its_loss_in_chunks) {
    const char *head = "layer f(x: f32[6, 16], labels: i32[6]) -> loss {\n"
                       "  param head.weight: f32[16, 16] = normal(1)\n"
                       "  loss = cross_entropy(linear(x, head.weight), labels)\n"
                       "}\n";
    Run *run = open_on_back_end(head, ADAPTED "train rowwise loss_chunks:2", NULL);
    CHECK(f8_forward(run->instance, NULL, error));
    double of_forward = *values_named(run, "loss");
    run_step(run);
    cr_expect_float_eq(*values_named(run, "loss"), of_forward, 1e-6 * of_forward);
    run_close(run);
}
