#include "hf/import.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/link.h"
#include "hf/load/load.h"
#include "hf/load/quantization.h"
#include "hf/settings.h"
#include "runtime/tensors/pretrained.h"

typedef struct Importer {
    Import import;
    char **spec;
    Diag *diag;
} Importer;

static StoredModel survey(const Tensors *weights, const Naming *naming) {
    StoredModel stored = {DTYPE_F32, .lacks_body = tensors_find(weights, naming->table)};
    /* A folder may hold a tied table as its head, which loading renames only for a bundled family. */
    bool lacks_table = weights->model_config && !pretrained_find_table(weights, naming);
    stored.has_own_head =
        tensors_find(weights, naming->head) && !lacks_table && !pretrained_has_copied_head(weights, naming);
    const char *first = NULL;
    for (const NamedTensor *item = weights->items; item < weights->items + weights->count; item++) {
        bool is_weight = dtype_is_wide(item->tensor.dtype) && !fnmatch("*.weight", item->name, 0);
        if (is_weight && (!first || strcmp(item->name, first) < 0)) {
            first = item->name;
            stored.dtype = item->tensor.dtype;
        }
    }
    return stored;
}

const char *next_line(const char *text) {
    text += strcspn(text, "\n");
    return text + (*text == '\n');
}

/* Where the value of this const or dim starts; NULL if no line declares it. */
static const char *find_value(const char *spec, const char *name) {
    Phrase starts[] = {phrase("const %s = ", name), phrase("dim %s <= ", name)};
    for (const char *line = spec; *line; line = next_line(line))
        for (int i = 0; i < COUNT_OF(starts); i++)
            if (!strncmp(line, starts[i].text, strlen(starts[i].text)))
                return line + strlen(starts[i].text);
    return NULL;
}

static size_t value_length(const char *value) {
    size_t length = strcspn(value, "#\n");
    while (length && value[length - 1] == ' ')
        length--;
    return length;
}

Span declared_value(const char *spec, const char *name) {
    const char *value = find_value(spec, name);
    return (Span){value, value ? value_length(value) : 0};
}

/* `old` is a value in the spec. */
static const char *with_value(Arena *arena, const char *spec, const char *old, const char *text) {
    return arena_format(arena, "%.*s%s%s", (int)(old - spec), spec, text, old + value_length(old));
}

/* The serving spec does not know whether a family has rope. */
static const char *with_refill(Arena *arena, const char *spec) {
    const char *refill = find_value(spec, "refill_after");
    return refill && find_value(spec, "refill_length") ? with_value(arena, spec, refill, "refill_length") : spec;
}

static Status apply_setting(Arena *arena, const Mapping *mapping, Setting setting, const char **spec, Diag *diag) {
    const char *old = find_value(*spec, setting.entry->name);
    if (!old)
        return FAIL(diag, ERR_FORMAT, "%s is no const or dim of %s", setting.entry->place, mapping->spec);
    if (setting.text)
        *spec = with_value(arena, *spec, old, setting.text);
    return OK;
}

/* A spec of the user's own lies where the mapping's path says. */
static Status link_family(Arena *arena, const Mapping *mapping, const char *entry, const char **spec, Diag *diag) {
    const char *root = arena_format(arena, "import \"%s\"%s", mapping->spec,
                                    entry ? arena_format(arena, "\nimport \"" BUNDLED_PREFIX "%s\"", entry) : "");
    Linked linked;
    TRY(link_spec(arena, (SourceFile){mapping->file.name, root}, true, &linked, diag));
    *spec = linked.text;
    return OK;
}

static Status write_spec(Arena *arena, const Mapping *mapping, void *context) {
    const Importer *im = context;
    const Import *import = &im->import;
    Settings settings;
    TRY(find_settings(mapping, (Config){arena, import->path, import->config, im->diag},
                      survey(import->weights, &mapping->naming), &settings));
    const char *spec = import->base;
    if (!spec)
        TRY(link_family(arena, mapping, import->entry, &spec, im->diag));
    for (int i = 0; i < settings.count; i++)
        TRY(apply_setting(arena, mapping, settings.items[i], &spec, im->diag));
    *im->spec = strdup(import->entry ? with_refill(arena, spec) : spec);
    return *im->spec ? OK : FAIL_MEMORY(im->diag);
}

Status import_config(Import import, char **spec, Promised *promised, Diag *diag) {
    TRY(find_mapping(import.path, import.config, &import.family, diag));
    TRY(quantization_read(import.config, import.path, promised, diag));
    return with_mapping(import.family, write_spec, &(Importer){import, spec, diag}, diag);
}

static Status import_for_weights(const char *folder, Import import, char **spec, Promised *promised, Diag *diag) {
    char *path = path_join(folder, "config.json");
    Json *config = NULL;
    Status status = !path ? FAIL_MEMORY(diag) : path_exists(path) ? OK : refuse_adapter_as_model(folder, diag);
    if (status == OK)
        status = json_read_object(path, &config, diag);
    if (status == OK)
        status = quantization_complete(folder, &config, diag);
    import.path = path;
    import.config = config;
    if (status == OK)
        status = import_config(import, spec, promised, diag);
    json_free(config);
    free(path);
    return status;
}

Status import_folder(const char *folder, Import import, char **spec, Promised *promised, Diag *diag) {
    TRY(tensors_check_files(import.weights, diag));
    if (!path_is_folder(folder))
        return FAIL(diag, ERR_IO, "%s is not a folder%s", folder,
                    path_exists(folder) ? "; give the model's folder" : "");
    if (import.weights)
        return import_for_weights(folder, import, spec, promised, diag);
    Tensors *own;
    TRY(tensors_create(&own, diag));
    import.weights = own;
    Diag ignored;
    diag_init(&ignored);
    Status status = load_weights(own, folder, &ignored) == ERR_MEMORY
                        ? FAIL_MEMORY(diag)
                        : import_for_weights(folder, import, spec, promised, diag);
    tensors_destroy(own);
    return status;
}
