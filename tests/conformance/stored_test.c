/* Stacked, transposed and FP4 weights of a checkpoint: each keeps its codes, and gives what its values give. */
#include "base/random.h"
#include "runtime/instance/instance.h"
#include "tests/conformance/conformance.h"

#define TYPE(dtype, rank, ...) ((f8_tensor){NULL, F8_##dtype, rank, {__VA_ARGS__}})
#define SIZES "const n = 160\nconst k = 192\nconst rows = 9\n"
#define EXPERTS(params, weight)                                            \
    SIZES "layer f(x: f32[rows, k], chosen: i32[rows, 1]) -> y {\n" params \
          "  h, counts = dispatch(x, chosen, groups = 2)\n  y = grouped_linear(h, " weight ", counts)\n}"

static const char plain[] = SIZES "layer f(x: f32[rows, k]) -> y {\n  param w: f32[n, k]\n  y = linear(x, w)\n}",
                  transposed[] =
                      SIZES "layer f(x: f32[rows, k]) -> y {\n  param w: f32[k, n]\n  y = linear(x, transpose(w))\n}",
                  stacked[] = EXPERTS("  param w: f32[n, k]\n  param v: f32[n, k]\n", "stack([w, v])"),
                  transposed_experts[] = EXPERTS("  param w: f32[2, k, n]\n", "transpose(w)");

typedef struct Case {
    const char *spec;
    f8_tensor codes, scales;
    const char *global; /* the ending of its name, or NULL */
} Case;

static void add_number(f8_tensors *set, const char *name, float value) {
    f8_tensor number = TYPE(F32, 1, 1);
    CHECK(f8_tensors_allocate(set, name, &number, error));
    *(float *)number.data = value;
}

static void store(f8_tensors *set, const char *name, Case c) {
    CHECK(f8_tensors_allocate(set, name, &c.codes, error));
    CHECK(f8_tensors_allocate(set, text_of("%s_scale", name), &c.scales, error));
    uint64_t state = (uint64_t)*name;
    for (int64_t i = 0; i < f8_tensor_count(&c.codes); i++)
        ((uint8_t *)c.codes.data)[i] = (uint8_t)next_random(&state) & (c.codes.dtype == F8_U8 ? 0xFF : 0xBF);
    for (int64_t i = 0; i < f8_tensor_count(&c.scales); i++)
        if (c.scales.dtype == F8_F32)
            ((float *)c.scales.data)[i] = 0.01F * (float)(1 + next_random(&state) % 13);
        else
            ((uint8_t *)c.scales.data)[i] = (uint8_t)((c.scales.dtype == F8_U8 ? 120 : 50) + next_random(&state) % 5);
    if (c.global)
        add_number(set, text_of("%s%s", name, c.global), 0.7F + (float)(*name % 4));
}

static Run *open_stored(Case c, const char *sizes) {
    Run *run = run_open((Run){c.spec, text_of("none %s", sizes)});
    store(run->params, "w", c);
    if (c.spec == stacked)
        store(run->params, "v", c);
    return run;
}

/* As params and as prepared weights. */
static int64_t bytes_kept(const Plan *plan) {
    int64_t bytes = plan_space_bytes(plan, SPACE_PREPARED);
    for (const PlanTensor *param = plan->tensors.items; param < plan->tensors.items + plan->tensors.count; param++)
        if (param->role == ROLE_PARAM && !param->transient)
            bytes += tensor_bytes((Tensor[]){plan_tensor_at(plan, param, NULL)});
    return bytes;
}

static void expect_kept(Case c, const char *sizes) {
    Run *run = open_stored(c, sizes);
    step_with_stored_params(run, text_of("none %s", sizes));
    f8_tensor y = tensor_of(run, "y");
    const double *want = values_of(&y);
    step_with_stored_params(run, text_of("weights_only %s", sizes));
    const Plan *plan = (const Plan *)run->plan;
    const char *what = text_of("%s by %s", tensor_type((Tensor *)&c.codes).text, tensor_type((Tensor *)&c.scales).text);
    EXPECT_HAS(plan_option(plan, "summary"), "as stored");
    cr_expect_lt(relative_distance(values_named(run, "y"), want, f8_tensor_count(&y)), 2e-5, "%s", what);
    int64_t codes = f8_tensor_count(&c.codes) * (c.spec == stacked ? 2 : 1);
    cr_expect_lt(bytes_kept(plan), codes * 3 / 2, "%s", what);
    run_close(run);
}

