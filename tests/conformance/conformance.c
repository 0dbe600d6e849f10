#include "tests/conformance/conformance.h"

#include "base/accumulator.h"

Run *open_on_back_end(const char *spec, const char *options, const char *dims) {
    return run_open((Run){spec, text_of("%s " BACK_END, options), dims});
}

void step_with_stored_params(Run *run, const char *words) {
    f8_instance_destroy(run->instance);
    f8_plan_destroy(run->plan);
    f8_weights_changed(run->weights);
    f8_compile_options options = options_of(text_of("%s " BACK_END, words));
    options.weights = run->params;
    CHECK(f8_compile_text(run->spec, "test.f8", &options, &run->plan, error));
    CHECK(f8_instance_create(run->plan, run->weights,
                             &(f8_instance_options){sizeof(f8_instance_options), run->cpu_kernels}, &run->instance,
                             error));
    for (size_t i = 0; i < f8_tensors_count(run->inputs); i++)
        run_bind(run, f8_tensors_name(run->inputs, i));
    run_step(run);
}

void skip_without_gpus(int count) {
    f8_gpu_info last = F8_GPU_INFO_INIT;
    if (on_real_gpu() && f8_gpu_describe((size_t)count - 1, &last, NULL) != F8_OK)
        cr_skip_test("needs %d GPUs", count);
}

double with_fp8_sums(double tolerance, int64_t terms) {
    return tolerance + (cuts_fp8_sums() ? hopper_relative_error(terms, true) : 0);
}

void expect_fault(Run *run, const char *words) {
    f8_error error;
    cr_assert(f8_step(run->instance, 0, &error) == F8_ERROR_DATA ||
              f8_wait(run->instance, NULL, &error) == F8_ERROR_DATA);
    EXPECT_HAS(error.message, words);
}

void skip_unless_quick(bool is_quick) {
    if (strcmp(BACK_END, "cpu") != 0 && !on_real_gpu() && !getenv("FUSE8_THOROUGH") && !is_quick)
        cr_skip_test("the simulated device runs this under FUSE8_THOROUGH");
}
