#include "tests/support/support.h"

static const char rope_spec[] =
    "dim batch <= 4\ndim seq <= 64\n"
    "layer turn(x, cos, sin) -> y {\n"
    "  param w: bf16[96, 96]\n"
    "  q = reshape(linear(x, w), [batch, seq, 3, 32])\n"
    "  y = reshape(q * cos + concat(-slice(q, 16, 32), slice(q, 0, 16)) * sin, shape(x))\n"
    "}\n"
    "layer model(x: bf16[batch, seq, 96], cos: bf16[1, seq, 1, 32], sin: bf16[batch, seq, 1, 32]) -> y {\n"
    "  y = x\n"
    "  for i in 0..3 { y = turn(y, stop_gradient(cos), stop_gradient(sin), name = \"{i}\") }\n"
    "}\n";

/* Any reader in another kernel would make it a buffer. */
static void expect_repeats_stay_in_their_kernels(Graph *g, PassContext *cx, void *context) {
    cr_assert_eq(run_passes(g, cx), OK, "%s", g->diag->message);
    int *readers = context;
    for (const Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++)
        for (int i = 0; i < MAX_OPERANDS && node_does_work(node); i++)
            if (operand_storage(g, node, i)->op == OP_REPEAT_ROWS) {
                cr_expect_eq(operand_storage(g, node, i)->region, node->region);
                cr_expect_eq(operand_storage(g, node, i)->phase, node->phase);
                ++*readers;
            }
}

Test(inline_loads, a_table_that_all_layers_broadcast_is_never_expanded) {
    const char *options[] = {"train none", "train tensorwise sm_90", "train rowwise recompute:*"};
    for (int i = 0; i < COUNT_OF(options); i++) {
        int readers = 0;
        with_graph(rope_spec, options[i], expect_repeats_stay_in_their_kernels, &readers);
        cr_expect_geq(readers, 12, "%s", options[i]);
    }
}

Test(inline_loads, a_rope_that_is_written_out_is_one_kernel) {
    const char *kernels = kernels_of(rope_spec, "none", "kernels");
    cr_expect_eq(count_words(kernels, "linear (fprop)\nmul slice neg concat add\n"), 3, "%s", kernels);
}

Test(inline_loads, a_gemm_keeps_its_operand_in_memory) {
    const char *spec = "layer f(x: f32[2, 1, 8]) -> y {\n  y = linear(x, reshape(broadcast(x, [2, 3, 8]), [6, 8]))\n}";
    cr_expect_eq(count_words(dump_after("inline_loads", spec, "none"), "= repeat_rows"), 1);
}
