/* With --ep, the command gives what plain replicas give on the CPU. */
#include "tests/conformance/conformance.h"

#define RUN "fuse8 run m.f8" FP32_SUMS " --mode train --weights w --threads 1 "

/* The weights "w", and a batch for each replica as "in", which the caller may change and save again. */
static f8_tensors *write_model(const char *spec, const char *dims, int replicas) {
    write_text("m.f8", spec);
    Run *run = run_open((Run){spec, "train none", dims});
    CHECK(f8_tensors_save(run->params, scratch_path("w"), error));
    f8_tensors *stacks = save_for_replicas(run->inputs, replicas, "in");
    run_close(run);
    return stacks;
}

static void run_replicas(int replicas, const char *options) {
    succeed_on(replicas, text_of(RUN "--target cpu --input in -o want --dp %d %s", replicas, options));
}

#define RUN_PLAN "fuse8 run plan" FP32_SUMS " --weights w --threads 1 --input in -o got "

/* Once, and not on each rank. */
static void compile_plan(int ranks, const char *options) {
    skip_without_gpus(ranks);
    succeed(text_of("fuse8 compile m.f8 --mode train --target " BACK_END " -o plan %s", options));
}

static void expect_as_replicas(int ranks, double tolerance, const char *options) {
    compile_plan(ranks, options);
    succeed_on(ranks, RUN_PLAN);
    expect_close_files("got", "want", tolerance, options);
}

Test(conformance, divided_experts_agree_with_replicas, .fini = remove_scratch) {
    skip_unless_quick(false);
    write_model(divided_experts_spec, "tokens=23", 2);
    run_replicas(2, "--fp8-recipe none");
    expect_as_replicas(4, 2e-5, "--fp8-recipe none --ep 2 --overlap-chunks 2 --tp 2 --sequence-parallel");
}

static const char given_routing_spec[] = "layer m(x: f32[5, 16], chosen: i32[5, 2], weights: f32[5, 2]) -> y {\n"
                                         "  param w: f32[4, 16, 16] = normal(0.3)\n"
                                         "  rows, counts = dispatch(x, chosen, groups = 4)\n"
                                         "  y = combine(grouped_linear(rows, w, counts), chosen, weights)\n"
                                         "}\n";

static void choose_experts(f8_tensors *inputs, int32_t usual, int32_t last) {
    f8_tensor chosen = tensor_in(inputs, "chosen");
    for (int64_t i = 0, count = f8_tensor_count(&chosen); i < count; i++)
        ((int32_t *)chosen.data)[i] = i + 1 < count ? usual : last;
    CHECK(f8_tensors_save(inputs, scratch_path("in"), error));
}

/* That fills all the room of two ranks, leaves two empty, and takes each token to one expert twice. */
Test(conformance, all_tokens_can_go_to_one_expert, .fini = remove_scratch) {
    choose_experts(write_model(given_routing_spec, NULL, 4), 3, 3);
    run_replicas(4, "--fp8-recipe none");
    expect_as_replicas(4, 2e-5, "--fp8-recipe none --dp 4 --ep 2");
}

Test(conformance, an_expert_out_of_range_fails_all_ranks, .fini = remove_scratch) {
    choose_experts(write_model(given_routing_spec, NULL, 2), 0, 4);
    compile_plan(2, "--fp8-recipe none --ep 2");
    Outcome outcome = shell(mpirun("--mca odls_base_sigkill_timeout 1 -n 2 " RUN_PLAN));
    cr_expect_eq(outcome.status, 1);
    EXPECT_HAS(outcome.err, "the expert 4 is out of range for 4 groups");
}

/* Each row's casts are as on one rank, and a power of two keeps a code exact when Wgrad scales it again. */
Test(conformance, tokens_travel_as_codes_and_scales, .fini = remove_scratch) {
    write_model(given_routing_spec, NULL, 2);
    for (const char *const *recipe = (const char *const[]){"mxfp8", "rowwise --freeze w", NULL}; *recipe; recipe++) {
        run_replicas(2, text_of("--fp8-recipe %s", *recipe));
        expect_as_replicas(2, with_fp8_sums(2e-5, 16), text_of("--fp8-recipe %s --ep 2", *recipe));
    }
}

/* A steady step has the scales of plain replicas. No cast here reads a sum, so each sees the same bits. */
Test(conformance, divided_experts_record_and_use_their_own_amaxes, .fini = remove_scratch) {
    write_model(given_routing_spec, NULL, 2);
    run_replicas(2, "--state-out first");
    compile_plan(2, "--ep 2 --overlap-chunks 2");
    succeed_on(2, RUN_PLAN "--state-out own");
    expect_close_files("own", "first", 0, "a cold step");
    run_replicas(2, "--state-in own --state-out second");
    succeed_on(2, RUN_PLAN "--state-in first --state-out own");
    expect_close_files("got", "want", with_fp8_sums(2e-5, 16), "a steady step");
    expect_close_files("own", "second", 0, "a steady step");
}

static const char *language_model(void) {
    return text_of("%s"
                   "layer lm(ids: i32[tokens], labels: i32[tokens]) -> loss {\n"
                   "  param table: f32[128, 32] = normal(1)\n"
                   "  y = moe(embedding(ids, table))\n"
                   "  loss = cross_entropy(linear(y, table), labels) + load_balancing_loss(0.1)\n"
                   "}\n",
                   divided_experts_spec);
}

Test(conformance, replicas_with_divided_experts_can_have_different_tokens, .fini = remove_scratch) {
    skip_unless_quick(false);
    skip_without_gpus(2);
    CHECK(f8_tensors_save(write_model(language_model(), "tokens=0", 2), scratch_path("none"), error));
    write_model(language_model(), "tokens=19", 2);
    const char *outputs[] = {"--target cpu --dp 2 -o want", "--target " BACK_END " --ep 2 -o got"};
    for (int i = 0; i < COUNT_OF(outputs); i++)
        succeed(mpirun(text_of("-n 1 " RUN "--fp8-recipe none --input none %s : -n 1 " RUN
                               "--fp8-recipe none --input in %s",
                               outputs[i], outputs[i])));
    expect_close_files("got", "want", 2e-5, "0 and 19 tokens");
}

static void train(int ranks, const char *folder, const char *options) {
    succeed_on(ranks,
               text_of("fuse8 train m.f8 --init --data m.f8 --token-type u8 --fp8-recipe none --threads 1 --lr 0.01 "
                       "--clip 0.01 -D tokens=16 -o %s %s",
                       folder, options));
}

/* Clipping makes every weight depend on the gradient's norm. */
Test(conformance, training_resumes_under_another_division_of_experts, .fini = remove_scratch) {
    skip_unless_quick(false);
    skip_without_gpus(4);
    write_text("m.f8", language_model());
    const char *divisions[] = {"--ep 4", "--target cpu", "--ep 2 --shard-optimizer"};
    for (int step = 1; step <= COUNT_OF(divisions); step++) {
        const char *common = text_of("--dp 4 --resume --steps %d", step), *division = divisions[step - 1];
        train(4, "plain", text_of("%s --target cpu", common));
        train(4, "divided", text_of("%s --target " BACK_END " %s", common, division));
    }
    expect_close_files("divided/checkpoint.safetensors", "plain/checkpoint.safetensors", 1e-4, "training");
}
