#include "codegen/cuda/cache.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/checksum.h"
#include "base/file.h"

/* An empty FUSE8_CACHE turns the cache off. */
static bool entry_path(const char *key, char path[PATH_MAX]) {
    const char *own = getenv("FUSE8_CACHE"), *shared = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    bool has_shared = shared && *shared;
    const char *root = own          ? own
                       : has_shared ? shared
                                    : home,
               *folder = own          ? ""
                         : has_shared ? "/fuse8"
                                      : "/.cache/fuse8";
    return root && *root &&
           snprintf(path, PATH_MAX, "%s%s/%016" PRIx64 ".kernel", root, folder, crc64(key, strlen(key))) < PATH_MAX;
}

/* An entry is the checksum of its bytes, its key with the final zero, and the bytes. */
bool cache_read(const char *key, char **bytes, size_t *size) {
    char path[PATH_MAX];
    Diag ignored;
    diag_init(&ignored);
    MappedFile file;
    if (!entry_path(key, path) || file_map(path, &file, &ignored) != OK)
        return false;
    size_t start = sizeof(uint64_t) + strlen(key) + 1;
    bool valid = file.size > start && !memcmp(file.bytes + sizeof(uint64_t), key, strlen(key) + 1) &&
                 !memcmp(file.bytes, &(uint64_t){crc64(file.bytes + start, file.size - start)}, sizeof(uint64_t));
    *bytes = valid ? malloc(file.size - start) : NULL;
    if (*bytes)
        memcpy(*bytes, file.bytes + start, *size = file.size - start);
    file_unmap(&file);
    return *bytes != NULL;
}

void cache_write(const char *key, const char *bytes, size_t size) {
    char path[PATH_MAX];
    if (!entry_path(key, path))
        return;
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    Diag ignored;
    diag_init(&ignored);
    uint64_t checksum = crc64(bytes, size);
    Span parts[] = {{&checksum, sizeof checksum}, {key, strlen(key) + 1}, {bytes, size}};
    if (file_replace(path, parts, COUNT_OF(parts), &ignored) != OK)
        return; /* the next compile then does the work again */
}
