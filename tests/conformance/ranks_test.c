/* The command on several ranks gives what it gives on one. */
#include "tests/conformance/conformance.h"

#define RUN "fuse8 run m.f8 --target " BACK_END " --mode train --weights w "
#define EXACT RUN "--fp8-recipe none "

static const char classifier_spec[] = "layer classify(x: f32[8, 16], labels: i32[8]) -> loss {\n"
                                      "  param w: f32[10, 16]\n"
                                      "  loss = cross_entropy(linear(x, w), labels)\n"
                                      "}\n";

/* Writes the spec and its weights "w"; a batch for each of two replicas, "in0" and "in1"; and both as "stack". */
static void write_model(const char *spec, const char *dims) {
    write_text("m.f8", spec);
    Run *run = run_open((Run){spec, "train none", dims});
    CHECK(f8_tensors_save(run->params, scratch_path("w"), error));
    CHECK(f8_tensors_save(run->inputs, scratch_path("in0"), error));
    f8_tensors *stacks;
    CHECK(f8_tensors_create(&stacks, error));
    const char *name;
    for (size_t i = 0; (name = f8_tensors_name(run->inputs, i)); i++) {
        f8_tensor batch = tensor_in(run->inputs, name), stack = {NULL, batch.dtype, batch.rank + 1, {2}};
        memcpy(stack.shape + 1, batch.shape, (size_t)batch.rank * sizeof *batch.shape);
        CHECK(f8_tensors_allocate(stacks, name, &stack, error));
        int64_t count = f8_tensor_count(&batch);
        const double *values = values_of(&batch);
        for (int64_t at = 0; at < 2 * count; at++)
            dtype_store((DType)stack.dtype, stack.data, at, values[at < count ? at : 2 * count - 1 - at]);
        memcpy(batch.data, (char *)stack.data + count * 4, (size_t)count * 4);
    }
    CHECK(f8_tensors_save(run->inputs, scratch_path("in1"), error));
    CHECK(f8_tensors_save(stacks, scratch_path("stack"), error));
    f8_tensors_destroy(stacks);
    run_close(run);
}

static void expect_as_on_one_rank(int ranks, const char *options) {
    skip_without_gpus(ranks);
    Outcome outcome = succeed_on(ranks, text_of(EXACT "--input in0 -o got %s", options));
    cr_expect_str_empty(outcome.out);
    cr_expect(count_words(outcome.err, "fuse8") == 1 && strstr(outcome.err, "fuse8: precision: "), "%s", outcome.err);
    expect_close_files("got", "want", 2e-5, options);
}

Test(conformance, tensor_parallel_ranks_agree_with_one, .fini = remove_scratch) {
    write_model(parallel_mlp_spec, "tokens=77");
    succeed(EXACT "--input in0 -o want");
    expect_as_on_one_rank(2, "--tp 2 --overlap-chunks 2");
    expect_as_on_one_rank(3, "--tp 3 --sequence-parallel --overlap-chunks 3");
}

Test(conformance, masks_and_biases_of_attention_follow_its_heads, .fini = remove_scratch) {
    write_model("dim seq <= 9\n"
                "layer m(x: f32[2, seq, 16], mask: i32[2, 4, 1, seq], shared: f32[2, 1, seq, seq],\n"
                "        own: f32[4, seq, seq], padding: i32[seq]) -> y {\n"
                "  param w: f32[32, 16] = normal(0.3)\n"
                "  q = linear(x, w, parallel = column)\n"
                "  h = attention(q, q, q, heads = 4, mask = mask, bias = shared)\n"
                "  y = attention(h, q, q, heads = 4, mask = padding, bias = own, causal = false)\n"
                "}\n",
                "seq=7");
    succeed(EXACT "--input in0 -o want");
    expect_as_on_one_rank(2, "--tp 2");
}

Test(conformance, sinks_and_narrow_values_follow_their_heads, .fini = remove_scratch) {
    write_model("layer m(x: f32[2, 9, 16]) -> y {\n"
                "  param w: f32[58, 16] = normal(0.3)\n"
                "  param sinks: f32[4] = normal(1)\n"
                "  q, k, v = split(linear(x, w, parallel = column), [32, 16, 10])\n"
                "  y = attention(q, k, v, heads = 4, sinks = sinks)\n"
                "}\n",
                NULL);
    succeed(EXACT "--input in0 -o want");
    expect_as_on_one_rank(2, "--tp 2");
}

