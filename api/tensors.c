/* The public calls on tensors and their sets. */
#include <stdlib.h>
#include <string.h>

#include "api/boundary.h"
#include "base/file_watch.h"
#include "hf/load/adapter.h"
#include "hf/load/folder_guard.h"
#include "hf/load/load.h"
#include "runtime/tensors/fill.h"
#include "runtime/tensors/fp8_layout.h"
#include "runtime/tensors/frozen.h"
#include "runtime/tensors/overlay.h"
#include "runtime/tensors/pretrained.h"
#include "runtime/tensors/safetensors.h"

const char *f8_dtype_name(f8_dtype dtype) {
    return dtype_is_public((int)dtype) ? dtype_names[dtype] : NULL;
}

size_t f8_dtype_size(f8_dtype dtype) {
    return dtype_is_public((int)dtype) ? (size_t)dtype_size((DType)dtype) : 0;
}

int64_t f8_tensor_count(const f8_tensor *tensor) {
    if (!tensor || tensor->rank < 0 || tensor->rank > MAX_RANK)
        return NONE;
    Tensor inner = {.rank = tensor->rank};
    memcpy(inner.shape, tensor->shape, (size_t)tensor->rank * sizeof *inner.shape);
    return tensor_count(&inner);
}

f8_status f8_tensors_create(f8_tensors **tensors, f8_error *error) {
    RETURN_STATUS(tensors, tensors_create((Tensors **)tensors, diag));
}

void f8_tensors_destroy(f8_tensors *tensors) {
    tensors_destroy((Tensors *)tensors);
}

f8_status f8_tensors_load(f8_tensors *tensors, const char *path, f8_error *error) {
    char real[PATH_MAX];
    RETURN_STATUS(tensors && path, load_weights((Tensors *)tensors, path_follow_links(path, real), diag));
}

f8_status f8_tensors_load_weights(f8_tensors *tensors, const char *path, f8_error *error) {
    char real[PATH_MAX];
    RETURN_STATUS(tensors && path, load_given_weights((Tensors *)tensors, path_follow_links(path, real), diag));
}

f8_status f8_tensors_overlay(f8_tensors *tensors, f8_tensors *given, f8_error *error) {
    RETURN_STATUS(tensors && given, overlay_weights((Tensors *)tensors, (Tensors *)given, diag));
}

f8_status f8_folder_of_weights(const char *path, const char *model, char **folder, f8_error *error) {
    RETURN_STATUS(path && folder, (*folder = folder_of_weights(path, model)) ? OK : FAIL_MEMORY(diag));
}

f8_status f8_folder_resolve(const char *path, char **resolved, f8_error *error) {
    char real[PATH_MAX];
    RETURN_STATUS(path && resolved, (*resolved = strdup(path_follow_links(path, real))) ? OK : FAIL_MEMORY(diag));
}

bool f8_tensors_are_quantized(const f8_tensors *tensors) {
    const Tensors *set = (const Tensors *)tensors;
    for (size_t i = 0; i < f8_tensors_count(tensors); i++)
        if (checkpoint_holds_codes(set, &set->items[i]))
            return true;
    return false;
}

f8_status f8_tensors_load_adapter(f8_tensors *tensors, const char *folder, f8_error *error) {
    char real[PATH_MAX];
    RETURN_STATUS(tensors && folder, load_adapter((Tensors *)tensors, path_follow_links(folder, real), diag));
}

f8_status f8_tensors_name_for(f8_tensors *tensors, const f8_plan *plan, f8_error *error) {
    RETURN_STATUS(tensors && plan, pretrained_rename_for((Tensors *)tensors, (const Plan *)plan, diag));
}

f8_status f8_tensors_match_names(f8_tensors *tensors, const f8_tensors *own, f8_error *error) {
    RETURN_STATUS(tensors && own, pretrained_match_names((Tensors *)tensors, (const Tensors *)own, diag));
}

static Status copy_quantization(Tensors *tensors, const Tensors *from) {
    tensors_copy_quantization(tensors, from);
    return OK;
}

f8_status f8_tensors_copy_quantization(f8_tensors *tensors, const f8_tensors *from, f8_error *error) {
    RETURN_STATUS(tensors && from, copy_quantization((Tensors *)tensors, (const Tensors *)from));
}

static Status stage_and_commit(const f8_tensors *const *sets, const char *const *paths, size_t count,
                               StagedFile *staged, Diag *diag) {
    for (size_t i = 0; i < count; i++) {
        if (!sets[i] || !paths[i])
            return FAIL(diag, ERR_ARGUMENT, "a tensor set or a path to save it to is NULL");
        TRY(check_output_of_tensors(paths[i], diag));
        TRY(safetensors_stage((const Tensors *)sets[i], paths[i], &staged[i], diag));
        for (size_t j = 0; j < i; j++)
            if (staged[i].path && staged[j].path && !strcmp(staged[i].path, staged[j].path))
                return FAIL(diag, ERR_ARGUMENT, "two files would be written to %s", paths[i]);
    }
    for (size_t i = 0; i < count; i++)
        TRY(file_commit(&staged[i], diag));
    return OK;
}

