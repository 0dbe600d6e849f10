/* Times the kernels of a call with events. Those of a graph cannot be read, so the kernels go straight to streams. */
#include <stdlib.h>

#include "runtime/cuda/cuda.h"

static int count_marks(const Cuda *cuda) {
    return 2 * cuda->device.plan->kernels.count + 1;
}

static Status create_marks(Cuda *cuda, Diag *diag) {
    if (!cuda->marks)
        cuda->marks = calloc((size_t)count_marks(cuda), sizeof(Event));
    if (!cuda->marks)
        return FAIL_MEMORY(diag);
    for (int i = 0; i < count_marks(cuda); i++)
        if (!cuda->marks[i])
            CUDA(cuEventCreate, &cuda->marks[i], 0);
    return OK;
}

void cuda_destroy_marks(Cuda *cuda) {
    for (int i = 0; cuda->marks && i < count_marks(cuda); i++)
        if (cuda->marks[i])
            cuda->driver.cuEventDestroy_v2(cuda->marks[i]);
}

/* The stream is idle at first, so the first event ties the device's clock to the host's. */
Status cuda_issue_timed(Cuda *cuda, Issue issue, Diag *diag) {
    TRY(create_marks(cuda, diag));
    TRY(cuda_synchronize(cuda, diag));
    Event first_mark = cuda->marks[count_marks(cuda) - 1];
    double origin = seconds_now();
    CUDA(cuEventRecord, first_mark, cuda->stream);
    issue.marks = cuda->marks;
    const Call *call = issue.call;
    TRY(call->one_kernel ? cuda_issue_one(cuda, &issue, diag) : cuda_issue(cuda, &issue, cuda->stream, diag));
    TRY(cuda_synchronize(cuda, diag));

    const int32_t *starts = cuda->device.plan->variants.items[call->variant].stage_start;
    int first = call->one_kernel ? call->kernel : starts[call->first];
    int end = call->one_kernel ? first + 1 : starts[call->last + 1];
    for (int kernel = first; kernel < end; kernel++) {
        float ms[2];
        for (int side = 0; side < 2; side++)
            CUDA(cuEventElapsedTime, &ms[side], first_mark, cuda->marks[2 * kernel + side]);
        trace_add(cuda->device.trace, kernel, origin + ms[0] / 1e3, origin + ms[1] / 1e3);
    }
    return OK;
}
