/* The CPU as a Backend: opens it, and takes a call through its stages and kernels. */
#include "runtime/cpu/cpu.h"

#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "base/block.h"
#include "plan/bounds.h"
#include "plan/plan_tensor.h"
#include "runtime/cpu/sample.h"

static void with_pool(Cores *cores, void (*lead)(void *), void *context) {
    ThreadPool pool = {0};
    cores->pool = &pool;
    pool_run(&pool, cores->threads, cores->scratch, cores->scratch_floats, lead, context);
    cores->pool = NULL;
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
        else if (kernel->kind == KERNEL_PACK)
            floats = max64(floats, GEMM_DECODED_FLOATS);
        else if (kernel_is_attention(kernel))
            floats = max64(floats, max64(attention_scratch_floats(widest_head(&kernel->attention)),
                                         decoding_scratch_floats(&kernel->attention)));
    return round_up(floats, REGISTER_ALIGN) * (int64_t)sizeof(float);
}

static Status choose_kernels(const char *name, Cores *cores, Diag *diag) {
    Phrase choices = {""};
    for (int i = 0; (cores->set = kernel_set(i)); i++) {
        cores->simd = cores->set->simd;
        if (!name || !strcmp(name, cores->set->name))
            return OK;
        phrase_append(&choices, "%s%s", i ? ", " : "", cores->set->name);
    }
    return FAIL(diag, ERR_OPTION, "this machine cannot run the kernels '%s'; it has %s", name, choices.text);
}

static void do_nothing(void *context) {
    (void)context;
}

static void launch(const Job *job) {
    const TileProgram *programs = job->frame->plan->programs.items;
    if (!indices_fit(job))
        return;
    switch ((KernelKind)job->kernel->kind) {
    case KERNEL_ROWS: launch_rows(job, &programs[job->kernel->rows]); break;
    case KERNEL_GEMM: launch_gemm(job); break;
    case KERNEL_ATTENTION:
    case KERNEL_ATTENTION_GRAD: launch_attention(job); break;
    case KERNEL_SCATTER: launch_scatter(job); break;
    case KERNEL_PACK: launch_pack(job); break;
    case KERNEL_SORT: launch_sort(job); break;
    case KERNEL_CACHE_SLOTS: launch_cache_slots(job); break;
    case KERNEL_COLLECTIVE: break; /* the communication thread's */
    }
    if (job->kernel->finish != NONE && !frame_has_fault(job->frame))
        launch(&(Job){job->cores, job->frame, &(PlanKernel){KERNEL_ROWS, .rows = job->kernel->finish, .finish = NONE}});
}

static Status backend_connect(Device *device, MeshAxes over, Diag *diag) {
    return link_connect(device->link, over, diag);
}

static Status backend_exchange(Device *device, const Collective *collective, Diag *diag) {
    TRY(link_require_whole(device->link, diag));
    atomic_store(&device->link->awaited, true);
    return device->link->transport->run(device->link, collective, NULL, diag);
}

/* After a fault no kernel runs, but the collectives do, since the other ranks are waiting in them. */
static Status run_kernel(Device *device, int index, Diag *diag) {
    Cpu *cpu = (Cpu *)device;
    Frame *frame = cpu->frame;
    const PlanKernel *kernel = &device->plan->kernels.items[index];
    Status status = OK;
    double entered = trace_enter(device->trace);
    if (kernel->kind == KERNEL_COLLECTIVE)
        status = run_collective(device, frame->call, kernel, frame->dims, cpu->transfers, NULL, diag);
    else if (!frame_has_fault(frame))
        launch(&(Job){kernel->stream == COMM_STREAM ? &cpu->comm_cores : &cpu->cores, frame, kernel});
    trace_leave(device->trace, index, entered);
    return status;
}

static Status run_stage(Cpu *cpu, const PlanVariant *variant, Stage stage, Diag *diag) {
    Frame *frame = cpu->frame;
    const Call *call = frame->call;
    int first = call->one_kernel ? call->kernel : variant->stage_start[stage];
    int end = call->one_kernel ? first + 1 : variant->stage_start[stage + 1];
    if (cpu->comm_thread && stage == call->first)
        comm_thread_begin(cpu->comm_thread, first);
    for (int i = first; i < end; i++) {
        const PlanKernel *kernel = &frame->plan->kernels.items[i];
        if (kernel->stream == COMM_STREAM) {
            if (kernel->kind == KERNEL_COLLECTIVE && kernel->collective.moves == MOVES_FAULT)
                cpu->fault = frame_has_fault(frame);
            comm_thread_submit(cpu->comm_thread, i);
            continue;
        }
        if (kernel->waits[COMM_STREAM] != NONE)
            TRY(comm_thread_wait(cpu->comm_thread, kernel->waits[COMM_STREAM], diag));
        TRY(run_kernel(&cpu->device, i, diag));
    }
    return OK;
}

