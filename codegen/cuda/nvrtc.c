/* Compiles the modules with NVRTC, on all cores, through a cache on disk. NVRTC is opened only now, and a finished plan
 * does not need it. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/library.h"
#include "codegen/codegen.h"
#include "codegen/cuda/cache.h"

typedef struct NvrtcProgram *NvrtcProgram;

#define NVRTC_FUNCTIONS(X)                                                                                   \
    X(nvrtcVersion, (int *major, int *minor))                                                                \
    X(nvrtcCreateProgram,                                                                                    \
      (NvrtcProgram *, const char *source, const char *name, int, const char *const *, const char *const *)) \
    X(nvrtcCompileProgram, (NvrtcProgram, int count, const char *const *options))                            \
    X(nvrtcGetProgramLogSize, (NvrtcProgram, size_t *))                                                      \
    X(nvrtcGetProgramLog, (NvrtcProgram, char *))                                                            \
    X(nvrtcGetCUBINSize, (NvrtcProgram, size_t *))                                                           \
    X(nvrtcGetCUBIN, (NvrtcProgram, char *))                                                                 \
    X(nvrtcDestroyProgram, (NvrtcProgram *))

typedef struct Nvrtc {
    NVRTC_FUNCTIONS(DECLARE_FUNCTION)
    int major, minor;
} Nvrtc;

/* NVRTC looks for its builtins by name alone, which fails where its own folder is not on the search path. */
static void open_builtins(const Nvrtc *nvrtc, const char *opened) {
    const char *slash = strrchr(opened, '/');
    if (slash)
        (void)dlopen(
            phrase("%.*s/libnvrtc-builtins.so.%d.%d", (int)(slash - opened), opened, nvrtc->major, nvrtc->minor).text,
            RTLD_NOW | RTLD_GLOBAL);
}

static Status open_nvrtc(Nvrtc *nvrtc, Diag *diag) {
    Library library;
    TRY(library_open_cuda(&library, "libnvrtc.so", "NVRTC, which compiling for a GPU needs (--target cpu does not)",
                          diag));
#define FIND(name, parameters) TRY(library_find(&library, #name, &nvrtc->name, diag));
    NVRTC_FUNCTIONS(FIND)
    nvrtc->nvrtcVersion(&nvrtc->major, &nvrtc->minor);
    if (nvrtc->major < 12 || (nvrtc->major == 12 && nvrtc->minor < 4))
        return FAIL(diag, ERR_UNSUPPORTED, "%s is NVRTC %d.%d, but FP8 tensor-core instructions need 12.4 or later",
                    library.name.text, nvrtc->major, nvrtc->minor);
    open_builtins(nvrtc, library.name.text);
    return OK;
}

/* One module. Nothing here touches the arena, which belongs to one thread. */
typedef struct Job {
    const char *source, *name;
    const char *key; /* all that the CUBIN depends on */
    char *cubin, *log;
    size_t size;
} Job;

static void run_nvrtc(const Nvrtc *nvrtc, Job *job, const char *const *options, int option_count) {
    NvrtcProgram program;
    if (nvrtc->nvrtcCreateProgram(&program, job->source, phrase("%s.cu", job->name).text, 0, NULL, NULL))
        return;
    size_t log_size;
    if (!nvrtc->nvrtcCompileProgram(program, option_count, options) && !nvrtc->nvrtcGetCUBINSize(program, &job->size)) {
        job->cubin = malloc(job->size);
        if (job->cubin)
            nvrtc->nvrtcGetCUBIN(program, job->cubin);
    } else if (!nvrtc->nvrtcGetProgramLogSize(program, &log_size) && (job->log = malloc(log_size))) {
        nvrtc->nvrtcGetProgramLog(program, job->log);
    }
    nvrtc->nvrtcDestroyProgram(&program);
}

static void run_jobs(const Nvrtc *nvrtc, Job *jobs, int count, const char *const *options, int option_count) {
#pragma omp parallel for schedule(dynamic)
    for (int i = 0; i < count; i++) {
        Job *job = &jobs[i];
        if (cache_read(job->key, &job->cubin, &job->size))
            continue;
        run_nvrtc(nvrtc, job, options, option_count);
        if (job->cubin)
            cache_write(job->key, job->cubin, job->size);
    }
}

static size_t image_size(const Job *job) {
    return (size_t)round_up(round_up((int64_t)job->size, 8) + (int64_t)(strlen(SOURCE_MARK) + strlen(job->source) + 1),
                            8);
}

static Status gather_images(PlanBuilder *b, const Job *jobs, const Target *target, Diag *diag) {
    size_t total = 0;
    for (const Job *job = jobs; job < jobs + b->modules.count; job++) {
        if (!job->cubin && job->log)
            return FAIL(diag, ERR_UNSUPPORTED, "NVRTC cannot compile the kernel %s for %s:\n%s", job->name,
                        target->name, job->log);
        if (!job->cubin)
            return FAIL_MEMORY(diag);
        total += image_size(job);
    }
    char *code = b->code.items = total <= INT32_MAX ? arena_try_alloc(b->arena, total) : NULL;
    if (!code)
        return FAIL_MEMORY(diag);
    for (int i = 0; i < b->modules.count; i++) {
        PlanModule *module = &b->modules.items[i];
        module->image = b->code.count;
        module->source = module->image + round_up((int64_t)jobs[i].size, 8) + (int64_t)strlen(SOURCE_MARK);
        memcpy(code + module->image, jobs[i].cubin, jobs[i].size);
        sprintf(code + module->source - strlen(SOURCE_MARK), SOURCE_MARK "%s", jobs[i].source);
        b->code.count += (int)image_size(&jobs[i]);
    }
    return OK;
}

Status codegen_compile_modules(PlanBuilder *b, const Target *target, Diag *diag) {
    if (!b->modules.count)
        return OK;
    Nvrtc nvrtc;
    TRY(open_nvrtc(&nvrtc, diag));
    /* With no contraction, fusion changes no bit here either. */
    const char *options[] = {arena_format(b->arena, "-arch=%s", target->name), "--std=c++17", "--fmad=false",
                             "--disable-warnings", "--minimal"};
    Job *jobs = NEW(b->arena, Job, b->modules.count);
    for (int i = 0; i < b->modules.count; i++) {
        jobs[i] = (Job){b->sources.items[i], b->strings.items + b->modules.items[i].name};
        jobs[i].key = arena_format(b->arena, "NVRTC %d.%d %s %s %s\n%s", nvrtc.major, nvrtc.minor, options[0],
                                   options[1], options[2], jobs[i].source);
    }
    run_jobs(&nvrtc, jobs, b->modules.count, options, COUNT_OF(options));
    Status status = gather_images(b, jobs, target, diag);
    for (int i = 0; i < b->modules.count; i++) {
        free(jobs[i].cubin);
        free(jobs[i].log);
    }
    return status;
}
