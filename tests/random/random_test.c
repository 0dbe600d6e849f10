/* Random programs on one rank, on the back end that this is built for. */
#include "check/taps.h"
#include "compiler/variants.h"
#include "runtime/instance/instance.h"
#include "runtime/simd/simd.h"
#include "tests/random/campaign.h"

TestSuite(random, .fini = name_failed_program);

typedef struct Trial {
    uint64_t seed;
    Program program;
    const char *options; /* with the target */
    bool optimizes;
    Run subject;
    f8_tensors *inputs[PROGRAM_STEPS], *after[PROGRAM_STEPS];
    bool overflowed, needed_taps;
} Trial;

/* All plans of a program share its weights. */
static Run start(const Trial *t, f8_plan *plan, int threads, const char *cpu_kernels) {
    Run run = {.plan = plan, t->subject.params, .weights = t->subject.weights};
    f8_instance_options options = {sizeof options, cpu_kernels, threads};
    CHECK(f8_instance_create(plan, run.weights, &options, &run.instance, error));
    if (t->optimizes)
        lower_loss_scale(&run);
    return run;
}

static void finish(const Run *run) {
    f8_instance_destroy(run->instance);
    f8_plan_destroy(run->plan);
}

/* Their values are the same, so the caches stay good. */
static void cast_weights_again(const Run *run) {
    f8_weights_changed(run->weights);
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; f8_plan_tensor(run->plan, i, &info, NULL) == F8_OK; i++)
        if (info.role == F8_LAYER_STATE)
            CHECK(f8_instance_bind(run->instance, info.name, NULL, error));
}

static void take_step(const Trial *t, const Run *run) {
    f8_optimizer_options options = {sizeof options, .weight_decay = 0.1, .max_gradient_norm = (double)(t->seed % 2)};
    if (strstr(t->options, "zero_redundancy") && !t->optimizes)
        cast_weights_again(run); /* or their casts would rightly keep the scales of the first step */
    CHECK(t->optimizes ? f8_train_step(run->instance, 0, 0.05, &options, error) : f8_step(run->instance, 0, error));
    CHECK(f8_wait(run->instance, NULL, error));
}

static f8_tensors *snapshot_of(const Run *run) {
    Diag diag;
    diag_init(&diag);
    f8_tensors *snapshot;
    CHECK(f8_tensors_create(&snapshot, error));
    cr_assert_eq(take_snapshot((Instance *)run->instance, (Tensors *)snapshot, &diag), OK, "%s", diag.message);
    return snapshot;
}

static StepCheck judge(const Graph *g, const Run *run, const f8_tensors *before) {
    StepCheck checked;
    cr_assert_eq(
        check_step(g, (Instance *)run->instance, (const Tensors *)before, arithmetic_of(run->instance), &checked), OK,
        "%s", g->diag->message);
    return checked;
}

static void expect_subjects_bits(const Trial *t, const Run *run, int step, const char *who) {
    f8_tensors *after = snapshot_of(run);
    expect_twin_bits(t->after[step], after, step, who);
    f8_tensors_destroy(after);
}

static void expect_twin(const Trial *t, Run twin, const char *who) {
    for (int step = 0; step < PROGRAM_STEPS; step++) {
        bind_all(&twin, t->inputs[step]);
        take_step(t, &twin);
        expect_subjects_bits(t, &twin, step, who);
    }
    finish(&twin);
}

static void expect_twins(const Trial *t) {
    expect_twin(t, start(t, compile_spec(t->program.spec, text_of("%s no_fuse", t->options)), 1, NULL), "no_fuse");
    size_t size, set = t->seed % 4;
    const void *bytes = f8_plan_bytes(t->subject.plan, &size);
    f8_plan *loaded;
    CHECK(f8_plan_load_bytes(bytes, size, &loaded, error));
    if (!f8_cpu_kernels(set) || !sets_agree(kernel_set((int)set), kernel_set(0)))
        set = 0;
    expect_twin(t, start(t, loaded, 3, f8_cpu_kernels(set)),
                text_of("the saved plan on 3 threads of %s", f8_cpu_kernels(set)));
}

/* Gives whether the outputs alone, with no taps, were close enough to the reference's. */
static bool run_subject(Trial *t, const Graph *meaning) {
    bool agrees = on_gpu();
    for (int step = 0; step < PROGRAM_STEPS; step++) {
        bind_all(&t->subject, t->inputs[step]);
        f8_tensors *before = agrees ? snapshot_of(&t->subject) : NULL;
        take_step(t, &t->subject);
        t->after[step] = snapshot_of(&t->subject);
        agrees = agrees && !judge(meaning, &t->subject, before).disagrees;
        f8_tensors_destroy(before);
    }
    return agrees;
}

