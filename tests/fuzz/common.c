#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/names.h"
#include "tests/fuzz/fuzz.h"

Fuzzer *find_fuzzer(const char *reader) {
    static Fuzzer *const fuzzers[] = {fuzz_spec, fuzz_ir, fuzz_plan, fuzz_safetensors, fuzz_config};
    int index = names_find((const char *const[]){"spec", "ir", "plan", "safetensors", "config", NULL}, reader);
    return index == NONE ? NULL : fuzzers[index];
}

void fuzz_require(bool holds, const char *what, const char *detail) {
    if (!holds) {
        fprintf(stderr, "Found: %s\n%s\n", what, detail);
        abort();
    }
}

bool fuzz_accepted(Status status, const char *message) {
    fuzz_require(status != ERR_INTERNAL, "an internal error", message);
    fuzz_require(status == OK || *message, "a refusal without a message", "");
    return status == OK;
}

char *fuzz_text(Span input) {
    char *text = strndup(input.size ? input.bytes : "", input.size);
    fuzz_require(text, "no memory", "");
    return text;
}

char *fuzz_write(const char *folder, const char *name, Span contents) {
    char *path = path_join(folder, name);
    FILE *file = path ? fopen(path, "wb") : NULL;
    fuzz_require(file && fwrite(contents.bytes, 1, contents.size, file) == contents.size && !fclose(file),
                 "cannot write", name);
    return path;
}
