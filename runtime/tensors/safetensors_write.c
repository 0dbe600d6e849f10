/* Writes a set of tensors as a safetensors file, straight from their memory, or one at a time as they are made. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file_watch.h"
#include "base/json.h"
#include "base/text.h"
#include "runtime/tensors/safetensors.h"

enum { WIDEST_ELEMENT = 8 };

typedef struct Contents {
    const Tensors *tensors;
    const TensorSource *source; /* or NULL */
    const NamedTensor **order;
    Span header;
} Contents;

static Json *describe(const Tensor *tensor, int64_t begin) {
    Json *shape = json_empty_array();
    for (int axis = 0; axis < tensor->rank; axis++)
        shape = json_append(shape, json_integer(tensor->shape[axis]));
    return JSON_OBJECT({"dtype", json_text(number_format(tensor->dtype)->in_files)}, {"shape", shape},
                       {"data_offsets", JSON_ARRAY(json_integer(begin), json_integer(begin + tensor_bytes(tensor)))});
}

static Status check_storable(const NamedTensor *item, Diag *diag) {
    if (item->tensor.on_device)
        return FAIL(diag, ERR_TENSOR, "cannot store '%s': it is on a GPU", item->name);
    if (!dtype_is_public(item->tensor.dtype))
        return FAIL(diag, ERR_UNSUPPORTED, "cannot store '%s': files do not have the type %s", item->name,
                    dtype_names[item->tensor.dtype]);
    int64_t valid = text_valid_size((Span){item->name, strlen(item->name)});
    if (valid == NONE)
        return FAIL_MEMORY(diag);
    if (item->name[valid] || !strcmp(item->name, "__metadata__"))
        return FAIL(diag, ERR_TENSOR, "cannot store '%s': the name is reserved or not UTF-8", item->name);
    return OK;
}

/* Wider types go first, so that every tensor is aligned in the file. */
static Status list_tensors(const Tensors *tensors, Json **header, const NamedTensor **order, Diag *diag) {
    int64_t offset = 0;
    for (int size = WIDEST_ELEMENT; size; size /= 2)
        for (size_t i = 0; i < tensors->count; i++) {
            const NamedTensor *item = &tensors->items[i];
            if (dtype_bytes(item->tensor.dtype, 1) != size)
                continue;
            TRY(check_storable(item, diag));
            *header = json_with(*header, item->name, describe(&item->tensor, offset));
            *order++ = item;
            offset += tensor_bytes(&item->tensor);
        }
    return OK;
}

/* A file that the tensor lies in gets its pages back, so that a copy needs no memory for all of it. */
static Status write_tensor(const Contents *c, const NamedTensor *item, OpenFile file, Diag *diag) {
    Span span = {item->tensor.data, (size_t)tensor_bytes(&item->tensor)};
    if (!span.bytes && c->source)
        TRY(c->source->make(c->source->context, item, &span.bytes, diag));
    TRY(file_write(file, span, diag));
    file_watch_evict(span.bytes, (int64_t)span.size);
    return OK;
}

static Status write_contents(const void *context, OpenFile file, Diag *diag) {
    const Contents *c = context;
    uint64_t padded = (uint64_t)round_up((int64_t)c->header.size, WIDEST_ELEMENT);
    TRY(file_write(file, (Span){&padded, sizeof padded}, diag));
    TRY(file_write(file, c->header, diag));
    TRY(file_write(file, (Span){"        ", padded - c->header.size}, diag));
    const NamedTensor *last = c->source ? c->source->finished_last : NULL;
    int64_t offset = (int64_t)(sizeof padded + padded), place_of_last = 0;
    for (size_t i = 0; i < c->tensors->count; offset += tensor_bytes(&c->order[i++]->tensor)) {
        TRY(write_tensor(c, c->order[i], file, diag));
        place_of_last = c->order[i] == last ? offset : place_of_last;
    }
    if (!last)
        return OK;
    TRY(file_seek(file, place_of_last, diag));
    return write_tensor(c, last, file, diag);
}

static Status stage_contents(Contents c, const char *path, Json **header, StagedFile *staged, Diag *diag) {
    TRY(list_tensors(c.tensors, header, c.order, diag));
    char *text = json_print(*header, JSON_COMPACT);
    if (!text)
        return FAIL_MEMORY(diag);
    c.header = (Span){text, strlen(text)};
    const char *limit = json_limit_passed(c.header);
    Status status =
        limit ? FAIL(diag, ERR_TENSOR, "cannot write %s: the header would be past the limit of %s", path, limit)
              : file_stage_by(path, write_contents, &c, staged, diag);
    free(text);
    return status;
}

bool is_safetensors(const char *path) {
    struct stat info;
    int descriptor = !stat(path, &info) && S_ISREG(info.st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (descriptor < 0)
        return false;
    char start[9];
    bool matches = read(descriptor, start, sizeof start) == sizeof start && !memcmp(start + 4, "\0\0\0\0{", 5);
    close(descriptor);
    return matches;
}

Status safetensors_stage_from(const Tensors *tensors, const TensorSource *source, const char *mark, const char *path,
                              StagedFile *staged, Diag *diag) {
    TRY(tensors_check_files(tensors, diag));
    if (!is_safetensors(path)) /* tensors may replace tensors, as in a loop of checkpoints */
        TRY(file_guard_check_kept(&tensors->inputs, path, diag));
    /* transformers asks for the format. */
    Json *metadata = JSON_OBJECT({"format", json_text("pt")});
    Json *header = JSON_OBJECT({"__metadata__", mark ? json_with(metadata, "fuse8", json_text(mark)) : metadata});
    Contents c = {tensors, source, calloc(tensors->count + 1, sizeof(NamedTensor *))};
    Status status = c.order ? stage_contents(c, path, &header, staged, diag) : FAIL_MEMORY(diag);
    free(c.order);
    json_free(header);
    return status;
}

Status safetensors_stage(const Tensors *tensors, const char *path, StagedFile *staged, Diag *diag) {
    return safetensors_stage_from(tensors, NULL, NULL, path, staged, diag);
}

bool safetensors_has_mark(const MappedFile *file, const char *mark) {
    Phrase start = phrase("{\"__metadata__\":{\"format\":\"pt\",\"fuse8\":\"%s\"}", mark);
    size_t length = strlen(start.text);
    return file->size >= sizeof(uint64_t) + length && !memcmp(file->bytes + sizeof(uint64_t), start.text, length);
}
