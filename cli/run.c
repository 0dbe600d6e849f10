#include <stdio.h>

#include "cli/cli.h"

/* A misspelt optional gradient would otherwise count as zeros, in silence. */
static void warn_of_unused_inputs(const Model *model) {
    const char *name;
    for (size_t i = 0; (name = f8_tensors_name(model->inputs, i)); i++) {
        f8_tensor given, bound;
        if (f8_tensors_get(model->inputs, name, &given, NULL) != F8_OK ||
            f8_instance_get(model->instance, name, &bound, NULL) != F8_OK || bound.data != given.data)
            fprintf(stderr, "fuse8: warning: the model does not read '%s' of --input\n", name);
    }
}

static f8_status collect_outputs(Model *model) {
    for (size_t i = 0; i < model->info.tensor_count; i++) {
        f8_tensor_info info = F8_TENSOR_INFO_INIT;
        TRY(f8_plan_tensor(model->plan, i, &info, &model->error));
        if (info.role != F8_RESULT && info.role != F8_INPUT_GRAD && info.role != F8_PARAM_GRAD)
            continue;
        f8_tensor tensor;
        TRY(f8_instance_get(model->instance, info.name, &tensor, &model->error));
        TRY(f8_tensors_put(model->outputs, info.name, &tensor, &model->error));
    }
    return F8_OK;
}

static f8_status run(Model *model, const Arguments *arguments) {
    f8_error *error = &model->error;
    for (size_t i = 0; i < arguments->inputs.count; i++)
        TRY(f8_tensors_load(model->inputs, arguments->inputs.items[i], error));
    if (arguments->state_in)
        TRY(f8_tensors_load(model->state, arguments->state_in, error));
    TRY(model_instantiate(model, arguments, arguments->init));
    TRY(f8_instance_write_state(model->instance, model->state, error));
    TRY(model_bind_inputs(model));

    uint32_t events;
    TRY(f8_step(model->instance, 0, error));
    TRY(f8_wait(model->instance, &events, error));

    /* The new state is laid over the old, so histories that this plan does not use are carried along. */
    TRY(f8_instance_read_state(model->instance, model->state, error));
    TRY(collect_outputs(model));
    const f8_tensors *sets[] = {model->outputs, model->state};
    const char *paths[] = {arguments->output, arguments->state_out};
    TRY(f8_tensors_save_all(sets, paths, arguments->state_out ? 2 : 1, error));

    warn_of_unused_inputs(model);
    if ((arguments->state_in || arguments->state_out) && !model_has_tensor(model, F8_STATE, NULL))
        fprintf(stderr, "fuse8: warning: only the delayed recipe has FP8 state, and this model runs with %s\n",
                model->info.recipe);
    if (events & F8_NONFINITE_CAST)
        fprintf(stderr, "fuse8: warning: an infinity or a NaN met a cast to FP8\n");
    return F8_OK;
}

int command_run(const Arguments *arguments) {
    return with_model(arguments, arguments->init ? WEIGHTS_OR_INIT : WEIGHTS_REQUIRED, run);
}
