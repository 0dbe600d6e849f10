#include "tests/conformance/conformance.h"

#include "base/accumulator.h"

Run *open_on_back_end(const char *spec, const char *options, const char *dims) {
    return run_open((Run){spec, text_of("%s " BACK_END, options), dims});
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
