#include "frontend/import.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "base/names.h"

extern const char embedded_llama_f8[];

enum { MAX_SETTINGS = 16, DEFAULT_SEQ_BOUND = 512 };

/* Gives the line of the bundled spec that starts with `declaration` a new value. */
typedef struct Setting {
    const char *declaration;
    Phrase value;
} Setting;

/* After the first error nothing more is reported, so callers check only at the end. */
typedef struct Importer {
    const char *path;
    const json_t *config;
    Diag *diag;
    Status status;
    Setting settings[MAX_SETTINGS];
    int count;
} Importer;

static void refuse(Importer *im, Status status, Phrase why) {
    if (im->status == OK)
        diag_report(im->diag, im->status = status, "%s: %s", im->path, why.text);
}

static void set(Importer *im, const char *declaration, Phrase value) {
    im->settings[im->count++] = (Setting){declaration, value};
}

/* A null is as good as absent. */
static const json_t *member(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static long long read_size(Importer *im, const char *key, long long otherwise) {
    const json_t *value = member(im->config, key);
    long long size = value ? json_integer_value(value) : otherwise;
    if (size > 0 && size <= INT32_MAX)
        return size;
    refuse(im, ERR_FORMAT, phrase(value ? "\"%s\" must be a positive integer" : "\"%s\" is missing", key));
    return 1;
}

static double read_number(Importer *im, const json_t *object, const char *key, double otherwise) {
    const json_t *value = member(object, key);
    if (value && !json_is_number(value))
        refuse(im, ERR_FORMAT, phrase("\"%s\" must be a number", key));
    return value ? json_number_value(value) : otherwise;
}

static const char *read_text(Importer *im, const json_t *object, const char *key, const char *otherwise) {
    const json_t *value = member(object, key);
    if (value && !json_is_string(value))
        refuse(im, ERR_FORMAT, phrase("\"%s\" must be a string", key));
    return json_is_string(value) ? json_string_value(value) : otherwise;
}

static void set_flag(Importer *im, const char *declaration, const char *key) {
    const json_t *value = member(im->config, key);
    if (value && !json_is_boolean(value))
        refuse(im, ERR_FORMAT, phrase("\"%s\" must be true or false", key));
    set(im, declaration, phrase(json_is_true(value) ? "true" : "false"));
}

/* Written so that it reads back as the same float, and never as an integer. */
static void set_number(Importer *im, const char *declaration, double value) {
    Phrase text = phrase_of_number(value);
    phrase_append(&text, "%s", strpbrk(text.text, ".e") ? "" : ".0");
    set(im, declaration, text);
}

static void require_text(Importer *im, const json_t *object, const char *key, const char *supported) {
    const char *value = read_text(im, object, key, supported);
    if (strcmp(value, supported) != 0)
        refuse(im, ERR_UNSUPPORTED, phrase("\"%s\" is \"%s\", and only \"%s\" is supported", key, value, supported));
}

static void import_dtype(Importer *im) {
    static const char *const torch_names[] = {"float32", "bfloat16", "float16", NULL};
    static const char *const our_names[] = {"f32", "bf16", "f16"};
    const char *name = read_text(im, im->config, "dtype", read_text(im, im->config, "torch_dtype", "float32"));
    int index = names_find(torch_names, name);
    if (index == NONE)
        refuse(im, ERR_UNSUPPORTED, phrase("the dtype is \"%s\", and must be %s", name, names_list(torch_names).text));
    else
        set(im, "const dtype = ", phrase("%s", our_names[index]));
}

/* The settings stand at the top level, under "rope_scaling" or under "rope_parameters", by the writer's age. */
static void import_rope(Importer *im) {
    const json_t *places[] = {im->config, member(im->config, "rope_scaling"), member(im->config, "rope_parameters")};
    double theta = 10000;
    for (int i = 0; i < COUNT_OF(places); i++) {
        theta = read_number(im, places[i], "rope_theta", theta);
        require_text(im, places[i], "rope_type", "default");
        if (i > 0)
            require_text(im, places[i], "type", "default");
        if (read_number(im, places[i], "partial_rotary_factor", 1) != 1)
            refuse(im, ERR_UNSUPPORTED, phrase("\"partial_rotary_factor\" other than 1 is not supported"));
    }
    set_number(im, "const theta = ", theta);
}

static void import_llama(Importer *im) {
    if (!member(im->config, "model_type"))
        refuse(im, ERR_FORMAT, phrase("\"model_type\" is missing"));
    require_text(im, im->config, "model_type", "llama");
    require_text(im, im->config, "hidden_act", "silu");

    long long hidden = read_size(im, "hidden_size", 0), heads = read_size(im, "num_attention_heads", 0);
    set(im, "const hidden = ", phrase("%lld", hidden));
    set(im, "const heads = ", phrase("%lld", heads));
    set(im, "const vocab = ", phrase("%lld", read_size(im, "vocab_size", 0)));
    set(im, "const ffn = ", phrase("%lld", read_size(im, "intermediate_size", 0)));
    set(im, "const depth = ", phrase("%lld", read_size(im, "num_hidden_layers", 0)));
    set(im, "const kv_heads = ", phrase("%lld", read_size(im, "num_key_value_heads", heads)));
    set(im, "const head_size = ", phrase("%lld", read_size(im, "head_dim", hidden / heads)));
    long long positions = read_size(im, "max_position_embeddings", DEFAULT_SEQ_BOUND);
    set(im, "dim seq <= ", phrase("%lld", (long long)min64(positions, DEFAULT_SEQ_BOUND)));
    set_number(im, "const eps = ", read_number(im, im->config, "rms_norm_eps", 1e-6));
    set_flag(im, "const attention_bias = ", "attention_bias");
    set_flag(im, "const mlp_bias = ", "mlp_bias");
    set_flag(im, "const tied_head = ", "tie_word_embeddings");
    import_dtype(im);
    import_rope(im);
}

static char *apply_settings(const Importer *im, const char *spec) {
    size_t capacity = strlen(spec) + (size_t)im->count * sizeof(Phrase) + 2, used = 0;
    char *text = malloc(capacity);
    while (text && *spec) {
        int length = (int)strcspn(spec, "\n"), kept = length;
        const char *value = "";
        for (const Setting *setting = im->settings; setting < im->settings + im->count; setting++)
            if (!strncmp(spec, setting->declaration, strlen(setting->declaration))) {
                kept = (int)strlen(setting->declaration);
                value = setting->value.text;
            }
        used += (size_t)snprintf(text + used, capacity - used, "%.*s%s\n", kept, spec, value);
        spec += length + (spec[length] == '\n');
    }
    return text;
}

static Status import_config(const char *path, char **text, Promised *promised, Diag *diag) {
    json_t *config;
    TRY(json_read_object(path, &config, diag));
    Importer im = {path, config, diag};
    import_llama(&im);
    if (im.status == OK)
        im.status = quantization_read(config, path, promised, diag);
    json_decref(config);
    TRY(im.status);
    *text = apply_settings(&im, embedded_llama_f8);
    return *text ? OK : FAIL_MEMORY(diag);
}

Status import_folder(const char *folder, char **text, Promised *promised, Diag *diag) {
    if (!path_is_folder(folder))
        return FAIL(diag, ERR_IO, "%s is not a folder", folder);
    char *path = path_join(folder, "config.json");
    Status status = path ? import_config(path, text, promised, diag) : FAIL_MEMORY(diag);
    free(path);
    return status;
}
