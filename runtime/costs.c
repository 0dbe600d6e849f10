#include "runtime/explain.h"

const PlanVariant *plan_steady_variant(const Plan *plan) {
    return &plan->variants.items[plan->variants.count - 1];
}

static double bound(const Plan *plan, Extent extent) {
    return (double)plan_extent_bound(plan, extent);
}

/* Packed sequences are taken to be equally long. */
static double attention_pairs(const Plan *plan, const PlanAttention *attention) {
    double rows = bound(plan, attention->rows), sequences = bound(plan, attention->offset_count) - 1;
    double length = sequences > 0 ? rows / sequences : bound(plan, attention->length);
    double reach = attention->window && attention->window < length ? attention->window : length;
    double earlier = length > 0 ? reach - reach * (reach - 1) / (2 * length) : 0; /* for the mean query, with itself */
    return rows * (attention->causal ? earlier : 2 * earlier - 1);
}

double kernel_flops(const Plan *plan, const PlanKernel *kernel) {
    if (kernel->kind == KERNEL_GEMM)
        return 2 * bound(plan, kernel->gemm.m) * bound(plan, kernel->gemm.n) * bound(plan, kernel->gemm.k);
    if (kernel->kind != KERNEL_ATTENTION && kernel->kind != KERNEL_ATTENTION_GRAD)
        return 0;
    int products = kernel->kind == KERNEL_ATTENTION ? 2 : 4;
    return 2 * attention_pairs(plan, &kernel->attention) * products * kernel->attention.heads *
           kernel->attention.head_size;
}

double plan_step_flops(const Plan *plan) {
    const int32_t *starts = plan_steady_variant(plan)->stage_start;
    double flops = 0;
    for (int i = starts[STAGE_FORWARD]; i < starts[STAGE_COUNT]; i++)
        flops += kernel_flops(plan, &plan->kernels.items[i]);
    return flops;
}
