/* fuse8 info: this machine, and what fuse8 can use of it. */
#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>

#include "cli/cli.h"

/* Prints `label` and the value of the first line "KEY: VALUE" of a file under /proc. */
static bool print_field(const char *label, const char *path, const char *key) {
    FILE *file = fopen(path, "r");
    char line[256];
    const char *value = NULL;
    while (file && !value && fgets(line, sizeof line, file))
        if (!strncmp(line, key, strlen(key)))
            value = strchr(line, ':');
    if (file)
        fclose(file);
    if (value)
        printf("%-10s %s", label, value + 1 + strspn(value + 1, " \t"));
    return value != NULL;
}

static void print_cpu(void) {
    struct utsname system;
    if (!print_field("CPU", "/proc/cpuinfo", "model name"))
        printf("%-10s %s\n", "CPU", uname(&system) ? "unknown" : system.machine);
    printf("%-10s %d\n%-10s ", "Threads", f8_cpu_threads(), "Kernels");
    for (size_t i = 0; f8_cpu_kernels(i); i++)
        printf(i ? ", %s" : "%s (default)", f8_cpu_kernels(i));
    putchar('\n');
}

static void print_gpus(void) {
    f8_gpu_info gpu = F8_GPU_INFO_INIT;
    f8_error error;
    size_t count = 0;
    for (; f8_gpu_describe(count, &gpu, &error) == F8_OK; count++)
        printf("GPU %-6zu %s, sm_%d; target %s; native recipes: %s\n", count, gpu.name, gpu.architecture,
               gpu.target ? gpu.target : "none", *gpu.native_recipes ? gpu.native_recipes : "none");
    if (!count)
        printf("%-10s none: %s\n", "GPU", error.message);
}

static void print_optional_libraries(void) {
    f8_library_info library = F8_LIBRARY_INFO_INIT;
    for (size_t i = 0; f8_library_describe(i, &library, NULL) == F8_OK; i++)
        printf("%-10s %s: %s\n", "", library.name, *library.version ? library.version : library.problem);
}

int command_info(const Arguments *arguments) {
    (void)arguments;
    printf("%-10s %s\n", "fuse8", f8_version());
    print_cpu();
    print_gpus();
    printf("%-10s OpenMP %d, Jansson %s\n", "Libraries", _OPENMP, jansson_version_str());
    print_optional_libraries();
    printf("%-10s delayed, tensorwise, rowwise, blockwise, mxfp8, mxfp8-32x32; a CPU's GEMM decodes FP8, exactly\n",
           "Recipes");
    return EXIT_DONE;
}
