/* From the command line to a plan and an instance. */
#include <fnmatch.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "cli/cli.h"

double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

f8_status model_fail(Model *model, f8_status status, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(model->error.message, sizeof model->error.message, format, args);
    va_end(args);
    return model->error.status = status;
}

f8_status model_fail_memory(Model *model) {
    return model_fail(model, F8_ERROR_MEMORY, "out of memory");
}

int report(const f8_error *error) {
    bool has_position = error->status == F8_ERROR_SPEC && strstr(error->message, ": error: ");
    if (has_position)
        fprintf(stderr, "%s\n", error->message);
    else if (launched_rank() >= 0)
        fprintf(stderr, "fuse8: error: rank %d: %s\n", launched_rank(), error->message);
    else
        fprintf(stderr, "fuse8: error: %s\n", error->message);
    return error->status == F8_ERROR_OPTION ? EXIT_USAGE : EXIT_FAILED;
}

typedef struct Emitter {
    const char *folder;
    int count;
    f8_error error; /* the first, after which nothing is written */
} Emitter;

static void emit_source(void *context, const char *kernel, const char *source) {
    Emitter *emitter = context;
    if (emitter->error.status != F8_OK)
        return;
    char path[PATH_MAX + 1]; /* so that one that is cut short is too long to be written */
    snprintf(path, sizeof path, "%s/%02d_%s.cu", emitter->folder, ++emitter->count, kernel);
    mkdir(emitter->folder, 0777); /* if that fails, so does saving */
    f8_text_save(source, path, &emitter->error);
}

static bool has_several_ranks(const Arguments *arguments) {
    return strtol(arguments_setting(arguments, "tp", "1"), NULL, 10) > 1 ||
           strtol(arguments_setting(arguments, "dp", "1"), NULL, 10) > 1 ||
           strtol(arguments_setting(arguments, "ep", "1"), NULL, 10) > 1;
}

static f8_status compile_model(Model *model, const Arguments *arguments, const f8_tensors *weights) {
    Emitter emitter = {arguments->emit_folder};
    f8_compile_options options = arguments->compile;
    options.weights = weights;
    if (has_several_ranks(arguments) && launched_rank() > 0) { /* rank 0 alone dumps and emits */
        options.dump = NULL;
        options.dump_after = NULL;
    } else if (emitter.folder) {
        options.emit = emit_source;
        options.emit_context = &emitter;
    }
    TRY(f8_compile(arguments->model, &options, &model->plan, &model->error));
    if (emitter.error.status != F8_OK)
        model->error = emitter.error;
    return emitter.error.status;
}

static f8_status load_tensors(Model *model, const Arguments *arguments, WeightsNeed need, f8_error *error) {
    TRY(model_load_weights(model, arguments, need, error));
    for (size_t i = 0; i < arguments->inputs.count; i++)
        TRY(f8_tensors_load(model->inputs, arguments->inputs.items[i], error));
    if (arguments->state_in)
        TRY(f8_tensors_load(model->state, arguments->state_in, error));
    if (arguments->text) /* another process reads these two */
        TRY(f8_file_guard_add(arguments->text, error));
    if (arguments->tokenizer && is_folder(arguments->tokenizer))
        TRY(f8_file_guard_add(arguments->tokenizer, error));
    const char *data = arguments->training.data.given, *validation = arguments->training.validation.given;
    if (data) /* token files are opened once the vocabulary is known */
        TRY(f8_file_guard_add(data, error));
    return validation ? f8_file_guard_add(validation, error) : F8_OK;
}

/* The compiler looks at the weights and may write sources, so tensors load first; but a mistake in the model is the
 * first to be reported. */
static f8_status open_model(Model *model, const Arguments *arguments, WeightsNeed need) {
    TRY(f8_tensors_create(&model->params, &model->error));
    TRY(f8_tensors_create(&model->inputs, &model->error));
    TRY(f8_tensors_create(&model->state, &model->error));
    f8_error loading;
    bool loaded = load_tensors(model, arguments, need, &loading) == F8_OK;
    double start = now_ms();
    TRY(compile_model(model, arguments, loaded && f8_tensors_count(model->params) ? model->params : NULL));
    model->compile_ms = now_ms() - start;
    if (!loaded) {
        model->error = loading;
        return loading.status;
    }
    TRY(model_check_weights(model, arguments));
    TRY(f8_tensors_create(&model->outputs, &model->error));
    TRY(model_check_outputs(model, arguments));
    TRY(model_check_inputs(model));
    TRY(f8_plan_describe(model->plan, &model->info, &model->error));
    model_warn_of_unused_options(model, arguments);
    return F8_OK;
}

