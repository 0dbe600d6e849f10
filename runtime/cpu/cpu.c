#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/block.h"
#include "runtime/cpu/launch.h"
#include "runtime/fill.h"

void run_tasks(const Cpu *cpu, int64_t count, Task *task, const void *context) {
    if (count <= 1 || cpu->threads == 1) {
        for (int64_t index = 0; index < count; index++)
            task(context, index, cpu->scratch);
        return;
    }
    /* The team is always the same size, since OpenMP allocates a new one whenever that changes. */
    _Atomic int64_t next = 0;
#pragma omp parallel num_threads(cpu->threads)
    {
        float *scratch = cpu->scratch + omp_get_thread_num() * cpu->scratch_floats;
        for (int64_t index; (index = atomic_fetch_add_explicit(&next, 1, memory_order_relaxed)) < count;)
            task(context, index, scratch);
    }
}

int cpu_default_threads(void) {
    return (int)min64(omp_get_max_threads(), MAX_THREADS);
}

int64_t cpu_scratch_bytes(const Plan *plan) {
    int64_t floats = 0;
    if (plan_architecture(plan))
        return 0;
    for (int i = 0; i < plan->programs.count; i++)
        floats = max64(floats, plan->programs.items[i].scratch_floats);
    for (const PlanKernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++)
        if (kernel->kind == KERNEL_GEMM)
            floats = max64(floats, gemm_scratch_floats(plan, &kernel->gemm));
        else if (kernel->kind == KERNEL_ATTENTION || kernel->kind == KERNEL_ATTENTION_GRAD)
            floats = max64(floats, attention_scratch_floats(kernel->attention.head_size));
    return round_up(floats, REGISTER_ALIGN) * (int64_t)sizeof(float);
}

static Status choose_kernels(const char *name, const SimdKernels **simd, Diag *diag) {
    Phrase choices = {""};
    for (int i = 0; (*simd = simd_supported(i)); i++) {
        if (!name || !strcmp(name, (*simd)->name))
            return OK;
        phrase_append(&choices, "%s%s", i ? ", " : "", (*simd)->name);
    }
    return FAIL(diag, ERR_OPTION, "this machine cannot run the kernels '%s'; it has %s", name, choices.text);
}

static void idle_task(const void *context, int64_t index, float *scratch) {
    (void)context, (void)index, (void)scratch;
}

static void launch(const Job *job) {
    const TileProgram *programs = job->frame->plan->programs.items;
    switch ((KernelKind)job->kernel->kind) {
    case KERNEL_ROWS: launch_rows(job, &programs[job->kernel->rows]); break;
    case KERNEL_GEMM: launch_gemm(job); break;
    case KERNEL_ATTENTION:
    case KERNEL_ATTENTION_GRAD: launch_attention(job); break;
    case KERNEL_SCATTER: launch_scatter(job); break;
    case KERNEL_SORT: launch_sort(job); break;
    case KERNEL_COLLECTIVE: break;
    }
    if (job->kernel->finish != NONE && !frame_has_fault(job->frame))
        launch_rows(job, &programs[job->kernel->finish]);
}

/* Allocates nothing. Stops after a kernel that meets a fault. */
static Status backend_run(Device *device, const Call *call, Diag *diag) {
    Cpu *cpu = (Cpu *)device;
    const int32_t *starts = device->plan->variants.items[call->variant].stage_start;
    int first = call->one_kernel ? call->kernel : starts[call->first],
        end = call->one_kernel ? first + 1 : starts[call->last + 1];
    Frame frame = {device->plan, call, call->extents};
    for (int i = first; i < end && !call->rehearse && !frame_has_fault(&frame); i++)
        launch(&(Job){cpu, &frame, &device->plan->kernels.items[i]});
    cpu->met_nonfinite |= atomic_load(&frame.met_nonfinite);
    return fault_status(device->plan, &frame.fault, diag);
}

static Status backend_wait(Device *device, bool *met_nonfinite, Diag *diag) {
    (void)diag;
    *met_nonfinite |= ((Cpu *)device)->met_nonfinite;
    ((Cpu *)device)->met_nonfinite = false;
    return OK;
}

static bool backend_histories_filled(Device *device, char *const *tensors) {
    for (int i = 0; i < device->plan->tensors.count; i++) {
        if (device->plan->tensors.items[i].role != ROLE_STATE)
            continue;
        Tensor history = plan_tensor_at(device->plan, &device->plan->tensors.items[i], NULL);
        for (int64_t newest = 0; newest < tensor_count(&history); newest += history.shape[history.rank - 1])
            if (((const float *)tensors[i])[newest] == 0)
                return false;
    }
    return true;
}

static Status backend_allocate(Device *device, int64_t bytes, const char *purpose, char **block, Diag *diag) {
    (void)device;
    return block_create(bytes, purpose, block, diag);
}

static void backend_release(Device *device, char *block) {
    (void)device;
    block_destroy(block);
}

static Status backend_write(Device *device, char *to, const void *from, int64_t bytes, Diag *diag) {
    (void)device, (void)diag;
    memcpy(to, from, (size_t)bytes);
    return OK;
}

static Status backend_read(Device *device, void *to, const char *from, int64_t bytes, Diag *diag) {
    return backend_write(device, to, from, bytes, diag);
}

static void backend_close(Device *device) {
    block_destroy(((Cpu *)device)->scratch);
    free(device);
}

Status cpu_open(const Plan *plan, const DeviceOptions *options, Device **device, Diag *diag) {
    static const Backend backend = {
        true,         backend_close, backend_allocate, backend_release,         backend_write,
        backend_read, backend_run,   backend_wait,     backend_histories_filled};
    const SimdKernels *simd;
    TRY(choose_kernels(options->cpu_kernels, &simd, diag));
    int threads = options->threads ? options->threads : cpu_default_threads();
    int64_t bytes = cpu_scratch_bytes(plan);
    char *scratch;
    TRY(block_create(bytes * threads, "the threads' scratch", &scratch, diag));
    Cpu *cpu = malloc(sizeof *cpu);
    if (!cpu) {
        block_destroy(scratch);
        return FAIL_MEMORY(diag);
    }
    *cpu = (Cpu){{&backend, plan}, simd, threads, (float *)scratch, bytes / (int64_t)sizeof(float)};
    run_tasks(cpu, threads, idle_task, NULL); /* starts the team now, so that the first step does not */
    *device = &cpu->device;
    return OK;
}
