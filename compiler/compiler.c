#include "compiler/compiler.h"

#include <string.h>

#include "compiler/options.h"
#include "compiler/outline.h"
#include "compiler/source.h"
#include "compiler/unused.h"
#include "compiler/variants.h"

static Status start(Compilation *c, Arena *arena, const CompileRequest *request, bool is_from_plan, Diag *diag) {
    *c = (Compilation){.cx = {target_at(request->options.target), request->options, .observers = request->observers}};
    c->given = request->options;
    if (request->observers.dump_after)
        TRY(check_dump_point(request->observers.dump_after, diag));
    TRY(settle_options(&c->cx.options, diag));
    Strings defines = c->cx.options.define;
    c->spec =
        (Spec){request->file, NULL, defines.items, defines.count, is_training(&c->cx), .reads_no_files = is_from_plan};
    TRY(spec_text_from_bytes(arena, request->file, request->spec.bytes, request->spec.size, &c->spec.text, diag));
    c->forward = graph_create(arena, diag);
    TRY(frontend_build(c->forward, &c->spec));
    return read_option_files(arena, &c->cx.options, diag);
}

Status compilation_start(Compilation *c, Arena *arena, const CompileRequest *request, Diag *diag) {
    return start(c, arena, request, false, diag);
}

Status compilation_resume(Compilation *c, Arena *arena, const Plan *plan, Diag *diag) {
    const char *file = plan_option(plan, "file"), *spec = plan->source.spec;
    TRY(start(c, arena, &(CompileRequest){*file ? file : "<spec>", {spec, strlen(spec)}, plan->options}, true, diag));
    return source_restore(arena, plan->source.options, &c->spec, &c->cx, diag);
}

Status compilation_finish(const Compilation *c, Plan **plan) {
    Diag *diag = c->forward->diag;
    const Observers *observers = &c->cx.observers;
    if (observers->outline)
        return (*observers->outline = outline_spec(&c->spec, c->forward, &c->cx)) ? OK : FAIL_MEMORY(diag);
    TRY(check_recipe_is_enough(&c->cx.options, diag));
    PlanBuilder *builder = builder_for_target(c->forward->sizes, c->cx.target);
    TRY(build_variants(builder, c->forward, c->cx));
    for (int i = 0; observers->emit && i < builder->modules.count; i++)
        observers->emit(observers->emit_context, builder->strings.items + builder->modules.items[i].name,
                        builder->sources.items[i]);
    TRY(codegen_compile_modules(builder, c->cx.target, diag));
    TRY(seal_with_source(builder, &c->spec, &c->cx, plan, diag));
    (*plan)->unused_options = list_unused_options(&c->given, c->spec.unread_defines, c->forward, &c->cx, *plan);
    return OK;
}

typedef struct Job {
    const CompileRequest *request;
    const Plan *earlier; /* in place of that */
    Plan **plan;
    Diag *diag;
} Job;

static Status compile_in_arena(Arena *arena, void *context) {
    const Job *job = context;
    Compilation c;
    TRY(job->earlier ? compilation_resume(&c, arena, job->earlier, job->diag)
                     : compilation_start(&c, arena, job->request, job->diag));
    return compilation_finish(&c, job->plan);
}

Status compile_spec_text(const CompileRequest *request, Plan **plan, Diag *diag) {
    return arena_run(compile_in_arena, &(Job){request, NULL, plan, diag}, diag);
}

Status rebuild_plan(const PlanSource *source, Plan **plan, Diag *diag) {
    Plan earlier = {*source, default_options};
    Status status = options_restore(&earlier.options, source->options, diag);
    if (status == OK)
        status = arena_run(compile_in_arena, &(Job){NULL, &earlier, plan, diag}, diag);
    options_free(&earlier.options);
    return status;
}
