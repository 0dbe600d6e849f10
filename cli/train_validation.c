#include "cli/train_validation.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_BATCHES_OF_A_STREAM = 16 };

f8_status validation_open(Model *model, const Training *options, const Batches *batches, Validation *validation) {
    if (!options->validation.tokens)
        return F8_OK;
    TRY(dataset_open(model, options->validation.tokens, options->token_type, batches->format, &validation->data));
    int64_t rows = validation->data.rows, sequences = batches->sequences, most = options->validation_batches;
    int64_t all = (rows + sequences - 1) / sequences;
    if (!dataset_has_examples(&validation->data)) {
        all = rows < sequences ? 1 : rows / sequences; /* a short stream wraps around */
        most = most ? most : DEFAULT_BATCHES_OF_A_STREAM;
    }
    validation->batches = most && most < all ? most : all;
    int64_t taken = validation->batches * sequences;
    snprintf(validation->description, LONGEST_SETTING, "%" PRId64 " sequences of data with the hash %016" PRIx64,
             taken < rows ? taken : rows, validation->data.file.hash);
    return F8_OK;
}

f8_status evaluate_batch(Model *model, const Batches *batches, double *loss) {
    TRY(f8_evaluate(model->instance, NULL, &model->error));
    TRY(f8_wait(model->instance, NULL, &model->error));
    f8_tensor result;
    TRY(f8_instance_get(model->instance, batches->loss, &result, &model->error));
    TRY(f8_tensors_put(model->state, batches->loss, &result, &model->error));
    TRY(f8_tensors_convert(model->state, batches->loss, F8_F32, &model->error));
    TRY(f8_tensors_get(model->state, batches->loss, &result, &model->error));
    *loss = *(const float *)result.data;
    return F8_OK;
}

/* Packing has sorted examples by their length, so a fair part of those needs a shuffle. */
f8_status validate(Model *model, const Batches *batches, const Validation *validation, LogEntry *entry) {
    static const uint64_t fixed_seed = 0;
    bool has_examples = dataset_has_examples(&validation->data);
    Selection selection = {.seed = has_examples ? &fixed_seed : NULL, .replicas = 1, .is_one_pass = has_examples};
    double total = 0, labels = 0;
    for (int64_t left = validation->batches; left; left--, selection.first += batches->sequences) {
        BatchCounts counts;
        double loss;
        TRY(batches_fill(model, batches, &validation->data, selection, &counts));
        TRY(evaluate_batch(model, batches, &loss));
        total += (double)counts.labels * loss;
        labels += (double)counts.labels;
    }
    entry->is_validated = !token_file_has_changed(&validation->data.file);
    entry->validation_loss = total / fmax(labels, 1);
    return F8_OK;
}

/* The file may be ahead of the checkpoint that the run resumes from. The steps in between then give the same losses
 * again, of which none is lower. */
f8_status best_open(Model *model, const RunFolder *folder, const RunRecord *run, Validation *validation) {
    if (model->place.rank || !is_present(folder->best))
        return F8_OK;
    TRY(f8_file_guard_check(folder->best, &model->error));
    RunRecord best = {0};
    if (run->position.step)
        TRY(checkpoint_read(model, folder->best, READ_RECORD, &best));
    if (!strcmp(best.settings[SETTING_VALIDATION], validation->description)) {
        validation->best_step = best.position.step;
        validation->best_loss = strtod(best.settings[SETTING_VALIDATION_LOSS], NULL);
        return F8_OK;
    }
    char name[PATH_MAX];
    run_folder_new_name(folder, "best", ".safetensors", name);
    if (rename(folder->best, name))
        return fail_to_write(model, name);
    fprintf(stderr, "The best checkpoint %s is kept as %s\n",
            run->position.step ? "on other validation data" : "of an earlier run", name);
    return F8_OK;
}

f8_status best_offer(Model *model, RunFolder *folder, const RunRecord *run, LogEntry entry, Validation *validation) {
    int32_t is_best = !model->place.rank && entry.is_validated && isfinite(entry.validation_loss) &&
                      (!validation->best_step || entry.validation_loss < validation->best_loss);
    TRY(f8_instance_agree(model->instance, &is_best, &model->error));
    if (!is_best)
        return F8_OK;
    RunRecord record = *run;
    memcpy(record.settings[SETTING_VALIDATION], validation->description, LONGEST_SETTING);
    snprintf(record.settings[SETTING_VALIDATION_LOSS], LONGEST_SETTING, "%.17g", entry.validation_loss);
    TRY(run_folder_save(model, folder, &record, SAVE_AS_BEST));
    validation->best_step = entry.step;
    validation->best_loss = entry.validation_loss;
    return F8_OK;
}

f8_status best_restore(Model *model, const RunFolder *folder, const Validation *validation) {
    int32_t has_best = validation->best_step > 0;
    TRY(f8_instance_agree(model->instance, &has_best, &model->error));
    return has_best ? checkpoint_read(model, folder->best, READ_ALL, &(RunRecord){0}) : F8_OK;
}
