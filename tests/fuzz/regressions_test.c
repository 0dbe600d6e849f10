/* Replays the inputs that the fuzzers have found, and the kinds of file that they start from. */
#include <glob.h>

#include "tests/fuzz/fuzz.h"
#include "tests/support/support.h"

TestSuite(fuzz, .fini = remove_scratch);

static bool replay(const char *reader, const char *path) {
    Span input;
    input.bytes = read_file(path, &input.size);
    return find_fuzzer(reader)(input, scratch_path(""));
}

/* Each is named READER-WHAT.accepted or READER-WHAT.refused. */
Test(fuzz, inputs_that_once_failed_are_accepted_or_refused) {
    glob_t found;
    cr_assert_eq(glob(SOURCE_DIR "/tests/fuzz/regressions/*", 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *name = strrchr(found.gl_pathv[i], '/') + 1;
        bool accepted = replay(text_of("%.*s", (int)strcspn(name, "-"), name), found.gl_pathv[i]);
        cr_expect_str_eq(strrchr(name, '.'), accepted ? ".accepted" : ".refused", "%s", name);
    }
    globfree(&found);
}

Test(fuzz, each_harness_gets_through_a_valid_input) {
    cr_expect(replay("spec", write_text("spec", text_of("#2\n%s", language_model_spec))));
    cr_expect(replay("ir", write_text("ir", dump_after("fuse", experts_spec, "train"))));
    cr_expect(replay("plan", SOURCE_DIR "/tests/fixtures/released/mlp.f8plan"));
    cr_expect(replay("safetensors", SOURCE_DIR "/tests/fixtures/released/weights.safetensors"));
    cr_expect(replay("config", write_text("config", "{\"model_type\": \"gpt2\"}")));
    static const char family[] = "{\"include\": [\"gpt2.jsonc\"]}\0{\"model_type\": \"gpt2\"}";
    cr_expect(replay("family", write_bytes("family", family, sizeof family - 1)));
    write_examples("examples", "Hello\nHi\nA third\n");
    succeed("printf '\\177' | cat - examples >tokens");
    cr_expect(replay("tokens", scratch_path("tokens")));
    cr_expect_not(replay("adapter", write_text("adapter", "{\"peft_type\": \"LORA\"}")), "it has no tensors");
    cr_expect(replay("engine", write_bytes("engine", (char[]){0, 0, 0, 0, 2, 5, 6}, 7)));
}
