#include "report/footprint.h"

#include "base/block.h"
#include "plan/plan_tensor.h"
#include "runtime/cpu/cpu.h"
#include "runtime/cuda/cuda.h"

const char *const purpose_keys[PURPOSE_COUNT] = {
    "params", "gradients", "optimizer_state", "fp8_state", "caches", "inputs_and_results",
    "saved",  "workspace", "prepared",        "scratch"};

const char *const purpose_names[PURPOSE_COUNT] = {"params",
                                                  "gradients",
                                                  "optimizer state",
                                                  "FP8 state",
                                                  "caches",
                                                  "inputs and results",
                                                  "saved activations",
                                                  "workspace",
                                                  "prepared weights",
                                                  "scratch"};

const char *purpose_title(const Plan *plan, Purpose purpose) {
    static const char *const titles[PURPOSE_COUNT] = {"params",
                                                      "gradients of params",
                                                      "optimizer state",
                                                      "FP8 state",
                                                      "caches",
                                                      "inputs and results",
                                                      "saved for backward, on each tape",
                                                      "workspace",
                                                      "prepared weights",
                                                      "scratch of each thread"};
    if (purpose == FOR_INPUTS_AND_RESULTS && plan_trains(plan))
        return "inputs, results and their gradients";
    if (purpose == FOR_SAVED && !plan_trains(plan))
        return "amaxes and other values of each tape";
    return purpose == FOR_SCRATCH && plan_architecture(plan) ? "scratch of cuBLASLt" : titles[purpose];
}

static Purpose purpose_of(TensorRole role) {
    switch (role) {
    case ROLE_PARAM: return FOR_PARAMS;
    case ROLE_PARAM_GRAD: return FOR_GRADIENTS;
    case ROLE_OPTIMIZER_STATE: return FOR_OPTIMIZER;
    case ROLE_STATE:
    case ROLE_HEALTH: return FOR_FP8_STATE;
    case ROLE_LAYER_STATE: return FOR_CACHES;
    case ROLE_INPUT:
    case ROLE_RESULT:
    case ROLE_RESULT_GRAD:
    case ROLE_INPUT_GRAD:
    case ROLE_SETTING:
    case ROLE_COUNT: break;
    }
    return FOR_INPUTS_AND_RESULTS;
}

Footprint plan_footprint(const Plan *plan) {
    Footprint footprint = {{
        [FOR_SAVED] = plan_space_bytes(plan, SPACE_SAVED),
        [FOR_WORKSPACE] = plan_space_bytes(plan, SPACE_WORKSPACE),
        [FOR_PREPARED] = plan_space_bytes(plan, SPACE_PREPARED),
        [FOR_SCRATCH] = plan_architecture(plan) ? cuda_scratch_bytes(plan) : cpu_scratch_bytes(plan),
    }};
    for (const PlanTensor *tensor = plan->tensors.items; tensor < plan->tensors.items + plan->tensors.count; tensor++) {
        Tensor type = plan_tensor_at(plan, tensor, NULL);
        int64_t bytes = tensor->transient || tensor->holder ? 0 : tensor_bytes(&type);
        footprint.bytes[purpose_of(tensor->role)] += bytes;
        footprint.slack += plan_architecture(plan) ? 0 : block_slack(bytes);
    }
    for (Purpose purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        footprint.total += footprint.bytes[purpose];
    return footprint;
}
