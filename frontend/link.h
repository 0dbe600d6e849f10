/* Follows a spec's imports. Each file's declarations stand where it is first imported. */
#ifndef FUSE8_FRONTEND_LINK_H
#define FUSE8_FRONTEND_LINK_H

#include "frontend/ast.h"

/* What starts the path of a file that is built into the library. */
#define BUNDLED_PREFIX "fuse8:"

/* `whole` means the same as the root with its imports, and has none. Tells `diag` of the files, for later messages. */
MUST_USE Status link_spec(Arena *arena, SourceFile root, Stmts *declarations, const char **whole, Diag *diag);

#endif
