#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/text.h"
#include "runtime/tensors/safetensors.h"

typedef struct Entry {
    const char *name;
    Tensor tensor;
    int64_t begin, end;
} Entry;

static int64_t natural(const Json *value) {
    return json_is_integer(value) && json_integer_value(value) >= 0 ? json_integer_value(value) : NONE;
}

static int find_dtype(const char *name) {
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (dtype_is_public(dtype) && !strcmp(number_format(dtype)->in_files, name))
            return dtype;
    return NONE;
}

static Status read_entry(const char *path, const Json *fields, Entry *entry, Diag *diag) {
    const Json *shape = json_get(fields, "shape"), *offsets = json_get(fields, "data_offsets");
    const char *dtype = json_string_value(json_get(fields, "dtype"));
    entry->begin = natural(json_at(offsets, 0));
    entry->end = natural(json_at(offsets, 1));
    if (!dtype || !json_is_array(shape) || json_array_size(offsets) != 2 || entry->begin < 0 ||
        entry->end < entry->begin)
        return FAIL(diag, ERR_FORMAT, "%s: '%s' lacks a valid dtype, shape or data_offsets", path, entry->name);
    if (find_dtype(dtype) == NONE)
        return FAIL(diag, ERR_UNSUPPORTED, "%s: '%s' has the dtype %s, which is not supported", path, entry->name,
                    dtype);
    if (json_array_size(shape) > MAX_RANK)
        return FAIL(diag, ERR_UNSUPPORTED, "%s: '%s' is past the limit of %d axes", path, entry->name, MAX_RANK);

    Tensor *tensor = &entry->tensor;
    *tensor = (Tensor){NULL, find_dtype(dtype), (int32_t)json_array_size(shape)};
    for (int axis = 0; axis < tensor->rank; axis++)
        tensor->shape[axis] = natural(json_at(shape, (size_t)axis));
    if (tensor_count(tensor) == NONE)
        return FAIL(diag, ERR_FORMAT, "%s: the shape of '%s' is negative, or past the limit of 2^42 elements", path,
                    entry->name);
    if (tensor_bytes(tensor) != entry->end - entry->begin)
        return FAIL(diag, ERR_FORMAT,
                    "%s: '%s' is %s, which takes %" PRId64 " bytes, but its data_offsets span %" PRId64, path,
                    entry->name, tensor_type(tensor).text, tensor_bytes(tensor), entry->end - entry->begin);
    return OK;
}

static int by_offset(const void *left, const void *right) {
    const Entry *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return a->end != b->end ? (a->end < b->end ? -1 : 1) : strcmp(a->name, b->name);
}

/* The entries must cover the data exactly. */
static Status check_coverage(const char *path, const Entry *entries, size_t count, int64_t data_size, Diag *diag) {
    int64_t end = 0;
    for (const Entry *entry = entries; entry < entries + count; end = entry++->end) {
        if (entry->begin != end)
            return FAIL(diag, ERR_FORMAT, "%s: the data of '%s' %s", path, entry->name,
                        entry->begin < end ? "overlap another tensor's" : "follow a gap");
        if (entry->end > data_size)
            return FAIL(diag, ERR_FORMAT, "%s is truncated: %" PRId64 " bytes are missing, from '%s' on", path,
                        max64(entries[count - 1].end, entry->end) - data_size, entry->name);
    }
    if (end != data_size)
        return FAIL(diag, ERR_FORMAT, "%s: %" PRId64 " bytes follow the last tensor", path, data_size - end);
    return OK;
}

static Status add_entry(Tensors *tensors, Entry *entry, char *data, Diag *diag) {
    entry->tensor.data = data + entry->begin;
    if ((uintptr_t)entry->tensor.data % (uintptr_t)dtype_bytes(entry->tensor.dtype, 1) == 0)
        return tensors_put(tensors, entry->name, &entry->tensor, NULL, diag);
    TRY(tensors_allocate(tensors, entry->name, &entry->tensor, diag));
    memcpy(entry->tensor.data, data + entry->begin, (size_t)(entry->end - entry->begin));
    return OK;
}

/* A shard may repeat a tensor that the index places in another. */
typedef struct Shard {
    const Json *weight_map; /* NULL for a file on its own */
    const char *name;
} Shard;

/* The index chooses the earlier copy, and transformers takes that of the last shard. */
static Status check_later_copy(const Tensors *tensors, const char *path, const Entry *copy, const char *home,
                               const char *data, Diag *diag) {
    const Tensor *first = tensors_find(tensors, copy->name);
    if (first && first->dtype == copy->tensor.dtype && tensor_same_shape(first, &copy->tensor) &&
        (copy->begin == copy->end || !memcmp(first->data, data + copy->begin, (size_t)(copy->end - copy->begin))))
        return OK;
    return FAIL(diag, ERR_FORMAT,
                "the index places '%s' in %s, but transformers would take the other values that %s has for it; remove "
                "one of the two",
                copy->name, home, path);
}

