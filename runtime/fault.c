#include <inttypes.h>

#include "runtime/backend.h"

Status fault_status(const Plan *plan, const Fault *fault, Diag *diag) {
    if (fault->kind == FAULT_NONE)
        return OK;
    if (fault->kind == FAULT_ELSEWHERE)
        return FAIL(diag, ERR_DATA, "another rank has met data that is out of range; its own error says which");
    PlanPlace written = plan_place(plan, fault->line);
    Phrase place = phrase("%s:%" PRId64, written.file, written.line);
    if (fault->kind == FAULT_PLAN)
        return FAIL(diag, ERR_FORMAT, "%s: the plan is damaged: a kernel is given indices out of range", place.text);
    if (fault->kind == FAULT_ID)
        return FAIL(diag, ERR_DATA,
                    "%s: embedding: the id %" PRId64 " is out of range for a table of %" PRId64 " entries", place.text,
                    fault->value, fault->limit);
    if (fault->kind == FAULT_LABEL)
        return FAIL(diag, ERR_DATA,
                    "%s: cross_entropy: the label %" PRId64 " is neither %d nor one of the %" PRId64 " classes",
                    place.text, fault->value, IGNORED_LABEL, fault->limit);
    if (fault->kind == FAULT_NEGATIVE_COUNT)
        return FAIL(diag, ERR_DATA, "%s: grouped_linear: counts[%" PRId64 "] is %" PRId64 ", which is negative",
                    place.text, fault->limit, fault->value);
    if (fault->kind == FAULT_COUNT_SUM)
        return FAIL(diag, ERR_DATA, "%s: grouped_linear: the counts sum to %" PRId64 ", but x has %" PRId64 " rows",
                    place.text, fault->value, fault->limit);
    if (fault->kind == FAULT_POSITION)
        return FAIL(
            diag, ERR_DATA,
            "%s: paged_attention: a sequence's positions must count up by one from 0 or more, but positions[%" PRId64
            "] is %" PRId64,
            place.text, fault->limit, fault->value);
    if (fault->kind == FAULT_CACHE_FULL)
        return FAIL(diag, ERR_DATA,
                    "%s: paged_attention: the cache is full: a sequence reaches position %" PRId64
                    ", and its pages hold %" PRId64 " tokens",
                    place.text, fault->value, fault->limit);
    if (fault->kind == FAULT_PAGE)
        return FAIL(diag, ERR_DATA,
                    "%s: paged_attention: the page %" PRId64 " is out of range for a cache of %" PRId64 " pages",
                    place.text, fault->value, fault->limit);
    if (fault->kind == FAULT_EXPERT)
        return FAIL(diag, ERR_DATA, "%s: the expert %" PRId64 " is out of range for %" PRId64 " groups", place.text,
                    fault->value, fault->limit);
    return FAIL(diag, ERR_DATA,
                "%s: attention: offsets must start at 0, never fall, and end at the %" PRId64
                " tokens, but offsets[%" PRId64 "] does not",
                place.text, fault->limit, fault->value);
}
