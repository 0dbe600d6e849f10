/* The training loop. */
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "cli/batches.h"
#include "cli/train_files.h"

enum {
    DEFAULT_VALIDATION_BATCHES = 16,
    LASTING_LINES = 20,         /* of progress, in a run; a terminal also shows every step in between */
    MOST_SKIPPED_IN_A_ROW = 50, /* far more than a loss scale takes to settle */
    EXIT_SIGNALLED = 128        /* plus the number of the signal, as in a shell */
};

typedef struct Trainer {
    Model *model;
    const Arguments *arguments;
    const Training *options;
    Batches batches;
    TokenFile data, validation;
    RunFolder folder;
    Position position;
    int64_t steps, windows_a_step, skipped_in_a_row;
    f8_progress progress;
    double mean_ms; /* of the latest steps */
    bool is_terminal;
} Trainer;

static volatile sig_atomic_t stop_signal;

static void ask_to_stop(int number) {
    stop_signal = number;
}

/* The same signal again ends the process at once, which leaves the last checkpoint whole. */
static void catch_signals(void) {
    struct sigaction action = {.sa_handler = ask_to_stop, .sa_flags = (int)SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGUSR1, &action, NULL);
}

/* Of the way from the last rate to the peak, when a share of the steps after the warm-up is done. */
static double share_left(const char *schedule, double done) {
    if (!strcmp(schedule, "cosine"))
        return (1 + cos(M_PI * done)) / 2;
    return !strcmp(schedule, "linear") ? 1 - done : 1;
}

static double rate_at(const Trainer *t, int64_t step) {
    const Training *o = t->options;
    int64_t warmup = o->warmup < 0 ? t->steps / 20 : o->warmup;
    if (step < warmup)
        return o->rate * (double)(step + 1) / (double)warmup;
    double last = o->final_rate < 0 ? o->rate / 10 : o->final_rate;
    double done = (double)(step - warmup) / fmax((double)(t->steps - 1 - warmup), 1);
    return last + (o->rate - last) * share_left(o->schedule, done);
}

static f8_status read_loss(const Trainer *t, double *loss) {
    Model *model = t->model;
    f8_tensor result;
    TRY(f8_instance_get(model->instance, t->batches.loss, &result, &model->error));
    TRY(f8_tensors_put(model->state, t->batches.loss, &result, &model->error));
    TRY(f8_tensors_convert(model->state, t->batches.loss, F8_F32, &model->error));
    TRY(f8_tensors_get(model->state, t->batches.loss, &result, &model->error));
    *loss = *(const float *)result.data;
    return F8_OK;
}

/* Every replica takes the same batches. */
static f8_status validate(const Trainer *t, LogEntry *entry) {
    Model *model = t->model;
    int64_t batches = batches_windows(&t->batches, &t->validation) / t->batches.sequences;
    int64_t most = t->options->validation_batches ? t->options->validation_batches : DEFAULT_VALIDATION_BATCHES;
    if (batches > most)
        batches = most;
    if (!batches)
        batches = 1; /* a short file wraps around */
    double total = 0, labels = 0;
    for (int64_t batch = 0; batch < batches; batch++) {
        double counted = (double)batches_fill(&t->batches, &t->validation, batch * t->batches.sequences, NULL), loss;
        TRY(f8_evaluate(model->instance, NULL, &model->error));
        TRY(f8_wait(model->instance, NULL, &model->error));
        TRY(read_loss(t, &loss));
        total += counted * loss;
        labels += counted;
    }
    entry->is_validated = true;
    entry->validation_loss = total / fmax(labels, 1);
    return F8_OK;
}

