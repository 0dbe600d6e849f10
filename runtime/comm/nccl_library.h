/* NCCL 2.18 or later, declared here so that fuse8 builds without it. A test holds all of this against its header. */
#ifndef FUSE8_RUNTIME_COMM_NCCL_LIBRARY_H
#define FUSE8_RUNTIME_COMM_NCCL_LIBRARY_H

#include "base/library.h"

/* One rank makes it, and all pass it to the call that creates a communicator. */
typedef struct NcclId {
    char bytes[128];
} NcclId;

typedef struct ncclComm *NcclComm;

/* As in 2.28. An older library reads only the part that it knows. */
typedef struct NcclConfig {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, min_blocks, max_blocks;
    const char *network;
    int split_share, traffic_class;
    const char *name;
    int tuning[6];
} NcclConfig;

#define NCCL_FUNCTIONS(X)                                                            \
    X(ncclGetVersion, (int *))                                                       \
    X(ncclGetUniqueId, (NcclId *))                                                   \
    X(ncclCommInitRankConfig, (NcclComm *, int, NcclId, int, NcclConfig *))          \
    X(ncclCommSplit, (NcclComm, int, int, NcclComm *, NcclConfig *))                 \
    X(ncclCommFinalize, (NcclComm))                                                  \
    X(ncclCommDestroy, (NcclComm))                                                   \
    X(ncclCommAbort, (NcclComm))                                                     \
    X(ncclCommGetAsyncError, (NcclComm, int *))                                      \
    X(ncclCommCount, (NcclComm, int *))                                              \
    X(ncclCommCuDevice, (NcclComm, int *))                                           \
    X(ncclCommUserRank, (NcclComm, int *))                                           \
    X(ncclGroupStart, (void))                                                        \
    X(ncclGroupEnd, (void))                                                          \
    X(ncclSend, (const void *, size_t, int, int, NcclComm, void *))                  \
    X(ncclRecv, (void *, size_t, int, int, NcclComm, void *))                        \
    X(ncclAllGather, (const void *, void *, size_t, int, NcclComm, void *))          \
    X(ncclReduceScatter, (const void *, void *, size_t, int, int, NcclComm, void *)) \
    X(ncclAllReduce, (const void *, void *, size_t, int, int, NcclComm, void *))

/* X(ours, value, NCCL's name) */
#define NCCL_CONSTANTS(X)                  \
    X(NCCL_BAD_USAGE, 5, ncclInvalidUsage) \
    X(NCCL_IN_PROGRESS, 7, ncclInProgress) \
    X(NCCL_SUM, 0, ncclSum)                \
    X(NCCL_MAX, 2, ncclMax)                \
    X(NCCL_BYTE, 1, ncclUint8)             \
    X(NCCL_I32, 2, ncclInt32)              \
    X(NCCL_F16, 6, ncclFloat16)            \
    X(NCCL_F32, 7, ncclFloat32)            \
    X(NCCL_BF16, 9, ncclBfloat16)

#define DECLARE_NCCL_CONSTANT(ours, value, theirs) ours = (value),
enum { NCCL_CONSTANTS(DECLARE_NCCL_CONSTANT) };

typedef struct NcclLibrary {
    NCCL_FUNCTIONS(DECLARE_FUNCTION)
    const char *(*ncclGetErrorString)(int);
} NcclLibrary;

MUST_USE Status nccl_library_open(NcclLibrary *api, Diag *diag);

/* NCCL's defaults, but non-blocking: only such a communicator can be given up at a time limit. */
NcclConfig nccl_config(void);

#endif
