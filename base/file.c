#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file_guard.h"
#include "base/names.h"

enum { LARGEST_PIPED_FILE = 1 << 30 };

static bool read_stream(int descriptor, HasEnough *has_enough, MappedFile *file) {
    file->on_heap = true;
    for (size_t capacity = 0;;) {
        if (has_enough && has_enough(file))
            return true;
        if (file->size == capacity) {
            capacity = capacity ? 2 * capacity : 1 << 16;
            errno = EFBIG;
            char *larger = capacity > LARGEST_PIPED_FILE ? NULL : realloc(file->bytes, capacity);
            if (!larger)
                return false;
            file->bytes = larger;
        }
        ssize_t got = read(descriptor, file->bytes + file->size, capacity - file->size);
        if (got == 0 || (got < 0 && errno != EINTR))
            return got == 0;
        file->size += (size_t)max64(got, 0);
    }
}

static bool map_descriptor(int descriptor, HasEnough *has_enough, MappedFile *file) {
    struct stat info;
    if (fstat(descriptor, &info))
        return false;
    if (!S_ISREG(info.st_mode) || info.st_size == 0)
        return read_stream(descriptor, has_enough, file);
    void *bytes = mmap(NULL, (size_t)info.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
    if (bytes == MAP_FAILED)
        return false;
    *file = (MappedFile){bytes, (size_t)info.st_size, false, info};
    return true;
}

Status file_map(const char *path, MappedFile *file, Diag *diag) {
    return file_map_until(path, NULL, file, diag);
}

static Status map_path(const char *path, HasEnough *has_enough, MappedFile *file, Diag *diag) {
    *file = (MappedFile){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return fail_errno(diag, "open", path);
    Status status = map_descriptor(descriptor, has_enough, file) ? OK
                    : errno == EFBIG ? FAIL(diag, ERR_IO, "%s is past the limit of %d GiB for a pipe", path,
                                            LARGEST_PIPED_FILE >> 30)
                                     : fail_errno(diag, "read", path);
    close(descriptor);
    if (status != OK)
        file_unmap(file);
    return status;
}

Status file_map_output(const char *path, MappedFile *file, Diag *diag) {
    struct stat info;
    *file = (MappedFile){0};
    return !stat(path, &info) && S_ISREG(info.st_mode) ? map_path(path, NULL, file, diag) : OK;
}

Status file_map_until(const char *path, HasEnough *has_enough, MappedFile *file, Diag *diag) {
    TRY(map_path(path, has_enough, file, diag));
    Status status = file_guard_add(path, diag);
    if (status != OK)
        file_unmap(file);
    return status;
}

void file_unmap(MappedFile *file) {
    if (file->on_heap)
        free(file->bytes);
    else if (file->bytes)
        munmap(file->bytes, file->size);
    *file = (MappedFile){0};
}

void file_evict(const MappedFile *file) {
    if (file->bytes && !file->on_heap)
        (void)madvise(file->bytes, file->size, MADV_DONTNEED);
}

Status file_write(OpenFile file, Span span, Diag *diag) {
    for (size_t done = 0; done < span.size;) {
        ssize_t written = write(file.descriptor, (const char *)span.bytes + done, span.size - done);
        if (written < 0 && errno != EINTR)
            return fail_errno(diag, "write", file.path);
        done += (size_t)max64(written, 0);
    }
    return OK;
}

Status file_seek(OpenFile file, int64_t offset, Diag *diag) {
    errno = ESPIPE;
    return file.is_stream || lseek(file.descriptor, offset, SEEK_SET) < 0 ? fail_errno(diag, "write", file.path) : OK;
}

/* Spelled in the one way that lets two destinations be compared. */
static char *canonical_new_path(const char *path) {
    const char *slash = strrchr(path, '/');
    char *folder = slash ? strndup(path, (size_t)(slash + 1 - path)) : strdup(".");
    char *real = folder ? realpath(folder, NULL) : NULL;
    char *joined = real ? path_join(real, slash ? slash + 1 : path) : NULL;
    free(real);
    free(folder);
    return joined;
}

/* The open descriptor that a path such as /dev/stdout stands for, or NONE. */
static int named_descriptor(const char *path) {
    static const char *const streams[] = {"/dev/stdin", "/dev/stdout", "/dev/stderr", NULL};
    static const char *const numbered[] = {"/dev/fd/[0-9]*", "/proc/self/fd/[0-9]*", NULL};
    if (!matches_any(numbered, path))
        return names_find(streams, path);
    char *end;
    long number = strtol(strstr(path, "/fd/") + strlen("/fd/"), &end, 10);
    return *end || number > INT_MAX ? NONE : (int)number;
}

/* A rename would replace a device or a pipe, or all that a redirected stream has gathered in its file. */
static Status write_directly(const char *path, FileWriter *writer, const void *context, Diag *diag) {
    int named = named_descriptor(path);
    int descriptor = named == NONE ? open(path, O_WRONLY | O_CLOEXEC) : fcntl(named, F_DUPFD_CLOEXEC, 0);
    if (descriptor < 0)
        return fail_errno(diag, "write", path);
    Status status = writer(context, (OpenFile){descriptor, path, named != NONE}, diag);
    return close(descriptor) && status == OK ? fail_errno(diag, "write", path) : status;
}

/* A link to a file stays a link. */
Status file_stage_by(const char *path, FileWriter *writer, const void *context, StagedFile *staged, Diag *diag) {
    *staged = (StagedFile){0};
    TRY(file_guard_check(path, diag));
    struct stat old;
    bool exists = !stat(path, &old);
    if (exists && (!S_ISREG(old.st_mode) || named_descriptor(path) != NONE))
        return write_directly(path, writer, context, diag);
    bool is_open = temporary_create_file(exists ? realpath(path, NULL) : canonical_new_path(path), staged);
    if (is_open && exists)
        (void)fchmod(staged->descriptor, old.st_mode & 0777);
    Status status =
        is_open ? writer(context, (OpenFile){staged->descriptor, path}, diag) : fail_errno(diag, "write", path);
    if (status == OK && fsync(staged->descriptor))
        status = fail_errno(diag, "write", path);
    if (status != OK)
        file_discard(staged);
    return status;
}

typedef struct Parts {
    const Span *items;
    size_t count;
} Parts;

static Status write_parts(const void *context, OpenFile file, Diag *diag) {
    const Parts *parts = context;
    for (size_t i = 0; i < parts->count; i++)
        TRY(file_write(file, parts->items[i], diag));
    return OK;
}

Status file_stage(const char *path, const Span *parts, size_t count, StagedFile *staged, Diag *diag) {
    return file_stage_by(path, write_parts, &(Parts){parts, count}, staged, diag);
}

Status file_commit(StagedFile *staged, Diag *diag) {
    return !staged->path || temporary_commit(staged) ? OK : fail_errno(diag, "write", staged->path);
}

void file_discard(StagedFile *staged) {
    temporary_discard(staged);
}

Status file_replace(const char *path, const Span *parts, size_t count, Diag *diag) {
    StagedFile staged;
    TRY(file_stage(path, parts, count, &staged, diag));
    Status status = file_commit(&staged, diag);
    file_discard(&staged);
    return status;
}