int with_model(const Arguments *arguments, WeightsNeed need, f8_status (*work)(Model *, const Arguments *)) {
    Model model = {.info = F8_PLAN_INFO_INIT,
                   .place = F8_COMMUNICATOR_INFO_INIT,
                   .inits_params = arguments->init || need == WEIGHTS_OR_INIT};
    bool succeeded = open_model(&model, arguments, need) == F8_OK && work(&model, arguments) == F8_OK;
    if (!succeeded && model.communicator) {
        report(&model.error);
        _exit(EXIT_FAILED); /* leaving in good order would wait for the other ranks, which the launcher now ends */
    }
    f8_engine_destroy(model.engine);
    model_leave_ranks(&model, arguments);
    warn_of_disagreements(model.instance);
    f8_instance_destroy(model.instance);
    f8_weights_destroy(model.weights);
    f8_tensors_destroy(model.outputs);
    f8_tensors_destroy(model.state);
    f8_tensors_destroy(model.inputs);
    f8_tensors_destroy(model.params);
    f8_text_destroy(model.trace);
    f8_plan_destroy(model.plan);
    return succeeded ? EXIT_DONE : report(&model.error);
}

bool model_has_adapter(const Model *model) {
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; f8_plan_tensor(model->plan, i, &info, NULL) == F8_OK; i++)
        if (info.role == F8_PARAM && !fnmatch("*.lora_*scale", info.name, 0))
            return true;
    return false;
}

bool model_has_tensor(const Model *model, f8_role role, const char *name) {
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; f8_plan_tensor(model->plan, i, &info, NULL) == F8_OK; i++)
        if (info.role == role && (!name || !strcmp(info.name, name)))
            return true;
    return false;
}

void model_say_precision(const Model *model) {
    char *line = NULL;
    bool has_line = f8_plan_precision(model->plan, model->params, &line, NULL) == F8_OK;
    fprintf(stderr, "fuse8: precision: %s\n", has_line ? line : model->info.precision);
    f8_text_destroy(line);
}

f8_status model_instantiate(Model *model, const Arguments *arguments) {
    if (model->inits_params)
        TRY(model_init_params(model, arguments));
    TRY(f8_tensors_fill_adapter(model->params, model->plan, arguments->seed, &model->error));
    TRY(f8_weights_create(model->params, &model->weights, &model->error));

    f8_instance_options options = F8_INSTANCE_OPTIONS_INIT;
    options.threads = arguments->threads;
    options.cpu_kernels = arguments->cpu_kernels;
    options.cuda_device = model_gpu(model);
    options.communicator = model->communicator;
    options.context_limit = model->context_limit;
    f8_status status = f8_instance_create(model->plan, model->weights, &options, &model->instance, &model->error);
    if (status == F8_OK)
        f8_instance_seed(model->instance, arguments->seed);
    if (status == F8_OK && !model->place.rank) {
        model_warn_of_unused_weights(model, arguments);
        model_say_precision(model);
    }
    size_t length = strlen(model->error.message);
    if (status == F8_ERROR_TENSOR && !f8_tensors_count(model->params))
        snprintf(model->error.message + length, sizeof model->error.message - length,
                 "; give --weights, or --init for first values");
    return status;
}

/* A row of a serving step may hold the tokens of several sequences. */
void model_warn_of_long_sequences(const Model *model) {
    f8_tensor ids;
    int64_t limit = model->info.context_limit;
    if (model->place.rank || !limit || model_has_tensor(model, F8_LAYER_STATE, NULL) ||
        f8_tensors_get(model->inputs, "input_ids", &ids, NULL) != F8_OK || ids.rank != 2 || ids.shape[1] <= limit)
        return;
    fprintf(stderr,
            "fuse8: warning: sequences of %lld tokens pass the model's limit of %lld (max_position_embeddings)\n",
            (long long)ids.shape[1], (long long)limit);
}
