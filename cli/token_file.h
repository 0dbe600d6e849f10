/* A file of token ids: a stream, as NumPy's .npy or raw little-endian integers, or a file of examples. It is mapped, so
 * it can be larger than memory. */
#ifndef FUSE8_CLI_TOKEN_FILE_H
#define FUSE8_CLI_TOKEN_FILE_H

#include <sys/stat.h>

#include "cli/cli.h"

typedef struct ExampleTable {
    int64_t count;       /* 0 for a stream */
    int64_t longest;     /* in the tokens that a model sees */
    int64_t learned;     /* tokens */
    uint64_t vocabulary; /* a hash of the tokenizer's, or 0 */
    const unsigned char *index;
    const char *names;
} ExampleTable;

typedef struct TokenFile {
    void *mapping;
    size_t mapped_bytes;
    const unsigned char *data;
    int64_t count;
    uint64_t hash; /* of the ids, whatever their type, and of any marks and bounds */
    int size;      /* of a token */
    bool is_signed, is_big_endian;
    const char *path;
    struct stat info; /* as it was mapped */
    ExampleTable examples;
} TokenFile;

/* Checks every token against the vocabulary. A raw file needs its `raw_type`. Close the file even if this fails. */
f8_status token_file_open(Model *model, const char *path, const char *raw_type, int64_t vocabulary, TokenFile *file);
bool token_file_is_raw(const TokenFile *file);
void token_file_close(TokenFile *file);
bool token_file_has_changed(const TokenFile *file); /* in place, so that reading it is no longer safe */
int64_t token_at(const TokenFile *file, int64_t index);
bool token_is_learned(const TokenFile *file, int64_t index);

/* 0 for a stream, and for a file that token_file_open would refuse for its form. */
int64_t token_file_longest_example(const char *path);

/* Takes the pages that were read out of the process's memory. The second is for each index of a scan, and does so
 * now and then. */
void token_file_release_pages(const TokenFile *file);
void token_file_pass(const TokenFile *file, int64_t index);

#endif
