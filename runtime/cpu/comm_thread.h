/* The CPU's stream for collectives: a thread that runs its kernels, in order, while the caller's goes on with the
 * kernels. */
#ifndef FUSE8_RUNTIME_CPU_COMM_THREAD_H
#define FUSE8_RUNTIME_CPU_COMM_THREAD_H

#include "runtime/device/device.h"

typedef struct CommThread CommThread;

typedef Status RunKernel(Device *device, int kernel, Diag *diag);

/* Where MPI allows no second thread, each kernel runs as it is sent. Destroy it also after a failure. */
MUST_USE Status comm_thread_create(Device *device, RunKernel *run, CommThread **comm_thread, Diag *diag);
void comm_thread_destroy(CommThread *comm_thread);

/* Starts on the kernels from `first` on. All that was sent before must have been waited for. */
void comm_thread_begin(CommThread *comm_thread, int first);
void comm_thread_submit(CommThread *comm_thread, int kernel);

/* Until that kernel is done, or without one all that were sent. After a failure no more are run. */
MUST_USE Status comm_thread_wait(CommThread *comm_thread, int kernel, Diag *diag);

#endif
