#include "runtime/frame.h"

#include <inttypes.h>

Status frame_status(Frame *frame, Diag *diag) {
    if (!frame_has_fault(frame))
        return OK;
    const Fault *fault = &frame->fault;
    Phrase place = phrase("%s:%d", plan_option(frame->plan, "file"), fault->line);
    if (fault->kind == FAULT_ID)
        return FAIL(diag, ERR_DATA,
                    "%s: embedding: the id %" PRId64 " is out of range for a table of %" PRId64 " entries", place.text,
                    fault->value, fault->limit);
    if (fault->kind == FAULT_LABEL)
        return FAIL(diag, ERR_DATA,
                    "%s: cross_entropy: the label %" PRId64 " is neither %d nor one of the %" PRId64 " classes",
                    place.text, fault->value, IGNORED_LABEL, fault->limit);
    return FAIL(diag, ERR_DATA,
                "%s: attention: offsets must start at 0, never fall, and end at the %" PRId64
                " tokens, but offsets[%" PRId64 "] does not",
                place.text, fault->limit, fault->value);
}