Test(conformance, transposed_weights_keep_their_codes) {
    const f8_tensor matrix = TYPE(E4M3, 2, 192, 160), stack = TYPE(E4M3, 3, 2, 192, 160);
    const Case cases[] = {
        {transposed, matrix, TYPE(F32, 1, 1)},
        {transposed, matrix, TYPE(F32, 2, 1, 160)},
        {transposed, matrix, TYPE(F32, 2, 2, 2)},
        {transposed, matrix, TYPE(U8, 2, 6, 160)},
        {transposed_experts, stack, TYPE(F32, 3, 2, 1, 160)},
        {transposed_experts, stack, TYPE(F32, 3, 2, 2, 2)},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_kept(cases[i], i % 2 ? "rows=2" : "");
}

Test(conformance, stacked_weights_keep_their_codes) {
    expect_kept((Case){stacked, TYPE(E4M3, 2, 160, 192), TYPE(F32, 2, 160, 1)}, "");
    expect_kept((Case){stacked, TYPE(E4M3, 2, 160, 192), TYPE(U8, 2, 160, 6)}, "rows=2");
}

Test(conformance, fp4_weights_keep_their_codes) {
    const f8_tensor bytes = TYPE(U8, 2, 160, 96), nv = TYPE(E4M3, 2, 160, 12), mx = TYPE(U8, 2, 160, 6);
    const Case cases[] = {
        {plain, bytes, nv, "_scale_2"},
        {plain, bytes, nv, "_global_scale"},
        {plain, bytes, mx},
        {stacked, bytes, nv, "_global_scale"},
        {transposed_experts, TYPE(U8, 4, 2, 160, 6, 16), TYPE(U8, 3, 2, 160, 6)},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_kept(cases[i], i % 2 ? "rows=2" : "");
}

Test(conformance, a_transposed_weight_with_scales_for_its_own_rows_is_dequantized) {
    Run *run = open_stored((Case){transposed, TYPE(E4M3, 2, 192, 160), TYPE(F32, 2, 192, 1)}, "");
    step_with_stored_params(run, "");
    EXPECT_HAS(plan_option((const Plan *)run->plan, "summary"), "weights dequantized");
    run_close(run);
}

Test(conformance, a_part_of_a_stack_can_be_replaced) {
    Run *run = open_on_back_end(stacked, "none", NULL);
    expect_step_agrees(run, 2e-5);
    f8_tensor zeros = TYPE(BF16, 2, 160, 192);
    CHECK(f8_tensors_allocate(run->params, "v", &zeros, error));
    expect_step_agrees(run, 2e-5);
    run_close(run);
}

/* The weight picks the first input. Under this global scale, no block's scale can pass 448 / 64, nor a value 42. */
Test(conformance, a_static_global_scale_bounds_nvfp4_inputs) {
    const char *spec = "layer f(x: f32[2, 32]) -> y {\n  param weight: f32[1, 32]\n  y = linear(x, weight)\n}";
    for (int divides = 0; divides < 2; divides++) {
        Run *run = run_open((Run){spec, "none"});
        set_values(run, "x", (double[64]){100, [32] = 2.5, 6});
        uint8_t codes[16] = {2}, scales[] = {0x38, 0x38};
        CHECK(f8_tensors_put(run->params, "weight", &(f8_tensor){codes, F8_U8, 2, {1, 16}}, error));
        CHECK(f8_tensors_put(run->params, "weight_scale", &(f8_tensor){scales, F8_E4M3, 2, {1, 2}}, error));
        add_number(run->params, divides ? "weight_global_scale" : "weight_scale_2", divides ? 0.5F : 2);
        add_number(run->params, divides ? "input_global_scale" : "input_scale", divides ? 64 : 0x1p-6F);
        step_with_stored_params(run, "");
        cr_expect_lt(relative_distance(values_named(run, "y"), (double[]){84, 4}, 2), 1e-6);
        run_close(run);
    }
}

Test(conformance, fbgemms_bound_clips_a_token) {
    Run *run =
        run_open((Run){"layer f(x: f32[2, 2]) -> y {\n  param weight: f32[2, 2]\n  y = linear(x, weight)\n}", "none"});
    set_values(run, "x", (double[]){5000, 34.5, 448, 17.1});
    uint8_t codes[] = {0x38, 0, 0, 0x38};
    float scales[] = {1, 1};
    CHECK(f8_tensors_put(run->params, "weight", &(f8_tensor){codes, F8_E4M3, 2, {2, 2}}, error));
    CHECK(f8_tensors_put(run->params, "weight_scale", &(f8_tensor){scales, F8_F32, 2, {2, 1}}, error));
    ((Tensors *)run->params)->config =
        parsed_json("{\"quantization_config\": {\"quant_method\": \"fbgemm_fp8\", \"activation_scale_ub\": 896}}");
    step_with_stored_params(run, "");
    cr_expect_lt(relative_distance(values_named(run, "y"), (double[]){896, 36, 448, 18}, 4), 1e-6);
    run_close(run);
}

/* `u` has two segments. */
static void expect_ranks_agree(const char *shape, const char *view, Case of_up, Case of_down) {
    skip_without_gpus(2);
    const char *spec = text_of("layer f(x: f32[3, 128]) -> y {\n  param u: f32[%s]\n  param d: f32[128, 128]\n"
                               "  y = linear(swiglu(linear(x, %s(u), parallel = column)), %s(d), parallel = row)\n}\n",
                               shape, view, view);
    write_text("m.f8", spec);
    Run *run = run_open((Run){spec, "none"});
    store(run->params, "u", of_up);
    store(run->params, "d", of_down);
    CHECK(f8_tensors_save(run->inputs, scratch_path("in"), error));
    CHECK(f8_tensors_save(run->params, scratch_path("w"), error));
    run_close(run);
#define INFER "fuse8 run m.f8" FP32_SUMS " --weights w --input in "
    succeed(INFER "-o want --target cpu --fp8-recipe none");
    EXPECT_HAS(succeed_on(2, INFER "-o got --tp 2 --weights-only --target " BACK_END).err, ", as stored");
    expect_close_files("got", "want", 2e-5, "as stored");
    succeed_on(2, INFER "-o got --tp 2 --fp8-recipe none --target cpu");
    expect_close_files("got", "want", 2e-5, "dequantized");
}

Test(conformance, ranks_keep_transposed_codes, .fini = remove_scratch) {
    expect_ranks_agree("128, 256", "transpose", (Case){NULL, TYPE(E4M3, 2, 128, 256), TYPE(F32, 2, 1, 256)},
                       (Case){NULL, TYPE(E4M3, 2, 128, 128), TYPE(U8, 2, 4, 128)});
}

Test(conformance, ranks_keep_fp4_codes, .fini = remove_scratch) {
    expect_ranks_agree("256, 128", "", (Case){NULL, TYPE(U8, 2, 256, 64), TYPE(U8, 2, 256, 4)},
                       (Case){NULL, TYPE(U8, 2, 128, 64), TYPE(E4M3, 2, 128, 8), "_global_scale"});
}

/* `weight` is made of the params `names`, which the spec declares with that shape. */
static void expect_experts_kept(const char *names, const char *shape, const char *weight, Case c) {
    skip_without_gpus(2);
    const char *params = "";
    for (const char *name = names; *name; name++)
        params = text_of("%s  param %c: f32[%s]\n", params, *name, shape);
    const char *spec = text_of("layer f(x: f32[9, 64], chosen: i32[9, 1]) -> y {\n%s"
                               "  h, counts = dispatch(x, chosen, groups = %d)\n"
                               "  y = combine(grouped_linear(h, %s, counts), chosen, slice(x, 0, 1))\n}\n",
                               params, names[1] ? (int)strlen(names) : 4, weight);
    write_text("m.f8", spec);
    Run *run = run_open((Run){spec, "none"});
    for (const char *name = names; *name; name++)
        store(run->params, text_of("%c", *name), c);
    CHECK(f8_tensors_save(run->params, scratch_path("w"), error));
    save_for_replicas(run->inputs, 2, "in");
    run_close(run);
    succeed_on(2, INFER "-o want --dp 2 --target cpu --fp8-recipe none");
    EXPECT_HAS(succeed_on(2, INFER "-o got --ep 2 --weights-only --target " BACK_END).err, ", as stored");
    expect_close_files("got", "want", 2e-5, weight);
}

Test(conformance, ranks_keep_the_codes_of_their_own_experts, .fini = remove_scratch) {
    skip_unless_quick(false);
    expect_experts_kept("ab", "32, 64", "stack([a, b])", (Case){NULL, TYPE(E4M3, 2, 32, 64), TYPE(F32, 2, 32, 1)});
    expect_experts_kept("abcd", "32, 64", "stack([a, b, c, d])",
                        (Case){NULL, TYPE(U8, 2, 32, 32), TYPE(E4M3, 2, 32, 4), "_global_scale"});
    expect_experts_kept("w", "4, 64, 32", "transpose(w)",
                        (Case){NULL, TYPE(U8, 4, 4, 32, 2, 16), TYPE(U8, 3, 4, 32, 2)});
}
