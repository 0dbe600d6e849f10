/* Weights that are kept only in FP8: those of a checkpoint, and those that an instance casts when they change. */
#include "runtime/instance/instance.h"
#include "runtime/tensors/weight_casts.h"
#include "tests/conformance/conformance.h"

Test(conformance, zero_redundancy_keeps_no_wide_copy_and_changes_no_bit) {
    for (const char *const *recipe = (const char *const[]){"delayed", "mxfp8-32x32", NULL}; *recipe; recipe++) {
        const char *options = text_of("train dtype=bf16 %s", *recipe);
        Run *plain = open_on_back_end(linear_spec, options, "tokens=37");
        Run *lean = open_on_back_end(linear_spec, text_of("%s zero_redundancy", options), "tokens=37");
        CHECK(f8_tensors_convert(lean->params, "weight", F8_F32, error));
        for (int step = 0; step < 2; step++) {
            for (Run *run = plain; run; run = run == plain ? lean : NULL) {
                scale_values(run, "weight", 0.5);
                run_step(run);
                CHECK(f8_step(run->instance, F8_ACCUMULATE, error));
                CHECK(f8_wait(run->instance, NULL, error));
            }
            expect_same_bits(outputs_of(plain), outputs_of(lean), "zero redundancy");
        }
        const Instance *instance = (const Instance *)lean->instance;
        int index = plan_find_tensor(instance->plan, "weight");
        cr_expect(!instance->resident->converted[index] && !instance->resident->params[index]);

        run_step(lean);
        f8_tensor before = tensor_in(outputs_of(lean), "y"), master = tensor_of(lean, "weight");
        memset(master.data, 0xFF, (size_t)f8_tensor_count(&master) * sizeof(float));
        run_step(lean);
        cr_expect_arr_eq(tensor_of(lean, "y").data, before.data, (size_t)f8_tensor_count(&before) * 2);
        run_close(plain);
        run_close(lean);
    }
}

static void store_in_fp8(Run *run, const char *name, QuantizedFormatId format) {
    WeightCast cast = weight_cast(format);
    Tensors *params = (Tensors *)run->params;
    Tensor wide = *tensors_find(params, name), codes = wide, scales = weight_scale_type(&wide, &cast);
    Diag *diag = kept(sizeof *diag);
    codes.dtype = DTYPE_E4M3;
    codes.data = kept((size_t)tensor_bytes(&codes));
    scales.data = kept((size_t)tensor_bytes(&scales));
    cr_assert(weight_quantize(&wide, &cast, codes.data, &scales, NULL, diag) == OK &&
              tensors_put(params, name, &codes, NULL, diag) == OK &&
              tensors_put(params, text_of("%s_scale", name), &scales, NULL, diag) == OK);
}

/* With no recipe asked for. */
static void follow_checkpoint(Run *run, const char *sizes) {
    step_with_stored_params(run, sizes);
    const Plan *plan = (const Plan *)run->plan;
    cr_assert(dtype_is_fp8(plan->tensors.items[plan_find_tensor(plan, "weight")].dtype));
}

Test(conformance, a_checkpoints_codes_give_what_casting_the_wide_weight_gives) {
    const struct {
        const char *spec, *recipe, *dims;
        QuantizedFormatId format;
    } cases[] = {
        {linear_spec, "tensorwise", "tokens=9", FP8_BY_TENSOR}, {linear_spec, "rowwise", "tokens=2", FP8_BY_ROW},
        {linear_spec, "blockwise", "tokens=9", FP8_128X128},    {linear_spec, "mxfp8", "tokens=9", MXFP8},
        {grouped_spec, "blockwise", "tokens=9", FP8_128X128},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *sizes = "k=201 n=131";
        Run *run = open_on_back_end(cases[i].spec, text_of("%s %s", cases[i].recipe, sizes), cases[i].dims);
        f8_tensor want = tensor_in(reference_step(run, run->options), "y");
        store_in_fp8(run, "weight", cases[i].format);
        follow_checkpoint(run, sizes);
        cr_expect_lt(relative_distance(values_named(run, "y"), want.data, want.shape[0]), with_fp8_sums(2e-5, 201),
                     "%s", cases[i].recipe);
        run_close(run);
    }
}

