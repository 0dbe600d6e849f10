#include "api/targets.h"

#include <string.h>

#include "api/boundary.h"
#include "runtime/cuda/driver.h"

/* cuBLASLt's FP8 GEMM wants both operands along k. Two streams let Wgrad run beside Dgrad. */
#define GPU(number, fp8, mma, modes) \
    { "sm_" #number, number, 2, LAYOUT_K_INNER, LAYOUT_K_INNER, fp8, mma, modes, .has_library_gemm = true }

static const Target targets[] = {
    {"cpu", 0, 1, LAYOUT_K_INNER, LAYOUT_K_OUTER, .packs_weights = true},
    GPU(80, false, false, 0),
    GPU(89, true, true, 0),
    GPU(90, true, false, TAKES_LINE_SCALES | TAKES_LARGE_BLOCKS),
    GPU(100, true, false, TAKES_MX_BLOCKS),
    GPU(120, true, true, TAKES_MX_BLOCKS),
};

static const char *const target_names[] = {"cpu", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "cuda", NULL};

static const Target *target_of(const Gpu *gpu) {
    for (int i = COUNT_OF(targets) - 1; i > 0; i--)
        if (architecture_runs_on(targets[i].architecture, gpu->architecture))
            return &targets[i];
    return NULL;
}

static Status first_gpu_target(const Target **target, Diag *diag) {
    Driver driver;
    Gpu gpu;
    TRY(driver_open(&driver, 0, &gpu, diag));
    *target = target_of(&gpu);
    return *target ? OK : FAIL(diag, ERR_DEVICE, "%s is sm_%d, which no target runs on", gpu.name, gpu.architecture);
}

Status target_choose(const char *name, const Target **target, Diag *diag) {
    if (!name) {
        Diag ignored;
        diag_init(&ignored);
        if (first_gpu_target(target, &ignored) != OK)
            *target = targets;
        return OK;
    }
    int index = 0;
    TRY(choose_word("target", name, target_names, &index, diag));
    if (index == COUNT_OF(targets))
        return first_gpu_target(target, diag);
    *target = &targets[index];
    return OK;
}

static Status describe_gpu(size_t index, f8_gpu_info *theirs, Diag *diag) {
    Driver driver;
    Gpu gpu;
    TRY(driver_open(&driver, (int)(index < INT32_MAX ? index : INT32_MAX), &gpu, diag));
    const Target *target = target_of(&gpu);
    f8_gpu_info info = {.architecture = gpu.architecture, .target = target ? target->name : NULL};
    memcpy(info.name, gpu.name, sizeof info.name);
    info.native_recipes = !target || !target->has_fp8_gemm           ? ""
                          : target->scale_modes & TAKES_LARGE_BLOCKS ? "delayed, tensorwise, rowwise, blockwise"
                          : target->scale_modes & TAKES_MX_BLOCKS    ? "delayed, tensorwise, mxfp8, mxfp8-32x32"
                                                                     : "delayed, tensorwise";
    return write_sized(theirs, &info, sizeof info, diag);
}

f8_status f8_gpu_describe(size_t index, f8_gpu_info *info, f8_error *error) {
    RETURN_STATUS(info, describe_gpu(index, info, diag));
}
