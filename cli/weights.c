/* The tensors of a model's own folder and of --weights. */
#include <stdio.h>

#include "cli/cli.h"

/* A folder with only its config.json still serves if the weights can come from elsewhere. Those that it has in another
 * form can be given again, or be made up for a benchmark, but --init does not replace them. */
static f8_status load_own_weights(Model *model, const Arguments *arguments, WeightsNeed need, f8_error *error) {
    if (!is_folder(arguments->model))
        return F8_OK;
    f8_status status = f8_tensors_load(model->params, arguments->model, error);
    bool has_other_source = need == WEIGHTS_OR_INIT || arguments->weights.count;
    if (status == F8_ERROR_TENSOR && (has_other_source || arguments->init))
        return F8_OK;
    return status == F8_ERROR_UNSUPPORTED && has_other_source ? F8_OK : status;
}

f8_status model_load_weights(Model *model, const Arguments *arguments, WeightsNeed need, f8_error *error) {
    if (arguments->adapter && arguments_setting(arguments, "lora_rank", NULL)) {
        *error =
            (f8_error){F8_ERROR_OPTION, "--adapter brings its own ranks and targets, so --lora-rank cannot go with it"};
        return error->status;
    }
    if (need == WEIGHTS_IF_GIVEN && !arguments->weights.count && !arguments->adapter)
        return F8_OK;
    TRY(load_own_weights(model, arguments, need, error));
    model->own_count = f8_tensors_count(model->params);
    for (size_t i = 0; i < arguments->weights.count; i++)
        TRY(f8_tensors_load_weights(model->params, arguments->weights.items[i], error));
    return arguments->adapter ? f8_tensors_load_adapter(model->params, arguments->adapter, error) : F8_OK;
}

f8_status model_check_weights(Model *model, const Arguments *arguments) {
    TRY(f8_tensors_name_for(model->params, model->plan, &model->error));
    for (size_t i = 0; i < arguments->weights.count; i++)
        TRY(f8_plan_check_folder(model->plan, arguments->weights.items[i], model->params, &model->error));
    return f8_plan_check_overlay(model->plan, model->params, NULL, &model->error);
}

/* The first of these tensors that the plan would leave out, and how many there are. */
static const char *find_unused(const Model *model, size_t first, size_t end, size_t *count) {
    const char *example = NULL;
    *count = 0;
    for (size_t i = first; i < end && i < f8_tensors_count(model->params); i++) {
        const char *name = f8_tensors_name(model->params, i);
        if (!f8_plan_accounts_for(model->plan, model->params, name) && !(*count)++)
            example = name;
    }
    return example;
}

static void warn_of_unused_tensors(const Model *model, size_t first, size_t end, const char *source) {
    size_t count;
    const char *example = find_unused(model, first, end, &count);
    if (example)
        fprintf(stderr, "fuse8: warning: the model has no param for %zu of the tensors in %s, such as '%s'\n", count,
                source, example);
}

/* A spec may be only a part of the model that its weights are from. */
void model_warn_of_unused_weights(const Model *model, const Arguments *arguments) {
    warn_of_unused_tensors(model, 0, model->own_count, arguments->model);
    warn_of_unused_tensors(model, model->own_count, f8_tensors_count(model->params), "--weights");
}

/* A misspelt name would otherwise leave a random weight in its place. */
f8_status model_init_params(Model *model, const Arguments *arguments) {
    size_t given = f8_tensors_count(model->params), count;
    TRY(f8_tensors_fill(model->params, model->plan, F8_PARAM, arguments->seed, &model->error));
    const char *drawn = f8_tensors_name(model->params, given), *unused = find_unused(model, 0, given, &count);
    warn_of_unused(arguments->init && !drawn, "--init", "the weights have every param");
    if (drawn && unused)
        return model_fail(model, F8_ERROR_TENSOR,
                          "'%s' would be drawn at random, while the model has no param for '%s' of the weights", drawn,
                          unused);
    return F8_OK;
}
