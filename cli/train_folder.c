#include "cli/train_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define LOG_HEADER "step,loss,validation_loss,learning_rate,gradient_norm,loss_scale,labels,skipped,tokens_per_s\n"
#define PREPARED_NAME "prepared"

enum { ROOM_FOR_NAMES = 64 }; /* after the folder's path */

f8_status fail_to_write(Model *model, const char *path) {
    return model_fail(model, F8_ERROR_IO, "cannot write %s: %s", path, strerror(errno));
}

bool is_present(const char *path) {
    struct stat info;
    return !lstat(path, &info);
}

static f8_status name_files(Model *model, const char *path, RunFolder *folder) {
    if (strlen(path) + ROOM_FOR_NAMES > PATH_MAX)
        return model_fail(model, F8_ERROR_IO, "cannot write %s: %s", path, strerror(ENAMETOOLONG));
    snprintf(folder->path, PATH_MAX, "%s", path);
    snprintf(folder->checkpoint, PATH_MAX, "%s/checkpoint.safetensors", path);
    snprintf(folder->best, PATH_MAX, "%s/best.safetensors", path);
    snprintf(folder->log_path, PATH_MAX, "%s/log.csv", path);
    snprintf(folder->model, PATH_MAX, "%s/%s", path, folder->model_is_folder ? "model" : "weights.safetensors");
    snprintf(folder->adapter, PATH_MAX, "%s/adapter", path);
    return F8_OK;
}

static f8_status make_with_parents(Model *model, const char *path) {
    char parent[PATH_MAX];
    for (size_t end = 1; end <= strlen(path); end++) {
        snprintf(parent, sizeof parent, "%.*s", (int)end, path);
        if ((path[end] == '/' || !path[end]) && !is_folder(parent) && mkdir(parent, 0777) && errno != EEXIST)
            return fail_to_write(model, parent);
    }
    return F8_OK;
}

