/* Jansson builds a tree of up to 80 times the size of its text. So a text is sized up first, in one pass that
 * allocates nothing. */
#ifndef FUSE8_BASE_JSON_LIMITS_H
#define FUSE8_BASE_JSON_LIMITS_H

#include "base/file.h"

enum { MAX_JSON_BYTES = 32 << 20, MAX_JSON_TREE_BYTES = 128 << 20 };

/* The limit that a text is past, such as "32 MiB of JSON"; NULL if there is none. It need not be valid. */
const char *json_limit_passed(Span text);

#endif
