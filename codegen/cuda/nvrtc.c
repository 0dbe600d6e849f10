/* Compiles the modules with NVRTC, on all cores, through a cache on disk. NVRTC is opened only now, and a finished plan
 * does not need it. */
#include "codegen/cuda/nvrtc.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/library.h"
#include "codegen/cuda/cache.h"

typedef struct NvrtcProgram *NvrtcProgram;

enum { NVRTC_OUT_OF_MEMORY = 1 };
enum { IMAGE_ALIGN = 8 }; /* see PlanModule */

#define NVRTC_FUNCTIONS(X)                                                                                   \
    X(nvrtcVersion, (int *major, int *minor))                                                                \
    X(nvrtcCreateProgram,                                                                                    \
      (NvrtcProgram *, const char *source, const char *name, int, const char *const *, const char *const *)) \
    X(nvrtcCompileProgram, (NvrtcProgram, int count, const char *const *options))                            \
    X(nvrtcGetProgramLogSize, (NvrtcProgram, size_t *))                                                      \
    X(nvrtcGetProgramLog, (NvrtcProgram, char *))                                                            \
    X(nvrtcGetCUBINSize, (NvrtcProgram, size_t *))                                                           \
    X(nvrtcGetCUBIN, (NvrtcProgram, char *))                                                                 \
    X(nvrtcGetPTXSize, (NvrtcProgram, size_t *))                                                             \
    X(nvrtcGetPTX, (NvrtcProgram, char *))                                                                   \
    X(nvrtcDestroyProgram, (NvrtcProgram *))

typedef struct Nvrtc {
    NVRTC_FUNCTIONS(DECLARE_FUNCTION)
    int major, minor;
    long long file_size; /* tells updates apart, which mend faults but keep the version */
} Nvrtc;

static Status open_nvrtc(Nvrtc *nvrtc, Diag *diag) {
    Library library;
    TRY(library_open_cuda(&library, LIBRARY_NVRTC, "NVRTC, which compiling for a GPU needs (--target cpu does not)",
                          diag));
#define FIND(name, parameters) TRY(library_find(&library, #name, &nvrtc->name, diag));
    NVRTC_FUNCTIONS(FIND)
    if (nvrtc->nvrtcVersion(&nvrtc->major, &nvrtc->minor))
        return FAIL(diag, ERR_UNSUPPORTED, "%s does not tell its version", library.name.text);
    if (nvrtc->major < 12 || (nvrtc->major == 12 && nvrtc->minor < 4))
        return FAIL(diag, ERR_UNSUPPORTED, "%s is NVRTC %d.%d, but FP8 tensor-core instructions need 12.4 or later",
                    library.name.text, nvrtc->major, nvrtc->minor);
    struct stat file;
    nvrtc->file_size = stat(library.name.text, &file) ? 0 : file.st_size;
    return OK;
}

/* One module. Nothing here touches the arena, which belongs to one thread. */
typedef struct Job {
    const char *source, *name;
    const char *key; /* all that the image depends on */
    int error;       /* NVRTC's, or 0 */
    char *image;     /* complete only if there is no error */
    size_t size;
    char *log; /* if NVRTC has refused the source */
} Job;

/* These three give NVRTC's error, or 0. */
static int fetch_image(const Nvrtc *nvrtc, NvrtcProgram program, Job *job) {
    size_t cubin_size, ptx_size;
    int error = nvrtc->nvrtcGetCUBINSize(program, &cubin_size);
    if (error || (error = nvrtc->nvrtcGetPTXSize(program, &ptx_size)))
        return error;
    size_t mark = (size_t)round_up((int64_t)cubin_size, IMAGE_ALIGN), ptx = mark + strlen(PTX_MARK);
    job->size = ptx + ptx_size + 1;
    job->image = calloc(job->size, 1);
    if (!job->image)
        return NVRTC_OUT_OF_MEMORY;
    memcpy(job->image + mark, PTX_MARK, sizeof PTX_MARK);
    error = nvrtc->nvrtcGetCUBIN(program, job->image);
    return error ? error : nvrtc->nvrtcGetPTX(program, job->image + ptx);
}

static int fetch_log(const Nvrtc *nvrtc, NvrtcProgram program, Job *job) {
    size_t size;
    int error = nvrtc->nvrtcGetProgramLogSize(program, &size);
    if (error)
        return error;
    job->log = calloc(size + 1, 1);
    return job->log ? nvrtc->nvrtcGetProgramLog(program, job->log) : NVRTC_OUT_OF_MEMORY;
}

