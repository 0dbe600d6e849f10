/* What a training run will need of memory, and which options would make it fit. Each figure is that of a plan which
 * was compiled with those options. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/forecast.h"
#include "cli/host_memory.h"

enum { MOST_PARTS = 16, TEXT_ROOM = 160 };

typedef struct Label {
    char text[TEXT_ROOM];
} Label;

__attribute__((format(printf, 1, 2))) static Label label(const char *format, ...) {
    Label made;
    va_list args;
    va_start(args, format);
    vsnprintf(made.text, sizeof made.text, format, args);
    va_end(args);
    return made;
}

static Label bytes_label(int64_t bytes) {
    return bytes < 1 << 30 ? label("%.0f MiB", (double)bytes / 0x1p20) : label("%.2f GiB", (double)bytes / 0x1p30);
}

/* ---- What a plan needs */

typedef struct Forecast {
    struct {
        const char *purpose;
        int64_t bytes;
    } parts[MOST_PARTS];
    int count;
    int64_t total;
} Forecast;

typedef struct Forecaster {
    Model *model;
    const Arguments *arguments;
    bool is_on_host;
    int64_t local_ranks;   /* which share the host's memory */
    int64_t process_bytes; /* what the process holds already, if it runs on the host */
    int64_t available;     /* to this rank, with those */
} Forecaster;

static int64_t option_number(const f8_plan *plan, const char *name) {
    const char *value = f8_plan_option(plan, name, 0);
    return value ? strtoll(value, NULL, 10) : 0;
}

static void add_part(Forecast *forecast, const char *purpose, int64_t bytes) {
    forecast->parts[forecast->count].purpose = purpose;
    forecast->parts[forecast->count++].bytes = bytes;
    forecast->total += bytes;
}

/* Trained params are written one at a time, each whole. Of frozen ones rank 0 takes copies, unless they lie under an
 * adapter. */
static int64_t saving_bytes(const Forecaster *f, const f8_plan *plan) {
    int64_t largest = 0, frozen = 0;
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; f8_plan_tensor(plan, i, &info, NULL) == F8_OK; i++) {
        int64_t bytes = info.role == F8_PARAM ? info.whole_count * (int64_t)f8_dtype_size(info.dtype) : 0;
        largest = bytes > largest ? bytes : largest;
        frozen += info.frozen ? bytes : 0;
    }
    return largest + (option_number(plan, "lora_rank") ? 0 : frozen / f->local_ranks);
}

static Forecast forecast_of(const Forecaster *f, const f8_plan *plan) {
    Forecast forecast = {0};
    int32_t threads = f->arguments->threads ? f->arguments->threads : f->model->place.threads;
    const char *purpose;
    int64_t bytes;
    for (size_t i = 0; i + 2 < MOST_PARTS && (purpose = f8_plan_memory(plan, threads, i, &bytes)); i++)
        add_part(&forecast, purpose, bytes);
    add_part(&forecast, "saving", f->is_on_host ? saving_bytes(f, plan) : 0);
    add_part(&forecast, "the program", f->process_bytes);
    return forecast;
}

static f8_status find_available(Forecaster *f) {
    f->process_bytes = f->is_on_host ? resident_bytes() : 0;
    f->available = f->arguments->cluster.memory_bytes;
    if (f->available)
        return F8_OK;
    if (f->is_on_host) {
        f->available = host_memory_of_rank(f->local_ranks);
        return F8_OK;
    }
    size_t free_bytes;
    TRY(f8_gpu_free_memory((size_t)model_gpu(f->model), &free_bytes, &f->model->error));
    f->available = (int64_t)free_bytes;
    return F8_OK;
}

/* Parts below a hundredth of the whole go unnamed. */
static void print_forecast(const Forecaster *f, const Forecast *forecast) {
    fprintf(stderr, "Memory%s: %s of the %s that %s", f->model->communicator ? " of each rank" : "",
            bytes_label(forecast->total).text, bytes_label(f->available).text,
            f->arguments->cluster.memory_bytes ? "--memory allows"
            : f->is_on_host                    ? "are available"
                                               : "the GPU has free");
    const char *separator = ": ";
    for (int i = 0; i < forecast->count; i++)
        if (forecast->parts[i].bytes >= forecast->total / 100) {
            fprintf(stderr, "%s%s %s", separator, forecast->parts[i].purpose,
                    bytes_label(forecast->parts[i].bytes).text);
            separator = ", ";
        }
    fputc('\n', stderr);
}

/* ---- What would make it fit */

/* A compile option, and the words that ask for it. It has no name if it does not apply to the run. */
typedef struct Remedy {
    const char *name;
    Label value, words;
} Remedy;

static Remedy flag_if(bool applies, const Forecaster *f, const char *name, const char *flag) {
    return (Remedy){applies && !option_number(f->model->plan, name) ? name : NULL, label("1"), label("%s", flag)};
}

static Remedy shard_optimizer(const Forecaster *f) {
    return flag_if(f->model->info.dp > 1, f, "shard_optimizer", "--shard-optimizer");
}

static Remedy shard_tokens(const Forecaster *f) {
    return flag_if(f->model->info.tp > 1, f, "sequence_parallel", "--sequence-parallel");
}

static Remedy shard_experts(const Forecaster *f) {
    int dp = f->model->info.dp;
    return (Remedy){dp > option_number(f->model->plan, "ep") ? "ep" : NULL, label("%d", dp), label("--ep %d", dp)};
}

