/* Attention with a mask, a bias, or keys of another length than its queries. */
#include <float.h>

#include "runtime/simd/simd.h"
#include "tests/conformance/conformance.h"

#define F32 2e-5
#define BF16 0x1p-7 /* tensor cores round the weights and their slopes */
#define F16 0x1p-10

/* What a mask or a bias hides. */
typedef enum Pattern { NOTHING, SCATTERED, TRIANGLE, PADDING, SEGMENTS } Pattern;

typedef struct Masking {
    const char *dtype, *keys; /* the second is the dim of their length */
    const char *mask, *bias;  /* types, or NULL */
    Pattern by_mask, by_bias;
    const char *options, *dims;
    double tolerance;
} Masking;

static const char *spec_of(const Masking *m) {
    return text_of("dim batch <= 3\ndim seq <= 200\n%s"
                   "layer f(q: %s[batch, seq, 64], k: %s[batch, %s, 32], v: %s[batch, %s, 32]%s%s) -> y {\n"
                   "  y = attention(q, k, v, heads = 4%s%s%s)\n}\n",
                   strcmp(m->keys, "keys") ? "" : "dim keys <= 200\n", m->dtype, m->dtype, m->keys, m->dtype, m->keys,
                   m->mask ? text_of(", mask: %s", m->mask) : "", m->bias ? text_of(", bias: %s", m->bias) : "",
                   m->mask ? ", mask = mask" : "", m->bias ? ", bias = bias" : "", m->options);
}

/* `plane` counts the matrices of queries by keys. Between them these hide whole blocks, parts and whole rows. */
static bool hides(Pattern pattern, int64_t plane, int64_t query, int64_t key, int64_t keys) {
    switch (pattern) {
    case NOTHING: break;
    case SCATTERED: return (query * 7 + key * 13 + plane) % 5 < 2 || query == 3;
    case TRIANGLE: return key > query;
    case PADDING: return plane % 2 ? key < keys * 3 / 5 : key >= keys * 2 / 5;
    case SEGMENTS: return (query + plane) / 70 % 2 != key / 64 % 2;
    }
    return false;
}

/* A mask's other elements become non-zero, and a bias's stay. */
static void hide(Run *run, const char *name, Pattern pattern) {
    f8_tensor tensor = tensor_of(run, name);
    int64_t keys = tensor.shape[tensor.rank - 1], queries = tensor.rank > 1 ? tensor.shape[tensor.rank - 2] : 1;
    double *values = values_of(&tensor), lowest = -dtype_largest((DType)tensor.dtype);
    for (int64_t i = 0; i < f8_tensor_count(&tensor); i++) {
        int64_t plane = i / keys / queries;
        bool is_hidden = hides(pattern, plane, i / keys % queries, i % keys, keys);
        if (!strcmp(name, "bias"))
            values[i] = !is_hidden ? values[i] : plane % 2 ? -INFINITY : lowest;
        else if (tensor.dtype == F8_I32)
            values[i] = is_hidden ? 0 : plane % 2 ? INT32_MIN : 1;
        else
            values[i] = is_hidden ? -0.0 : 0.25;
    }
    set_values(run, name, values);
}

static Run *open_masked(const Masking *m, Run settings) {
    settings.spec = spec_of(m);
    settings.options = text_of("train %s " BACK_END, settings.options ? settings.options : "");
    settings.dims = settings.dims ? settings.dims : m->dims;
    Run *run = run_open(settings);
    if (m->mask)
        hide(run, "mask", m->by_mask);
    if (m->bias)
        hide(run, "bias", m->by_bias);
    return run;
}

static void replace_lowest_biases(Run *run, double value) {
    f8_tensor bias = tensor_of(run, "bias");
    double *values = values_of(&bias);
    for (int64_t i = 0; i < f8_tensor_count(&bias); i++)
        values[i] = values[i] <= -dtype_largest((DType)bias.dtype) ? value : values[i];
    set_values(run, "bias", values);
}

