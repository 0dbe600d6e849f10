#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): for nftw
#include "cli/train_files.h"

#include <ctype.h>
#include <ftw.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

f8_status fail_to_resume(Model *model, const char *checkpoint) {
    f8_error cause = model->error;
    return model_fail(model, cause.status, "cannot resume from %s: %s", checkpoint, cause.message);
}

/* The library can name only a tensor, where the cause may be an option that was left out. */
static f8_status fail_to_fit(Model *model, const char *path, const f8_tensors *checkpoint, RunRecord *saved) {
    f8_error cause = model->error;
    if (run_record_load(model, checkpoint, saved) == F8_OK && run_record_compare_trained(model, saved) != F8_OK) {
        f8_error change = model->error;
        model_fail(model, cause.status, "%s; %s", change.message, cause.message);
    } else {
        model->error = cause;
    }
    return fail_to_resume(model, path);
}

static f8_status restore(Model *model, const char *path, ReadKind kind, f8_tensors *checkpoint, RunRecord *saved) {
    TRY(f8_tensors_load(checkpoint, path, &model->error));
    f8_file_guard_remove(path); /* the one kind of input that is meant to be replaced */
    if (kind == READ_ALL && f8_instance_write_checkpoint(model->instance, checkpoint, &model->error) != F8_OK)
        return fail_to_fit(model, path, checkpoint, saved);
    return run_record_load(model, checkpoint, saved) == F8_OK ? F8_OK : fail_to_resume(model, path);
}

f8_status checkpoint_read(Model *model, const char *path, ReadKind kind, RunRecord *record) {
    f8_tensors *checkpoint;
    TRY(f8_tensors_create(&checkpoint, &model->error));
    f8_status status = restore(model, path, kind, checkpoint, record);
    f8_tensors_destroy(checkpoint);
    return status;
}

f8_status run_folder_resume(Model *model, const RunFolder *folder, RunRecord *saved) {
    if (is_present(folder->checkpoint)) {
        TRY(checkpoint_read(model, folder->checkpoint, READ_ALL, saved));
    } else if (!model->place.rank) {
        fprintf(stderr, "fuse8: warning: there is no %s to resume from, so this run starts afresh\n",
                folder->checkpoint);
    }
    int32_t latest = (int32_t)saved->position.step;
    TRY(f8_instance_agree(model->instance, &latest, &model->error));
    if (latest != saved->position.step)
        return model_fail(model, F8_ERROR_IO, "another rank resumes from step %d; all must see the same %s", latest,
                          folder->checkpoint);
    return F8_OK;
}

/* Saving would follow one that has appeared since the run started. */
static f8_status remove_link(Model *model, const char *path) {
    struct stat info;
    return !lstat(path, &info) && S_ISLNK(info.st_mode) && unlink(path) ? fail_to_write(model, path) : F8_OK;
}

static const char *path_for(const RunFolder *folder, SaveKind kind) {
    return kind == SAVE_AS_BEST ? folder->best : folder->checkpoint;
}

/* Linked where the file system can, so that there is always one to resume from. */
static void keep_checkpoint(const RunFolder *folder) {
    char name[PATH_MAX];
    run_folder_new_name(folder, "checkpoint", ".safetensors", name);
    if (!link(folder->checkpoint, name) || !rename(folder->checkpoint, name))
        fprintf(stderr, "The last step overflowed, so the earlier checkpoint is kept as %s\n", name);
}

/* They are a third of a checkpoint, so a disk that is nearly full may still take them. */
static f8_status fail_but_save_params(Model *model, const RunFolder *folder) {
    char name[PATH_MAX];
    run_folder_new_name(folder, "params", ".safetensors", name);
    f8_error cause = model->error;
    if (f8_instance_save_checkpoint(model->instance, NULL, F8_ONLY_PARAMS, model->place.rank ? NULL : name, NULL))
        return cause.status;
    return model->place.rank
               ? F8_OK
               : model_fail(model, cause.status, "%s; the trained params alone are saved as %s, for --weights",
                            cause.message, name);
}

static f8_status fail_to_save(Model *model, const RunRecord *record) {
    f8_error cause = model->error;
    return model_fail(model, cause.status, "step %lld is not saved: %s", (long long)record->position.step,
                      cause.message);
}

