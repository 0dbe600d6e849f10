/* Random programs give the same however their work is divided: among ranks, or into the chunks of a loss. The test for
 * several ranks starts itself again under mpirun.
 *
 * Ranks sum in another order, and how far that carries depends on the program. So one rank also runs it with all floats
 * slightly moved, and the ranks may differ from one rank by a few times what that does. */
#include <unistd.h>

#include "base/training.h"
#include "tests/random/campaign.h"

TestSuite(random_ranks, .fini = name_failed_program);
TestSuite(random_chunks, .fini = name_failed_program);

enum { NUDGES = 4, ALLOWED_SPREADS = 8, MOST_REPLICAS = 6, MOST_MICRO_BATCHES = 2 };

/* Well above FP32's rounding; and enough to move a quarter of all FP8 codes. */
static const double f32_nudge = 0x1p-18, narrow_nudge = 0x1p-5;

static f8_communicator *communicator;
static f8_communicator_info place = F8_COMMUNICATOR_INFO_INIT;

typedef struct Trial {
    uint64_t seed;
    Program program;
    f8_plan *alone;
    bool trains, optimizes;
    int micro_batches;
    bool forgets_amaxes; /* before each batch */
    bool calls_apart;    /* forward and backward */
    double nudge;
} Trial;

typedef struct Outputs {
    f8_tensors *steps[PROGRAM_STEPS];
} Outputs;

static bool clips(const Trial *t) {
    return t->seed % 2;
}

static void destroy_outputs(Outputs outputs) {
    for (int step = 0; step < PROGRAM_STEPS; step++)
        f8_tensors_destroy(outputs.steps[step]);
}

/* Nudges count from 1, and come in opposite pairs, so that one of each crosses any edge that is near. */
static f8_tensors *nudged(const Trial *t, f8_tensors *tensors, int nudge) {
    uint64_t state = t->seed + (uint64_t)(nudge + 1) / 2;
    const char *name;
    for (size_t n = 0; nudge && (name = f8_tensors_name(tensors, n)); n++) {
        f8_tensor tensor = tensor_in(tensors, name);
        for (int64_t i = 0; i < f8_tensor_count(&tensor) && tensor.dtype != F8_I32; i++) {
            double change = (random_below(&state, 2001) / 1000.0 - 1) * (nudge % 2 ? t->nudge : -t->nudge);
            dtype_store((DType)tensor.dtype, tensor.data, i,
                        dtype_load((DType)tensor.dtype, tensor.data, i) * (1 + change));
        }
    }
    return tensors;
}

/* Whole tensors. Of those that each replica has for itself, this one's. */
static f8_tensors *collect_outputs(const Trial *t, const Run *run) {
    f8_tensors *outputs;
    CHECK(f8_tensors_create(&outputs, error));
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; f8_plan_tensor(t->alone, i, &info, NULL) == F8_OK; i++) {
        bool is_trained = t->optimizes && info.role == F8_PARAM && !info.frozen;
        bool is_one_state = info.role == F8_LAYER_STATE && t->program.dp == 1;
        if (is_trained || info.role == F8_PARAM_GRAD || is_one_state) {
            CHECK(f8_instance_gather(run->instance, info.name, NULL, outputs, error));
        } else if (info.role == F8_RESULT || info.role == F8_INPUT_GRAD) {
            f8_tensor live = tensor_of(run, info.name), copy = live;
            CHECK(f8_tensors_allocate(outputs, info.name, &copy, error));
            if (f8_tensor_count(&live))
                memcpy(copy.data, live.data, (size_t)f8_tensor_count(&live) * f8_dtype_size(live.dtype));
        }
    }
    return outputs;
}

static void take_batch(const Trial *t, const Run *run, uint32_t flags) {
    if (t->forgets_amaxes)
        CHECK(f8_instance_write_state(run->instance, NULL, error));
    if (t->calls_apart) {
        CHECK(f8_forward(run->instance, NULL, error));
        CHECK(f8_backward(run->instance, NULL, flags, error));
    } else {
        CHECK(f8_step(run->instance, flags, error));
    }
    CHECK(f8_wait(run->instance, NULL, error));
}