static Status end_stage(Cpu *cpu, Diag *diag) {
    Frame *frame = cpu->frame;
    if (cpu->comm_thread)
        TRY(comm_thread_wait(cpu->comm_thread, NONE, diag));
    if (cpu->any_fault)
        frame_raise(frame, (Fault){FAULT_ELSEWHERE});
    cpu->any_fault = false;
    cpu->alarm |= frame_has_fault(frame) || atomic_load(&frame->met_nonfinite);
    return OK;
}

static int64_t count_ignored_labels(const Plan *plan, const Call *call) {
    int index = plan_counted_labels(plan);
    if (index == NONE || call->first > STAGE_BACKWARD || call->last < STAGE_FORWARD || call->rehearse)
        return 0;
    const PlanTensor *input = &plan->tensors.items[index];
    if (input->role != ROLE_INPUT || input->dtype != DTYPE_I32 || plan->options.functional) /* a damaged plan */
        return 0;
    Tensor type = plan_tensor_at(plan, input, call->extents);
    int64_t ignored = 0;
    for (int64_t i = 0, count = tensor_count(&type); i < count; i++)
        ignored += ((const int32_t *)call->tensors[index])[i] == IGNORED_LABEL;
    return ignored;
}

static void derive_sizes(Cpu *cpu, Frame *frame) {
    const Plan *plan = frame->plan;
    memcpy(cpu->dims, frame->dims, sizeof cpu->dims);
    derive_dims(plan, cpu->device.link ? cpu->device.link->rank : 0, cpu->dims, cpu->dims);
    derive_loss_dims(plan, call_is_apart(frame->call), count_ignored_labels(plan, frame->call), cpu->dims, cpu->dims);
    for (int i = 0; i < plan->extents.count; i++)
        if (!poly_evaluate(&plan->extents.items[i], cpu->dims, &cpu->extents[i]))
            cpu->extents[i] = 0;
    frame->dims = cpu->dims;
    frame->extents = cpu->extents;
}

/* Each stage is checked once for as long as the sizes stay the same. */
static Status check_bounds(Cpu *cpu, const Frame *frame, Diag *diag) {
    const Plan *plan = frame->plan;
    const Call *call = frame->call;
    size_t bytes = (size_t)plan->extents.count * sizeof *frame->extents;
    if (memcmp(cpu->checked.extents, frame->extents, bytes) != 0) {
        memcpy(cpu->checked.extents, frame->extents, bytes);
        memset(cpu->checked.stages, 0, sizeof cpu->checked.stages);
    }
    for (Stage stage = call->first; stage <= call->last; stage++) {
        bool *is_checked = &cpu->checked.stages[call->variant][stage];
        if (*is_checked)
            continue;
        Flaw flaw = bounds_check_stage(plan, &plan->variants.items[call->variant], stage, frame->dims, frame->extents);
        if (flaw.problem)
            return FAIL(diag, ERR_FORMAT, "the plan is damaged: at these sizes, %s %d %s", flaw.item, flaw.index,
                        flaw.problem);
        *is_checked = true;
    }
    return OK;
}

/* Allocates nothing. Stops after a stage that meets a fault. */
static Status run_stages(Cpu *cpu, const Call *call, Diag *diag) {
    Device *device = &cpu->device;
    const PlanVariant *variant = &device->plan->variants.items[call->variant];
    Frame frame = {device->plan, call, call->dims, call->extents};
    cpu->frame = &frame;
    TRY(link_require_whole(device->link, diag));
    if (plan_given_dims(device->plan) < device->plan->dims.count)
        derive_sizes(cpu, &frame);
    TRY(check_bounds(cpu, &frame, diag));
    for (Stage stage = call->first; stage <= call->last && !call->rehearse; stage++) {
        TRY(run_stage(cpu, variant, stage, diag));
        if (stage == STAGE_FORWARD && call->results_trail)
            continue; /* the communication thread is still using the frame */
        TRY(end_stage(cpu, diag));
        if (frame_has_fault(&frame))
            break;
    }
    cpu->met_nonfinite |= atomic_load(&frame.met_nonfinite);
    return fault_status(device->plan, &frame.fault, diag);
}

typedef struct PendingCall {
    Cpu *cpu;
    const Call *call;
    Diag *diag;
    Status status;
} PendingCall;

static void lead_call(void *context) {
    PendingCall *pending = context;
    pending->status = run_stages(pending->cpu, pending->call, pending->diag);
}

static Status backend_run(Device *device, const Call *call, Diag *diag) {
    PendingCall pending = {(Cpu *)device, call, diag};
    with_pool(&pending.cpu->cores, lead_call, &pending);
    return pending.status;
}

static Status backend_wait(Device *device, bool *met_nonfinite, Diag *diag) {
    (void)diag;
    *met_nonfinite |= ((Cpu *)device)->met_nonfinite;
    ((Cpu *)device)->met_nonfinite = false;
    return OK;
}

