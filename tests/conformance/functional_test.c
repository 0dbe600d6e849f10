/* Calls that bring all their memory, against the steps of an ordinary plan. */
#include "runtime/instance/instance.h"
#include "tests/conformance/conformance.h"

enum { MOST_TENSORS = 128 };

typedef struct Caller {
    f8_plan *plan;
    f8_tensors *none;
    f8_weights *weights;
    f8_instance *instance;
    Device *device;
    f8_tensor_info tensors[MOST_TENSORS];
    size_t count;
    char *blocks[MOST_TENSORS + 2]; /* the tensors, the tape and the workspace */
    void *addresses[MOST_TENSORS];
    int64_t dims[MAX_DIMS];
    int32_t receipt[2];
    f8_call call;
    Diag diag;
} Caller;

static char *allocate(Caller *c, size_t index, int64_t bytes) {
    cr_assert_eq(c->device->backend->allocate(c->device, bytes, "a test", &c->blocks[index], &c->diag), OK);
    return c->blocks[index];
}

static int64_t bytes_of(const f8_tensor *tensor) {
    return f8_tensor_count(tensor) * (int64_t)f8_dtype_size(tensor->dtype);
}

static void upload(Caller *c, const Run *run, f8_role role) {
    for (size_t i = 0; i < c->count; i++)
        if (c->tensors[i].role == role) {
            f8_tensor from = tensor_of(run, c->tensors[i].name);
            cr_assert_eq(c->device->backend->write(c->device, c->blocks[i], from.data, bytes_of(&from), &c->diag), OK);
        }
}

static Caller *open_caller(const Run *run) {
    Caller *c = kept(sizeof *c);
    diag_init(&c->diag);
    c->plan = compile_spec(run->spec, text_of("%s functional", run->options));
    CHECK(f8_tensors_create(&c->none, error));
    CHECK(f8_weights_create(c->none, &c->weights, error));
    CHECK(f8_instance_create(c->plan, c->weights, &(f8_instance_options){sizeof(f8_instance_options), run->cpu_kernels},
                             &c->instance, error));
    c->device = ((Instance *)c->instance)->device;
    f8_plan_info info = F8_PLAN_INFO_INIT;
    CHECK(f8_plan_describe(c->plan, &info, error));
    cr_assert_leq(c->count = info.tensor_count, MOST_TENSORS);
    for (size_t i = 0; i < c->count; i++) {
        c->tensors[i].size = sizeof *c->tensors;
        CHECK(f8_plan_tensor(c->plan, i, &c->tensors[i], error));
        Tensor largest = plan_tensor_at(c->device->plan, &c->device->plan->tensors.items[i], NULL);
        allocate(c, i, tensor_bytes(&largest));
    }
    upload(c, run, F8_STATE);
    c->call = (f8_call){sizeof c->call,
                        c->dims,
                        c->addresses,
                        allocate(c, MOST_TENSORS, info.saved_bytes),
                        allocate(c, MOST_TENSORS + 1, info.workspace_bytes),
                        c->receipt};
    return c;
}

static void close_caller(Caller *c) {
    for (int i = 0; i < COUNT_OF(c->blocks); i++)
        c->device->backend->release(c->device, c->blocks[i]);
    f8_instance_destroy(c->instance);
    f8_weights_destroy(c->weights);
    f8_tensors_destroy(c->none);
    f8_plan_destroy(c->plan);
}

/* Leaves out each input and param that is last read before that. */
static const f8_call *call_for(Caller *c, f8_last_read stage) {
    for (size_t i = 0; i < c->count; i++) {
        bool is_operand = c->tensors[i].role == F8_INPUT || c->tensors[i].role == F8_PARAM;
        c->addresses[i] = is_operand && c->tensors[i].last_read < stage ? NULL : c->blocks[i];
    }
    return &c->call;
}

static void expect_as_stepped(Caller *c, const Run *run) {
    CHECK(f8_wait(c->instance, NULL, error));
    for (size_t i = 0; i < c->count; i++) {
        f8_role role = c->tensors[i].role;
        if (role != F8_RESULT && role != F8_INPUT_GRAD && role != F8_PARAM_GRAD && role != F8_STATE)
            continue;
        f8_tensor wanted = tensor_of(run, c->tensors[i].name), got = wanted;
        got.data = kept((size_t)bytes_of(&got));
        cr_assert_eq(c->device->backend->read(c->device, got.data, c->blocks[i], bytes_of(&got), &c->diag), OK);
        cr_expect(!memcmp(got.data, wanted.data, (size_t)bytes_of(&got)), "%s: %s", run->options, c->tensors[i].name);
    }
}

static void expect_calls_match_steps(const char *spec, const char *options, const char *weight) {
    Run *run = open_on_back_end(spec, options, "tokens=21");
    Caller *c = open_caller(run);
    for (int step = 0; step < 2; step++) {
        scale_values(run, weight, 1.5);
        run_step(run);
        memcpy(c->dims, ((Instance *)run->instance)->dims, sizeof c->dims);
        upload(c, run, F8_PARAM);
        upload(c, run, F8_INPUT);
        upload(c, run, F8_RESULT_GRAD);
        c->call.weights_changed = true;
        c->call.histories_filled = step;
        CHECK(f8_call_forward(c->instance, call_for(c, F8_READ_AHEAD), NULL, error));
        c->call.weights_changed = false;
        for (int again = 0; again < 2 && strstr(options, "train"); again++)
            CHECK(f8_call_backward(c->instance, call_for(c, F8_READ_IN_BACKWARD), NULL, error));
        expect_as_stepped(c, run);
    }
    close_caller(c);
    run_close(run);
}

Test(conformance, functional_calls_give_the_bits_of_steps_however_often_backward_runs) {
    const char *const options[] = {"train delayed", "train delayed most_recent history:1", "train tensorwise freeze:*",
                                   "train delayed zero_redundancy", "rowwise"};
    for (int i = 0; i < COUNT_OF(options); i++)
        expect_calls_match_steps(linear_spec, options[i], "weight");
}

Test(conformance, a_functional_call_is_checked_before_it_runs) {
    Run *run = open_on_back_end(linear_spec, "train none", "tokens=21");
    Caller *c = open_caller(run);
    call_for(c, F8_READ_AHEAD);
    CHECK_FAILS(f8_call_forward(run->instance, &c->call, NULL, error), F8_ERROR_ORDER, "the option 'functional'");
    c->dims[0] = INT32_MAX;
    CHECK_FAILS(f8_call_forward(c->instance, &c->call, NULL, error), F8_ERROR_TENSOR,
                "tokens is 2147483647, and its bound");
    c->dims[0] = 1;
    c->receipt[0] = 1;
    CHECK_FAILS(f8_call_backward(c->instance, &c->call, NULL, error), F8_ERROR_ARGUMENT, "the receipt");
    c->addresses[0] = c->blocks[0] + 1;
    CHECK_FAILS(f8_call_forward(c->instance, &c->call, NULL, error), F8_ERROR_TENSOR, "'x' is not aligned");
    c->addresses[0] = NULL;
    CHECK_FAILS(f8_call_forward(c->instance, &c->call, NULL, error), F8_ERROR_TENSOR, "no memory for 'x'");
    close_caller(c);
    run_close(run);
}

Test(conformance, a_functional_plan_also_takes_ordinary_steps) {
    Run *run = open_on_back_end(linear_spec, "train delayed functional", "tokens=21");
    expect_step_agrees(run, 1e-2);
    run_close(run);
}
