/* The reader of plans, and the runtime behind it. The size and the checksum are put right first, as anyone could. */
#include <stdlib.h>
#include <string.h>

#include "api/boundary.h"
#include "tests/fuzz/fuzz.h"

/* One for a GPU would spend its time in NVIDIA's compiler. */
static Status rebuild_for_cpu(const PlanSource *source, Plan **plan, Diag *diag) {
    const char *target = "";
    for (const char *option = source->options; *option; option += strlen(option) + 1)
        target = setting_value(option, "target") ? setting_value(option, "target") : target;
    return strcmp(target, "cpu") != 0 ? FAIL(diag, ERR_OPTION, "not for the CPU") : plan_rebuilder(source, plan, diag);
}

bool fuzz_plan(Span input, const char *folder) {
    (void)folder;
    char *image = malloc(input.size ? input.size : 1);
    fuzz_require(image, "no memory", "");
    memcpy(image, input.bytes, input.size);
    if (input.size >= sizeof(PlanHeader)) {
        ((PlanHeader *)image)->size = input.size;
        ((PlanHeader *)image)->checksum = plan_checksum(image, input.size);
    }
    Diag diag;
    diag_init(&diag);
    Plan *plan = NULL;
    bool accepted =
        fuzz_accepted(plan_decode(image, input.size, "the input", rebuild_for_cpu, &plan, &diag), diag.message);
    if (accepted)
        fuzz_exercise((const f8_plan *)plan, true);
    plan_destroy(plan);
    free(image);
    return accepted;
}
