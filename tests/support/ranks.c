/* Commands on several ranks, and the files that they read and write. */
#include "tests/support/support.h"

const char parallel_mlp_spec[] = "const dtype = f32\n"
                                 "dim tokens <= 100\n"
                                 "layer mlp(x: dtype[tokens, 72]) -> y {\n"
                                 "  param gain: dtype[72] = 1\n"
                                 "  param up: dtype[288, 72]\n"
                                 "  param up_bias: dtype[288]\n"
                                 "  param down: dtype[72, 144]\n"
                                 "  param down_bias: dtype[72]\n"
                                 "  h = linear(rmsnorm(x, gain), up, up_bias, parallel = column)\n"
                                 "  y = x + linear(swiglu(h), down, down_bias, parallel = row)\n"
                                 "}\n";

/* Experts in one param and in params of their own, with a gain that they share, beside an MLP for tp. */
const char divided_experts_spec[] =
    "const dtype = f32\n"
    "dim tokens <= 40\n"
    "layer expert() -> down { param down: dtype[32, 16] = normal(0.3) }\n"
    "layer moe(x: dtype[tokens, 32]) -> y {\n"
    "  param router: dtype[4, 32] = normal(0.3)\n"
    "  param up: dtype[4, 32, 32] = normal(0.3)\n"
    "  param bias: dtype[4, 32] = normal(0.3)\n"
    "  param gain: dtype[16] = normal(1)\n"
    "  param wide: dtype[32, 32] = normal(0.2)\n"
    "  param narrow: dtype[32, 32] = normal(0.2)\n"
    "  downs = []\n"
    "  for i in 0..4 { downs = downs + [expert(name = \"{i}\")] }\n"
    "  h = x + linear(linear(x, wide, parallel = column), narrow, parallel = row, recipe = none)\n"
    "  weights, chosen = route(linear(h, router, recipe = none), k = 2)\n"
    "  rows, counts = dispatch(h, chosen, groups = 4)\n"
    "  gated = rmsnorm(swiglu(grouped_linear(rows, transpose(up), counts, bias)), gain)\n"
    "  y = h + combine(grouped_linear(gated, stack(downs), counts), chosen, weights)\n"
    "}\n";

/* Tests run side by side, so each job has its own folder and binds to no core. Open MPI never frees much of what it
 * allocates as it starts, and telling that from fuse8's leaks takes whole stacks. */
const char *mpirun(const char *job) {
    return text_of("TMPDIR=$PWD FUSE8_SIM_DEVICES=4 OMPI_MCA_odls_base_sigkill_timeout=0 "
                   "LSAN_OPTIONS=suppressions=" SOURCE_DIR "/tests/support/open_mpi.leaks:print_suppressions=0:"
                   "fast_unwind_on_malloc=0 "
                   "mpirun --allow-run-as-root --oversubscribe --bind-to none --timeout 200 --stdin none "
                   "--mca pml ob1 --mca btl self,vader %s",
                   job);
}

Outcome succeed_on(int ranks, const char *command) {
    return succeed(ranks ? mpirun(text_of("-n %d %s", ranks, command)) : command);
}

f8_tensors *load_scratch(const char *name) {
    f8_tensors **tensors = kept(sizeof(f8_tensors *));
    CHECK(f8_tensors_create(tensors, error));
    CHECK(f8_tensors_load(*tensors, scratch_path(name), error));
    return *tensors;
}

f8_tensors *save_for_replicas(const f8_tensors *inputs, int replicas, const char *file) {
    f8_tensors **stacks = kept(sizeof(f8_tensors *));
    CHECK(f8_tensors_create(stacks, error));
    const char *name;
    for (size_t i = 0; (name = f8_tensors_name(inputs, i)); i++) {
        f8_tensor batch = tensor_in(inputs, name), stack = {NULL, batch.dtype, batch.rank + 1, {replicas}};
        memcpy(stack.shape + 1, batch.shape, (size_t)batch.rank * sizeof *batch.shape);
        CHECK(f8_tensors_allocate(*stacks, name, &stack, error));
        int64_t count = f8_tensor_count(&batch);
        const double *values = values_of(&batch);
        for (int64_t at = 0; at < replicas * count; at++)
            dtype_store((DType)stack.dtype, stack.data, at, values[(at + 7 * (at / count)) % count]);
    }
    CHECK(f8_tensors_save(*stacks, scratch_path(file), error));
    return *stacks;
}

void unseal_checkpoint(const f8_tensors *checkpoint) {
    *(int32_t *)tensor_in(checkpoint, "checkpoint.format").data = 1;
}

/* A checkpoint's checksums and settings differ between runs that agree. */
void expect_close_files(const char *got_file, const char *want_file, double tolerance, const char *what) {
    const f8_tensors *gots = load_scratch(got_file), *wants = load_scratch(want_file);
    cr_assert(f8_tensors_count(wants) > 0 && f8_tensors_count(gots) == f8_tensors_count(wants), "%s", what);
    const char *name;
    for (size_t i = 0; (name = f8_tensors_name(wants, i)); i++) {
        if (strstr(name, ".checksum") || !strcmp(name, "train.settings"))
            continue;
        f8_tensor got = tensor_in(gots, name), want = tensor_in(wants, name);
        cr_assert(got.rank == want.rank && !memcmp(got.shape, want.shape, sizeof got.shape), "'%s' with %s", name,
                  what);
        double distance = relative_distance(values_of(&got), values_of(&want), f8_tensor_count(&want));
        cr_expect(distance <= tolerance, "'%s' is off by %.2g with %s", name, distance, what);
    }
}
