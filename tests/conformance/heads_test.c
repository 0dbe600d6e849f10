/* Attention with sinks, with values of another size than the keys, with wide heads, and over a latent cache. */
#include "runtime/simd/simd.h"
#include "tests/conformance/conformance.h"

#define F32 2e-5
#define BF16 0x1p-7 /* tensor cores round the weights and their slopes */
#define F16 0x1p-10

#define SIZES                                                                               \
    "const dtype = f32\nconst heads = 4\nconst kv = 2\nconst key = 12\nconst value = key\n" \
    "const window = none\nconst softcap = none\nconst sunk = false\n"

static const char batched_spec[] = SIZES
    "const causal = true\nconst dropout = 0.0\nconst masked = false\ndim batch <= 2\ndim seq <= 140\n"
    "layer f(q: dtype[batch, seq, heads * key], k: dtype[batch, seq, kv * key], v: dtype[batch, seq, kv * value],\n"
    "        bias: f32[heads, seq, seq]) -> y {\n"
    "  param sinks: dtype[heads] = normal(2)\n"
    "  y = attention(q, k, v, heads, causal = causal, window = window, softcap = softcap, dropout = dropout,\n"
    "                sinks = if sunk { sinks } else { none }, bias = if masked { 4 * bias } else { none },\n"
    "                mask = if masked { iota([seq]) > 2 } else { none })\n"
    "}\n";

static const char packed_spec_with_sinks[] = SIZES
    "dim tokens <= 140\n"
    "layer f(q: dtype[tokens, heads * key], k: dtype[tokens, kv * key], v: dtype[tokens, kv * value],\n"
    "        sinks: f32[heads], offsets: i32[4]) -> y {\n"
    "  y = attention(q, k, v, heads, window = window, offsets = offsets, sinks = if sunk { sinks } else { none })\n"
    "}\n";

/* On a CPU, at each width of vectors. */
static void expect_agreement(const char *spec, const char *options, const char *dims, double tolerance) {
    for (int set = 0; vector_kernels(set) && (!set || !strcmp(BACK_END, "cpu")); set++) {
        Run *run = run_open(
            (Run){spec, text_of("train %s " BACK_END, options), dims, .cpu_kernels = vector_kernels(set)->name});
        expect_step_agrees(run, tolerance);
        run_close(run);
    }
}

/* Under the mask, the first three queries see only their sinks. */
Test(heads, sinks_agree_with_the_reference_in_fp32) {
    expect_agreement(batched_spec, "sunk=true value=5 window=9 softcap=3 dropout=0.2", "batch=2 seq=21", F32);
    expect_agreement(batched_spec, "sunk=true value=70 masked=true", "batch=1 seq=67", F32);
}

Test(heads, sinks_agree_with_the_reference_in_16_bits) {
    expect_agreement(batched_spec, "dtype=f16 sunk=true key=32 value=16 masked=true", "batch=1 seq=70", F16);
    expect_agreement(packed_spec_with_sinks, "dtype=bf16 sunk=true key=64 window=20 heads=2 kv=1", "tokens=90", BF16);
}

Test(heads, values_can_be_narrower_than_keys) {
    expect_agreement(batched_spec, "dtype=bf16 heads=2 key=192 value=128", "batch=1 seq=70", BF16);
    expect_agreement(packed_spec_with_sinks, "dtype=f16 heads=2 kv=1 key=192 value=128", "tokens=50", F16);
}

/* A sink's gradient sums weight * (dy . y) over the queries, in which y has been rounded to 16 bits. The error is a
 * share of the terms, and for one head and a random dy those can cancel to any degree. With dy = y they have one sign.
 */
Test(heads, can_be_256_wide) {
    expect_agreement(batched_spec, "dtype=bf16 heads=2 kv=1 key=256 softcap=5 window=40", "batch=1 seq=70", BF16);
    Run *run = open_on_back_end(batched_spec, "train dtype=f16 heads=1 kv=1 key=256 masked=true sunk=true causal=false",
                                "batch=1 seq=37");
    run_step(run);
    set_values(run, "y.grad", values_named(run, "y"));
    expect_step_agrees(run, F16);
    run_close(run);
}