Test(conformance, a_static_input_scale_clips_and_an_unscaled_weight_has_scale_one) {
    Run *run = open_on_back_end("layer f(x: f32[1, 2]) -> y {\n  param weight: f32[2, 2]\n  y = linear(x, weight)\n}",
                                "none", NULL);
    set_values(run, "x", (double[]){448, 28});
    uint8_t codes[] = {0x3C, 0, 0x40, 0xBC}; /* 1, 0, 2 and -1 */
    CHECK(f8_tensors_put(run->params, "weight", &(f8_tensor){codes, F8_E5M2, 2, {2, 2}}, error));
    follow_checkpoint(run, "");
    cr_expect_arr_eq(tensor_of(run, "y").data, ((float[]){448, 868}), 2 * sizeof(float));

    float weight_scale = 3, input_scale = 0.25F;
    CHECK(f8_tensors_put(run->params, "weight_scale", &(f8_tensor){&weight_scale, F8_F32}, error));
    CHECK(f8_tensors_put(run->params, "weight.input_scale", &(f8_tensor){&input_scale, F8_F32}, error));
    follow_checkpoint(run, "");
    cr_expect_arr_eq(tensor_of(run, "y").data, ((float[]){3 * 112, 3 * (224 - 28)}), 2 * sizeof(float));
    run_close(run);
}

static const char stored_siblings_spec[] =
    "const k = 272\ndim tokens <= 20\nlayer f(x: f32[tokens, k]) -> y {\n  param gain: f32[k]\n"
    "  param weight: f32[128, k]\n  param second: f32[128, k]\n  param third: f32[128, k]\n  param b: f32[128]\n"
    "  h = rmsnorm(x, gain)\n  y = linear(h, weight, b) * linear(h, second, b) - linear(h, third, b)\n}";

/* The input scales, if there are any, are far enough apart for one to clip. */
static Run *open_stored_siblings(const char *options, const char *dims, QuantizedFormatId format,
                                 bool has_input_scales) {
    static float input_scales[] = {0.011F, 0.0007F, 0.3F};
    const char *names[] = {"weight", "second", "third"};
    Run *run = open_on_back_end(stored_siblings_spec, text_of("none %s", options), dims);
    for (int i = 0; i < COUNT_OF(names); i++) {
        scale_values(run, names[i], 1 + 3 * i);
        store_in_fp8(run, names[i], format);
        if (has_input_scales)
            CHECK(f8_tensors_put(run->params, text_of("%s.input_scale", names[i]),
                                 &(f8_tensor){&input_scales[i], F8_F32}, error));
    }
    follow_checkpoint(run, options);
    return run;
}

static int gemms_in_last_variant(const Run *run) {
    const Plan *plan = (const Plan *)run->plan;
    const int32_t *starts = plan->variants.items[plan->variants.count - 1].stage_start;
    int count = 0;
    for (int i = starts[STAGE_FORWARD]; i < starts[STAGE_FORWARD + 1]; i++)
        count += plan->kernels.items[i].kind == KERNEL_GEMM;
    return count;
}

Test(conformance, merged_linears_of_few_rows_keep_their_static_input_scales) {
    for (const char *const *sizes = (const char *const[]){"tokens=3", "tokens=1 k=201", NULL}; *sizes; sizes++) {
        Run *run = open_stored_siblings(*sizes, NULL, FP8_BY_TENSOR, true);
        Run *apart = open_stored_siblings(text_of("%s no_fuse", *sizes), NULL, FP8_BY_TENSOR, true);
        cr_expect_eq(gemms_in_last_variant(run), strcmp(BACK_END, "cpu") ? 1 : 3);
        expect_same_bits(outputs_of(run), outputs_of(apart), *sizes);
        run_close(run);
        run_close(apart);
    }
}

