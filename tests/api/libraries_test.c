/* What the built libraries export and import. */
#include "tests/support/support.h"

TestSuite(libraries, .fini = remove_scratch);

static const char *symbols(const char *nm_arguments, const char *library) {
    Outcome outcome = shell(text_of("nm %s '%s/%s' | awk 'NF > 1 { print $NF }' | grep -v '^__odr_asan' | sort",
                                    nm_arguments, BUILD_DIR, library));
    cr_assert(outcome.status == 0 && *outcome.out, "%s", outcome.err);
    return outcome.out;
}

Test(libraries, export_exactly_what_the_header_declares) {
    const char *declared =
        shell("grep '^F8_API' " SOURCE_DIR "/api/fuse8.h | grep -o 'f8_[a-z_]*(' | tr -d '(' | sort").out;
    cr_expect_str_eq(symbols("-D --defined-only", "libfuse8.so"), declared);
    cr_expect_str_eq(symbols("-g --defined-only", "libfuse8.a"), declared);
}

/* Programs are linked against these, so a line of that list is never taken out. */
Test(libraries, keep_every_symbol_that_was_released) {
    const char *exported = text_of("\n%s", symbols("-D --defined-only", "libfuse8.so"));
    char *rest = read_file(SOURCE_DIR "/tests/api/symbols.txt", NULL);
    cr_assert_str_not_empty(rest);
    for (const char *name; (name = strtok_r(rest, "\n", &rest));)
        EXPECT_HAS(exported, text_of("\n%s\n", name));
}

Test(libraries, never_print_or_exit) {
    const char *imports = text_of("\n%s", symbols("-u", "libfuse8.a"));
    for (const char *const *name = (const char *const[]){"exit", "_exit", "printf", "puts", "perror", NULL}; *name;
         name++)
        EXPECT_LACKS(imports, text_of("\n%s\n", *name));
}

Test(libraries, the_runtime_runs_a_plan_without_the_compiler) {
    EXPECT_LACKS(symbols("", "libfuse8_runtime.a"), "graph_add");
    write_text("m.f8", linear_spec);
    Run *run = run_open((Run){linear_spec, ""});
    CHECK(f8_tensors_save(run->params, scratch_path("w.safetensors"), error));
    CHECK(f8_tensors_save(run->inputs, scratch_path("in.safetensors"), error));
    run_step(run);
    Outcome outcome = succeed("fuse8 compile m.f8 -o m.f8plan && serve m.f8plan w.safetensors in.safetensors");
    EXPECT_HAS(outcome.out, text_of("y: 3710 values, from %g", *(float *)tensor_of(run, "y").data));
    run_close(run);
}