/* Here one rounding of a score changes its exponential many times over, so no bound on single weights says anything.
 * Backward must find the very scores that forward did, for a query's weights to sum to 1 and pass all of dy on to v. */
Test(heads, weights_still_sum_to_one_in_backward_at_huge_scores) {
    enum { TOKENS = 40, SIZE = 32 };
    const char *const dtypes[] = {"f32", "bf16"};
    for (int i = 0; i < COUNT_OF(dtypes); i++) {
        Run *run = open_on_back_end(batched_spec, text_of("train dtype=%s heads=1 kv=1 key=%d", dtypes[i], SIZE),
                                    text_of("batch=1 seq=%d", TOKENS));
        scale_values(run, "q", 3e4);
        scale_values(run, "k", 3e4);
        run_step(run);
        const double *dv = values_named(run, "v.grad"), *dy = values_named(run, "y.grad");
        double received[SIZE] = {0}, given[SIZE] = {0};
        for (int at = 0; at < TOKENS * SIZE; at++) {
            received[at % SIZE] += dv[at];
            given[at % SIZE] += dy[at];
        }
        cr_expect_lt(relative_distance(received, given, SIZE), i ? BF16 : F32, "%s", dtypes[i]);
        run_close(run);
    }
}

/* As gpt-oss defines it: one more column in the softmax, which is then dropped. */
Test(heads, a_sink_is_a_score_without_a_value) {
    Run *run = open_on_back_end("layer f(q: f32[9, 6], k: f32[9, 6], v: f32[9, 4], sinks: f32[1]) -> (got, want) {\n"
                                "  got = attention(q, k, v, 1, causal = false, scale = 1, sinks = sinks)\n"
                                "  scores = concat(matmul(q, transpose(k)), broadcast(sinks, [9, 1]))\n"
                                "  want = matmul(slice(softmax(scores), 0, 9), v)\n"
                                "}\n",
                                "", NULL);
    const double sinks[] = {2, -INFINITY, 60};
    for (int i = 0; i < COUNT_OF(sinks); i++) {
        set_values(run, "sinks", &sinks[i]);
        run_step(run);
        cr_expect_lt(relative_distance(values_named(run, "got"), values_named(run, "want"), 36), F32, "%g", sinks[i]);
    }
    run_close(run);
}

static const char paged_spec[] =
    SIZES "const fp8 = false\nconst latent = false\ndim tokens <= 40\n"
          "layer f(q: dtype[tokens, heads * key], k: dtype[tokens, kv * key], v: dtype[tokens, kv * value],\n"
          "        sinks: dtype[heads], positions: i32[tokens], pages: i32[2, 20], offsets: i32[3]) -> y {\n"
          "  element = if fp8 { \"e4m3\" } else { dtype }\n"
          "  state cache: element[40, 16, if latent { kv * key } else { kv * (key + value) }] = 0.25\n"
          "  y = paged_attention(q, k, if latent { none } else { v }, cache, positions, pages, offsets, heads,\n"
          "                      window = window, softcap = softcap, sinks = if sunk { 4 * sinks } else { none },\n"
          "                      value_size = if latent { value } else { none })\n"
          "}\n";

/* Two sequences, the second of which has one new token. */
static void place(Run *run, int tokens, int first_start, int second_start) {
    double positions[40], pages[40];
    for (int i = 0; i < 40; i++) {
        positions[i] = i == tokens - 1 ? second_start : first_start + i;
        pages[i] = i * 7 % 40;
    }
    set_values(run, "positions", positions);
    set_values(run, "pages", pages);
    set_values(run, "offsets", (double[]){0, tokens - 1, tokens});
}

/* In the last step a GPU splits the keys of the one token. */
static void expect_paged_agreement(const char *options, int tokens, double tolerance) {
    const int starts[][2] = {{0, 0}, {tokens - 1, 1}, {2 * tokens - 2, 270}};
    Run *run = open_on_back_end(paged_spec, options, text_of("tokens=%d", tokens));
    for (int step = 0; step < COUNT_OF(starts); step++) {
        place(run, tokens, starts[step][0], starts[step][1]);
        scale_values(run, "k", -1.1);
        expect_step_agrees(run, tolerance);
    }
    run_close(run);
}

