/* The compile pipeline: spec, front end, passes, codegen, plan. */
#include <locale.h>
#include <stdlib.h>
#include <string.h>

#include "api/boundary.h"
#include "api/options.h"
#include "api/variants.h"
#include "frontend/frontend.h"
#include "frontend/import.h"

typedef struct Compilation {
    const char *file;
    Span spec;
    f8_compile_options options;
    const char *stored_options; /* in place of `options` and `file`, when a plan is rebuilt */
    Plan **plan;
    Diag *diag;
} Compilation;

static Status compile_in_arena(Arena *arena, void *context) {
    Compilation *c = context;
    if (c->stored_options)
        c->options = options_from_text(arena, c->stored_options, &c->file);
    PassContext cx;
    TRY(options_check(&c->options, &cx, c->diag));
    Spec spec = {c->file, NULL, c->options.defines, (int)c->options.define_count};
    TRY(spec_text_from_bytes(arena, c->file, c->spec.bytes, c->spec.size, &spec.text, c->diag));

    Graph *forward = graph_create(arena, c->diag);
    TRY(frontend_build(forward, &spec));
    PlanBuilder *plan = builder_create(forward->sizes);
    TRY(build_variants(plan, forward, cx));
    for (int i = 0; c->options.emit && i < plan->modules.count; i++)
        c->options.emit(c->options.emit_context, plan->strings.items + plan->modules.items[i].name,
                        plan->sources.items[i]);
    TRY(codegen_compile_modules(plan, cx.target, c->diag));
    Plan draft = builder_draft(plan, (PlanSource){spec.text, options_to_text(arena, &c->options, &cx, c->file)});
    return plan_seal(&draft, c->plan, c->diag);
}

/* The host program's locale may write 0.5 as 0,5, and a spec never does. This changes only the calling thread's. */
typedef struct PlainLocale {
    locale_t plain, host;
} PlainLocale;

static PlainLocale enter_plain_locale(void) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    return (PlainLocale){plain, uselocale(plain)};
}

static void leave_plain_locale(PlainLocale locale) {
    uselocale(locale.host);
    if (locale.plain)
        freelocale(locale.plain);
}

static Status compile(Compilation c) {
    PlainLocale locale = enter_plain_locale();
    Status status = arena_run(compile_in_arena, &c, c.diag);
    leave_plain_locale(locale);
    return status;
}

static Status import(const char *folder, char **spec, Diag *diag) {
    if (!path_is_folder(folder))
        return FAIL(diag, ERR_IO, "%s is not a folder", folder);
    PlainLocale locale = enter_plain_locale();
    Status status = import_folder(folder, spec, diag);
    leave_plain_locale(locale);
    return status;
}

static Status rebuild(const PlanSource *source, Plan **plan, Diag *diag) {
    return compile(
        (Compilation){"<spec>", {source->spec, strlen(source->spec)}, .stored_options = source->options, plan, diag});
}

PlanRebuilder *const plan_rebuilder = rebuild;

static Status compile_text(const char *spec, const char *name, const f8_compile_options *options, Plan **plan,
                           Diag *diag) {
    Compilation c = {name ? name : "<spec>", {spec, strlen(spec)}, .plan = plan, diag};
    TRY(read_sized(&c.options, sizeof c.options, options, diag));
    return compile(c);
}

static Status compile_folder(const char *folder, const f8_compile_options *options, Plan **plan, Diag *diag) {
    char *spec;
    TRY(import(folder, &spec, diag));
    Status status = compile_text(spec, "<imported spec>", options, plan, diag);
    free(spec);
    return status;
}

static Status compile_file(const char *path, const f8_compile_options *options, Plan **plan, Diag *diag) {
    static const f8_compile_options unset;
    Compilation c = {path, .plan = plan, diag};
    TRY(read_sized(&c.options, sizeof c.options, options, diag));
    c.options.size = 0;
    MappedFile file;
    TRY(file_map(path, &file, diag));
    c.spec = (Span){file.bytes, file.size};
    const char *extension = strrchr(path, '.');
    Status status;
    if (!plan_has_magic(file.bytes, file.size) && !(extension && !strcmp(extension, ".f8plan")))
        status = compile(c);
    else if (memcmp(&c.options, &unset, sizeof unset) != 0)
        status = FAIL(diag, ERR_OPTION, "%s is already compiled, so compile options do not apply to it", path);
    else
        status = plan_decode(file.bytes, file.size, path, rebuild, plan, diag);
    file_unmap(&file);
    return status;
}

f8_status f8_compile(const char *path, const f8_compile_options *options, f8_plan **plan, f8_error *error) {
    RETURN_STATUS(path && plan,
                  (path_is_folder(path) ? compile_folder : compile_file)(path, options, (Plan **)plan, diag));
}

f8_status f8_compile_text(const char *spec, const char *name, const f8_compile_options *options, f8_plan **plan,
                          f8_error *error) {
    RETURN_STATUS(spec && plan, compile_text(spec, name, options, (Plan **)plan, diag));
}

f8_status f8_import(const char *folder, char **spec, f8_error *error) {
    RETURN_STATUS(folder && spec, import(folder, spec, diag));
}
