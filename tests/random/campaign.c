#include "tests/random/campaign.h"

#include <fnmatch.h>
#include <signal.h>
#include <unistd.h>

#include "base/training.h"

/* About one program in a hundred cuts its columns where the ranks cannot. */
enum { REFUSED_BY_CHANCE = 3, RUN_FOR_EACH_REFUSAL = 20 };

static const char *volatile under_test;

void name_failed_program(void) {
    if (under_test && write(STDERR_FILENO, under_test, strlen(under_test)) > 0)
        under_test = NULL;
}

static struct sigaction earlier_actions[NSIG];

static void name_the_program_and_crash(int number) {
    name_failed_program();
    sigaction(number, &earlier_actions[number], NULL);
    raise(number);
}

static void catch_crashes(void) {
    static const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGALRM};
    for (int i = 0; i < COUNT_OF(crashes); i++)
        sigaction(crashes[i], &(struct sigaction){.sa_handler = name_the_program_and_crash},
                  &earlier_actions[crashes[i]]);
}

void try_seeds(uint64_t usual_count, const char *(*try_seed)(uint64_t seed)) {
    uint64_t first = 1, count = usual_count;
    char *chosen = getenv("FUSE8_SEEDS");
    if (chosen) {
        first = strtoull(chosen, &chosen, 10);
        count = *chosen == ':' ? strtoull(chosen + 1, NULL, 10) : 1;
    }
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    catch_crashes();
    uint64_t ran = 0, refused = 0;
    for (uint64_t seed = first; ran + (chosen ? refused : 0) < count; seed++) {
        const char *remark = try_seed(seed);
        ran += remark != NULL;
        refused += remark == NULL;
        cr_assert(refused <= REFUSED_BY_CHANCE + ran / RUN_FOR_EACH_REFUSAL, "%llu programs were refused, and %llu ran",
                  (unsigned long long)refused, (unsigned long long)ran);
        under_test = NULL;
        if (chosen && (!rank || !strcmp(rank, "0")))
            dprintf(STDOUT_FILENO, "Seed %llu %s%s\n", (unsigned long long)seed, remark ? "passed" : "was refused",
                    remark ? remark : "");
    }
}

Program begin_program(uint64_t seed, int ranks) {
    static const char *const chips[] = {"90", "120", "90", "89", "90", "100", "80"};
    setenv("FUSE8_SIM_ARCH", chips[seed % COUNT_OF(chips)], true);
    Program program = random_program(seed, on_gpu(), ranks);
    const char *dims = "";
    for (int step = 0; step < PROGRAM_STEPS; step++)
        dims = text_of("%s (%d, %d)", dims, (int)program.dims[step][0], (int)program.dims[step][1]);
    const char *chip = on_gpu() && !on_real_gpu() ? text_of(" on sm_%s", getenv("FUSE8_SIM_ARCH")) : "";
    under_test = text_of("Seed %llu failed%s, with the options \"%s %s\" and the dims%s:\n%s\n",
                         (unsigned long long)seed, chip, program.options, program.layout, dims, program.spec);
    return program;
}

/* Those of docs/parallel.md, "What is split". */
static bool is_documented_refusal(const char *message) {
    static const char *const patterns[] = {
        "*error: *the width [0-9]* cannot be split over [0-9] ranks\n*",
        "*error: *: the [0-9]* heads of [qkvx] cannot be split over [0-9] ranks\n*",
        "*error: *: its heads cannot be split over [0-9] ranks, because other ops cut across them\n*",
        "*error: paged_attention: q, k and v must all come from column linears, or none\n*",
    };
    for (int i = 0; i < COUNT_OF(patterns); i++)
        if (!fnmatch(patterns[i], message, 0))
            return true;
    return false;
}

f8_plan *compile_with_layout(const Program *program, const char *more) {
    f8_compile_options options = options_of(text_of("%s %s %s", program->options, program->layout, more));
    f8_plan *plan = NULL;
    f8_error error;
    f8_status status = f8_compile_text(program->spec, "test.f8", &options, &plan, &error);
    cr_assert(status == F8_OK || (status == F8_ERROR_SPEC && is_documented_refusal(error.message)), "%s",
              error.message);
    return plan;
}

bool on_gpu(void) {
    return strcmp(BACK_END, "cpu") != 0;
}

/* From its first value, the loss scale of f16 would overflow in all the steps that a program takes. */
void lower_loss_scale(const Run *run) {
    f8_tensors *checkpoint;
    CHECK(f8_tensors_create(&checkpoint, error));
    CHECK(f8_instance_read_checkpoint(run->instance, checkpoint, error));
    unseal_checkpoint(checkpoint);
    ((float *)tensor_in(checkpoint, PROGRESS_NAME).data)[PROGRESS_LOSS_SCALE] = 4;
    CHECK(f8_instance_write_checkpoint(run->instance, checkpoint, error));
    f8_tensors_destroy(checkpoint);
}

void bind_all(Run *run, f8_tensors *inputs) {
    run->inputs = inputs;
    for (size_t i = 0; i < f8_tensors_count(inputs); i++)
        run_bind(run, f8_tensors_name(inputs, i));
}

void expect_twin_bits(const f8_tensors *subject, const f8_tensors *twin, int step, const char *who) {
    cr_assert_eq(f8_tensors_count(twin), f8_tensors_count(subject), "%s has other tensors", who);
    const char *name;
    for (size_t n = 0; (name = f8_tensors_name(twin, n)); n++) {
        f8_tensor theirs = tensor_in(twin, name), ours = tensor_in(subject, name);
        cr_assert_eq(f8_tensor_count(&theirs), f8_tensor_count(&ours), "%s", name);
        for (int64_t i = 0, count = f8_tensor_count(&ours); i < count; i++) {
            double a = dtype_load((DType)ours.dtype, ours.data, i), b = dtype_load((DType)theirs.dtype, theirs.data, i);
            if (memcmp(&a, &b, sizeof a) != 0 && !(isnan(a) && isnan(b)))
                cr_assert_fail("step %d: element %lld of '%s' is %.9g, but %s gives %.9g", step, (long long)i, name, a,
                               who, b);
        }
    }
}
