#include "runtime/comm/nccl_library.h"

#include <limits.h>

#define FIND(name, parameters) TRY(library_find(&library, #name, &api->name, diag));

Status nccl_library_open(NcclLibrary *api, Diag *diag) {
    Library library;
    TRY(library_open(&library, "libnccl.so.2", "NCCL", diag));
    NCCL_FUNCTIONS(FIND)
    FIND(ncclGetErrorString, (int))
    return OK;
}

NcclConfig nccl_config(void) {
    enum { UNSET = INT_MIN };
    return (NcclConfig){
        .size = sizeof(NcclConfig),
        .magic = 0xcafebeef,
        .version = 22800,
        .blocking = false,
        .cluster_size = UNSET,
        .min_blocks = UNSET,
        .max_blocks = UNSET,
        .split_share = UNSET,
        .traffic_class = UNSET,
        .tuning = {UNSET, UNSET, UNSET, UNSET, UNSET, UNSET},
    };
}
