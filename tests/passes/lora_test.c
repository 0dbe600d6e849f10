/* What the LoRA pass adapts, and what a step then holds. */
#include "tests/support/support.h"

static const char spec[] = "layer model(ids: i32[64]) -> y {\n"
                           "  param table: bf16[50, 256]\n"
                           "  param first.weight: bf16[256, 256]\n"
                           "  param q.weight: bf16[256, 256]\n"
                           "  param k.weight: bf16[256, 256]\n"
                           "  param last.weight: bf16[256, 256]\n"
                           "  h = linear(embedding(ids, table), first.weight)\n"
                           "  h = linear(linear(h, q.weight) * linear(h, k.weight), last.weight)\n"
                           "  y = linear(h, table, recipe = none)\n"
                           "}\n";

static const char *trained_by(const char *options) {
    f8_plan *plan = compile_spec(spec, text_of("train lora_rank:4 %s", options));
    const char *names = "";
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; f8_plan_tensor(plan, i, &info, NULL) == F8_OK; i++)
        if (info.role == F8_STATE || (info.role == F8_PARAM && !info.frozen && !strstr(info.name, "lora_B")))
            names = text_of("%s%s ", names, info.name);
    f8_plan_destroy(plan);
    return names;
}

static void expect_refused(const char *words, f8_status status, const char *message) {
    f8_compile_options options = options_of(words);
    CHECK_FAILS(f8_compile_text(spec, NULL, &options, &(f8_plan *){NULL}, error), status, message);
}

Test(lora_pass, targets_are_all_linears_but_the_head_or_those_that_match) {
    cr_expect_str_eq(trained_by(""), "first.lora_A.weight q.lora_A.weight k.lora_A.weight last.lora_A.weight ");
    cr_expect_str_eq(trained_by("lora_targets:*"), trained_by(""));
    cr_expect_str_eq(trained_by("lora_targets:q lora_targets:l*.weight"), "q.lora_A.weight last.lora_A.weight ");
    expect_refused("lora_rank:4 lora_targets:q lora_targets:v", F8_ERROR_OPTION, "no linear matches 'v'");
    expect_refused("train lora_rank:4 lora_targets:table", F8_ERROR_UNSUPPORTED, "other ops read that weight too");
    expect_refused("lora_alpha:4", F8_ERROR_OPTION, "--lora-alpha needs --lora-rank");
}

Test(lora_pass, linears_of_one_input_share_a_gemm_and_no_dgrad_runs_below_the_first_adapter) {
    const char *ir = dump_after("differentiate", spec, "train lora_rank:4 lora_targets:[qk]");
    cr_expect_eq(count_words(ir, "gemm=wgrad"), 1 + 2, "%s", ir);
    cr_expect_eq(count_words(ir, "gemm=dgrad"), 2 + 2, "%s", ir); /* of the head, of `last`, and of each B */
}

Test(lora_pass, a_frozen_weight_has_no_history_and_is_kept_once_as_codes) {
    EXPECT_HAS(trained_by("delayed"), "input.amax_history");
    cr_expect_null(strstr(trained_by("delayed"), "fp8.weight"));
    const char *const options[] = {"rowwise", "delayed", "blockwise", "mxfp8", "nvfp4"};
    for (int i = 0; i < COUNT_OF(options); i++) {
        f8_plan *compiled = compile_spec(spec, text_of("train lora_rank:4 %s", options[i]));
        const Plan *plan = (const Plan *)compiled;
        int64_t bytes = 4 * 256 * 256 / (strstr(options[i], "fp4") ? 2 : 1);
        cr_expect_lt(plan_space_bytes(plan, SPACE_PREPARED), bytes * 5 / 4, "%s", options[i]);
        cr_expect(plan->tensors.items[plan_find_tensor(plan, "q.weight")].transient, "%s", options[i]);
        f8_plan_destroy(compiled);
    }
}
