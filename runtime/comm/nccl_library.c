#include "runtime/comm/nccl_library.h"

#include <limits.h>

#define FIND(name, parameters) TRY(library_find(&library, #name, &api->name, diag));

Status nccl_library_open(NcclLibrary *api, Diag *diag) {
    Library library;
    TRY(library_open_cuda(&library, LIBRARY_NCCL, "NCCL", diag));
    NCCL_FUNCTIONS(FIND)
    FIND(ncclGetErrorString, (int))
    return OK;
}

NcclConfig nccl_config(void) {
    enum { UNSET = INT_MIN, VERSION_2_28 = 22800 };
    return (NcclConfig){
        .size = sizeof(NcclConfig),
        .magic = 0xcafebeef, /* by which NCCL knows that the struct was initialized */
        .version = VERSION_2_28,
        .blocking = false,
        .cluster_size = UNSET,
        .min_blocks = UNSET,
        .max_blocks = UNSET,
        .split_share = UNSET,
        .traffic_class = UNSET,
        .tuning = {UNSET, UNSET, UNSET, UNSET, UNSET, UNSET},
    };
}
