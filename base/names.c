#include "base/names.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_GUESSED = 127, MOST_EDITS = 6, MOST_GUESS_WORK = 1 << 22 };

Phrase phrase(const char *format, ...) {
    Phrase result;
    va_list args;
    va_start(args, format);
    vsnprintf(result.text, sizeof result.text, format, args);
    va_end(args);
    return result;
}

void phrase_append(Phrase *phrase, const char *format, ...) {
    size_t used = strlen(phrase->text);
    va_list args;
    va_start(args, format);
    vsnprintf(phrase->text + used, sizeof phrase->text - used, format, args);
    va_end(args);
}

Phrase phrase_of_number(double value) {
    Phrase text = phrase("%.15g", value);
    return strtod(text.text, NULL) == value ? text : phrase("%.17g", value);
}

int names_find(const char *const *names, const char *word) {
    for (int i = 0; names[i]; i++)
        if (*word && !strcmp(names[i], word))
            return i;
    return NONE;
}

bool matches_any(const char *const *globs, const char *name) {
    while (*globs && fnmatch(*globs, name, 0) != 0)
        globs++;
    return *globs != NULL;
}

Phrase names_list(const char *const *names) {
    Phrase list = {""};
    for (int i = 0; names[i]; i++)
        if (*names[i])
            phrase_append(&list, "%s%s", !*list.text ? "" : names[i + 1] ? ", " : " or ", names[i]);
    return list;
}

int length_before(const char *name, const char *ending) {
    int stem = (int)strlen(name) - (int)strlen(ending);
    return stem > 0 && !strcmp(name + stem, ending) ? stem : 0;
}

const char *setting_value(const char *setting, const char *key) {
    size_t length = strlen(key);
    return !strncmp(setting, key, length) && setting[length] == '=' ? setting + length + 1 : NULL;
}

/* Edit distance, ignoring case, where swapping two neighbours is one edit. */
static int edit_distance(const char *a, int a_length, const char *b, int b_length) {
    int rows[3][LONGEST_GUESSED + 1] = {{0}};
    for (int j = 0; j <= b_length; j++)
        rows[0][j] = j;
    for (int i = 1; i <= a_length; i++) {
        int *row = rows[i % 3];
        const int *above = rows[(i + 2) % 3], *two_above = rows[(i + 1) % 3];
        row[0] = i;
        for (int j = 1; j <= b_length; j++) {
            int differs = tolower((unsigned char)a[i - 1]) != tolower((unsigned char)b[j - 1]);
            int64_t best = min64(above[j - 1] + differs, min64(above[j], row[j - 1]) + 1);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = min64(best, two_above[j - 2] + 1);
            row[j] = (int)best;
        }
    }
    return rows[a_length % 3][b_length];
}

void guess_consider(Guess *guess, const char *candidate) {
    if (guess->work > MOST_GUESS_WORK)
        return;
    int wrong_length = (int)strnlen(guess->wrong, LONGEST_GUESSED + 1),
        length = (int)strnlen(candidate, LONGEST_GUESSED + 1);
    if (!length || wrong_length > LONGEST_GUESSED || length > LONGEST_GUESSED ||
        abs(length - wrong_length) > MOST_EDITS)
        return;
    guess->work += (int64_t)wrong_length * length;
    int distance = edit_distance(guess->wrong, wrong_length, candidate, length);
    bool close = distance <= min64((wrong_length + 1) / 3, MOST_EDITS);
    if (close && (!guess->best || distance < guess->distance)) {
        guess->best = candidate;
        guess->distance = distance;
    }
}

void guess_consider_all(Guess *guess, const char *const *names) {
    for (int i = 0; names[i]; i++)
        guess_consider(guess, names[i]);
}

Phrase guess_hint(const Guess *guess) {
    return guess->best ? phrase("; did you mean '%s'?", guess->best) : (Phrase){""};
}

Status choose_word(const char *what, const char *word, const char *const *names, int *index, Diag *diag) {
    if (!word)
        return OK;
    int found = names_find(names, word);
    if (found != NONE) {
        *index = found;
        return OK;
    }
    Guess guess = {word};
    guess_consider_all(&guess, names);
    return FAIL(diag, ERR_OPTION, "the %s must be %s, but it is '%s'%s", what, names_list(names).text, word,
                guess_hint(&guess).text);
}
