#include <omp.h>
#include <string.h>

#include "runtime/block.h"
#include "runtime/cpu/launch.h"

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

Status cpu_create(Cpu *cpu, const Plan *plan, int threads, const char *kernels, Diag *diag) {
    int64_t bytes = cpu_scratch_bytes(plan);
    *cpu =
        (Cpu){.threads = threads ? threads : cpu_default_threads(), .scratch_floats = bytes / (int64_t)sizeof(float)};
    TRY(choose_kernels(kernels, &cpu->simd, diag));
    TRY(block_create(bytes * cpu->threads, "the threads' scratch", (char **)&cpu->scratch, diag));
    run_tasks(cpu, cpu->threads, idle_task, NULL); /* starts the team now, so that the first step does not */
    return OK;
}

void cpu_destroy(Cpu *cpu) {
    block_destroy(cpu->scratch);
}

static void launch(const Job *job) {
    const TileProgram *programs = job->frame->plan->programs.items;
    switch ((KernelKind)job->kernel->kind) {
    case KERNEL_ROWS: launch_rows(job, &programs[job->kernel->rows]); break;
    case KERNEL_GEMM: launch_gemm(job); break;
    case KERNEL_ATTENTION:
    case KERNEL_ATTENTION_GRAD: launch_attention(job); break;
    case KERNEL_SCATTER: launch_scatter(job); break;
    }
    if (job->kernel->finish != NONE)
        launch_rows(job, &programs[job->kernel->finish]);
}

void cpu_run(const Cpu *cpu, Frame *frame, const PlanKernel *kernels, int count) {
    for (int i = 0; i < count && !frame_has_fault(frame); i++)
        launch(&(Job){cpu, frame, &kernels[i]});
}
