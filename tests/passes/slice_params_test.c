/* What --shard-optimizer keeps on a rank, and what travels. */
#include "report/footprint.h"
#include "tests/support/support.h"

static const char deep[] = "layer square(x) -> y {\n"
                           "  param w: bf16[512, 512]\n"
                           "  y = linear(x, w)\n"
                           "}\n"
                           "layer m(x: bf16[4, 512]) -> y {\n"
                           "  y = x\n"
                           "  for i in 0..64 { y = square(y, name = \"{i}\") }\n"
                           "}\n";

static Footprint footprint_of(const char *spec, const char *options) {
    f8_plan *plan = compile_spec(spec, options);
    Footprint footprint = plan_footprint((const Plan *)plan);
    f8_plan_destroy(plan);
    return footprint;
}

Test(slice_params, no_whole_weight_or_gradient_outlasts_its_layer) {
    const int64_t weights = 64L * 512 * 512;
    Footprint sharded = footprint_of(deep, "train rowwise adamw dp:4 shard_optimizer");
    cr_expect_eq(sharded.bytes[FOR_PARAMS], weights);
    cr_expect_lt(sharded.bytes[FOR_SAVED], weights / 16);
    cr_expect_lt(sharded.bytes[FOR_WORKSPACE], weights);
    cr_expect_lt(sharded.total, 16 * weights / 3);
}

Test(slice_params, each_term_of_a_large_tied_table_travels_by_itself) {
    const char *tied = "layer m(ids: i32[4]) -> y {\n"
                       "  param table: bf16[4096, 256]\n"
                       "  y = linear(embedding(ids, table), table)\n"
                       "}\n";
    cr_expect_eq(count_words(kernels_of(tied, "train none adamw dp:4 shard_optimizer", NULL), "scatter_slices"), 2);
}

static const char *gathers_of(const char *options) {
    const char *spec = "layer m(x: bf16[4, 64]) -> y {\n  param w: bf16[128, 64]\n  y = linear(x, w)\n}\n";
    char *types = kept(256);
    const char *at = dump_after("synchronize", spec, text_of("train adamw shard_optimizer %s", options));
    while ((at = strstr(at + 1, "gather_slices("))) {
        const char *type = strstr(at, " : ") + 2;
        strncat(types, type, strcspn(type, "["));
    }
    return types;
}

/* Forward's come first, and then backward's. */
Test(slice_params, codes_travel_where_the_recipe_allows) {
    cr_expect_str_eq(gathers_of("dp:4 delayed"), " e4m3 e4m3");
    cr_expect_str_eq(gathers_of("dp:4 rowwise"), " f32 e4m3 e4m3");
    cr_expect_str_eq(gathers_of("dp:4 mxfp8"), " e4m3 e8m0 e4m3 e8m0");
    cr_expect_str_eq(gathers_of("dp:8 mxfp8"), " e4m3 e8m0 bf16", "16 rows are half of a block of Dgrad's");
    cr_expect_str_eq(gathers_of("dp:4 nvfp4"), " bf16 bf16");
    cr_expect_str_eq(gathers_of("dp:4 none"), " bf16 bf16");
}
