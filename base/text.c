#include "base/text.h"

#include <string.h>

bool span_starts_with(Span contents, const char *start, size_t size) {
    return contents.size >= size && !memcmp(contents.bytes, start, size);
}

Status refuse_lfs_pointer(const char *path, Span contents, Diag *diag) {
    if (STARTS_WITH(contents, "version https://git-lfs"))
        return FAIL(diag, ERR_FORMAT, "%s is a Git LFS pointer, not the data; fetch it with 'git lfs pull'", path);
    return OK;
}

/* Without a mark, UTF-16 shows in its first letters: every other byte is zero. */
static bool is_utf16(Span contents) {
    const char *b = contents.bytes;
    return STARTS_WITH(contents, "\xFF\xFE") || STARTS_WITH(contents, "\xFE\xFF") ||
           (contents.size >= 4 && !b[0] == !b[2] && !b[1] == !b[3] && !b[0] != !b[1]);
}

Status text_open(const char *path, Span *contents, Diag *diag) {
    bool is_utf32 = STARTS_WITH(*contents, "\xFF\xFE\0\0") || STARTS_WITH(*contents, "\0\0\xFE\xFF");
    if (is_utf32 || is_utf16(*contents))
        return FAIL(diag, ERR_FORMAT, "%s is saved as UTF-%d; save it as UTF-8", path, is_utf32 ? 32 : 16);
    if (STARTS_WITH(*contents, "\xEF\xBB\xBF"))
        *contents = (Span){(const char *)contents->bytes + 3, contents->size - 3};
    return refuse_lfs_pointer(path, *contents, diag);
}
