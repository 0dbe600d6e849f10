/* Instances through the C API: bindings, tapes and weights, and what each misuse gives. */
#include "tests/support/support.h"

Test(api, a_plan_lists_its_tensors_and_dims) {
    f8_plan *plan = compile_spec(packed_spec, "train history:4");
    const char *list = "", *name;
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; f8_plan_tensor(plan, i, &info, NULL) == F8_OK; i++)
        list = text_of("%s%s %d %s %ld%s%s\n", list, info.name, info.role, f8_dtype_name(info.dtype), info.shape[0],
                       info.varies[0] ? "?" : "", info.frozen ? " frozen" : "");
    EXPECT_HAS(list, "offsets 0 i32 6?\n");
    EXPECT_HAS(list, "base 1 f32 48 frozen\n");
    EXPECT_HAS(list, "y 2 f32 200?\n");
    EXPECT_HAS(list, "y.grad 3 f32 200?\n");
    EXPECT_HAS(list, "x.grad 4 f32 200?\n");
    EXPECT_HAS(list, "up.grad 5 f32 48\n");
    EXPECT_HAS(list, "base.fp8.weight.amax_history 6 f32 4\n");
    int64_t bound;
    CHECK(f8_plan_dim(plan, 1, &name, &bound, error));
    cr_expect(!strcmp(name, "seqs") && bound == 5);
    CHECK_FAILS(f8_plan_dim(plan, 2, &name, &bound, error), F8_ERROR_ARGUMENT, "2 dims");
    f8_plan_destroy(plan);
}

Test(api, forward_then_backward_is_a_step) {
    Run *whole = run_open((Run){block_spec, "train"}), *halves = run_open((Run){block_spec, "train"});
    for (int step = 0; step < 2; step++) {
        run_step(whole);
        CHECK(f8_forward(halves->instance, NULL, error));
        CHECK(f8_forward(halves->instance, NULL, error));
        CHECK(f8_backward(halves->instance, NULL, 0, error));
        expect_same_bits(outputs_of(whole), outputs_of(halves), "two calls");
    }
    run_close(whole);
    run_close(halves);
}

Test(api, two_forwards_of_different_sizes_can_precede_their_backwards) {
    Run *run = run_open((Run){mlp_spec, "train tensorwise", "tokens=40"}),
        *other = run_open((Run){mlp_spec, "train tensorwise", "tokens=9"});
    run_step(run);
    run_step(other);
    const double *large = values_named(run, "up.grad"), *large_x = values_named(run, "x.grad"),
                 *small = values_named(other, "up.grad");
    f8_tape *tape;
    CHECK(f8_tape_create(run->instance, &tape, error));
    CHECK(f8_forward(run->instance, tape, error));
    f8_tensor x = tensor_in(other->inputs, "x"), dy = tensor_in(other->inputs, "y.grad");
    CHECK(f8_instance_bind(run->instance, "x", &x, error));
    CHECK(f8_forward(run->instance, NULL, error));

    CHECK(f8_backward(run->instance, tape, 0, error));
    cr_expect_eq(relative_distance(values_named(run, "x.grad"), large_x, 40L * 72), 0);
    CHECK_FAILS(f8_backward(run->instance, NULL, F8_ACCUMULATE, error), F8_ERROR_TENSOR, "where tokens = 9");
    CHECK(f8_instance_bind(run->instance, "y.grad", &dy, error));
    CHECK(f8_backward(run->instance, NULL, F8_ACCUMULATE, error));
    const double *sum = values_named(run, "up.grad");
    for (int i = 0; i < 288 * 72; i++)
        if (sum[i] != (float)(large[i] + small[i]))
            cr_assert_fail("element %d", i);
    CHECK_FAILS(f8_forward(other->instance, tape, error), F8_ERROR_ARGUMENT, "another instance");
    f8_tape_destroy(tape);
    run_close(run);
    run_close(other);
}

Test(api, accumulation_adds_to_every_param_gradient_and_no_other) {
    Run *run = run_open((Run){small_ops_spec, "train tensorwise"}),
        *model = run_open((Run){language_model_spec, "train rowwise"});
    for (Run *const *each = (Run *const[]){run, model, NULL}; *each; each++) {
        run_step(*each);
        f8_tensors *once = outputs_of(*each);
        CHECK(f8_step((*each)->instance, F8_ACCUMULATE, error));
        const char *name;
        for (size_t i = 0; (name = f8_tensors_name(once, i)); i++)
            if (strstr(name, ".grad") && strcmp(name, "x.grad") != 0)
                scale_values(*each, name, 0.5);
        expect_same_bits(once, outputs_of(*each), "accumulation");
        run_close(*each);
    }
}