Test(conformance, ranks_split_a_cache_by_heads_or_share_its_only_one, .fini = remove_scratch) {
    skip_without_gpus(2);
    write_text("m.f8", "layer m(x: f32[5, 16]) -> y {\n"
                       "  param w: f32[58, 16] = normal(0.3)\n"
                       "  param sinks: f32[4] = normal(1)\n"
                       "  element = \"e4m3\"\n"
                       "  state own: element[2, 4, 26]\n"
                       "  state shared: element[2, 4, 5]\n"
                       "  at = iota([5])\n"
                       "  pages = iota([1, 2])\n"
                       "  offsets = cast(5 * cast(iota([2]), f32), i32)\n"
                       "  q, k, v = split(linear(x, w, parallel = column), [32, 16, 10])\n"
                       "  h = paged_attention(q, k, v, own, at, pages, offsets, 4, sinks = sinks)\n"
                       "  y = paged_attention(h, slice(x, 0, 5), none, shared, at, pages, offsets, 4, value_size = 3)\n"
                       "}\n");
    Run *run = run_open((Run){read_file(scratch_path("m.f8"), &(size_t){0}), "none"});
    CHECK(f8_tensors_save(run->params, scratch_path("w"), error));
    CHECK(f8_tensors_save(run->inputs, scratch_path("in"), error));
    run_close(run);
    const char *command = "fuse8 run m.f8 --target " BACK_END " --fp8-recipe none --weights w --input in";
    succeed(text_of("%s -o want", command));
    succeed_on(2, text_of("%s -o got --tp 2", command));
    expect_close_files("got", "want", 2e-5, "--tp 2");
}

/* `scaled` is taken from a whole value, and `cut` cannot keep the split. */
Test(conformance, a_split_follows_heads_through_reshapes, .fini = remove_scratch) {
    write_model("dim seq <= 9\n"
                "layer m(x: f32[seq, 16]) -> (y, by_head, cut) {\n"
                "  param w: f32[24, 16] = normal(0.3)\n"
                "  param merged: f32[32, 16] = normal(0.3)\n"
                "  param each: f32[4, 6, 3] = normal(0.3)\n"
                "  param gain: f32[3] = normal(1)\n"
                "  scaled = reshape(slice(x, 0, 12), [-1, 4, 3]) * 2\n"
                "  q = permute(reshape(linear(x, w, parallel = column), [-1, 4, 6]), [1, 0, 2])\n"
                "  by_head = matmul(softmax(matmul(q, transpose(q))), matmul(q, each))\n"
                "  y = reshape(rmsnorm(permute(by_head, [1, 0, 2]), gain) + scaled, [-1, 12])\n"
                "  both = linear(x, merged, parallel = column)\n"
                "  cut = reshape(softmax(reshape(both, [-1, 4, 8])), [-1, 32]) * concat(swiglu(both), x)\n"
                "}\n",
                "seq=7");
    succeed(EXACT "--input in0 -o want");
    expect_as_on_one_rank(2, "--tp 2");
}

Test(conformance, attention_drops_the_same_weights_at_any_tp, .fini = remove_scratch) {
    write_model("layer m(x: f32[2, 9, 16]) -> y {\n"
                "  param w: f32[32, 16] = normal(0.3)\n"
                "  q = linear(x, w, parallel = column)\n"
                "  y = attention(q, q, q, heads = 4, dropout = 0.5)\n"
                "}\n",
                NULL);
    succeed(EXACT "--input in0 -o want");
    expect_as_on_one_rank(2, "--tp 2");
}

/* The first follow a rank's columns or tokens, and the rest gather them. */
Test(conformance, conditions_slices_and_products_take_sharded_operands, .fini = remove_scratch) {
    write_model("dim seq <= 9\n"
                "layer m(x: f32[2, seq, 16], keep: i32[seq, 32]) -> (y, signs, z) {\n"
                "  param w: f32[32, 16] = normal(0.3)\n  param u: f32[16, 32] = normal(0.3)\n"
                "  h = linear(where(x > 0.3, x, x * x), w, parallel = column)\n"
                "  left, right = split(where(keep, 0.5, h), [8, 24])\n"
                "  signs = right < 0\n"
                "  g = log_softmax(linear(concat(left, clamp(right, -1, 1)), u, parallel = row))\n"
                "  y = matmul(g - max(g), transpose(slice(h, seq, seq + 16)))\n"
                "  z = permute(concat(h, slice(h, 1, seq, axis = 1), axis = 1), [1, 0, 2])\n"
                "}\n",
                "seq=7");
    succeed(EXACT "--input in0 -o want");
    expect_as_on_one_rank(2, "--tp 2");
    expect_as_on_one_rank(2, "--tp 2 --sequence-parallel");
}

Test(conformance, ranks_norm_their_own_heads, .fini = remove_scratch) {
    write_model("layer m(x: f32[9, 16]) -> y {\n"
                "  param w: f32[32, 16]\n  param gain: f32[8]\n  param bias: f32[8]\n"
                "  heads = reshape(linear(x, w, parallel = column), [-1, 8])\n"
                "  y = reshape(layernorm(heads, gain, bias), [9, 32])\n"
                "}\n",
                NULL);
    succeed(EXACT "--input in0 -o want");
    expect_as_on_one_rank(2, "--tp 2");
}

