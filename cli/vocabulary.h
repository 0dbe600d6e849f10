/* Tells whether an example file's ids mean to a model's tokenizer what they meant to the one that made them. */
#ifndef FUSE8_CLI_VOCABULARY_H
#define FUSE8_CLI_VOCABULARY_H

#include "cli/token_file.h"

/* Passes if either does not say: a stream, a file without the hash, or a model without a tokenizer. */
f8_status vocabulary_check(Model *model, const Arguments *arguments, const TokenFile *file);

#endif