Test(api, results_go_densely_to_the_callers_buffer_and_no_further) {
    Run *run = run_open((Run){linear_spec, "", "tokens=3"});
    float y[4][53];
    y[3][0] = 7;
    run_step(run);
    f8_tensors *own = outputs_of(run);
    CHECK(f8_instance_bind(run->instance, "y", &(f8_tensor){y, F8_F32, 2, {4, 53}}, error));
    run_step(run);
    cr_expect(tensor_of(run, "y").data == y && tensor_of(run, "y").shape[0] == 3 && y[3][0] == 7);
    expect_same_bits(own, outputs_of(run), "a bound buffer");
    CHECK(f8_instance_bind(run->instance, "y", &(f8_tensor){y, F8_F32, 2, {2, 53}}, error));
    CHECK_FAILS(f8_step(run->instance, 0, error), F8_ERROR_TENSOR,
                "'y' is f32[2, 53], but the model needs f32[tokens, 53], where tokens = 3");
    run_close(run);
}

Test(api, inference_casts_weights_once_and_again_when_told) {
    Run *run = run_open((Run){linear_spec, ""});
    run_step(run);
    f8_tensors *before = outputs_of(run);
    memset(tensor_of(run, "weight").data, 0, sizeof(float) * 53 * 77);
    run_step(run);
    expect_same_bits(before, outputs_of(run), "an unannounced change");
    f8_weights_changed(run->weights);
    run_step(run);
    cr_expect_eq(values_named(run, "y")[53 + 5], values_named(run, "bias")[5]);
    run_close(run);
}

Test(api, weights_of_another_type_are_converted_and_wrong_ones_named) {
    Run *run = run_open((Run){linear_spec, "train none"});
    CHECK(f8_tensors_convert(run->params, "weight", F8_BF16, error));
    f8_weights_changed(run->weights);
    expect_step_agrees(run, 2e-5);
    f8_instance *instance;
    f8_plan *wider = compile_spec(linear_spec, "k=78"), *other = compile_spec(mlp_spec, "");
    CHECK_FAILS(f8_instance_create(wider, run->weights, NULL, &instance, error), F8_ERROR_TENSOR,
                "'weight' is bf16[53, 77], but the model needs f32[53, 78]");
    CHECK_FAILS(f8_instance_create(other, run->weights, NULL, &instance, error), F8_ERROR_TENSOR,
                "no 'gain', nor 2 more");
    CHECK(f8_tensors_allocate(run->params, "weight", &(f8_tensor){NULL, F8_E4M3, 2, {53, 77}}, error));
    CHECK(f8_tensors_allocate(run->params, "weight_scale", &(f8_tensor){NULL, F8_F32, 1, {77}}, error));
    f8_weights_changed(run->weights);
    CHECK_FAILS(f8_step(run->instance, 0, error), F8_ERROR_TENSOR, "fits no layout");
    f8_plan_destroy(wider);
    f8_plan_destroy(other);
    run_close(run);
}

Test(api, misuse_is_named_and_leaves_the_instance_usable) {
    Run *run = run_open((Run){packed_spec, "train"});
    f8_instance *instance = run->instance;
    f8_tensor x = tensor_in(run->inputs, "x");
    CHECK_FAILS(f8_backward(instance, NULL, 0, error), F8_ERROR_ORDER, "needs a forward");
    CHECK_FAILS(f8_step(instance, 8, error), F8_ERROR_ARGUMENT, "unknown flags");
    CHECK_FAILS(f8_step(NULL, 0, error), F8_ERROR_ARGUMENT, "f8_step: a required argument is NULL");
    CHECK_FAILS(f8_instance_bind(instance, "ofsets", &x, error), F8_ERROR_TENSOR, "did you mean 'offsets'?");
    CHECK_FAILS(f8_instance_bind(instance, "base", &x, error), F8_ERROR_TENSOR, "comes from the weights");
    CHECK_FAILS(f8_instance_bind(instance, "x", &(f8_tensor){x.data, F8_BF16, 2, {1, 32}}, error), F8_ERROR_TENSOR,
                "needs f32[tokens, 32]");
    CHECK_FAILS(f8_instance_bind(instance, "x", &(f8_tensor){NULL, F8_F32, 2, {1, 32}}, error), F8_ERROR_TENSOR,
                "NULL");
    CHECK_FAILS(f8_instance_bind(instance, "x", &(f8_tensor){(char *)x.data + 1, F8_F32, 2, {1, 32}}, error),
                F8_ERROR_TENSOR, "aligned");
    CHECK(f8_instance_bind(instance, "x", &(f8_tensor){x.data, F8_F32, 2, {201, 32}}, error));
    CHECK_FAILS(f8_step(instance, 0, error), F8_ERROR_TENSOR, "compile with -D tokens=201");
    CHECK(f8_instance_bind(instance, "x", &(f8_tensor){x.data, F8_F32, 2, {5, 32}}, error));
    CHECK_FAILS(f8_step(instance, 0, error), F8_ERROR_TENSOR,
                "'positions' is i32[200], but the model needs i32[tokens], where tokens = 5");
    CHECK(f8_instance_bind(instance, "x", NULL, error));
    CHECK_FAILS(f8_step(instance, 0, error), F8_ERROR_ORDER, "'x' is not bound");
    run_bind(run, "x");
    CHECK(f8_forward(instance, NULL, error));
    f8_weights_changed(run->weights);
    CHECK_FAILS(f8_backward(instance, NULL, 0, error), F8_ERROR_ORDER, "between forward and backward");
    CHECK_FAILS(f8_instance_write_state(instance, run->params, error), F8_ERROR_TENSOR, "not the model's FP8 state");
    run_step(run);
    CHECK_FAILS(f8_backward(instance, NULL, 0, error), F8_ERROR_ORDER, "needs a forward");
    run_close(run);
}