Test(conformance, a_checkpoints_codes_merge_for_many_rows) {
    const QuantizedFormatId formats[] = {FP8_BY_TENSOR, FP8_128X128};
    for (int i = 0; i < COUNT_OF(formats); i++) {
        Run *run = open_stored_siblings("k=256", "tokens=19", formats[i], false);
        Run *apart = open_stored_siblings("k=256 no_fuse", "tokens=19", formats[i], false);
        cr_expect_lt(relative_distance(values_named(run, "y"), values_named(apart, "y"), (int64_t)19 * 128),
                     with_fp8_sums(2e-5, 256));
        run_close(run);
        run_close(apart);
    }
}

/* A GPU takes up to eight rows through another kernel than more, and experts through a third. */
static void expect_weights_only_agrees(const char *spec, const char *options, const char *dims) {
    Run *run = open_on_back_end(spec, text_of("weights_only %s", options), dims);
    expect_step_agrees(run, strstr(options, "f16") ? 0x1p-9 : 2e-5);
    const Plan *plan = (const Plan *)run->plan;
    int64_t weights = tensor_count(tensors_find((const Tensors *)run->params, "weight"));
    cr_expect_lt(plan_space_bytes(plan, SPACE_PREPARED), 2 * weights, "%s keeps a wide weight", options);
    cr_expect(plan->tensors.items[plan_find_tensor(plan, "weight")].transient);
    run_close(run);
}

Test(conformance, weights_only_agrees_for_few_rows) {
    expect_weights_only_agrees(linear_spec, "rowwise dtype=bf16 k=208 n=131 tokens=8", "tokens=1");
    expect_weights_only_agrees(linear_spec, "mxfp8 dtype=f16 k=201 n=131 tokens=8", "tokens=8");
    expect_weights_only_agrees(linear_spec, "blockwise k=201 n=131 tokens=8", "tokens=3");
}

Test(conformance, weights_only_agrees_for_many_rows) {
    expect_weights_only_agrees(linear_spec, "tensorwise k=201 n=131", "tokens=37");
    expect_weights_only_agrees(linear_spec, "blockwise dtype=bf16 k=201 n=131", "tokens=37");
}

Test(conformance, weights_only_agrees_for_experts) {
    expect_weights_only_agrees(grouped_spec, "rowwise dtype=bf16 k=208 n=144", "tokens=70");
    expect_weights_only_agrees(grouped_spec, "blockwise dtype=bf16 k=201 n=131", "tokens=3");
    expect_weights_only_agrees(grouped_spec, "mxfp8 k=201 n=131", "tokens=9");
}

Test(conformance, weights_only_takes_an_input_near_the_largest_float) {
    Run *run = open_on_back_end("layer f(x: f32[1, 2]) -> y {\n  param weight: f32[1, 2]\n  y = linear(x, weight)\n}",
                                "weights_only", NULL);
    set_values(run, "x", (double[]){0x1p126, 3});
    set_values(run, "weight", (double[]){0, 448});
    run_step(run);
    cr_expect_eq(values_named(run, "y")[0], 3 * 448);
    run_close(run);
}

Test(conformance, experts_that_are_stored_apart_keep_their_codes) {
    const char *spec = "layer f(x: f32[9, 136], chosen: i32[9, 1]) -> y {\n  param weight: f32[40, 136]\n"
                       "  param second: f32[40, 136]\n  param third: f32[40, 136]\n"
                       "  rows, counts = dispatch(x, chosen, groups = 3)\n"
                       "  y = grouped_linear(rows, stack([weight, second, third]), counts)\n}";
    const struct {
        const char *recipe;
        QuantizedFormatId format;
    } cases[] = {{"tensorwise", FP8_BY_TENSOR}, {"rowwise", FP8_BY_ROW}, {"blockwise", FP8_128X128}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Run *run = open_on_back_end(spec, cases[i].recipe, NULL);
        scale_values(run, "second", 5);
        f8_tensor want = tensor_in(reference_step(run, run->options), "y");
        for (const char *const *name = (const char *const[]){"weight", "second", "third", NULL}; *name; name++)
            store_in_fp8(run, *name, cases[i].format);
        follow_checkpoint(run, "");
        cr_expect_lt(relative_distance(values_named(run, "y"), want.data, want.shape[0]), with_fp8_sums(2e-5, 136),
                     "%s", cases[i].recipe);
        run_close(run);
    }
}

