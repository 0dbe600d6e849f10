/* The IR's text form, and through it the verifier. */
#include "ir/text.h"

#include "ir/verify.h"
#include "tests/support/support.h"

typedef struct Reading {
    const char *text, *printed;
    Diag diag;
} Reading;

static Status read_back(Arena *arena, void *context) {
    Reading *reading = context;
    Graph *g = graph_create(arena, &reading->diag);
    TRY(graph_parse(g, reading->text));
    reading->printed = text_of("%s", graph_print(g));
    return graph_verify(g, "parsing");
}

static Reading *parse_and_verify(const char *text) {
    Reading *reading = kept(sizeof *reading);
    reading->text = text;
    Status status = arena_run(read_back, reading, &reading->diag);
    cr_assert_eq(status == OK, reading->diag.errors == 0);
    return reading;
}

Test(text, a_graph_of_several_ranks_parses_back_with_its_mesh) {
    const char *text = dump_after("synchronize", parallel_mlp_spec, "train delayed tp:2 dp:3 sequence");
    cr_expect_str_eq(parse_and_verify(text)->printed, text);
    EXPECT_HAS(parse_and_verify("mesh tp 0\n")->diag.message, "a mesh within the limit");
    EXPECT_HAS(parse_and_verify("mesh pp 2\n")->diag.message, "an axis of the mesh");
}

Test(text, every_dump_parses_back_to_the_same_bytes) {
    const char *specs[] = {norm_linear_spec, block_spec,   language_model_spec, small_ops_spec, broadcast_spec,
                           packed_spec,      experts_spec, axes_spec,           products_spec,  conditions_spec};
    const char *options[] = {"train delayed", "rowwise", "train mxfp8-32x32"};
    for (int s = 0; s < COUNT_OF(specs); s++)
        for (int o = 0; o < COUNT_OF(options); o++)
            for (int pass = 0; dump_point_name(pass); pass++) {
                const char *text = dump_after(dump_point_name(pass), specs[s], options[o]);
                const Reading *reading = parse_and_verify(text);
                cr_assert_str_empty(reading->diag.message, "%s", reading->diag.message);
                cr_assert(strstr(text, "output") && !strcmp(reading->printed, text), "after %s:\n%s",
                          dump_point_name(pass), reading->printed);
            }
}

Test(text, a_pass_can_be_named_by_its_beginning) {
    const char *names[][2] = {
        {"optimize", "optimizer_step"}, {"replay", "replay_forward"}, {"recompute", "recompute_cast_inputs"}};
    for (int i = 0; i < COUNT_OF(names); i++) {
        const char *text = dump_after(names[i][0], block_spec, "train");
        cr_expect(*text && !strcmp(text, dump_after(names[i][1], block_spec, "train")), "%s", names[i][0]);
    }
}

Test(text, odd_names_survive) {
    const char *text = "forward:\n  %1 = param \"a\\22b\\5c\\09é\" : f32[]\n";
    cr_assert_str_eq(parse_and_verify(text)->printed, text);
}

#define HEAD "dim n <= 8\nforward:\n  %1 = input \"x\" : f32[n, 4]"

Test(text, mistakes_name_their_line) {
    EXPECT_HAS(parse_and_verify(HEAD "\n  %2 = frob(%1) : f32[n, 4]")->diag.message, "line 4: expected an op");
    EXPECT_HAS(parse_and_verify(HEAD "\n  %2 = neg(%5) : f32[n, 4]")->diag.message, "line 4: expected a whole number");
    EXPECT_HAS(parse_and_verify(HEAD "\n  %2 = neg(%1) : f32[m, 4]")->diag.message, "expected a size");
    EXPECT_HAS(parse_and_verify(HEAD "\n  %2 = neg(%1) : f32[n, 5]")->diag.message, "a type that fit the op");
    EXPECT_HAS(parse_and_verify(HEAD "\n  %2 = add(%1) : f32[n, 4]")->diag.message, "wrong number of operands");
}

Test(verifier, catches_each_kind_of_breach) {
    static const char *const cases[][2] = {
        {HEAD "\nprepare:\n  %2 = neg(%1) : f32[n, 4]", "out of stage order"},
        {HEAD "\n  %2 = neg(%1) : e4m3[n, 4]", "element type"},
        {HEAD "\n  %2 = output(%1) \"y\" : f32[n, 4]\n  %3 = neg(%2) : f32[n, 4]", "only writes"},
        {HEAD "\n  %2 = neg(%1) : f32[n, 4] in 2.rows\n  %3 = neg(%2) : f32[n, 4] in 1.rows",
         "runs before its operand"},
        {HEAD "\n  %2 = neg(%1) : f32[n, 4] in 1.rows\n  %3 = neg(%2) : f32[n, 4]", "must have a region"},
        {HEAD "\n  %2 = amax(%1) : f32[1] in 1.rows\n  %3 = div(%1, %2) : f32[n, 4] in 1.rows", "not ready row by row"},
        {"forward:\n  %1 = state \"s\" : f32[2]\n  %2 = neg(%1) : f32[2]\n  %3 = assign(%1, %2) : f32[2]",
         "after the backward stage"},
        {"update:\n  %1 = state \"s\" : f32[2]\n  %2 = assign(%1, %1) : f32[2]\n  %3 = neg(%1) : f32[2]",
         "already overwritten"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        EXPECT_HAS(parse_and_verify(cases[i][0])->diag.message, cases[i][1]);
}