/* In training, one rank takes the replicas' batches as micro-batches, and its own last. Their sizes differ. */
static f8_tensors *take_step(const Trial *t, Run *run, int step, int nudge) {
    int dp = t->program.dp, own = place.rank * dp / place.rank_count;
    int batch_count = (run->plan == t->alone && t->trains ? dp : 1) * t->micro_batches;
    f8_tensors *batches[MOST_REPLICAS * MOST_MICRO_BATCHES];
    for (int i = 0; i < batch_count; i++) {
        int replica = (own + (batch_count - 1 - i) / t->micro_batches) % dp;
        int batch = replica * t->micro_batches + i % t->micro_batches;
        uint64_t seed = (t->seed * PROGRAM_STEPS + (uint64_t)step) * COUNT_OF(batches) + (uint64_t)batch;
        batches[i] = nudged(t, random_inputs(t->alone, t->program.dims[(step + batch) % PROGRAM_STEPS], seed), nudge);
        bind_all(run, batches[i]);
        take_batch(t, run, (i ? F8_ACCUMULATE : 0) | (i < batch_count - 1 ? F8_DEFER_REDUCTION : 0));
    }
    /* With the usual epsilon, a gradient that is only noise would move its param as far as any. */
    f8_optimizer_options options = {sizeof options, .epsilon = 0.1, .max_gradient_norm = clips(t)};
    if (t->optimizes)
        CHECK(f8_optimize(run->instance, 0.01, &options, error));
    f8_tensors *outputs = collect_outputs(t, run);
    for (int i = 0; i < batch_count; i++)
        f8_tensors_destroy(batches[i]);
    return outputs;
}

static Outputs run_plan(const Trial *t, f8_plan *plan, int nudge) {
    Run run = {.plan = plan, nudged(t, random_params(t->alone, t->seed), nudge)};
    CHECK(f8_weights_create(run.params, &run.weights, error));
    f8_instance_options options = {sizeof options, .threads = 1, .cuda_device = place.local_rank,
                                   .communicator = plan == t->alone ? NULL : communicator};
    CHECK(f8_instance_create(plan, run.weights, &options, &run.instance, error));
    f8_instance_set_dropout(run.instance, t->program.dp == 1); /* a replica's masks are not a micro-batch's */
    if (t->optimizes)
        lower_loss_scale(&run);
    Outputs outputs;
    for (int step = 0; step < PROGRAM_STEPS; step++)
        outputs.steps[step] = take_step(t, &run, step, nudge);
    f8_instance_destroy(run.instance);
    f8_weights_destroy(run.weights);
    f8_tensors_destroy(run.params);
    return outputs;
}

/* Euclidean; from zero if `b` is NULL. */
static double distance(const f8_tensor *a, const f8_tensors *b, const char *name) {
    f8_tensor other = b ? tensor_in(b, name) : *a;
    cr_assert_arr_eq(a->shape, other.shape, (size_t)a->rank * sizeof *a->shape, "the shape of '%s'", name);
    double squares = 0;
    for (int64_t i = 0; i < f8_tensor_count(a); i++)
        squares +=
            pow(dtype_load((DType)a->dtype, a->data, i) - (b ? dtype_load((DType)a->dtype, other.data, i) : 0), 2);
    return sqrt(squares);
}

/* Gives false if some tensors overflowed on one rank, and so could not be judged. */
static bool expect_as_on_one_rank(Trial trial, f8_plan *divided) {
    /* A micro-batch would be scaled by the amaxes of the one before. Chunks record none of an ignored row. */
    trial.forgets_amaxes = trial.program.dp > 1 || strstr(trial.program.layout, "loss_chunks");
    const Trial *t = &trial;
    Outputs got = run_plan(t, divided, 0), runs[1 + NUDGES];
    for (int nudge = 0; nudge <= NUDGES; nudge++)
        runs[nudge] = run_plan(t, t->alone, nudge);
    bool judged_all = true;
    const char *name;
    for (int step = 0; step < PROGRAM_STEPS; step++)
        for (size_t n = 0; (name = f8_tensors_name(runs[0].steps[step], n)); n++) {
            f8_tensor want = tensor_in(runs[0].steps[step], name);
            double size = distance(&want, NULL, name), spread = 0;
            for (int nudge = 1; nudge <= NUDGES; nudge++)
                spread += distance(&want, runs[nudge].steps[step], name) / NUDGES;
            double error = distance(&want, got.steps[step], name), allowed = ALLOWED_SPREADS * spread + t->nudge * size;
            judged_all &= isfinite(allowed) != 0;
            cr_assert(error <= allowed || !isfinite(allowed),
                      "step %d: '%s', of length %.3g, is off by %.3g, past %.3g", step, name, size, error, allowed);
        }
    for (int nudge = 0; nudge <= NUDGES; nudge++)
        destroy_outputs(runs[nudge]);
    destroy_outputs(got);
    return judged_all;
}