/* What an earlier run has left is moved only once a rehearsal has shown that the checkpoint is fit to be saved. */
static f8_status make_way_for_checkpoint(Model *model, RunFolder *folder, const RunRecord *record, SaveKind kind) {
    bool writes = !model->place.rank;
    TRY(run_folder_follow(model, folder));
    int32_t moves = writes && ((kind == SAVE_IN_DOUBT && is_present(folder->checkpoint)) ||
                               (kind == SAVE_BEFORE_EXPORT && is_present(folder->model)));
    TRY(f8_instance_agree(model->instance, &moves, &model->error));
    if (moves && f8_instance_save_checkpoint(model->instance, NULL, 0, writes ? "/dev/null" : NULL, &model->error))
        return fail_to_save(model, record);
    if (!writes)
        return F8_OK;
    if (kind == SAVE_BEFORE_EXPORT)
        TRY(run_folder_keep_model(model, folder));
    TRY(remove_link(model, path_for(folder, kind)));
    if (kind == SAVE_IN_DOUBT)
        keep_checkpoint(folder);
    return F8_OK;
}

static f8_status save_checkpoint(Model *model, RunFolder *folder, const RunRecord *record, SaveKind kind,
                                 f8_tensors *extras) {
    TRY(run_record_store(model, record, extras));
    TRY(make_way_for_checkpoint(model, folder, record, kind));
    const char *path = model->place.rank ? NULL : path_for(folder, kind);
    f8_status status = f8_instance_save_checkpoint(model->instance, extras, 0, path, &model->error);
    if (status != F8_OK && status != F8_ERROR_IO)
        return fail_to_save(model, record);
    int32_t is_unwritten = status != F8_OK;
    TRY(f8_instance_agree(model->instance, &is_unwritten, is_unwritten ? NULL : &model->error));
    return is_unwritten ? fail_but_save_params(model, folder) : F8_OK;
}

f8_status run_folder_save(Model *model, RunFolder *folder, const RunRecord *record, SaveKind kind) {
    f8_tensors *extras;
    TRY(f8_tensors_create(&extras, &model->error));
    f8_status status = save_checkpoint(model, folder, record, kind, extras);
    f8_tensors_destroy(extras);
    TRY(status);
    int32_t saved = 0; /* a rank that fails ends the others, so none goes on until rank 0 has saved */
    return f8_instance_agree(model->instance, &saved, &model->error);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place) {
    (void)info, (void)kind, (void)place;
    return remove(path);
}

/* What an export that failed or was killed has left. No link is followed. */
static void remove_partial(const char *path) {
    enum { OPEN_FOLDERS = 4 };
    (void)nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
}

/* NULL if there is none. */
static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX + NAME_MAX];
    struct stat info;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return !stat(path, &info) && S_ISREG(info.st_mode) ? fopen(path, "rb") : NULL;
}

static int next_visible(FILE *file) {
    int c = getc(file);
    while (isspace(c))
        c = getc(file);
    return c;
}

/* By more than their spacing. `own` may be NULL. Closes both. */
static bool files_differ(FILE *own, FILE *theirs) {
    bool differ = !own;
    for (int c = 0; !differ && c != EOF;)
        differ = (c = next_visible(theirs)) != next_visible(own);
    if (own)
        fclose(own);
    fclose(theirs);
    return differ;
}

void warn_of_other_settings(const Model *model, const Arguments *arguments) {
    static const char *const names[] = {"generation_config.json", "tokenizer.json", "tokenizer_config.json",
                                        "chat_template.jinja", NULL};
    for (const char *const *name = names; *name && !model->place.rank && is_folder(arguments->model); name++) {
        size_t at = arguments->weights.count;
        FILE *theirs = NULL;
        while (at && !theirs)
            theirs = open_in(arguments->weights.items[--at], *name);
        if (theirs && files_differ(open_in(arguments->model, *name), theirs))
            fprintf(
                stderr,
                "fuse8: warning: the trained model will have the settings of %s, not the %s of %s; to keep that, use "
                "its folder as the model\n",
                arguments->model, *name, arguments->weights.items[at]);
    }
}

