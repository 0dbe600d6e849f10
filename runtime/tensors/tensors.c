#include "runtime/tensors/tensors.h"

#include <inttypes.h>
#include <json-c/linkhash.h>
#include <stdlib.h>
#include <string.h>

#include "base/block.h"
#include "base/file_watch.h"
#include "plan/file.h"
#include "runtime/simd/kernel_sets.h"

typedef struct Mapping {
    MappedFile file;
    struct Mapping *next;
} Mapping;

Status tensor_check_weight(const Tensor *given, const Tensor *wanted, const char *name, Diag *diag) {
    if (tensor_same_shape(given, wanted))
        return OK;
    return FAIL(diag, ERR_TENSOR, "the weight '%s' is %s, but the model needs %s", name, tensor_type(given).text,
                tensor_type(wanted).text);
}

static void convert_by_vectors(const Tensor *from, DType dtype, char *to) {
    const SimdKernels *simd = best_simd();
    float chunk[1024];
    for (int64_t at = 0, total = tensor_count(from); at < total; at += COUNT_OF(chunk)) {
        int64_t count = min64(COUNT_OF(chunk), total - at);
        simd->decode(chunk, (const char *)from->data + at * dtype_size(from->dtype), from->dtype, count);
        simd->encode(to + at * dtype_size(dtype), chunk, dtype, count);
    }
}

Status tensor_check_conversion(const Tensor *from, DType dtype, const char *name, Diag *diag) {
    if (from->on_device)
        return FAIL(diag, ERR_TENSOR, "'%s' is on a GPU, so it cannot be converted to %s", name, dtype_names[dtype]);
    if (!dtype_is_arithmetic(dtype) || dtype_is_float(from->dtype) != dtype_is_float(dtype))
        return FAIL(diag, ERR_TENSOR, "'%s' is %s, which does not convert to %s", name, tensor_type(from).text,
                    dtype_names[dtype]);
    return OK;
}

Status tensor_convert(const Tensor *from, DType dtype, void *to, const char *name, Diag *diag) {
    TRY(tensor_check_conversion(from, dtype, name, diag));
    if (dtype_has_kernels(from->dtype)) { /* exact in a vector, through which an i32 travels as its bits */
        convert_by_vectors(from, dtype, to);
        return OK;
    }
    for (int64_t i = 0, count = tensor_count(from); i < count; i++) {
        double value = dtype_load(from->dtype, from->data, i);
        if (dtype == DTYPE_I32 && (value < INT32_MIN || value > INT32_MAX))
            return FAIL(diag, ERR_TENSOR, "element %" PRId64 " of '%s' is %.0f, which does not fit in i32", i, name,
                        value);
        dtype_store(dtype, to, i, value);
    }
    return OK;
}

Status tensors_create(Tensors **tensors, Diag *diag) {
    *tensors = malloc(sizeof **tensors);
    struct lh_table *index = *tensors ? lh_kchar_table_new(16, NULL) : NULL;
    if (!index) {
        free(*tensors);
        *tensors = NULL;
        return FAIL_MEMORY(diag);
    }
    **tensors = (Tensors){.index = index};
    return OK;
}

static void drop_mapping(Mapping **link) {
    Mapping *mapping = *link;
    *link = mapping->next;
    file_watch_end(&mapping->file);
    file_unmap(&mapping->file);
    free(mapping);
}

void tensors_destroy(Tensors *tensors) {
    if (!tensors)
        return;
    for (size_t i = 0; i < tensors->count; i++) {
        free(tensors->items[i].name);
        block_destroy(tensors->items[i].owned);
    }
    while (tensors->mappings)
        drop_mapping(&tensors->mappings);
    lh_table_free(tensors->index);
    json_free(tensors->config);
    json_free(tensors->model_config);
    plan_destroy(tensors->trained_by);
    file_guard_clear(&tensors->inputs);
    free(tensors->items);
    free(tensors);
}

static NamedTensor *find_item(const Tensors *tensors, const char *name) {
    void *position;
    return lh_table_lookup_ex(tensors->index, name, &position) ? &tensors->items[(uintptr_t)position] : NULL;
}

static void *position_of(const Tensors *tensors, const NamedTensor *item) {
    return (void *)(item - tensors->items); // NOLINT(performance-no-int-to-ptr): it is never followed
}

const Tensor *tensors_find(const Tensors *tensors, const char *name) {
    const NamedTensor *item = find_item(tensors, name);
    return item ? &item->tensor : NULL;
}