static f8_status take_step(Trainer *t, LogEntry *entry) {
    Model *model = t->model;
    double start = now_ms();
    *entry = (LogEntry){t->position.step + 1, rate_at(t, t->position.step), t->progress.loss_scale,
                        .progress = &t->progress};
    for (int64_t micro = 0, last = t->options->micro_batches - 1; micro <= last; micro++) {
        int64_t first = t->position.window + (micro * model->info.dp + model_replica(model)) * t->batches.sequences;
        batches_fill(&t->batches, &t->data, first, &t->arguments->seed);
        uint32_t flags = micro ? F8_ACCUMULATE : 0;
        TRY(micro < last ? f8_step(model->instance, flags | F8_DEFER_REDUCTION, &model->error)
                         : f8_train_step(model->instance, flags, entry->rate, &t->options->optimizer, &model->error));
    }
    TRY(f8_wait(model->instance, NULL, &model->error));
    TRY(f8_instance_progress(model->instance, &t->progress, &model->error));
    t->position = (Position){entry->step, t->position.window + t->windows_a_step};
    t->skipped_in_a_row = t->progress.verdict == F8_APPLIED ? 0 : t->skipped_in_a_row + 1;
    double ms = now_ms() - start;
    entry->tokens_per_s = (double)(t->windows_a_step * t->batches.stride) / ms * 1e3;
    t->mean_ms = t->mean_ms > 0 ? 0.9 * t->mean_ms + 0.1 * ms : ms;
    return F8_OK;
}

static void show(const Trainer *t, const LogEntry *entry) {
    static const char *const reasons[] = {[F8_SKIPPED_OVERFLOW] = "an infinity or a NaN met a cast to FP8",
                                          [F8_SKIPPED_NONFINITE] = "a gradient is not finite",
                                          [F8_SKIPPED_EMPTY] = "it has no labels"};
    const f8_progress *p = entry->progress;
    bool is_skipped = p && p->verdict != F8_APPLIED;
    bool lasts = entry->is_validated || is_skipped || entry->step == 1 ||
                 entry->step * LASTING_LINES / t->steps != (entry->step - 1) * LASTING_LINES / t->steps;
    if (t->model->place.rank || !(lasts || t->is_terminal))
        return;
    fprintf(stderr, "%sstep %*" PRId64 "/%" PRId64, t->is_terminal ? "\r\033[K" : "", (int)log10((double)t->steps) + 1,
            entry->step, t->steps);
    int64_t left = (int64_t)((double)(t->steps - entry->step) * t->mean_ms / 1e3 + 0.5);
    if (p)
        fprintf(stderr, "  loss %.4f  %.0f tokens/s  %" PRId64 ":%02d:%02d left", p->loss,
                (double)(t->windows_a_step * t->batches.stride) / t->mean_ms * 1e3, left / 3600, (int)(left / 60 % 60),
                (int)(left % 60));
    if (entry->is_validated)
        fprintf(stderr, "  validation loss %.4f", entry->validation_loss);
    if (is_skipped)
        fprintf(stderr, "  skipped: %s", reasons[p->verdict]);
    if (is_skipped && p->loss_scale != entry->loss_scale)
        fprintf(stderr, "; the loss scale falls to %.0f", p->loss_scale);
    fputs(lasts ? "\n" : "", stderr);
}

static f8_status record(const Trainer *t, LogEntry entry) {
    int32_t every = t->options->validate_every;
    if (t->validation.count && (!entry.step || entry.step == t->steps || (every && entry.step % every == 0)))
        TRY(validate(t, &entry));
    show(t, &entry);
    return run_folder_log(t->model, &t->folder, entry);
}

static void announce(const Trainer *t, const char *what, const char *path) {
    if (!t->model->place.rank)
        fprintf(stderr, "%s%s %s\n", t->is_terminal ? "\r\033[K" : "", what, path);
}

static f8_status run_steps(Trainer *t) {
    Model *model = t->model;
    if (!t->position.step && t->validation.count)
        TRY(record(t, (LogEntry){0}));
    while (t->position.step < t->steps) {
        LogEntry entry;
        TRY(take_step(t, &entry));
        TRY(record(t, entry));
        int32_t stops = stop_signal;
        TRY(f8_instance_agree(model->instance, &stops, &model->error));
        bool is_stuck = t->skipped_in_a_row == MOST_SKIPPED_IN_A_ROW;
        if (stops || is_stuck || entry.step == t->steps || entry.step % t->options->save_every == 0)
            TRY(run_folder_save(model, &t->folder, t->position));
        if (is_stuck)
            return model_fail(
                model, F8_ERROR_DATA,
                "%d steps in a row were skipped, so training has stopped; %s has the params from before them",
                MOST_SKIPPED_IN_A_ROW, t->folder.checkpoint);
        if (stops && entry.step < t->steps) {
            stop_signal = stops;
            announce(t, "Stopped. --resume goes on from", t->folder.checkpoint);
            return F8_OK;
        }
    }
    TRY(run_folder_export(model, t->arguments, &t->folder));
    stop_signal = 0;
    announce(t, "The trained model is", t->folder.model);
    return F8_OK;
}

