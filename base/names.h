/* Looking a word up in a list, and guessing what a wrong one meant. */
#ifndef FUSE8_BASE_NAMES_H
#define FUSE8_BASE_NAMES_H

#include "base/diag.h"

/* A short text returned by value, to be used within one expression: printf("%s", names_list(names).text). */
typedef struct Phrase {
    char text[256];
} Phrase;

Phrase phrase(const char *format, ...) PRINTF_LIKE(1);
void phrase_append(Phrase *phrase, const char *format, ...) PRINTF_LIKE(2);
Phrase phrase_of_number(double value); /* short, yet it reads back as the same number */

/* `names` ends with NULL. An empty name stands for "not set", and is neither found nor listed. */
int names_find(const char *const *names, const char *word); /* NONE if absent */
Phrase names_list(const char *const *names);                /* "a, b or c" */

bool matches_any(const char *const *globs, const char *name); /* as a shell's; `globs` ends with NULL */

int length_before(const char *name, const char *ending); /* 0 unless the name has that ending, after something */

/* What follows "key=" in `setting`; NULL if it sets another key. */
const char *setting_value(const char *setting, const char *key);

/* Keeps the candidate closest to `wrong`. Start with {wrong}. */
typedef struct Guess {
    const char *wrong, *best;
    int distance;
    int64_t work; /* so far: the search gives up among very many long names */
} Guess;

void guess_consider(Guess *guess, const char *candidate);
void guess_consider_all(Guess *guess, const char *const *names);
Phrase guess_hint(const Guess *guess); /* "; did you mean 'x'?", or nothing */

/* Finds the word of an option. Leaves `index` as it is for a NULL word. */
MUST_USE Status choose_word(const char *what, const char *word, const char *const *names, int *index, Diag *diag);

#endif
