/* What the tests share. Criterion runs each test in a process of its own, so what a helper allocates is simply kept. */
#ifndef FUSE8_TESTS_SUPPORT_H
#define FUSE8_TESTS_SUPPORT_H

#include <criterion/criterion.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/fuse8.h"
#include "base/json.h"
#include "check/arithmetic.h"
#include "ir/graph.h"
#include "passes/passes.h"

/* Fails the test unless the text is an object in standard JSON. */
Json *parsed_json(const char *text);

/* Fails the test, with the library's message, unless the call succeeds. `error` names the f8_error to pass. */
#define CHECK(call)                                                    \
    do {                                                               \
        f8_error error_, *error = &error_;                             \
        f8_status status_ = (call);                                    \
        cr_assert_eq(status_, F8_OK, "%s: %s", #call, error->message); \
    } while (0)

#define CHECK_FAILS(call, status, words)                                                        \
    do {                                                                                        \
        f8_error error_, *error = &error_;                                                      \
        f8_status status_ = (call);                                                             \
        cr_assert_eq(status_, status, "%s gave status %d: %s", #call, status_, error->message); \
        EXPECT_HAS(error->message, words);                                                      \
    } while (0)

#define EXPECT_HAS(text, words) expect_words(text, words, true, __FILE__, __LINE__)
#define EXPECT_LACKS(text, words) expect_words(text, words, false, __FILE__, __LINE__)
void expect_words(const char *text, const char *words, bool present, const char *file, int line);

/* ---- files.c */

void *kept(size_t bytes); /* zeroed */
char *text_of(const char *format, ...) PRINTF_LIKE(1);
const char *scratch_path(const char *name); /* in a folder that is removed when the test ends */
void remove_scratch(void);
const char *write_bytes(const char *name, const void *bytes, size_t size);
const char *write_text(const char *name, const char *text);
char *read_file(const char *path, size_t *size);

typedef struct Outcome {
    int status;
    const char *out, *err;
} Outcome;

Outcome shell(const char *command); /* in the scratch folder, with the build's programs on the path */
Outcome succeed(const char *command);

/* ---- graphs.c */

/* Options are words separated by spaces: "train", a target (by default "cpu"), a recipe, a format, the name of any
 * flag, "zero_redundancy", "floor", "most_recent", "margin:N", "history:N", "tp:N", "dp:N", "ep:N", "chunks:N",
 * "sequence", "adamw", "freeze:GLOB", "recompute:GLOB", "precision:PATH", "wgrad_recipe:RECIPE", "lora_rank:N" and
 * their kin, or NAME=VALUE for a define. */
f8_compile_options options_of(const char *words);
f8_plan *compile_spec(const char *spec, const char *options);
f8_plan_info figures_of(const char *spec, const char *options); /* the plan is gone, and so are the texts */

/* Runs `test` with a graph from the front end, and the context to run passes with. */
typedef void GraphTest(Graph *g, PassContext *cx, void *context);
void with_graph(const char *spec, const char *options, GraphTest *test, void *context);

const char *dump_after(const char *pass, const char *spec, const char *options); /* the last time that it runs */
const char *explain_spec(const char *spec, const char *options);
int count_words(const char *text, const char *words);

/* One line for each kernel of a step, or of "prepare_kernels" or "cold_kernels": its ops, and a GEMM's role. */
const char *kernels_of(const char *spec, const char *options, const char *list);

/* ---- devices.c */

bool on_real_gpu(void);
bool cuts_fp8_sums(void); /* a real GPU may, and the simulated one does if it is told to sum as Hopper */
Arithmetic arithmetic_of(const f8_instance *instance);
const SimdKernels *vector_kernels(int index);            /* each that this machine can run, once; NULL past the last */
bool sets_agree(const KernelSet *a, const KernelSet *b); /* whether they are to give the same bits */

/* ---- runs.c */

typedef struct Run {
    const char *spec, *options;
    const char *dims; /* run-time values, as "tokens=7 seqs=2"; by default the bounds */
    int threads;
    const char *cpu_kernels; /* by default a set that sums in FP32, as the reference's tolerances assume */

    f8_plan *plan;
    f8_tensors *params, *inputs;
    f8_weights *weights;
    f8_instance *instance;
} Run;

/* Compiles, makes random params and inputs, and binds the inputs. */
Run *run_open(Run settings);
void run_close(Run *run);
void run_step(Run *run);
void run_bind(Run *run, const char *name);

double *values_of(const f8_tensor *tensor);
f8_tensor tensor_in(const f8_tensors *tensors, const char *name);
f8_tensor tensor_of(const Run *run, const char *name); /* a param, or any tensor of the instance */
double *values_named(const Run *run, const char *name);
void set_values(Run *run, const char *name, const double *values);
void scale_values(Run *run, const char *name, double factor);
f8_tensors *outputs_of(const Run *run); /* copies of the results, the gradients and the state */

double relative_distance(const double *got, const double *want, int64_t count);
void expect_same_bits(const f8_tensors *a, const f8_tensors *b, const char *what);

/* What the reference evaluator gives for the run's next step, as f64 tensors, under the given compile options. */
f8_tensors *reference_step(const Run *run, const char *options);

/* Takes a step, and holds every output against the reference. Where the device cuts its FP8 sums, the error that is
 * derived for the step's GEMMs is added to the tolerance. */
void expect_step_agrees(Run *run, double tolerance);

/* ---- engines.c. Tokens are written as characters, from '0' on. */

typedef struct Answer {
    uint64_t request;
    char tokens[80];
    double logprobs[80];
    int32_t position, reused_tokens; /* these and the rest are of the last output */
    f8_finish finish;
    const char *message;
} Answer;

Run *open_served(const char *options); /* a small Llama of 37 tokens, with pages of 4 */
f8_engine *open_engine(const Run *run);
f8_engine_info engine_info(const f8_engine *engine);
Answer *submit(f8_engine *engine, const char *prompt, f8_sampling sampling, f8_request request);
void step_engine(f8_engine *engine, Answer *const *answers, int count);
void finish_all(f8_engine *engine, Answer *const *answers, int count);
Answer *answer_alone(const Run *run, const char *prompt, f8_sampling sampling, f8_request request);

/* ---- differences.c */

/* Along a random direction of one input or param, or with NULL of all. Gives the slope. */
double expect_gradients_match(const Graph *forward, const Graph *differentiated, const Run *run, const char *moved);

/* ---- scenarios.c. None of these asserts, so they can run in any thread or process, and while allocations fail. */

#define THEN(call) (status = status == F8_OK ? (call) : status)

void digest_bytes(uint64_t *digest, const void *bytes, size_t size);
void digest_tensors(uint64_t *digest, const f8_tensors *tensors);

/* A new instance takes a step on the run's inputs; with an optimizer, two and a checkpoint. `shared` may be NULL. */
f8_status use_instance(const Run *run, f8_weights *shared, const f8_instance_options *options, uint64_t *digest,
                       f8_error *error);

/* ---- ranks.c */

extern const char parallel_mlp_spec[], divided_experts_spec[];

const char *mpirun(const char *job); /* the shell command for a job such as "-n 2 fuse8 ..." */
/* For a command whose sums must be as exact as FP32, as where ranks divide k and so the spans that integers round. */
#define FP32_SUMS " --cpu-kernels portable"

Outcome succeed_on(int ranks, const char *command); /* 0 runs it without mpirun */
f8_tensors *load_scratch(const char *name);

/* Writes and gives a batch for each replica, which has the same numbers in another order. */
f8_tensors *save_for_replicas(const f8_tensors *inputs, int replicas, const char *file);
void expect_close_files(const char *got_file, const char *want_file, double tolerance, const char *what);

/* Makes it one of format 1, which has no checksums, so that a test can edit it. */
void unseal_checkpoint(const f8_tensors *checkpoint);

/* ---- training.c */

/* Writes an example file, as if from "chats.jsonl". Each line of the text is an example and each byte a token, of which
 * those that are no capital letters are learned. */
const char *write_examples(const char *name, const char *text);

/* Runs a `fuse8 train` command, which must lack -o, into "unbroken". Then runs it into "broken", where all its ranks
 * are killed at `kills` random times and it resumes. Each file and folder that it leaves must have the same bytes, but
 * for the log's speeds. Give it --save-every, so that kills also fall within saves. */
void expect_resumes_after_kills(int ranks, const char *command, int kills);

/* ---- specs.c */

/* Its const `tag` names a layer. This name means something in HTML, DOT, JSON, C and printf, and is not UTF-8. */
extern const char named_spec[];
#define HOSTILE_NAME "</script><img>\"'&lt;\\N*/\n#error \xFF\xC3\xA9%s"

extern const char linear_spec[], norm_linear_spec[], mlp_spec[], block_spec[], language_model_spec[], small_ops_spec[],
    broadcast_spec[], axes_spec[], products_spec[], conditions_spec[], packed_spec[], grouped_spec[], experts_spec[],
    stacked_spec[], rotations_spec[], grouped_routing_spec[], siblings_spec[], head_norms_spec[], paged_logits_spec[];

#endif
