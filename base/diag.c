#include "base/diag.h"

#include <stdio.h>
#include <string.h>

enum {
    EXCERPT_WIDTH = 160, /* a longer line is cut around the caret */
    ERROR_ROOM = 900,    /* an error is shown only while this much of the message is free */
};

void diag_init(Diag *diag) {
    memset(diag, 0, offsetof(Diag, message) + 1);
}

static void vappend(Diag *diag, const char *format, va_list args) {
    size_t room = DIAG_CAPACITY - diag->length;
    int written = vsnprintf(diag->message + diag->length, room, format, args);
    diag->length += (size_t)min64(max64(written, 0), (int64_t)room - 1);
}

PRINTF_LIKE(2) static void append(Diag *diag, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vappend(diag, format, args);
    va_end(args);
}

static void count_failure(Diag *diag, Status status) {
    if (diag->errors++ == 0)
        diag->status = status;
}

void diag_report(Diag *diag, Status status, const char *format, ...) {
    count_failure(diag, status);
    if (diag->length)
        append(diag, "\n");
    va_list args;
    va_start(args, format);
    vappend(diag, format, args);
    va_end(args);
}

static bool continues_character(char byte) {
    return ((unsigned char)byte & 0xC0) == 0x80;
}

SourceFile diag_source(const Diag *diag, Loc loc) {
    return loc.file ? diag->imports[loc.file - 1] : (SourceFile){diag->file ? diag->file : "<spec>", diag->source};
}

const char *diag_short_name(const Diag *diag, Loc loc) {
    const char *root = diag_source(diag, (Loc){0}).name, *slash = strrchr(root, '/'),
               *name = diag_source(diag, loc).name;
    size_t folder = slash ? (size_t)(slash + 1 - root) : 0;
    return strncmp(name, root, folder) ? name : name + folder;
}

static void append_excerpt(Diag *diag, Loc loc) {
    const char *line = diag_source(diag, loc).text;
    for (int n = 1; n < loc.line && line; n++) {
        line = strchr(line, '\n');
        line = line ? line + 1 : NULL;
    }
    if (!line)
        return;
    int64_t end = (int64_t)strcspn(line, "\r\n");
    int64_t caret = min64(max64(loc.column - 1, 0), end);
    int64_t start = end > EXCERPT_WIDTH ? max64(caret - EXCERPT_WIDTH / 2, 0) : 0;
    end = min64(end, start + EXCERPT_WIDTH);
    while (start < caret && continues_character(line[start]))
        start++;
    while (end > caret && continues_character(line[end]))
        end--;

    append(diag, "\n%5d | %.*s\n      | ", loc.line, (int)(end - start), line + start);
    for (int64_t i = start; i < caret; i++)
        if (!continues_character(line[i]))
            append(diag, "%c", line[i] == '\t' ? '\t' : ' ');
    append(diag, "^");
    for (int64_t i = caret + 1; i < min64(caret + loc.length, end); i++)
        if (!continues_character(line[i]))
            append(diag, "~");
}

/* The count of errors that did not fit stands after `length`, so each new count replaces the last. */
static void count_hidden(Diag *diag) {
    diag->hidden++;
    snprintf(diag->message + diag->length, DIAG_CAPACITY - diag->length, "\n... and %d more error%s", diag->hidden,
             diag->hidden == 1 ? "" : "s");
}

static bool has_shown(const Diag *diag, Loc loc) {
    for (int i = 0; i < diag->shown; i++)
        if (loc.line && diag->shown_at[i].line == loc.line && diag->shown_at[i].column == loc.column &&
            diag->shown_at[i].file == loc.file)
            return true;
    return false;
}

bool diag_would_show(const Diag *diag, Loc loc) {
    return !has_shown(diag, loc) && diag->shown < DIAG_MAX_SHOWN && diag->length + ERROR_ROOM <= DIAG_CAPACITY;
}

void diag_verror_at(Diag *diag, Loc loc, const char *format, va_list args) {
    count_failure(diag, ERR_SPEC);
    if (!diag_would_show(diag, loc)) {
        if (!has_shown(diag, loc))
            count_hidden(diag);
        return;
    }
    diag->shown_at[diag->shown++] = loc;

    append(diag, "%s%s", diag->length ? "\n" : "", diag_source(diag, loc).name);
    if (loc.line)
        append(diag, ":%d:%d", loc.line, loc.column);
    append(diag, ": error: ");
    vappend(diag, format, args);
    if (loc.line && diag->source)
        append_excerpt(diag, loc);
    if (diag->call_site.line)
        append(diag, "\n%s:%d:%d: note: in the layer called here", diag_source(diag, diag->call_site).name,
               diag->call_site.line, diag->call_site.column);
}

void diag_error_at(Diag *diag, Loc loc, const char *format, ...) {
    va_list args;
    va_start(args, format);
    diag_verror_at(diag, loc, format, args);
    va_end(args);
}
