/* Random programs compile for meshes and GPUs that no test can afford to run. The verifiers are the judges: of the
 * graph after each pass, and of the CPU's plan. For a GPU, all but NVRTC runs. */
#include "compiler/variants.h"
#include "tests/random/campaign.h"

TestSuite(random_meshes, .fini = name_failed_program);

enum { MOST_MESH_RANKS = 8 };

static void generate_code(Graph *g, PassContext *cx, void *context) {
    cr_assert_eq(build_variants(builder_for_target(g->sizes, cx->target), g, *cx), OK, "for %s: %s",
                 (const char *)context, g->diag->message);
}

static const char *try_program(uint64_t seed) {
    Program program = begin_program(seed, 1 + (int)(seed % MOST_MESH_RANKS));
    f8_plan *plan = compile_with_layout(&program, "cpu");
    if (!plan)
        return NULL;
    char *text;
    CHECK(f8_plan_explain(plan, F8_EXPLAIN_TEXT, &text, error));
    f8_text_destroy(text);
    f8_plan_destroy(plan);
    char *target = text_of("sm_%s", getenv("FUSE8_SIM_ARCH"));
    with_graph(program.spec, text_of("%s %s %s", program.options, program.layout, target), generate_code, target);
    return "";
}

Test(random_meshes, programs_compile) {
    try_seeds(on_gpu() ? 1 : 200, try_program);
}

Test(random_meshes, what_they_once_found_compiles) {
    static const char *const cases[][2] = {
        {"layer f(x: f32[4, 8]) -> y {\n"
         "  frozen param a: f32[4, 8]\n"
         "  frozen param b: f32[8, 8]\n"
         "  y = x + linear(a, b)\n"
         "}\n",
         "train nvfp4"},
        {"layer f(x: f32[4, 8]) -> y {\n"
         "  param a: f32[0, 8]\n"
         "  param b: f32[8, 0]\n"
         "  y = linear(linear(x, a), b)\n"
         "}\n",
         "train rowwise lora_rank:2"},
        {"layer f(x: f32[4, 2]) -> y {\n"
         "  param tokens: f32[4, 64]\n"
         "  param w: f32[2, 8, 64]\n"
         "  param last: f32[8, 8]\n"
         "  weights, experts = route(x, k = 1)\n"
         "  rows, counts = dispatch(tokens, experts, groups = 2)\n"
         "  y = linear(combine(grouped_linear(rows, w, counts), experts, weights), last, recipe = delayed)\n"
         "}\n",
         "mxfp8 ep:2"},
        {"layer f(x: f32[5, 5], counts: i32[2]) -> y {\n"
         "  param w: f32[2, 1, 5]\n"
         "  y = grouped_linear(x, w, counts)\n"
         "}\n",
         "train rowwise lora_rank:2"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        f8_plan_destroy(compile_spec(cases[i][0], cases[i][1]));
        with_graph(cases[i][0], text_of("%s sm_120", cases[i][1]), generate_code, "sm_120");
    }
}
