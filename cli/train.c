/* The training loop. */
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "cli/forecast.h"
#include "cli/stop.h"
#include "cli/train_data.h"
#include "cli/train_validation.h"
#include "cli/vocabulary.h"

enum {
    MOST_BATCHES_TRIED = 16,    /* in search of one with labels */
    VALIDATIONS_FOR_BEST = 10,  /* in a run, by default */
    LASTING_LINES = 20,         /* of progress, in a run; a terminal also shows every step in between */
    MOST_SKIPPED_IN_A_ROW = 50, /* far more than a loss scale takes to settle */
    EXIT_SIGNALLED = 128,       /* plus the number of the signal, as in a shell */
    STOP_FOR_FAILURE = 1 << 16  /* above any signal's number */
};

typedef struct Trainer {
    Model *model;
    const Arguments *arguments;
    const Training *options;
    Batches batches;
    Dataset data;
    Validation validation;
    RunFolder folder;
    RunRecord run;
    int64_t steps, windows_a_step, skipped_in_a_row;
    int64_t applied_before; /* the updates of a finished run that this one extends */
    f8_progress progress;
    LogEntry start;              /* validated, unless the run has resumed or has no data for it */
    double mean_ms, mean_tokens; /* of the latest steps */
    bool is_terminal;
} Trainer;

static int stopped_by; /* the signal for which the run has ended early */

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

static f8_status take_step(Trainer *t, LogEntry *entry) {
    Model *model = t->model;
    double start = now_ms();
    *entry = (LogEntry){t->run.position.step + 1, rate_at(t, t->run.position.step), t->progress.loss_scale,
                        .progress = &t->progress};
    Selection selection = {t->run.position.window, &t->arguments->seed, model_replica(model), model->info.dp};
    double tokens = 0;
    for (int64_t micro = 0, last = t->options->micro_batches - 1; micro <= last; micro++) {
        BatchCounts counts;
        TRY(batches_fill(model, &t->batches, &t->data, selection, &counts));
        selection.first += selection.replicas * t->batches.sequences;
        tokens += (double)counts.tokens;
        uint32_t flags = micro ? F8_ACCUMULATE : 0;
        TRY(micro < last ? f8_step(model->instance, flags | F8_DEFER_REDUCTION, &model->error)
                         : f8_train_step(model->instance, flags, entry->rate, &t->options->optimizer, &model->error));
    }
    TRY(f8_wait(model->instance, NULL, &model->error));
    TRY(f8_instance_progress(model->instance, &t->progress, &model->error));
    t->run.position = (Position){entry->step, t->run.position.window + t->windows_a_step};
    t->skipped_in_a_row = t->progress.verdict == F8_APPLIED ? 0 : t->skipped_in_a_row + 1;
    double ms = now_ms() - start;
    entry->tokens_per_s = tokens / ms * 1e3;
    t->mean_tokens = t->mean_ms > 0 ? 0.9 * t->mean_tokens + 0.1 * tokens : tokens;
    t->mean_ms = t->mean_ms > 0 ? 0.9 * t->mean_ms + 0.1 * ms : ms;
    return F8_OK;
}

static const char *const skip_reasons[] = {[F8_SKIPPED_OVERFLOW] = "an infinity or a NaN met a cast to FP8",
                                           [F8_SKIPPED_NONFINITE] = "the loss or a gradient is not finite",
                                           [F8_SKIPPED_EMPTY] = "it has no labels"};

static void show(const Trainer *t, const LogEntry *entry) {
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
                t->mean_tokens / t->mean_ms * 1e3, left / 3600, (int)(left / 60 % 60), (int)(left % 60));
    if (entry->is_validated)
        fprintf(stderr, "  validation loss %.4f", entry->validation_loss);
    if (is_skipped)
        fprintf(stderr, "  skipped: %s", skip_reasons[p->verdict]);
    if (is_skipped && p->loss_scale != entry->loss_scale)
        fprintf(stderr, "; the loss scale falls to %.0f", p->loss_scale);
    fputs(lasts ? "\n" : "", stderr);
}