/* The lock ends with the process, however that ends. A file system may have no locks. */
static f8_status lock(Model *model, const RunFolder *folder, int descriptor) {
    if (flock(descriptor, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK)
        return model_fail(model, F8_ERROR_IO, "another run is using %s; stop it, or choose another -o", folder->path);
    return F8_OK;
}

/* The log is written in place, so a hard link would pass that on too. */
static f8_status refuse_links(Model *model, const RunFolder *folder) {
    for (const char *const *path = (const char *const[]){folder->checkpoint, folder->best, folder->log_path,
                                                         folder->model, folder->adapter, NULL};
         *path; path++) {
        struct stat info;
        if (lstat(*path, &info))
            continue;
        if (S_ISLNK(info.st_mode) || (*path == folder->log_path && S_ISREG(info.st_mode) && info.st_nlink > 1))
            return model_fail(
                model, F8_ERROR_IO,
                "%s is a link, and train never writes through one; put a copy there, or choose another -o", *path);
        if (*path != folder->model && *path != folder->adapter && !S_ISREG(info.st_mode))
            return model_fail(model, F8_ERROR_IO, "%s is not a regular file; choose another -o", *path);
    }
    return F8_OK;
}

/* NULL after the last. */
static const char *next_name(DIR *listing) {
    const struct dirent *entry = readdir(listing);
    while (entry && (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")))
        entry = readdir(listing);
    return entry ? entry->d_name : NULL;
}

static bool holds_an_input(const char *path) {
    DIR *listing = opendir(path);
    if (!listing)
        return f8_file_guard_check(path, NULL) != F8_OK;
    bool found = false;
    for (const char *name; !found && (name = next_name(listing));) {
        char file[PATH_MAX + NAME_MAX + 1];
        snprintf(file, sizeof file, "%s/%s", path, name);
        found = f8_file_guard_check(file, NULL) != F8_OK;
    }
    closedir(listing);
    return found;
}

static f8_status refuse_inputs(Model *model, const RunFolder *folder) {
    const char *input = holds_an_input(folder->model)     ? folder->model
                        : holds_an_input(folder->adapter) ? folder->adapter
                                                          : NULL;
    if (input)
        return model_fail(model, F8_ERROR_IO,
                          "training would overwrite the model that it starts from, %s; choose another -o", input);
    TRY(f8_file_guard_check(folder->checkpoint, &model->error));
    return f8_file_guard_check(folder->log_path, &model->error);
}

typedef enum LogKind { LOG_NONE, LOG_OF_A_RUN, LOG_OF_ANOTHER } LogKind;

/* A run that was killed as it started may have left an empty one. */
static LogKind kind_of_log(const char *path) {
    FILE *file = fopen(path, "re");
    if (!file)
        return errno == ENOENT ? LOG_NONE : LOG_OF_ANOTHER;
    char start[sizeof LOG_HEADER] = "";
    size_t size = fread(start, 1, sizeof start - 1, file);
    fclose(file);
    return !size ? LOG_NONE : !strcmp(start, LOG_HEADER) ? LOG_OF_A_RUN : LOG_OF_ANOTHER;
}

bool holds_run(const char *folder) {
    char log[PATH_MAX + ROOM_FOR_NAMES], checkpoint[sizeof log];
    snprintf(log, sizeof log, "%s/log.csv", folder);
    snprintf(checkpoint, sizeof checkpoint, "%s/checkpoint.safetensors", folder);
    struct stat info;
    return is_present(checkpoint) || (!stat(log, &info) && S_ISREG(info.st_mode) && kind_of_log(log) == LOG_OF_A_RUN);
}

/* The root of a disk counts as empty, and so does the folder of a run that ended before its first step. */
static const char *find_foreign_name(DIR *listing) {
    const char *name = next_name(listing);
    while (name && (!strcmp(name, "lost+found") || !strcmp(name, "log.csv") || !strcmp(name, PREPARED_NAME)))
        name = next_name(listing);
    return name;
}

/* A folder is a run's if it has a run's log, or a checkpoint to resume from. */
static f8_status check_owner(Model *model, const RunFolder *folder, bool resumes) {
    LogKind log = kind_of_log(folder->log_path);
    if (log == LOG_OF_ANOTHER)
        return model_fail(model, F8_ERROR_IO, "%s is not the log of a run; choose a new or empty folder with -o",
                          folder->log_path);
    if (is_present(folder->checkpoint))
        return resumes
                   ? F8_OK
                   : model_fail(model, F8_ERROR_IO, "%s exists; give --resume to go on from it, or choose another -o",
                                folder->checkpoint);
    const char *foreign = log == LOG_NONE ? find_foreign_name(folder->listing) : NULL;
    if (foreign)
        return model_fail(model, F8_ERROR_IO, "%s holds '%s' and no run; choose a new or empty folder with -o",
                          folder->path, foreign);
    for (const char *const *name = (const char *const[]){"model", "adapter", "weights.safetensors", NULL}; *name;
         name++)
        if (!faccessat(dirfd(folder->listing), *name, F_OK, 0))
            return model_fail(
                model, F8_ERROR_IO,
                "%s/%s is a finished model, with no checkpoint to go on from; move it, or choose another -o",
                folder->path, *name);
    return F8_OK;
}

/* NFS shares a lock among machines only for a file that is open for writing. */
static f8_status open_log(Model *model, RunFolder *folder) {
    int descriptor = open(folder->log_path, O_RDWR | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    folder->log = descriptor < 0 ? NULL : fdopen(descriptor, "a+");
    if (folder->log)
        return lock(model, folder, descriptor);
    f8_status status = fail_to_write(model, folder->log_path);
    if (descriptor >= 0)
        close(descriptor);
    return status;
}

f8_status run_folder_open(Model *model, const Arguments *arguments, RunFolder *folder) {
    *folder = (RunFolder){0};
    folder->model_is_folder = !stat(arguments->model, &folder->source) && S_ISDIR(folder->source.st_mode);
    TRY(name_files(model, arguments->output, folder));
    if (model->place.rank)
        return F8_OK;
    TRY(make_with_parents(model, folder->path));
    folder->listing = opendir(folder->path);
    if (!folder->listing)
        return fail_to_write(model, folder->path);
    TRY(lock(model, folder, dirfd(folder->listing)));
    TRY(refuse_links(model, folder));
    TRY(refuse_inputs(model, folder));
    TRY(check_owner(model, folder, arguments->training.resume));
    return is_present(folder->log_path) ? open_log(model, folder) : F8_OK;
}

f8_status run_folder_for_data(Model *model, const Arguments *arguments, char path[PATH_MAX]) {
    RunFolder folder = {0};
    TRY(name_files(model, arguments->output, &folder));
    snprintf(path, PATH_MAX, "%s/" PREPARED_NAME, arguments->output);
    folder.listing = opendir(folder.path);
    if (!folder.listing)
        return errno == ENOENT ? F8_OK : fail_to_write(model, folder.path);
    f8_status status =
        is_folder(path) && holds_run(folder.path) ? F8_OK : check_owner(model, &folder, arguments->training.resume);
    run_folder_close(&folder);
    return status;
}

static bool leads_to(const char *path, int descriptor) {
    struct stat named, held;
    return !stat(path, &named) && !fstat(descriptor, &held) && named.st_dev == held.st_dev &&
           named.st_ino == held.st_ino;
}

f8_status run_folder_follow(Model *model, RunFolder *folder) {
    if (model->place.rank || leads_to(folder->path, dirfd(folder->listing)))
        return F8_OK;
    char held[32], now[PATH_MAX];
    snprintf(held, sizeof held, "/proc/self/fd/%d", dirfd(folder->listing));
    if (!realpath(held, now) || !leads_to(now, dirfd(folder->listing)))
        return model_fail(model, F8_ERROR_IO, "cannot write %s: the run's folder was removed", folder->path);
    fprintf(stderr, "The run's folder has moved to %s\n", now);
    return name_files(model, now, folder);
}

void run_folder_close(RunFolder *folder) {
    if (folder->log)
        fclose(folder->log);
    if (folder->listing)
        closedir(folder->listing);
}

/* A run that was killed has logged steps that its checkpoint lacks, and perhaps half a line. */
static off_t end_of_step(FILE *log, int64_t step) {
    char line[512];
    off_t end = 0;
    while (step && fgets(line, sizeof line, log) && strchr(line, '\n') && strtoll(line, NULL, 10) <= step)
        end = ftello(log);
    return end;
}

void run_folder_new_name(const RunFolder *folder, const char *stem, const char *ending, char name[PATH_MAX]) {
    int number = 0;
    do
        snprintf(name, PATH_MAX, "%.*s/%s-%d%s", PATH_MAX - ROOM_FOR_NAMES, folder->path, stem, ++number, ending);
    while (is_present(name));
}

/* Copied, not renamed: the log holds the lock, and marks the folder as a run's. */
static f8_status keep_log(Model *model, const RunFolder *folder) {
    struct stat info;
    if (fstat(fileno(folder->log), &info))
        return fail_to_write(model, folder->log_path);
    if (info.st_size <= (off_t)strlen(LOG_HEADER))
        return F8_OK;
    char name[PATH_MAX], block[BUFSIZ];
    run_folder_new_name(folder, "log", ".csv", name);
    FILE *copy = fopen(name, "wxe");
    if (!copy)
        return fail_to_write(model, name);
    bool is_whole = true;
    while (is_whole && !feof(folder->log)) {
        size_t size = fread(block, 1, sizeof block, folder->log);
        is_whole = !ferror(folder->log) && fwrite(block, 1, size, copy) == size;
    }
    if (fclose(copy) || !is_whole)
        return fail_to_write(model, name);
    fprintf(stderr, "The earlier log is kept as %s\n", name);
    return F8_OK;
}

f8_status run_folder_start_log(Model *model, RunFolder *folder, int64_t step) {
    if (model->place.rank)
        return F8_OK;
    if (!folder->log)
        TRY(open_log(model, folder));
    if (!step)
        TRY(keep_log(model, folder));
    off_t end = end_of_step(folder->log, step);
    if (ftruncate(fileno(folder->log), end) || fseeko(folder->log, 0, SEEK_END) ||
        fputs(end ? "" : LOG_HEADER, folder->log) == EOF || fflush(folder->log))
        return fail_to_write(model, folder->log_path);
    return F8_OK;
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

static f8_status keep(Model *model, const RunFolder *folder, const char *path, const char *stem, const char *ending) {
    if (model->place.rank || !is_present(path))
        return F8_OK;
    char name[PATH_MAX];
    run_folder_new_name(folder, stem, ending, name);
    if (rename(path, name))
        return fail_to_write(model, name);
    fprintf(stderr, "The earlier %s is kept as %s\n", path == folder->adapter ? "adapter" : "model", name);
    return F8_OK;
}

f8_status run_folder_keep_model(Model *model, const RunFolder *folder) {
    TRY(folder->model_is_folder ? keep(model, folder, folder->model, "model", "")
                                : keep(model, folder, folder->model, "weights", ".safetensors"));
    return keep(model, folder, folder->adapter, "adapter", "");
}
