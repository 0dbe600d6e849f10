/* The compile options, typed. base/options.def lists them. The passes read them, and so does whatever runs a plan.
 * They are text only where they come from a caller, and in a plan's file. */
#ifndef FUSE8_BASE_OPTIONS_H
#define FUSE8_BASE_OPTIONS_H

#include "base/diag.h"
#include "base/mesh.h"
#include "base/names.h"
#include "base/recipe.h"
#include "base/scaling.h"
#include "base/target.h"

enum { MOST_OVERLAP_CHUNKS = 16, LONGEST_OPTION_LIST = 10000 };

typedef enum Mode { MODE_INFER, MODE_TRAIN, MODE_SERVE } Mode; /* a plan that serves has the first */
typedef enum AmaxRule { AMAX_MAX, AMAX_MOST_RECENT } AmaxRule;
typedef enum MxRounding { MX_ROUND_UP, MX_ROUND_FLOOR } MxRounding;
typedef enum OptimizerKind { OPTIMIZER_NONE, OPTIMIZER_ADAMW } OptimizerKind;
typedef enum MomentType { MOMENTS_F32, MOMENTS_BF16 } MomentType;

extern const char *const mode_names[];
extern const char *const amax_rule_names[];
extern const char *const mx_rounding_names[];
extern const char *const optimizer_names[];
extern const char *const moment_type_names[];

static inline ScaleRule rounded_as(ScaleRule rule, MxRounding rounding) {
    return rule == SCALE_MX_UP && rounding == MX_ROUND_FLOOR ? SCALE_MX_FLOOR : rule;
}

typedef struct Strings {
    const char **items;
    int count;
} Strings;

/* Start from default_options. The texts are borrowed. Setting a list allocates, so whoever sets options by name calls
 * options_free in the end; a copy borrows the lists. */
typedef struct Options {
#define FLAG(name, ...) bool name;
#define INTEGER(name, ...) int32_t name;
#define WORD(name, flag, operand, Type, ...) Type name;
#define LIST(name, ...) Strings name;
#define PATH(name, ...) SourceFile name;
#include "base/options.def"
} Options;

extern const Options default_options;

void options_free(Options *options);

typedef enum OptionType { OPTION_FLAG, OPTION_INTEGER, OPTION_WORD, OPTION_LIST, OPTION_PATH } OptionType;

/* A row of the table. */
typedef struct OptionInfo {
    const char *name, *flag, *operand, *help;
    OptionType type;
    size_t offset;
    int32_t least, most;
    const char *const *words;
} OptionInfo;

extern const OptionInfo option_table[]; /* ends with a row that has no name */

#define OPTION_FIELD(Type, options, option) ((Type *)((char *)(options) + (option)->offset))

const OptionInfo *option_named(const char *name);                     /* NULL if there is none */
Phrase option_text(const Options *options, const OptionInfo *option); /* of a flag, an integer or a word */

/* Checks the value against its row. A list gains it, and any other option takes it in place of the last. */
MUST_USE Status options_set(Options *options, const char *name, const char *value, Diag *diag);

/* From the settings of a PlanSource, passing over those that are no options. */
MUST_USE Status options_restore(Options *options, const char *settings, Diag *diag);

/* The value of the last define of that name, which is the one that counts; NULL if there is none. */
const char *options_defined(const Options *options, const char *name);

#endif