static Status add_entries(Tensors *tensors, const char *path, Shard shard, Json *header, Entry *entries, Span data,
                          Diag *diag) {
    size_t count = 0;
    FOR_MEMBERS(member, header) {
        entries[count].name = member.key;
        if (strcmp(member.key, "__metadata__") != 0)
            TRY(read_entry(path, member.value, &entries[count++], diag));
    }
    qsort(entries, count, sizeof *entries, by_offset);
    TRY(check_coverage(path, entries, count, (int64_t)data.size, diag));
    for (size_t i = 0; i < count; i++) {
        const char *home = json_string_value(json_get(shard.weight_map, entries[i].name));
        int order = home && shard.name ? strcmp(shard.name, home) : 0;
        if (order == 0)
            TRY(add_entry(tensors, &entries[i], (char *)data.bytes, diag));
        else if (order > 0)
            TRY(check_later_copy(tensors, path, &entries[i], home, data.bytes, diag));
    }
    return OK;
}

static Status read_header_size(const char *path, const MappedFile *file, uint64_t *size, Diag *diag) {
    Span contents = {file->bytes, file->size};
    TRY(refuse_lfs_pointer(path, contents, diag));
    if (STARTS_WITH(contents, "PK\x03\x04"))
        return FAIL(diag, ERR_FORMAT, "%s is a zip archive, such as torch.save writes, and not a safetensors file",
                    path);
    if (file->size <= sizeof *size)
        return FAIL(diag, ERR_FORMAT, "%s is truncated: it has only %zu bytes", path, file->size);
    memcpy(size, file->bytes, sizeof *size);
    if (file->bytes[sizeof *size] != '{')
        return FAIL(diag, ERR_FORMAT, "%s is not a safetensors file", path);
    if (*size > file->size - sizeof *size)
        return FAIL(diag, ERR_FORMAT, "%s is truncated: it ends within its header", path);
    return OK;
}

static Status load_file(Tensors *tensors, const char *path, Shard shard, Diag *diag) {
    MappedFile file;
    uint64_t size;
    TRY(tensors_map_file(tensors, path, &file, diag));
    TRY(read_header_size(path, &file, &size, diag));
    Json *header;
    TRY(json_parse(phrase("the header of %s", path).text, (Span){file.bytes + sizeof size, size}, &header, diag));
    Entry *entries = calloc(json_member_count(header) + 1, sizeof *entries);
    Span data = {file.bytes + sizeof size + size, file.size - sizeof size - size};
    Status status = entries ? add_entries(tensors, path, shard, header, entries, data, diag) : FAIL_MEMORY(diag);
    free(entries);
    json_free(header);
    return status;
}

static Status load_shard(Tensors *tensors, const char *index_path, Shard shard, Diag *diag) {
    if (strchr(shard.name, '/') || !shard.name[strspn(shard.name, ".")])
        return FAIL(diag, ERR_FORMAT, "%s: the shard '%s' is not a file of the index's own folder", index_path,
                    shard.name);
    const char *slash = strrchr(index_path, '/');
    char *folder = strndup(index_path, slash ? (size_t)(slash + 1 - index_path) : 0);
    char *path = folder ? path_join(folder, shard.name) : NULL;
    Status status = path ? OK : FAIL_MEMORY(diag);
    if (status == OK && !path_exists(path))
        status = FAIL(diag, ERR_IO, "the shard %s is missing; %s lists it", path, index_path);
    if (status == OK)
        status = load_file(tensors, path, shard, diag);
    free(path);
    free(folder);
    return status;
}

/* A member of the weight map. */
typedef struct Placement {
    const char *tensor, *shard;
    size_t position;
} Placement;

static int by_shard(const void *left, const void *right) {
    const Placement *a = left, *b = right;
    int order = strcmp(a->shard, b->shard);
    return order ? order : (a->position > b->position) - (a->position < b->position);
}

/* In the order of their names, as transformers does. */
static Status load_in_order(Tensors *tensors, const char *path, Json *weight_map, Placement *list, Diag *diag) {
    size_t count = 0;
    FOR_MEMBERS(member, weight_map) {
        list[count] = (Placement){member.key, json_string_value(member.value), count};
        if (!list[count++].shard)
            return FAIL(diag, ERR_FORMAT, "%s: the shard of '%s' is not a file name", path, member.key);
    }
    qsort(list, count, sizeof *list, by_shard);
    for (const Placement *at = list; at < list + count; at++) {
        if (!tensors_find(tensors, at->tensor))
            TRY(load_shard(tensors, path, (Shard){weight_map, at->shard}, diag));
        if (!tensors_find(tensors, at->tensor))
            return FAIL(diag, ERR_FORMAT, "%s places '%s' in %s, which does not hold it", path, at->tensor, at->shard);
    }
    return OK;
}

static Status load_shards(Tensors *tensors, const char *path, Json *weight_map, Diag *diag) {
    if (!json_is_object(weight_map))
        return FAIL(diag, ERR_FORMAT, "%s has no \"weight_map\", so it is not a safetensors index", path);
    Placement *list = calloc(json_member_count(weight_map) + 1, sizeof *list);
    Status status = list ? load_in_order(tensors, path, weight_map, list, diag) : FAIL_MEMORY(diag);
    free(list);
    return status;
}

static Status load_index(Tensors *tensors, const char *path, Diag *diag) {
    Json *index;
    TRY(json_read_object(path, &index, diag));
    Status status = load_shards(tensors, path, json_get(index, "weight_map"), diag);
    json_free(index);
    return status;
}

Status safetensors_load(Tensors *tensors, const char *path, Diag *diag) {
    const char *extension = strrchr(path, '.');
    return extension && !strcmp(extension, ".json") ? load_index(tensors, path, diag)
                                                    : load_file(tensors, path, (Shard){0}, diag);
}
