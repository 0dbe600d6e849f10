/* The settings are "KEY=VALUE" strings, one after another, and then an empty one. Plans outlive releases, so a key
 * never changes its meaning. */
#include "compiler/source.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/lora.h"
#include "plan/file.h"

typedef VEC(char) Bytes;

static void put_setting(Arena *arena, Bytes *out, const char *setting) {
    for (size_t i = 0, length = strlen(setting); i <= length; i++)
        PUSH(arena, *out, setting[i]);
}

static void put(Arena *arena, Bytes *out, const char *key, const char *value) {
    put_setting(arena, out, arena_format(arena, "%s=%s", key, value));
}

static void put_integer(Arena *arena, Bytes *out, const char *key, int value) {
    put(arena, out, key, phrase("%d", value).text);
}

/* "DTYPE RANK SIZE... NAME". The name comes last, since it may hold any character. */
static void put_scale(Arena *arena, Bytes *out, const char *key, const StoredScale *scale) {
    if (!scale->name)
        return;
    Phrase type = phrase("%s %d", dtype_names[scale->dtype], scale->rank);
    for (int axis = 0; axis < scale->rank; axis++)
        phrase_append(&type, " %" PRId64, scale->shape[axis]);
    put(arena, out, key, arena_format(arena, "%s %s", type.text, scale->name));
    if (scale->divides)
        put_integer(arena, out, phrase("%s_divides", key).text, true);
}

/* Each weight is "DTYPE LINES DEPTH NAME", and its scales follow it. */
static void put_stored(Arena *arena, Bytes *out, const PassContext *cx) {
    put_integer(arena, out, "follows_checkpoint", cx->follows_checkpoint);
    put_integer(arena, out, "follows_input_casts", cx->follows_input_casts);
    put_integer(arena, out, "stored_weights", cx->stored_count);
    for (int i = 0; i < cx->stored_count; i++) {
        const StoredWeight *weight = &cx->stored[i];
        put(arena, out, "stored.weight",
            arena_format(arena, "%s %d %d %s", dtype_names[weight->dtype], weight->block.lines, weight->block.depth,
                         weight->name));
        put_scale(arena, out, "stored.scale", &weight->scale);
        put_scale(arena, out, "stored.input_scale", &weight->input_scale);
        put_scale(arena, out, "stored.global_scale", &weight->global_scale);
        if (weight->axes)
            put_integer(arena, out, "stored.axes", weight->axes);
        if (weight->input_limit > 0)
            put(arena, out, "stored.input_limit", phrase("%a", weight->input_limit).text);
        if (weight->inputs)
            put(arena, out, "stored.inputs", recipe_names[weight->inputs]);
        if (weight->is_followed)
            put_integer(arena, out, "stored.is_followed", true);
    }
}

static void put_option(Arena *arena, Bytes *out, const Options *options, const OptionInfo *option) {
    if (option->type == OPTION_LIST) {
        const Strings *list = OPTION_FIELD(const Strings, options, option);
        for (int i = 0; i < list->count; i++)
            put(arena, out, option->name, list->items[i]);
    } else if (option->type == OPTION_PATH) {
        const char *text = OPTION_FIELD(const SourceFile, options, option)->text;
        if (text)
            put(arena, out, option->name, text);
    } else {
        put(arena, out, option->name, option_text(options, option).text);
    }
}

Status seal_with_source(PlanBuilder *builder, const Spec *spec, const PassContext *cx, Plan **plan, Diag *diag) {
    Arena *arena = builder->sizes->arena;
    Bytes out = {0};
    const char *slash = strrchr(spec->file, '/'); /* no folder, so that a plan is the same wherever it is built */
    put(arena, &out, "file", slash ? slash + 1 : spec->file);
    for (int i = 0; i < cx->naming.count; i++)
        put_setting(arena, &out, cx->naming.items[i]);
    for (const OptionInfo *option = option_table; option->name; option++)
        put_option(arena, &out, &cx->options, option);
    for (const char *const *origin = spec->origins; *origin; origin++)
        put(arena, &out, "origin", *origin);
    put(arena, &out, "summary", precision_line(&builder->precision, (GivenCodes){0}).text);
    put(arena, &out, "summary_facts", precision_encode(&builder->precision).text);
    put(arena, &out, "weight_bytes", phrase("%" PRId64, builder->weight_bytes).text);
    put_integer(arena, &out, "scales_span_tokens", builder->scales_span_tokens);
    if (cx->context_limit > 0)
        put(arena, &out, "context_limit", phrase("%" PRId64, cx->context_limit).text);
    for (const GivenAdapter *adapter = cx->adapters; adapter < cx->adapters + cx->adapter_count; adapter++)
        put(arena, &out, "adapter", arena_format(arena, "%d %s", adapter->rank, adapter->name));
    put_stored(arena, &out, cx);
    PUSH(arena, out, '\0');
    return builder_seal(builder, (PlanSource){spec->text, out.items}, plan, diag);
}