Test(heads, a_paged_cache_takes_sinks_and_narrow_values) {
    expect_paged_agreement("sunk=true value=7 softcap=4", 12, F32);
    expect_paged_agreement("dtype=f16 fp8=true sunk=true key=48 value=32", 36, F16);
}

Test(heads, a_paged_cache_takes_wide_heads) {
    expect_paged_agreement("dtype=bf16 heads=2 kv=1 key=192 value=128 window=30", 36, BF16);
    expect_paged_agreement("dtype=bf16 heads=2 kv=1 key=256 sunk=true", 20, BF16);
}

Test(heads, a_latent_cache_holds_only_keys) {
    expect_paged_agreement("latent=true value=7 fp8=true", 12, F32);
    expect_paged_agreement("latent=true dtype=f16 key=48 value=32 fp8=true sunk=true", 36, F16);
}

Test(heads, a_latent_cache_takes_heads_of_576) {
    expect_paged_agreement("latent=true dtype=bf16 heads=20 kv=1 key=576 value=512", 3, BF16);
    expect_paged_agreement("latent=true dtype=f16 heads=3 kv=1 key=576 value=512 fp8=true window=40", 9, F16);
}

static const char latent_spec[] =
    "const dtype = f32\nconst heads = 3\nconst rank = 20\nconst plain = 8\nconst rotated = 4\nconst value = 6\n"
    "import \"fuse8:layers.f8\"\nimport \"fuse8:serving.f8\"\n"
    "layer f(q: dtype[tokens, heads * (plain + rotated)], latent: dtype[tokens, rank], k_rope: dtype[tokens, "
    "rotated],\n"
    "        positions: i32[tokens], pages: i32[2, 20], offsets: i32[3]) -> (absorbed, expanded) {\n"
    "  param up: dtype[heads * (plain + value), rank] = normal(1 / sqrt(rank))\n"
    "  sizes = [plain, rotated, value]\n"
    "  absorbed = attend_latent(q, latent, k_rope, up, [positions, offsets, pages], heads, sizes, 0.2, name = \"\")\n"
    "  expanded = attend_latent(q, latent, k_rope, up, [positions, offsets, none], heads, sizes, 0.2)\n"
    "}\n";

/* The second step decodes the first sequence's last token again, as its only new one. */
static void expect_absorbed_as_expanded(const char *options, int64_t cached, double tolerance) {
    enum { TOKENS = 19 };
    Run *run = open_on_back_end(latent_spec, text_of("none tokens=40 cache_tokens=640 %s", options), "tokens=19");
    place(run, TOKENS, 0, 0);
    run_step(run);
    const int64_t width = tensor_of(run, "expanded").shape[1];
    const double *want = values_named(run, "expanded");
    cr_expect_eq(tensor_of(run, "cache").shape[2], cached);
    cr_expect_lt(relative_distance(values_named(run, "absorbed"), want, TOKENS * width), tolerance, "%s", options);

    for (const char *const *name = (const char *[]){"q", "latent", "k_rope", "positions", NULL}; *name; name++) {
        f8_tensor rows = tensor_in(run->inputs, *name);
        rows.data =
            (char *)rows.data + (TOKENS - 2) * (f8_tensor_count(&rows) / TOKENS) * (int64_t)f8_dtype_size(rows.dtype);
        rows.shape[0] = 1;
        CHECK(f8_instance_bind(run->instance, *name, &rows, error));
    }
    set_values(run, "offsets", (double[]){0, 1, 1});
    run_step(run);
    cr_expect_lt(relative_distance(values_named(run, "absorbed"), want + (TOKENS - 2) * width, width), tolerance, "%s",
                 options);
    run_close(run);
}

Test(heads, the_absorbed_form_over_a_latent_cache_is_attention_on_expanded_keys_and_values) {
    expect_absorbed_as_expanded("", 24, F32);
    expect_absorbed_as_expanded("dtype=f16 heads=2 rank=512 plain=128 rotated=64 value=128", 576, 2 * F16);
}
