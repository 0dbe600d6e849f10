/* The commands that only compile: compile, explain and import. */
#include <stdio.h>

#include "cli/cli.h"

static f8_status save(Model *model, const Arguments *arguments) {
    TRY(f8_plan_save(model->plan, arguments->output, &model->error));
    model_warn_of_unused_weights(model, arguments);
    fprintf(stderr, "%s: %s on %s, recipe %s, %zu kernels a step, compiled in %.1f ms\n", arguments->output,
            model->info.mode, model->info.target, model->info.recipe, model->info.kernel_count, model->compile_ms);
    return F8_OK;
}

int command_compile(const Arguments *arguments) {
    return with_model(arguments, WEIGHTS_IF_GIVEN, save);
}

f8_status model_save_page(Model *model, const Arguments *arguments, const f8_error_table *errors) {
    char *html;
    TRY(f8_plan_draw(model->plan, arguments->model, errors, &html, &model->error));
    f8_status status = f8_text_save(html, arguments->html, &model->error);
    f8_text_destroy(html);
    return status;
}

/* A page takes the place of the text, but not of JSON. */
static f8_status explain(Model *model, const Arguments *arguments) {
    if (arguments->html)
        TRY(model_save_page(model, arguments, NULL));
    if (arguments->json || !arguments->html) {
        char *text;
        TRY(f8_plan_explain_on(model->plan, &arguments->cluster, arguments->json ? F8_EXPLAIN_JSON : F8_EXPLAIN_TEXT,
                               &text, &model->error));
        printf("%s%s", text, arguments->json ? "\n" : "");
        f8_text_destroy(text);
    }
    model_warn_of_unused_weights(model, arguments);
    return F8_OK;
}

int command_explain(const Arguments *arguments) {
    return with_model(arguments, WEIGHTS_IF_GIVEN, explain);
}

int command_import(const Arguments *arguments) {
    f8_error error;
    char *spec;
    if (f8_import_family(arguments->model, arguments->family, &spec, &error) != F8_OK)
        return report(&error);
    fputs(spec, stdout);
    f8_text_destroy(spec);
    return EXIT_DONE;
}
