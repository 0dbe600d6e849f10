/* What a back end needs to run kernels: where every buffer is, what the sizes are, and where to report. */
#ifndef FUSE8_RUNTIME_FRAME_H
#define FUSE8_RUNTIME_FRAME_H

#include <stdatomic.h>

#include "base/diag.h"
#include "runtime/plan.h"

typedef enum FaultKind { FAULT_NONE, FAULT_ID, FAULT_LABEL, FAULT_OFFSETS } FaultKind;

/* Data that a kernel cannot work on. */
typedef struct Fault {
    FaultKind kind;
    int32_t line;
    int64_t value, limit;
} Fault;

typedef struct Frame {
    const Plan *plan;
    const int64_t *extents;
    char *const *tensors;
    char *spaces[SPACE_COUNT];
    bool accumulate; /* add to the gradients of params */

    atomic_bool met_nonfinite; /* at a cast to FP8 */
    atomic_bool faulted;       /* sticky: no later kernel runs, so no state is written */
    Fault fault;               /* the first */
} Frame;

static inline char *frame_address(const Frame *frame, int32_t index) {
    const PlanBuffer *buffer = &frame->plan->buffers.items[index];
    return buffer->space == SPACE_TENSOR ? frame->tensors[buffer->offset]
                                         : frame->spaces[buffer->space] + buffer->offset;
}

static inline DType frame_dtype(const Frame *frame, int32_t index) {
    return frame->plan->buffers.items[index].dtype;
}

static inline bool frame_has_fault(Frame *frame) {
    return atomic_load(&frame->faulted);
}

static inline void frame_raise(Frame *frame, Fault fault) {
    if (!atomic_exchange(&frame->faulted, true))
        frame->fault = fault;
}

/* OK, or ERR_DATA with the fault in words. */
MUST_USE Status frame_status(Frame *frame, Diag *diag);

#endif