static int run_nvrtc(const Nvrtc *nvrtc, Job *job, const char *const *options, int option_count) {
    NvrtcProgram program;
    int error = nvrtc->nvrtcCreateProgram(&program, job->source, phrase("%s.cu", job->name).text, 0, NULL, NULL);
    if (error)
        return error;
    int refusal = nvrtc->nvrtcCompileProgram(program, option_count, options);
    error = refusal ? fetch_log(nvrtc, program, job) : fetch_image(nvrtc, program, job);
    nvrtc->nvrtcDestroyProgram(&program);
    return error ? error : refusal;
}

static int longest_first(const void *a, const void *b) {
    size_t left = strlen((*(Job *const *)a)->source), right = strlen((*(Job *const *)b)->source);
    return (left < right) - (left > right);
}

/* The longest sources go first, so that no core is left with a slow one at the end. */
static void run_jobs(const Nvrtc *nvrtc, Job **queue, int count, const char *const *options, int option_count) {
    qsort(queue, (size_t)count, sizeof(Job *), longest_first);
#pragma omp parallel for schedule(dynamic)
    for (int i = 0; i < count; i++) {
        Job *job = queue[i];
        if (cache_read(job->key, &job->image, &job->size))
            continue;
        job->error = run_nvrtc(nvrtc, job, options, option_count);
        if (!job->error)
            cache_write(job->key, job->image, job->size);
    }
}

static Status job_status(const Job *job, const Target *target, Diag *diag) {
    if (!job->error)
        return OK;
    if (job->error == NVRTC_OUT_OF_MEMORY)
        return FAIL_MEMORY(diag);
    if (job->log && *job->log)
        return FAIL(diag, ERR_UNSUPPORTED, "NVRTC cannot compile the kernel %s for %s:\n%s", job->name, target->name,
                    job->log);
    return FAIL(diag, ERR_UNSUPPORTED, "NVRTC failed with error %d on the kernel %s for %s", job->error, job->name,
                target->name);
}

static Status gather_images(PlanBuilder *b, const Job *jobs, const Target *target, Diag *diag) {
    int64_t total = 0;
    for (int i = 0; i < b->modules.count; i++) {
        TRY(job_status(&jobs[i], target, diag));
        b->modules.items[i].image = total;
        total += round_up((int64_t)jobs[i].size, IMAGE_ALIGN);
    }
    char *code = total <= INT32_MAX ? arena_try_alloc(b->arena, (size_t)total) : NULL;
    if (!code)
        return FAIL_MEMORY(diag);
    for (int i = 0; i < b->modules.count; i++)
        memcpy(code + b->modules.items[i].image, jobs[i].image, jobs[i].size);
    b->code.items = code;
    b->code.count = (int)total;
    return OK;
}

Status nvrtc_compile_modules(PlanBuilder *b, const Target *target, Diag *diag) {
    Nvrtc nvrtc;
    TRY(open_nvrtc(&nvrtc, diag));
    /* With no contraction, fusion changes no bit here either. --Ofast-compile gains nothing in NVRTC 13.0. */
    const char *options[] = {arena_format(b->arena, "-arch=%s", target->name), "--std=c++17", "--fmad=false",
                             "--disable-warnings", "--minimal"};
    const char *settings = arena_format(b->arena, "CUBIN and PTX of NVRTC %d.%d, of %lld bytes,", nvrtc.major,
                                        nvrtc.minor, nvrtc.file_size);
    for (int i = 0; i < COUNT_OF(options); i++)
        settings = arena_format(b->arena, "%s %s", settings, options[i]);
    Job *jobs = NEW(b->arena, Job, b->modules.count), **queue = NEW(b->arena, Job *, b->modules.count + 1);
    for (int i = 0; i < b->modules.count; i++) {
        jobs[i] = (Job){b->sources.items[i], b->strings.items + b->modules.items[i].name};
        jobs[i].key = arena_format(b->arena, "%s\n%s", settings, jobs[i].source);
        queue[i] = &jobs[i];
    }
    run_jobs(&nvrtc, queue, b->modules.count, options, COUNT_OF(options));
    Status status = gather_images(b, jobs, target, diag);
    for (int i = 0; i < b->modules.count; i++) {
        free(jobs[i].image);
        free(jobs[i].log);
    }
    return status;
}