/* Each update still sees as many sequences. */
static Remedy shrink_batch(const Forecaster *f) {
    const char *name;
    int64_t bound;
    for (size_t i = 0; f8_plan_dim(f->model->plan, i, &name, &bound, NULL) == F8_OK; i++)
        if (!strcmp(name, "batch") && bound > 1)
            return (Remedy){"define", label("batch=1"),
                            label("-D batch=1 --micro-batches %" PRId64, bound * f->arguments->training.micro_batches)};
    return (Remedy){0};
}

/* The layers are the calls that are numbered, as the names of their params show. */
static Remedy recompute_layers(const Forecaster *f) {
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; f8_plan_tensor(f->model->plan, i, &info, NULL) == F8_OK; i++) {
        const char *number = info.role == F8_PARAM ? strstr(info.name, ".0.") : NULL;
        if (number) {
            Label glob = label("%.*s.*", (int)(number - info.name), info.name);
            return (Remedy){"recompute", glob, label("--recompute '%.140s'", glob.text)};
        }
    }
    return (Remedy){0};
}

static Remedy narrow_moments(const Forecaster *f) {
    (void)f;
    return (Remedy){"moment_type", label("bf16"), label("--moment-type bf16")};
}

static Remedy adapt(const Forecaster *f) {
    return (Remedy){option_number(f->model->plan, "lora_rank") ? NULL : "lora_rank", label("16"),
                    label("--lora-rank 16")};
}

/* From those that change the run least. */
static Remedy (*const remedies[])(const Forecaster *) = {shard_optimizer,  shard_tokens,   shard_experts, shrink_batch,
                                                         recompute_layers, narrow_moments, adapt};
enum { REMEDY_COUNT = sizeof remedies / sizeof *remedies };

/* INT64_MAX if the model does not compile so. */
static int64_t need_with(const Forecaster *f, const Remedy *chosen, int count) {
    f8_compile_options options = f->arguments->compile;
    f8_setting *settings = calloc(options.setting_count + (size_t)count, sizeof *settings);
    if (!settings)
        return INT64_MAX;
    memcpy(settings, options.settings, options.setting_count * sizeof *settings);
    for (int i = 0; i < count; i++)
        settings[options.setting_count++] = (f8_setting){chosen[i].name, chosen[i].value.text};
    options.settings = settings;
    options.weights = f8_tensors_count(f->model->params) ? f->model->params : NULL;
    options.dump_after = NULL;
    options.dump = NULL;
    f8_plan *plan = NULL;
    int64_t need =
        f8_compile(f->arguments->model, &options, &plan, NULL) == F8_OK ? forecast_of(f, plan).total : INT64_MAX;
    f8_plan_destroy(plan);
    free(settings);
    return need;
}

__attribute__((format(printf, 2, 3))) static void add_to_error(Model *model, const char *format, ...) {
    size_t length = strlen(model->error.message);
    va_list args;
    va_start(args, format);
    vsnprintf(model->error.message + length, sizeof model->error.message - length, format, args);
    va_end(args);
}

static void name_remedies(const Forecaster *f, const Remedy *chosen, int count, int64_t need) {
    add_to_error(f->model, "\n%12s  %s with", bytes_label(need).text,
                 need <= f->available ? "fits" : "is still too much,");
    for (int i = 0; i < count; i++)
        add_to_error(f->model, " %s", chosen[i].words.text);
}

static bool is_worthwhile(int64_t need, int64_t before) {
    return need < before - before / 100;
}

/* The first ones, until they fit together. */
static void combine_remedies(const Forecaster *f, const Remedy *useful, int count, int64_t need) {
    Remedy chosen[REMEDY_COUNT] = {useful[0]};
    int taken = 1;
    for (int i = 1; i < count && need > f->available; i++) {
        chosen[taken] = useful[i];
        int64_t less = need_with(f, chosen, taken + 1);
        if (less <= f->available || is_worthwhile(less, need)) {
            need = less;
            taken++;
        }
    }
    if (taken > 1)
        name_remedies(f, chosen, taken, need);
}

static void list_remedies(const Forecaster *f, int64_t total) {
    Remedy useful[REMEDY_COUNT];
    int64_t needs[REMEDY_COUNT];
    int count = 0;
    for (int i = 0; i < REMEDY_COUNT; i++) {
        useful[count] = remedies[i](f);
        needs[count] = useful[count].name ? need_with(f, &useful[count], 1) : INT64_MAX;
        if (needs[count] <= f->available || is_worthwhile(needs[count], total)) {
            name_remedies(f, &useful[count], 1, needs[count]);
            count++;
        }
    }
    int too_small = 0; /* those that fit alone need no other */
    for (int i = 0; i < count; i++)
        if (needs[i] > f->available) {
            useful[too_small] = useful[i];
            needs[too_small++] = needs[i];
        }
    if (too_small > 1)
        combine_remedies(f, useful, too_small, needs[0]);
}

f8_status forecast_memory(Model *model, const Arguments *arguments) {
    Forecaster f = {model, arguments, !strcmp(model->info.target, "cpu"),
                    model->communicator ? launched_local_ranks() : 1};
    TRY(find_available(&f));
    Forecast forecast = forecast_of(&f, model->plan);
    if (!model->place.rank)
        print_forecast(&f, &forecast);
    if (forecast.total <= f.available)
        return F8_OK;
    model_fail(model, F8_ERROR_MEMORY, "the run needs %s of memory, and has %s", bytes_label(forecast.total).text,
               bytes_label(f.available).text);
    if (!is_plan(arguments->model))
        list_remedies(&f, forecast.total);
    add_to_error(model, "\nShorter sequences or more ranks need less too. --memory SIZE sets another limit.");
    return F8_ERROR_MEMORY;
}