static Status save_all(const f8_tensors *const *sets, const char *const *paths, size_t count, Diag *diag) {
    StagedFile *staged = calloc(count + 1, sizeof *staged);
    if (!staged)
        return FAIL_MEMORY(diag);
    Status status = stage_and_commit(sets, paths, count, staged, diag);
    for (size_t i = 0; i < count; i++)
        file_discard(&staged[i]);
    free(staged);
    return status;
}

f8_status f8_tensors_save(const f8_tensors *tensors, const char *path, f8_error *error) {
    RETURN_STATUS(tensors && path, save_all(&tensors, &path, 1, diag));
}

f8_status f8_tensors_save_all(const f8_tensors *const *sets, const char *const *paths, size_t count, f8_error *error) {
    RETURN_STATUS(sets && paths, save_all(sets, paths, count, diag));
}

static Status put(Tensors *tensors, const char *name, const f8_tensor *given, Diag *diag) {
    Tensor tensor;
    TRY(read_tensor(given, name, &tensor, diag));
    return tensors_put(tensors, name, &tensor, NULL, diag);
}

f8_status f8_tensors_put(f8_tensors *tensors, const char *name, const f8_tensor *tensor, f8_error *error) {
    RETURN_STATUS(tensors && name && tensor, put((Tensors *)tensors, name, tensor, diag));
}

static Status allocate(Tensors *tensors, const char *name, f8_tensor *given, Diag *diag) {
    Tensor tensor;
    TRY(read_tensor_type(given, name, &tensor, diag));
    TRY(tensors_allocate(tensors, name, &tensor, diag));
    given->data = tensor.data;
    return OK;
}

f8_status f8_tensors_allocate(f8_tensors *tensors, const char *name, f8_tensor *tensor, f8_error *error) {
    RETURN_STATUS(tensors && name && tensor, allocate((Tensors *)tensors, name, tensor, diag));
}

static Status convert(Tensors *tensors, const char *name, f8_dtype dtype, Diag *diag) {
    if (!f8_dtype_size(dtype))
        return FAIL(diag, ERR_ARGUMENT, "%d is not a dtype", dtype);
    return tensors_convert(tensors, name, (DType)dtype, diag);
}

f8_status f8_tensors_convert(f8_tensors *tensors, const char *name, f8_dtype dtype, f8_error *error) {
    RETURN_STATUS(tensors && name, convert((Tensors *)tensors, name, dtype, diag));
}

static Status get(const Tensors *tensors, const char *name, f8_tensor *tensor, Diag *diag) {
    const Tensor *found;
    TRY(tensors_require(tensors, name, &found, diag));
    *tensor = public_tensor(found);
    return OK;
}

f8_status f8_tensors_get(const f8_tensors *tensors, const char *name, f8_tensor *tensor, f8_error *error) {
    RETURN_STATUS(tensors && name && tensor, get((const Tensors *)tensors, name, tensor, diag));
}

void f8_tensors_evict(const f8_tensors *tensors, const char *name) {
    const Tensor *tensor = tensors && name ? tensors_find((const Tensors *)tensors, name) : NULL;
    if (tensor && !tensor->on_device)
        file_watch_evict(tensor->data, tensor_bytes(tensor));
}

size_t f8_tensors_count(const f8_tensors *tensors) {
    return tensors ? ((const Tensors *)tensors)->count : 0;
}

const char *f8_tensors_name(const f8_tensors *tensors, size_t index) {
    return index < f8_tensors_count(tensors) ? ((const Tensors *)tensors)->items[index].name : NULL;
}

static Status fill(Tensors *tensors, const Plan *plan, TensorRole role, uint64_t seed, Diag *diag) {
    TRY(tensors_fill(tensors, plan, role, seed, diag));
    TRY(tensors_check_files(role == ROLE_PARAM ? tensors : NULL, diag));
    return role == ROLE_PARAM ? frozen_verify(tensors, tensors, diag) : OK;
}

f8_status f8_tensors_fill(f8_tensors *tensors, const f8_plan *plan, f8_role role, uint64_t seed, f8_error *error) {
    RETURN_STATUS(tensors && plan, fill((Tensors *)tensors, (const Plan *)plan, (TensorRole)role, seed, diag));
}

f8_status f8_tensors_fill_adapter(f8_tensors *tensors, const f8_plan *plan, uint64_t seed, f8_error *error) {
    RETURN_STATUS(tensors && plan, tensors_fill_adapter((Tensors *)tensors, (const Plan *)plan, seed, diag));
}

bool f8_plan_accounts_for(const f8_plan *plan, const f8_tensors *weights, const char *name) {
    return plan && weights && name && plan_accounts_for((const Plan *)plan, (const Tensors *)weights, name);
}

f8_status f8_plan_check_overlay(const f8_plan *plan, const f8_tensors *own, const f8_tensors *given, f8_error *error) {
    RETURN_STATUS(plan && own,
                  given ? overlay_check((const Plan *)plan, (const Tensors *)own, (const Tensors *)given, diag)
                        : overlay_check_merged((const Plan *)plan, (const Tensors *)own, diag));
}