static bool is_validation_due(const Trainer *t, int64_t step) {
    int64_t every = t->options->validate_every;
    if (!every && t->options->keep_best)
        every = (t->steps - 1) / VALIDATIONS_FOR_BEST + 1;
    return t->validation.batches && (!step || step == t->steps || (every && step % every == 0));
}

static f8_status review(const Trainer *t, LogEntry *entry) {
    if (is_validation_due(t, entry->step))
        TRY(validate(t->model, &t->batches, &t->validation, entry));
    show(t, entry);
    return F8_OK;
}

static void announce(const Trainer *t, const char *what, const char *path) {
    if (!t->model->place.rank)
        fprintf(stderr, "%s%s %s\n", t->is_terminal ? "\r\033[K" : "", what, path);
}

static f8_status check_token_file(Model *model, const TokenFile *file) {
    return token_file_has_changed(file)
               ? model_fail(model, F8_ERROR_IO, "the token file %s was changed while the run was reading it",
                            file->path)
               : F8_OK;
}

/* Gives all ranks the signal that any has had, or STOP_FOR_FAILURE if the log cannot be written or the tokens no longer
 * read: both save first. */
static f8_status log_and_agree(const Trainer *t, LogEntry entry, int32_t *stops) {
    Model *model = t->model;
    bool is_sound = run_folder_log(model, &t->folder, entry) == F8_OK &&
                    check_token_file(model, &t->data.file) == F8_OK &&
                    check_token_file(model, &t->validation.data.file) == F8_OK;
    *stops = is_sound ? stop_signal() : STOP_FOR_FAILURE;
    f8_error error;
    f8_status status = f8_instance_agree(t->model->instance, stops, &error);
    if (is_sound && *stops == STOP_FOR_FAILURE)
        model_fail(model, F8_ERROR_IO, "another rank cannot write the log or read the tokens");
    return status == F8_OK ? F8_OK : model_fail(model, status, "%s", error.message);
}

/* A batch without labels says nothing against the params. */
static bool has_overflowed(const Trainer *t) {
    return t->progress.verdict == F8_SKIPPED_OVERFLOW || t->progress.verdict == F8_SKIPPED_NONFINITE;
}

static f8_status stop_early(Trainer *t, int32_t reason) {
    Model *model = t->model;
    f8_error cause = model->error;
    TRY(run_folder_save(model, &t->folder, &t->run, has_overflowed(t) ? SAVE_IN_DOUBT : SAVE_ONLY));
    announce(t, "Stopped. --resume goes on from", t->folder.checkpoint);
    if (reason != STOP_FOR_FAILURE) {
        stopped_by = reason;
        return F8_OK;
    }
    return model_fail(model, F8_ERROR_IO, "%s", cause.message);
}

/* A step or an evaluation fails so, on all ranks together, when a file of weights has changed. */
static f8_status save_if_unreadable(Trainer *t, f8_status status) {
    return status == F8_ERROR_IO ? stop_early(t, STOP_FOR_FAILURE) : status;
}

static f8_status fail_without_update(const Trainer *t) {
    uint32_t verdict = t->progress.verdict; /* which a checkpoint may have given */
    bool is_known = verdict && verdict < sizeof skip_reasons / sizeof *skip_reasons;
    return model_fail(t->model, F8_ERROR_DATA, "every step was skipped, so nothing was trained%s%s",
                      is_known ? "; in the last, " : "", is_known ? skip_reasons[verdict] : "");
}

/* For params that may be of less use than those of an earlier checkpoint. */
static f8_status save_unless_saved_before(Trainer *t, int32_t *has_earlier) {
    Model *model = t->model;
    TRY(run_folder_follow(model, &t->folder));
    *has_earlier = !model->place.rank && is_present(t->folder.checkpoint);
    TRY(f8_instance_agree(model->instance, has_earlier, &model->error));
    return *has_earlier ? F8_OK : run_folder_save(model, &t->folder, &t->run, SAVE_ONLY);
}