typedef struct PendingSample {
    Cores cores;
    const SampleCall *call;
} PendingSample;

static void lead_sample(void *context) {
    const PendingSample *pending = context;
    sample_rows(&pending->cores, pending->call);
}

static Status backend_sample(Device *device, const SampleCall *call, Diag *diag) {
    Cpu *cpu = (Cpu *)device;
    int64_t floats = sample_scratch_floats(call->vocabulary);
    if (floats > cpu->sample_scratch.floats) {
        char *block;
        TRY(block_create(floats * (int64_t)sizeof(float) * cpu->cores.threads, "sampling", &block, diag));
        block_destroy(cpu->sample_scratch.block);
        cpu->sample_scratch.block = block;
        cpu->sample_scratch.floats = floats;
    }
    PendingSample pending = {cpu->cores, call};
    pending.cores.scratch = (float *)cpu->sample_scratch.block;
    pending.cores.scratch_floats = floats;
    if (call->count == 1)
        pending.cores.threads = 1; /* waking the others would take longer than the row */
    with_pool(&pending.cores, lead_sample, &pending);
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

static Status backend_set_words(Device *device, char *to, const void *words, int count, Diag *diag) {
    return backend_write(device, to, words, count * (int64_t)sizeof(int32_t), diag);
}

static Status backend_set_stream(Device *device, void *stream, Diag *diag) {
    (void)device, (void)stream, (void)diag;
    return OK;
}

static void backend_close(Device *device) {
    Cpu *cpu = (Cpu *)device;
    comm_thread_destroy(cpu->comm_thread);
    if (device->link)
        device->link->transport->close(device->link);
    block_destroy(cpu->cores.scratch);
    block_destroy(cpu->sample_scratch.block);
    block_destroy((char *)cpu->comm_cores.scratch);
    free(cpu->transfers);
    free(cpu->extents);
    free(cpu->checked.extents);
    free(cpu);
}

static const Backend backend = {
    .uses_host_memory = true,
    .close = backend_close,
    .allocate = backend_allocate,
    .release = backend_release,
    .write = backend_write,
    .read = backend_read,
    .set_words = backend_set_words,
    .set_stream = backend_set_stream,
    .run = backend_run,
    .wait = backend_wait,
    .sample = backend_sample,
    .histories_filled = backend_histories_filled,
    .connect = backend_connect,
    .exchange = backend_exchange,
};

static Status join_ranks(Cpu *cpu, Communicator *communicator, Diag *diag) {
    const Plan *plan = cpu->device.plan;
    cpu->transfers = calloc((size_t)plan_most_transfers(plan), sizeof *cpu->transfers);
    if (!cpu->transfers)
        return FAIL_MEMORY(diag);
    char *scratch;
    TRY(block_create(cpu_scratch_bytes(plan), "the threads' scratch", &scratch, diag));
    cpu->comm_cores = (Cores){cpu->cores.set, cpu->cores.simd, 1, (float *)scratch, cpu->cores.scratch_floats};
    cpu->device.fault = (Transfer){(char *)&cpu->fault, (char *)&cpu->any_fault, 1};
    TRY(link_open(communicator, plan, &cpu->device.link, diag));
    return comm_thread_create(&cpu->device, run_kernel, &cpu->comm_thread, diag);
}

static Status set_up(Cpu *cpu, const DeviceOptions *options, Diag *diag) {
    const Plan *plan = cpu->device.plan;
    TRY(choose_kernels(options->cpu_kernels, &cpu->cores, diag));
    cpu->device.prepares_for = cpu->cores.set;
    cpu->cores.threads = options->threads ? options->threads : cpu_default_threads();
    int64_t bytes = cpu_scratch_bytes(plan);
    char *scratch;
    TRY(block_create(bytes * cpu->cores.threads, "the threads' scratch", &scratch, diag));
    cpu->cores.scratch = (float *)scratch;
    cpu->cores.scratch_floats = bytes / (int64_t)sizeof(float);
    with_pool(&cpu->cores, do_nothing, NULL); /* starts the threads now, so that the first step does not */
    cpu->checked.extents = calloc((size_t)plan->extents.count, sizeof *cpu->checked.extents);
    cpu->extents = calloc((size_t)plan->extents.count, sizeof *cpu->extents);
    if (!cpu->checked.extents || !cpu->extents)
        return FAIL_MEMORY(diag);
    return plan_ranks(plan, AXES_ALL) > 1 ? join_ranks(cpu, options->communicator, diag) : OK;
}

Status cpu_open(const Plan *plan, const DeviceOptions *options, Device **device, Diag *diag) {
    Cpu *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return FAIL_MEMORY(diag);
    *cpu = (Cpu){.device = {&backend, plan, .alarm = (char *)&cpu->alarm}};
    Status status = set_up(cpu, options, diag);
    if (status == OK)
        *device = &cpu->device;
    else
        backend_close(&cpu->device);
    return status;
}
