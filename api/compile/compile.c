#include "api/compile/compile.h"

#include <string.h>

#include "base/text.h"
#include "hf/compile.h"
#include "runtime/instance/machine.h"

PlanRebuilder *const plan_rebuilder = rebuild_plan;

static Status set_word(Options *options, const char *name, const char *word, Diag *diag) {
    return word ? options_set(options, name, word, diag) : OK;
}

static Status set_number(Options *options, const char *name, int32_t number, Diag *diag) {
    return number ? options_set(options, name, phrase("%d", number).text, diag) : OK;
}

static Status set_list(Options *options, const char *name, const char *const *items, size_t count, Diag *diag) {
    for (size_t i = 0; i < count; i++) {
        if (!items || !items[i])
            return FAIL(diag, ERR_ARGUMENT, "value %zu of the option %s is NULL", i, name);
        TRY(options_set(options, name, items[i], diag));
    }
    return OK;
}

/* The struct gains no more fields for options: a new one is given in `settings`. */
static Status read_fields(const f8_compile_options *given, Options *options, Diag *diag) {
    if (given->reserved || given->also_reserved)
        return refuse_later_option(diag);
    options->no_fast_accum = given->no_fast_accum;
    options->no_fuse = given->no_fuse;
    options->strict = given->strict;
    options->no_use_gmm_fp8 = given->no_use_gmm_fp8;
    options->zero_redundancy_weights = given->zero_redundancy_weights;
    options->sequence_parallel = given->sequence_parallel;
    options->health = given->health;
    TRY(set_word(options, "mode", given->mode, diag));
    TRY(set_word(options, "target", given->target, diag));
    TRY(set_word(options, "recipe", given->recipe, diag));
    TRY(set_word(options, "format", given->format, diag));
    TRY(set_word(options, "amax_compute_algo", given->amax_compute_algo, diag));
    TRY(set_word(options, "mx_rounding", given->mx_rounding, diag));
    TRY(set_word(options, "optimizer", given->optimizer, diag));
    TRY(set_word(options, "precision", given->precision, diag));
    TRY(set_number(options, "amax_history_len", given->amax_history_len, diag));
    TRY(set_number(options, "margin", given->margin, diag));
    TRY(set_number(options, "tp", given->tp, diag));
    TRY(set_number(options, "dp", given->dp, diag));
    TRY(set_number(options, "overlap_chunks", given->overlap_chunks, diag));
    TRY(set_list(options, "define", given->defines, given->define_count, diag));
    TRY(set_list(options, "freeze", given->freeze, given->freeze_count, diag));
    return set_list(options, "recompute", given->recompute, given->recompute_count, diag);
}

Status read_compile_options(const f8_compile_options *given, CompileRequest *request, Diag *diag) {
    request->observers =
        (Observers){given->dump_after, given->dump, given->dump_context, given->emit, given->emit_context};
    request->options = default_options;
    TRY(read_fields(given, &request->options, diag));
    for (size_t i = 0; i < given->setting_count; i++) {
        if (!given->settings || !given->settings[i].name || !given->settings[i].value)
            return FAIL(diag, ERR_ARGUMENT, "setting %zu, its name or its value is NULL", i);
        TRY(options_set(&request->options, given->settings[i].name, given->settings[i].value, diag));
    }
    return machine_choose_target(&request->options.target, diag);
}

/* `spec` is NULL for a folder. Either `plan` or `outline` is NULL. */
static Status compile(const char *path, const Span *spec, const f8_compile_options *given, Plan **plan, char **outline,
                      Diag *diag) {
    CompileRequest request = {path, spec ? *spec : (Span){0}};
    const Tensors *weights = (const Tensors *)given->weights;
    Status status = read_compile_options(given, &request, diag);
    request.observers.outline = outline;
    if (status == OK)
        status = !spec     ? compile_folder(path, request, weights, plan, diag)
                 : weights ? compile_for_weights(&request, weights, plan, diag)
                           : compile_spec_text(&request, plan, diag);
    options_free(&request.options);
    return status;
}