static f8_status fail_when_stuck(Trainer *t) {
    if (t->progress.applied == t->applied_before)
        return fail_without_update(t);
    int32_t keeps_earlier = false;
    TRY(has_overflowed(t) ? save_unless_saved_before(t, &keeps_earlier)
                          : run_folder_save(t->model, &t->folder, &t->run, SAVE_ONLY));
    return model_fail(t->model, F8_ERROR_DATA, "%d steps in a row were skipped, so training has stopped; %s %s",
                      MOST_SKIPPED_IN_A_ROW, t->folder.checkpoint,
                      keeps_earlier ? "is left as it was" : "has the params from before them");
}

static f8_status evaluate_without_histories(const Trainer *t, f8_tensors *histories, double *loss) {
    Model *model = t->model;
    TRY(f8_instance_read_state(model->instance, histories, &model->error));
    TRY(f8_instance_write_state(model->instance, NULL, &model->error));
    f8_status status = evaluate_batch(model, &t->batches, loss);
    TRY(f8_instance_write_state(model->instance, histories, &model->error));
    return status;
}

/* No step has run with the params that the last one left, so they are tried on a batch that has labels, from `window`
 * on. Delayed scales are those of earlier params, and would hide an overflow by saturating. */
static f8_status try_params(const Trainer *t, int64_t window, int32_t *has_diverged) {
    Model *model = t->model;
    BatchCounts counts = {0};
    for (int64_t batch = 0; batch < MOST_BATCHES_TRIED && !counts.labels; batch++) {
        Selection selection = {window + batch * t->batches.sequences, &t->arguments->seed, .replicas = 1};
        TRY(batches_fill(model, &t->batches, &t->data, selection, &counts));
    }
    f8_tensors *histories;
    TRY(f8_tensors_create(&histories, &model->error));
    double loss = 0;
    f8_status status = evaluate_without_histories(t, histories, &loss);
    f8_tensors_destroy(histories);
    TRY(status);
    *has_diverged = !isfinite(loss);
    return f8_instance_agree(model->instance, has_diverged, &model->error);
}

static f8_status find_divergence(const Trainer *t, LogEntry last, int32_t *has_diverged) {
    if (t->validation.batches && !last.is_validated)
        TRY(validate(t->model, &t->batches, &t->validation, &last));
    TRY(try_params(t, 0, has_diverged));
    if (!*has_diverged) /* params may overflow on all but the tokens that they were updated for */
        TRY(try_params(t, t->run.position.window, has_diverged));
    *has_diverged |= last.is_validated && !isfinite(last.validation_loss);
    return f8_instance_agree(t->model->instance, has_diverged, &t->model->error);
}

/* The params are tried on the windows that come next, so that one bad batch cannot hold up every save. */
static f8_status save_unless_diverged(Trainer *t, bool *is_still_due) {
    int32_t has_diverged = false;
    TRY(save_if_unreadable(t, try_params(t, t->run.position.window, &has_diverged)));
    *is_still_due = has_diverged;
    return has_diverged ? F8_OK : run_folder_save(t->model, &t->folder, &t->run, SAVE_ONLY);
}

static f8_status fail_when_diverged(Trainer *t) {
    int32_t has_earlier;
    TRY(save_unless_saved_before(t, &has_earlier));
    return model_fail(t->model, F8_ERROR_DATA,
                      "the run has diverged: its final params give a loss that is not finite, so no model is written; "
                      "%s %s. Try a lower --lr",
                      t->folder.checkpoint, has_earlier ? "is left as it was" : "has them");
}

