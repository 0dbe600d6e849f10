#include "base/json.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/utf8.h"

Status json_read_object(const char *path, json_t **object, Diag *diag) {
    MappedFile file;
    TRY(file_map(path, &file, diag));
    size_t mark = file.size >= 3 && !memcmp(file.bytes, "\xEF\xBB\xBF", 3) ? 3 : 0;
    json_error_t error;
    *object = json_parse(file.bytes + mark, file.size - mark, 0, &error);
    bool ran_out = !*object && errno == ENOMEM;
    file_unmap(&file);
    if (ran_out)
        return FAIL_MEMORY(diag);
    if (!*object)
        return FAIL(diag, ERR_FORMAT, "%s:%d:%d: not valid JSON: %s", path, error.line, error.column, error.text);
    if (json_is_object(*object))
        return OK;
    json_decref(*object);
    return FAIL(diag, ERR_FORMAT, "%s: expected a JSON object", path);
}

/* With all 17 digits 1e-05 would be 1.0000000000000001e-5, so they are used only if fewer change a number. */
static char *readable_text(const json_t *object) {
    char *text = json_print(object, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    json_t *read_back = text ? json_parse(text, strlen(text), 0, NULL) : NULL;
    bool ran_out = !read_back && errno == ENOMEM;
    bool is_same = json_equal(object, read_back);
    json_decref(read_back);
    if (is_same)
        return text;
    free(text);
    return ran_out ? NULL : json_print(object, JSON_INDENT(2));
}

Status json_write(const char *path, const json_t *object, Diag *diag) {
    char *text = readable_text(object);
    if (!text)
        return FAIL_MEMORY(diag);
    Status status = file_replace(path, (Span[]){{text, strlen(text)}, {"\n", 1}}, 2, diag);
    free(text);
    return status;
}

json_t *json_text(const char *bytes) {
    char *valid = malloc(strlen(bytes) * strlen(REPLACEMENT_CHARACTER) + 1), *end = valid;
    if (!valid)
        return NULL;
    for (int length; *bytes; bytes += max64(length, 1)) {
        length = utf8_length(bytes);
        end = length ? stpncpy(end, bytes, (size_t)length) : stpcpy(end, REPLACEMENT_CHARACTER);
    }
    json_t *string = json_stringn(valid, (size_t)(end - valid));
    free(valid);
    return string;
}
