#include "hf/load/load.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

#include "hf/load/conversions.h"
#include "hf/load/folder_guard.h"
#include "hf/load/quantization.h"
#include "runtime/tensors/checksums.h"
#include "runtime/tensors/fp8_layout.h"
#include "runtime/tensors/overlay.h"
#include "runtime/tensors/pretrained.h"
#include "runtime/tensors/safetensors.h"

/* ---- The file */

static Status explain_absence(const char *folder, Absence *absence, Diag *diag) {
    static const char *const other_forms[] = {"model*.safetensors*", "pytorch_model*", "consolidated*", "tf_model*",
                                              "flax_model*",         "*.gguf",         "*.onnx",        NULL};
    static const char lack[] = "has neither model.safetensors nor model.safetensors.index.json";
    DIR *listing = opendir(folder);
    if (!listing)
        return fail_errno(diag, "read", folder);
    const struct dirent *entry = readdir(listing);
    while (entry && !matches_any(other_forms, entry->d_name))
        entry = readdir(listing);
    Status status = entry ? FAIL(diag, ERR_UNSUPPORTED, "%s %s, and its weights cannot be read from %s", folder, lack,
                                 entry->d_name)
                          : FAIL(diag, ERR_TENSOR, "%s %s", folder, lack);
    *absence = entry ? ABSENCE_OF_SAFETENSORS : ABSENCE_OF_WEIGHTS;
    closedir(listing);
    return status;
}

static Status find_named_file(const char *folder, const char *name, char **path, Diag *diag) {
    static const char *const forms[] = {"*.safetensors", "*.safetensors.index.json", NULL};
    static const char *const outside[] = {"/*", "../*", "*/../*", NULL};
    if (!name || !matches_any(forms, name) || matches_any(outside, name))
        return FAIL(diag, ERR_FORMAT,
                    "%s: \"transformers_weights\" in config.json must name a safetensors file or index in the folder",
                    folder);
    *path = path_join(folder, name);
    return *path ? OK : FAIL_MEMORY(diag);
}

/* NULL if it is not there. */
static Status find_file(const char *folder, const char *name, char **path, Diag *diag) {
    *path = path_join(folder, name);
    if (!*path)
        return FAIL_MEMORY(diag);
    if (!path_exists(*path)) {
        free(*path);
        *path = NULL;
    }
    return OK;
}

Status refuse_adapter_as_model(const char *folder, Diag *diag) {
    char *path;
    TRY(find_file(folder, "adapter_config.json", &path, diag));
    if (!path)
        return OK;
    free(path);
    return FAIL(diag, ERR_UNSUPPORTED,
                "%s has an adapter_config.json; give the model that it adapts, and this folder as its adapter", folder);
}

/* The file or index that transformers would load. `config` may be NULL. */
static Status find_weights(const char *folder, const Json *config, char **path, Absence *absence, Diag *diag) {
    TRY(refuse_adapter_as_model(folder, diag));
    const Json *named = json_get(config, "transformers_weights");
    if (named)
        return find_named_file(folder, json_string_value(named), path, diag);
    TRY(find_file(folder, "model.safetensors", path, diag));
    if (!*path)
        TRY(find_file(folder, "model.safetensors.index.json", path, diag));
    return *path ? OK : explain_absence(folder, absence, diag);
}

/* ---- Names */

static bool ties_head(const Json *config, const Naming *naming) {
    const Json *tied = json_get(config, "tie_word_embeddings");
    return json_is_boolean(tied) ? json_is_true(tied) : naming->ties_by_default;
}

/* The table ends up under its own name alone. A copy that stayed would untie the head as soon as a caller replaced the
 * table. */
static Status rename_as_params(Tensors *tensors, const Json *config, Diag *diag) {
    TRY(convert_tensors(tensors, config, diag));
    const Naming *naming = naming_of(config);
    if (!naming)
        return OK;
    TRY(pretrained_rename(tensors, naming, ties_head(config, naming), diag));
    if (ties_head(config, naming) && pretrained_has_copied_head(tensors, naming))
        tensors_remove(tensors, naming->head);
    return OK;
}

/* What is loaded over a folder's tensors takes their names. A tied model's table also stands for its head, so the
 * earlier head must not stay. */
static Status prepare_overlay(Tensors *tensors, Tensors *loaded, Diag *diag) {
    if (!loaded->model_config)
        TRY(convert_tensors(loaded, tensors->model_config, diag));
    TRY(pretrained_match_names(loaded, tensors, diag));
    const Naming *naming = naming_of(loaded->model_config);
    if (naming && ties_head(loaded->model_config, naming) && pretrained_find_table(loaded, naming) &&
        !tensors_find(loaded, naming->head) && tensors_find(tensors, naming->head))
        tensors_remove(tensors, naming->head);
    return OK;
}

/* ---- Loading */

/* The tensors load whatever the config says, or if there is none: it is for the compiler to refuse one. */
static Status read_config(Tensors *tensors, const char *folder, Json **config, Diag *diag) {
    char *path = path_join(folder, "config.json");
    Diag ignored;
    diag_init(&ignored);
    *config = NULL;
    Status status = path ? json_read_object(path, config, &ignored) : ERR_MEMORY;
    if (status == OK)
        status = quantization_complete(folder, config, &ignored);
    if (status == OK)
        status = quantization_read(*config, path, &tensors->promised, &ignored);
    tensors->config = tensors->promised.scales ? json_share(*config) : NULL;
    free(path);
    return status == ERR_MEMORY ? FAIL_MEMORY(diag) : OK;
}