static void warn_if_worse(const Trainer *t, LogEntry last) {
    double loss = t->validation.best_step ? t->validation.best_loss : last.validation_loss;
    if (!t->model->place.rank && t->start.is_validated && loss > t->start.validation_loss)
        fprintf(stderr, "fuse8: warning: the validation loss was lower before training: %.4f, and now %.4f\n",
                t->start.validation_loss, loss);
}

static f8_status finish(Trainer *t, LogEntry last) {
    if (t->progress.applied == t->applied_before)
        return fail_without_update(t);
    int32_t has_diverged = false;
    TRY(save_if_unreadable(t, find_divergence(t, last, &has_diverged)));
    if (has_diverged)
        return fail_when_diverged(t);
    TRY(run_folder_save(t->model, &t->folder, &t->run, SAVE_BEFORE_EXPORT));
    if (best_restore(t->model, &t->folder, &t->validation) != F8_OK ||
        run_folder_export(t->model, t->arguments, &t->folder, t->validation.best_step > 0) != F8_OK) {
        f8_error cause = t->model->error;
        return model_fail(t->model, cause.status,
                          "%s; the training is saved, and --resume tries again to write the model", cause.message);
    }
    warn_if_worse(t, last);
    char what[128] = "The trained model is";
    if (t->validation.best_step)
        snprintf(what, sizeof what, "The model of step %" PRId64 ", which had the lowest validation loss, %.4f, is",
                 t->validation.best_step, t->validation.best_loss);
    if (is_present(t->folder.adapter))
        announce(t, "The trained adapter is", t->folder.adapter);
    announce(t, what, t->folder.model);
    return F8_OK;
}

static f8_status run_steps(Trainer *t) {
    Model *model = t->model;
    LogEntry entry = {0};
    if (!t->run.position.step && t->validation.batches) {
        TRY(review(t, &entry));
        TRY(run_folder_log(model, &t->folder, entry));
        t->start = entry;
    }
    bool is_save_due = false;
    while (t->run.position.step < t->steps) {
        int32_t stops;
        TRY(save_if_unreadable(t, take_step(t, &entry)));
        TRY(save_if_unreadable(t, review(t, &entry)));
        TRY(log_and_agree(t, entry, &stops));
        if (t->options->keep_best && is_validation_due(t, entry.step))
            TRY(best_offer(model, &t->folder, &t->run, entry, &t->validation));
        if (t->skipped_in_a_row == MOST_SKIPPED_IN_A_ROW)
            return fail_when_stuck(t);
        bool is_last = entry.step == t->steps;
        if (stops && !is_last)
            return stop_early(t, stops);
        if (stops == STOP_FOR_FAILURE && !model->place.rank)
            fprintf(stderr, "fuse8: warning: %s\n", model->error.message);
        is_save_due |= entry.step % t->options->save_every == 0;
        if (is_save_due && !is_last && !has_overflowed(t))
            TRY(save_unless_diverged(t, &is_save_due));
    }
    return finish(t, entry);
}

/* By default, to the end of the last pass, however many windows the steps so far have taken. */
static int64_t count_steps(const Trainer *t) {
    if (t->arguments->steps)
        return t->arguments->steps;
    double windows = ceil((t->options->epochs > 0 ? t->options->epochs : 1) * (double)t->data.rows);
    int64_t windows_left = (int64_t)fmin(windows, 0x1p62) - t->run.position.window;
    return t->run.position.step + (windows_left > 0 ? (windows_left - 1) / t->windows_a_step + 1 : 0);
}

static f8_status check_resumable(const Trainer *t, const RunRecord *saved) {
    int64_t done = saved->position.step, planned = run_record_steps(saved);
    if (done > t->steps)
        return model_fail(t->model, F8_ERROR_DATA, "it is at step %" PRId64 ", past --steps %" PRId64, done, t->steps);
    if (!t->arguments->steps && done == t->steps && done < planned)
        return model_fail(t->model, F8_ERROR_DATA, "the run was to take %" PRId64 " steps, and is past %s", planned,
                          t->options->epochs > 0 ? "--epochs" : "the default of one pass; give --steps or --epochs");
    return run_record_compare(t->model, saved, &t->run, t->options->data.given);
}

