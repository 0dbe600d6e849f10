#include "base/json.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "base/utf8.h"

static bool is_past_limit(const MappedFile *file) {
    return file->size > MAX_JSON_BYTES;
}

/* Blanks each comma that a hand edit has left before a closing bracket. Positions in messages stay right. */
static void blank_trailing_commas(char *text, size_t size) {
    char *comma = NULL, previous = ',';
    bool quoted = false;
    for (size_t at = 0; at < size; at++) {
        char letter = text[at];
        if (quoted) {
            quoted = letter != '"';
            at += letter == '\\';
        } else if (!strchr(" \t\r\n", letter)) {
            if (comma && (letter == '}' || letter == ']'))
                *comma = ' ';
            comma = letter == ',' && !strchr("[{,", previous) ? text + at : NULL;
            quoted = letter == '"';
            previous = letter;
        }
    }
}

Phrase json_problem(const json_error_t *error) {
    if (json_error_code(error) == json_error_stack_overflow)
        return phrase("it nests past the limit of %d levels", JSON_PARSER_MAX_DEPTH);
    if (strstr(error->text, "near '\xE2\x80\x9C") || strstr(error->text, "near '\xE2\x80\x9D") ||
        strstr(error->text, "near '\xE2\x80\x98"))
        return phrase("this is a curly quote; a string is written in straight double quotes");
    return phrase("%s", error->text);
}

static Status parse(const char *path, const MappedFile *file, json_t **value, Diag *diag) {
    Span text = {file->bytes, file->size};
    TRY(text_open(path, &text, diag));
    const char *limit = json_limit_passed((Span){file->bytes, file->size});
    if (limit)
        return FAIL(diag, ERR_FORMAT, "%s is past the limit of %s", path, limit);
    blank_trailing_commas(file->bytes + (file->size - text.size), text.size);
    json_error_t error;
    *value = json_parse(text.bytes, text.size, 0, &error);
    if (!*value && errno == ENOMEM)
        return FAIL_MEMORY(diag);
    return *value ? OK
                  : FAIL(diag, ERR_FORMAT, "%s:%d:%d: not valid JSON: %s", path, error.line, error.column,
                         json_problem(&error).text);
}

Status json_read_object(const char *path, json_t **object, Diag *diag) {
    MappedFile file;
    TRY(file_map_until(path, is_past_limit, &file, diag));
    Status status = parse(path, &file, object, diag);
    file_unmap(&file);
    TRY(status);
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
