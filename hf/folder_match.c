#include "hf/folder_match.h"

#include <stdlib.h>
#include <string.h>

#include "hf/import.h"
#include "hf/mapping.h"
#include "hf/stored.h"
#include "runtime/tensors/pretrained.h"

typedef struct Match {
    const Plan *plan;
    const char *folder; /* for messages */
    bool is_for_export; /* then -D counts as a difference; otherwise it is the caller's choice */
    Diag *diag;
    char *spec; /* the folder's */
} Match;

/* NULL if there is no such const. */
static const char *value_in(Arena *arena, const char *spec, const char *name) {
    Span value = declared_value(spec, name);
    return value.bytes ? arena_string(arena, value.bytes, value.size) : NULL;
}

static const char *unquoted(Arena *arena, const char *value) {
    return *value == '"' ? arena_string(arena, value + 1, strcspn(value + 1, "\"")) : value;
}

static bool values_agree(Arena *arena, const char *a, const char *b) {
    char *a_end, *b_end;
    bool are_equal_numbers = strtod(a, &a_end) == strtod(b, &b_end) && !*a_end && !*b_end;
    return are_equal_numbers || !strcmp(unquoted(arena, a), unquoted(arena, b));
}

/* A family's spec ends with a layer of the family's name. */
static Phrase family_of(const char *spec) {
    const char *name = "";
    for (const char *line = spec; (line = strstr(line, "\nlayer "));)
        name = line += strlen("\nlayer ");
    return phrase("%.*s", (int)strcspn(name, "("), name);
}

/* A plan of an earlier release may lack a const. */
static Phrase list_differences(Arena *arena, const Mapping *mapping, const Match *m) {
    Phrase family = family_of(m->spec), list = {""};
    if (!strstr(m->plan->source.spec, phrase("\nlayer %s(", family.text).text))
        return phrase("model_type is %s there", family.text);
    int unlisted = 0;
    for (const char *line = m->spec; *line; line = next_line(line)) {
        if (strncmp(line, "const ", strlen("const ")) != 0)
            continue;
        const char *start = line + strlen("const ");
        Phrase name = phrase("%.*s", (int)strcspn(start, " "), start);
        const char *theirs = value_in(arena, m->spec, name.text),
                   *declared = value_in(arena, m->plan->source.spec, name.text),
                   *defined = options_defined(&m->plan->options, name.text), *ours = defined ? defined : declared;
        if (words_match(mapping->free_consts, name.text) || !theirs || !declared || (defined && !m->is_for_export) ||
            values_agree(arena, ours, theirs))
            continue;
        if (strlen(list.text) > sizeof list.text / 2)
            unlisted++;
        else
            phrase_append(&list, "%s%s is %.24s there and %.24s %s", *list.text ? ", " : "", name.text, theirs, ours,
                          defined ? "by -D" : "in the plan");
    }
    if (unlisted)
        phrase_append(&list, ", and %d more", unlisted);
    return list;
}

static Status refuse_differences(Arena *arena, const Mapping *mapping, void *context) {
    const Match *m = context;
    Phrase differences = list_differences(arena, mapping, m);
    if (!*differences.text)
        return OK;
    if (m->is_for_export)
        return FAIL(m->diag, ERR_UNSUPPORTED,
                    "the exported model would have the config.json of %s, and so not be the one that was trained: "
                    "%s; set that in config.json instead",
                    m->folder, differences.text);
    if (!strcmp(differences.text, "tied_head is true there and false in the plan"))
        return FAIL(m->diag, ERR_TENSOR,
                    "the config.json of %s ties the head to the embedding's table, but the plan's config or weights "
                    "gave it a head of its own (tied_head); use that folder as the model, and give any new head "
                    "under the table's name, or set tie_word_embeddings to false",
                    m->folder);
    return FAIL(m->diag, ERR_TENSOR,
                "the config.json of %s describes another model: %s; use that folder as the model, or give its "
                "safetensors file to take the weights alone",
                m->folder, differences.text);
}

/* Frees the folder's spec, which was made from this config. */
static Status compare(Match *m, const Json *config) {
    SourceFile mapping = m->plan->options.family;
    Status status = find_mapping(m->folder, config, &mapping, m->diag);
    if (status == OK)
        status = with_mapping(mapping, refuse_differences, m, m->diag);
    free(m->spec);
    return status;
}

static bool describes_a_model(const Json *config) {
    return json_is_string(json_get(config, "model_type"));
}

/* The plan has all that a family of the user's own needs, since its spec is the family's but for the consts. */
static Import import_like(const Plan *plan) {
    SourceFile family = plan->options.family;
    return (Import){.family = family, .base = family.text ? plan->source.spec : NULL};
}

static Status match_model(const Plan *plan, const Tensors *weights, Diag *diag) {
    if (!plan_is_pretrained(plan) || !describes_a_model(weights->model_config))
        return OK;
    Match m = {plan, "the weights' folder", .diag = diag};
    TRY(tensors_check_files(weights, diag));
    Import import = import_like(plan);
    import.path = "the weights' config.json";
    import.config = weights->model_config;
    import.weights = weights;
    TRY(import_config(import, &m.spec, &(Promised){0}, diag));
    return compare(&m, weights->model_config);
}

Status match_origin(const Plan *plan, const Tensors *weights, Diag *diag) {
    TRY(match_model(plan, weights, diag));
    return stored_match_inputs(plan, weights, diag);
}

static Status match_config(Match *m, const Json *config, const Tensors *weights) {
    Import import = import_like(m->plan);
    import.weights = weights;
    TRY(import_folder(m->folder, import, &m->spec, &(Promised){0}, m->diag));
    return compare(m, config);
}

Status match_folder(const Plan *plan, const char *folder, const Tensors *weights, bool is_for_export, Diag *diag) {
    if (!plan_is_pretrained(plan) || !path_is_folder(folder))
        return OK;
    char *path = path_join(folder, "config.json");
    Json *config = NULL;
    Status status = !path ? FAIL_MEMORY(diag) : path_exists(path) ? json_read_object(path, &config, diag) : OK;
    if (describes_a_model(config))
        status = match_config(&(Match){plan, folder, is_for_export, diag}, config, weights);
    json_free(config);
    free(path);
    return status;
}