const NamedTensor *tensors_find_named(const Tensors *tensors, const char *name) {
    return find_item(tensors, name);
}

Status tensors_require(const Tensors *tensors, const char *name, const Tensor **tensor, Diag *diag) {
    *tensor = tensors_find(tensors, name);
    if (*tensor)
        return OK;
    Guess guess = {name};
    for (size_t i = 0; i < tensors->count; i++)
        guess_consider(&guess, tensors->items[i].name);
    return FAIL(diag, ERR_TENSOR, "there is no tensor '%s'%s", name, guess_hint(&guess).text);
}

static NamedTensor *append_item(Tensors *tensors, const char *name) {
    if (!tensors->items || tensors->count == tensors->capacity) {
        size_t capacity = 2 * tensors->capacity + 16;
        NamedTensor *items = realloc(tensors->items, capacity * sizeof *items);
        if (!items)
            return NULL;
        tensors->items = items;
        tensors->capacity = capacity;
    }
    char *copy = strdup(name);
    if (!copy || lh_table_insert(tensors->index, copy, position_of(tensors, &tensors->items[tensors->count]))) {
        free(copy);
        return NULL;
    }
    tensors->items[tensors->count] = (NamedTensor){copy};
    return &tensors->items[tensors->count++];
}

static bool points_into(const void *pointer, const char *block, size_t size) {
    return block && (uintptr_t)pointer - (uintptr_t)block <= size;
}

static bool is_same_tensor(const Tensor *a, const Tensor *b) {
    return a->data == b->data && a->dtype == b->dtype && a->on_device == b->on_device && tensor_same_shape(a, b);
}

static bool may_be_codes(const Tensor *tensor) {
    return dtype_is_fp8(tensor->dtype) || tensor->dtype == DTYPE_U8;
}

Status tensors_put(Tensors *tensors, const char *name, const Tensor *tensor, char *owned, Diag *diag) {
    NamedTensor *item = find_item(tensors, name);
    bool is_change = !item || !is_same_tensor(&item->tensor, tensor);
    item = item ? item : append_item(tensors, name);
    if (!item) {
        block_destroy(owned);
        return FAIL_MEMORY(diag);
    }
    if (is_change)
        item->changed_at = ++tensors->changes;
    /* A caller may put back, under another shape, some of the very data that the set owns. */
    if (owned || !points_into(tensor->data, item->owned, (size_t)item->owned_bytes)) {
        block_destroy(item->owned);
        item->owned = owned;
        item->owned_bytes = owned ? tensor_bytes(tensor) : 0;
    }
    item->replaces_codes = !may_be_codes(tensor) && (item->replaces_codes || may_be_codes(&item->tensor));
    item->tensor = *tensor;
    return OK;
}

Status tensors_allocate(Tensors *tensors, const char *name, Tensor *tensor, Diag *diag) {
    char *block;
    TRY(block_create(tensor_bytes(tensor), name, &block, diag));
    tensor->data = block;
    return tensors_put(tensors, name, tensor, block, diag);
}

Status tensors_convert(Tensors *tensors, const char *name, DType dtype, Diag *diag) {
    const Tensor *from;
    TRY(tensors_require(tensors, name, &from, diag));
    if (from->dtype == dtype)
        return OK;
    TRY(file_watch_check(from->data, diag));
    Tensor to = *from;
    to.dtype = dtype;
    char *block;
    TRY(block_create(tensor_bytes(&to), name, &block, diag));
    to.data = block;
    Status status = tensor_convert(from, dtype, block, name, diag);
    if (status != OK) {
        block_destroy(block);
        return status;
    }
    ((Tensor *)from)->dtype = dtype; /* so that codes in another type do not count as replaced */
    return tensors_put(tensors, name, &to, block, diag);
}

Status tensors_rename(Tensors *tensors, const char *name, const char *new_name, Diag *diag) {
    NamedTensor *item = find_item(tensors, name);
    char *copy = strdup(new_name);
    if (!copy || lh_table_insert(tensors->index, copy, position_of(tensors, item))) {
        free(copy);
        return FAIL_MEMORY(diag);
    }
    lh_table_delete(tensors->index, name);
    free(item->name);
    item->name = copy;
    return OK;
}