static void set_config(Run *run, const char *inputs) {
    ((Tensors *)run->params)->config = parsed_json(
        text_of("{\"quantization_config\": {\"quant_method\": \"compressed-tensors\", \"format\": \"float-quantized\", "
                "\"config_groups\": {\"all\": {\"targets\": [\"Linear\"], \"weights\": {\"type\": \"float\"}, "
                "\"input_activations\": %s}}}}",
                inputs));
}

/* The weight is the identity, so the result shows what became of the input. Its second row is 1/3 of the first. */
Test(conformance, a_config_decides_how_inputs_are_cast) {
    static const char token[] = "{\"type\": \"float\", \"dynamic\": true, \"strategy\": \"token\"}",
                      tensor[] = "{\"type\": \"float\", \"dynamic\": true}", fixed[] = "{\"type\": \"float\"}";
    const struct {
        const char *inputs, *sizes;
        int64_t scale_rows; /* 0 for a scalar, and 1 for a block */
        double want[4];
    } cases[] = {
        {"null", "rows=2", 2, {1344, 51.3, 448, 17.1}}, {token, "rows=2", 0, {1344, 54, 448, 18}},
        {token, "rows=2", 1, {1344, 54, 448, 18}},      {token, "rows=9", 1, {1344, 54, 448, 18}},
        {tensor, "rows=9", 2, {1344, 54, 432, 16.5}},   {fixed, "rows=9", 2, {448, 52, 448, 18}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Run *run = run_open((Run){"const rows = 2\nlayer f(x: f32[rows, 2]) -> y {\n  param weight: f32[2, 2]\n"
                                  "  y = linear(x, weight)\n}",
                                  cases[i].sizes});
        set_values(run, "x", (double[18]){1344, 51.3, 448, 17.1});
        uint8_t codes[] = {0x38, 0, 0, 0x38};
        float ones[] = {1, 1};
        f8_tensor scale = {ones, F8_F32, cases[i].scale_rows ? 2 : 0, {cases[i].scale_rows, 1}};
        CHECK(f8_tensors_put(run->params, "weight", &(f8_tensor){codes, F8_E4M3, 2, {2, 2}}, error));
        CHECK(f8_tensors_put(run->params, "weight_scale", &scale, error));
        if (cases[i].scale_rows != 1)
            CHECK(f8_tensors_put(run->params, "input_scale", &(f8_tensor){ones, F8_F32}, error));
        set_config(run, cases[i].inputs);
        follow_checkpoint(run, cases[i].sizes);
        cr_expect_lt(relative_distance(values_named(run, "y"), cases[i].want, 4), 1e-6, "case %d", i);
        run_close(run);
    }
}

Test(conformance, params_that_are_loaded_again_under_an_instance_are_used, .fini = remove_scratch) {
    Run *run = open_on_back_end(linear_spec, "train none", "tokens=37");
    CHECK(f8_tensors_save(run->params, scratch_path("first"), error));
    run_step(run);
    const f8_tensors *want = outputs_of(run);
    scale_values(run, "weight", 3);
    CHECK(f8_tensors_save(run->params, scratch_path("second"), error));
    for (int round = 0; round < 2; round++) {
        CHECK(f8_tensors_load(run->params, scratch_path("second"), error));
        CHECK(f8_forward(run->instance, NULL, error));
        CHECK(f8_tensors_load(run->params, scratch_path("first"), error));
        CHECK_FAILS(f8_backward(run->instance, NULL, 0, error), F8_ERROR_ORDER,
                    "replaced between forward and backward");
        run_step(run);
        expect_same_bits(want, outputs_of(run), "loading again");
    }
    CHECK(f8_tensors_allocate(run->params, "bias", &(f8_tensor){NULL, F8_F32, 1, {1}}, error));
    for (int attempt = 0; attempt < 2; attempt++)
        CHECK_FAILS(f8_step(run->instance, 0, error), F8_ERROR_TENSOR, "'bias' is f32[1]");
    run_close(run);
}
