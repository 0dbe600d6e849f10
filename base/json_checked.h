/* Parsing and printing that notice when memory runs out. Jansson 2.14 does not when it grows the buffer for a token or
 * prints a key: it drops bytes and goes on, which could misname a tensor, in silence. */
#ifndef FUSE8_BASE_JSON_CHECKED_H
#define FUSE8_BASE_JSON_CHECKED_H

#include <jansson.h>

/* As json_loadb. After a failure, errno is ENOMEM if and only if memory ran out. */
json_t *json_parse(const char *text, size_t size, size_t flags, json_error_t *error);

/* As json_dumps. */
char *json_print(const json_t *value, size_t flags);

#endif
