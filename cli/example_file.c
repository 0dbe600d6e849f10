#include "cli/example_file.h"

#include <inttypes.h>

#include "cli/hash.h"

static const char magic[] = "\x89"
                            "F8D\r\n\x1A\n";
enum { MAGIC_BYTES = sizeof magic - 1, FORMAT = 1, MOST_NAME_BYTES = 1 << 26 };

/* Both lie in the file as they do here: fuse8 builds only for little-endian machines. */
typedef struct Header {
    char magic[MAGIC_BYTES];
    uint32_t format, name_bytes;
    uint64_t examples, tokens, vocabulary;
} Header;

typedef struct Entry {
    uint64_t end;
    uint32_t line, source;
} Entry;

bool is_example_file(const TokenFile *file) {
    return file->mapped_bytes >= MAGIC_BYTES && !memcmp(file->mapping, magic, MAGIC_BYTES);
}

static Entry entry_at(const TokenFile *file, int64_t index) {
    Entry entry = {0};
    if (index >= 0)
        memcpy(&entry, file->examples.index + (size_t)index * sizeof entry, sizeof entry);
    return entry;
}

/* The file may have been written to since it was checked, and the example is then empty. */
Example example_at(const TokenFile *file, int64_t index) {
    uint64_t start = entry_at(file, index - 1).end;
    Entry entry = entry_at(file, index);
    if (start >= entry.end || entry.end > (uint64_t)file->count ||
        entry.end - start - 1 > (uint64_t)file->examples.longest)
        return (Example){0};
    return (Example){(int64_t)start, (int64_t)(entry.end - start - 1), entry.line, entry.source};
}

const char *example_source(const TokenFile *file, Example example) {
    return file->examples.names + example.source;
}

static f8_status fail_as_damaged(Model *model, const TokenFile *file, const char *reason) {
    return model_fail(model, F8_ERROR_FORMAT, "the example file %s is damaged: %s", file->path, reason);
}

static f8_status read_header(Model *model, TokenFile *file, Header *header) {
    if (file->mapped_bytes < sizeof *header)
        return model_fail(model, F8_ERROR_FORMAT, "the example file %s is truncated, within its header", file->path);
    memcpy(header, file->mapping, sizeof *header);
    if (header->format != FORMAT)
        return model_fail(model, F8_ERROR_FORMAT,
                          "the example file %s has the format %" PRIu32 ", and this release reads %d; make it again",
                          file->path, header->format, FORMAT);
    if (!header->examples || header->examples > INT32_MAX || header->tokens > INT64_MAX / 8 ||
        header->name_bytes > MOST_NAME_BYTES)
        return fail_as_damaged(model, file, "its header has a count that is out of range");
    uint64_t bytes =
        sizeof *header + header->tokens * sizeof(uint32_t) + header->examples * sizeof(Entry) + header->name_bytes;
    if (bytes != file->mapped_bytes)
        return model_fail(model, F8_ERROR_FORMAT,
                          "the example file %s is truncated or damaged: it has %zu bytes, and its header says %" PRIu64,
                          file->path, file->mapped_bytes, bytes);
    file->size = sizeof(uint32_t);
    file->count = (int64_t)header->tokens;
    file->data += sizeof *header;
    file->examples.count = (int64_t)header->examples;
    file->examples.vocabulary = header->vocabulary;
    file->examples.index = file->data + file->count * file->size;
    file->examples.names = (const char *)file->examples.index + header->examples * sizeof(Entry);
    if (!header->name_bytes || file->examples.names[header->name_bytes - 1])
        return fail_as_damaged(model, file, "its names do not end in a zero byte");
    return F8_OK;
}

f8_status example_file_read(Model *model, TokenFile *file) {
    Header header = {0};
    TRY(read_header(model, file, &header));
    uint64_t start = 0;
    for (int64_t index = 0; index < file->examples.count; index++) {
        Entry entry = entry_at(file, index);
        if (entry.end < start + 2 || entry.end > header.tokens || entry.source >= header.name_bytes)
            return model_fail(model, F8_ERROR_FORMAT,
                              "the example file %s is damaged: entry %" PRId64 " of its index is out of range",
                              file->path, index);
        if ((int64_t)(entry.end - start - 1) > file->examples.longest)
            file->examples.longest = (int64_t)(entry.end - start - 1);
        file->hash = hash_in(file->hash, entry.end);
        start = entry.end;
        token_file_pass(file, index);
    }
    return start == header.tokens ? F8_OK : fail_as_damaged(model, file, "its last example ends before its tokens do");
}
