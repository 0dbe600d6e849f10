/* Chooses cuBLASLt's algorithm for a GEMM, once for each problem that an instance meets.
 *
 * The heuristic's first algorithm that can be launched defines the result. Another takes its place only if it is faster
 * and gives the same bits in a trial. So the noise of a timing never shows in a result: runs repeat, and ranks that
 * each compute the same value agree on it. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/cuda/gemm.h"
#include "runtime/cuda/trial.h"

enum { MOST_CANDIDATES = 8, TIMED_RUNS = 3 };

/* Another order of an FP32 sum changes about one BF16 result in 20,000, so fewer results than this could hide it. */
enum { FEWEST_TIMED_RESULTS = 1 << 18 };

static const float LEAST_GAIN = 0.02F; /* less is noise */

/* What is asked of an algorithm, the most first. */
static const struct Demand {
    bool splits_in_f32;           /* a sum that is split keeps its parts in FP32, and not in the result's type */
    bool keeps_fast_accumulation; /* where the plan allows it */
} demands[] = {{true, true}, {false, true}, {false, false}};

typedef struct Candidates {
    Algorithm items[MOST_CANDIDATES];
    int count;
} Candidates;

typedef struct Attempt {
    const Gemm *gemm;
    const Algorithm *algorithm;
} Attempt;

static Status issue_attempt(const void *context, Stream stream, Diag *diag) {
    const Attempt *attempt = context;
    return gemm_issue(attempt->gemm, attempt->algorithm, stream, diag);
}

static Status describe_demand(const Gemm *gemm, struct Demand demand, bool fast, BlasGemm *blas, Diag *diag) {
    TRY(gemm_describe_choice(gemm, fast, blas, diag));
    if (demand.splits_in_f32)
        BLAS_PREFER(BLAS_REDUCTIONS, uint32_t, BLAS_REDUCE_IN_F32);
    return OK;
}

/* Lists up to `room` algorithms that can be launched. `refusal` gets the last reason why one cannot. */
static Status list_candidates(const Gemm *gemm, struct Demand demand, bool may_try, int room, Candidates *list,
                              Diag *refusal, Diag *diag) {
    bool fast = demand.keeps_fast_accumulation && gemm->kernel->gemm.fast_accumulation;
    BlasChoice choices[MOST_CANDIDATES];
    BlasGemm blas;
    diag_init(refusal);
    Status status = describe_demand(gemm, demand, fast, &blas, diag);
    int count = status == OK ? blas_find_algorithms(&blas, choices, MOST_CANDIDATES, refusal) : 0;
    blas_forget(&blas);
    for (int i = 0; i < count && list->count < room; i++) {
        Algorithm *candidate = &list->items[list->count];
        *candidate = (Algorithm){choices[i], fast};
        diag_init(refusal);
        list->count +=
            !may_try || cuda_try_capture(gemm->cuda, issue_attempt, &(Attempt){gemm, candidate}, refusal) == OK;
    }
    return status;
}

/* ---- Timing */

typedef struct Autotuner {
    Trial trial;
    Gemm gemm; /* on the trial's buffers */
    Event start, end;
} Autotuner;

static Status arrange(Autotuner *tuner, Diag *diag) {
    Cuda *cuda = tuner->gemm.cuda;
    Trial *trial = &tuner->trial;
    const PlanGemm *gemm = &tuner->gemm.kernel->gemm;
    tuner->gemm.call = &trial->call;
    tuner->gemm.first_row = 0;
    trial->call.accumulate = gemm->is_gradient || gemm->always_adds;
    CUDA(cuEventCreate, &tuner->start, 0);
    CUDA(cuEventCreate, &tuner->end, 0);
    TRY(trial_fill_widely(trial, gemm->a, cuda->device.plan->buffers.items[gemm->a].bytes, diag));
    TRY(trial_fill_widely(trial, tuner->gemm.b, gemm_weight_bytes(&tuner->gemm), diag));
    TRY(trial_fill_scales(trial, gemm->a_scale, diag));
    TRY(trial_fill_scales(trial, tuner->gemm.b_scale, diag));
    TRY(trial_fill_scales(trial, gemm->alpha, diag));
    TRY(trial_fill(trial, gemm->bias, -1, 1, diag));
    return trial_expect(trial, gemm->result, "the result", gemm_result_elements(&tuner->gemm), 0, diag);
}

static Status time_runs(Autotuner *tuner, const Algorithm *algorithm, float *ms, Diag *diag) {
    Cuda *cuda = tuner->gemm.cuda;
    TRY(gemm_issue(&tuner->gemm, algorithm, cuda->stream, diag)); /* keeps the GPU busy while the others are issued */
    CUDA(cuEventRecord, tuner->start, cuda->stream);
    for (int run = 0; run < TIMED_RUNS; run++)
        TRY(gemm_issue(&tuner->gemm, algorithm, cuda->stream, diag));
    CUDA(cuEventRecord, tuner->end, cuda->stream);
    TRY(cuda_synchronize(cuda, diag));
    CUDA(cuEventElapsedTime, ms, tuner->start, tuner->end);
    return OK;
}