/* The trained model would get the config and the tokenizer of the other. */
static f8_status check_not_replaced(Model *model, const char *source, const struct stat *was) {
    struct stat is;
    return !stat(source, &is) && (is.st_dev != was->st_dev || is.st_ino != was->st_ino)
               ? model_fail(model, F8_ERROR_IO, "another folder has taken the place of %s during the run", source)
               : F8_OK;
}

typedef f8_status Exporter(const f8_plan *, const char *, const f8_tensors *, const char *, f8_error *);

/* The folder appears whole or not at all, so that one that is there is a finished model. */
static f8_status export_folder(Model *model, Exporter *export, const char *source, const f8_tensors *weights,
                               const char *path) {
    char partial[PATH_MAX + sizeof ".partial"];
    snprintf(partial, sizeof partial, "%s.partial", path);
    remove_partial(partial);
    f8_status status = export(model->plan, source, weights, partial, &model->error);
    if (status == F8_OK && rename(partial, path))
        status = fail_to_write(model, path);
    remove_partial(partial);
    return status;
}

static bool writes_adapter(const Model *model, const RunFolder *folder) {
    return folder->model_is_folder && model_has_adapter(model);
}

/* An adapter joins the weights that the run started from, of which no copy is then made. */
static f8_status borrow_weights(Model *model, f8_tensors *weights) {
    const char *name;
    f8_tensor tensor;
    for (size_t i = 0; (name = f8_tensors_name(model->params, i)); i++) {
        TRY(f8_tensors_get(model->params, name, &tensor, &model->error));
        TRY(f8_tensors_put(weights, name, &tensor, &model->error));
    }
    return f8_tensors_copy_quantization(weights, model->params, &model->error);
}

/* The trained params are read where the checkpoint has them, so that they are never all in memory. `weights` is NULL on
 * all ranks but the one that has saved it. */
static f8_status collect_params(Model *model, const char *path, bool borrows, f8_tensors *checkpoint,
                                f8_tensors *weights) {
    if (weights && borrows)
        TRY(borrow_weights(model, weights));
    if (weights)
        TRY(f8_tensors_load(checkpoint, path, &model->error));
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; f8_plan_tensor(model->plan, i, &info, NULL) == F8_OK; i++) {
        f8_tensor master;
        if (info.role != F8_PARAM || (borrows && info.frozen))
            continue;
        if (info.frozen || info.dtype != F8_F32) {
            TRY(f8_instance_gather(model->instance, info.name, NULL, weights, &model->error));
        } else if (weights) {
            TRY(f8_tensors_get(checkpoint, info.name, &master, &model->error));
            TRY(f8_tensors_put(weights, info.name, &master, &model->error));
        }
    }
    return F8_OK;
}

static f8_status export_model(Model *model, const Arguments *arguments, RunFolder *folder, bool is_of_best,
                              f8_tensors *checkpoint) {
    f8_tensors *weights = model->place.rank ? NULL : model->outputs;
    TRY(run_folder_follow(model, folder));
    TRY(collect_params(model, is_of_best ? folder->best : folder->checkpoint, writes_adapter(model, folder), checkpoint,
                       weights));
    if (!weights)
        return F8_OK;
    TRY(remove_link(model, folder->model));
    if (!folder->model_is_folder)
        return f8_tensors_save(weights, folder->model, &model->error);
    TRY(check_not_replaced(model, arguments->model, &folder->source));
    TRY(f8_plan_check_export(model->plan, arguments->model, &model->error));
    if (writes_adapter(model, folder)) {
        TRY(remove_link(model, folder->adapter));
        TRY(export_folder(model, f8_plan_export_adapter, arguments->model, weights, folder->adapter));
    }
    return export_folder(model, f8_plan_export, arguments->model, weights, folder->model);
}

f8_status run_folder_export(Model *model, const Arguments *arguments, RunFolder *folder, bool is_of_best) {
    f8_tensors *checkpoint;
    TRY(f8_tensors_create(&checkpoint, &model->error));
    f8_status status = export_model(model, arguments, folder, is_of_best, checkpoint);
    f8_tensors_destroy(checkpoint);
    return status;
}
