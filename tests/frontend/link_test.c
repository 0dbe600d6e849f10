#include <sys/stat.h>

#include "tests/support/support.h"

TestSuite(link, .fini = remove_scratch);

#define ENTRY "layer f(x: f32[width]) -> y { y = twice(x) }\n"

static const char *compile_error(const char *spec) {
    write_text("main.f8", spec);
    Outcome outcome = shell("fuse8 explain main.f8 --target cpu");
    cr_expect_eq(outcome.status, 1, "%s", spec);
    return outcome.err;
}

Test(link, paths_start_at_the_importer_and_each_file_is_read_once) {
    cr_assert_eq(mkdir(scratch_path("parts"), 0777), 0);
    write_text("parts/sizes.f8", "\xEF\xBB\xBF"
                                 "const width = 3");
    write_text("parts/twice.f8", "import \"sizes.f8\" # beside this file\nlayer twice(x) -> y { y = x * gain }\n");
    write_text("main.f8",
               "import \"parts/twice.f8\"\nimport \"./parts/../parts/sizes.f8\"\nconst gain = width\n" ENTRY);
    Outcome outcome = shell("cd parts && fuse8 explain ../main.f8 --target cpu -D width=7 --json");
    cr_assert_eq(outcome.status, 0, "%s", outcome.err);
    EXPECT_HAS(outcome.out, "f32[7]");
}

Test(link, an_error_names_its_own_file_and_line) {
    write_text("twice.f8", "const width = 3\nlayer twice(x) -> y {\n  y = x + z\n}\n");
    const char *said = compile_error("import \"twice.f8\"\n" ENTRY);
    EXPECT_HAS(said, "twice.f8:3:11: error: unknown name 'z'");
    EXPECT_HAS(said, "    3 |   y = x + z\n");
    EXPECT_HAS(said, "main.f8:2:35: note: in the layer called here");
    EXPECT_HAS(compile_error("import \"twice.f8\"\nconst width = 4\n" ENTRY),
               "main.f8:2:7: error: 'width' is already declared, at line 1 of twice.f8");
    write_text("twice.f8", "\nconst = 3\n");
    EXPECT_HAS(compile_error("import \"twice.f8\"\n" ENTRY), "twice.f8:2:7: error: expected a name");
}

Test(link, refuses_cycles_and_what_it_cannot_read) {
    write_text("a.f8", "import \"b.f8\"\n");
    write_text("b.f8", "\nimport \"a.f8\"\n");
    write_bytes("binary.f8", "a\0b", 3);
    static const char *const cases[][2] = {
        {"import \"a.f8\"", "b.f8:2:1: error: the imports form a cycle: a.f8 -> b.f8 -> a.f8"},
        {"import \"main.f8\"", "cycle: main.f8 -> main.f8"},
        {"import \"absent.f8\"", "main.f8:1:1: error: cannot open absent.f8"},
        {"import \".\"", "it is not a file"},
        {"import \"\"", "names no file"},
        {"import \"binary.f8\"", "binary.f8 is a binary file"},
        {"import \"fuse8:bert.f8\"", "no bundled spec \"fuse8:bert.f8\""},
        {"import layers", "takes a path in double quotes"},
        {"layer f() -> y {\n  import \"a.f8\"\n}", "but found 'import'"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        EXPECT_HAS(compile_error(cases[i][0]), cases[i][1]);
}
