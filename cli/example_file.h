/* The token file that divides its tokens into examples, and marks those that are learned. docs/formats.md has its
 * layout. The Python package writes it. */
#ifndef FUSE8_CLI_EXAMPLE_FILE_H
#define FUSE8_CLI_EXAMPLE_FILE_H

#include "cli/token_file.h"

typedef struct Example {
    int64_t start;  /* among the file's tokens */
    int64_t length; /* the tokens that the model sees, which are all but the last */
    uint32_t line, source;
} Example;

bool is_example_file(const TokenFile *file);

/* Of a file that is mapped. Checks all but the ids. */
f8_status example_file_read(Model *model, TokenFile *file);

Example example_at(const TokenFile *file, int64_t index);
const char *example_source(const TokenFile *file, Example example); /* the name of the text file that it came from */

#endif
