/* A spec as the front end takes it: its text, its defines, and the limits on its size. */
#ifndef FUSE8_FRONTEND_SPEC_H
#define FUSE8_FRONTEND_SPEC_H

#include "base/arena.h"

/* A const or a dim. */
typedef struct Settable {
    const char *name;
    bool is_integer;
    int64_t value; /* a dim's bound */
} Settable;

typedef struct Spec {
    const char *file; /* for messages, and where relative imports start */
    const char *text;
    const char *const *defines; /* each "NAME=VALUE" */
    int define_count;
    bool train; /* otherwise dropout does nothing */
    /* Set with the new text: where its lines were written, as plan_place reads them. Ends with NULL. */
    const char *const *origins;
    const char *const *unread_defines; /* set too: the names of those that no layer depends on. Ends with NULL */
    const Settable *settable;          /* set too. Ends with one that has no name */
    bool reads_no_files;               /* it is from a plan, so only bundled specs can be imported */
} Spec;

/* docs/limits.md lists these. */
enum {
    MAX_SPEC_BYTES = 16 << 20,
    MAX_SPEC_MEMORY = 160 << 20, /* for its syntax tree, its values and its graph together */
    MAX_SPEC_ERRORS = 10000,     /* after which no more are looked for */
    MAX_WORD_BYTES = 200,        /* of a name or a string */
    MAX_DEPTH = 500,
    MAX_STEPS = 2000000,
    MAX_NODES = 250000, /* DeepSeek-V3 has 140,000, nearly all for its 44,544 experts' weights and their stacks */
};

/* Checks that bytes from a file can be a spec, and returns them as a string without a byte-order mark. */
MUST_USE Status spec_text_from_bytes(Arena *arena, const char *file, const char *bytes, size_t size, const char **text,
                                     Diag *diag);

MUST_USE Status spec_text_from_file(Arena *arena, const char *path, const char **text, Diag *diag);

#endif
