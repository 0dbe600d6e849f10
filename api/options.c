#include "api/options.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "api/boundary.h"
#include "api/targets.h"

enum { DEFAULT_HISTORY = 1024, MAX_HISTORY = 1 << 20, MAX_MARGIN = 64, MAX_DEFINES = 10000 };

enum { MODE_INFER, MODE_TRAIN }; /* serving is inference, with another entry for a folder */
static const char *const mode_names[] = {"infer", "train", "serve", NULL};
const char *const mx_rounding_names[] = {"up", "floor", NULL};
static const char *const optimizer_names[] = {"none", "adamw", NULL};
static const char *const amax_rule_names[] = {"max", "most_recent", NULL};

static Status check_range(const char *what, int value, int lowest, int highest, Diag *diag) {
    if (value < lowest || value > highest)
        return FAIL(diag, ERR_OPTION, "the %s must be from %d to %d, but it is %d", what, lowest, highest, value);
    return OK;
}

static Status check_defines(const f8_compile_options *options, Diag *diag) {
    if (options->define_count > MAX_DEFINES)
        return FAIL(diag, ERR_OPTION, "there are more defines than the limit of %d", MAX_DEFINES);
    for (size_t i = 0; i < options->define_count; i++) {
        const char *define = options->defines ? options->defines[i] : NULL;
        if (!define)
            return FAIL(diag, ERR_ARGUMENT, "define %zu is NULL", i);
        if (*define == '=' || !strchr(define, '='))
            return FAIL(diag, ERR_OPTION, "a define has the form NAME=VALUE, but this is '%s'", define);
    }
    return OK;
}

static Status check_globs(const char *what, const char *const *globs, size_t count, bool train, Diag *diag) {
    if (count > MAX_DEFINES)
        return FAIL(diag, ERR_OPTION, "there are more globs to %s than the limit of %d", what, MAX_DEFINES);
    for (size_t i = 0; i < count; i++)
        if (!globs || !globs[i])
            return FAIL(diag, ERR_ARGUMENT, "glob %zu of those to %s is NULL", i, what);
    return count && !train ? FAIL(diag, ERR_OPTION, "there is something to %s only in the mode train", what) : OK;
}

static Status check_training(const f8_compile_options *options, bool train, int *optimizer, Diag *diag) {
    TRY(choose_word("optimizer", options->optimizer, optimizer_names, optimizer, diag));
    if (*optimizer && !train)
        return FAIL(diag, ERR_OPTION, "an optimizer needs the mode train");
    TRY(check_globs("freeze", options->freeze, options->freeze_count, train, diag));
    return check_globs("recompute", options->recompute, options->recompute_count, train, diag);
}

static Status check_ranks(int tp, int dp, int chunks, Diag *diag) {
    TRY(check_range("number of tensor-parallel ranks", tp, 1, MOST_RANKS, diag));
    TRY(check_range("number of data-parallel replicas", dp, 1, MOST_RANKS, diag));
    if ((int64_t)tp * dp > MOST_RANKS)
        return FAIL(diag, ERR_OPTION, "tp %d with dp %d is more ranks than the limit of %d", tp, dp, MOST_RANKS);
    return chunks ? check_range("number of overlap chunks", chunks, 1, MOST_OVERLAP_CHUNKS, diag) : OK;
}

Status options_check(const f8_compile_options *options, PassContext *cx, Diag *diag) {
    const Target *target;
    int mode = MODE_INFER, format = FORMAT_UNSET, amax_rule = AMAX_MAX, mx_floor = false, dump_point;
    TRY(choose_word("mode", options->mode, mode_names, &mode, diag));
    bool train = mode == MODE_TRAIN;
    int recipe = train ? RECIPE_DELAYED : RECIPE_ROWWISE;
    TRY(choose_word("FP8 recipe", options->recipe, recipe_names, &recipe, diag));
    TRY(choose_word("FP8 format", options->format, format_names, &format, diag));
    if (format == FORMAT_HIF8 && recipe != RECIPE_TENSORWISE && recipe != RECIPE_NONE)
        return FAIL(diag, ERR_OPTION, "the format hif8 works only with the recipe tensorwise, and the recipe is %s",
                    recipe_names[recipe]);
    TRY(choose_word("MX rounding", options->mx_rounding, mx_rounding_names, &mx_floor, diag));
    TRY(choose_word("amax compute algorithm", options->amax_compute_algo, amax_rule_names, &amax_rule, diag));
    TRY(choose_word("pass to dump after", options->dump_after, dump_points, &dump_point, diag));
    int history = options->amax_history_len ? options->amax_history_len : DEFAULT_HISTORY;
    TRY(check_range("length of the amax history", history, 1, MAX_HISTORY, diag));
    TRY(check_range("FP8 margin", options->margin, 0, MAX_MARGIN, diag));
    int tp = options->tp ? options->tp : 1, dp = options->dp ? options->dp : 1;
    TRY(check_ranks(tp, dp, options->overlap_chunks, diag));
    TRY(check_defines(options, diag));
    int optimizer = 0;
    TRY(check_training(options, train, &optimizer, diag));
    TRY(target_choose(options->target, &target, diag));
    *cx = (PassContext){target,
                        train,
                        recipe,
                        format,
                        options->margin,
                        history,
                        amax_rule,
                        .fast_accumulation = !options->no_fast_accum,
                        .fuse = !options->no_fuse,
                        .strict = options->strict,
                        .mx_rule = mx_floor ? SCALE_MX_FLOOR : SCALE_MX_UP,
                        .tp = tp,
                        .dp = dp,
                        .sequence_parallel = tp > 1 && options->sequence_parallel,
                        .overlap_chunks = tp > 1 ? options->overlap_chunks : 0,
                        .fp8_experts = !options->no_use_gmm_fp8,
                        .zero_redundancy = options->zero_redundancy_weights,
                        .optimizes = optimizer,
                        .frozen = {options->freeze, (int)options->freeze_count},
                        .recomputed = {options->recompute, (int)options->recompute_count},
                        .health = options->health,
                        .dump_after = options->dump_after,
                        .dump = options->dump,
                        .dump_context = options->dump_context};
    return OK;
}