static Status time_candidates(Autotuner *tuner, const Candidates *list, int *winner, Diag *diag) {
    TRY(arrange(tuner, diag));
    float best = INFINITY;
    for (int i = 0; i < list->count; i++) {
        bool has_same_bits = true;
        float ms = INFINITY;
        TRY(trial_reset_results(&tuner->trial, diag));
        TRY(gemm_issue(&tuner->gemm, &list->items[i], tuner->gemm.cuda->stream, diag));
        TRY(i ? trial_has_same_bits(&tuner->trial, &has_same_bits, diag) : trial_keep_results(&tuner->trial, diag));
        if (has_same_bits)
            TRY(time_runs(tuner, &list->items[i], &ms, diag));
        if (ms < best * (1 - LEAST_GAIN)) {
            best = ms;
            *winner = i;
        }
    }
    return OK;
}

/* With no memory for a trial, the first stays. */
static Status find_fastest(const Gemm *gemm, const Issue *issue, const Candidates *list, int *winner, Diag *diag) {
    Diag attempt;
    diag_init(&attempt);
    Autotuner tuner = {.gemm = *gemm};
    Status status = trial_begin(&tuner.trial, gemm->cuda, issue, &attempt);
    if (status == OK)
        status = time_candidates(&tuner, list, winner, &attempt);
    trial_end(&tuner.trial);
    if (tuner.start)
        gemm->cuda->driver.cuEventDestroy_v2(tuner.start);
    if (tuner.end)
        gemm->cuda->driver.cuEventDestroy_v2(tuner.end);
    return status == OK || status == ERR_MEMORY ? OK : FAIL(diag, status, "%s", attempt.message);
}

/* ---- Choosing */

static Status choose(const Gemm *gemm, const Issue *issue, bool may_try, bool may_time, Algorithm *algorithm,
                     Diag *diag) {
    const PlanGemm *wanted = &gemm->kernel->gemm;
    Cuda *cuda = gemm->cuda;
    int room = may_time && gemm->m * gemm->n >= FEWEST_TIMED_RESULTS ? MOST_CANDIDATES : 1, winner = 0;
    Candidates list = {0};
    Diag refusal;
    for (int i = 0; i < COUNT_OF(demands) && !list.count; i++)
        TRY(list_candidates(gemm, demands[i], may_try, room, &list, &refusal, diag));
    size_t version = cuda->blas.cublasLtGetVersion();
    if (!list.count)
        return FAIL(diag, ERR_UNSUPPORTED,
                    "cuBLASLt %zu.%zu has no algorithm on %s for the %s of %s, %s x %s with m = %" PRId64
                    ", n = %" PRId64 ", k = %" PRId64 ": %s; update cuBLASLt, or use another recipe",
                    version / 10000, version / 100 % 100, cuda->gpu.name, gemm_role_names[wanted->role],
                    plan_text(cuda->device.plan, wanted->linear), dtype_names[wanted->a_type],
                    dtype_names[wanted->b_type], gemm->m, gemm->n, gemm->k, refusal.message);
    if (list.count > 1)
        TRY(find_fastest(gemm, issue, &list, &winner, diag));
    *algorithm = list.items[winner];
    return OK;
}

static bool is_for(const Algorithm *algorithm, const ProblemKey *key) {
    return algorithm && !memcmp(&algorithm->key, key, sizeof *key);
}

static Algorithm *find_known(const Gemm *gemm) {
    ProblemKey key = gemm_key(gemm);
    Algorithm *known = gemm->cuda->known_algorithms;
    while (known && !is_for(known, &key))
        known = known->next;
    return known;
}

static Status learn(const Gemm *gemm, const Issue *issue, bool may_try, bool may_time, Diag *diag) {
    Algorithm chosen;
    TRY(choose(gemm, issue, may_try, may_time, &chosen, diag));
    Algorithm *known = malloc(sizeof *known);
    if (!known)
        return FAIL_MEMORY(diag);
    *known = (Algorithm){chosen.choice, chosen.fast_accumulation, gemm_key(gemm), gemm->cuda->known_algorithms};
    gemm->cuda->known_algorithms = known;
    return OK;
}

/* The heuristic fails within a capture, where the caller may yet bind other buffers. So each problem also gets an
 * algorithm that serves any buffers, if there is one. */
static Status choose_for_part(Cuda *cuda, const Issue *issue, int kernel, int part, bool may_try, Diag *diag) {
    Gemm gemm = gemm_of(cuda, issue, kernel, part), anywhere = gemm;
    anywhere.most_alignment = DEVICE_ALIGNMENT;
    ProblemKey key = gemm_key(&gemm);
    if (!gemm.m || is_for(cuda->algorithms[kernel][part], &key))
        return OK;
    Algorithm *known = find_known(&gemm);
    if (!known && !may_try)
        known = find_known(&anywhere);
    if (!known) {
        TRY(learn(&gemm, issue, may_try, may_try, diag));
        known = find_known(&gemm);
        Diag attempt;
        diag_init(&attempt);
        if (!find_known(&anywhere) && learn(&anywhere, issue, may_try, false, &attempt) == ERR_MEMORY)
            return FAIL_MEMORY(diag);
    }
    cuda->algorithms[kernel][part] = known;
    return OK;
}

Status cuda_choose_algorithm(Cuda *cuda, const Issue *issue, int kernel, bool may_try, Diag *diag) {
    for (int part = 0; part < gemm_count_parts(cuda, issue, kernel); part++)
        TRY(choose_for_part(cuda, issue, kernel, part, may_try, diag));
    return OK;
}

void cuda_forget_algorithms(Cuda *cuda) {
    for (Algorithm *known = cuda->known_algorithms, *next; known; known = next) {
        next = known->next;
        free(known);
    }
}