static f8_status set_up(Trainer *t) {
    Model *model = t->model;
    const Training *o = t->options;
    if (!strcmp(model->info.optimizer, "none"))
        return model_fail(model, F8_ERROR_UNSUPPORTED,
                          "train needs a plan that was compiled with --mode train --optimizer adamw");
    TRY(model_join_ranks(model, t->arguments));
    TRY(batches_open(model, o->ignored_token, &t->batches));
    TRY(batches_open_file(model, &t->batches, o->data, o->token_type, &t->data));
    if (o->validation)
        TRY(batches_open_file(model, &t->batches, o->validation, o->token_type, &t->validation));
    t->windows_a_step = t->batches.sequences * o->micro_batches * model->info.dp;
    t->steps = t->arguments->steps ? t->arguments->steps
                                   : (batches_windows(&t->batches, &t->data) - 1) / t->windows_a_step + 1;

    TRY(model_instantiate(model, t->arguments));
    TRY(model_bind_inputs(model));
    f8_instance_seed(model->instance, t->arguments->seed);
    TRY(run_folder_open(model, t->arguments, &t->folder, &t->position));
    if (!model->place.rank)
        fprintf(stderr,
                "Training with the recipe %s on %s: %" PRId64 " steps of %" PRId64 " tokens, %.3g passes over %s\n",
                model->info.recipe, model->info.target, t->steps, t->windows_a_step * t->batches.stride,
                (double)t->steps * (double)t->windows_a_step / (double)batches_windows(&t->batches, &t->data), o->data);
    if (!model->place.rank && t->position.step)
        fprintf(stderr, "Resuming after step %" PRId64 "\n", t->position.step);
    return f8_instance_progress(model->instance, &t->progress, &model->error);
}

static f8_status train(Model *model, const Arguments *arguments) {
    Trainer t = {model, arguments, &arguments->training, .progress = F8_PROGRESS_INIT,
                 .is_terminal = isatty(STDERR_FILENO)};
    f8_status status = set_up(&t);
    if (status == F8_OK) {
        catch_signals();
        status = run_steps(&t);
    }
    run_folder_close(&t.folder);
    token_file_close(&t.validation);
    token_file_close(&t.data);
    return status;
}

int command_train(const Arguments *arguments) {
    Arguments full = *arguments;
    Training *o = &full.training;
    if (!o->data)
        return usage_error("train", "train needs a token file: give it with --data");
    if (strcmp(o->schedule, "cosine") != 0 && strcmp(o->schedule, "linear") != 0 &&
        strcmp(o->schedule, "constant") != 0)
        return usage_error("train", "--lr-schedule must be cosine, linear or constant, but it is '%s'", o->schedule);
    if (o->optimizer.beta1 >= 1 || o->optimizer.beta2 >= 1)
        return usage_error("train", "--beta1 and --beta2 must be below 1");
    o->optimizer.beta1 = fmax(o->optimizer.beta1, F8_TRUE_ZERO);
    o->optimizer.beta2 = fmax(o->optimizer.beta2, F8_TRUE_ZERO);
    if ((o->validate_every || o->validation_batches) && !o->validation)
        return usage_error("train", "%s needs a token file: give it with --validation",
                           o->validate_every ? "--validate-every" : "--validation-batches");
    if (!is_plan(full.model)) {
        full.compile.mode = full.compile.mode ? full.compile.mode : "train";
        full.compile.optimizer = full.compile.optimizer ? full.compile.optimizer : "adamw";
    }
    int status = with_model(&full, WEIGHTS_REQUIRED, train);
    return status == EXIT_DONE && stop_signal ? EXIT_SIGNALLED + stop_signal : status;
}