static Status load_folder(Tensors *tensors, const char *folder, Absence *absence, Diag *diag) {
    TRY(guard_model_folder(folder, diag));
    TRY(read_config(tensors, folder, &tensors->model_config, diag));
    char *path = NULL;
    TRY(find_weights(folder, tensors->model_config, &path, absence, diag));
    Status status = safetensors_load(tensors, path, diag);
    free(path);
    return status == OK ? rename_as_params(tensors, tensors->model_config, diag) : status;
}

/* A file that is named as transformers names it belongs to the config beside it. Any other may lie beside the config of
 * something else. */
static const char *standard_name(const char *path) {
    static const char *const names[] = {"model.safetensors*", "model-*-of-*.safetensors", NULL};
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    return matches_any(names, name) ? name : NULL;
}

char *folder_of_weights(const char *path, const char *model) {
    const char *name = standard_name(path);
    if (!name || path_is_folder(path) || (model && path_is_folder(model)))
        return strdup(path);
    return name > path ? strndup(path, (size_t)(name - path)) : strdup(".");
}

static Status load_without_folder(Tensors *tensors, const char *path, Diag *diag) {
    TRY(safetensors_load(tensors, path, diag));
    const char *name = standard_name(path);
    bool has_codes = false;
    for (size_t i = 0; i < tensors->count; i++)
        has_codes |= dtype_is_fp8(tensors->items[i].tensor.dtype) || tensors->items[i].tensor.dtype == DTYPE_U8;
    if (!has_codes || !name)
        return OK;
    char *folder = strndup(path, (size_t)(name - path));
    Json *config = NULL;
    Status status = folder ? read_config(tensors, folder, &config, diag) : FAIL_MEMORY(diag);
    if (status == OK && tensors->config)
        status = convert_tensors(tensors, config, diag);
    json_free(config);
    free(folder);
    return status;
}

static Status remove_outdated_scales(Tensors *tensors, const Tensors *loaded, Diag *diag) {
    bool *marks = calloc(tensors->count + 1, sizeof *marks);
    if (!marks)
        return FAIL_MEMORY(diag);
    for (size_t i = 0; i < tensors->count; i++) {
        const char *name = tensors->items[i].name;
        marks[i] = !tensors_find(loaded, name) && overlay_outdates(tensors, loaded, name);
    }
    tensors_remove_marked(tensors, marks);
    free(marks);
    return OK;
}

static Status merge(Tensors *tensors, Tensors *loaded, bool are_given, Diag *diag) {
    if (naming_of(tensors->model_config))
        TRY(prepare_overlay(tensors, loaded, diag));
    TRY(remove_outdated_scales(tensors, loaded, diag));
    size_t earlier = tensors->count;
    TRY(tensors_take(tensors, loaded, diag));
    for (size_t i = 0; i < loaded->count; i++) {
        NamedTensor *item = (NamedTensor *)tensors_find_named(tensors, loaded->items[i].name);
        item->replaces_codes = false; /* any scale that is left is its own */
        item->is_given = are_given;
        item->is_added = are_given && (item->is_added || item >= tensors->items + earlier);
    }
    return OK;
}

Status overlay_weights(Tensors *tensors, Tensors *given, Diag *diag) {
    return tensors == given ? FAIL(diag, ERR_ARGUMENT, "a set cannot be put over itself")
                            : merge(tensors, given, true, diag);
}

/* It is verified as it comes, since a later file may replace some of its tensors. */
static Status verify_checkpoint(const Tensors *loaded, const char *path, Diag *diag) {
    Diag cause;
    diag_init(&cause);
    Status status = checkpoint_has_checksums(loaded) ? checksums_verify(loaded, false, &cause) : OK;
    return status == OK ? OK : FAIL(diag, status, "%s: %s", path, cause.message);
}

/* `absence` is NULL unless the path is a folder. */
static Status load(Tensors *tensors, const char *path, Absence *absence, bool are_given, Diag *diag) {
    Tensors *loaded;
    TRY(tensors_create(&loaded, diag));
    FileGuard inputs;
    file_guard_begin(&inputs);
    Status status = absence ? load_folder(loaded, path, absence, diag) : load_without_folder(loaded, path, diag);
    if (status == OK)
        status = file_guard_keep(&inputs, &tensors->inputs, diag);
    file_guard_end(&inputs);
    if (status == OK && are_given)
        status = verify_checkpoint(loaded, path, diag);
    if (status == OK)
        status = merge(tensors, loaded, are_given, diag);
    tensors_destroy(loaded);
    return status;
}

Status load_weights(Tensors *tensors, const char *path, Diag *diag) {
    Absence absence;
    return load(tensors, path, path_is_folder(path) ? &absence : NULL, false, diag);
}

Status load_given_weights(Tensors *tensors, const char *path, Diag *diag) {
    Absence absence;
    return load(tensors, path, path_is_folder(path) ? &absence : NULL, true, diag);
}

Status load_folder_weights(Tensors *tensors, const char *folder, Absence *absence, Diag *diag) {
    *absence = ABSENCE_NONE;
    return load(tensors, folder, absence, false, diag);
}

/* A config of an unknown family may have the key of any. */
ContextLimit context_limit_of(const Json *config) {
    const Naming *own = naming_of(config);
    const Json *model = own && own->within ? json_get(config, own->within) : config;
    for (const Naming *naming = namings; model_types[naming - namings]; naming++)
        for (const char *const *key = naming->context_keys; *key && (!own || own == naming); key++)
            if (json_get(model, *key))
                return (ContextLimit){json_integer_value(json_get(model, *key)), *key};
    return (ContextLimit){own ? own->default_context : 0};
}
