#include "base/terms.h"

const char *const stage_names[] = {"prepare", "forward", "backward", "update", "optimize", NULL};
const char *const role_names[] = {"input", "param",       "result",          "result_grad", "input_grad", "param_grad",
                                  "state", "layer_state", "optimizer_state", "setting",     "health",     NULL};
const char *const fill_names[] = {"none", "constant", "normal", "uniform", NULL};
const char *const gemm_role_names[] = {"fprop", "dgrad", "wgrad", NULL};
const char *const layout_names[] = {"k_inner", "k_outer", "panels", NULL};
