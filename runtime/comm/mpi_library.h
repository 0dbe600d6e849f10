/* Open MPI, declared here so that fuse8 builds and runs without it. A test holds all of this against mpi.h. */
#ifndef FUSE8_RUNTIME_COMM_MPI_LIBRARY_H
#define FUSE8_RUNTIME_COMM_MPI_LIBRARY_H

#include "base/library.h"

typedef struct ompi_communicator_t *MpiComm;
typedef struct ompi_datatype_t *MpiType;
typedef struct ompi_errhandler_t *MpiHandler;
typedef struct ompi_info_t *MpiInfo;
typedef struct ompi_op_t *MpiOp;
typedef struct ompi_request_t *MpiRequest;
typedef struct ompi_status_public_t MpiStatus;

#define OPEN_MPI_FUNCTIONS(X)                                                                                      \
    X(MPI_Get_library_version, (char *, int *))                                                                    \
    X(MPI_Initialized, (int *))                                                                                    \
    X(MPI_Finalized, (int *))                                                                                      \
    X(MPI_Init_thread, (int *, char ***, int, int *))                                                              \
    X(MPI_Query_thread, (int *))                                                                                   \
    X(MPI_Finalize, (void))                                                                                        \
    X(MPI_Error_string, (int, char *, int *))                                                                      \
    X(MPI_Errhandler_free, (MpiHandler *))                                                                         \
    X(MPI_Comm_get_errhandler, (MpiComm, MpiHandler *))                                                            \
    X(MPI_Comm_set_errhandler, (MpiComm, MpiHandler))                                                              \
    X(MPI_Comm_rank, (MpiComm, int *))                                                                             \
    X(MPI_Comm_size, (MpiComm, int *))                                                                             \
    X(MPI_Comm_test_inter, (MpiComm, int *))                                                                       \
    X(MPI_Comm_idup, (MpiComm, MpiComm *, MpiRequest *))                                                           \
    X(MPI_Comm_split, (MpiComm, int, int, MpiComm *))                                                              \
    X(MPI_Comm_split_type, (MpiComm, int, int, MpiInfo, MpiComm *))                                                \
    X(MPI_Comm_free, (MpiComm *))                                                                                  \
    X(MPI_Test, (MpiRequest *, int *, MpiStatus *))                                                                \
    X(MPI_Ibarrier, (MpiComm, MpiRequest *))                                                                       \
    X(MPI_Iallreduce, (const void *, void *, int, MpiType, MpiOp, MpiComm, MpiRequest *))                          \
    X(MPI_Iallgather, (const void *, int, MpiType, void *, int, MpiType, MpiComm, MpiRequest *))                   \
    X(MPI_Ialltoall, (const void *, int, MpiType, void *, int, MpiType, MpiComm, MpiRequest *))                    \
    X(MPI_Ialltoallv, (const void *, const int *, const int *, MpiType, void *, const int *, const int *, MpiType, \
                       MpiComm, MpiRequest *))

/* Each is the address of an object in the library. */
#define OPEN_MPI_HANDLES(X)                                                 \
    X(MpiComm, world, ompi_mpi_comm_world, MPI_COMM_WORLD)                  \
    X(MpiComm, no_comm, ompi_mpi_comm_null, MPI_COMM_NULL)                  \
    X(MpiInfo, no_info, ompi_mpi_info_null, MPI_INFO_NULL)                  \
    X(MpiHandler, errors_return, ompi_mpi_errors_return, MPI_ERRORS_RETURN) \
    X(MpiType, byte, ompi_mpi_byte, MPI_BYTE)                               \
    X(MpiType, int32, ompi_mpi_int32_t, MPI_INT32_T)                        \
    X(MpiOp, max, ompi_mpi_op_max, MPI_MAX)                                 \
    X(MpiOp, sum, ompi_mpi_op_sum, MPI_SUM)

#define OPEN_MPI_CONSTANTS(X)                       \
    X(THREADS_IN_TURN, 2, MPI_THREAD_SERIALIZED)    \
    X(SPLIT_BY_MACHINE, 0, MPI_COMM_TYPE_SHARED)    \
    X(LONGEST_MPI_ERROR, 256, MPI_MAX_ERROR_STRING) \
    X(LONGEST_MPI_VERSION, 256, MPI_MAX_LIBRARY_VERSION_STRING)

#define IN_PLACE ((void *)1)

#define DECLARE_MPI_CONSTANT(ours, value, theirs) ours = (value),
enum { OPEN_MPI_CONSTANTS(DECLARE_MPI_CONSTANT) };

#define DECLARE_MPI_HANDLE(Type, ours, symbol, theirs) Type ours;
typedef struct Mpi {
    OPEN_MPI_FUNCTIONS(DECLARE_FUNCTION)
    OPEN_MPI_HANDLES(DECLARE_MPI_HANDLE)
} Mpi;

MUST_USE Status mpi_open(Mpi *mpi, Diag *diag); /* does not initialize it */

#endif
