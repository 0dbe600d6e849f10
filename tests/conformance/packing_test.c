/* Packed examples train as they do with a sequence each. python/tests holds every family against transformers. */
#include "tests/conformance/conformance.h"

#define STEP                                                                                                \
    "--init --data examples --fp8-recipe none -D dtype=f32 -D vocab=128 -D hidden=16 -D ffn=16 -D depth=1 " \
    "-D heads=2 -D seq=12 --steps 1 "

/* They fill three rows of 12, with some padding. */
static const char examples[] = "WHATfirst\nWHYso\nAb\nWHOthey\nHOWthusQyes\nOHno\n";

static void expect_as_unpacked(int ranks, const char *family, const char *sizes) {
    write_examples("examples", examples);
    write_text("packed.f8", text_of("import \"fuse8:%s.f8\"\nimport \"fuse8:packed_training.f8\"\n", family));
    write_text("apart.f8", text_of("import \"fuse8:%s.f8\"\nimport \"fuse8:training.f8\"\n", family));
    Outcome apart = succeed(text_of("fuse8 train apart.f8 --target cpu " STEP "%s -D batch=6 -o apart", sizes));
    EXPECT_HAS(apart.err, "Each gets a sequence to itself");
    Outcome packed = succeed_on(ranks, text_of("fuse8 train packed.f8 --target " BACK_END " " STEP "%s %s -o packed",
                                               sizes, ranks ? "--dp 3 -D batch=1" : "-D batch=3"));
    EXPECT_HAS(packed.err, "6 examples have 32 tokens, of which 21 count in the loss. They fill 89% of 3 sequences");
    const f8_tensors *got = load_scratch("packed/checkpoint.safetensors"),
                     *want = load_scratch("apart/checkpoint.safetensors");
    int compared = 0;
    const char *name;
    for (size_t i = 0; (name = f8_tensors_name(want, i)); i++) {
        if (!strstr(name, "weight.adamw.exp_avg") || strstr(name, "_sq")) /* after one step, a tenth of the gradient */
            continue;
        f8_tensor ours = tensor_in(got, name), theirs = tensor_in(want, name);
        cr_expect_lt(relative_distance(values_of(&ours), values_of(&theirs), f8_tensor_count(&theirs)), 2e-5, "%s",
                     name);
        compared++;
    }
    cr_expect_geq(compared, 9);
    cr_expect_str_eq(succeed("tail -n 1 packed/log.csv | cut -d, -f7").out, "21\n");
}

static void skip_unless_cheap(void) {
    if (strcmp(BACK_END, "cpu") != 0 && !on_real_gpu() && !getenv("FUSE8_THOROUGH"))
        cr_skip_test("the simulated device runs this under FUSE8_THOROUGH");
}

Test(conformance, packed_examples_keep_their_learned_positions, .fini = remove_scratch) {
    expect_as_unpacked(0, "gpt2", "-D context=12");
}

Test(conformance, packed_examples_keep_their_windows_on_replicas, .fini = remove_scratch) {
    skip_unless_cheap();
    skip_without_gpus(3);
    expect_as_unpacked(3, "mistral", "-D kv_heads=1 -D head_size=8 -D window=3");
}

Test(conformance, packed_examples_keep_apart_in_latent_attention, .fini = remove_scratch) {
    skip_unless_cheap();
    expect_as_unpacked(0, "deepseek_v3", "-D q_rank=8 -D kv_rank=8 -D plain_size=8 -D rotated_size=4 -D value_size=8");
}
