/* The public calls of a functional plan. */
#include "api/instance.h"

typedef Status Direction(Instance *instance, const FunctionalCall *call, Diag *diag);

static Status run_call(Direction *run, Instance *instance, const f8_call *theirs, uint32_t *events, Diag *diag) {
    f8_call given;
    TRY(read_sized(&given, sizeof given, theirs, diag));
    if (given.reserved)
        return refuse_later_option(diag);
    if (!given.tensors || !given.receipt || (!given.dims && plan_given_dims(instance->plan)))
        return FAIL(diag, ERR_ARGUMENT, "a call needs its dims, its tensors and a receipt");
    Device *device = instance->device;
    TRY(device->backend->set_stream(device, given.cuda_stream, diag));
    TRY(run(instance,
            &(FunctionalCall){given.dims, (char *const *)given.tensors, given.tape, given.workspace, given.receipt,
                              given.seed, given.dropout, given.weights_changed, given.histories_filled},
            diag));
    if (events)
        *events = 0;
    return events && device->backend->uses_host_memory ? take_events(instance, events, diag) : OK;
}

f8_status f8_call_forward(f8_instance *instance, const f8_call *call, uint32_t *events, f8_error *error) {
    RETURN_FROM_INSTANCE(instance && call, run_call(instance_call_forward, (Instance *)instance, call, events, diag));
}

f8_status f8_call_backward(f8_instance *instance, const f8_call *call, uint32_t *events, f8_error *error) {
    RETURN_FROM_INSTANCE(instance && call, run_call(instance_call_backward, (Instance *)instance, call, events, diag));
}
