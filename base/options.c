#include "base/options.h"

#include <assert.h>
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

const char *const mode_names[] = {"infer", "train", "serve", NULL};
const char *const amax_rule_names[] = {"max", "most_recent", NULL};
const char *const mx_rounding_names[] = {"up", "floor", NULL};
const char *const optimizer_names[] = {"none", "adamw", NULL};
const char *const moment_type_names[] = {"f32", "bf16", NULL};

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define ROW(name, flag, operand, help, type, ...) \
    {#name, flag, operand, help, type, offsetof(Options, name), __VA_ARGS__},

const OptionInfo option_table[] = {
#define FLAG(name, flag, help) ROW(name, flag, NULL, help, OPTION_FLAG, 0, 1)
#define INTEGER(name, flag, initial, least, most, help) ROW(name, flag, "N", help, OPTION_INTEGER, least, most)
#define WORD(name, flag, operand, Type, list, initial, help) \
    ROW(name, flag, operand, help, OPTION_WORD, .words = (list))
#define LIST(name, flag, operand, help) ROW(name, flag, operand, help, OPTION_LIST, 0)
#define PATH(name, flag, operand, help) ROW(name, flag, operand, help, OPTION_PATH, 0)
#include "base/options.def"
    {0},
};

const Options default_options = {
#define FLAG(...)
#define INTEGER(name, flag, initial, ...) .name = (initial),
#define WORD(name, flag, operand, Type, list, initial, help) .name = (initial),
#define LIST(...)
#define PATH(...)
#include "base/options.def"
};

static_assert(sizeof(Mode) == sizeof(int32_t), "the field of a word is read as an integer");

void options_free(Options *options) {
    for (const OptionInfo *option = option_table; option->name; option++)
        if (option->type == OPTION_LIST)
            free(OPTION_FIELD(Strings, options, option)->items);
    *options = default_options;
}

const OptionInfo *option_named(const char *name) {
    for (const OptionInfo *option = option_table; option->name; option++)
        if (!strcmp(option->name, name))
            return option;
    return NULL;
}

Phrase option_text(const Options *options, const OptionInfo *option) {
    switch (option->type) {
    case OPTION_FLAG: return phrase("%d", *OPTION_FIELD(const bool, options, option));
    case OPTION_INTEGER: return phrase("%d", *OPTION_FIELD(const int32_t, options, option));
    case OPTION_WORD: return phrase("%s", option->words[*OPTION_FIELD(const int32_t, options, option)]);
    case OPTION_LIST:
    case OPTION_PATH: break;
    }
    return (Phrase){""};
}

static Status set_flag(bool *field, const OptionInfo *option, const char *value, Diag *diag) {
    int index = 0;
    TRY(choose_word(phrase("option %s", option->name).text, value, WORDS("0", "1", "false", "true"), &index, diag));
    *field = index % 2;
    return OK;
}

static Status set_integer(int32_t *field, const OptionInfo *option, const char *value, Diag *diag) {
    char *end;
    long long number = strtoll(value, &end, 10);
    if (!isdigit((unsigned char)value[*value == '-']) || *end || number < option->least || number > option->most)
        return FAIL(diag, ERR_OPTION, "the option %s must be a whole number from %d to %d, but it is '%s'",
                    option->name, option->least, option->most, value);
    *field = (int32_t)number;
    return OK;
}

static Status append(Strings *list, const OptionInfo *option, const char *value, Diag *diag) {
    if (list->count == LONGEST_OPTION_LIST)
        return FAIL(diag, ERR_OPTION, "the option %s has more values than the limit of %d", option->name,
                    LONGEST_OPTION_LIST);
    const char **longer = realloc(list->items, ((size_t)list->count + 1) * sizeof *longer);
    if (!longer)
        return FAIL_MEMORY(diag);
    longer[list->count++] = value;
    list->items = longer;
    return OK;
}

static Status set(Options *options, const OptionInfo *option, const char *value, Diag *diag) {
    void *field = OPTION_FIELD(void, options, option);
    switch (option->type) {
    case OPTION_FLAG: return set_flag(field, option, value, diag);
    case OPTION_INTEGER: return set_integer(field, option, value, diag);
    case OPTION_WORD: return choose_word(phrase("option %s", option->name).text, value, option->words, field, diag);
    case OPTION_LIST: return append(field, option, value, diag);
    case OPTION_PATH: *(SourceFile *)field = (SourceFile){value}; break;
    }
    return OK;
}

Status options_set(Options *options, const char *name, const char *value, Diag *diag) {
    Guess guess = {name};
    for (const OptionInfo *option = option_table; option->name; option++) {
        if (!strcmp(option->name, name))
            return set(options, option, value, diag);
        guess_consider(&guess, option->name);
    }
    return FAIL(diag, ERR_OPTION, "there is no compile option '%s'%s", name, guess_hint(&guess).text);
}

/* An empty value is that of an option that was not set. */
Status options_restore(Options *options, const char *settings, Diag *diag) {
    for (const char *setting = settings; *setting; setting += strlen(setting) + 1)
        for (const OptionInfo *option = option_table; option->name; option++) {
            const char *value = setting_value(setting, option->name);
            if (!value || !*value)
                continue;
            if (option->type == OPTION_PATH)
                *OPTION_FIELD(SourceFile, options, option) = (SourceFile){"<the plan's copy>", value};
            else
                TRY(set(options, option, value, diag));
        }
    return OK;
}

const char *options_defined(const Options *options, const char *name) {
    const char *value = NULL;
    for (int i = options->define.count - 1; i >= 0 && !value; i--)
        value = setting_value(options->define.items[i], name);
    return value;
}
