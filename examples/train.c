/* Trains a layer in FP8 to imitate a copy of itself with other weights, and shows what FP8 costs in accuracy:
 *
 *     train SPEC [RECIPE]
 *
 * The spec has an input x, a result y and a const dtype, as block.f8 does. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "fuse8.h"

enum { STEPS = 30, REPORT_EVERY = 5 };
static const float learning_rate = 3e-4F;

static f8_error error;

static void check(f8_status status) {
    if (status != F8_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

static double now_ms(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

typedef struct Model {
    f8_plan *plan;
    f8_tensors *params, *data;
    f8_weights *weights;
    f8_instance *instance;
    float *y, *dy;
    int64_t count; /* of y */
} Model;

static float *bind_data(const Model *model, const char *name) {
    f8_tensor tensor;
    check(f8_tensors_get(model->data, name, &tensor, &error));
    check(f8_instance_bind(model->instance, name, &tensor, &error));
    return tensor.data;
}

static float *find(const Model *model, const char *name, int64_t *count) {
    f8_tensor tensor;
    check(f8_instance_get(model->instance, name, &tensor, &error));
    *count = f8_tensor_count(&tensor);
    return tensor.data;
}

/* The seed chooses the weights. Every model gets the same input. */
static Model open_model(const char *spec, const char *recipe, uint64_t seed) {
    Model model;
    f8_compile_options options = F8_COMPILE_OPTIONS_INIT;
    options.mode = "train";
    options.recipe = recipe;
    options.defines = (const char *[]){"dtype=f32"};
    options.define_count = 1;
    check(f8_compile(spec, &options, &model.plan, &error));

    check(f8_tensors_create(&model.params, &error));
    check(f8_tensors_fill(model.params, model.plan, F8_PARAM, seed, &error));
    check(f8_weights_create(model.params, &model.weights, &error));
    check(f8_instance_create(model.plan, model.weights, NULL, &model.instance, &error));

    check(f8_tensors_create(&model.data, &error));
    check(f8_tensors_fill(model.data, model.plan, F8_INPUT, 0, &error));
    check(f8_tensors_fill(model.data, model.plan, F8_RESULT_GRAD, 0, &error));
    bind_data(&model, "x");
    model.dy = bind_data(&model, "y.grad");

    f8_tensor y;
    check(f8_tensors_get(model.data, "y.grad", &y, &error));
    check(f8_tensors_allocate(model.data, "y", &y, &error));
    model.y = bind_data(&model, "y");
    model.count = f8_tensor_count(&y);
    return model;
}

static void close_model(const Model *model) {
    f8_instance_destroy(model->instance);
    f8_weights_destroy(model->weights);
    f8_tensors_destroy(model->params);
    f8_tensors_destroy(model->data);
    f8_plan_destroy(model->plan);
}

/* Forward, the mean squared error against the target, and backward. */
static double find_gradients(const Model *model, const float *target) {
    check(f8_forward(model->instance, NULL, &error));
    check(f8_wait(model->instance, NULL, &error));
    double loss = 0;
    for (int64_t i = 0; i < model->count; i++) {
        float miss = model->y[i] - target[i];
        loss += miss * miss / (double)model->count;
        model->dy[i] = 2 * miss / (float)model->count;
    }
    check(f8_backward(model->instance, NULL, 0, &error));
    check(f8_wait(model->instance, NULL, &error));
    return loss;
}

/* Descent by the gradient's sign, which needs no tuning to a model's scale. */
static void update(const Model *model) {
    const char *name;
    for (size_t p = 0; (name = f8_tensors_name(model->params, p)); p++) {
        char gradient_name[256];
        snprintf(gradient_name, sizeof gradient_name, "%s.grad", name);
        f8_tensor param;
        int64_t count;
        check(f8_tensors_get(model->params, name, &param, &error));
        const float *gradient = find(model, gradient_name, &count);
        for (int64_t i = 0; i < count; i++)
            ((float *)param.data)[i] -= copysignf(learning_rate, gradient[i]);
    }
    f8_weights_changed(model->weights);
}

static void print_fp8_error(const Model *fp8, const Model *exact) {
    printf("Error of the first step in FP8, relative to FP32\n");
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t t = 0; f8_plan_tensor(exact->plan, t, &info, NULL) == F8_OK; t++) {
        if (info.role != F8_RESULT && info.role != F8_INPUT_GRAD && info.role != F8_PARAM_GRAD)
            continue;
        int64_t count;
        const float *got = find(fp8, info.name, &count), *want = find(exact, info.name, &count);
        double miss = 0, size = 0;
        for (int64_t i = 0; i < count; i++) {
            miss += pow(got[i] - want[i], 2);
            size += pow(want[i], 2);
        }
        printf("  %-20s %5.2f%%\n", info.name, 100 * sqrt(miss / size));
    }
}

int main(int argc, char **argv) {
    if (argc < 2 || argc > 3) {
        fprintf(stderr, "usage: train SPEC [RECIPE]\n");
        return 2;
    }
    Model teacher = open_model(argv[1], "none", 1);
    Model fp8 = open_model(argv[1], argv[2], 2), exact = open_model(argv[1], "none", 2);
    f8_plan_info info = F8_PLAN_INFO_INIT;
    check(f8_plan_describe(fp8.plan, &info, &error));
    check(f8_forward(teacher.instance, NULL, &error));
    check(f8_wait(teacher.instance, NULL, &error));

    for (int step = 0; step <= STEPS; step++) {
        double start = now_ms(), loss = find_gradients(&fp8, teacher.y), ms = now_ms() - start;
        double exact_loss = find_gradients(&exact, teacher.y);
        if (step == 0) {
            print_fp8_error(&fp8, &exact);
            printf("\nTraining with the %s recipe\n  step  FP8 loss  FP32 loss  FP8 step\n", info.recipe);
        }
        if (step % REPORT_EVERY == 0)
            printf("  %4d  %8.5f  %9.5f  %5.1f ms, %.0f GFLOP/s\n", step, loss, exact_loss, ms, info.flops / ms / 1e6);
        update(&fp8);
        update(&exact);
    }
    close_model(&teacher);
    close_model(&fp8);
    close_model(&exact);
    return 0;
}
