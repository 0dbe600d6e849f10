/* What the scanner and the parser share. */
#ifndef FUSE8_FRONTEND_SYNTAX_H
#define FUSE8_FRONTEND_SYNTAX_H

#include "frontend/ast.h"

typedef struct Syntax {
    Arena *arena;
    Diag *diag;
    Stmts declarations;
    int file, line, column;
    int open_brackets;  /* a line break inside ( ) or [ ] does not end the statement */
    bool continues;     /* nor does one after an operator */
    bool interpolating; /* within the braces of a string */
    bool line_open;     /* the last line still needs its end, should the file stop here */
    bool gave_up;       /* at a limit, so the end of the file is not where it seems */
} Syntax;

#endif
