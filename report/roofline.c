#include "report/roofline.h"

#include <math.h>

#include "base/map.h"
#include "report/explain_words.h"
#include "report/playback.h"

const char *const limit_names[] = {"compute", "memory", "link", "launch", NULL};

/* The GPUs' rates are their data sheets', without sparsity. The CPU does 2 FMAs of 16 lanes a cycle, and with VNNI
 * twice the products for FP8. The cost of a launch, the memory rate of one core and the latencies are assumptions.
 * So are the links' rates: 80% of NVLink's or PCIe's, and 90% of a port of 10, 200 or 400 Gb/s. */
static const Machine machines[] = {
    {0, "one AVX-512 core at 2.6 GHz", 166e9, 166e9, 333e9, 12e9, 0, {8, {6e9, 1e-6}, {1.1e9, 30e-6}}, 1e-6, true},
    {80, "an A100 SXM 80GB", 19.5e12, 312e12, 312e12, 2039e9, 80, {8, {240e9, 2e-6}, {23e9, 5e-6}}, 2e-6, false},
    {89, "an L40S", 91.6e12, 362e12, 733e12, 864e9, 45, {8, {25e9, 5e-6}, {23e9, 5e-6}}, 2e-6, true},
    {90, "an H100 SXM", 67e12, 989e12, 1979e12, 3350e9, 79.6, {8, {360e9, 2e-6}, {45e9, 5e-6}}, 2e-6, false},
    {100, "a B200", 75e12, 2250e12, 4500e12, 7700e9, 179, {8, {720e9, 2e-6}, {45e9, 5e-6}}, 2e-6, false, 9000e12},
    {120, "an RTX PRO 6000", 125e12, 504e12, 1008e12, 1792e9, 95, {8, {50e9, 5e-6}, {45e9, 5e-6}}, 2e-6, true, 2015e12},
};

const Machine *machine_of(const Plan *plan) {
    int index = COUNT_OF(machines) - 1;
    while (index && machines[index].architecture > plan_architecture(plan))
        index--;
    return &machines[index];
}

Phrase machine_text(const Machine *m) {
    if (!m->architecture)
        return phrase("%s: %.0f GFLOP/s in wide types and %.0f in FP8, %.0f GB/s", m->name, m->f32 / 1e9, m->fp8 / 1e9,
                      m->memory / 1e9);
    return phrase("%s: %.0f TFLOP/s in 16 bits%s%s, %.0f GB/s", m->name, m->wide / 1e12,
                  m->fp8 > m->wide ? phrase("%s %.0f in FP8", m->fp4 > 0 ? "," : " and", m->fp8 / 1e12).text : "",
                  m->fp4 > 0 ? phrase(" and %.0f in FP4", m->fp4 / 1e12).text : "", m->memory / 1e9);
}

static bool multiplies_fp8(const PlanKernel *kernel) {
    return kernel->kind == KERNEL_GEMM && dtype_is_code(kernel->gemm.a_type) && dtype_is_code(kernel->gemm.b_type);
}

static double peak_of(const Machine *m, const Plan *plan, const PlanKernel *kernel) {
    if (!m->architecture && kernel->kind == KERNEL_GEMM && kernel->gemm.role == GEMM_FPROP)
        return kernel->gemm.fast_accumulation ? m->fp8 : m->f32;
    if (m->architecture && multiplies_fp8(kernel) && dtype_is_fp4(kernel->gemm.b_type))
        return kernel_uses_library(kernel) ? m->fp4 : m->wide;
    if (multiplies_fp8(kernel) && (m->has_fp8_mma || kernel_uses_library(kernel)))
        return m->fp8;
    DType type = kernel->kind == KERNEL_GEMM ? kernel->gemm.a_type
                                             : plan->buffers.items[kernel->attention.buffers[SLOT_Q]].dtype;
    return type == DTYPE_F32 || kernel->implementation == BY_ATTENTION_PLAIN ? m->f32 : m->wide;
}

static KernelEstimate estimate_kernel(const Machine *m, const Network *network, const Plan *plan,
                                      const PlanKernel *kernel, const PlanKernel **seen) {
    KernelEstimate estimate = {kernel_flops(plan, kernel), kernel_bytes(plan, kernel, seen)};
    double seconds[] = {
        [LIMIT_COMPUTE] = estimate.flops > 0 ? estimate.flops / peak_of(m, plan, kernel) : 0,
        [LIMIT_MEMORY] = (double)estimate.bytes / m->memory,
        [LIMIT_LINK] = kernel->kind == KERNEL_COLLECTIVE ? collective_seconds(network, plan, kernel) : 0,
    };
    Limit slowest = LIMIT_COMPUTE;
    for (Limit limit = 0; limit < LIMIT_LAUNCH; limit++)
        if (seconds[limit] > seconds[slowest])
            slowest = limit;
    estimate.seconds = m->launch + seconds[slowest];
    estimate.limit = seconds[slowest] < m->launch ? LIMIT_LAUNCH : slowest;
    return estimate;
}

