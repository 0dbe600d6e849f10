#include "base/json.h"

#include <string.h>

#include "base/file.h"

Status json_read_object(const char *path, json_t **object, Diag *diag) {
    MappedFile file;
    TRY(file_map(path, &file, diag));
    size_t mark = file.size >= 3 && !memcmp(file.bytes, "\xEF\xBB\xBF", 3) ? 3 : 0;
    json_error_t error;
    *object = json_loadb(file.bytes + mark, file.size - mark, 0, &error);
    file_unmap(&file);
    if (!*object)
        return FAIL(diag, ERR_FORMAT, "%s:%d:%d: not valid JSON: %s", path, error.line, error.column, error.text);
    if (json_is_object(*object))
        return OK;
    json_decref(*object);
    return FAIL(diag, ERR_FORMAT, "%s: expected a JSON object", path);
}
