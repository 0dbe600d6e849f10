#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): for fopencookie
#include "base/printout.h"

#include <stdlib.h>
#include <string.h>

typedef struct Sink {
    char *text;
    size_t size, room;
    bool has_failed;
} Sink;

/* Where glibc's open_memstream cannot grow, it drops what is written and sets no error. */
static ssize_t append(void *cookie, const char *bytes, size_t size) {
    Sink *sink = cookie;
    if (sink->size + size > sink->room) {
        size_t room = 2 * (sink->size + size);
        char *text = realloc(sink->text, room);
        sink->has_failed |= !text;
        if (!text)
            return 0;
        sink->text = text;
        sink->room = room;
    }
    memcpy(sink->text + sink->size, bytes, size);
    sink->size += size;
    return (ssize_t)size;
}

Status printout(bool (*print)(FILE *out, const void *subject), const void *subject, char **text, Diag *diag) {
    Sink sink = {0};
    *text = NULL;
    FILE *out = fopencookie(&sink, "w", (cookie_io_functions_t){.write = append});
    if (!out)
        return FAIL_MEMORY(diag);
    bool has_printed = print(out, subject);
    fputc('\0', out);
    if (fclose(out) || !has_printed || sink.has_failed) {
        free(sink.text);
        return FAIL_MEMORY(diag);
    }
    *text = sink.text;
    return OK;
}
