/* Runs a compiled plan once, with the library that has no compiler:  serve PLAN WEIGHTS INPUTS */
#include <stdio.h>
#include <stdlib.h>

#include "fuse8.h"

static f8_error error;

static void check(f8_status status) {
    if (status != F8_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

static f8_tensors *load(const char *path) {
    f8_tensors *tensors;
    check(f8_tensors_create(&tensors, &error));
    check(f8_tensors_load(tensors, path, &error));
    return tensors;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: serve PLAN WEIGHTS INPUTS\n");
        return 2;
    }
    f8_plan *plan;
    f8_weights *weights;
    f8_instance *instance;
    f8_tensors *params = load(argv[2]), *data = load(argv[3]);
    check(f8_plan_load(argv[1], &plan, &error));
    check(f8_weights_create(params, &weights, &error));
    check(f8_instance_create(plan, weights, NULL, &instance, &error));

    f8_tensor tensor;
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; f8_plan_tensor(plan, i, &info, NULL) == F8_OK; i++)
        if (info.role == F8_INPUT) {
            check(f8_tensors_convert(data, info.name, info.dtype, &error));
            check(f8_tensors_get(data, info.name, &tensor, &error));
            check(f8_instance_bind(instance, info.name, &tensor, &error));
        }
    check(f8_forward(instance, NULL, &error));
    check(f8_wait(instance, NULL, &error));

    for (size_t i = 0; f8_plan_tensor(plan, i, &info, NULL) == F8_OK; i++)
        if (info.role == F8_RESULT && info.dtype != F8_I32) {
            check(f8_instance_get(instance, info.name, &tensor, &error));
            check(f8_tensors_put(data, info.name, &tensor, &error));
            check(f8_tensors_convert(data, info.name, F8_F32, &error));
            check(f8_tensors_get(data, info.name, &tensor, &error));
            long long count = f8_tensor_count(&tensor);
            printf("%s: %lld values, from %g\n", info.name, count, count ? *(float *)tensor.data : 0);
        }

    f8_instance_destroy(instance);
    f8_weights_destroy(weights);
    f8_plan_destroy(plan);
    f8_tensors_destroy(params);
    f8_tensors_destroy(data);
    return 0;
}