Test(conformance, merged_linears_run_in_chunks_on_each_rank, .fini = remove_scratch) {
    write_model("layer m(x: f32[96, 16]) -> y {\n  param w: f32[256, 16]\n  param u: f32[256, 16]\n"
                "  y = linear(-x, w, parallel = column) * linear(-x, u, parallel = column)\n}\n",
                NULL);
    const char *sharded = "--tp 2 --sequence-parallel --overlap-chunks 2";
    succeed(EXACT "--input in0 -o want");
    expect_as_on_one_rank(2, sharded);
    succeed(RUN "--fp8-recipe tensorwise --input in0 -o want --no-fuse" FP32_SUMS);
    succeed_on(2, text_of(RUN "--fp8-recipe tensorwise --input in0 -o got %s" FP32_SUMS, sharded));
    expect_close_files("got", "want", with_fp8_sums(2e-5, 256), "tensorwise");
}

/* Gradients of params add up, and all else is stacked. */
static void expect_as_two_runs(int ranks, const char *options) {
    skip_without_gpus(ranks);
    succeed_on(ranks, text_of(EXACT "--input stack -o got %s", options));
    const f8_tensors *gots = load_scratch("got"), *wants[] = {load_scratch("want0"), load_scratch("want1")};
    cr_assert_eq(f8_tensors_count(gots), f8_tensors_count(wants[0]));
    const char *name;
    for (size_t i = 0; (name = f8_tensors_name(gots, i)); i++) {
        f8_tensor got = tensor_in(gots, name), first = tensor_in(wants[0], name), second = tensor_in(wants[1], name);
        bool is_stacked = !strcmp(name, "y") || !strcmp(name, "x.grad");
        int64_t count = f8_tensor_count(&first);
        cr_assert(got.rank == first.rank + is_stacked && f8_tensor_count(&got) == count << is_stacked, "%s", name);
        double *want = kept(2 * (size_t)count * sizeof *want);
        const double *values[] = {values_of(&first), values_of(&second)};
        for (int64_t at = 0; at < 2 * count; at++)
            want[is_stacked ? at : at % count] += values[at / count][at % count];
        double distance = relative_distance(values_of(&got), want, f8_tensor_count(&got));
        cr_expect(distance <= 2e-5, "'%s' is off by %.2g with %s", name, distance, options);
    }
}

Test(conformance, replicas_agree_with_a_run_for_each, .fini = remove_scratch) {
    write_model(parallel_mlp_spec, "tokens=77");
    succeed(EXACT "--input in0 -o want0 && " EXACT "--input in1 -o want1");
    expect_as_two_runs(2, "--dp 2");
    expect_as_two_runs(4, "--dp 2 --tp 2 --overlap-chunks 2");
}

/* Each cast sees the same bits at any tp. */
Test(conformance, fp8_state_from_one_tp_serves_another, .fini = remove_scratch) {
    skip_without_gpus(2);
    write_model("layer m(x: f32[48, 64]) -> y {\n"
                "  param w: f32[96, 64]\n"
                "  y = linear(x, w, parallel = column)\n"
                "}\n",
                NULL);
    succeed(RUN "--input in0 -o want --state-out state1");
    succeed_on(2, RUN "--input in0 -o got --state-out state2 --tp 2");
    expect_close_files("state2", "state1", 0, "a first step");
    succeed(RUN "--input in1 -o want --state-in state2 --state-out state2");
    succeed_on(2, RUN "--input in1 -o got --state-in state1 --state-out state1 --tp 2");
    expect_close_files("state1", "state2", 0, "a second step");
    expect_close_files("got", "want", with_fp8_sums(2e-5, 96), "a second step");
}

Test(conformance, bad_data_on_one_replica_fail_the_run, .fini = remove_scratch) {
    skip_without_gpus(2);
    write_model(classifier_spec, NULL);
    f8_tensors *stack = load_scratch("stack");
    ((int32_t *)tensor_in(stack, "labels").data)[8 + 3] = 77;
    CHECK(f8_tensors_save(stack, scratch_path("bad"), error));
    write_text("out", "earlier");
    Outcome outcome = shell(mpirun("--mca odls_base_sigkill_timeout 1 -n 2 " EXACT "--dp 2 --input bad -o out"));
    cr_expect_eq(outcome.status, 1);
    EXPECT_HAS(outcome.err, "fuse8: error: rank ");
    EXPECT_HAS(outcome.err, "77");
    cr_expect_str_eq(read_file(scratch_path("out"), NULL), "earlier");
}