/* Leaves the run where its checkpoint is, if it resumes. Nothing is written until that has been accepted. */
static f8_status open_run(Trainer *t, bool *is_finished) {
    Model *model = t->model;
    RunRecord saved = {0};
    TRY(run_folder_open(model, t->arguments, &t->folder));
    if (t->options->resume)
        TRY(run_folder_resume(model, &t->folder, &saved));
    t->run.position = saved.position;
    t->steps = count_steps(t);
    run_record_describe(&t->run, model, t->arguments, &t->batches, &t->data, t->steps);
    if (check_resumable(t, &saved) != F8_OK)
        return fail_to_resume(model, t->folder.checkpoint);
    TRY(f8_instance_progress(model->instance, &t->progress, &model->error));

    bool had_ended = saved.position.step && saved.position.step == run_record_steps(&saved);
    bool goes_on = saved.position.step < t->steps;
    t->applied_before = had_ended && goes_on ? t->progress.applied : 0;
    int32_t has_model = had_ended && !goes_on && !model->place.rank && is_present(t->folder.model);
    TRY(f8_instance_agree(model->instance, &has_model, &model->error));
    *is_finished = has_model;
    return run_folder_start_log(model, &t->folder, saved.position.step);
}

static void introduce(const Trainer *t) {
    const Model *model = t->model;
    if (model->place.rank)
        return;
    Position done = t->run.position;
    double windows = (double)done.window + (double)(t->steps - done.step) * (double)t->windows_a_step;
    fprintf(
        stderr, "Training with the recipe %s on %s: %" PRId64 " steps of %s%" PRId64 " tokens, %.3g passes over %s\n",
        model->info.recipe, model->info.target, t->steps, dataset_has_examples(&t->data) ? "up to " : "",
        t->windows_a_step * t->batches.format.limits.tokens, windows / (double)t->data.rows, t->options->data.given);
    dataset_introduce(&t->data, t->batches.format);
    if (done.step)
        fprintf(stderr, "Resuming after step %" PRId64 "\n", done.step);
}

/* The option is for raw files, so it may be meant for only one of the two. */
static void warn_of_unused_token_type(const Trainer *t) {
    const char *stated = t->options->token_type;
    const TokenFile *file = &t->data.file;
    if (!stated || t->model->place.rank || token_file_is_raw(file) || token_file_is_raw(&t->validation.data.file))
        return;
    char own[16];
    snprintf(own, sizeof own, "%c%d", file->is_signed ? 'i' : 'u', 8 * file->size);
    if (dataset_has_examples(&t->data))
        warn_of_unused(true, "--token-type", "the data are examples");
    else if (strcmp(stated, own) != 0)
        fprintf(stderr, "fuse8: warning: --token-type %s is not used: %s is a .npy, and its header says %s\n", stated,
                file->path, own);
}

static void warn_of_unused_options(const Trainer *t) {
    const Training *o = t->options;
    warn_of_unused(o->final_rate >= 0 && !strcmp(o->schedule, "constant"), "--min-lr", "the schedule is constant");
    warn_of_unused(o->warmup >= t->steps, "the schedule after --warmup", "the warm-up takes all steps");
    warn_of_unused(o->validate_every > t->steps, "--validate-every", "the run has fewer steps");
    warn_of_unused(arguments_setting(t->arguments, "health", NULL), "--health", "only C and Python read the counters");
}