typedef VEC(char) Bytes;

static void put(Arena *arena, Bytes *out, const char *key, const char *value) {
    const char *option = arena_format(arena, "%s=%s", key, value);
    for (size_t i = 0, length = strlen(option); i <= length; i++)
        PUSH(arena, *out, option[i]);
}

/* "DTYPE RANK SIZE... NAME". The name comes last, since it may hold any character. */
static void put_scale(Arena *arena, Bytes *out, const char *key, const StoredScale *scale) {
    if (!scale->name)
        return;
    Phrase type = phrase("%s %d", dtype_names[scale->dtype], scale->rank);
    for (int axis = 0; axis < scale->rank; axis++)
        phrase_append(&type, " %" PRId64, scale->shape[axis]);
    put(arena, out, key, arena_format(arena, "%s %s", type.text, scale->name));
}

/* Each weight is "DTYPE LINES DEPTH NAME", and its scales follow it. */
static void put_stored(Arena *arena, Bytes *out, const PassContext *cx) {
    put(arena, out, "follows_checkpoint", cx->follows_checkpoint ? "1" : "0");
    put(arena, out, "stored_weights", phrase("%d", cx->stored_count).text);
    for (int i = 0; i < cx->stored_count; i++) {
        const StoredWeight *weight = &cx->stored[i];
        put(arena, out, "stored.weight",
            arena_format(arena, "%s %d %d %s", dtype_names[weight->dtype], weight->block.lines, weight->block.depth,
                         weight->name));
        put_scale(arena, out, "stored.scale", &weight->scale);
        put_scale(arena, out, "stored.input_scale", &weight->input_scale);
    }
}

const char *options_to_text(Arena *arena, const f8_compile_options *options, const PassContext *cx, const Spec *spec) {
    Bytes out = {0};
    const char *file = spec->file;
    const char *slash = strrchr(file, '/'); /* without its folder, so that a plan is the same wherever it is built */
    put(arena, &out, "file", slash ? slash + 1 : file);
    put(arena, &out, "mode", mode_names[cx->train]);
    put(arena, &out, "target", cx->target->name);
    put(arena, &out, "recipe", recipe_names[cx->recipe]);
    put(arena, &out, "format", format_names[cx->format]);
    put(arena, &out, "amax_compute_algo", amax_rule_names[cx->amax_rule]);
    put(arena, &out, "amax_history_len", phrase("%d", cx->history_length).text);
    put(arena, &out, "margin", phrase("%d", cx->margin).text);
    put(arena, &out, "no_fast_accum", cx->fast_accumulation ? "0" : "1");
    put(arena, &out, "no_fuse", cx->fuse ? "0" : "1");
    put(arena, &out, "strict", cx->strict ? "1" : "0");
    put(arena, &out, "mx_rounding", mx_rounding_names[cx->mx_rule == SCALE_MX_FLOOR]);
    put(arena, &out, "no_use_gmm_fp8", cx->fp8_experts ? "0" : "1");
    put(arena, &out, "zero_redundancy_weights", cx->zero_redundancy ? "1" : "0");
    put(arena, &out, "tp", phrase("%d", cx->tp).text);
    put(arena, &out, "dp", phrase("%d", cx->dp).text);
    put(arena, &out, "sequence_parallel", cx->sequence_parallel ? "1" : "0");
    put(arena, &out, "overlap_chunks", phrase("%d", cx->overlap_chunks).text);
    for (size_t i = 0; i < options->define_count; i++)
        put(arena, &out, "define", options->defines[i]);
    put(arena, &out, "optimizer", optimizer_names[cx->optimizes]);
    for (int i = 0; i < cx->frozen.count; i++)
        put(arena, &out, "freeze", cx->frozen.items[i]);
    for (int i = 0; i < cx->recomputed.count; i++)
        put(arena, &out, "recompute", cx->recomputed.items[i]);
    for (const char *const *origin = spec->origins; *origin; origin++)
        put(arena, &out, "origin", *origin);
    put(arena, &out, "health", cx->health ? "1" : "0");
    if (cx->precision.text)
        put(arena, &out, "precision", cx->precision.text);
    put_stored(arena, &out, cx);
    PUSH(arena, out, '\0');
    return out.items;
}