void tensors_remove(Tensors *tensors, const char *name) {
    NamedTensor *item = find_item(tensors, name);
    lh_table_delete(tensors->index, name);
    free(item->name);
    block_destroy(item->owned);
    for (tensors->count--; item < tensors->items + tensors->count; item++) {
        *item = item[1];
        lh_table_lookup_entry(tensors->index, item->name)->v = position_of(tensors, item);
    }
}

void tensors_remove_marked(Tensors *tensors, const bool *marks) {
    NamedTensor *kept = tensors->items;
    for (size_t i = 0; i < tensors->count; i++) {
        NamedTensor *item = &tensors->items[i];
        if (marks[i]) {
            lh_table_delete(tensors->index, item->name);
            free(item->name);
            block_destroy(item->owned);
        } else {
            *kept = *item;
            lh_table_lookup_entry(tensors->index, kept->name)->v = position_of(tensors, kept);
            kept++;
        }
    }
    tensors->count = (size_t)(kept - tensors->items);
}

Status tensors_map_file(Tensors *tensors, const char *path, MappedFile *file, Diag *diag) {
    TRY(file_map(path, file, diag));
    Mapping *mapping = malloc(sizeof *mapping);
    if (!mapping) {
        file_unmap(file);
        return FAIL_MEMORY(diag);
    }
    *mapping = (Mapping){*file, tensors->mappings};
    tensors->mappings = mapping;
    return file_watch_begin(path, file, diag);
}

Status tensors_visit_files(const Tensors *tensors, Status (*visit)(const void *start, Diag *), Diag *diag) {
    const void *last = NULL;
    for (size_t i = 0; i < tensors->count; i++) {
        const void *start = file_watch_find(tensors->items[i].tensor.data);
        if (start && start != last)
            TRY(visit(start, diag));
        last = start;
    }
    return OK;
}

Status tensors_check_files(const Tensors *tensors, Diag *diag) {
    return tensors ? tensors_visit_files(tensors, file_watch_check, diag) : OK;
}

void tensors_evict(const Tensors *tensors) {
    for (const Mapping *mapping = tensors->mappings; mapping; mapping = mapping->next)
        file_evict(&mapping->file);
}

static bool is_in_use(const Tensors *tensors, const MappedFile *file) {
    for (size_t i = 0; i < tensors->count; i++)
        if (points_into(tensors->items[i].tensor.data, file->bytes, file->size))
            return true;
    return false;
}

/* A loop that loads batch after batch would otherwise run out of mappings. */
static void drop_unused_mappings(Tensors *tensors) {
    for (Mapping **link = &tensors->mappings; *link;)
        if (is_in_use(tensors, &(*link)->file))
            link = &(*link)->next;
        else
            drop_mapping(link);
}

void tensors_copy_quantization(Tensors *tensors, const Tensors *from) {
    if (!from->config || from->config == tensors->config)
        return;
    tensors->configs++;
    json_free(tensors->config);
    tensors->config = json_share(from->config);
    tensors->promised = from->promised;
}

void tensors_note_training(Tensors *tensors, const Plan *plan) {
    Plan *earlier = tensors->trained_by;
    tensors->trained_by = plan ? plan_share(plan) : NULL;
    plan_destroy(earlier);
}

static void copy_configs(Tensors *tensors, const Tensors *from) {
    tensors_copy_quantization(tensors, from);
    if (from->model_config) {
        tensors_note_training(tensors, NULL);
        json_free(tensors->model_config);
        tensors->model_config = json_share(from->model_config);
        tensors->folders++;
        tensors->configs++;
    }
}

Status tensors_borrow(Tensors *tensors, const Tensors *from, Diag *diag) {
    for (size_t i = 0; i < from->count; i++) {
        const NamedTensor *item = &from->items[i];
        TRY(tensors_put(tensors, item->name, &item->tensor, NULL, diag));
        find_item(tensors, item->name)->replaces_codes |= item->replaces_codes;
    }
    copy_configs(tensors, from);
    return OK;
}

Status tensors_take(Tensors *tensors, Tensors *from, Diag *diag) {
    while (from->mappings) {
        Mapping *mapping = from->mappings;
        from->mappings = mapping->next;
        mapping->next = tensors->mappings;
        tensors->mappings = mapping;
    }
    for (size_t i = 0; i < from->count; i++) {
        NamedTensor *item = &from->items[i];
        char *owned = item->owned;
        item->owned = NULL;
        TRY(tensors_put(tensors, item->name, &item->tensor, owned, diag));
    }
    copy_configs(tensors, from);
    drop_unused_mappings(tensors);
    return OK;
}
