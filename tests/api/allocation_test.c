/* A step allocates nothing, also inside libc and OpenMP. */
#include "tests/faults/heap.h"
#include "tests/support/support.h"

static void count_team(int threads) {
#pragma omp parallel num_threads(threads)
    heap_watch_thread();
}

Test(allocation, the_counter_sees_into_other_libraries) {
    count_team(1);
    long before = heap_allocations();
    free(strdup(scratch_path("")));
    remove_scratch();
    cr_assert_gt(heap_allocations(), before);
}

/* From the first step on: through the switch to the steady schedule, changed weights and a change of size. */
Test(allocation, a_step_allocates_nothing) {
    static const struct {
        const char *spec, *options;
        bool shrinks; /* which needs a model that reads only one tensor */
    } cases[] = {{language_model_spec, "train delayed", true},
                 {block_spec, "rowwise", true},
                 {packed_spec, "train rowwise"},
                 {mlp_spec, "train none no_fuse"}};
    for (int threads = 1; threads <= 3; threads += 2)
        for (int i = 0; i < COUNT_OF(cases); i++) {
            count_team(threads);
            Run *run = run_open((Run){cases[i].spec, cases[i].options, .threads = threads});
            f8_tensor fewer = tensor_in(run->inputs, f8_tensors_name(run->inputs, 0));
            fewer.shape[0] -= cases[i].shrinks;

            long before = heap_allocations();
            int failures = f8_step(run->instance, 0, NULL) + f8_step(run->instance, F8_ACCUMULATE, NULL);
            f8_weights_changed(run->weights);
            failures += f8_instance_bind(run->instance, f8_tensors_name(run->inputs, 0), &fewer, NULL);
            failures += f8_step(run->instance, 0, NULL) + f8_forward(run->instance, NULL, NULL) +
                        f8_wait(run->instance, NULL, NULL);
            long made = heap_allocations() - before;
            cr_expect(!failures && !made, "case %d on %d threads: %ld allocations", i, threads, made);
            run_close(run);
        }
}