#define ALL ", causal = false"

/* On a GPU, f32 and dropout take the plain kernels, and the rest tensor cores. */
static const Masking maskings[] = {
    {"bf16", "seq", "i32[batch, 1, seq, seq]", NULL, TRIANGLE, NOTHING, ALL, "batch=2 seq=135", BF16},
    {"f32", "seq", "f16[batch, 1, 1, seq]", "f32[4, seq, seq]", PADDING, NOTHING, ", softcap = 2", "batch=2 seq=37",
     F32},
    {"f16", "seq", "i32[batch, 1, 1, seq]", "f16[1, 4, seq, seq]", PADDING, SCATTERED, ", window = 40, softcap = 3",
     "batch=2 seq=110", F16},
    {"f32", "keys", "bf16[seq, keys]", "bf16[batch, 4, 1, keys]", SCATTERED, PADDING, ALL ", dropout = 0.3",
     "batch=2 seq=9 keys=67", BF16},
    {"bf16", "keys", NULL, "f32[batch, 4, seq, keys]", NOTHING, SEGMENTS, ALL, "batch=1 seq=75 keys=197", BF16},
    {"bf16", "keys", NULL, NULL, NOTHING, NOTHING, ALL, "batch=3 seq=130 keys=5", BF16},
    {"f32", "keys", NULL, NULL, NOTHING, NOTHING, ALL, "batch=2 seq=3 keys=70", F32},
    {"f16", "keys", "f32[4, 1, keys]", "f16[keys]", PADDING, NOTHING, ALL, "batch=2 seq=1 keys=170", F16},
};

/* On a CPU, at each width of vectors. */
static void expect_agreement(const Masking *m, const char *dims) {
    for (int set = 0; vector_kernels(set) && (!set || !strcmp(BACK_END, "cpu")); set++) {
        Run *run = open_masked(m, (Run){.dims = dims, .cpu_kernels = vector_kernels(set)->name});
        expect_step_agrees(run, m->tolerance);
        run_close(run);
    }
}

Test(masks, agree_with_the_reference) {
    for (int i = 0; i < COUNT_OF(maskings); i += 2)
        expect_agreement(&maskings[i], NULL);
}

Test(masks, agree_with_the_reference_too) {
    for (int i = 1; i < COUNT_OF(maskings); i += 2)
        expect_agreement(&maskings[i], NULL);
}

Test(masks, no_keys_and_no_queries_give_zeros) {
    for (int i = 3; i < 6; i++) {
        expect_agreement(&maskings[i], "batch=2 seq=5 keys=0");
        expect_agreement(&maskings[i], "batch=2 seq=0 keys=5");
    }
}

static void check_gradients(Graph *g, PassContext *cx, void *context) {
    const Masking *m = context;
    Run *run = open_masked(m, (Run){.dims = strcmp(m->keys, "keys") ? "batch=2 seq=7" : "batch=2 seq=5 keys=9"});
    replace_lowest_biases(run, -INFINITY); /* an absorbed score has a gradient, but makes no difference */
    run_step(run);
    Graph *forward = graph_clone(g);
    pass_differentiate(g, cx);
    static const char *const moved[] = {"q", "k", "v", "bias"};
    for (int i = 0; i < COUNT_OF(moved); i++)
        cr_expect_gt(fabs(expect_gradients_match(forward, g, run, moved[i])), 1e-3, "%s", moved[i]);
    run_close(run);
}

Test(masks, gradients_match_finite_differences) {
    for (int i = 1; i < 4; i++)
        with_graph(spec_of(&maskings[i]), "train", check_gradients, (void *)&maskings[i]);
}

static bool is_all_zeros(const Run *run, const char *name, int64_t first, int64_t count) {
    const double *values = values_named(run, name) + first;
    while (count && values[count - 1] == 0)
        count--;
    return !count;
}

