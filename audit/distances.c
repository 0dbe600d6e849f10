/* How far a trial is from the twin. */
#include <math.h>
#include <string.h>

#include "audit/audit.h"

enum { CHUNK = 1024 };

const char *const measure_names[] = {"relative", "kl", NULL};

static int64_t decode_chunk(const SimdKernels *simd, const Tensor *tensor, int64_t first, int64_t end, float *to) {
    int64_t count = min64(CHUNK, end - first);
    simd->decode(to, (const char *)tensor->data + first * dtype_size(tensor->dtype), tensor->dtype, count);
    return count;
}

Distance tensor_distance(const SimdKernels *simd, const Tensor *got, const Tensor *want) {
    double noise = 0, signal = 0;
    float ours[CHUNK], theirs[CHUNK];
    for (int64_t first = 0, end = tensor_count(want); first < end; first += CHUNK) {
        int64_t count = decode_chunk(simd, got, first, end, ours);
        decode_chunk(simd, want, first, end, theirs);
#pragma omp simd reduction(+ : noise, signal)
        for (int64_t i = 0; i < count; i++) {
            double error = ours[i] - theirs[i];
            noise += error * error;
            signal += (double)theirs[i] * theirs[i];
        }
    }
    return (Distance){noise, signal};
}

double tensor_amax(const SimdKernels *simd, const Tensor *tensor) {
    float values[CHUNK], amax = 0;
    for (int64_t first = 0, end = tensor_count(tensor); first < end && !isnan(amax); first += CHUNK) {
        float own = simd->amax(values, decode_chunk(simd, tensor, first, end, values));
        amax = amax > own ? amax : own;
    }
    return amax;
}

static bool is_probe(const Plan *plan, const PlanTensor *tensor) {
    return !strncmp(plan_text(plan, tensor->name), PROBE_PREFIX, strlen(PROBE_PREFIX));
}

static bool is_float_result(const Plan *plan, const PlanTensor *tensor) {
    return tensor->role == ROLE_RESULT && dtype_is_float(tensor->dtype) && !is_probe(plan, tensor);
}

/* The KL divergence is that of the result named logits, or else of the first. */
bool is_measured_result(const Audit *audit, const PlanTensor *tensor) {
    const Plan *plan = audit->twin.plan;
    if (!is_float_result(plan, tensor))
        return false;
    if (audit->measure == MEASURE_RELATIVE)
        return true;
    int named = plan_find_tensor(plan, "logits");
    if (named != NONE && is_float_result(plan, &plan->tensors.items[named]))
        return tensor == &plan->tensors.items[named];
    const PlanTensor *first = plan->tensors.items;
    while (!is_float_result(plan, first))
        first++;
    return tensor == first;
}

bool is_gradient(const Plan *plan, const PlanTensor *tensor) {
    return (tensor->role == ROLE_INPUT_GRAD || tensor->role == ROLE_PARAM_GRAD) && !is_probe(plan, tensor);
}

static double row_divergence(const SimdKernels *simd, const Tensor *got, const float *want, int64_t first,
                             int64_t width) {
    float ours[CHUNK], top = simd->max(want + first, width), our_top = -INFINITY;
    for (int64_t at = first; at < first + width; at += CHUNK)
        our_top = fmaxf(our_top, simd->max(ours, decode_chunk(simd, got, at, first + width, ours)));
    double total = 0, our_total = 0, gap = 0;
    for (int64_t at = first; at < first + width; at += CHUNK)
        for (int64_t i = 0, count = decode_chunk(simd, got, at, first + width, ours); i < count; i++) {
            double weight = expf(want[at + i] - top);
            total += weight;
            our_total += expf(ours[i] - our_top);
            gap += weight > 0 ? weight * ((want[at + i] - top) - (ours[i] - our_top)) : 0;
        }
    return gap / total + log(our_total / total);
}

static double mean_divergence(const SimdKernels *simd, const Tensor *got, const Tensor *want) {
    int64_t width = want->rank ? want->shape[want->rank - 1] : 1, count = tensor_count(want);
    double sum = 0;
    for (int64_t first = 0; first < count; first += width)
        sum += row_divergence(simd, got, want->data, first, width);
    return sum < 0 || !count ? 0 : sum * (double)width / (double)count;
}

static double result_cost(const Audit *audit, const Tensor *got, const Tensor *want) {
    if (audit->measure == MEASURE_KL)
        return mean_divergence(audit->simd, got, want);
    Distance distance = tensor_distance(audit->simd, got, want);
    return noise_share(distance.noise, distance.signal);
}

/* Each result counts alike. The gradients count as one vector, as they do for clipping. */
Costs trial_costs(const Audit *audit, const Trial *trial) {
    const Plan *plan = audit->twin.plan;
    double results = 0;
    int result_count = 0;
    Distance gradients = {0};
    for (int i = 0; i < plan->tensors.count; i++) {
        const PlanTensor *tensor = &plan->tensors.items[i];
        bool is_result = is_measured_result(audit, tensor);
        if (!is_result && !is_gradient(plan, tensor))
            continue;
        Tensor want = trial_tensor_at(&audit->twin, i), got = trial_tensor(trial, plan_text(plan, tensor->name));
        if (is_result) {
            results += result_cost(audit, &got, &want);
            result_count++;
        } else {
            Distance distance = tensor_distance(audit->simd, &got, &want);
            gradients.noise += distance.noise;
            gradients.signal += distance.signal;
        }
    }
    return (Costs){{[IN_FORWARD] = results / (double)max64(result_count, 1),
                    [IN_BACKWARD] = noise_share(gradients.noise, gradients.signal)}};
}

double error_of_cost(const Audit *audit, double cost, Direction direction) {
    return audit->measure == MEASURE_KL && direction == IN_FORWARD ? cost : sqrt(cost);
}

const char *error_name(const Audit *audit, Direction direction) {
    if (direction == IN_BACKWARD)
        return "relative error of the gradients";
    return audit->measure == MEASURE_KL ? "KL divergence" : "relative error of the results";
}