static void take_integer(const char *option, const char *key, int32_t *field) {
    const char *value = setting_value(option, key);
    if (value)
        *field = (int32_t)strtol(value, NULL, 10);
}

/* The fields of one value. Once one is not valid, `rest` is NULL. */
static int64_t take_number(const char **rest, int64_t highest) {
    if (!*rest)
        return 0;
    char *end;
    int64_t number = strtoll(*rest, &end, 10);
    bool is_valid = end != *rest && *end == ' ' && number >= 0 && number <= highest;
    *rest = is_valid ? end + 1 : NULL;
    return is_valid ? number : 0;
}

static DType take_dtype(const char **rest) {
    int length = (int)strcspn(*rest, " "), dtype = names_find(dtype_names, phrase("%.*s", length, *rest).text);
    *rest = dtype != NONE && (*rest)[length] ? *rest + length + 1 : NULL;
    return *rest ? (DType)dtype : DTYPE_F32;
}

static bool take_weight(const char *rest, StoredWeight *weight) {
    weight->dtype = take_dtype(&rest);
    weight->block.lines = (int32_t)take_number(&rest, LARGE_BLOCK);
    weight->block.depth = (int32_t)take_number(&rest, LARGE_BLOCK);
    weight->name = rest;
    return rest;
}

static bool take_scale(const char *rest, StoredScale *scale) {
    scale->dtype = take_dtype(&rest);
    scale->rank = (int32_t)take_number(&rest, MAX_RANK);
    for (int axis = 0; axis < scale->rank; axis++)
        scale->shape[axis] = take_number(&rest, MAX_ELEMENTS);
    scale->name = rest;
    return rest;
}

typedef VEC(StoredWeight) StoredWeights;

/* False if the option is about a stored weight and is not valid. What follows a weight belongs to it. */
static bool take_stored(Arena *arena, const char *option, StoredWeights *stored) {
    if (strncmp(option, "stored.", strlen("stored.")) != 0)
        return true;
    const char *weight = setting_value(option, "stored.weight"), *scale = setting_value(option, "stored.scale"),
               *input_scale = setting_value(option, "stored.input_scale"),
               *global_scale = setting_value(option, "stored.global_scale"),
               *inputs = setting_value(option, "stored.inputs"), *limit = setting_value(option, "stored.input_limit");
    if (weight)
        PUSH(arena, *stored, (StoredWeight){0});
    if (!stored->count)
        return false;
    StoredWeight *last = &stored->items[stored->count - 1];
    if (weight)
        return take_weight(weight, last);
    if (scale || input_scale)
        return scale ? take_scale(scale, &last->scale) : take_scale(input_scale, &last->input_scale);
    if (global_scale)
        return take_scale(global_scale, &last->global_scale);
    if (limit)
        last->input_limit = strtod(limit, NULL);
    if (inputs)
        last->inputs = names_find(recipe_names, inputs);
    take_integer(option, "stored.is_followed", &last->is_followed);
    take_integer(option, "stored.axes", &last->axes);
    take_integer(option, "stored.input_scale_divides", &last->input_scale.divides);
    take_integer(option, "stored.global_scale_divides", &last->global_scale.divides);
    return last->inputs != NONE;
}

typedef VEC(GivenAdapter) GivenAdapters;

/* The same for "RANK NAME". */
static bool take_adapter(Arena *arena, const char *option, GivenAdapters *adapters) {
    const char *rest = setting_value(option, "adapter");
    if (!rest)
        return true;
    int32_t rank = (int32_t)take_number(&rest, MOST_LORA_RANK);
    PUSH(arena, *adapters, (GivenAdapter){rest, rank});
    return rest;
}

Status source_restore(Arena *arena, const char *settings, Spec *spec, PassContext *cx, Diag *diag) {
    VEC(const char *) origins = {0}, naming = {0};
    StoredWeights stored = {0};
    GivenAdapters adapters = {0};
    int32_t follows = false, follows_inputs = false;
    for (const char *setting = settings; *setting; setting += strlen(setting) + 1) {
        const char *origin = setting_value(setting, "origin"), *limit = setting_value(setting, "context_limit");
        if (origin)
            PUSH(arena, origins, origin);
        if (!strncmp(setting, NAMING_SETTING, strlen(NAMING_SETTING)))
            PUSH(arena, naming, setting);
        if (limit)
            cx->context_limit = strtoll(limit, NULL, 10);
        take_integer(setting, "follows_checkpoint", &follows);
        take_integer(setting, "follows_input_casts", &follows_inputs);
        if (!take_stored(arena, setting, &stored) || !take_adapter(arena, setting, &adapters))
            return FAIL(diag, ERR_FORMAT, "the plan's option '%s' is not valid", setting);
    }
    PUSH(arena, origins, NULL);
    spec->origins = origins.items;
    cx->naming = (Strings){.items = naming.items, .count = naming.count};
    cx->adapters = adapters.items;
    cx->adapter_count = adapters.count;
    cx->stored = stored.items;
    cx->stored_count = stored.count;
    cx->follows_checkpoint = follows;
    cx->follows_input_casts = follows_inputs;
    return OK;
}
