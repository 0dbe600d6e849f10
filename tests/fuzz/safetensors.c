/* The readers of safetensors files and of their index, and what finds the scales of FP8 weights. An input that starts
 * with "{" is an index, up to its first zero byte, and the rest is the shard "a". */
#include <stdlib.h>
#include <string.h>

#include "hf/load/load.h"
#include "runtime/tensors/fp8_layout.h"
#include "runtime/tensors/weight_casts.h"
#include "tests/fuzz/fuzz.h"

/* AddressSanitizer does not watch a mapping, so each tensor moves to a block of its own. */
static void copy_tensors(const Tensors *from, Tensors *to, size_t file_size, Diag *diag) {
    int64_t total = 0;
    for (const NamedTensor *item = from->items; item < from->items + from->count; item++) {
        Tensor copy = item->tensor;
        total += tensor_bytes(&copy);
        fuzz_require(tensor_count(&copy) >= 0 && total <= (int64_t)file_size, "more data than the file has",
                     item->name);
        fuzz_require((uintptr_t)copy.data % (uintptr_t)dtype_size(copy.dtype) == 0, "unaligned data", item->name);
        fuzz_require(tensors_allocate(to, item->name, &copy, diag) == OK, "no copy", diag->message);
        memcpy(copy.data, item->tensor.data, (size_t)tensor_bytes(&copy));
    }
}

static void decode(const Checkpoint *checkpoint, const NamedTensor *item) {
    Diag diag;
    diag_init(&diag);
    const Tensor *tensor = &item->tensor;
    char *wide = malloc((size_t)tensor_count(tensor) * 2 * sizeof(float) + 1); /* a byte may be two codes */
    fuzz_require(wide, "no memory", item->name);
    QuantizedWeight weight;
    if (checkpoint_holds_codes(checkpoint->tensors, item) &&
        fuzz_accepted(checkpoint_weight(checkpoint, item->name, &weight, &diag), diag.message) &&
        fuzz_accepted(checkpoint_check_values(&weight, &diag), diag.message) && weight.scale)
        weight_dequantize(&weight, DTYPE_F32, wide);
    else
        fuzz_accepted(
            tensor_convert(tensor, dtype_is_float(tensor->dtype) ? DTYPE_F32 : DTYPE_I32, wide, item->name, &diag),
            diag.message);
    free(wide);
}

static char *write_files(Span input, const char *folder) {
    const char *bytes = input.bytes;
    if (!input.size || *bytes != '{')
        return fuzz_write(folder, "a", input);
    char *path = fuzz_write(folder, "index.json", fuzz_take_part(&input));
    free(fuzz_write(folder, "a", input));
    return path;
}

bool fuzz_safetensors(Span input, const char *folder) {
    char *path = write_files(input, folder);
    Diag diag;
    diag_init(&diag);
    Tensors *loaded = NULL, *copies = NULL;
    bool accepted = tensors_create(&loaded, &diag) == OK && tensors_create(&copies, &diag) == OK &&
                    fuzz_accepted(load_weights(loaded, path, &diag), diag.message);
    if (accepted && loaded->count) {
        copy_tensors(loaded, copies, input.size, &diag);
        Checkpoint checkpoint = checkpoint_survey(copies, (Promised){0});
        for (size_t i = 0; i < copies->count; i++)
            decode(&checkpoint, &copies->items[i]);
    }
    tensors_destroy(copies);
    tensors_destroy(loaded);
    free(path);
    return accepted;
}
