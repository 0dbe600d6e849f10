/* Small models of the bundled families. python/tests/test_families.py holds the CPU against transformers. */
#include "tests/conformance/conformance.h"

#define SMALL "dtype=f32 vocab=37 hidden=32 ffn=32 heads=2 "
#define HEADS "kv_heads=1 head_size=16 "
#define EXPERTS "experts=4 top_k=2 "

static const char qwen3_moe[] = HEADS EXPERTS "depth=1 expert_ffn=16",
                  gemma2[] = HEADS "depth=2 window=3 query_scalar=12 score_cap=2 logit_cap=5",
                  gemma3[] = HEADS "depth=2 window=3 query_scalar=12 sliding_layers=[true,false]",
                  phi3[] = HEADS "depth=1 window=3 rotary_share=0.25 rope_scaling=longrope rope_short_factors=[1,2] "
                                 "rope_long_factors=[3,9] rope_context=4",
                  gpt_oss[] = HEADS EXPERTS "depth=2 window=3",
                  deepseek_v3[] = "depth=1 first_sparse_layer=0 q_rank=16 kv_rank=16 plain_size=8 rotated_size=8 "
                                  "value_size=8 experts=4 top_k=2 expert_groups=2 top_groups=1 expert_ffn=16";

static const char *spec_of(const char *family, const char *entry) {
    return text_of("import \"fuse8:%s.f8\"\nimport \"fuse8:%s.f8\"\n", family, entry);
}

static void expect_training_agrees(const char *family, const char *sizes) {
    Run *run =
        open_on_back_end(spec_of(family, "training"), text_of("train none batch=1 seq=7 " SMALL "%s", sizes), NULL);
    expect_step_agrees(run, 1e-4);
    run_close(run);
}

/* The sequence outgrows refill_after, and is then fed again in two steps. */
static Answer *answer_on(const char *target, const char *family, const char *sizes) {
    Run *run = run_open(
        (Run){spec_of(family, "serving"),
              text_of("none tokens=4 page_size=4 max_length=16 refill_after=4 " SMALL "%s %s", sizes, target)});
    Answer *answer = answer_alone(run, "1234", (f8_sampling){.max_new_tokens = 3}, (f8_request){.logprobs = 1});
    run_close(run);
    return answer;
}

static void expect_serving_agrees(const char *family, const char *sizes) {
    Answer *got = answer_on(BACK_END, family, sizes), *want = answer_on("cpu no_fuse", family, sizes);
    cr_expect_eq(got->finish, F8_FINISH_LENGTH);
    cr_expect_str_eq(got->tokens, want->tokens);
    cr_expect_lt(relative_distance(got->logprobs, want->logprobs, 3), 1e-4);
}

#define FAMILY_TESTS(family, serves_quickly)      \
    Test(conformance, family_##family##_trains) { \
        skip_unless_quick(false);                 \
        expect_training_agrees(#family, family);  \
    }                                             \
    Test(conformance, family_##family##_serves) { \
        skip_unless_quick(serves_quickly);        \
        expect_serving_agrees(#family, family);   \
    }

FAMILY_TESTS(qwen3_moe, false)
FAMILY_TESTS(gemma2, false)
FAMILY_TESTS(gemma3, false)
FAMILY_TESTS(phi3, true)
FAMILY_TESTS(gpt_oss, false)
FAMILY_TESTS(deepseek_v3, true)

Test(conformance, family_deepseek_v3_has_its_latent_attention_split_by_heads, .fini = remove_scratch) {
    skip_unless_quick(false);
    skip_without_gpus(2);
    const char *sizes = text_of(SMALL "%s", deepseek_v3), *defines = "";
    for (const char *word = sizes; *word; word += strspn(word, " ")) {
        defines = text_of("%s -D %.*s", defines, (int)strcspn(word, " "), word);
        word += strcspn(word, " ");
    }
    const char *const entries[] = {"training", "serving"};
    const char *const commands[] = {"run m.f8 --mode train -D batch=1 -D seq=7 --input in -o",
                                    "generate m.f8 -D tokens=4 -D max_length=16 --prompt 1,2,3,4,5,6 --generate 6 >"};
    for (int serves = 0; serves < 2; serves++) {
        const char *spec = spec_of("deepseek_v3", entries[serves]);
        const char *options = text_of("none %s %s", serves ? "" : "train batch=1 seq=7", sizes);
        const char *sharded = dump_after("shard", spec, text_of("%s tp:2", options));
        cr_expect(!strstr(sharded, "gather_columns(") && !strstr(sharded, "take_columns("), "%s", entries[serves]);
        write_text("m.f8", spec);
        Run *run = run_open((Run){spec, options});
        CHECK(f8_tensors_save(run->params, scratch_path("w"), error));
        CHECK(f8_tensors_save(run->inputs, scratch_path("in"), error));
        run_close(run);
        const char *common = text_of("--target " BACK_END " --fp8-recipe none --weights w%s", defines);
        succeed(text_of("fuse8 %s want %s", commands[serves], common));
        succeed_on(2, text_of("fuse8 %s got %s --tp 2", commands[serves], common));
        if (serves)
            succeed("test -s want && cmp got want");
        else
            expect_close_files("got", "want", 2e-5, "--tp 2");
    }
}