static f8_plan *compile_divided(const Trial *t, const char *more) {
    return compile_with_layout(&t->program, text_of("%s " BACK_END, more));
}

static void expect_twin(const Trial *t, f8_plan *plan, Outputs want, const char *who) {
    cr_assert_not_null(plan, "it is refused only with %s", who);
    Outputs got = run_plan(t, plan, 0);
    for (int step = 0; step < PROGRAM_STEPS; step++)
        expect_twin_bits(want.steps[step], got.steps[step], step, who);
    destroy_outputs(got);
    f8_plan_destroy(plan);
}

/* A sum over two replicas has only one order, but its norm has several, and so has a sum over micro-batches. */
static void expect_twins(const Trial *t, f8_plan *divided) {
    Outputs want = run_plan(t, divided, 0);
    expect_twin(t, compile_divided(t, "no_fuse"), want, "no_fuse");
    Trial other = *t;
    other.calls_apart = true;
    if (t->trains)
        expect_twin(&other, compile_divided(t, ""), want, "backward in a call of its own");
    const char *layout = t->program.layout, *sharding = strstr(layout, " shard_optimizer");
    if (sharding && t->program.dp == 2 && t->micro_batches == 1 && !clips(t)) {
        other = *t;
        other.program.layout = text_of("%.*s", (int)(sharding - layout), layout);
        expect_twin(&other, compile_divided(&other, ""), want, "an optimizer that is not sharded");
    }
    destroy_outputs(want);
}

static const char *try_program(uint64_t seed) {
    Trial t = {seed, begin_program(seed, place.rank_count)};
    t.optimizes = strstr(t.program.options, "adamw");
    t.trains = strstr(t.program.options, "train");
    t.micro_batches = t.trains && seed % 3 == 0 ? MOST_MICRO_BATCHES : 1;
    t.nudge = t.program.is_all_f32 ? f32_nudge : narrow_nudge;
    f8_plan *sharded = compile_divided(&t, "");
    if (!sharded)
        return NULL;
    t.alone = compile_spec(t.program.spec, text_of("%s cpu", t.program.options));
    bool judged_all = t.program.has_fp4 || expect_as_on_one_rank(t, sharded); /* its codes lie too far apart */
    if (!on_gpu()) /* last, so that no rank reports a program as passed that another has failed */
        expect_twins(&t, sharded);
    f8_plan_destroy(t.alone);
    f8_plan_destroy(sharded);
    return t.program.has_fp4 ? ", against its twins alone" : judged_all ? "" : ", but for tensors after an overflow";
}

Test(random_chunks, programs_agree_with_an_undivided_loss) {
    place.rank_count = 1;
    try_seeds(on_gpu() ? 1 : 40, try_program);
}

/* FUSE8_RANKS chooses their number. Criterion tells its workers from a new run by BXFI_MAP. */
static void start_ranks(void) {
    const char *ranks = getenv("FUSE8_RANKS");
    Outcome outcome = shell(
        mpirun(text_of("-n %s env -u BXFI_MAP /proc/%d/exe --filter 'random_ranks/*'", ranks ? ranks : "2", getpid())));
    remove_scratch();
    dprintf(STDOUT_FILENO, "%s", outcome.out);
    if (outcome.status)
        dprintf(STDERR_FILENO, "%s", outcome.err);
    cr_assert_eq(outcome.status, 0);
}

Test(random_ranks, programs_agree_with_one_rank) {
    f8_gpu_info second = F8_GPU_INFO_INIT;
    if (on_real_gpu() && f8_gpu_describe(1, &second, NULL) != F8_OK)
        cr_skip_test("needs 2 GPUs");
    if (!getenv("OMPI_COMM_WORLD_RANK")) {
        start_ranks();
        return;
    }
    CHECK(f8_communicator_create(NULL, &communicator, error));
    CHECK(f8_communicator_describe(communicator, &place, error));
    try_seeds(on_gpu() ? 1 : 60, try_program);
    f8_communicator_destroy(communicator);
}