static void take_word(const char *option, const char *key, const char **field) {
    const char *value = setting_value(option, key);
    if (value && *value)
        *field = value;
}

static void take_integer(const char *option, const char *key, int32_t *field) {
    const char *value = setting_value(option, key);
    if (value)
        *field = (int32_t)strtol(value, NULL, 10);
}

static const char *const *take_all(Arena *arena, const char *text, const char *key, size_t *count) {
    VEC(const char *) values = {0};
    for (const char *option = text; *option; option += strlen(option) + 1)
        if (setting_value(option, key))
            PUSH(arena, values, setting_value(option, key));
    *count = (size_t)values.count;
    PUSH(arena, values, NULL);
    return values.items;
}

const char *const *origins_from_text(Arena *arena, const char *text) {
    return take_all(arena, text, "origin", &(size_t){0});
}

f8_compile_options options_from_text(Arena *arena, const char *text, const char **file) {
    f8_compile_options options = F8_COMPILE_OPTIONS_INIT;

    for (const char *option = text; *option; option += strlen(option) + 1) {
        take_word(option, "file", file);
        take_word(option, "mode", &options.mode);
        take_word(option, "target", &options.target);
        take_word(option, "recipe", &options.recipe);
        take_word(option, "format", &options.format);
        take_word(option, "amax_compute_algo", &options.amax_compute_algo);
        take_integer(option, "amax_history_len", &options.amax_history_len);
        take_integer(option, "margin", &options.margin);
        take_integer(option, "no_fast_accum", &options.no_fast_accum);
        take_integer(option, "no_fuse", &options.no_fuse);
        take_integer(option, "strict", &options.strict);
        take_word(option, "mx_rounding", &options.mx_rounding);
        take_integer(option, "no_use_gmm_fp8", &options.no_use_gmm_fp8);
        take_integer(option, "zero_redundancy_weights", &options.zero_redundancy_weights);
        take_integer(option, "tp", &options.tp);
        take_integer(option, "dp", &options.dp);
        take_integer(option, "sequence_parallel", &options.sequence_parallel);
        take_integer(option, "overlap_chunks", &options.overlap_chunks);
        take_word(option, "optimizer", &options.optimizer);
        take_integer(option, "health", &options.health);
    }
    options.defines = take_all(arena, text, "define", &options.define_count);
    options.freeze = take_all(arena, text, "freeze", &options.freeze_count);
    options.recompute = take_all(arena, text, "recompute", &options.recompute_count);
    return options;
}

/* The fields of one value. Once one is not valid, `rest` is NULL. */
static int64_t take_number(const char **rest, int64_t highest) {
    char *end = NULL;
    int64_t number = *rest ? strtoll(*rest, &end, 10) : 0;
    *rest = end && end != *rest && *end == ' ' && number >= 0 && number <= highest ? end + 1 : NULL;
    return *rest ? number : 0;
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

Status stored_from_text(Arena *arena, const char *text, PassContext *cx, Diag *diag) {
    VEC(StoredWeight) stored = {0};
    int32_t follows = false;
    for (const char *option = text; *option; option += strlen(option) + 1) {
        take_integer(option, "follows_checkpoint", &follows);
        take_word(option, "precision", &cx->precision.text);
        const char *weight = setting_value(option, "stored.weight"), *scale = setting_value(option, "stored.scale"),
                   *input_scale = setting_value(option, "stored.input_scale");
        if (weight)
            PUSH(arena, stored, (StoredWeight){0});
        StoredWeight *last = stored.count ? &stored.items[stored.count - 1] : NULL;
        if ((weight && !(last && take_weight(weight, last))) || (scale && !(last && take_scale(scale, &last->scale))) ||
            (input_scale && !(last && take_scale(input_scale, &last->input_scale))))
            return FAIL(diag, ERR_FORMAT, "the plan's option '%s' is not valid", option);
    }
    cx->stored = stored.items;
    cx->stored_count = stored.count;
    cx->precision.name = "<precision>";
    cx->follows_checkpoint = follows;
    return OK;
}
