/* A recipe for each GEMM. No GEMM of a lone linear reads another's product, so each must give what it does in a plan
 * that has its recipe throughout. */
#include "tests/conformance/conformance.h"

static const char *const products[GEMM_ROLE_COUNT] = {"y", "x.grad", "weight.grad"};

/* By the second step, a delayed scale is not the tensor's own. */
static Run *after_one_step(const char *spec, const char *options) {
    Run *run = open_on_back_end(spec, text_of("train k=40 n=24 tokens=37 %s", options), NULL);
    run_step(run);
    scale_values(run, "x", 0.3);
    scale_values(run, "y.grad", 1.7);
    return run;
}

static void expect_each_as_alone(const char *spec, const char *const recipes[GEMM_ROLE_COUNT], const char *others) {
    Run *mixed = after_one_step(spec, text_of("fprop_recipe:%s dgrad_recipe:%s wgrad_recipe:%s %s", recipes[0],
                                              recipes[1], recipes[2], others));
    expect_step_agrees(mixed, 1e-5);
    for (GemmRole role = 0; role < GEMM_ROLE_COUNT; role++) {
        Run *alone = after_one_step(spec, text_of("%s %s", recipes[role], others));
        run_step(alone);
        f8_tensor got = tensor_of(mixed, products[role]);
        cr_expect_leq(relative_distance(values_of(&got), values_named(alone, products[role]), f8_tensor_count(&got)),
                      1e-6, "%s under %s", products[role], mixed->options);
        run_close(alone);
    }
    run_close(mixed);
}

#define APART_TEST(name, spec, fprop, dgrad, wgrad, others)                             \
    Test(conformance, gemms_apart_##name) {                                             \
        expect_each_as_alone(spec, (const char *const[]){fprop, dgrad, wgrad}, others); \
    }

APART_TEST(with_a_wide_wgrad, linear_spec, "delayed", "delayed", "none", "")
APART_TEST(with_a_wide_fprop, linear_spec, "none", "mxfp8", "delayed", "health")
APART_TEST(with_weights_cast_once, linear_spec, "blockwise", "delayed", "rowwise", "zero_redundancy")
APART_TEST(with_fp4_forward, linear_spec, "nvfp4", "mxfp8", "none", "")
APART_TEST(in_groups, grouped_spec, "rowwise", "none", "delayed", "zero_redundancy")
APART_TEST(in_groups_with_a_wide_wgrad, grouped_spec, "mxfp8", "tensorwise", "none", "")

/* A stochastic cast draws by its place among those of the plan, so only Dgrad's has the same draws alone. */
Test(conformance, gemms_apart_with_fp4_backward) {
    skip_unless_quick(false);
    expect_each_as_alone(linear_spec, (const char *const[]){"rowwise", "nvfp4", "mxfp4"}, "");
    expect_each_as_alone(grouped_spec, (const char *const[]){"mxfp4", "nvfp4", "tensorwise"}, "");
}

/* Backward is the first to ask for their one history, yet forward reads it. */
Test(conformance, gemms_apart_share_the_history_of_one_tensor) {
    const char *spec = "layer f(x: f32[8, 32]) -> y {\n  param a: f32[16, 32]\n  param b: f32[16, 32]\n"
                       "  y = linear(x, a) + linear(x, b)\n}\n";
    Run *run = open_on_back_end(spec, "train none wgrad_recipe:delayed", NULL);
    for (int step = 0; step < 2; step++)
        expect_step_agrees(run, 1e-5);
    run_close(run);
    f8_plan_destroy(compile_spec(spec, "train delayed functional " BACK_END));
}

/* Only a delayed cast can saturate, so that is the one to watch. */
Test(conformance, gemms_apart_have_counters_for_their_delayed_casts) {
    Run *run = after_one_step(linear_spec, "rowwise wgrad_recipe:delayed health");
    run_step(run);
    f8_health counters[3] = {F8_HEALTH_INIT};
    size_t count;
    CHECK(f8_instance_health(run->instance, counters, 3, &count, error));
    cr_assert_eq(count, 3);
    for (size_t i = 0; i < count; i++)
        cr_expect_eq(counters[i].saturated_steps, strstr(counters[i].name, "grad_output") != NULL, "%s",
                     counters[i].name);
    run_close(run);
}
