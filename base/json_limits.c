#include "base/json_limits.h"

#include <assert.h>
#include <jansson.h>

static_assert(MAX_JSON_BYTES == 32 << 20 && MAX_JSON_TREE_BYTES == 128 << 20 && JSON_PARSER_MAX_DEPTH == 2048,
              "the messages below name these");

/* What Jansson 2.14 takes from glibc's heap on a 64-bit machine, with its tables half empty. A key counts as a string.
 * The longest token is also held twice in buffers. */
enum { OBJECT_BYTES = 224, ARRAY_BYTES = 128, STRING_BYTES = 80, NUMBER_BYTES = 32, SLOT_BYTES = 24 };

typedef struct Survey {
    int64_t tree_bytes, longest_run; /* a run lies between two quotes, and so holds any token */
    int depth, deepest;
} Survey;

static void survey_letter(Survey *survey, char letter, char previous) {
    if (letter == '{' || letter == '[') {
        survey->tree_bytes += letter == '{' ? OBJECT_BYTES : ARRAY_BYTES;
        survey->deepest = (int)max64(survey->deepest, ++survey->depth);
    } else if (letter == '}' || letter == ']') {
        survey->depth--;
    } else if (letter == ',' || letter == ':') {
        survey->tree_bytes += SLOT_BYTES;
    } else if (letter >= '0' && letter <= '9' && (previous < '0' || previous > '9')) {
        survey->tree_bytes += NUMBER_BYTES;
    }
}

static Survey survey_text(const char *text, int64_t size) {
    Survey survey = {0};
    int64_t last_quote = 0;
    bool quoted = false;
    for (int64_t at = 0; at < size; at++) {
        if (text[at] == '"') {
            survey.tree_bytes += quoted ? STRING_BYTES + at - last_quote : 0;
            survey.longest_run = max64(survey.longest_run, at - last_quote);
            last_quote = at;
            quoted = !quoted;
        } else if (quoted) {
            at += text[at] == '\\';
        } else {
            survey_letter(&survey, text[at], text[max64(at - 1, 0)]);
        }
    }
    survey.longest_run = max64(survey.longest_run, size - last_quote);
    return survey;
}

const char *json_limit_passed(Span text) {
    if (text.size > MAX_JSON_BYTES)
        return "32 MiB of JSON";
    Survey survey = survey_text(text.bytes, (int64_t)text.size);
    if (survey.deepest > JSON_PARSER_MAX_DEPTH)
        return "2048 levels of nesting";
    if (survey.tree_bytes + 2 * survey.longest_run > MAX_JSON_TREE_BYTES)
        return "128 MiB of memory for parsed JSON";
    return NULL;
}
