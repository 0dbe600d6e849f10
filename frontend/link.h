/* Follows a spec's imports. Each file's declarations stand where it is first imported. */
#ifndef FUSE8_FRONTEND_LINK_H
#define FUSE8_FRONTEND_LINK_H

#include "frontend/ast.h"

/* What starts the path of a file that is built into the library. */
#define BUNDLED_PREFIX "fuse8:"

/* From line `first` on, a linked text is one of its files from `from` on. */
typedef struct Origin {
    int32_t first;
    Loc from;
} Origin;

typedef struct Linked {
    Stmts declarations;
    const char *text; /* means the same as the root with its imports, and has none */
    VEC(Origin) origins;
} Linked;

/* Tells `diag` of the files, for later messages. */
MUST_USE Status link_spec(Arena *arena, SourceFile root, bool reads_files, Linked *linked, Diag *diag);

int32_t linked_line(const Linked *linked, Loc loc);

#endif
