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

Test(random_meshes, a_gemm_of_frozen_weights_follows_the_product_of_its_scales) {
    const char *spec = "layer f(x: f32[4, 8]) -> y {\n"
                       "  frozen param a: f32[4, 8]\n"
                       "  frozen param b: f32[8, 8]\n"
                       "  y = x + linear(a, b)\n"
                       "}\n";
    with_graph(spec, "train nvfp4 sm_120", generate_code, "sm_120");
}
