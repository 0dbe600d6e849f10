/* libFuzzer's entry. FUSE8_FUZZ_READER names the reader, and its files go in the current folder. */
#include <stdlib.h>

#include "tests/fuzz/fuzz.h"

F8_API int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);
F8_API size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t room);

static Fuzzer *chosen_fuzzer(void) {
    const char *reader = getenv("FUSE8_FUZZ_READER");
    return reader ? find_fuzzer(reader) : NULL;
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed) {
    bool is_done = chosen_fuzzer() == fuzz_plan && seed % 8 && mutate_plan((char *)bytes, size, seed);
    return is_done ? size : LLVMFuzzerMutate(bytes, size, room);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    Fuzzer *fuzzer = chosen_fuzzer();
    if (fuzzer)
        fuzzer((Span){bytes, size}, ".");
    else
        fuzz_require(false, "no reader", "Set FUSE8_FUZZ_READER to one of those in tests/fuzz/common.c.");
    return 0;
}