Test(conformance, ranks_with_different_plans_are_refused, .fini = remove_scratch) {
    skip_without_gpus(2);
    write_model(classifier_spec, NULL);
    Outcome outcome = shell(
        mpirun("-n 1 " EXACT "--dp 2 --input stack -o out : -n 1 " EXACT "--dp 2 --input stack -o out --fp8-margin 1"));
    cr_expect_eq(outcome.status, 1);
    EXPECT_HAS(outcome.err, "the ranks have different plans: that of rank 1 is not that of rank 0");
    cr_expect_neq(shell("test -e out").status, 0);
}

Test(conformance, ranks_train_as_one_does, .fini = remove_scratch) {
    skip_without_gpus(4);
    write_text("m.f8", "layer m(ids: i32[2, 9]) -> loss {\n"
                       "  param table: f32[256, 16]\n"
                       "  param up: f32[32, 16]\n"
                       "  context, last = split(ids, [8, 1])\n"
                       "  first, labels = split(ids, [1, 8])\n"
                       "  param down: f32[256, 32]\n"
                       "  h = linear(embedding(context, table), up, parallel = column)\n"
                       "  loss = cross_entropy(linear(h, down, parallel = row), labels)\n"
                       "}\n");
#define TRAIN "fuse8 train m.f8 --init --data m.f8 --token-type u8 --fp8-recipe none --steps 3 --lr 0.01 --clip 0.01 "
    succeed(TRAIN "--target cpu --micro-batches 2 -o one");
    succeed_on(4, TRAIN "--target " BACK_END " --tp 2 --dp 2 -o four");
    expect_close_files("four/checkpoint.safetensors", "one/checkpoint.safetensors", 1e-4, "training");
}

Test(conformance, ranks_save_together_when_a_file_of_uncopied_weights_changes, .fini = remove_scratch) {
    skip_without_gpus(2);
    write_text("m.f8", "layer lm(ids: i32[1, 16], labels: i32[1, 16]) -> loss {\n"
                       "  param table: bf16[128, 16]\n  param head: bf16[128, 16]\n"
                       "  loss = cross_entropy(linear(embedding(ids, table), head), labels)\n}\n");
#define ON_ITS_SPEC "fuse8 train m.f8 --init --data m.f8 --token-type u8 --threads 1 "
    succeed(ON_ITS_SPEC "--target cpu --steps 1 -o base");
    const char *job = mpirun("-n 2 " ON_ITS_SPEC "--target " BACK_END " --dp 2 --micro-batches 2 --steps 100000000 "
                             "--save-every 100000000 --weights base/weights.safetensors --freeze head "
                             "--fp8-recipe tensorwise --zero-redundancy-weights -o run");
    Outcome outcome = shell(text_of("%s & pid=$!; while kill -0 $pid && ! grep -qs '^2,' run/log.csv; do sleep 0.01; "
                                    "done; touch -d yesterday base/*; wait $pid",
                                    job));
    cr_expect_eq(outcome.status, 1, "%s", outcome.err);
    EXPECT_HAS(outcome.err, "was changed after");
    cr_expect_geq(*(const int64_t *)tensor_in(load_scratch("run/checkpoint.safetensors"), "train.position").data, 2);
}

Test(conformance, each_rank_scales_its_own_heads_of_an_fp8_cache, .fini = remove_scratch) {
    skip_without_gpus(2);
    write_text("m.f8", "import \"fuse8:llama.f8\"\nimport \"fuse8:serving.f8\"\n");
#define GENERATE                                                                                                   \
    "fuse8 generate m.f8 --init --prompt 3,1,4,1,5 --generate 8 --fp8-recipe none -D fp8_cache=true -D dtype=f32 " \
    "-D depth=1 -D vocab=50 -D hidden=32 -D ffn=32 -D heads=4 -D kv_heads=4 -D head_size=8 -D max_length=16 -D "   \
    "tokens=8 "
    cr_expect_str_eq(succeed_on(2, GENERATE "--tp 2 --target " BACK_END).out, succeed(GENERATE "--target cpu").out);
}

Test(conformance, an_overflow_on_one_rank_keeps_all_from_recording, .fini = remove_scratch) {
    skip_without_gpus(2);
    write_model(classifier_spec, NULL);
    f8_tensors *stack = load_scratch("stack");
    ((float *)tensor_in(stack, "x").data)[8L * 16] = INFINITY;
    CHECK(f8_tensors_save(stack, scratch_path("bad"), error));
    succeed_on(2, RUN "--dp 2 --input bad -o out --state-out state");
    f8_tensor history = tensor_in(load_scratch("state"), "w.fp8.weight.amax_history");
    cr_expect_eq(*values_of(&history), 0);
}
