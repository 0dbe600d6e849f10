#include "cli/train_files.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define POSITION_NAME "train.position"

static f8_status fail_to_write(Model *model, const char *path) {
    return model_fail(model, F8_ERROR_IO, "cannot write %s: %s", path, strerror(errno));
}

static f8_status restore(Model *model, const f8_tensors *checkpoint, Position *position) {
    TRY(f8_instance_write_checkpoint(model->instance, checkpoint, &model->error));
    f8_tensor stored;
    if (f8_tensors_get(checkpoint, POSITION_NAME, &stored, NULL) == F8_OK && stored.dtype == F8_I64 &&
        f8_tensor_count(&stored) == 2) {
        memcpy(position, stored.data, sizeof *position);
        if (position->step >= 0 && position->window >= 0 && position->window < INT64_MAX / 2)
            return F8_OK;
    }
    return model_fail(model, F8_ERROR_FORMAT, "it has no valid '" POSITION_NAME "', so 'fuse8 train' did not write it");
}

static f8_status resume(Model *model, const char *path, Position *position) {
    f8_tensors *checkpoint;
    TRY(f8_tensors_create(&checkpoint, &model->error));
    f8_status status = f8_tensors_load(checkpoint, path, &model->error);
    if (status == F8_OK) {
        status = restore(model, checkpoint, position);
        f8_error cause = model->error;
        if (status != F8_OK)
            model_fail(model, status, "cannot resume from %s: %s", path, cause.message);
    }
    f8_tensors_destroy(checkpoint);
    return status;
}

/* A run that was killed has logged steps that its checkpoint lacks, and perhaps half a line. */
static off_t end_of_step(FILE *log, int64_t step) {
    char line[512];
    off_t end = 0;
    while (step && fgets(line, sizeof line, log) && strchr(line, '\n') && strtoll(line, NULL, 10) <= step)
        end = ftello(log);
    return end;
}

static f8_status open_log(Model *model, RunFolder *folder, int64_t step) {
    if (mkdir(folder->path, 0777) && errno != EEXIST)
        return fail_to_write(model, folder->path);
    folder->log = fopen(folder->log_path, "a+");
    if (!folder->log)
        return fail_to_write(model, folder->log_path);
    off_t end = end_of_step(folder->log, step);
    if (ftruncate(fileno(folder->log), end) || fseeko(folder->log, 0, SEEK_END))
        return fail_to_write(model, folder->log_path);
    if (!end)
        fputs("step,loss,validation_loss,learning_rate,gradient_norm,loss_scale,labels,skipped,tokens_per_s\n",
              folder->log);
    return F8_OK;
}

/* Whether the run starts from that file, that folder, or the weights in that folder. */
static bool is_source(const Arguments *arguments, const char *path) {
    for (size_t i = 0; i < arguments->weights.count; i++)
        if (is_same_path(arguments->weights.items[i], path))
            return true;
    char weights[PATH_MAX + sizeof "/model.safetensors"];
    snprintf(weights, sizeof weights, "%s/model.safetensors", path);
    return is_same_path(arguments->model, path) || is_input(arguments, weights);
}

static f8_status name_files(Model *model, const Arguments *arguments, RunFolder *folder) {
    *folder = (RunFolder){arguments->output, .model_is_folder = is_folder(arguments->model)};
    if (snprintf(folder->checkpoint, PATH_MAX, "%s/checkpoint.safetensors", folder->path) >= PATH_MAX)
        return model_fail(model, F8_ERROR_IO, "cannot write %s: %s", folder->path, strerror(ENAMETOOLONG));
    snprintf(folder->log_path, PATH_MAX, "%s/log.csv", folder->path);
    snprintf(folder->model, PATH_MAX, "%s/%s", folder->path, folder->model_is_folder ? "model" : "weights.safetensors");
    if (is_source(arguments, folder->model))
        return model_fail(model, F8_ERROR_IO,
                          "training would overwrite the model that it starts from, %s; choose another -o",
                          folder->model);
    return F8_OK;
}