/* Query 3 sees no key. */
Test(masks, a_query_that_sees_no_key_gives_zeros) {
    const char *const types[] = {"f32", "bf16"};
    for (int i = 0; i < 4; i++) {
        Masking m = {types[i % 2], "seq", "i32[seq, seq]", "bf16[seq, seq]", .options = ALL, "batch=1 seq=6"};
        *(i < 2 ? &m.by_mask : &m.by_bias) = SCATTERED;
        Run *run = open_masked(&m, (Run){0});
        replace_lowest_biases(run, -INFINITY);
        run_step(run);
        for (int64_t query = 2; query < 5; query++) {
            cr_expect_eq(is_all_zeros(run, "y", query * 64, 64), query == 3);
            cr_expect_eq(is_all_zeros(run, "q.grad", query * 64, 64), query == 3);
            cr_expect_eq(is_all_zeros(run, "bias.grad", query * 6, 6), query == 3);
        }
        run_close(run);
    }
}

/* Query 3 has only the huge bias. In the others it is `causal`, the window or the mask that leaves some queries only
 * the padding. */
static const Masking huge_biases[] = {
    {"f32", "keys", NULL, "f32[seq, keys]", NOTHING, SCATTERED, ALL, "batch=1 seq=5 keys=70", F32},
    {"f32", "seq", NULL, "f32[batch, 1, 1, seq]", NOTHING, PADDING, ", window = 9", "batch=2 seq=30", F32},
    {"bf16", "seq", NULL, "bf16[batch, 1, 1, seq]", NOTHING, PADDING, "", "batch=2 seq=110", BF16},
    {"f16", "seq", "i32[seq, seq]", "f16[4, 1, seq]", TRIANGLE, PADDING, ALL, "batch=1 seq=70", F16},
};

static void expect_agreement_with_bias(double value) {
    for (const Masking *m = huge_biases; m < huge_biases + COUNT_OF(huge_biases); m++)
        for (int set = 0; vector_kernels(set) && (!set || !strcmp(BACK_END, "cpu")); set++) {
            Run *run = open_masked(m, (Run){.cpu_kernels = vector_kernels(set)->name});
            replace_lowest_biases(run, fmax(value, -dtype_largest((DType)tensor_of(run, "bias").dtype)));
            expect_step_agrees(run, m->tolerance);
            run_close(run);
        }
}

Test(masks, rows_of_the_lowest_bias_agree_with_the_reference) {
    expect_agreement_with_bias(-INFINITY);
}

Test(masks, rows_of_a_bias_that_absorbs_the_scores_agree_with_the_reference) {
    expect_agreement_with_bias(-1e9);
}

Test(masks, rows_of_a_bias_that_rounds_the_scores_agree_with_the_reference) {
    expect_agreement_with_bias(-1e4);
}

/* So each of the 8 queries gives each value an eighth of its gradient, and two heads share a value. */
Test(masks, a_row_of_one_huge_bias_averages_the_values) {
    const double biases[] = {-FLT_MAX, -1e9};
    for (int i = 0; i < 4; i++) {
        Masking m = {i / 2 ? "bf16" : "f32", "seq", NULL, "f32[seq]", .options = ALL, "batch=1 seq=8"};
        Run *run = open_masked(&m, (Run){0});
        double *bias = values_named(run, "bias"), means[64] = {0}, shares[32] = {0};
        for (int key = 0; key < 8; key++)
            bias[key] = biases[i % 2];
        set_values(run, "bias", bias);
        run_step(run);
        const double *v = values_named(run, "v"), *dy = values_named(run, "y.grad");
        for (int token = 0; token < 8; token++)
            for (int column = 0; column < 64; column++) {
                int shared = column / 32 * 16 + column % 16;
                means[column] += v[token * 32 + shared] / 8;
                shares[shared] += dy[token * 64 + column] / 8;
            }
        cr_expect_lt(relative_distance(values_named(run, "y"), means, 64), i / 2 ? BF16 : F32);
        cr_expect_lt(relative_distance(values_named(run, "v.grad"), shares, 32), i / 2 ? BF16 : F32);
        run_close(run);
    }
}