static bool is_cast_in_step(const Plan *plan, int32_t operand) {
    Space space = operand == NONE ? SPACE_COUNT : (Space)plan->buffers.items[operand].space;
    return space == SPACE_WORKSPACE || space == SPACE_SAVED;
}

/* A cast reads 2 bytes and writes a code; in training it serves two GEMMs, and writes one for each. The weight's runs
 * beside other work, while the other operand's is a launch that the GEMM waits for. */
static void weigh_gemm(const Machine *machine, const Plan *plan, const PlanKernel *kernel, const PlanGemm *gemm,
                       SlowLinear *linear) {
    double m = (double)plan_extent_bound(plan, gemm->m), n = (double)plan_extent_bound(plan, gemm->n),
           k = (double)plan_extent_bound(plan, gemm->k), groups = (double)max64(gemm->groups.count, 1);
    bool is_wgrad = gemm->role == GEMM_WGRAD;
    *(is_wgrad ? &k : &m) *= gemm_used_share(plan, gemm);
    double a = m * k, b = n * k * (is_wgrad ? 1 : groups), result_bytes = is_wgrad ? 4 * m * n * groups : 2 * m * n;
    double a_size = number_format(gemm->a_type)->bits / 8.0, b_size = number_format(gemm->b_type)->bits / 8.0;
    double read = plan_trains(plan) ? 1 : 2;
    double cast = (is_cast_in_step(plan, gemm->a) ? a * (read + a_size) : 0) +
                  (is_cast_in_step(plan, gemm->b) ? b * (read + b_size) : 0);
    linear->wide_seconds +=
        machine->launch + fmax(2 * m * n * k / machine->wide, (2 * (a + b) + result_bytes) / machine->memory);
    linear->fp8_seconds += machine->launch + fmax(2 * m * n * k / peak_of(machine, plan, kernel),
                                                  (a * a_size + b * b_size + result_bytes) / machine->memory);
    linear->fp8_seconds += cast / machine->memory + (cast > 0 && !is_wgrad ? machine->launch : 0);
}

static void find_slow_linears(Arena *arena, const Plan *plan, Estimate *estimate) {
    const int32_t *starts = plan_steady_variant(plan)->stage_start;
    SlowLinear *linears = NEW(arena, SlowLinear, MOST_MERGED * (int64_t)plan->kernels.count);
    int count = 0;
    Map by_name = {0}, by_cost = {0};
    for (const PlanKernel *kernel = plan->kernels.items + starts[STAGE_FORWARD];
         kernel < plan->kernels.items + starts[STAGE_UPDATE]; kernel++) {
        for (int i = 0; multiplies_fp8(kernel) && !kernel->chunk.index && !kernel_is_idle_in_step(plan, kernel) &&
                        i < gemm_linears(&kernel->gemm);
             i++) {
            PlanGemm gemm = gemm_of_linear(&kernel->gemm, i);
            int32_t *index = map_slot(arena, &by_name, &gemm.linear, sizeof(Text));
            if (*index == NONE) {
                *index = count;
                linears[count++] = (SlowLinear){gemm.linear, kernel->line};
            }
            weigh_gemm(estimate->machine, plan, kernel, &gemm, &linears[*index]);
        }
    }
    for (int i = 0; i < count; i++) {
        SlowLinear linear = linears[i];
        if (linear.fp8_seconds < linear.wide_seconds)
            continue;
        double key[] = {linear.line, linear.fp8_seconds, linear.wide_seconds};
        int32_t *index = map_slot(arena, &by_cost, key, sizeof key);
        if (*index == NONE) {
            *index = estimate->slow_linears.count;
            PUSH(arena, estimate->slow_linears, linear);
        }
        estimate->slow_linears.items[*index].count++;
    }
}

Phrase slow_linear_text(const Plan *plan, const SlowLinear *slow) {
    return phrase("%.150s%s: %s with the casts, against %s in 16 bits", plan_text(plan, slow->linear),
                  slow->count > 1 ? phrase(" and %d like it", slow->count - 1).text : "",
                  seconds_text(slow->fp8_seconds).text, seconds_text(slow->wide_seconds).text);
}

Estimate estimate_plan(Arena *arena, const Plan *plan, const Network *network) {
    Estimate estimate = {machine_of(plan), NEW(arena, KernelEstimate, plan->kernels.count)};
    const PlanKernel **seen = NEW(arena, const PlanKernel *, plan->buffers.count);
    Played *times = NEW(arena, Played, plan->kernels.count);
    for (int i = 0; i < plan->kernels.count; i++) {
        const PlanKernel *kernel = &plan->kernels.items[i];
        estimate.kernels[i] = estimate_kernel(estimate.machine, network, plan, kernel, seen);
        times[i].seconds =
            kernel_is_idle_in_step(plan, kernel) ? estimate.machine->launch : estimate.kernels[i].seconds;
    }
    for (Stage stage = 0; stage < STAGE_COUNT; stage++)
        estimate.stage_seconds[stage] = play_stages(plan, stage, stage, times);
    estimate.step_seconds = play_stages(plan, STAGE_FORWARD, STAGE_UPDATE, times);
    find_slow_linears(arena, plan, &estimate);
    return estimate;
}
