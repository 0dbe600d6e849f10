#include "runtime/tensors/checksums.h"

#include <stdlib.h>
#include <string.h>

#include "base/checksum.h"
#include "base/file_watch.h"

/* The table is sorted by name. */
typedef struct Row {
    uint64_t name, data;
} Row;

enum { COLUMNS = sizeof(Row) / sizeof(uint64_t) };

bool checkpoint_has_checksums(const Tensors *tensors) {
    const Tensor *format = tensors_find(tensors, FORMAT_NAME);
    return format && format->dtype == DTYPE_I32 && tensor_count(format) == 1 && !format->on_device &&
           *(const int32_t *)format->data == CHECKPOINT_FORMAT;
}

static int by_name(const void *left, const void *right) {
    const Row *a = left, *b = right;
    return (a->name > b->name) - (a->name < b->name);
}

static uint64_t checksum_of_name(const NamedTensor *item) {
    return crc64(item->name, strlen(item->name));
}

static uint64_t checksum_of_data(const NamedTensor *item) {
    uint64_t checksum = item->tensor.data ? crc64(item->tensor.data, (size_t)tensor_bytes(&item->tensor)) : 0;
    file_watch_evict(item->tensor.data, tensor_bytes(&item->tensor));
    return checksum;
}

static Row *find_row(const Tensor *table, const NamedTensor *item) {
    return bsearch(&(Row){checksum_of_name(item)}, table->data, (size_t)table->shape[0], sizeof(Row), by_name);
}

Status checksums_add(Tensors *tensors, Covers *covers, const void *context, Diag *diag) {
    Tensor table = {NULL, DTYPE_I64, 2, {0, COLUMNS}};
    for (size_t i = 0; i < tensors->count; i++)
        table.shape[0] += covers(context, tensors->items[i].name);
    TRY(tensors_allocate(tensors, CHECKSUMS_NAME, &table, diag));
    Row *row = table.data;
    for (const NamedTensor *item = tensors->items; item < tensors->items + tensors->count; item++)
        if (covers(context, item->name))
            *row++ = (Row){checksum_of_name(item), checksum_of_data(item)};
    qsort(table.data, (size_t)table.shape[0], sizeof(Row), by_name);
    return OK;
}

void checksums_update(Tensors *tensors, const NamedTensor *item) {
    find_row(tensors_find(tensors, CHECKSUMS_NAME), item)->data = checksum_of_data(item);
}

Status checksums_verify(const Tensors *tensors, bool must_be_whole, Diag *diag) {
    const Tensor *table = tensors_find(tensors, CHECKSUMS_NAME);
    if (!table || table->on_device || table->dtype != DTYPE_I64 || table->rank != 2 || !table->shape[0] ||
        table->shape[1] != COLUMNS)
        return FAIL(diag, ERR_FORMAT, "the checkpoint is damaged: it has no valid '" CHECKSUMS_NAME "'");
    int64_t missing = table->shape[0];
    for (const NamedTensor *item = tensors->items; item < tensors->items + tensors->count; item++) {
        const Row *row = find_row(table, item);
        if (!row)
            continue;
        if (item->tensor.on_device)
            return FAIL(diag, ERR_TENSOR, "the checkpoint's '%s' is not in host memory", item->name);
        if (row->data != checksum_of_data(item))
            return FAIL(diag, ERR_FORMAT, "the checkpoint is damaged: '%s' does not match its checksum", item->name);
        missing--;
    }
    if (missing && must_be_whole)
        return FAIL(diag, ERR_FORMAT,
                    "the checkpoint is damaged: it lacks %lld of the %lld tensors that it was saved with",
                    (long long)missing, (long long)table->shape[0]);
    return OK;
}