/* If the keys were visited, their NaNs would spread, since a weight of 0 does not stop one. */
Test(masks, blocks_of_hidden_keys_are_skipped) {
    const Masking cases[] = {{"bf16", "keys", "i32[keys]", NULL, PADDING, NOTHING, ALL, "batch=1 seq=20 keys=160"},
                             {"f32", "keys", NULL, "f16[seq, keys]", NOTHING, PADDING, ALL, "batch=1 seq=4 keys=160"},
                             {"bf16", "keys", NULL, "f32[keys]", NOTHING, PADDING, ALL, "batch=1 seq=4 keys=160"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Run *run = open_masked(&cases[i], (Run){0});
        run_step(run);
        f8_tensors *clean = outputs_of(run);
        double *values = values_named(run, "v");
        for (int at = 64 * 32; at < 160 * 32; at++)
            values[at] = NAN;
        set_values(run, "v", values);
        run_step(run);
        expect_same_bits(clean, outputs_of(run), "a hidden value");
        run_close(run);
    }
}

Test(masks, a_triangle_gives_the_bits_of_causal) {
    const Masking masked = {"f32", "seq", "i32[seq, seq]", NULL, TRIANGLE, NOTHING, ALL, "batch=1 seq=70"};
    const Masking causal = {"f32", "seq", .options = "", "batch=1 seq=70"};
    Run *runs[] = {open_masked(&masked, (Run){0}), open_masked(&causal, (Run){0})};
    const char *name;
    for (size_t i = 0; (name = f8_tensors_name(runs[1]->inputs, i)); i++)
        set_values(runs[0], name, values_named(runs[1], name));
    run_step(runs[0]);
    run_step(runs[1]);
    expect_same_bits(outputs_of(runs[0]), outputs_of(runs[1]), "a mask in place of causal");
    run_close(runs[0]);
    run_close(runs[1]);
}

Test(masks, threads_fusion_and_the_batch_change_no_bit) {
    const Masking *m = &maskings[0];
    Run *run = open_masked(m, (Run){0});
    run_step(run);
    const Run others[] = {{.threads = 3}, {.options = "no_fuse"}};
    for (int i = 0; i < COUNT_OF(others); i++) {
        Run *other = open_masked(m, others[i]);
        run_step(other);
        expect_same_bits(outputs_of(run), outputs_of(other), i ? "fusion" : "a third thread");
        run_close(other);
    }
    Run *alone = open_masked(m, (Run){.dims = "batch=1 seq=135"});
    const char *name;
    for (size_t i = 0; (name = f8_tensors_name(alone->inputs, i)); i++) {
        f8_tensor input = tensor_of(alone, name);
        set_values(alone, name, values_named(run, name) + f8_tensor_count(&input));
    }
    run_step(alone);
    const f8_tensors *outputs = outputs_of(alone);
    for (size_t i = 0; (name = f8_tensors_name(outputs, i)); i++) {
        f8_tensor output = tensor_in(outputs, name);
        int64_t count = f8_tensor_count(&output);
        cr_expect_eq(relative_distance(values_of(&output), values_named(run, name) + count, count), 0, "%s", name);
    }
    run_close(alone);
    run_close(run);
}

Test(masks, a_constant_bias_costs_no_gradient_and_nothing_is_expanded) {
    const char *spec = "const learns = true\n"
                       "layer f(x: bf16[8, 512, 64], mask: i32[8, 1, 1, 512], bias: f32[4, 1, 512]) -> y {\n"
                       "  b = if learns { bias } else { stop_gradient(bias) }\n"
                       "  y = attention(x, x, x, heads = 4, mask = mask, bias = b)\n"
                       "}\n";
    EXPECT_HAS(dump_after("fuse", spec, "train " BACK_END), "512, 512]");
    EXPECT_LACKS(dump_after("fuse", spec, "train learns=false " BACK_END), "512, 512]");
}