static bool is_too_long_for_a_spec(const MappedFile *file) {
    return file->size > MAX_SPEC_BYTES && !plan_has_magic(file->bytes, file->size);
}

/* Safetensors, whose header follows its size; JSON, such as a config or an index; or weights in another format. */
static bool is_part_of_a_folder(Span file) {
    bool has_header = file.size > 8 && !memcmp((const char *)file.bytes + 4, "\0\0\0\0{", 5);
    return has_header || STARTS_WITH(file, "{") || STARTS_WITH(file, "GGUF") || STARTS_WITH(file, "PK\3\4");
}

/* A plan that is compiled again may replace its own file, which is then dropped from `inputs`. */
static Status compile_file(const char *path, const f8_compile_options *given, FileGuard *inputs, Plan **plan,
                           char **outline, Diag *diag) {
    f8_compile_options unset = {given->size, .weights = given->weights, .settings = given->settings};
    MappedFile file;
    TRY(file_map_until(path, is_too_long_for_a_spec, &file, diag));
    const char *extension = strrchr(path, '.');
    bool is_plan = plan_has_magic(file.bytes, file.size) || (extension && !strcmp(extension, ".f8plan"));
    if (is_plan)
        file_guard_clear(inputs);
    Status status;
    if (!is_plan && is_part_of_a_folder((Span){file.bytes, file.size}))
        status = FAIL(diag, ERR_FORMAT,
                      "%s is a file of weights or settings, and no spec or plan; give the model's folder", path);
    else if (!is_plan)
        status = compile(path, &(Span){file.bytes, file.size}, given, plan, outline, diag);
    else if (outline)
        status = FAIL(diag, ERR_UNSUPPORTED, "%s is already compiled, so it has no outline", path);
    else if (memcmp(given, &unset, sizeof unset) != 0)
        status = FAIL(diag, ERR_OPTION, "%s is already compiled, so compile options do not apply to it", path);
    else
        status = plan_decode(file.bytes, file.size, path, rebuild_plan, plan, diag);
    file_unmap(&file);
    return status;
}

/* `spec` is NULL unless it is the text, and then `path` only names it. The plan remembers each file that is read. */
static Status compile_guarded(const char *path, const char *spec, const f8_compile_options *theirs, Plan **plan,
                              Diag *diag) {
    f8_compile_options given;
    TRY(read_sized(&given, sizeof given, theirs, diag));
    FileGuard inputs;
    file_guard_begin(&inputs);
    Plan *made = NULL;
    Status status = spec                   ? compile(path, &(Span){spec, strlen(spec)}, &given, &made, NULL, diag)
                    : path_is_folder(path) ? compile(path, NULL, &given, &made, NULL, diag)
                                           : compile_file(path, &given, &inputs, &made, NULL, diag);
    if (status == OK)
        status = file_guard_keep(&inputs, &made->inputs, diag);
    file_guard_end(&inputs);
    if (status == OK)
        *plan = made;
    else
        plan_destroy(made);
    return status;
}

f8_status f8_compile(const char *path, const f8_compile_options *options, f8_plan **plan, f8_error *error) {
    char real[PATH_MAX];
    RETURN_STATUS(path && plan, compile_guarded(path_follow_links(path, real), NULL, options, (Plan **)plan, diag));
}

f8_status f8_compile_text(const char *spec, const char *name, const f8_compile_options *options, f8_plan **plan,
                          f8_error *error) {
    RETURN_STATUS(spec && plan, compile_guarded(name ? name : "<spec>", spec, options, (Plan **)plan, diag));
}

static Status outline(const char *path, const f8_compile_options *theirs, char **json, Diag *diag) {
    f8_compile_options given;
    TRY(read_sized(&given, sizeof given, theirs, diag));
    return path_is_folder(path) ? compile(path, NULL, &given, NULL, json, diag)
                                : compile_file(path, &given, &(FileGuard){0}, NULL, json, diag);
}

f8_status f8_outline(const char *path, const f8_compile_options *options, char **json, f8_error *error) {
    char real[PATH_MAX];
    RETURN_STATUS(path && json, outline(path_follow_links(path, real), options, json, diag));
}
