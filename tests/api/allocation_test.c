/* Counts every allocation of a marked thread team, those inside libc and OpenMP included. */
#include <omp.h>
#include <stdatomic.h>

#include "tests/support/support.h"

static atomic_long allocations;
static _Thread_local bool counted; /* Criterion has threads of its own */

#ifdef __SANITIZE_ADDRESS__
// NOLINTNEXTLINE(bugprone-reserved-identifier): AddressSanitizer's own name
int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void *, size_t), void (*)(const volatile void *));

static void on_allocation(const volatile void *block, size_t size) {
    (void)block, (void)size;
    allocations += counted;
}

static void on_free(const volatile void *block) {
    (void)block;
}

__attribute__((constructor)) static void install_hooks(void) {
    __sanitizer_install_malloc_and_free_hooks(on_allocation, on_free);
}
#else
#define INTERPOSE(name, real, parameters, arguments)               \
    void *real parameters;                                         \
    __attribute__((visibility("default"))) void *name parameters { \
        allocations += counted;                                    \
        return real arguments;                                     \
    }
// NOLINTBEGIN: glibc's own names for the functions that are replaced here
INTERPOSE(malloc, __libc_malloc, (size_t size), (size))
INTERPOSE(calloc, __libc_calloc, (size_t count, size_t size), (count, size))
INTERPOSE(realloc, __libc_realloc, (void *old, size_t size), (old, size))
INTERPOSE(memalign, __libc_memalign, (size_t alignment, size_t size), (alignment, size))
INTERPOSE(aligned_alloc, __libc_memalign, (size_t alignment, size_t size), (alignment, size))
// NOLINTEND
#endif

static void count_team(int threads) {
#pragma omp parallel num_threads(threads)
    counted = true;
}

Test(allocation, the_counter_sees_into_other_libraries) {
    count_team(1);
    long before = allocations;
    free(strdup(scratch_path("")));
    remove_scratch();
    cr_assert_gt(allocations, before);
}

/* From the first step on: through the switch to the steady schedule, changed weights and a change of size. */
Test(allocation, a_step_allocates_nothing) {
    const char *cases[][2] = {{language_model_spec, "train delayed"},
                              {block_spec, "rowwise"},
                              {packed_spec, "train rowwise"},
                              {mlp_spec, "train none no_fuse"}};
    for (int threads = 1; threads <= 3; threads += 2)
        for (int i = 0; i < COUNT_OF(cases); i++) {
            count_team(threads);
            Run *run = run_open((Run){cases[i][0], cases[i][1], .threads = threads});
            f8_tensor fewer = tensor_in(run->inputs, f8_tensors_name(run->inputs, 0));
            fewer.shape[0] -= i < 2;

            long before = allocations;
            int failures = f8_step(run->instance, 0, NULL) + f8_step(run->instance, F8_ACCUMULATE, NULL);
            f8_weights_changed(run->weights);
            failures += f8_instance_bind(run->instance, f8_tensors_name(run->inputs, 0), &fewer, NULL);
            failures += f8_step(run->instance, 0, NULL) + f8_forward(run->instance, NULL, NULL) +
                        f8_wait(run->instance, NULL, NULL);
            long made = allocations - before;
            cr_expect(!failures && !made, "case %d on %d threads: %ld allocations", i, threads, made);
            run_close(run);
        }
}