static void check_op_by_op(Trial *t, const Graph *tapped, PassContext cx, Extent varying_rows) {
    Plan *plan;
    cr_assert_eq(compile_tapped(tapped, cx, varying_rows, t->program.spec, &plan), OK, "the tapped plan: %s",
                 tapped->diag->message);
    Run run = start(t, (f8_plan *)plan, 1, NULL);
    for (int step = 0; step < PROGRAM_STEPS; step++) {
        bind_all(&run, t->inputs[step]);
        f8_tensors *before = snapshot_of(&run);
        take_step(t, &run);
        StepCheck checked = judge(tapped, &run, before);
        cr_assert_not(checked.disagrees, "step %d: %s", step, checked.value.text);
        t->overflowed |= checked.overflowed;

        expect_subjects_bits(t, &run, step, "the tapped plan");
        f8_tensors_destroy(before);
    }
    finish(&run);
}

static void check_gradients(const Trial *t, const Graph *source, PassContext cx) {
    Graph *forward = graph_clone(source);
    if (has_adapter(&cx)) {
        pass_cse(forward, &cx);
        pass_lora(forward, &cx);
    }
    pass_freeze(forward, &cx);
    Graph *differentiated = graph_clone(forward);
    pass_differentiate(differentiated, &cx);
    expect_gradients_match(forward, differentiated, &t->subject, NULL);
}

/* On a GPU each further plan costs seconds, so a tapped plan is made only where the outputs differ. */
static void try_graph(Graph *g, PassContext *cx, void *context) {
    Trial *t = context;
    Graph *meaning = graph_clone(g);
    define_step(meaning, cx, true);
    t->needed_taps = !run_subject(t, meaning);
    if (t->needed_taps) {
        add_taps(meaning);
        cx->options.no_fuse |= !on_gpu();
        check_op_by_op(t, meaning, *cx, find_varying_rows(g, cx));
    }
    if (!on_gpu())
        expect_twins(t);
    if (!on_gpu() && is_training(cx))
        check_gradients(t, g, *cx);
}

/* Such a GEMM rounds its sums before their readers scale them. A tapped plan stores each linear's result and so merges
 * none, and could not give the same bits. The conformance tests cover those GEMMs. */
static bool merges_bare_sums(const Plan *plan) {
    for (const PlanKernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++)
        if (kernel->implementation == BY_CUBLASLT && kernel->gemm.merged_count && dtype_is_fp8(kernel->gemm.a_type) &&
            kernel->gemm.a_scale == NONE)
            return true;
    return false;
}

static const char *try_program(uint64_t seed) {
    Trial t = {seed, begin_program(seed, NO_LAYOUT)};
    t.options = text_of("%s " BACK_END, t.program.options);
    t.optimizes = strstr(t.options, "adamw");

    f8_plan *plan = compile_spec(t.program.spec, t.options);
    bool is_unfused = merges_bare_sums((const Plan *)plan);
    if (is_unfused) {
        f8_plan_destroy(plan);
        t.options = text_of("%s no_fuse", t.options);
        plan = compile_spec(t.program.spec, t.options);
    }
    t.subject.params = random_params(plan, seed);
    CHECK(f8_weights_create(t.subject.params, &t.subject.weights, error));
    for (int step = 0; step < PROGRAM_STEPS; step++)
        t.inputs[step] = random_inputs(plan, t.program.dims[step], seed * PROGRAM_STEPS + (uint64_t)step);
    t.subject = start(&t, plan, 1, NULL);
    with_graph(t.program.spec, t.options, try_graph, &t);

    finish(&t.subject);
    f8_weights_destroy(t.subject.weights);
    f8_tensors_destroy(t.subject.params);
    for (int step = 0; step < PROGRAM_STEPS; step++) {
        f8_tensors_destroy(t.inputs[step]);
        f8_tensors_destroy(t.after[step]);
    }
    return text_of("%s%s%s", is_unfused ? ", without fusion" : "", t.needed_taps ? ", op by op" : "",
                   t.overflowed ? ", but for ops after an overflow" : "");
}

Test(random, programs_agree_with_the_reference) {
    try_seeds(on_gpu() ? 1 : 150, try_program);
}