f8_status run_folder_open(Model *model, const Arguments *arguments, RunFolder *folder, Position *position) {
    TRY(name_files(model, arguments, folder));
    bool has_checkpoint = !access(folder->checkpoint, F_OK);
    if (has_checkpoint && !arguments->training.resume)
        return model_fail(model, F8_ERROR_IO, "%s exists; give --resume to go on from it, or choose another -o",
                          folder->checkpoint);
    if (has_checkpoint)
        TRY(resume(model, folder->checkpoint, position));
    else if (arguments->training.resume && !model->place.rank)
        fprintf(stderr, "fuse8: warning: there is no %s to resume from, so this run starts afresh\n",
                folder->checkpoint);

    int32_t latest = (int32_t)position->step;
    TRY(f8_instance_agree(model->instance, &latest, &model->error));
    if (latest != (int32_t)position->step)
        return model_fail(model, F8_ERROR_IO, "another rank resumes from step %d; all must see the same %s", latest,
                          folder->checkpoint);
    return model->place.rank ? F8_OK : open_log(model, folder, position->step);
}

void run_folder_close(RunFolder *folder) {
    if (folder->log)
        fclose(folder->log);
}

f8_status run_folder_log(Model *model, const RunFolder *folder, LogEntry entry) {
    if (!folder->log)
        return F8_OK;
    char validation[32] = "";
    if (entry.is_validated)
        snprintf(validation, sizeof validation, "%.9g", entry.validation_loss);
    const f8_progress *p = entry.progress;
    if (p)
        fprintf(folder->log, "%" PRId64 ",%.9g,%s,%.9g,%.9g,%.0f,%.0f,%d,%.1f\n", entry.step, p->loss, validation,
                entry.rate, p->gradient_norm, entry.loss_scale, p->labels, p->verdict != F8_APPLIED,
                entry.tokens_per_s);
    else
        fprintf(folder->log, "%" PRId64 ",,%s,,,,,,\n", entry.step, validation);
    return fflush(folder->log) ? fail_to_write(model, folder->log_path) : F8_OK;
}

static f8_status save_checkpoint(Model *model, const char *path, Position position, f8_tensors *checkpoint) {
    TRY(f8_instance_read_checkpoint(model->instance, model->place.rank ? NULL : checkpoint, &model->error));
    if (model->place.rank)
        return F8_OK;
    TRY(f8_tensors_put(checkpoint, POSITION_NAME, &(f8_tensor){&position, F8_I64, 1, {2}}, &model->error));
    return f8_tensors_save(checkpoint, path, &model->error);
}

f8_status run_folder_save(Model *model, const RunFolder *folder, Position position) {
    f8_tensors *checkpoint;
    TRY(f8_tensors_create(&checkpoint, &model->error));
    f8_status status = save_checkpoint(model, folder->checkpoint, position, checkpoint);
    f8_tensors_destroy(checkpoint);
    return status;
}

/* A frozen weight that came in FP8 stays so, and needs its scale. */
static f8_status keep_scales(Model *model, const char *param, f8_tensors *into) {
    static const char *const endings[] = {"_scale", "_scale_inv", NULL};
    f8_tensor weight;
    TRY(f8_tensors_get(into, param, &weight, &model->error));
    if (weight.dtype != F8_E4M3 && weight.dtype != F8_E5M2)
        return F8_OK;
    for (const char *const *ending = endings; *ending; ending++) {
        char name[PATH_MAX];
        snprintf(name, sizeof name, "%s%s", param, *ending);
        f8_tensor scale;
        if (f8_tensors_get(model->params, name, &scale, NULL) == F8_OK)
            TRY(f8_tensors_put(into, name, &scale, &model->error));
    }
    return F8_OK;
}

f8_status run_folder_export(Model *model, const Arguments *arguments, const RunFolder *folder) {
    f8_tensors *weights = model->place.rank ? NULL : model->outputs;
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; f8_plan_tensor(model->plan, i, &info, NULL) == F8_OK; i++) {
        if (info.role != F8_PARAM)
            continue;
        TRY(f8_instance_gather(model->instance, info.name, NULL, weights, &model->error));
        if (weights)
            TRY(keep_scales(model, info.name, weights));
    }
    if (!weights)
        return F8_OK;
    return folder->model_is_folder ? f8_export(arguments->model, weights, folder->model, &model->error)
                                   : f8_tensors_save(weights, folder->model, &model->error);
}