static f8_status set_up(Trainer *t) {
    Model *model = t->model;
    const Training *o = t->options;
    if (!strcmp(model->info.optimizer, "none"))
        return model_fail(model, F8_ERROR_UNSUPPORTED,
                          "train needs a plan that was compiled with --mode train --optimizer adamw");
    TRY(f8_plan_check_export(model->plan, t->arguments->model, &model->error));
    TRY(model_join_ranks(model, t->arguments));
    TRY(batches_open(model, o->ignored_tokens, &t->batches));
    TRY(dataset_open(model, o->data.tokens, o->token_type, t->batches.format, &t->data));
    TRY(validation_open(model, o, &t->batches, &t->validation));
    TRY(vocabulary_check(model, t->arguments, &t->data.file));
    TRY(vocabulary_check(model, t->arguments, &t->validation.data.file));
    t->windows_a_step = t->batches.sequences * o->micro_batches * model->info.dp;
    TRY(forecast_memory(model, t->arguments));
    TRY(model_instantiate(model, t->arguments));
    return model_bind_inputs(model);
}

static f8_status conduct(Trainer *t) {
    bool is_finished = false;
    TRY(set_up(t));
    TRY(open_run(t, &is_finished));
    if (is_finished) {
        announce(t, "The run has already finished. Its model is", t->folder.model);
        return F8_OK;
    }
    if (t->options->keep_best)
        TRY(best_open(t->model, &t->folder, &t->run, &t->validation));
    catch_stop_signals();
    dataset_warn_of_length(t->model, &t->data);
    if (dataset_has_examples(&t->validation.data))
        dataset_warn_of_length(t->model, &t->validation.data);
    warn_of_other_settings(t->model, t->arguments);
    warn_of_unused_token_type(t);
    warn_of_unused_options(t);
    introduce(t);
    return run_steps(t);
}

static f8_status train(Model *model, const Arguments *arguments) {
    Trainer t = {model, arguments, &arguments->training, .progress = F8_PROGRESS_INIT,
                 .is_terminal = isatty(STDERR_FILENO)};
    f8_status status = conduct(&t);
    run_folder_close(&t.folder);
    dataset_close(&t.validation.data);
    dataset_close(&t.data);
    batches_close(&t.batches);
    return status;
}

int command_train(const Arguments *arguments) {
    Arguments full = *arguments;
    Training *o = &full.training;
    if (!o->data.given)
        return usage_error("train", "train needs chats, text or tokens: give their file with --data");
    if (o->epochs > 0 && full.steps)
        return usage_error("train", "give --epochs or --steps, but not both");
    if (strcmp(o->schedule, "cosine") != 0 && strcmp(o->schedule, "linear") != 0 &&
        strcmp(o->schedule, "constant") != 0)
        return usage_error("train", "--lr-schedule must be cosine, linear or constant, but it is '%s'", o->schedule);
    if ((float)o->rate <= 0)
        return usage_error("train", "--lr must be above 0, or nothing would be trained");
    if (o->final_rate > o->rate)
        return usage_error("train", "--min-lr is above the peak, --lr %g", o->rate);
    if (o->optimizer.beta1 >= 1 || o->optimizer.beta2 >= 1)
        return usage_error("train", "--beta1 and --beta2 must be below 1");
    o->optimizer.beta1 = fmax(o->optimizer.beta1, F8_TRUE_ZERO);
    o->optimizer.beta2 = fmax(o->optimizer.beta2, F8_TRUE_ZERO);
    if ((o->keep_best || o->validate_every || o->validation_batches) && !o->validation.given)
        return usage_error("train", "%s needs data to validate on: give their file with --validation",
                           o->keep_best        ? "--keep-best"
                           : o->validate_every ? "--validate-every"
                                               : "--validation-batches");
    if (!is_plan(full.model)) {
        full.compile.mode = "train";
        full.compile.optimizer = "adamw";
    }
    PreparedData prepared = {0};
    int status = prepare_data(&full, &prepared);
    if (status == EXIT_DONE)
        status = with_model(&full, WEIGHTS_REQUIRED, train);
    prepared_data_destroy(&prepared);
    return status == EXIT_DONE && stopped_by ? EXIT_SIGNALLED + stopped_by : status;
}