Test(api, dims_that_make_a_size_negative_are_refused) {
    Run *run = run_open((Run){"dim n <= 4\nlayer f(x: f32[2, n]) -> y { y, rest = split(x, [1, n - 1]) }", ""});
    CHECK(f8_instance_bind(run->instance, "x", &(f8_tensor){NULL, F8_F32, 2, {2, 0}}, error));
    CHECK_FAILS(f8_step(run->instance, 0, error), F8_ERROR_TENSOR, "a size n - 1, where n = 0");
    run_close(run);
}

static void expect_fault(Run *run, const char *input, int index, int32_t value, const char *words) {
    run_step(run);
    f8_tensors *before = outputs_of(run);
    int32_t *values = tensor_of(run, input).data, good = values[index];
    values[index] = value;
    CHECK_FAILS(f8_step(run->instance, F8_ACCUMULATE, error), F8_ERROR_DATA, words);
    CHECK_FAILS(f8_backward(run->instance, NULL, 0, error), F8_ERROR_ORDER, "needs a forward");
    values[index] = good;
    CHECK(f8_forward(run->instance, NULL, error));
    const char *name;
    for (size_t i = 0; (name = f8_tensors_name(before, i)); i++) {
        f8_tensor old = tensor_in(before, name);
        if (strchr(name, '.'))
            cr_expect_eq(relative_distance(values_named(run, name), values_of(&old), f8_tensor_count(&old)), 0, "%s",
                         name);
    }
}

Test(api, bad_data_stops_a_step_before_it_touches_gradients_or_state) {
    Run *model = run_open((Run){language_model_spec, "train"}), *packed = run_open((Run){packed_spec, "train"});
    expect_fault(model, "ids", 0, 41, "test.f8:17: embedding: the id 41 is out of range for a table of 41 entries");
    expect_fault(model, "ids", 0, INT32_MIN, "the id -2147483648");
    expect_fault(model, "ids", 22, -1, "cross_entropy: the label -1");
    expect_fault(packed, "offsets", 0, 1, "offsets[0] does not");
    expect_fault(packed, "offsets", 2, 3, "offsets[2] does not");
    expect_fault(packed, "offsets", 5, 201, "end at the 200 tokens, but offsets[5]");
    run_close(model);
    run_close(packed);
}

Test(api, structs_of_other_releases_are_understood) {
    struct {
        f8_compile_options known;
        int64_t later;
    } options = {{sizeof options}};
    f8_plan *plan;
    CHECK(f8_compile_text(linear_spec, NULL, &options.known, &plan, error));
    f8_plan_info info = {offsetof(f8_plan_info, target), .target = "untouched"};
    CHECK(f8_plan_describe(plan, &info, error));
    cr_expect(!strcmp(info.mode, "infer") && !strcmp(info.target, "untouched"));
    f8_plan_destroy(plan);
    options.later = 1;
    CHECK_FAILS(f8_compile_text(linear_spec, NULL, &options.known, &plan, error), F8_ERROR_UNSUPPORTED,
                "after this release");
    CHECK_FAILS(f8_compile_text(linear_spec, NULL, &(f8_compile_options){0}, &plan, error), F8_ERROR_ARGUMENT, "_INIT");
}

Test(api, a_result_cannot_be_fed_back_in_place) {
    Run *run = run_open((Run){mlp_spec, "train", "tokens=4"});
    run_step(run);
    f8_tensor y = tensor_of(run, "y"), dx = tensor_of(run, "x.grad");
    CHECK(f8_instance_bind(run->instance, "x", &y, error));
    CHECK_FAILS(f8_step(run->instance, 0, error), F8_ERROR_TENSOR, "'y' would be written over 'x'");
    run_bind(run, "x");
    CHECK(f8_instance_bind(run->instance, "y.grad", &dx, error));
    CHECK_FAILS(f8_step(run->instance, 0, error), F8_ERROR_TENSOR, "'x.grad' would be written over 'y.grad'");
    run_close(run);
}

Test(api, a_refused_step_leaves_the_shapes_of_the_results) {
    Run *run = run_open((Run){mlp_spec, "train", "tokens=7"});
    run_step(run);
    f8_tensor x = tensor_in(run->inputs, "x");
    x.shape[0] = 2;
    CHECK(f8_instance_bind(run->instance, "x", &x, error));
    CHECK_FAILS(f8_step(run->instance, 0, error), F8_ERROR_TENSOR, "y.grad");
    cr_expect_eq(tensor_of(run, "y").shape[0], 7);
    CHECK(f8_forward(run->instance, NULL, error));
    cr_expect(tensor_of(run, "y").shape[0] == 2 && tensor_of(run, "x.grad").shape[0] == 7);
    run_close(run);
}
