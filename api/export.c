/* Writes trained weights back into a copy of their Hugging Face model folder. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "api/boundary.h"
#include "api/model_folder.h"
#include "runtime/safetensors.h"
#include "runtime/weight_casts.h"

typedef struct Export {
    const char *folder, *output;
    const Tensors *given;
    Tensors *own, *written;
    Checkpoint checkpoint; /* of the folder's own */
    Diag *diag;
} Export;

/* Some checkpoints store a tied head beside the table that it is tied to, and the two must stay equal. */
static const Tensor *find_tied_twin(const Export *x, const NamedTensor *head) {
    for (const NamedTensor *item = x->own->items;
         !strcmp(head->name, "lm_head.weight") && item < x->own->items + x->own->count; item++)
        if (item != head && tensor_bytes(&item->tensor) == tensor_bytes(&head->tensor) &&
            !memcmp(item->tensor.data, head->tensor.data, (size_t)tensor_bytes(&head->tensor)))
            return tensors_find(x->given, item->name);
    return NULL;
}

static Status add_widened(const Export *x, const NamedTensor *item, Tensor *wide) {
    Fp8Weight weight;
    TRY(checkpoint_weight(&x->checkpoint, item->name, &weight, x->diag));
    if (!weight.scale)
        return tensor_convert(&item->tensor, wide->dtype, wide->data, item->name, x->diag);
    weight_dequantize(&weight, wide->dtype, wide->data);
    return OK;
}

static Status add_tensor(const Export *x, const NamedTensor *item) {
    const NamedTensor *owner = checkpoint_owner(x->own, item->name);
    if (owner && dtype_is_fp8(owner->tensor.dtype))
        return OK;
    const Tensor *given = tensors_find(x->given, item->name);
    given = given ? given : find_tied_twin(x, item);
    bool is_fp8 = dtype_is_fp8(item->tensor.dtype), is_replaced = given && !dtype_is_fp8(given->dtype);
    if (!is_replaced && !is_fp8)
        return tensors_put(x->written, item->name, &item->tensor, NULL, x->diag);
    Tensor copy = item->tensor;
    copy.dtype = is_fp8 ? DTYPE_BF16 : copy.dtype == DTYPE_F64 ? DTYPE_F32 : copy.dtype;
    if (is_replaced)
        TRY(tensor_check_weight(given, &copy, item->name, x->diag));
    TRY(tensors_allocate(x->written, item->name, &copy, x->diag));
    return is_replaced ? tensor_convert(given, copy.dtype, copy.data, item->name, x->diag)
                       : add_widened(x, item, &copy);
}

/* A folder may have only its config, and then all weights are new. */
static Status collect_tensors(Export *x) {
    TRY(tensors_create(&x->own, x->diag));
    TRY(tensors_create(&x->written, x->diag));
    Diag attempt;
    diag_init(&attempt);
    Status status = safetensors_load(x->own, x->folder, &attempt);
    if (status != OK && status != ERR_TENSOR)
        return FAIL(x->diag, status, "%s", attempt.message);
    x->checkpoint = checkpoint_survey(x->own, (Promised){0});
    for (const NamedTensor *item = x->own->items; item && item < x->own->items + x->own->count; item++)
        TRY(add_tensor(x, item));
    for (const NamedTensor *item = x->given->items; item && item < x->given->items + x->given->count; item++)
        if (!tensors_find(x->own, item->name))
            TRY(tensors_put(x->written, item->name, &item->tensor, NULL, x->diag));
    return OK;
}

static Status write_files(const Export *x, json_t *config) {
    TRY(model_folder_check_apart(x->folder, x->output, x->diag));
    if (mkdir(x->output, 0777) && errno != EEXIST)
        return fail_errno(x->diag, "write", x->output);
    json_object_del(config, "quantization_config");
    char *weights_path = path_join(x->output, "model.safetensors");
    StagedFile staged = {0};
    Status status = weights_path ? safetensors_stage(x->written, weights_path, &staged, x->diag) : FAIL_MEMORY(x->diag);
    if (status == OK)
        status = model_folder_copy_companions(x->folder, x->output, x->diag);
    if (status == OK)
        status = model_folder_write_json(x->output, "config.json", config, x->diag);
    if (status == OK)
        status = file_commit(&staged, x->diag);
    file_discard(&staged);
    free(weights_path);
    return status;
}

static Status export_folder(Export x) {
    json_t *config;
    TRY(model_folder_read_config(x.folder, &config, x.diag));
    Status status = collect_tensors(&x);
    if (status == OK)
        status = write_files(&x, config);
    tensors_destroy(x.written);
    tensors_destroy(x.own);
    json_decref(config);
    return status;
}

f8_status f8_export(const char *folder, const f8_tensors *weights, const char *output, f8_error *error) {
    RETURN_STATUS(folder && weights && output,
                  export_folder((Export){folder, output, (const Tensors *)weights, .diag = diag}));
}
