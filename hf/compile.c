#include "hf/compile.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/file_watch.h"
#include "hf/adapter.h"
#include "hf/import.h"
#include "hf/load/folder_guard.h"
#include "hf/load/load.h"
#include "hf/mapping.h"
#include "hf/model_folder.h"
#include "hf/stored.h"
#include "runtime/tensors/pretrained.h"

typedef struct Job {
    const CompileRequest *request;
    const Tensors *weights;
    Plan **plan;
    Diag *diag;
    Json *config;          /* the config.json of the folder that the spec is from; NULL for any other spec */
    Promised promised;     /* by that file */
    Tensors *own;          /* `weights`, if those are the folder's own */
    const Mapping *family; /* the user's own, or NULL */
} Job;

static Strings naming_settings(Arena *arena, Naming naming) {
    VEC(const char *) settings = {0};
    for (int i = 0; i < NAMING_WORDS; i++)
        PUSH(arena, settings, arena_format(arena, NAMING_SETTING "%s=%s", naming_fields[i], *naming_word(&naming, i)));
    for (int i = 0; i < NAMING_LISTS; i++)
        for (const char *const *pattern = *naming_list(&naming, i); *pattern; pattern++)
            PUSH(arena, settings,
                 arena_format(arena, NAMING_SETTING "%s=%s", naming_fields[NAMING_WORDS + i], *pattern));
    return (Strings){.items = settings.items, .count = settings.count};
}

/* As for a bundled family, only a default that is written out counts. */
static int64_t own_context_limit(const Mapping *mapping, const Json *config) {
    const Entry *entry = mapping_find(mapping, "context_limit");
    const Json *model = mapping->within ? json_get(config, mapping->within) : config;
    for (int i = 0; entry && i < entry->keys.count; i++)
        if (json_get(model, entry->keys.items[i]))
            return json_integer_value(json_get(model, entry->keys.items[i]));
    char *end = NULL;
    int64_t tokens = entry && entry->otherwise.expr ? strtoll(entry->otherwise.source.text, &end, 10) : 0;
    return end && !*end ? tokens : 0;
}

static Status compile_in_arena(Arena *arena, void *context) {
    const Job *job = context;
    Compilation c;
    TRY(compilation_start(&c, arena, job->request, job->diag));
    bool recipe_given = job->request->options.recipe || job->request->options.fprop_recipe;
    if (job->config) {
        c.cx.context_limit =
            job->family ? own_context_limit(job->family, job->config) : context_limit_of(job->config).tokens;
        /* A folder infers as it was stored, unless an option asks for FP8. */
        if (!is_training(&c.cx) && !recipe_given && !c.cx.options.weights_only)
            c.cx.options.recipe = RECIPE_NONE;
    }
    if (job->family)
        c.cx.naming = naming_settings(arena, job->family->naming);
    if (job->family && job->own) /* no head is stored as codes and tied */
        TRY(pretrained_rename(job->own, &job->family->naming, false, job->diag));
    TRY(tensors_check_files(job->weights, job->diag));
    TRY(tensors_visit_files(job->weights, file_watch_guard, job->diag));
    TRY(adapter_find_given(c.forward, job->weights, &c.cx));
    if (is_training(&c.cx) && c.cx.adapter_count && !job->request->options.recipe)
        c.cx.options.recipe = RECIPE_ROWWISE; /* as for a new adapter */
    Checkpoint checkpoint = checkpoint_survey(job->weights, job->promised);
    TRY(stored_from_checkpoint(c.forward, &checkpoint, job->config, recipe_given, &c.cx));
    const Options *options = &c.cx.options;
    if (!recipe_given && options->recipe == RECIPE_NONE && options->format != FORMAT_UNSET && !options->precision.text)
        return FAIL(job->diag, ERR_OPTION,
                    "--fp8-format would have no effect, since the folder infers as it is stored; add --fp8-recipe");
    return compilation_finish(&c, job->plan);
}

static Status compile_for_family(Arena *arena, const Mapping *mapping, void *context) {
    Job *job = context;
    job->family = mapping;
    return compile_in_arena(arena, job);
}

Status compile_for_weights(const CompileRequest *request, const Tensors *weights, Plan **plan, Diag *diag) {
    return arena_run(compile_in_arena, &(Job){request, weights, plan, diag}, diag);
}

/* The user of a folder never sees the serving spec, in which a bad size would be reported. */
static Status check_cache_sizes(const Options *options, Diag *diag) {
    static const char *const names[] = {"max_length", "cache_tokens", "page_size"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        const char *value = options_defined(options, names[i]);
        if (!value || isalpha((unsigned char)*value)) /* it may name another const */
            continue;
        char *end;
        long long size = strtoll(value, &end, 10);
        if (*end || size < 1 || size > INT32_MAX)
            return FAIL(diag, ERR_OPTION, "-D %s must be a whole number from 1 to %d, but it is '%s'", names[i],
                        INT32_MAX, value);
    }
    return OK;
}

/* The bundled spec whose entry takes the place of the family's; NULL for none. */
static const char *entry_for(const Options *options) {
    if (options->mode == MODE_SERVE)
        return "serving.f8";
    if (options->optimizer == OPTIMIZER_NONE)
        return NULL;
    return options->packed ? "packed_training.f8" : "training.f8";
}

/* A folder compiles without its weights, and even with damaged ones unless its config says that they are FP8. */
static Status import_with_own_weights(const char *folder, Import import, Job *job, char **spec) {
    TRY(tensors_create(&job->own, job->diag));
    Diag attempt;
    diag_init(&attempt);
    Absence absence;
    Status status = load_folder_weights(job->own, folder, &absence, &attempt);
    job->weights = import.weights = job->own;
    TRY(import_folder(folder, import, spec, &job->promised, job->diag));
    if (status == ERR_MEMORY || (job->promised.scales && status != OK && absence != ABSENCE_OF_WEIGHTS))
        return FAIL(job->diag, status, "%s", attempt.message);
    return OK;
}

Status compile_folder(const char *folder, CompileRequest request, const Tensors *weights, Plan **plan, Diag *diag) {
    Job job = {&request, weights, plan, diag};
    if (request.options.mode == MODE_SERVE)
        TRY(check_cache_sizes(&request.options, diag));
    TRY(guard_model_folder(folder, diag));
    SourceFile family = request.options.family;
    Import import = {.weights = weights, family, .entry = entry_for(&request.options)};
    char *spec = NULL;
    Status status = weights ? import_folder(folder, import, &spec, &job.promised, diag)
                            : import_with_own_weights(folder, import, &job, &spec);
    request.file = IMPORTED_SPEC;
    request.spec = (Span){spec, spec ? strlen(spec) : 0};
    if (status == OK)
        status = model_folder_read_config(folder, &job.config, diag);
    if (status == OK)
        status = family.name ? with_mapping(family, compile_for_family, &job, diag)
                             : arena_run(compile_in_arena, &job, diag);
    json_free(job.config);
    tensors_destroy(job.own);
    free(spec);
    return status;
}
