#include <dirent.h>
#include <jansson.h>
#include <limits.h>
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
    static const char folder[] = "/proc/driver/nvidia/gpus";
    DIR *gpus = opendir(folder);
    bool found = false;
    for (const struct dirent *gpu; gpus && (gpu = readdir(gpus));) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s/information", folder, gpu->d_name);
        found |= print_field("GPU", path, "Model");
    }
    if (gpus)
        closedir(gpus);
    if (!found)
        printf("%-10s none found\n", "GPU");
}

int command_info(const Arguments *arguments) {
    (void)arguments;
    printf("%-10s %s\n", "fuse8", f8_version());
    print_cpu();
    print_gpus();
    printf("%-10s OpenMP %d, Jansson %s\n", "Libraries", _OPENMP, jansson_version_str());
    printf("%-10s cpu\n", "Targets");
    printf("%-10s delayed, tensorwise, rowwise; none is native on a CPU, whose GEMM decodes FP8 exactly\n", "Recipes");
    return EXIT_DONE;
}
