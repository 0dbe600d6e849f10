/* Status codes, and the messages that go with them. Reporting never allocates. */
#ifndef FUSE8_BASE_DIAG_H
#define FUSE8_BASE_DIAG_H

#include <stdarg.h>

#include "base/common.h"

/* The values of f8_status, where each is described. */
typedef enum Status {
    OK,
    ERR_ARGUMENT,
    ERR_OPTION,
    ERR_SPEC,
    ERR_IO,
    ERR_FORMAT,
    ERR_TENSOR,
    ERR_DATA,
    ERR_ORDER,
    ERR_UNSUPPORTED,
    ERR_MEMORY,
    ERR_DEVICE,
    ERR_INTERNAL,
} Status;

/* A span of the spec. Lines and columns count from 1, columns in bytes; line 0 means no position. */
typedef struct Loc {
    int32_t line, column, length;
    int32_t file;        /* 0 for the spec itself; its imports count from 1 */
    int32_t call;        /* of a node: the layer call that it is part of, among the graph's; 0 for the entry */
    int32_t linked_line; /* of a node: its line once each import has given way to its file, as in a plan's spec */
} Loc;

typedef struct SourceFile {
    const char *name, *text;
} SourceFile;

enum { DIAG_CAPACITY = 4096, DIAG_MAX_SHOWN = 12 };

typedef struct Diag {
    Status status;             /* of the first failure */
    int errors;                /* every report, repeats included */
    const char *file, *source; /* the spec that positions refer to; borrowed */
    const SourceFile *imports; /* the files that it imports; borrowed */
    Loc call_site;             /* the layer call being elaborated, noted under each error */
    int shown, hidden;
    Loc shown_at[DIAG_MAX_SHOWN];
    size_t length;
    char message[DIAG_CAPACITY];
} Diag;

void diag_init(Diag *diag);

SourceFile diag_source(const Diag *diag, Loc loc); /* the file that a position lies in */

/* The name of that file from the folder of the spec on, so that a plan is the same wherever it is built. */
const char *diag_short_name(const Diag *diag, Loc loc);

/* Adds a one-line message. */
void diag_report(Diag *diag, Status status, const char *format, ...) PRINTF_LIKE(3);

/* Adds "FILE:LINE:COLUMN: error: ...", the line and a caret. A position is reported once, however often a loop
 * or a layer meets it. */
void diag_error_at(Diag *diag, Loc loc, const char *format, ...) PRINTF_LIKE(3);
void diag_verror_at(Diag *diag, Loc loc, const char *format, va_list args);
bool diag_would_show(const Diag *diag, Loc loc); /* an error there, so that a dear hint is worth its cost */

/* Macros, so that static analysis sees that a failure is never OK. */
#define FAIL(diag, status, ...) (diag_report(diag, status, __VA_ARGS__), status)
#define FAIL_MEMORY(diag) FAIL(diag, ERR_MEMORY, "out of memory")

#define TRY(call)               \
    do {                        \
        Status tried_ = (call); \
        if (tried_ != OK)       \
            return tried_;      \
    } while (0)

#endif
