/* A cache on disk, from a text to some bytes: under $FUSE8_CACHE, or else fuse8/ in the user's cache folder. An entry
 * holds its whole key and a checksum, so it is right or it is absent. No failure here is an error. */
#ifndef FUSE8_CODEGEN_CUDA_CACHE_H
#define FUSE8_CODEGEN_CUDA_CACHE_H

#include "base/common.h"

bool cache_read(const char *key, char **bytes, size_t *size); /* the caller frees the bytes */
void cache_write(const char *key, const char *bytes, size_t size);

#endif
