#include "hf/export_output.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/checksum.h"
#include "base/file_watch.h"
#include "hf/model_folder.h"
#include "runtime/tensors/safetensors.h"

typedef struct Output {
    const char *folder, *path;
    Diag *diag;
} Output;

static Status find_in(const char *folder, const char *name, bool *found, Diag *diag) {
    char *path = path_join(folder, name);
    if (!path)
        return FAIL_MEMORY(diag);
    *found = path_exists(path);
    free(path);
    return OK;
}

static Status map_in(const char *folder, const char *name, MappedFile *file, Diag *diag) {
    char *path = path_join(folder, name);
    Status status = path ? file_map_output(path, file, diag) : FAIL_MEMORY(diag);
    free(path);
    return status;
}

/* Fine-tunes of one model differ in nothing but their weights. A folder with none to read is known by its path. */
static Status identify_source(Output o, const Tensors *own, uint64_t *crc) {
    *crc = 0;
    for (size_t i = 0; i < own->count; i++) {
        const NamedTensor *item = &own->items[i];
        *crc +=
            crc64_extend(crc64(item->name, strlen(item->name)), item->tensor.data, (size_t)tensor_bytes(&item->tensor));
        file_watch_evict(item->tensor.data, tensor_bytes(&item->tensor));
    }
    if (own->count)
        return OK;
    char real[PATH_MAX];
    if (!realpath(o.folder, real))
        return fail_errno(o.diag, "read", o.folder);
    *crc = crc64(real, strlen(real));
    return OK;
}

/* It tells which companions the folder has, so that no export leaves a stale one for another with this mark. It also
 * tells the output's name: a folder that was renamed, as a training run's is once it is whole, is meant to be kept. */
static Status make_mark(Output o, const Tensors *own, const Json *config, Phrase *mark) {
    char real[PATH_MAX];
    if (!realpath(o.path, real))
        return fail_errno(o.diag, "write", o.path);
    const char *name = strrchr(real, '/');
    unsigned companions = 0;
    for (int i = 0; needed_companions[i]; i++) {
        bool found;
        TRY(find_in(o.folder, needed_companions[i], &found, o.diag));
        companions |= (unsigned)found << i;
    }
    uint64_t source;
    TRY(identify_source(o, own, &source));
    char *text = json_print(config, JSON_COMPACT);
    if (!text)
        return FAIL_MEMORY(o.diag);
    *mark = phrase("export-%016" PRIx64 "-%x", crc64_extend(source, text, strlen(text)) ^ crc64(name, strlen(name)),
                   companions);
    free(text);
    return OK;
}

static Status refuse(Output o, const char *name) {
    return FAIL(o.diag, ERR_IO,
                "cannot write %s: it has a %s that is not as an export of %s left it there; move that away, or choose "
                "a new folder",
                o.path, name, o.folder);
}

static Status check_no_weights(Output o) {
    static const char *const names[] = {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
                                        "pytorch_model.bin.index.json", "adapter_config.json"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        bool found;
        TRY(find_in(o.path, names[i], &found, o.diag));
        if (found)
            return refuse(o, names[i]);
    }
    return OK;
}

static Status check_same_json(Output o, Span found, const Json *config) {
    Diag ignored;
    diag_init(&ignored);
    Json *old;
    Status status = json_parse(o.path, found, &old, &ignored);
    if (status != OK)
        return status == ERR_MEMORY ? FAIL_MEMORY(o.diag) : refuse(o, "config.json");
    char *was = json_print(old, JSON_COMPACT), *is = json_print(config, JSON_COMPACT);
    status = !was || !is ? FAIL_MEMORY(o.diag) : strcmp(was, is) != 0 ? refuse(o, "config.json") : OK;
    free(was);
    free(is);
    json_free(old);
    return status;
}

static Status check_config(Output o, const Json *config) {
    MappedFile file;
    TRY(map_in(o.path, "config.json", &file, o.diag));
    Status status = file.size ? check_same_json(o, (Span){file.bytes, file.size}, config) : OK;
    file_unmap(&file);
    return status;
}

static Status check_companion(const char *from, const char *to, const char *name, Diag *diag) {
    Output o = {from, to, diag};
    bool is_there, is_copied;
    TRY(find_in(o.path, name, &is_there, o.diag));
    if (!is_there)
        return OK;
    TRY(find_in(o.folder, name, &is_copied, o.diag));
    MappedFile old = {0}, new = {0};
    Status status = is_copied ? map_in(o.path, name, &old, o.diag) : refuse(o, name);
    if (status == OK)
        status = map_in(o.folder, name, &new, o.diag);
    if (status == OK && (old.size != new.size || (old.size && memcmp(old.bytes, new.bytes, old.size) != 0)))
        status = refuse(o, name);
    file_unmap(&old);
    file_unmap(&new);
    return status;
}

/* Visits the output's own templates, since one that the folder lacks would stay beside the new weights. */
static Status check_template_of_output(const char *output, const char *folder, const char *name, Diag *diag) {
    return check_companion(folder, output, name, diag);
}

Status export_check_output(const char *folder, const Tensors *own, const Json *config, const char *output, Phrase *mark,
                           Diag *diag) {
    TRY(model_folder_check_apart(folder, output, diag));
    Output o = {folder, output, diag};
    TRY(make_mark(o, own, config, mark));
    MappedFile weights;
    TRY(map_in(output, "model.safetensors", &weights, diag));
    bool is_earlier_export = safetensors_has_mark(&weights, mark->text);
    file_unmap(&weights);
    if (!is_earlier_export)
        TRY(check_no_weights(o));

    /* The weights are written last, so an export that failed may have left any of the rest. */
    TRY(check_config(o, config));
    for (int i = 0; !is_earlier_export && needed_companions[i]; i++)
        TRY(check_companion(folder, output, needed_companions[i], diag));
    if (!is_earlier_export)
        TRY(model_folder_visit_templates(output, folder, check_template_of_output, diag));
    return model_folder_visit_companions(folder, output, check_companion, diag);
}
