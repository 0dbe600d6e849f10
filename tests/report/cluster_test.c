/* The estimate of a step on a cluster, against figures worked out by hand. */
#include "tests/support/support.h"

enum { WIDTH = 1024, GRADIENT_BYTES = 4 * WIDTH * WIDTH };

static const char spec[] = "const depth = 1\n"
                           "layer square(x) -> y {\n"
                           "  param w: bf16[1024, 1024]\n"
                           "  y = linear(x, w)\n"
                           "}\n"
                           "layer m(ids: i32[64]) -> y {\n"
                           "  param table: bf16[8, 1024]\n"
                           "  y = embedding(ids, table)\n"
                           "  for i in 0..depth {\n"
                           "    y = square(y, name = \"layers.{i}\")\n"
                           "  }\n"
                           "}\n";

static Json *estimated(const char *model, const char *options, f8_cluster cluster) {
    f8_plan *plan = compile_spec(model, options);
    char *text;
    cluster.size = sizeof cluster;
    CHECK(f8_plan_explain_on(plan, &cluster, F8_EXPLAIN_JSON, &text, error));
    Json **root = kept(sizeof(Json *));
    *root = parsed_json(text);
    f8_text_destroy(text);
    f8_plan_destroy(plan);
    return json_get(*root, "cluster");
}

static double figure(const Json *object, const char *key) {
    return json_number_value(json_get(object, key));
}

static Json *traffic_of(const Json *estimate, const char *kind) {
    const Json *list = json_get(estimate, "collectives");
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!strcmp(json_string_value(json_get(json_at(list, i), "kind")), kind))
            return json_at(list, i);
    cr_assert_fail("there is no %s", kind);
    return NULL;
}

#define ON_EIGHT "train none freeze:table dp:8"

/* The last gradient has nothing to hide behind. A microsecond is for the launch. */
Test(cluster, a_ring_goes_at_the_rate_of_its_slowest_link) {
    const double sent = 2.0 * GRADIENT_BYTES * 7 / 8;
    const struct {
        int ranks_per_node, nodes;
        double us;
    } cases[] = {
        {8, 1, 1 + 2 * (7 * 3) + sent / 4e3},
        {2, 4, 1 + 2 * (4 * 3 + 3 * 10) + sent / (2 * 0.5e3)},
        {1, 8, 1 + 2 * (7 * 10) + sent / 0.5e3},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        f8_cluster cluster = {0, cases[i].ranks_per_node, 1, 4, 3, 0.5, 10};
        const Json *sum = traffic_of(estimated(spec, ON_EIGHT, cluster), "all_reduce");
        cr_expect_eq(figure(sum, "nodes"), cases[i].nodes);
        cr_expect_eq(figure(sum, "sent_bytes"), sent);
        cr_expect_float_eq(figure(sum, "us"), cases[i].us, 1e-6);
        cr_expect_float_eq(figure(sum, "exposed_us"), cases[i].us, 1e-6);
    }
}

Test(cluster, a_step_is_its_kernels_and_what_they_do_not_hide) {
    const Json *alone = estimated(spec, "train none freeze:table depth=16", (f8_cluster){.micro_batches = 3});
    const Json *ranks = estimated(spec, ON_EIGHT " depth=16", (f8_cluster){.micro_batches = 3, .link_speed = 100});
    double kernels = figure(ranks, "step_us") - figure(ranks, "exposed_us");
    cr_expect_float_eq(kernels, figure(alone, "step_us"), 1e-3);
    cr_expect_float_eq(figure(alone, "tokens_per_s"), 3 * 64 / kernels * 1e6, 1e-3);

    const Json *sums = traffic_of(ranks, "all_reduce");
    cr_expect_eq(figure(sums, "sent_bytes"), 16 * 2.0 * GRADIENT_BYTES * 7 / 8, "only the last micro-batch sums");
    cr_expect_float_eq(figure(sums, "exposed_us"), figure(sums, "us") / figure(sums, "launches"), 1e-3);
}

Test(cluster, tensor_parallel_ranks_share_a_node_and_replicas_cross_them) {
    const Json *estimate = estimated(parallel_mlp_spec, "train tp:2 dp:3 sequence", (f8_cluster){.ranks_per_node = 2});
    cr_expect_eq(figure(traffic_of(estimate, "reduce_scatter"), "nodes"), 1);
    estimate = estimated(parallel_mlp_spec, "train tp:2 dp:3 sequence", (f8_cluster){.ranks_per_node = 3});
    cr_expect_eq(figure(traffic_of(estimate, "reduce_scatter"), "nodes"), 2, "ranks 2 and 3 lie on two nodes");
}

Test(cluster, the_command_takes_one_and_the_library_refuses_a_wrong_one, .fini = remove_scratch) {
    write_text("m.f8", spec);
    const char *out =
        succeed(
            "fuse8 explain m.f8 --target cpu --mode train --dp 4 --ranks-per-node 2 --network-speed 3 --memory 1MiB")
            .out;
    EXPECT_HAS(out, "not a measurement: 4 ranks, up to 2 on a node");
    EXPECT_HAS(out, "3 GB/s and 30 us a hop between nodes");
    EXPECT_HAS(out, "does not fit in 1.0 MiB");
    EXPECT_LACKS(explain_spec(spec, "train"), "Cluster");

    f8_plan *plan = compile_spec(spec, "");
    char *text;
    CHECK_FAILS(
        f8_plan_explain_on(plan, &(f8_cluster){sizeof(f8_cluster), .link_speed = NAN}, F8_EXPLAIN_TEXT, &text, error),
        F8_ERROR_OPTION, "a figure of the cluster");
    f8_plan_destroy(plan);
}

Test(cluster, a_step_runs_a_head_in_chunks_once) {
    const char *head = "layer m(x: bf16[1024, 512], labels: i32[1024]) -> loss {\n"
                       "  param w: bf16[16384, 512]\n"
                       "  loss = cross_entropy(linear(x, w), labels)\n"
                       "}\n";
    double whole = figure(estimated(head, "train none loss_chunks:1", (f8_cluster){0}), "step_us");
    cr_expect_float_eq(figure(estimated(head, "train none", (f8_cluster){0}), "step_us"), whole, 0.05 * whole);
}
