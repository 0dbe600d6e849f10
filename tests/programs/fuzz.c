/* libFuzzer's entry. FUSE8_FUZZ_READER names the reader, and its files go in the current folder. */
#include <stdlib.h>

#include "tests/fuzz/fuzz.h"

F8_API int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    const char *reader = getenv("FUSE8_FUZZ_READER");
    Fuzzer *fuzzer = reader ? find_fuzzer(reader) : NULL;
    if (fuzzer)
        fuzzer((Span){bytes, size}, ".");
    else
        fuzz_require(false, "no reader", "Set FUSE8_FUZZ_READER to spec, ir, plan, safetensors or config.");
    return 0;
}
