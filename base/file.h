/* Whole files: mapped for reading, and replaced atomically. Both go through the thread's guard, if it has one. */
#ifndef FUSE8_BASE_FILE_H
#define FUSE8_BASE_FILE_H

#include <sys/stat.h>

#include "base/diag.h"
#include "base/path.h"
#include "base/temporary.h"

typedef struct MappedFile {
    char *bytes; /* private: a write changes this copy and never the file */
    size_t size;
    bool on_heap;     /* a pipe cannot be mapped, so it is read */
    struct stat info; /* as it was mapped */
} MappedFile;

MUST_USE Status file_map(const char *path, MappedFile *file, Diag *diag);
void file_unmap(MappedFile *file);
void file_evict(const MappedFile *file); /* frees the memory of the pages read so far, and forgets writes to them */

/* The same, but reads a pipe only until there is enough of it to refuse. */
typedef bool HasEnough(const MappedFile *so_far);
MUST_USE Status file_map_until(const char *path, HasEnough *has_enough, MappedFile *file, Diag *diag);

/* To look at a file before replacing it: it is not guarded. Gives no bytes unless there is a regular file. */
MUST_USE Status file_map_output(const char *path, MappedFile *file, Diag *diag);

typedef struct Span {
    const void *bytes;
    size_t size;
} Span;

/* A complete file on disk beside its destination. Staging several and then committing them all means that a failure
 * to write one touches none. */
typedef Temporary StagedFile; /* with no path for a device, a pipe or a stream, which is written to at once */

MUST_USE Status file_stage(const char *path, const Span *parts, size_t count, StagedFile *staged, Diag *diag);
MUST_USE Status file_commit(StagedFile *staged, Diag *diag);
void file_discard(StagedFile *staged); /* harmless after a commit */

/* Stages a file whose contents are never all in memory. */
typedef struct OpenFile {
    int descriptor;
    const char *path;
    bool is_stream; /* it may hold earlier output, so it cannot seek */
} OpenFile;

typedef Status FileWriter(const void *context, OpenFile file, Diag *diag);
MUST_USE Status file_stage_by(const char *path, FileWriter *writer, const void *context, StagedFile *staged,
                              Diag *diag);
MUST_USE Status file_write(OpenFile file, Span span, Diag *diag);
MUST_USE Status file_seek(OpenFile file, int64_t offset, Diag *diag);

MUST_USE Status file_replace(const char *path, const Span *parts, size_t count, Diag *diag);

#endif
