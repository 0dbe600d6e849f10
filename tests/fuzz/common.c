#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/fuzz.h"

Fuzzer *find_fuzzer(const char *reader) {
    static const struct {
        const char *name;
        Fuzzer *fuzzer;
    } readers[] = {
        {"spec", fuzz_spec},     {"ir", fuzz_ir},         {"plan", fuzz_plan},       {"safetensors", fuzz_safetensors},
        {"config", fuzz_config}, {"family", fuzz_family}, {"adapter", fuzz_adapter}, {"tokens", fuzz_tokens},
        {"engine", fuzz_engine},
    };
    for (int i = 0; i < COUNT_OF(readers); i++)
        if (!strcmp(readers[i].name, reader))
            return readers[i].fuzzer;
    return NULL;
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

Span fuzz_take_part(Span *input) {
    const char *bytes = input->bytes;
    size_t size = input->size ? strnlen(bytes, input->size) : 0, taken = size + (size < input->size);
    *input = (Span){bytes + taken, input->size - taken};
    return (Span){bytes, size};
}
